"""`replay`: the dashboard."""

import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from ratatoskr.cli.options import At, DialectName, ProfileName, Raw
from ratatoskr.core.errors import RatatoskrError

if TYPE_CHECKING:
    from ratatoskr.core.controls import Controls
    from ratatoskr.recording.reader import RecordingReader

_PICKABLE = 50


def replay_command(
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="A recording, `last`, `-` or another tool's file. Omit it to pick one."),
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
    """Watch and scrub a recording in the dashboard. With no terminal, print what `show` prints.

    \b
    Examples:
      ratatoskr replay
      ratatoskr replay last --follow
      ratatoskr replay chat.sse.zst --at turn:2
      ratatoskr replay session.har
    """
    from ratatoskr.cli.loading import loaded, open_reader
    from ratatoskr.recording import store
    from ratatoskr.timeline.places import parse_place

    parse_place(at or "end")
    if follow and file == "last":
        file = str(store.last(to_follow=True))
    if not has_terminal():
        if file is None:
            raise RatatoskrError("replay needs a FILE when there is no terminal to pick one in")
        from ratatoskr.cli.show import print_conversation

        with loaded(file, dialect, profile, hide_echoes=False, follow=follow) as timeline:
            print_conversation(timeline, at)
        return
    if (file := file or _pick()) is None:
        return
    with open_reader(file) as reader:
        raise typer.Exit(
            run_dashboard(reader, follow=follow, at=at, speed=speed, raw=raw, dialect=dialect, profile=profile)
        )


def has_terminal() -> bool:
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
    from ratatoskr.share.export.writing import formatter
    from ratatoskr.timeline.indexer import Indexer
    from ratatoskr.timeline.reading import reading_for
    from ratatoskr.ui.dashboard.app import Dashboard
    from ratatoskr.ui.dashboard.scene import Scene
    from ratatoskr.ui.player.player import Player

    indexer = Indexer(reader, reading_for(reader.header, dialect, profile))
    player = Player(indexer, live_clock=controls.now if controls else None)
    player.begin(at, speed, follow=follow or controls is not None)
    player.message = greeting
    scene = Scene(player, controls, raw=raw)
    scene.as_curl = lambda turn, warn: "".join(formatter("curl")(player.timeline, [turn], warn))
    return Dashboard(scene).run_to_exit()


def _pick() -> str | None:
    from ratatoskr.recording import store
    from ratatoskr.share.library.listing import listed, table
    from ratatoskr.ui.dashboard.app import Chooser

    files = store.known_with_status()[::-1][:_PICKABLE]
    if not files:
        raise RatatoskrError(f"there are no recordings in {store.directory()} yet: try `ratatoskr demo`")
    heading, *rows = table(listed(files))
    index = Chooser("Replay", heading, rows).run()
    return None if index is None else str(files[index][0])
