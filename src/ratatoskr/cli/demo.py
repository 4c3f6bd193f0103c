"""`demo`: Ratatoskr at work on a built-in server, with no key and no network."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from ratatoskr.cli import sending as talking
from ratatoskr.cli.console import command_line, say
from ratatoskr.cli.live import chat, has_screen
from ratatoskr.cli.options import Force, Output, Raw

_GREETING = "This run broke. Press ! for the cause, o for its origin, r to try the repair."


def demo_command(
    agent: Annotated[bool, typer.Option("--agent", help="Debug a broken agent run, from overview to repair.")] = False,
    raw: Raw = False,
    output: Output = None,
    force: Force = False,
) -> None:
    """Try it on a built-in scripted server: no key, no network.

    With no terminal, it prints what the dashboard would show.

    \b
    Examples:
      ratatoskr demo
      ratatoskr demo --agent
    """
    (_agent_demo if agent else _chat_demo)(raw, output, force)


def _chat_demo(raw: bool, output: Path | None, force: bool) -> NoReturn:
    from ratatoskr.cli.demos.worldtree import FIRST_PROMPT, demo_server
    from ratatoskr.cli.show import print_conversation
    from ratatoskr.client.backend import Backend
    from ratatoskr.client.conversation import ConversationSettings
    from ratatoskr.client.headless import record_conversation
    from ratatoskr.client.recorder import RecorderJob
    from ratatoskr.dialects.profiles.loading import builtin_profile

    with demo_server() as demo:
        server = Backend(demo.url, builtin_profile("worldtree"), send_key=False, is_demo=True)
        settings = ConversationSettings(server_log=demo.server_log)
        if has_screen():
            code = chat(RecorderJob(server, settings, output, force, command_line()), raw, FIRST_PROMPT)
        else:
            say("there is no terminal for the dashboard, so the scripted first turn is recorded and printed")
            with talking.capturing(output, force) as capture:
                code = record_conversation(capture, server, settings, [FIRST_PROMPT])
                print_conversation(capture.indexer.timeline, None)
            talking.say_where(capture.writer.path, capture.writer.loss)
    say("next, debug a broken agent: ratatoskr demo --agent")
    raise typer.Exit(code)


def _agent_demo(raw: bool, output: Path | None, force: bool) -> NoReturn:
    from ratatoskr.cli import build_app
    from ratatoskr.cli.demos.agent import run_agent
    from ratatoskr.cli.demos.model import ScriptedModel
    from ratatoskr.cli.loading import open_reader
    from ratatoskr.cli.replay import run_dashboard
    from ratatoskr.server.stub.server import StubServer

    with StubServer([ScriptedModel()], keep_requests=False) as model:  # it stays up for the repair
        with talking.capturing(output, force) as capture:
            work = run_agent(model.url, capture.open("demo-agent", None, origin="synthetic"))
            last_turn = len(capture.run(work, lambda: capture.feedback.update("running the agent")).turns) - 1
        path, code = str(capture.writer.path), capture.signal_code
        if has_screen() and not code:
            with open_reader(path) as reader:
                code = run_dashboard(reader, raw=raw, greeting=_GREETING)
        elif not code:
            for name, *flags in (["show", "--overview"], ["check"], ["resend", "--turn", str(last_turn), "--repair"]):
                print(f"\n$ {shlex.join(['ratatoskr', name, path, *flags])}", flush=True)
                with suppress(SystemExit):
                    build_app(name)([name, path, *flags])
    talking.say_where(capture.writer.path, capture.writer.loss)
    raise typer.Exit(code)
