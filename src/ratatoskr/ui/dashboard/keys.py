"""Every key in one table, which feeds the bindings, the help, the palette and the user's own key file."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from textual.keys import format_key

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.textfile import read_text
from ratatoskr.dialects.profiles.mistakes import parse_toml
from ratatoskr.recording.store import config_file

if TYPE_CHECKING:
    from ratatoskr.ui.dashboard.screen import DashboardScreen


class Key(Struct, frozen=True):
    keys: str
    action: Callable[["DashboardScreen"], object]
    help: str


GROUPS = {
    "Move through the recording": {
        "play": Key("space", lambda screen: screen.player.toggle(), "Play or pause"),
        "faster": Key("plus,equals_sign", lambda screen: screen.player.change_speed(1), "Play faster"),
        "slower": Key("minus", lambda screen: screen.player.change_speed(-1), "Play slower"),
        "step-back": Key("left", lambda screen: screen.player.step(-1), "One step back"),
        "step": Key("right", lambda screen: screen.player.step(1), "One step on"),
        "second-back": Key("shift+left", lambda screen: screen.player.step_seconds(-1), "One second back"),
        "second": Key("shift+right", lambda screen: screen.player.step_seconds(1), "One second on"),
        "word-back": Key("b", lambda screen: screen.player.step_text(-1), "Back to an event with text"),
        "word": Key("w", lambda screen: screen.player.step_text(1), "On to an event with text"),
        "turn-back": Key("left_square_bracket", lambda screen: screen.player.step_turn(-1), "Previous turn"),
        "turn": Key("right_square_bracket", lambda screen: screen.player.step_turn(1), "Next turn"),
        "start": Key("home", lambda screen: screen.player.seek(0), "Go to the start"),
        "end": Key("end", lambda screen: screen.follow(), "Go to the end, and follow"),
        "go-to": Key("g", lambda screen: screen.ask("go"), "Go to an event, time or turn"),
        "search": Key("slash", lambda screen: screen.ask("search"), "Search"),
        "next-match": Key("n", lambda screen: screen.find_next(1), "Next match"),
        "previous-match": Key("N", lambda screen: screen.find_next(-1), "Previous match"),
        "finding": Key("exclamation_mark", lambda screen: screen.show_next_finding(), "Next finding"),
        "other-end": Key(
            "o", lambda screen: screen.go_to_other_end(), "To where this came from, or to a call's result"
        ),
    },
    "Panes": {
        "next-pane": Key("tab", lambda screen: screen.next_pane(1), "Next pane"),
        "previous-pane": Key("shift+tab", lambda screen: screen.next_pane(-1), "Previous pane"),
        "up": Key("up,k", lambda screen: screen.arrangement.current.move(-1), "Scroll up; in Wire, the row above"),
        "down": Key("down,j", lambda screen: screen.arrangement.current.move(1), "Scroll down; in Wire, the row below"),
        "page-up": Key("pageup", lambda screen: screen.arrangement.page(-1), "A page up"),
        "page-down": Key("pagedown", lambda screen: screen.arrangement.page(1), "A page down"),
        "open": Key("enter", lambda screen: screen.arrangement.current.activate(), "Open the row, or what is folded"),
        "zoom": Key("z", lambda screen: screen.toggle_zoom(), "Fill the screen with this pane"),
        "filter": Key("f", lambda screen: screen.ask("filter"), "Filter the wire"),
        "turns-only": Key("s", lambda screen: screen.toggle_side_channels(), "Show or hide side channels in Wire"),
        "thread": Key("T", lambda screen: screen.toggle_thread(), "Narrow the transcript to this thread, or widen it"),
        "thinking": Key("t", lambda screen: screen.arrangement.panes.transcript.activate(), "Fold or unfold thinking"),
        "markdown": Key("m", lambda screen: screen.toggle_markdown(), "Markdown or raw text"),
        "copy": Key("y", lambda screen: screen.copy_pane(), "Copy the reply, event or request"),
        "curl": Key("c", lambda screen: screen.copy_as_curl(), "Copy the turn's request as curl"),
        "theme": Key("d", lambda screen: screen.toggle_theme(), "Dark or light"),
    },
    "Session": {
        "prompt": Key("i", lambda screen: screen.chat.focus_prompt(), "Type in the prompt box"),
        "choose": Key("p", lambda screen: screen.chat.pick_choice(), "Pick a persona or model"),
        "new-session": Key("S", lambda screen: screen.chat.act("new-session"), "Start a new session"),
        "reload-profile": Key("L", lambda screen: screen.chat.act("reload-profile"), "Reload the profile"),
        "drop": Key("x", lambda screen: screen.chat.act("drop-connection"), "Drop the connection, to try resume"),
        "resend": Key("r", lambda screen: screen.ask("resend"), "Send this turn again, changed"),
        "leave": Key("escape", lambda screen: screen.leave(), "Leave the box, search or zoom"),
        "help": Key("question_mark", lambda screen: screen.show_help(), "Help"),
        "quit": Key("q", lambda screen: screen.app.exit(), "Quit"),
    },
}
KEYS = {name: key for group in GROUPS.values() for name, key in group.items()}
FIXED = {
    "1–9, 0": "The pane with that number; the next side channel",
    "ctrl+c": "Cancel the turn; again, or when idle, quit",
    "ctrl+p": "Command palette",
    "ctrl+j": "New line in the prompt box (also shift+enter)",
    "↑ ↓": "Earlier prompts, in the prompt box",
}


def key_file() -> Path:
    return config_file("keys.toml")


def load_keymap() -> dict[str, str]:
    """The keys of each action, with the user's choices over ours."""
    path = key_file()
    chosen = parse_toml(read_text(path), str(path)) if path.exists() else {}
    for name, keys in chosen.items():
        if name not in KEYS:
            raise RatatoskrError(f"{path}: there is no action {name!r}; there are: {', '.join(KEYS)}")
        if not isinstance(keys, str) or not all(part.strip() for part in keys.split(",")):
            raise RatatoskrError(f'{path}: {name} must name keys, such as "x" or "ctrl+f,f3"')
    return {name: key.keys for name, key in KEYS.items()} | chosen


def shown(keys: str) -> str:
    """The first of an action's keys, as it is written on screen."""
    *modifiers, key = keys.split(",")[0].strip().split("+") if keys[0] != "+" else ["+"]
    return "+".join([*modifiers, format_key(key)])
