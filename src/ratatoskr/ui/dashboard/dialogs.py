"""The widgets that take input: the help, the picker, the editor of a request, and two boxes to type into."""

import asyncio
from collections.abc import Callable, Sequence

from rich.table import Table
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Input, OptionList, Static, TextArea

from ratatoskr.core import jsontext
from ratatoskr.core.safetext import safe, safe_line
from ratatoskr.ui.dashboard import keys

_MOUSE = (
    "Click a word to land on the event that carried it, a wire row to see its words marked, the strip to seek, "
    "and ▸ to unfold. On the strip, ┼ starts a turn, ‖ is a stall, and ▲ and ✖ are findings. "
    "Hold shift to select text with the terminal."
)
_NEW_LINE_KEYS = ("ctrl+j", "shift+enter", "alt+enter")


async def _edit_in_order(box: Widget, event: events.Key) -> None:
    """Apply a key such as backspace at once. Textual sends it by way of the app, where later letters overtake it."""
    bound = None if event.is_printable else box.screen.active_bindings.get(event.key)
    if bound and bound.node is box:
        event.prevent_default()
        event.stop()
        await box.run_action(bound.binding.action)


class Help(ModalScreen[None]):
    BINDINGS = [Binding("escape,q,question_mark", "dismiss", "Close")]

    def __init__(self, keymap: dict[str, str]) -> None:
        super().__init__()
        self._keymap = keymap

    def compose(self) -> ComposeResult:
        accent = f"bold {self.app.current_theme.primary}"
        table = Table.grid(padding=(0, 2))
        table.add_column(justify="right", style=accent, no_wrap=True)
        table.add_column()
        table.add_column(style="dim", no_wrap=True)
        for title, group in keys.GROUPS.items():
            table.add_row("", Text(title, "bold underline"), "")
            for name, key in group.items():
                table.add_row(Text(safe_line(keys.shown(self._keymap[name]))), key.help, name)
        for fixed, words in keys.FIXED.items():
            table.add_row(fixed, words)
        with VerticalScroll(classes="dialog") as box:
            box.border_title, box.border_subtitle = "Keys", "↑ ↓ scroll · esc close"
            yield Static(table)
            remap = f"To change a key, put its name from the last column in {safe_line(str(keys.key_file()))}"
            yield Static(Text(f"\n{_MOUSE}\n\n{remap}"))

    def on_click(self) -> None:
        self.dismiss()


class Picker(ModalScreen[int | None]):
    """Lets the user pick a row. It is dismissed with that row's index."""

    BINDINGS = [Binding("escape,q", "dismiss", "Close")]

    def __init__(self, title: str, rows: Sequence[str], highlighted: int = 0, heading: str = "") -> None:
        super().__init__()
        self._title, self._rows, self._highlighted, self._heading = title, rows, highlighted, heading

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog wide" if self._heading else "dialog") as box:
            box.border_title, box.border_subtitle = self._title, "enter pick · esc close"
            if self._heading:
                yield Static(Text(safe_line(self._heading), "dim", no_wrap=True))
            yield OptionList(*(Text(safe_line(row, 300), no_wrap=True, overflow="ellipsis") for row in self._rows))

    def on_mount(self) -> None:
        self.query_one(OptionList).highlighted = self._highlighted

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option_index)


class _JsonBox(TextArea):
    async def _on_key(self, event: events.Key) -> None:
        await _edit_in_order(self, event)


class RequestEditor(ModalScreen[str | None]):
    """Lets the user change a request's JSON. It is dismissed with the new text, or with None to send nothing."""

    BINDINGS = [Binding("escape", "dismiss", "Close"), Binding("ctrl+s", "send", "Send")]

    def __init__(self, title: str, body: str) -> None:
        super().__init__()
        self._box = _JsonBox(body, id="request", show_line_numbers=True)
        self._box.border_title, self._box.border_subtitle = title, "ctrl+s send · esc close"
        self._box.cursor_blink = False
        self._mistake = Static(id="mistake", markup=False)

    def compose(self) -> ComposeResult:
        yield self._box
        yield self._mistake

    def action_send(self) -> None:
        try:
            jsontext.loads(self._box.text)
        except ValueError as error:
            self._mistake.update(f" This is not JSON: {safe_line(str(error))}")
        else:
            self.dismiss(self._box.text)


class AnswerBox(Input):
    """Takes the answer to a question such as what to search for."""

    def __init__(self) -> None:
        super().__init__(compact=True)
        self.cursor_blink = False

    async def typed(self) -> str:
        """Return the text, once every key that is on its way here has arrived."""
        arrived = asyncio.Event()
        if self.call_later(arrived.set):
            await arrived.wait()
        return self.value

    async def _on_key(self, event: events.Key) -> None:
        await _edit_in_order(self, event)


class PromptBox(TextArea):
    """Takes the text of a turn. Up and down recall `history`, which gives the recording's prompts."""

    def __init__(self, send: Callable[[str], None], history: Callable[[], list[str]]) -> None:
        super().__init__(id="prompt", placeholder="Say something", highlight_cursor_line=False)
        self.cursor_blink = False  # a blink would repaint an idle screen for ever
        self._send = send
        self._history = history
        self._back = 0
        self._draft = ""

    async def _on_key(self, event: events.Key) -> None:
        if event.key == "enter":
            if self.text.strip():
                self._send(self.text)
                self._back = 0
                self.clear()
        elif event.key in _NEW_LINE_KEYS:
            self.insert("\n")
        elif event.key == "up" and self.navigator.is_first_wrapped_line(self.cursor_location):
            self._recall(self._back + 1)
        elif event.key == "down" and self.navigator.is_last_wrapped_line(self.cursor_location):
            self._recall(self._back - 1)
        else:
            await _edit_in_order(self, event)
            return
        event.prevent_default()
        event.stop()

    def _on_paste(self, event: events.Paste) -> None:  # type: ignore[override]
        event.text = safe(event.text.replace("\r\n", "\n").replace("\r", "\n"))

    def _recall(self, back: int) -> None:
        history = self._history()
        if not 0 <= back <= len(history):
            return
        if self._back == 0:
            self._draft = self.text
        self._back = back
        self.text = safe(history[-back]) if back else self._draft
        self.move_cursor(self.document.end)
