"""`record`, `resend` and `shrink`: send requests to a server, with no dashboard."""

import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from ratatoskr.cli.console import ProgressLine, capturing, command_line, say, say_where, warn
from ratatoskr.cli.options import (
    CaCert,
    File,
    Force,
    HeaderLines,
    IdleTimeout,
    Model,
    Output,
    ProfileName,
    ServerLog,
    Session,
    typed_text,
)
from ratatoskr.core import jsontext, units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.recording import store

TurnNumber: TypeAlias = Annotated[int, typer.Option("--turn", metavar="N", min=0, help="The turn to send.")]
To: TypeAlias = Annotated[
    str | None,
    typer.Option("--to", metavar="URL", help="Send to the server at this base URL. [default: the recorded server]"),
]


def record_command(
    url: Annotated[str, typer.Argument(metavar="URL", help="What to request, or `-` to record stdin.")],
    more_prompts: Annotated[list[str] | None, typer.Argument(metavar="TEXT", parser=typed_text, hidden=True)] = None,
    method: Annotated[
        str | None,
        typer.Option("-X", "--request", metavar="METHOD", help="The HTTP method. [default: GET, or POST with -d]"),
    ] = None,
    headers: HeaderLines = None,
    data: Annotated[
        str | None, typer.Option("-d", "--data", metavar="BODY|@FILE", help="The body. JSON is sent as JSON.")
    ] = None,
    prompts: Annotated[
        list[str] | None,
        typer.Option(
            "--say", metavar="TEXT...", parser=typed_text, help="Hold a conversation, with one turn for each TEXT."
        ),
    ] = None,
    profile: ProfileName = None,
    model: Model = None,
    session: Session = None,
    cancel_after: Annotated[
        int | None,
        typer.Option("--cancel-after", metavar="N", min=0, help="Cancel the running turn once N events have arrived."),
    ] = None,
    server_log: ServerLog = None,
    cacert: CaCert = None,
    idle_timeout: IdleTimeout = None,
    output: Output = None,
    force: Force = False,
) -> None:
    """Record one request, a pipe, or a conversation.

    The exit code is 1 if the status is not 2xx, the server reports an error or the reply is cut short. It is 2 if the
    server cannot be reached.

    \b
    Examples:
      ratatoskr record http://127.0.0.1:8080/v1/chat/completions -d @request.json
      curl -siN https://example.com/events | ratatoskr record - -o events.sse.zst
      ratatoskr record http://127.0.0.1:11434 --profile ollama --say Hello --say "And then?"
    """
    from ratatoskr.client import headless
    from ratatoskr.client.conversation import ConversationSettings
    from ratatoskr.client.guessing import find_server

    if more_prompts and len(prompts or []) != 1:  # after several, their order would be lost
        raise RatatoskrError("there are more arguments than the URL; is a quote missing, or a --say?")
    prompts = prompts and [*prompts, *(more_prompts or [])]
    request_flags = {"-X": method, "-d": data}
    conversation_flags = {"--model": model, "--session": session, "--cancel-after": cancel_after}
    if not prompts:
        _refuse_flags("needs --say", {**conversation_flags, "--server-log": server_log})
    with capturing(output, force) as capture:
        if url == "-":
            server_flags = {
                "-H": headers or None,
                "--say": prompts or None,
                "--cacert": cacert,
                "--timeout": idle_timeout,
            }
            _refuse_flags("does not apply to a pipe", {**request_flags, **server_flags})
            if sys.stdin is None or sys.stdin.isatty():
                raise RatatoskrError("`record -` reads a pipe, as in: curl -siN URL | ratatoskr record -")
            code = headless.record_pipe(capture, sys.stdin.fileno(), profile)
        elif prompts:
            _refuse_flags("does not go with --say, whose requests come from the profile", request_flags)
            server = find_server(
                url, profile, say, header_lines=headers, cacert=cacert, quiet=idle_timeout, session=session
            )
            settings = ConversationSettings(model, session, server_log)
            code = headless.record_conversation(capture, server, settings, prompts, cancel_after)
        else:
            code = headless.record_request(
                capture,
                url,
                method=method,
                header_lines=headers or [],
                body=_body(data),
                profile=profile,
                cacert=cacert,
                quiet=idle_timeout,
            )
    say_where(capture.writer.path, capture.writer.loss)
    raise typer.Exit(code)


def _body(data: str | None) -> bytes | None:
    """Read the value of `-d` as curl does: it is the body itself, or `@FILE`, or `@-` for stdin."""
    if data is None:
        return None
    if data == "@-":
        return sys.stdin.buffer.read()
    if data.startswith("@"):
        return Path(data[1:]).expanduser().read_bytes()
    return os.fsencode(data)


def _json_body(data: str) -> jsontext.Json:
    try:
        return jsontext.loads(_body(data) or b"")
    except ValueError as error:
        raise RatatoskrError(f"--data is not JSON: {error}") from None


def _refuse_flags(why: str, flags: Mapping[str, object]) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise RatatoskrError(f"{flag} {why}")


