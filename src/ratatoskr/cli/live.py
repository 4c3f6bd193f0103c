"""`live`: chat with a server in the dashboard, and keep everything."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Annotated

import typer

from ratatoskr.cli import sending as talking
from ratatoskr.cli.console import command_line, say
from ratatoskr.cli.options import Force, Output, ProfileName, Raw
from ratatoskr.cli.replay import has_terminal, run_dashboard
from ratatoskr.core.errors import RatatoskrError

if TYPE_CHECKING:
    from ratatoskr.client.recorder import RecorderJob


def live_command(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server, with or without /v1.")],
    profile: ProfileName = None,
    model: talking.Model = None,
    session: talking.Session = None,
    headers: talking.HeaderLines = None,
    server_log: talking.ServerLog = None,
    cacert: talking.CaCert = None,
    quiet: talking.Quiet = None,
    raw: Raw = False,
    output: Output = None,
    force: Force = False,
) -> None:
    """Chat with a server, watch all that it does, and record it.

    Without --profile, the built-in one that fits the server is used. Ctrl-C cancels the running turn; pressed again, or
    when idle, it closes the recording and exits.

    \b
    Examples:
      ratatoskr live http://127.0.0.1:8080
      ratatoskr live https://api.anthropic.com --model claude-sonnet-4-5
      ratatoskr live http://127.0.0.1:8000 --profile worldtree --server-log server.log
    """
    from ratatoskr.client.conversation import ConversationSettings
    from ratatoskr.client.guessing import find_server
    from ratatoskr.client.recorder import RecorderJob

    server = find_server(url, profile, say, headers, cacert, quiet, session)
    if not has_screen():
        raise RatatoskrError("`live` needs a terminal; without one, use `ratatoskr record URL --say TEXT`")
    settings = ConversationSettings(model, session, server_log)
    raise typer.Exit(chat(RecorderJob(server, settings, output, force, command_line()), raw))


def chat(job: "RecorderJob", raw: bool, first_prompt: str | None = None) -> int:
    from ratatoskr.client.recorder import RecorderProcess
    from ratatoskr.recording.reader import RecordingReader

    with RecorderProcess(job) as recorder:
        import_module("ratatoskr.ui.dashboard.app")  # as slow as the recorder's start, so do both at once
        with RecordingReader.open(recorder.wait_until_ready()) as reader:
            if first_prompt:
                recorder.send(first_prompt)
            code = 0 if recorder.signals else run_dashboard(reader, controls=recorder, raw=raw)
    talking.say_where(recorder.state.path, recorder.state.loss)
    return code


def has_screen() -> bool:
    """Whether the dashboard can draw and read keys: stdin and stdout are both terminals, or `web` runs it."""
    return has_terminal() and sys.stdin.isatty() == sys.stdout.isatty()
