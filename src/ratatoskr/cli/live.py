"""`live` and `demo`: chat with a server in the dashboard, and keep everything."""

import sys
from functools import partial
from typing import Annotated

import typer

from ratatoskr.cli import talking
from ratatoskr.cli.console import say
from ratatoskr.cli.options import Force, Output, ProfileName, Raw
from ratatoskr.cli.replay import has_terminal, run_dashboard
from ratatoskr.errors import RatatoskrError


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
    from ratatoskr.client.session import chat

    server = find_server(url, profile, say, headers, cacert, quiet, session)
    if not _has_screen():
        raise RatatoskrError("`live` needs a terminal; without one, use `ratatoskr record URL --say TEXT`")
    with talking.capturing(output, force) as capture:
        code = chat(capture, server, ConversationSettings(model, session, server_log), partial(run_dashboard, raw=raw))
    talking.say_where(capture.writer)
    raise typer.Exit(code)


def demo_command(raw: Raw = False, output: Output = None, force: Force = False) -> None:
    """A live session against a scripted server that is built in: no key, no network.

    With no terminal, it records the first turn and prints it.

    \b
    Examples:
      ratatoskr demo
      ratatoskr demo -o demo.sse.zst
    """
    from ratatoskr.cli.show import print_conversation
    from ratatoskr.client.backend import Backend
    from ratatoskr.client.conversation import ConversationSettings
    from ratatoskr.client.headless import record_conversation
    from ratatoskr.client.session import chat
    from ratatoskr.profiles.loading import builtin_profile
    from ratatoskr.stub.demo import FIRST_PROMPT, demo_server

    with demo_server() as demo, talking.capturing(output, force) as capture:
        server = Backend(demo.url, builtin_profile("worldtree"), send_key=False, is_demo=True)
        settings = ConversationSettings(server_log=demo.server_log)
        if _has_screen():
            code = chat(capture, server, settings, partial(run_dashboard, raw=raw), FIRST_PROMPT)
        else:
            say("there is no terminal for the dashboard, so the scripted first turn is recorded and printed")
            code = record_conversation(capture, server, settings, [FIRST_PROMPT])
            print_conversation(capture.indexer.timeline, None)
    talking.say_where(capture.writer)
    raise typer.Exit(code)


def _has_screen() -> bool:
    """Whether the dashboard can draw and read keys: stdin and stdout are both terminals, or `web` runs it."""
    return has_terminal() and sys.stdin.isatty() == sys.stdout.isatty()
