"""Lists every key. The bindings, the help, the command palette and the user's key file all use this table."""

from pathlib import Path

from msgspec import Struct
from textual.keys import format_key

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.settings import parse_toml
from ratatoskr.core.textfile import read_text
from ratatoskr.recording.store import config_file


class Key(Struct, frozen=True):
    keys: str  # Textual's names, separated by commas
    method: str  # what it calls, as a path from the `DashboardScreen`, such as "player.step"
    help: str
    arguments: tuple[object, ...] = ()


GROUPS = {
    "Move through the recording": {
        "play": Key("space", "player.toggle", "Play or pause"),
        "faster": Key("plus,equals_sign", "player.change_speed", "Play faster", (1,)),
        "slower": Key("minus", "player.change_speed", "Play slower", (-1,)),
        "step-back": Key("left", "player.step", "One step back", (-1,)),
        "step": Key("right", "player.step", "One step on", (1,)),
        "second-back": Key("shift+left", "player.step_seconds", "One second back", (-1,)),
        "second": Key("shift+right", "player.step_seconds", "One second on", (1,)),
        "word-back": Key("b", "player.step_text", "Back to an event with text", (-1,)),
        "word": Key("w", "player.step_text", "On to an event with text", (1,)),
        "turn-back": Key("left_square_bracket", "player.step_turn", "Previous turn", (-1,)),
        "turn": Key("right_square_bracket", "player.step_turn", "Next turn", (1,)),
        "start": Key("home", "player.seek", "Go to the start", (0,)),
        "end": Key("end", "follow", "Go to the end, and follow"),
        "go-to": Key("g", "ask", "Go to an event, time or turn", ("go",)),
        "search": Key("slash", "ask", "Search", ("search",)),
        "next-match": Key("n", "find_next", "Next match", (1,)),
        "previous-match": Key("N", "find_next", "Previous match", (-1,)),
        "finding": Key("exclamation_mark", "show_next_finding", "The cause, and then the next finding"),
        "other-end": Key("o", "go_to_other_end", "To where this came from, or to a call's result"),
        "edit": Key("e", "edit_source", "Open the line of code in $EDITOR"),
    },
    "Panes": {
        "next-pane": Key("tab", "next_pane", "Next pane", (1,)),
        "previous-pane": Key("shift+tab", "next_pane", "Previous pane", (-1,)),
        "up": Key("up,k", "arrangement.current.move", "Scroll up; in Wire, the row above", (-1,)),
        "down": Key("down,j", "arrangement.current.move", "Scroll down; in Wire, the row below", (1,)),
        "page-up": Key("pageup", "arrangement.page", "A page up", (-1,)),
        "page-down": Key("pagedown", "arrangement.page", "A page down", (1,)),
        "open": Key("enter", "arrangement.current.activate", "Open the finding or the row; fold or unfold"),
        "zoom": Key("z", "toggle_zoom", "Fill the screen with this pane"),
        "filter": Key("f", "ask", "Filter the wire", ("filter",)),
        "turns-only": Key("s", "toggle_side_channels", "Show or hide side channels in Wire"),
        "thread": Key("T", "toggle_thread", "Narrow the transcript to this thread, or widen it"),
        "fold": Key("F", "arrangement.panes.run.fold_all", "Fold or unfold all threads in Run"),
        "sort": Key("O", "arrangement.panes.run.sort", "Sort Run by cost, time or start"),
        "system-prompt": Key("P", "show_prompt", "Read the whole system prompt"),
        "thinking": Key("t", "arrangement.panes.transcript.activate", "Fold or unfold thinking"),
        "markdown": Key("m", "toggle_markdown", "Markdown or raw text"),
        "copy": Key("y", "copy_pane", "Copy the reply, event, request or finding"),
        "curl": Key("c", "copy_as_curl", "Copy the turn's request as curl"),
        "theme": Key("d", "toggle_theme", "Dark or light"),
    },
    "Session": {
        "prompt": Key("i", "chat.focus_prompt", "Type in the prompt box"),
        "choose": Key("p", "chat.pick_choice", "Pick a persona or model"),
        "new-session": Key("S", "chat.act", "Start a new session", ("new-session",)),
        "reload-profile": Key("L", "chat.act", "Reload the profile", ("reload-profile",)),
        "drop": Key("x", "chat.act", "Drop the connection, to try resume", ("drop-connection",)),
        "resend": Key("r", "ask", "Send this turn again, changed", ("resend",)),
        "leave": Key("escape", "leave", "Go back; leave the box, search or zoom"),
        "help": Key("question_mark", "show_help", "Help"),
        "quit": Key("q", "app.ask_to_quit", "Quit; a chat asks first"),
    },
}
KEYS = {name: key for group in GROUPS.values() for name, key in group.items()}
FIXED = {
    "1–9, 0": "The pane with that number; the next side channel",
    "ctrl+c": "Copy what is selected, cancel the turn, or quit",
    "ctrl+p": "Command palette",
    "ctrl+j": "New line in the prompt box (also shift+enter)",
    "↑ ↓": "Earlier prompts, in the prompt box",
}


def key_file() -> Path:
    return config_file("keys.toml")


def load_keymap() -> dict[str, str]:
    """Return the keys of each action. The user's choices replace the defaults."""
    path = key_file()
    chosen = parse_toml(read_text(path), str(path)) if path.exists() else {}
    for name, keys in chosen.items():
        if name not in KEYS:
            raise RatatoskrError(f"{path}: there is no action {name!r}; there are: {', '.join(KEYS)}")
        if not isinstance(keys, str) or not all(part.strip() for part in keys.split(",")):
            raise RatatoskrError(f'{path}: {name} must name keys, such as "x" or "ctrl+f,f3"')
    return {name: key.keys for name, key in KEYS.items()} | chosen


def shown(keys: str) -> str:
    """Return the first of an action's keys, as it is written on screen."""
    *modifiers, key = keys.split(",")[0].strip().split("+") if keys[0] != "+" else ["+"]
    return "+".join([*modifiers, format_key(key)])
