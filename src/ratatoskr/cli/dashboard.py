"""`replay`, `live`, `demo` and `web`: the commands that open the dashboard."""

import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from ratatoskr.cli.console import capturing, command_line, say, say_where, warn
from ratatoskr.cli.file_arguments import last_path
from ratatoskr.cli.options import (
    AllowHost,
    At,
    Bind,
    CaCert,
    DialectName,
    Force,
    HeaderLines,
    IdleTimeout,
    Model,
    Output,
    Port,
    ProfileName,
    Raw,
    ServerLog,
    Session,
)
from ratatoskr.core.errors import RatatoskrError, missing_extra
from ratatoskr.server.net import loopback

if TYPE_CHECKING:
    from ratatoskr.client.recorder import RecorderJob
    from ratatoskr.core.controls import Controls
    from ratatoskr.recording.reader import RecordingReader
    from ratatoskr.timeline.timeline import Timeline
    from ratatoskr.timeline.turn import Turn

_PICKABLE = 50
_GREETING = "Press ! for the cause, enter for its line, r to try the repair, q for a test."
_DASHBOARDS = ("replay", "demo", "live")


def replay_command(
    file: Annotated[
        str | None,
        typer.Argument(
            metavar="FILE",
            help="A recording, `last` for the newest, or another tool's file. Leave it out to pick from a list.",
        ),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Stay at the end of a growing recording.")] = False,
    at: At = None,
    speed: Annotated[
        float | None, typer.Option("--speed", metavar="X", min=0.01, max=1000, help="Start playing at this speed.")
    ] = None,
    raw: Raw = False,
    dialect: DialectName = None,
    profile: ProfileName = None,
) -> None:
    """Open a recording in the dashboard.

    Press ! to go to the cause of a failure, and ? to list the keys. Without a terminal, this prints what `show` prints.

    \b
    Examples:
      ratatoskr replay
      ratatoskr replay last --follow
      ratatoskr replay chat.sse.zst --at turn:2
      ratatoskr replay session.har
    """
    from ratatoskr.cli.loading import loaded, open_reader
    from ratatoskr.timeline.places import parse_place

    parse_place(at or "end")
    if not _has_terminal():
        if file is None:
            raise RatatoskrError(
                "replay needs a FILE when there is no terminal to pick one in; try `ratatoskr replay last`"
            )
        from ratatoskr.cli.show import print_conversation

        with loaded(file, dialect, profile, follow=follow) as timeline:
            print_conversation(timeline, at)
        return
    if (file := file or _pick_recording()) is None:
        return
    with open_reader(file) as reader:
        raise typer.Exit(
            run_dashboard(reader, follow=follow, at=at, speed=speed, raw=raw, dialect=dialect, profile=profile)
        )


def _has_terminal() -> bool:
    """Whether stdout is a terminal, or Textual's driver stands in for one under `web`."""
    return sys.stdout.isatty() or "web_driver" in os.environ.get("TEXTUAL_DRIVER", "")


def run_dashboard(
    reader: "RecordingReader",
    *,
    controls: "Controls | None" = None,
    follow: bool = False,
    at: str | None = None,
    speed: float | None = None,
    raw: bool = False,
    dialect: str | None = None,
    profile: str | None = None,
    greeting: str = "",
) -> int:
    """Block until the dashboard is closed, and return an exit code."""
    from ratatoskr.timeline.chooser import chooser_for
    from ratatoskr.timeline.indexer import Indexer
    from ratatoskr.ui.dashboard.app import Dashboard
    from ratatoskr.ui.dashboard.state import ViewState
    from ratatoskr.ui.player import Player

    indexer = Indexer(reader, chooser_for(reader.header, dialect, profile))
    player = Player(indexer, live_clock=controls.now if controls else None)
    player.begin(at, speed, follow=follow or controls is not None)
    player.message = greeting
    state = ViewState(player, controls, raw=raw)
    state.as_curl = partial(_as_curl, player.timeline)
    return Dashboard(state).run_to_exit()


def _as_curl(timeline: "Timeline", turn: "Turn", warn: Callable[[str], None]) -> str:
    from ratatoskr.share.export.curl import curl

    return "".join(curl(timeline, [turn], warn))


def _pick_recording() -> str | None:
    from ratatoskr.recording import store
    from ratatoskr.share.library.listing import listed, table
    from ratatoskr.ui.dashboard.app import RecordingPicker

    files = store.known_with_status()[::-1][:_PICKABLE]
    if not files:
        raise RatatoskrError(f"there are no recordings in {store.directory()} yet: try `ratatoskr demo`")
    heading, *rows = table(listed(files))
    index = RecordingPicker("Replay", heading, rows).run()
    return None if index is None else str(files[index][0])


def live_command(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server, with or without /v1.")],
    profile: ProfileName = None,
    model: Model = None,
    session: Session = None,
    file: Annotated[
        str | None, typer.Option("--continue", metavar="FILE", help="Go on with the chat in this recording.")
    ] = None,
    headers: HeaderLines = None,
    server_log: ServerLog = None,
    cacert: CaCert = None,
    idle_timeout: IdleTimeout = None,
    raw: Raw = False,
    output: Output = None,
    force: Force = False,
) -> None:
    """Chat with a server in the dashboard, and record the chat.

    Without --profile, the built-in one that fits the server is used. Ctrl-C cancels the running turn. When no turn is
    running, it asks whether to end the chat.

    \b
    Examples:
      ratatoskr live http://127.0.0.1:8080
      ratatoskr live http://127.0.0.1:8080 --continue last
      ratatoskr live https://api.anthropic.com --model claude-sonnet-4-5
      ratatoskr live http://127.0.0.1:8000 --profile worldtree --server-log server.log
    """
    from ratatoskr.cli.loading import loaded
    from ratatoskr.client.continuing import earlier_chat
    from ratatoskr.client.conversation import ConversationSettings
    from ratatoskr.client.guessing import find_server
    from ratatoskr.client.recorder import RecorderJob

    server = find_server(url, profile, say, header_lines=headers, cacert=cacert, quiet=idle_timeout, session=session)
    if not _can_draw_and_read_keys():
        raise RatatoskrError("`live` needs a terminal; without one, use `ratatoskr record URL --say TEXT`")
    earlier = None
    if file:
        with loaded(file) as timeline:
            earlier = earlier_chat(timeline, server.profile)
    settings = ConversationSettings(model, session, server_log, earlier=earlier)
    raise typer.Exit(_chat(RecorderJob(server, settings, path=output, force=force, command=command_line()), raw=raw))


def _chat(job: "RecorderJob", *, raw: bool, first_prompt: str | None = None) -> int:
    """Start a recorder in a process of its own, show its file in the dashboard, and return an exit code."""
    from ratatoskr.client.recorder import RecorderProcess
    from ratatoskr.timeline.opening import open_reader

    with RecorderProcess(job) as recorder:
        import_module("ratatoskr.ui.dashboard.app")  # as slow as the recorder's start, so do both at once
        with open_reader(recorder.wait_until_ready()) as reader:
            if first_prompt:
                recorder.send(first_prompt)
            code = 0 if recorder.signals else run_dashboard(reader, controls=recorder, raw=raw)
    say_where(recorder.state.path, recorder.state.loss)
    if recorder.state.answered and job.server.origin == "live":
        say(f"continue it with: ratatoskr live URL --continue {shlex.quote(str(recorder.state.path))}")
    return code


def _can_draw_and_read_keys() -> bool:
    """Whether the dashboard can draw and read keys: stdin and stdout are both terminals, or `web` runs it."""
    return _has_terminal() and sys.stdin.isatty() == sys.stdout.isatty()


def demo_command(
    agent: Annotated[bool, typer.Option("--agent", help="Debug a small broken agent, from its run to a test.")] = False,
    serve: Annotated[
        bool, typer.Option("--serve", help="Only start that agent's model, so that you can take each step yourself.")
    ] = False,
    raw: Raw = False,
    output: Output = None,
    force: Force = False,
) -> None:
    """Try Ratatoskr on a scripted server, with no key or network.

    By itself, this opens a chat in the dashboard. With --agent, it debugs a small broken agent, and leaves a copy in
    ./ratatoskr-demo for you to try. Without a terminal, it prints what the dashboard would show.

    \b
    Examples:
      ratatoskr demo
      ratatoskr demo --agent
      ratatoskr demo --agent --serve
    """
    if serve:
        from ratatoskr.cli.demos.tour import serve_model

        if output:
            raise RatatoskrError("--serve records nothing, so it takes no -o; give that to `ratatoskr run`")
        serve_model()
        return
    run_demo = _agent_demo if agent else _chat_demo
    run_demo(raw=raw, output=output, force=force)


def _chat_demo(*, raw: bool, output: Path | None, force: bool) -> NoReturn:
    from ratatoskr.cli.demos.worldtree import FIRST_PROMPT, demo_server
    from ratatoskr.cli.show import print_conversation
    from ratatoskr.client.backend import Backend
    from ratatoskr.client.conversation import ConversationSettings
    from ratatoskr.client.headless import record_conversation
    from ratatoskr.client.recorder import RecorderJob
    from ratatoskr.dialects.profiles.registry import builtin_profile

    with demo_server() as demo:
        server = Backend(demo.url, builtin_profile("worldtree"), send_key=False, is_demo=True)
        settings = ConversationSettings(server_log=demo.server_log)
        if _can_draw_and_read_keys():
            code = _chat(
                RecorderJob(server, settings, path=output, force=force, command=command_line()),
                raw=raw,
                first_prompt=FIRST_PROMPT,
            )
        else:
            say("there is no terminal for the dashboard, so the scripted first turn is recorded and printed")
            with capturing(output, force) as capture:
                code = record_conversation(capture, server, settings, [FIRST_PROMPT])
                print_conversation(capture.indexer.timeline, None)
            say_where(capture.writer.path, capture.writer.loss)
    say("next, debug a broken agent: ratatoskr demo --agent")
    raise typer.Exit(code)


def _agent_demo(*, raw: bool, output: Path | None, force: bool) -> NoReturn:
    from ratatoskr.cli.demos.tour import show_the_path
    from ratatoskr.cli.loading import open_reader

    def watch(recording: Path) -> int:
        with open_reader(str(recording)) as reader:
            return run_dashboard(reader, raw=raw, greeting=_GREETING)

    raise typer.Exit(show_the_path(output, watch if _can_draw_and_read_keys() else None, force=force))


def web_command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="COMMAND", help="`demo` (the default), `replay FILE` or `live URL`."),
    ] = None,
    port: Port = 0,
    bind: Bind = loopback.HOST,
    allow_host: AllowHost = None,
) -> None:
    """Serve the dashboard to a browser. Open the URL that it prints, which holds a token.

    A chat goes on when its page is closed or reloaded. Any option that is not listed here goes to the command.

    \b
    Examples:
      ratatoskr web
      ratatoskr web replay last
      ratatoskr web --port 8900 live http://127.0.0.1:8000 --profile worldtree
    """
    arguments = arguments or ["demo"]
    names_a_recording = arguments[0] == "replay" or "--continue" in arguments
    if names_a_recording and "last" in arguments:  # once, so that a reload shows the same recording
        path = last_path()
        arguments = [path if word == "last" else word for word in arguments]
    output = _check_served_command(arguments)
    try:
        from ratatoskr.ui.web.server import DashboardServer, serve
    except ModuleNotFoundError as error:
        raise missing_extra("`web`", "web", error) from None

    def announce(url: str) -> None:
        print(url, flush=True)
        say(f"serving `{arguments[0]}` there, to anyone who has that URL; Ctrl-C stops")

    if not loopback.is_loopback(bind):
        warn(
            "the token and everything on the screen travel unencrypted, so `ssh -L` is safer. "
            "To open the page from another machine by this one's name, add --allow-host NAME"
        )
    serve(DashboardServer(arguments, [bind, *(allow_host or [])], say, output), bind, port, announce)


def _check_served_command(arguments: list[str]) -> Path | None:
    """Refuse now what would otherwise fail in every tab. Returns the command's `-o`."""
    from ratatoskr.cli import build_app
    from ratatoskr.cli.loading import open_reader
    from ratatoskr.client.backend import parse_url
    from ratatoskr.dialects.profiles.loading import load_profile
    from ratatoskr.recording import store

    name, *rest = arguments
    if name not in _DASHBOARDS:
        raise RatatoskrError(f"`web` serves `demo`, `replay FILE` or `live URL`, not {name}")
    command = typer.main.get_group(build_app(name)).commands[name]
    given = command.make_context(f"ratatoskr {name}", rest).params
    if given.get("serve"):
        raise RatatoskrError("`demo --serve` has no dashboard to serve; run it without `web`")
    if url := given.get("url"):
        parse_url(url)
    if profile := given.get("profile"):
        load_profile(profile)
    file = given.get("file")
    if file == "-":
        raise RatatoskrError("`web` cannot replay stdin; save it first with `ratatoskr export - -o FILE.sse.zst`")
    if file:
        open_reader(file).close()
    if not given.get("output"):
        return None
    store.check_free(output := Path(given["output"]), force=given["force"])
    return output
