"""The dashboard's screen holds the panes and the bars, and carries out what each key asks for."""

import os
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from textual import events
from textual.app import App, ComposeResult, SuspendNotSupported
from textual.binding import Binding
from textual.containers import Horizontal
from textual.screen import Screen
from textual.widgets import Label

from ratatoskr.core import units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Frame
from ratatoskr.core.safetext import safe
from ratatoskr.timeline.sources import describe_source
from ratatoskr.timeline.turn import Turn
from ratatoskr.ui.dashboard.arrangement import PaneGrid
from ratatoskr.ui.dashboard.bars import Hints, PlaybackBar, TitleBar
from ratatoskr.ui.dashboard.chat import Chat
from ratatoskr.ui.dashboard.dialogs import AnswerBox, Help, RequestEditor
from ratatoskr.ui.dashboard.editor import command_to_open, run_editor
from ratatoskr.ui.dashboard.keys import KEYS, shown
from ratatoskr.ui.dashboard.palette import DARK, LIGHT
from ratatoskr.ui.dashboard.panes.resend import ResendPane
from ratatoskr.ui.dashboard.resending import body_to_edit, file_to_resend_from, parse_flags
from ratatoskr.ui.dashboard.state import ViewState
from ratatoskr.ui.player import Player

_KEYS_WHILE_TYPING = ("leave", "next-pane", "previous-pane", "page-up", "page-down")
_QUESTIONS = {
    "search": ("search", "text in the transcript or on the wire"),
    "go": ("go to", "120, 3.5s or turn:2"),
    "filter": ("filter", "word, -word, a|b, event:NAME, turn:2, stream:2; empty for all"),
    "resend": ("resend", "flags, such as --edit, --repair, --times 5 or --to URL; enter sends it"),
    "choose": ("talk to", "the name of a persona or model; the server has listed none"),
}


