"""The Textual apps: the dashboard with its main loop, and the picker of recordings."""

import asyncio
import gc
import os
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from rich.text import Text
from textual.app import App, SystemCommand
from textual.binding import Binding
from textual.events import AppBlur
from textual.screen import Screen
from textual.widgets import Input, TextArea

from ratatoskr.core.errors import CRASHED, RatatoskrError, crash_report
from ratatoskr.core.safetext import safe_line
from ratatoskr.ui.dashboard import keys, palette
from ratatoskr.ui.dashboard.dialogs import Picker
from ratatoskr.ui.dashboard.panes.transcript import SLOW_CLOCK_AFTER
from ratatoskr.ui.dashboard.screen import DashboardScreen
from ratatoskr.ui.dashboard.state import ViewState
from ratatoskr.ui.dashboard.web_driver import ServedDriver

T = TypeVar("T")

_CANCELLING = "cancelling; ^c again quits"
_GO_ON, _END = "No, go on chatting", "Yes, end it (or press Ctrl-C)"

# Times are in seconds.
_SWITCH_SECONDS = 0.001
_FRAME = 1 / 30
_FRAME_IN_PAINTS = 7  # dearer frames are drawn less often, so that painting takes about a fifth of a core
_FRAME_WHILE_BEHIND = 0.06
_FRAME_WHILE_WAITING = 0.25
_YIELD = 0.001  # a real sleep: with none, keys wait behind the indexer
_AFTER_A_KEY = 0.02  # long enough for its frame to go out
_POLL_ACTIVE = 0.01
_POLL_IDLE = 0.05
_POLL_LONG_IDLE = 0.4
_TURNS_ON_SCREEN = 32
_ACTIVE_FOR = 2.0
_LONG_IDLE_AFTER = SLOW_CLOCK_AFTER / 1e6


class _LiveStatus(NamedTuple):
    """What can change on screen though the recording has no new entry."""

    clock_tick: int | None  # of a turn that is waiting
    recorder: object  # whether it is busy or in trouble, and the pending hint


class _ThemedApp(App[T]):
    CSS_PATH = "styles.tcss"
    TITLE = "Ratatoskr"
    BINDINGS = [Binding("ctrl+l", "redraw", priority=True)]

    def __init__(self) -> None:
        super().__init__()
        for theme in map(palette.theme, (True, False)):
            self.register_theme(theme)
        self.theme = palette.LIGHT if os.environ.get("RATATOSKR_THEME", "").lower() == "light" else palette.DARK
        self.animation_level = "none"

    def action_redraw(self) -> None:
        """`web` sends this key for a page that has just come."""
        self.screen.refresh()

    def on_app_blur(self, event: AppBlur) -> None:
        """Keep the prompt box focused when the window loses focus, or the first keys typed would be commands."""
        event.prevent_default()

    def _fatal_error(self) -> None:
        """Print our own crash report. Textual's shows every local variable, API keys included."""
        self._return_code = CRASHED
        self._exit_renderables.append(Text(crash_report(self._exception or RuntimeError())))
        self._close_messages_no_wait()


