"""`eval`: run a set of prompts against a server, and report what happened."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from ratatoskr import jsontext
from ratatoskr.cli import talking
from ratatoskr.cli.console import ProgressLine, say, warn
from ratatoskr.cli.loading import loaded
from ratatoskr.cli.options import AsJson, Force, Output, ProfileName
from ratatoskr.errors import RatatoskrError
from ratatoskr.recording import store
from ratatoskr.recording.packing import write_all

_TICK_SECONDS = 0.1


def eval_command(
    prompt_set: Annotated[str, typer.Argument(metavar="SET", help="A TOML file of prompts, or `basic`.")],
    url: Annotated[str, typer.Argument(metavar="URL", help="The server.")],
    repeat: Annotated[int, typer.Option("--repeat", metavar="N", min=1, help="Run the set this many times.")] = 1,
    concurrency: Annotated[
        int, typer.Option("--concurrency", metavar="N", min=1, max=1000, help="Samples in flight at once.")
    ] = 1,
    baseline_path: Annotated[
        Path | None, typer.Option("--baseline", metavar="FILE", help="An earlier report to compare with.")
    ] = None,
    report_path: Annotated[
        Path | None,
        typer.Option("--report", metavar="FILE", help="Where to write the report. [default: beside the recording]"),
    ] = None,
    seconds: Annotated[
        float, typer.Option("--timeout", metavar="SECONDS", min=0.001, help="Fail a sample that takes longer.")
    ] = 120,
    profile: ProfileName = None,
    model: talking.Model = None,
    headers: talking.HeaderLines = None,
    cacert: talking.CaCert = None,
    as_json: AsJson = False,
    output: Output = None,
    force: Force = False,
) -> None:
    """Run a set of prompts, record every run, and report timing, failures and word error rate.

    It asserts nothing: failed samples are in the report, and the exit code is still 0.

    \b
    Examples:
      ratatoskr eval basic http://127.0.0.1:8080 --repeat 5 --report before.json
      ratatoskr eval prompts.toml http://127.0.0.1:8080 --concurrency 4 --baseline before.json
    """
    from msgspec.structs import asdict

    from ratatoskr.client.background import Background
    from ratatoskr.evaluation import printed
    from ratatoskr.evaluation.prompts import load_prompts
    from ratatoskr.evaluation.report import EvalSettings, build_report, load_baseline
    from ratatoskr.evaluation.running import Evaluation
    from ratatoskr.printing import terminal

    prompts = load_prompts(prompt_set)
    baseline = load_baseline(baseline_path) if baseline_path else None
    _check_report_path(report_path or (output and _beside(output)), output, force)
    server = talking.find_server(url, profile, headers, cacert)
    planned = repeat * len(prompts.prompts)
    with talking.stop_signals() as signals, talking.open_writer(server, output, force) as writer:
        evaluation = Evaluation(writer, server, model=model, seconds=seconds)
        work = Background(evaluation.run(prompts.prompts, repeat, concurrency))
        with suppress(OSError), ProgressLine(after=0) as progress:  # a closed terminal must not cost the report
            while not (signals or work.wait(_TICK_SECONDS)):
                for trouble in writer.take_troubles():
                    warn(trouble)
                done = len(evaluation.attempts)
                progress.bar(f"{done:,} of {planned:,} samples · {writer.now() / 1e6:.0f} s", done / planned)
        work.stop()
    if work.error:
        raise work.error
    where = writer.masker.url(str(server.url))
    settings = EvalSettings(prompt_set, prompts.digest, where, server.profile.name, repeat, concurrency)
    with loaded(str(writer.path)) as timeline:
        report, samples = build_report(timeline, evaluation.attempts, settings, planned, writer.masker.text)
    document = jsontext.dumps(asdict(report) | {"baseline": baseline and printed.against(report, baseline)}, indent=2)
    report_path = report_path or _beside(writer.path)
    with store.create(report_path, force=force) as file:
        write_all(file, f"{document}\n".encode())
    out = terminal()
    out.write([document] if as_json else printed.report_text(report, samples, out))
    if baseline and not as_json:
        out.write(printed.baseline_text(report, baseline, out))
    say(f"report written to {report_path}")
    talking.say_where(writer)
    if signals:
        raise typer.Exit(128 + signals[0])


def _beside(recording: Path) -> Path:
    return recording.parent / f"{recording.name.removesuffix(store.SUFFIX)}.report.json"


def _check_report_path(path: Path | None, recording: Path | None, force: bool) -> None:
    """Before the run, which may be long and cost money."""
    if path is None:
        return
    store.check_free(path, force=force)
    if not path.parent.is_dir():
        raise RatatoskrError(f"cannot write {path}: there is no folder {path.parent}")
    if recording and path.resolve() == recording.resolve():
        raise RatatoskrError("--report and -o name the same file")
