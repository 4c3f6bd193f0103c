"""Step out of the dashboard to run `resend` on a turn."""

import os
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from textual.app import App, SuspendNotSupported

from ratatoskr.timeline.turn import Turn
from ratatoskr.ui.player.player import Player


def has_repair(player: Player, turn: Turn) -> bool:
    return any(each.blame and each.blame.repair for each in player.reports_about(turn.position))


def resend(app: App[object], player: Player, turn: Turn | None, flags: str) -> str:
    """Returns what to say on the way back."""
    file = Path(player.timeline.reader.name)
    if turn is None or not file.is_file():
        return "there is no turn here" if turn is None else "resend needs a file, and this came from a pipe"
    try:
        command = ["resend", str(file.absolute()), "--turn", str(turn.number), *shlex.split(flags)]
        with app.suspend():
            with suppress(KeyboardInterrupt, EOFError, OSError):
                subprocess.run([sys.executable, "-P", "-m", "ratatoskr", *command])
                input("Press enter to go back. ")
            if not os.isatty(2):
                _leave_a_closed_terminal(app)
    except ValueError as error:
        return f"resend: {error}"
    except SuspendNotSupported:
        return f"resend needs a terminal: ratatoskr {shlex.join(command)}"
    return ""


def _leave_a_closed_terminal(app: App[object]) -> None:
    """Textual would wait for ever to write to it."""
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    app.exit()
