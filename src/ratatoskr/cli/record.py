"""`record`: one request, a pipe, or a whole conversation, with no dashboard."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ratatoskr import units
from ratatoskr.cli import talking
from ratatoskr.cli.console import ProgressLine, warn
from ratatoskr.cli.options import Force, Output, ProfileName
from ratatoskr.errors import RatatoskrError

if TYPE_CHECKING:
    from ratatoskr.client.backend import Backend
    from ratatoskr.client.conversation import Conversation
    from ratatoskr.recording.writer import Writer
    from ratatoskr.timeline.indexer import Indexer
    from ratatoskr.timeline.timeline import Timeline

_TICK_SECONDS = 0.05
_SLICE_SECONDS = 0.004
_SHOWN_CHARACTERS = 40


def record_command(
    url: Annotated[str, typer.Argument(metavar="URL", help="What to request, or `-` to record stdin.")],
    more_prompts: Annotated[list[str] | None, typer.Argument(metavar="TEXT", hidden=True)] = None,
    method: Annotated[
        str | None, typer.Option("-X", "--request", metavar="METHOD", help="[default: GET, or POST with -d]")
    ] = None,
    headers: talking.HeaderLines = None,
    data: Annotated[
        str | None, typer.Option("-d", "--data", metavar="BODY|@FILE", help="The body. JSON is sent as JSON.")
    ] = None,
    prompts: Annotated[
        list[str] | None, typer.Option("--say", metavar="TEXT...", help="Hold a conversation: a turn for each TEXT.")
    ] = None,
    profile: ProfileName = None,
    model: talking.Model = None,
    session: talking.Session = None,
    cancel_after: Annotated[
        int | None,
        typer.Option("--cancel-after", metavar="N", min=0, help="Cancel the turn that brings the Nth event."),
    ] = None,
    server_log: talking.ServerLog = None,
    cacert: talking.CaCert = None,
    quiet: talking.Quiet = None,
    output: Output = None,
    force: Force = False,
) -> None:
    """Record one request, a pipe, or a conversation.

    Exits 1 on a status that is not 2xx, an error event or a cut stream, and 2 if it cannot connect.

    \b
    Examples:
      ratatoskr record http://127.0.0.1:8080/v1/chat/completions -d @request.json
      curl -siN https://example.com/events | ratatoskr record - -o events.sse.zst
      ratatoskr record http://127.0.0.1:11434 --profile ollama --say Hello --say "And then?"
    """
    if more_prompts and len(prompts or []) != 1:  # after several, their order would be lost
        raise RatatoskrError("there are more arguments than the URL; is a quote missing, or a --say?")
    prompts = [*(prompts or []), *(more_prompts or [])]
    request_flags: dict[str, object] = {"-X": method, "-d": data}
    if not prompts:
        _refuse("needs --say", {"--model": model, "--session": session, "--cancel-after": cancel_after})
        _refuse("needs --say", {"--server-log": server_log})
    if url == "-":
        reaching: dict[str, object] = {
            "-H": headers or None,
            "--say": prompts or None,
            "--cacert": cacert,
            "--timeout": quiet,
        }
        _refuse("does not apply to a pipe", request_flags | reaching)
        raise typer.Exit(_record_pipe(profile, output, force))
    if not prompts:
        raise typer.Exit(_record_request(url, method, headers or [], data, profile, cacert, quiet, output, force))
    _refuse("does not go with --say, whose requests come from the profile", request_flags)
    server = talking.find_server(url, profile, headers, cacert, quiet, session)
    with talking.stop_signals() as signals, talking.open_writer(server, output, force) as writer:
        code = converse(writer, server, prompts, signals, model, session, cancel_after, server_log)
    talking.say_where(writer)
    raise typer.Exit(code)


def converse(
    writer: "Writer",
    server: "Backend",
    prompts: list[str],
    signals: list[int],
    model: str | None = None,
    session: str | None = None,
    cancel_after: int | None = None,
    server_log: Path | None = None,
) -> int:
    """Say each prompt, close the recording and report. As in `live`, the first Ctrl-C cancels and the second exits."""
    import signal

    from ratatoskr.client.background import Background
    from ratatoskr.client.conversation import Conversation

    conversation = Conversation(writer, server, choice=model, session=session, server_log=server_log)
    indexer = _follow(writer)
    work = Background(_say_all(conversation, prompts, cancel_after, signals))
    has_cancelled = False

    def is_over() -> bool:
        nonlocal has_cancelled
        if signals and not has_cancelled:
            has_cancelled = True
            work.call(conversation.cancel)
        return signals not in ([], [signal.SIGINT]) or work.wait(_TICK_SECONDS)

    code = _watch(writer, indexer, is_over, work.stop, lambda: work.error)
    return 128 + signals[0] if signals else code


async def _say_all(conversation: "Conversation", prompts: list[str], cancel_after: int | None, stop: list[int]) -> None:
    async with conversation:
        for prompt in prompts:
            outcome = await conversation.say(prompt, cancel_after=cancel_after)
            if conversation.unreachable:
                raise RatatoskrError(conversation.unreachable)
            if stop or outcome.problem:
                break
            if cancel_after is not None:
                cancel_after = cancel_after - outcome.events if cancel_after > outcome.events else None
            await conversation.settle()


def _record_request(
    url: str,
    method: str | None,
    header_lines: list[str],
    data: str | None,
    profile: str | None,
    cacert: Path | None,
    quiet: float | None,
    output: Path | None,
    force: bool,
) -> int:
    from ratatoskr.client.backend import parse_url
    from ratatoskr.client.background import Background
    from ratatoskr.client.single import build_request, parse_headers, parse_method, record_request
    from ratatoskr.client.transport import open_client, tls_context

    target, headers, body = parse_url(url), parse_headers(header_lines), _body(data)
    method, tls = parse_method(method or ("GET" if body is None else "POST")), tls_context(target, cacert)
    with talking.stop_signals() as signals, _open_writer(profile, output, force, target.netloc.decode()) as writer:
        client = open_client(target, writer, tls, quiet)
        indexer = _follow(writer)
        work = Background(record_request(client, build_request(client, method, target, headers, body)))
        code = _watch(writer, indexer, lambda: bool(signals) or work.wait(_TICK_SECONDS), work.stop, lambda: work.error)
    talking.say_where(writer)
    return code


def _record_pipe(profile: str | None, output: Path | None, force: bool) -> int:
    from concurrent.futures import ThreadPoolExecutor, wait

    from ratatoskr.client.pipe import record_pipe

    if sys.stdin is None or sys.stdin.isatty():
        raise RatatoskrError("`record -` reads a pipe, as in: curl -siN URL | ratatoskr record -")
    with (
        talking.stop_signals() as signals,
        _open_writer(profile, output, force, "stdin") as writer,
        ThreadPoolExecutor(1) as thread,
    ):
        indexer = _follow(writer)
        work = thread.submit(record_pipe, writer, sys.stdin.fileno(), lambda: bool(signals))
        code = _watch(
            writer, indexer, lambda: bool(wait([work], _TICK_SECONDS).done), lambda: signals.append(0), work.exception
        )
    talking.say_where(writer)
    return code


def _open_writer(profile: str | None, output: Path | None, force: bool, label: str) -> "Writer":
    """Here a profile only says how to read the stream."""
    from ratatoskr.recording import store
    from ratatoskr.recording.records import Header
    from ratatoskr.recording.writer import Writer

    header = Header(origin="live", command=talking.command_line())
    if profile:
        from ratatoskr.profiles.loading import load_profile
        from ratatoskr.profiles.reading import header_for

        header = header_for(load_profile(profile), header.origin, header.command)
    writer = Writer(output, header, force=force, label=label)
    store.remember_as_last(writer.path)
    return writer


def _follow(writer: "Writer") -> "Indexer":
    """Call it before capture starts: these imports would hold up the stamping of the first bytes."""
    from ratatoskr.cli.loading import open_indexer
    from ratatoskr.recording.reader import RecordingReader

    return open_indexer(RecordingReader.open(writer.path), None, None)


def _watch(
    writer: "Writer",
    indexer: "Indexer",
    is_over: Callable[[], bool],
    stop: Callable[[], None],
    error: Callable[[], BaseException | None],
) -> int:
    """Show progress by following the file, then close it and report. Returns the exit code."""
    from ratatoskr.cli.loading import index_all

    with indexer.timeline.reader:
        try:
            with ProgressLine(after=0.2) as progress:
                while not is_over():
                    for trouble in writer.take_troubles():
                        warn(trouble)
                    if sys.stderr.isatty():
                        indexer.advance(_SLICE_SECONDS)
                        progress.update(_progress(indexer.timeline, writer.now()))
        finally:
            stop()
            writer.close()
        if failure := error():
            raise RatatoskrError(writer.masker.text(str(failure))) if isinstance(failure, RatatoskrError) else failure
        indexer.advance(_SLICE_SECONDS)  # it may think that it has caught up
        index_all(indexer)
        return 0 if talking.report(indexer.timeline) else 1


def _progress(timeline: "Timeline", now: int) -> str:
    from ratatoskr.timeline.turn import Passage

    frame = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"[int(time.monotonic() * 10) % 10]
    turn = timeline.turns[-1] if timeline.turns else None
    if turn is None or not turn.streams[0].size:
        return f"{frame} {now / 1e6:.1f} s · waiting for the first byte"
    last = timeline.last
    facts = [
        f"{now / 1e6:.1f} s",
        f"turn {turn.number}" if turn.number else "",
        units.counted(turn.event_count(last), "event"),
        units.size(sum(stream.size for stream in turn.streams)),
    ]
    if turn.parts and isinstance(passage := turn.parts[-1], Passage):
        text = passage.text.slice(max(passage.text.length - _SHOWN_CHARACTERS - 1, 0), passage.text.length)
        facts.append(("…" if len(text) > _SHOWN_CHARACTERS else "") + " ".join(text[-_SHOWN_CHARACTERS:].split()))
    return f"{frame} {' · '.join(filter(None, facts))}"


def _body(data: str | None) -> bytes | None:
    if data is None or not data.startswith("@"):
        return None if data is None else os.fsencode(data)
    return sys.stdin.buffer.read() if data == "@-" else Path(data[1:]).expanduser().read_bytes()


def _refuse(why: str, flags: dict[str, object]) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise RatatoskrError(f"{flag} {why}")
