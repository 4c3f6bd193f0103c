"""The boxes that a person types into: one for turns, and one for a search, a filter or a place."""

import asyncio
from collections.abc import Callable

from textual import events
from textual.widget import Widget
from textual.widgets import Input, TextArea

from ratatoskr.core.safetext import safe

_NEW_LINE_KEYS = ("ctrl+j", "shift+enter", "alt+enter")


async def _edit_in_order(box: Widget, event: events.Key) -> None:
    """Apply a key such as backspace at once. Textual sends it by way of the app, where later letters overtake it."""
    bound = None if event.is_printable else box.screen.active_bindings.get(event.key)
    if bound and bound.node is box:
        event.prevent_default()
        event.stop()
        await box.run_action(bound.binding.action)


class AnswerBox(Input):
    def __init__(self) -> None:
        super().__init__(compact=True)
        self.cursor_blink = False

    async def typed(self) -> str:
        """The text, once every key that is on its way here has arrived."""
        arrived = asyncio.Event()
        if self.call_later(arrived.set):
            await arrived.wait()
        return self.value

    async def _on_key(self, event: events.Key) -> None:
        await _edit_in_order(self, event)


class PromptBox(TextArea):
    """Where a turn is typed. Up and down recall `history`, which is the recording's prompts."""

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
