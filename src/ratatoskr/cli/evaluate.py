"""`eval`: run a set of prompts against a server, and report what happened."""

from pathlib import Path
from typing import Annotated

import typer

from ratatoskr.cli import sending as talking
from ratatoskr.cli.console import say, warn
from ratatoskr.cli.options import AsJson, Force, Output, ProfileName
from ratatoskr.timeline.opening import warn_of_losses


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
    """Run a set of prompts, and report timing, failures and errors.

    It asserts nothing: failed samples are in the report, and the exit code is still 0.

    \b
    Examples:
      ratatoskr eval basic http://127.0.0.1:8080 --repeat 5 --report before.json
      ratatoskr eval prompts.toml http://127.0.0.1:8080 --concurrency 4 --baseline before.json
    """
    from ratatoskr.client.evaluation.printed import report_json, report_text
    from ratatoskr.client.evaluation.running import Evaluation
    from ratatoskr.client.guessing import find_server
    from ratatoskr.core.printing import terminal

    with talking.capturing(output, force) as capture:
        evaluation = Evaluation(capture, prompt_set, baseline_path, report_path)
        server = find_server(url, profile, say, headers, cacert)
        report, samples = evaluation.run(server, model, repeat, concurrency, seconds)
        warn_of_losses(capture.indexer.timeline, warn)
    out, baseline = terminal(), evaluation.baseline
    out.write([report_json(report, baseline)] if as_json else report_text(report, samples, baseline, out))
    say(f"report written to {evaluation.report_path}")
    talking.say_where(capture.writer.path, capture.writer.loss)
    if capture.signals:
        raise typer.Exit(capture.signal_code)
