"""Every key in one table, which feeds the bindings, the help, the palette and the user's own key file."""

import os
from pathlib import Path

from msgspec import Struct
from textual.keys import format_key

from ratatoskr.errors import RatatoskrError
from ratatoskr.profiles.mistakes import parse_toml
from ratatoskr.textfile import read_text


class Key(Struct, frozen=True):
    keys: str
    action: str
    help: str


GROUPS = {
    "Move through the recording": {
        "play": Key("space", "play", "Play or pause"),
        "faster": Key("plus,equals_sign", "speed(1)", "Play faster"),
        "slower": Key("minus", "speed(-1)", "Play slower"),
        "step-back": Key("left", "step(-1)", "One step back"),
        "step": Key("right", "step(1)", "One step on"),
        "second-back": Key("shift+left", "second(-1)", "One second back"),
        "second": Key("shift+right", "second(1)", "One second on"),
        "word-back": Key("b", "word(-1)", "Back to an event with text"),
        "word": Key("w", "word(1)", "On to an event with text"),
        "turn-back": Key("left_square_bracket", "turn(-1)", "Previous turn"),
        "turn": Key("right_square_bracket", "turn(1)", "Next turn"),
        "start": Key("home", "start", "Go to the start"),
        "end": Key("end", "end", "Go to the end, and follow"),
        "go-to": Key("g", "ask('go')", "Go to an event, time or turn"),
        "search": Key("slash", "ask('search')", "Search"),
        "next-match": Key("n", "match(1)", "Next match"),
        "previous-match": Key("N", "match(-1)", "Previous match"),
        "finding": Key("exclamation_mark", "finding", "Next finding"),
    },
    "Panes": {
        "next-pane": Key("tab", "pane(1)", "Next pane"),
        "previous-pane": Key("shift+tab", "pane(-1)", "Previous pane"),
        "up": Key("up,k", "move(-1)", "Scroll up; in Wire, the row above"),
        "down": Key("down,j", "move(1)", "Scroll down; in Wire, the row below"),
        "page-up": Key("pageup", "page(-1)", "A page up"),
        "page-down": Key("pagedown", "page(1)", "A page down"),
        "open": Key("enter", "activate", "Open the row, or what is folded"),
        "zoom": Key("z", "zoom", "Fill the screen with this pane"),
        "filter": Key("f", "ask('filter')", "Filter the wire"),
        "turns-only": Key("s", "turns_only", "Hide or show side channels in Wire"),
        "thinking": Key("t", "thinking", "Fold or unfold thinking"),
        "markdown": Key("m", "markdown", "Markdown or raw text"),
        "copy": Key("y", "copy", "Copy the reply, event or request"),
        "theme": Key("d", "theme", "Dark or light"),
    },
    "Session": {
        "prompt": Key("i", "prompt", "Type in the prompt box"),
        "choose": Key("p", "choose", "Pick a persona or model"),
        "leave": Key("escape", "leave", "Leave the box, search or zoom"),
        "help": Key("question_mark", "help", "Help"),
        "quit": Key("q", "app.quit", "Quit"),
    },
}
KEYS = {name: key for group in GROUPS.values() for name, key in group.items()}
FIXED = {
    "ctrl+c": "Cancel the turn; again, or when idle, quit",
    "ctrl+p": "Command palette",
    "ctrl+j": "New line in the prompt box (also shift+enter)",
    "↑ ↓": "Earlier prompts, in the prompt box",
}


def key_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "ratatoskr" / "keys.toml"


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
