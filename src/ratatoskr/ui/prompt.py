"""The box that a person types turns into."""

from collections.abc import Callable

from textual import events
from textual.widgets import TextArea

from ratatoskr.safetext import safe

_NEW_LINE_KEYS = ("ctrl+j", "shift+enter", "alt+enter")


class PromptBox(TextArea):
    """Its history is the prompts in the recording, so it is the same whoever sent them."""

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
