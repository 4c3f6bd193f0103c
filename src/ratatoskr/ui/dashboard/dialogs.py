"""Help, and picking one of a list."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import OptionList, Static

from ratatoskr.core.safetext import safe_line
from ratatoskr.ui.dashboard import keys

_MOUSE = (
    "Click a word to land on the event that carried it, a wire row to see its words marked, the strip to seek, "
    "and ▸ to unfold. On the strip, ┼ starts a turn, ‖ is a stall, and ▲ and ✖ are findings. "
    "Hold shift to select text with the terminal."
)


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
    """Dismissed with the index of the row that was picked."""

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