class DashboardScreen(Screen[None], inherit_bindings=False):
    AUTO_FOCUS = ""
    # With priority a key acts before the next is routed, so what is typed straight after `/` or `i` lands in the box.
    BINDINGS = [
        Binding("enter", "answer", priority=True),
        *(Binding(key.keys, f"perform({name!r})", key.help, id=name, priority=True) for name, key in KEYS.items()),
        *(Binding(str(digit), f"pick_pane({digit})", priority=True) for digit in range(10)),
    ]

    def __init__(self, state: ViewState) -> None:
        super().__init__()
        self.state = state
        self.player: Player = state.player
        self.player.shows_side_channels = False
        self.arrangement: PaneGrid = PaneGrid(state)
        state.show_pane, state.repaint = self.arrangement.choose_titled, self.paint
        state.show_path, state.show_prompt = self.arrangement.show_path, self.arrangement.show_prompt
        state.pane_hints = self.arrangement.hints
        state.press = partial(self.call_later, self.action_perform)
        self._title = TitleBar(state, "title")
        self._playback = PlaybackBar(state, "playback")
        self._hints = Hints(state, "hints")
        self.chat: Chat = Chat(state, self, follow=self.follow, ask_for_name=partial(self.ask, "choose"))
        self._prompt = self.chat.prompt
        self._question = ""
        self._jump: tuple[int, int] | None = None  # the last one to another end: from where, and to where
        self._answer = AnswerBox()
        self._asking = Horizontal(Label(), self._answer, id="question")

    def compose(self) -> ComposeResult:
        yield self._title
        yield self.arrangement
        if self._prompt:
            yield self._prompt
        yield self._playback
        yield self._asking
        yield self._hints

    def paint(self) -> None:
        self.state.typing = self._prompt is not None and self.focused is self._prompt
        self._asking.display, self._hints.display = bool(self._question), not self._question
        self.arrangement.redraw()
        for bar in (self._title, self._playback, self._hints):
            bar.redraw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "answer":
            return self.focused is self._answer
        if action == "pick_pane":
            return self.focused is None
        return action != "perform" or self.focused is None or parameters[0] in _KEYS_WHILE_TYPING

    def action_perform(self, name: str) -> None:
        self.player.message = ""
        key = KEYS[name]
        attrgetter(key.method)(self)(*key.arguments)
        self.state.woken.set()
        self.paint()

    def action_pick_pane(self, digit: int) -> None:
        self.player.message = "" if self.arrangement.choose_numbered(digit) else f"pane {digit} has nothing to show"
        self.paint()

    def on_mount(self) -> None:
        self.set_focus(self._prompt)

    def on_screen_resume(self) -> None:
        self.paint()

    def on_resize(self) -> None:
        self.paint()

    def on_descendant_focus(self) -> None:
        self.paint()

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if event.widget not in (self._prompt, self._answer, self._hints):
            self._stop_typing()
            self.paint()

    def on_paste(self, event: events.Paste) -> None:
        """What is pasted while looking around goes to the prompt box."""
        if self._prompt and self.focused is None:
            self.set_focus(self._prompt)
            self._prompt.post_message(events.Paste(event.text).stop())

    def follow(self) -> None:
        self.player.follow()
        for _, pane in self.arrangement.panes:
            pane.viewport.reset()

    def find_next(self, direction: int) -> None:
        if self.state.query:
            self.player.find(self.state.query, direction)
        else:
            self.ask("search")

    def show_next_finding(self) -> None:
        finding = self.player.next_finding()
        if finding and self.arrangement.panes.opened:
            self.arrangement.show_path(finding)
        elif finding:
            self.arrangement.choose_titled("Findings")

    def show_prompt(self) -> None:
        self.arrangement.show_prompt(self.player.turn)

    def go_to_other_end(self) -> None:
        """Jump to where the pane's subject came from or went to. Straight after a jump, jump back."""
        here = self.player.position
        there = self._jump[0] if self._jump and self._jump[1] == here else self.arrangement.current.other_end()
        if there is None:
            self.player.message = "nothing here has another end: pick a part in Context, a finding or a tool call"
        else:
            self.player.seek(there)
            self._jump = None if self._jump == (there, here) else (here, there)
            if opened := self.arrangement.panes.opened:  # an opened pane does not follow the cursor
                self.arrangement.choose(self.arrangement.panes.transcript if self._jump else opened[-1])
            if self._jump and (turn := self._turn_to_resend()) and turn is not self.player.turn:
                back, again = (shown(self.state.keymap[name]) for name in ("other-end", "resend"))
                self.player.message = f"it came from here; {back} goes back, and {again} repairs turn {turn.number}"

    def edit_source(self) -> None:
        if source := self.arrangement.current.source():
            self.player.message = _edit(self.app, source)
        else:
            self.player.message = "no line of code is known here: pick a finding, or a prompt or a tool in Context"

    def _turn_to_resend(self) -> Turn | None:
        """Straight after a jump from a finding to its origin, it is still the finding's turn that needs the repair."""
        if self._jump and self._jump[1] == self.player.position:
            left = self.player.timeline.turn_at(self._jump[0])
            if left and _has_repair(self.player, left):
                return left
        return self.arrangement.current.turn_to_resend()

    def toggle_thread(self) -> None:
        turn = self.player.turn
        self.state.narrow_to(self.state.thread or (turn.thread if turn and turn.lineage else None))

    def next_pane(self, direction: int) -> None:
        self._stop_typing()
        self.arrangement.choose_next(direction)

    def toggle_zoom(self) -> None:
        self.state.zoomed = not self.state.zoomed

    def toggle_side_channels(self) -> None:
        self.player.shows_side_channels = not self.player.shows_side_channels
        self.player.set_filter(self.player.filter.query if self.player.filter else "")

    def toggle_markdown(self) -> None:
        self.state.markdown = not self.state.markdown

    def toggle_theme(self) -> None:
        self.app.theme = LIGHT if self.app.current_theme.dark else DARK

    def copy_pane(self) -> None:
        self._copy(self.arrangement.current.copy)

    def copy_as_curl(self) -> None:
        turn, remarks = self.player.turn, list[str]()
        self._copy(lambda: self.state.as_curl(turn, remarks.append).strip() if turn else "")
        self.player.message = "; ".join([self.player.message, *remarks])

    def _copy(self, make_text: Callable[[], str]) -> None:
        try:
            text = make_text()
        except RatatoskrError as error:
            self.player.message = str(error)
            return
        if text:
            self.app.copy_to_clipboard(safe(text.replace("\r\n", "\n")))
        self.player.message = f"copied {units.counted(len(text), 'character')}" if text else "nothing to copy here"

    def show_help(self) -> None:
        self.app.push_screen(Help(self.state.keymap))

    def leave(self) -> None:
        if self.focused:
            self._stop_typing()
        elif self.state.query:
            self.state.query = ""
            self.player.find("")
        elif self.arrangement.panes.opened:
            self.arrangement.go_back()
        elif self.state.zoomed:
            self.state.zoomed = False
        else:
            self.state.thread = None

    def ask(self, question: str) -> None:
        self._question = question
        title, self._answer.placeholder = _QUESTIONS[question]
        self._asking.query_one(Label).update(title)
        self._answer.value = self.player.filter.query if question == "filter" and self.player.filter else ""
        if question == "resend" and (turn := self._turn_to_resend()):
            self._asking.query_one(Label).update(f"{title} turn {turn.number}")
            self._answer.value = "--repair" if _has_repair(self.player, turn) else "--edit"
        self._asking.display = True
        self.set_focus(self._answer)

    async def action_answer(self) -> None:
        question, answer = self._question, await self._answer.typed()
        self._stop_typing()
        if question == "search":
            self.state.query = answer
            self.player.find(answer)
        elif question == "filter":
            self.player.set_filter(answer)
            self.arrangement.choose_titled("Wire")
        elif question == "resend":
            self._resend(answer)
        elif question == "choose":
            self.chat.choose(answer.strip())
        elif answer.strip():
            try:
                self.player.go_to(answer)
            except RatatoskrError as error:
                self.player.message = str(error)
        self.state.woken.set()
        self.paint()

    def _resend(self, typed: str) -> None:
        if (turn := self._turn_to_resend()) is None:
            self.player.message = "there is no turn here"
            return
        try:
            file, flags = file_to_resend_from(self.state.timeline), parse_flags(typed)
            body = body_to_edit(turn) if "--edit" in flags else None
        except RatatoskrError as error:
            self.player.message = str(error)
            return

        def send(edited: str | None) -> None:
            is_dropped = body is not None and edited is None
            if not is_dropped:
                others = [flag for flag in flags if flag != "--edit"]
                self.arrangement.open(ResendPane(self.state, file, turn, others, None if edited == body else edited))

        if body is None:
            send(None)
        else:
            self.app.push_screen(RequestEditor(f"The request of turn {turn.number}", body), send)

    def _stop_typing(self) -> None:
        self._question = ""
        self.set_focus(None)


def _has_repair(player: Player, turn: Turn) -> bool:
    return any(report.blame and report.blame.repair for report in player.checker.gravest_first(turn))


def _edit(app: App[object], source: Frame) -> str:
    """Leave the dashboard until the editor returns. Return the message to show afterwards."""
    try:
        command, had_terminal = command_to_open(source), os.isatty(2)
        with app.suspend():
            message = run_editor(command)
            if had_terminal and not os.isatty(2):
                _leave_a_closed_terminal(app)
    except RatatoskrError as error:
        return str(error)
    except SuspendNotSupported:
        return f"an editor needs a terminal; the line is {describe_source(source)}"
    return message


def _leave_a_closed_terminal(app: App[object]) -> None:
    """Exit without the terminal, because Textual would wait for ever to write to it."""
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    app.exit()
