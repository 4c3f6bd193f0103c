"""What the dashboard can do in a live session: send, pick who answers, and act on the session."""

from collections.abc import Callable

from textual.screen import Screen

from ratatoskr.core import jsontext
from ratatoskr.core.controls import ChatAction, Controls
from ratatoskr.ui.dashboard.dialogs import Picker, PromptBox
from ratatoskr.ui.dashboard.state import ViewState


class Chat:
    def __init__(
        self, state: ViewState, screen: Screen[None], *, follow: Callable[[], None], ask_for_name: Callable[[], None]
    ) -> None:
        """`follow` goes to the live end. `ask_for_name` asks who should answer, if the server has listed nobody."""
        self._state, self._screen = state, screen
        self._follow, self._ask_for_name = follow, ask_for_name
        controls = state.controls
        self.prompt = PromptBox(self._send, self._prompts) if controls and controls.can_send else None

    def focus_prompt(self) -> None:
        if self._controls():
            self._screen.set_focus(self.prompt)

    def act(self, action: ChatAction) -> None:
        if controls := self._controls():
            self._follow()
            if controls.busy and action != "drop-connection":
                self._state.pending = "queued until this turn ends"
            controls.act(action)

    def pick_choice(self) -> None:
        if not self._controls():
            return
        offered, current = (self._state.note(kind, self._state.timeline.last) for kind in ("choices", "choice"))
        choices = [jsontext.as_object(choice) for choice in jsontext.as_list(offered and offered.data)]
        if not choices:
            self._ask_for_name()
            return
        ids = [jsontext.as_text(choice.get("id")) for choice in choices]
        labels = [jsontext.as_text(choice.get("label")) for choice in choices]
        rows = [key if name in ("", key) else f"{name} ({key})" for key, name in zip(ids, labels, strict=True)]
        picker = Picker("Talk to", rows, ids.index(current.text) if current and current.text in ids else 0)
        self._screen.app.push_screen(picker, lambda index: self.choose("" if index is None else ids[index]))

    def choose(self, choice: str) -> None:
        if choice and (controls := self._controls()):
            controls.choose(choice)

    def _controls(self) -> Controls | None:
        if self.prompt is None:
            self._state.player.message = "there is no chat here; `ratatoskr live URL` has one"
        return self._state.controls if self.prompt else None

    def _send(self, text: str) -> None:
        assert self._state.controls
        self._follow()
        if self._state.controls.busy:
            self._state.pending = "queued until this turn ends"
        self._state.controls.send(text)
        self._state.woken.set()

    def _prompts(self) -> list[str]:
        return [turn.request.prompt for turn in self._state.timeline.turns if turn.request.prompt]
