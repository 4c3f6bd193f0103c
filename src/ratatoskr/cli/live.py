"""`live` and `demo`: chat with a server in the dashboard, and keep everything."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ratatoskr.cli import talking
from ratatoskr.cli.console import say
from ratatoskr.cli.options import Force, Output, ProfileName, Raw
from ratatoskr.cli.replay import has_terminal, run_dashboard
from ratatoskr.errors import RatatoskrError

if TYPE_CHECKING:
    from ratatoskr.client.backend import Backend
    from ratatoskr.recording.writer import Writer

_PATIENCE_SECONDS = 1.0  # for a refused connection, which is better said in a line than in a dashboard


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
    server = talking.find_server(url, profile, headers, cacert, quiet, session)
    if not _has_screen():
        raise RatatoskrError("`live` needs a terminal; without one, use `ratatoskr record URL --say TEXT`")
    with talking.stop_signals() as signals, talking.open_writer(server, output, force) as writer:
        code = _chat(writer, server, signals, raw, model, session, server_log)
    talking.say_where(writer)
    raise typer.Exit(code)


def demo_command(raw: Raw = False, output: Output = None, force: Force = False) -> None:
    """A live session against a scripted server that is built in: no key, no network.

    With no terminal, it records the first turn and prints it.

    \b
    Examples:
      ratatoskr demo
      ratatoskr demo -o demo.sse.zst
    """
    from ratatoskr.client.backend import Backend
    from ratatoskr.profiles.loading import builtin_profile
    from ratatoskr.stub.demo import FIRST_PROMPT, demo_server

    with talking.stop_signals() as signals, demo_server() as demo:
        server = Backend(demo.url, builtin_profile("worldtree"), send_key=False)
        with talking.open_writer(server, output, force, origin="synthetic") as writer:
            if _has_screen():
                code = _chat(writer, server, signals, raw, server_log=demo.server_log, first_prompt=FIRST_PROMPT)
            else:
                from ratatoskr.cli.record import converse
                from ratatoskr.cli.show import show_command

                say("there is no terminal for the dashboard, so the scripted first turn is recorded and printed")
                code = converse(writer, server, [FIRST_PROMPT], signals, server_log=demo.server_log)
                show_command(str(writer.path))
    talking.say_where(writer)
    raise typer.Exit(code)


def _chat(
    writer: "Writer",
    server: "Backend",
    signals: list[int],
    raw: bool,
    model: str | None = None,
    session: str | None = None,
    server_log: Path | None = None,
    first_prompt: str | None = None,
) -> int:
    from ratatoskr.client.session import LiveSession
    from ratatoskr.recording.reader import RecordingReader

    with (
        LiveSession(writer, server, choice=model, session=session, server_log=server_log) as live,
        RecordingReader.open(writer.path) as reader,
    ):
        if why := live.unreachable(_PATIENCE_SECONDS):
            raise RatatoskrError(why)
        if signals:
            return 0
        if first_prompt:
            live.send(first_prompt)
        return run_dashboard(reader, controls=live, follow=True, raw=raw)


def _has_screen() -> bool:
    """Somewhere to draw, and keys to read: under `web`, neither is a terminal."""
    return has_terminal() and sys.stdin.isatty() == sys.stdout.isatty()