class Dashboard(_ThemedApp[None]):
    BINDINGS = [Binding("ctrl+c", "interrupt", priority=True)]

    def __init__(self, state: ViewState) -> None:
        super().__init__()
        self.state, state.keymap = state, keys.load_keymap()
        self.dashboard = DashboardScreen(state)
        self._paint_cost = 0.0  # a running mean, in seconds
        self._end_question: Picker | None = None

    @property
    def exit_code(self) -> int:
        failed = any(group.has_failed for group in self.dashboard.arrangement.groups.values())
        return self.return_code or (CRASHED if failed else 0)

    def run_to_exit(self) -> int:
        """Take over the terminal until the dashboard is closed, and return an exit code."""
        if self.state.controls:
            sys.setswitchinterval(_SWITCH_SECONDS)  # or each system call of capture waits 5 ms for a paint
        elif sys.stdout.isatty() and not os.isatty(0):  # after `curl ... | ratatoskr replay -`, stdin is spent
            os.dup2(os.open(os.ttyname(sys.stdout.fileno()), os.O_RDWR), 0)
        self.run()
        return self.exit_code

    def get_default_screen(self) -> Screen[None]:
        return self.dashboard

    def on_mount(self) -> None:
        self.set_keymap({name: chosen for name, chosen in self.state.keymap.items() if chosen != keys.KEYS[name].keys})
        self.theme_changed_signal.subscribe(self, lambda theme: self.dashboard.paint())
        if not self.is_headless:
            for name in ("SIGTERM", "SIGHUP", "SIGINT"):
                with suppress(NotImplementedError, AttributeError):  # Windows
                    asyncio.get_running_loop().add_signal_handler(getattr(signal, name), self.exit)
        self._feeder = asyncio.create_task(self._feed())

    def on_unmount(self) -> None:
        self._feeder.cancel()
        if isinstance(self._driver, ServedDriver) and self.state.controls:
            has_an_answer = any(turn.standing() for turn in self.state.timeline.turns)
            file = self.state.timeline.reader.name if has_an_answer else None
            self._driver.write_meta({"type": "chat-ended", "file": file})  # so that the page can offer to continue it

    def action_interrupt(self) -> None:
        controls, box = self.state.controls, self.focused
        if isinstance(box, Input | TextArea) and box.selected_text:
            self.copy_to_clipboard(box.selected_text)
        elif self.screen is self._end_question or self.state.pending == _CANCELLING:
            self.exit()
        elif controls and controls.can_send and controls.busy:
            controls.cancel()
            self.state.pending = _CANCELLING
            self.dashboard.paint()
        else:
            self.ask_to_quit()

    async def action_quit(self) -> None:
        """Textual binds this to Ctrl-Q."""
        self.ask_to_quit()

    def ask_to_quit(self) -> None:
        """Only a chat asks first. No letter answers yes, since the q may have been part of a word."""
        if self.dashboard.chat.prompt is None:
            self.exit()
        elif self.screen is not self._end_question:
            answers = [_GO_ON, _END]
            self._end_question = Picker("End this chat?", answers)
            self.push_screen(self._end_question, lambda index: self._end_chat_if(index == answers.index(_END)))

    def _end_chat_if(self, is_wanted: bool) -> None:
        if is_wanted:
            self.exit()
        else:
            self.dashboard.chat.focus_prompt()

    def get_system_commands(self, screen: Screen[object]) -> Iterable[SystemCommand]:
        for name, key in keys.KEYS.items():
            shown = keys.shown(self.state.keymap[name]).replace("[", "\\[")
            yield SystemCommand(key.help, shown, partial(self.state.press, name))
        for _, pane in self.dashboard.arrangement.panes:
            if pane.title.isalnum():  # a channel's name comes from the recording, and this is markup
                yield SystemCommand(f"Show {pane.title}", "pane", partial(self._show_pane, pane.title))

    def _show_pane(self, title: str) -> None:
        self.state.show_pane(title)
        self.dashboard.paint()

    async def _feed(self) -> None:
        try:
            await self._advance_and_paint()
        except RatatoskrError as error:
            self.exit(return_code=2, message=Text(f"ratatoskr: {safe_line(str(error))}"))
        except Exception as error:
            self._handle_exception(error)

    async def _advance_and_paint(self) -> None:
        """Run the main loop. Changes that come close together share a paint, and the last is always painted."""
        player, stale, shown = self.state.player, True, self._live_status()
        painted, changed = -1.0, time.monotonic()
        gc.freeze()  # modules, and then the index, live for ever: walking them would pause the screen
        while True:
            was_loading = player.loading
            if player.advance():
                stale, changed = True, time.monotonic()
            if was_loading:
                gc.freeze()
            status, now = self._live_status(), time.monotonic()
            stale |= status.recorder != shown.recorder or player.mode == "playing"
            if stale and now >= painted + self._frame_seconds():
                spent = time.thread_time()
                self.dashboard.paint()
                self._paint_cost += (time.thread_time() - spent - self._paint_cost) / 8
                stale, shown, painted = False, status, now
            elif not stale and status != shown:
                # Only time has passed. After a long silence, the transcript's clock alone is kept going.
                if now < changed + _LONG_IDLE_AFTER:
                    self.dashboard.paint()
                else:
                    self.dashboard.arrangement.groups["main"].redraw()
                shown = status
            await self._rest(is_active=stale or player.mode == "playing", quiet=now - changed)

    async def _rest(self, *, is_active: bool, quiet: float) -> None:
        player = self.state.player
        if player.busy:
            await asyncio.sleep(_AFTER_A_KEY if self.state.woken.is_set() else _YIELD)
        elif is_active or (player.live and quiet < _ACTIVE_FOR):
            await asyncio.sleep(_POLL_ACTIVE)
        else:
            poll = _POLL_IDLE if quiet < _LONG_IDLE_AFTER else _POLL_LONG_IDLE
            with suppress(TimeoutError):
                async with asyncio.timeout(poll if player.live or self.state.controls else None):
                    await self.state.woken.wait()
        self.state.woken.clear()

    def _frame_seconds(self) -> float:
        """Return the time between paints. While there is a backlog, working it off comes first."""
        player = self.state.player
        if player.loading or (player.search and player.search.running):
            return _FRAME_WHILE_WAITING
        return _FRAME_WHILE_BEHIND if player.busy else max(_FRAME, self._paint_cost * _FRAME_IN_PAINTS)

    def _live_status(self) -> _LiveStatus:
        player, controls = self.state.player, self.state.controls
        timeline, tick = self.state.timeline, None
        recent = timeline.turns[-_TURNS_ON_SCREEN:] if player.live and player.mode == "following" else []
        if waiting := [turn for turn in recent if turn.status[-1][1] == "streaming"]:
            now = player.now
            quiet = now - timeline.clock_at(max(turn.events[-1] if turn.events else turn.position for turn in waiting))
            tick = now // (1_000_000 if quiet >= SLOW_CLOCK_AFTER else 100_000)
        return _LiveStatus(tick, (self.state.pending, controls and (controls.busy, controls.trouble)))


class RecordingPicker(_ThemedApp[int]):
    """Picks one row of a table, and exits with its index."""

    BINDINGS = [Binding("ctrl+c", "quit", priority=True)]
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, title: str, heading: str, rows: Sequence[str]) -> None:
        super().__init__()
        self._picker = Picker(title, rows, heading=heading)

    def on_mount(self) -> None:
        self.push_screen(self._picker, self.exit)
