"""`record`: one request, a pipe, or a whole conversation, with no dashboard."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from ratatoskr.cli import sending as talking
from ratatoskr.cli.console import say
from ratatoskr.cli.options import Force, Output, ProfileName
from ratatoskr.core.errors import RatatoskrError


def record_command(
    url: Annotated[str, typer.Argument(metavar="URL", help="What to request, or `-` to record stdin.")],
    more_prompts: Annotated[
        list[str] | None, typer.Argument(metavar="TEXT", parser=talking.typed_text, hidden=True)
    ] = None,
    method: Annotated[
        str | None, typer.Option("-X", "--request", metavar="METHOD", help="[default: GET, or POST with -d]")
    ] = None,
    headers: talking.HeaderLines = None,
    data: Annotated[
        str | None, typer.Option("-d", "--data", metavar="BODY|@FILE", help="The body. JSON is sent as JSON.")
    ] = None,
    prompts: Annotated[
        list[str] | None,
        typer.Option(
            "--say", metavar="TEXT...", parser=talking.typed_text, help="Hold a conversation: a turn for each TEXT."
        ),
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
    from ratatoskr.client import headless
    from ratatoskr.client.conversation import ConversationSettings
    from ratatoskr.client.guessing import find_server

    if more_prompts and len(prompts or []) != 1:  # after several, their order would be lost
        raise RatatoskrError("there are more arguments than the URL; is a quote missing, or a --say?")
    prompts = prompts and [*prompts, *(more_prompts or [])]
    request_flags = {"-X": method, "-d": data}
    conversation_flags = {"--model": model, "--session": session, "--cancel-after": cancel_after}
    if not prompts:
        _refuse("needs --say", {**conversation_flags, "--server-log": server_log})
    with talking.capturing(output, force) as capture:
        if url == "-":
            server_flags = {"-H": headers or None, "--say": prompts or None, "--cacert": cacert, "--timeout": quiet}
            _refuse("does not apply to a pipe", {**request_flags, **server_flags})
            if sys.stdin is None or sys.stdin.isatty():
                raise RatatoskrError("`record -` reads a pipe, as in: curl -siN URL | ratatoskr record -")
            code = headless.record_pipe(capture, sys.stdin.fileno(), profile)
        elif prompts:
            _refuse("does not go with --say, whose requests come from the profile", request_flags)
            server = find_server(url, profile, say, headers, cacert, quiet, session)
            settings = ConversationSettings(model, session, server_log)
            code = headless.record_conversation(capture, server, settings, prompts, cancel_after)
        else:
            code = headless.record_request(capture, url, method, headers or [], _body(data), profile, cacert, quiet)
    talking.say_where(capture.writer.path, capture.writer.loss)
    raise typer.Exit(code)


def _body(data: str | None) -> bytes | None:
    if data is None or not data.startswith("@"):
        return None if data is None else os.fsencode(data)
    return sys.stdin.buffer.read() if data == "@-" else Path(data[1:]).expanduser().read_bytes()


def _refuse(why: str, flags: Mapping[str, object]) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise RatatoskrError(f"{flag} {why}")
