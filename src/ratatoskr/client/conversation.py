"""A conversation with a server, driven by its profile. Several may share one Writer and one loop."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Self

import httpx
from msgspec import Struct

from ratatoskr.client.backend import Backend
from ratatoskr.client.background import TaskSupervisor
from ratatoskr.client.channels import ServerLog, SideChannel
from ratatoskr.client.continuing import EarlierChat
from ratatoskr.client.requester import (
    CallFailed,
    Requester,
    list_choices,
    load_history,
    open_session,
    session_has_choice,
)
from ratatoskr.client.turn import CONFORM_HINT, RunningTurn
from ratatoskr.core import jsontext, units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import Json
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire import statuses
from ratatoskr.dialects.profiles.registry import dialect_of
from ratatoskr.dialects.profiles.templates import Unfilled
from ratatoskr.recording.writer import Writer
from ratatoskr.timeline.timeline import LOG_CHANNEL, Timeline
from ratatoskr.timeline.turn import Turn

_EVENTS_BEFORE_A_DROP = 3


class ConversationSettings(Struct, frozen=True):
    choice: str | None = None  # the persona or model; by default the first that the server lists
    session: str | None = None  # a server session to reopen
    server_log: Path | None = None  # a log file whose new lines are recorded too
    channels: bool = True  # whether to fetch the profile's side channels
    earlier: EarlierChat | None = None  # a recorded chat to go on with


class TurnOutcome(Struct):
    """What the client knows of a turn that it ran. How the reply ended is in the recording."""

    streams: list[int] = []  # the request's, then each resume's; empty if it was never sent
    events: int = 0
    problem: str = ""  # why it was never sent
    timed_out: bool = False

    def turn_in(self, timeline: Timeline) -> Turn | None:
        stream = timeline.streams.get(self.streams[0]) if self.streams else None
        return timeline.turns[stream.turn] if stream and stream.turn is not None else None


class Conversation:
    """Runs turns one at a time, and keeps their history and session. Use it with `async with`.

    Nothing that the server does makes it raise: every failure goes to the recording.
    """

    def __init__(self, writer: Writer, server: Backend, settings: ConversationSettings | None = None) -> None:
        settings = settings or ConversationSettings()
        self._earlier = settings.earlier
        self._is_reopened = bool(settings.session) and not settings.earlier
        self._requester = Requester(writer, server)
        self._tasks = TaskSupervisor(writer)
        self._requester.values |= {name: value for name in ("choice", "session") if (value := getattr(settings, name))}
        self._has_channels = settings.channels
        self._take_profile()
        self._cut_next_after: int | None = None
        self._channel_tasks: dict[str, asyncio.Task[None]] = {}
        self._log = ServerLog(writer, settings.server_log) if settings.server_log else None
        self._messages: list[Json] = []
        self._listing: asyncio.Task[None] | None = None
        self._preparing: asyncio.Task[None] | None = None
        self._turn: RunningTurn | None = None
        self._next_choice: str | None = None
        self._one_at_a_time = asyncio.Lock()

    @property
    def unreachable(self) -> str:
        """Why the server could not be reached, or an empty string if it has been or was not tried."""
        return self._requester.unreachable

    @property
    def session(self) -> str | None:
        value = self._requester.values.get("session")
        return None if value is None else jsontext.display(value)

    async def __aenter__(self) -> Self:
        if self._earlier:
            self._go_on_from(self._earlier)
        for name in ("choice", "session"):
            if name in self._requester.values:
                self._requester.note(name, self._requester.values[name])
        if self._log:
            self._tasks.start("following the server log", self._log.run(), LOG_CHANNEL)
        self._listing = self._tasks.start("listing the choices", self._begin(), "choices")
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._tasks.stop()
        if self._log:
            self._log.close()
        await self._requester.client.aclose()

    async def say(self, text: str, *, cancel_after: int | None = None, cut_after: int | None = None) -> TurnOutcome:
        """Run a turn to its end, after any that is running. It can cancel or cut itself after that many events."""
        async with self._one_at_a_time:
            if cut_after is None:
                cut_after, self._cut_next_after = self._cut_next_after, None
            turn = RunningTurn(self._requester, self._tasks, self._dialect, cancel_after, cut_after)
            problem = ""
            try:
                await self._prepare()
                await self._run(turn, text)
            except RatatoskrError as error:
                problem = str(error)
                if isinstance(error, CallFailed) and error.status in statuses.WRONG_ROUTE:
                    problem += f"; {CONFORM_HINT}"
                self._requester.note("not-sent", f"“{safe_line(text, 40)}” was not sent: {problem}", "error", data=text)
            except Exception as error:
                problem = self._tasks.report("the turn", error)
            self._turn = None
            self._take_choice()
            self._refresh(after_turn=bool(turn.streams))
            return TurnOutcome(turn.streams, turn.events, "" if turn.streams else problem)

    async def say_within(self, text: str, seconds: float, grace: float = 0, **faults: int) -> TurnOutcome:
        """Like `say`, but cancel the turn after `seconds`, and close its stream `grace` seconds later."""
        timed_out = False

        async def give_up() -> None:
            nonlocal timed_out
            for pause in (seconds, grace):
                await asyncio.sleep(pause)
                timed_out = True
                self.cancel()

        timer = self._tasks.start("the time limit", give_up())
        outcome = await self.say(text, **faults)
        timer.cancel()
        outcome.timed_out = timed_out
        return outcome

    def cancel(self) -> None:
        if self._turn:
            self._turn.cancel()
        elif self._preparing:
            self._preparing.cancel()

    def choose(self, choice: str) -> None:
        """Use this model or persona from the next turn on, in a new session if sessions are tied to one."""
        self._next_choice = choice
        if not self._one_at_a_time.locked():  # a running turn's cancel and resume still need the old session
            self._take_choice()
            self._refresh(after_turn=False)

    def drop_connection(self) -> None:
        """Break the running turn's stream as a network would, or else the next turn's soon after it begins."""
        if not (self._turn and self._turn.cut()):
            self._cut_next_after = _EVENTS_BEFORE_A_DROP
            self._requester.note("reconnect", f"the next turn will be dropped after {_EVENTS_BEFORE_A_DROP} events")

    async def start_afresh(self) -> None:
        """Forget the history and all that replies gave. The next turn starts a new session."""
        async with self._one_at_a_time:
            requester = self._requester
            chosen = {name: value for name, value in requester.values.items() if name == "choice"}
            requester.values = {**requester.server.values_in_url, **chosen}
            self._leave_session()
            requester.note("history", "a new session begins here")
            self._refresh(after_turn=False)

    async def reload_profile(self) -> None:
        """Go on in the same session with the profile as its file now is. If it has a mistake, the old one stays."""
        async with self._one_at_a_time:
            requester, before = self._requester, self._dialect.name
            try:
                server = requester.server.reloaded()
                dialect_of(server.profile)
            except RatatoskrError as error:
                requester.note("profile", f"the profile was not reloaded: {error}", "warning")
                return
            for task in filter(None, [self._listing, *self._channel_tasks.values()]):
                task.cancel()
            requester.take_server(server)
            self._take_profile()
            self._channel_tasks, self._is_reopened = {}, False
            if self._dialect.name != before:  # the history is in the other API's shapes
                self._messages = []
            self._listing = self._tasks.start("listing the choices", self._begin(), "choices")

    async def listed(self) -> None:
        """Wait until the request for the list of models or personas has ended."""
        if self._listing:
            await asyncio.wait([self._listing])

    async def settle(self, seconds: float = 2.0) -> None:
        """Wait, for at most this long, until each side channel has its answer."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.listed()
                for channel in self._channels.values():
                    await channel.idle.wait()

    def _go_on_from(self, earlier: EarlierChat) -> None:
        requester, route = self._requester, self._requester.server.turn
        if earlier.choice:
            requester.values.setdefault("choice", earlier.choice)
        if earlier.session:
            requester.values["session"] = earlier.session
        carried = [name for name in route.keep if name in route.placeholders and name not in requester.values]
        requester.keep(route, carried, httpx.Headers(earlier.last_headers, encoding="utf-8"), earlier.last_reply)
        self._messages = list(earlier.messages)
        count = units.counted(len(earlier.shown), "earlier message")
        requester.note("earlier", f"{count} in this chat", data=earlier.shown)

    def _take_profile(self) -> None:
        self._profile = profile = self._requester.server.profile
        self._dialect = dialect_of(profile)
        routes = profile.channels if self._has_channels else {}
        self._channels = {role: SideChannel(self._requester, role, route) for role, route in routes.items()}

    def _leave_session(self) -> None:
        self._requester.values.pop("session", None)
        self._messages, self._is_reopened = [], False
        self._requester.note("session", "")

    async def _begin(self) -> None:
        for role in self._channels:
            if "choice" not in self._profile.channels[role].placeholders:
                self._start_channel(role)
        await list_choices(self._requester)
        for role in self._channels:
            if role not in self._channel_tasks:
                self._start_channel(role)
        if self._is_reopened:
            await load_history(self._requester)

    def _start_channel(self, role: str) -> None:
        channel = self._channels[role]
        channel.refresh(after_turn=False)
        self._channel_tasks[role] = self._tasks.start(f"the {role} channel", channel.run(), role)

    def _refresh(self, *, after_turn: bool) -> None:
        for role, task in list(self._channel_tasks.items()):
            if self._channels[role].refresh(after_turn=after_turn):
                task.cancel()  # it may be streaming from the old URL
                self._start_channel(role)

    def _take_choice(self) -> None:
        values = self._requester.values
        choice, self._next_choice = self._next_choice, None
        if choice is None or choice == values.get("choice"):
            return
        if session_has_choice(self._profile) and "choice" in values and "session" in values:
            self._leave_session()
        values["choice"] = choice
        self._requester.note("choice", choice)

    async def _prepare(self) -> None:
        """Get the choice and the session that a turn needs, in a task that `cancel` can end."""
        preparing = self._preparing = asyncio.create_task(self._find_choice_and_session())
        try:
            await asyncio.wait([preparing])
        finally:
            self._preparing = None
            preparing.cancel()
        if preparing.cancelled():
            raise RatatoskrError("it was cancelled first")
        preparing.result()

    async def _find_choice_and_session(self) -> None:
        requester = self._requester
        if self._is_reopened and self._profile.history:  # or it would hold this turn too
            await self.listed()
        if "choice" not in requester.values:
            is_first_try = self._listing and not self._listing.done()
            await (self.listed() if is_first_try or "session" in requester.values else list_choices(self._requester))
        if "session" not in requester.values:
            await open_session(requester)
        self._refresh(after_turn=False)

    async def _run(self, turn: RunningTurn, text: str) -> None:
        requester, route, history = self._requester, self._requester.server.turn, self._dialect.history
        has_history = "messages" in route.placeholders
        if has_history and history is None:
            raise RatatoskrError(
                f"the {self._dialect.name} dialect cannot fill {{messages}}; use {{prompt}} in the profile instead"
            )
        asked = [history.user_message(text)] if history and has_history else []
        try:
            request = requester.request(route, prompt=text, messages=[*self._messages, *asked])
        except Unfilled as error:
            raise RatatoskrError(f"{error}{'; pass --model' if error.name == 'choice' else ''}") from None
        for name in route.keep.keys() - route.placeholders - {"session", "choice"}:
            requester.values.pop(name, None)  # the last turn's id must not cancel or resume this one
        self._turn = turn
        await turn.run(request)
        if has_history and (answered := self._dialect.reply_messages(turn.reply)):
            self._messages += [*asked, *answered]
        elif has_history:  # many chat templates refuse two user messages in a row
            requester.note("history", "this prompt got no answer, so later turns leave it out", stream=turn.streams[-1])