def resend_command(
    file: File,
    turn: TurnNumber,
    to: To = None,
    sets: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="POINTER=JSON", parser=typed_text, help="Set a value. Repeatable."),
    ] = None,
    inserts: Annotated[
        list[str] | None,
        typer.Option(
            "--insert", metavar="POINTER=JSON", parser=typed_text, help="Insert an item into a list. Repeatable."
        ),
    ] = None,
    drops: Annotated[
        list[str] | None, typer.Option("--drop", metavar="POINTER", help="Leave a value out. Repeatable.")
    ] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Make the repair that `check` found.")] = False,
    edit: Annotated[bool, typer.Option("--edit", help="Change the request in $EDITOR.")] = False,
    data: Annotated[
        str | None, typer.Option("-d", "--data", metavar="BODY|@FILE", help="JSON to send in place of the request.")
    ] = None,
    times: Annotated[int, typer.Option("--times", metavar="K", min=1, max=1000, help="Send it K times.")] = 1,
    headers: HeaderLines = None,
    cacert: CaCert = None,
    idle_timeout: IdleTimeout = None,
    output: Output = None,
    force: Force = False,
) -> None:
    """Send one request again with changes, and compare the replies.

    The request goes to the real server, with the key from your environment. A POINTER names a part of the request,
    such as /messages/0/content, and `context` lists them. The exit code is 1 if the reply fails, and 2 if the server
    cannot be reached.

    \b
    Examples:
      ratatoskr resend last --turn 5 --repair
      ratatoskr resend last --turn 3 --set /temperature=0 --drop /tools/2
      ratatoskr resend last --turn 3 --to http://127.0.0.1:8080 --times 10
    """
    from ratatoskr.analysis.check.checker import Checker
    from ratatoskr.cli.loading import loaded
    from ratatoskr.client.backend import parse_headers
    from ratatoskr.client.resend.resend import in_editor, outcome_lines, parse_edits, repair_of, resend
    from ratatoskr.client.resend.sending import RecordedRequest, SendOptions
    from ratatoskr.core.pointer import edited
    from ratatoskr.core.printing import terminal

    edits = parse_edits(sets or [], inserts or [], drops or [])
    with loaded(file) as timeline, capturing(output, force) as capture:
        chosen = timeline.turn_numbered(turn)
        checker = Checker(timeline)  # it keeps its findings, so the repair and the comparison share one check
        if repair:
            edits = [*repair_of(checker, chosen), *edits]
        request = RecordedRequest(
            timeline,
            chosen,
            SendOptions(to=to, headers=parse_headers(headers or []), cacert=cacert, quiet=idle_timeout),
        )
        if request.body is None and (edits or edit):
            raise RatatoskrError(
                f"the request of turn {turn} is not JSON, so it can be sent only as it is; "
                "leave out the flags that change it"
            )
        body = edited(request.body if data is None else _json_body(data), edits)
        again, out = resend(capture, request, in_editor(body) if edit else body, times), terminal()
        out.write(outcome_lines(checker, chosen, again, out))
        has_failed = any(sent.status_at(again.last) in ("error", "cut") for sent in again.turns)
    say_where(capture.writer.path, capture.writer.loss)
    raise typer.Exit(capture.signal_code or int(has_failed))


def shrink_command(
    file: File,
    turn: TurnNumber,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="Where to write the smallest turn.")],
    to: To = None,
    until: Annotated[
        str | None,
        typer.Option(
            "--until",
            metavar="CODE",
            help="Shrink for as long as this finding is reported. [default: the turn's own failure]",
        ),
    ] = None,
    budget: Annotated[int, typer.Option("--budget", metavar="K", min=1, help="Send at most K requests.")] = 100,
    headers: HeaderLines = None,
    cacert: CaCert = None,
    idle_timeout: IdleTimeout = None,
    force: Force = False,
) -> None:
    """Find the smallest request that still fails in the same way.

    It removes parts of a failing request, and sends each try to the real server. It prints the result as a curl
    command, for a bug report.

    \b
    Examples:
      ratatoskr shrink last --turn 41 -o small.sse.zst
      ratatoskr shrink last --turn 7 --until tool-markup --budget 40 -o small.sse.zst
    """
    from ratatoskr.cli.analysis import known_codes
    from ratatoskr.cli.export import write_text
    from ratatoskr.cli.loading import loaded, open_reader
    from ratatoskr.client.backend import parse_headers
    from ratatoskr.client.resend.sending import RecordedRequest, SendOptions
    from ratatoskr.client.resend.shrink import Shrinker, failure_of
    from ratatoskr.share.export.curl import curl
    from ratatoskr.share.export.recording import save_copy

    known_codes([until] if until else [], "--until")
    store.check_free(output, force=force)
    with loaded(file) as timeline, tempfile.TemporaryDirectory() as folder:
        chosen = timeline.turn_numbered(turn)
        request = RecordedRequest(
            timeline,
            chosen,
            SendOptions(to=to, headers=parse_headers(headers or []), cacert=cacert, quiet=idle_timeout),
        )
        if request.warning:
            warn(request.warning)
        with ProgressLine() as progress:
            shrinker = Shrinker(request, Path(folder), budget=budget, feedback=progress, command=command_line())
            shrinker.run(failure_of(timeline, chosen), until)
        with open_reader(str(shrinker.best)) as reader:
            save_copy(reader, None, output, warn, force=force)
    store.remember_as_last(output)
    if shrinker.stopped:
        warn(f"the request may shrink further, but the search ended because {shrinker.stopped}")
    before, after = (units.size(len(jsontext.dumps(body, compact=True))) for body in (request.body, shrinker.body))
    say(f"{before} → {after} in {units.counted(shrinker.sent, 'request')}; wrote {output}")
    with loaded(str(output)) as smallest:
        write_text(curl(smallest, smallest.turns, warn), None, force)
