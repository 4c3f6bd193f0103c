"""One turn: send its request once, then read, resume and cancel its reply."""

import asyncio
from collections import Counter
from contextlib import aclosing, suppress

import httpx

from ratatoskr.client.background import TaskSupervisor
from ratatoskr.client.requester import CallFailed, Requester
from ratatoskr.client.resume import CannotResume, ResumingEvents, is_event_stream
from ratatoskr.client.transport import StreamHandle
from ratatoskr.core import jsontext, units
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import pick_text
from ratatoskr.core.records import NoteKind
from ratatoskr.core.wire import statuses
from ratatoskr.core.wire.body import BodyParser
from ratatoskr.core.wire.items import DOCUMENT, EVENT, Item
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.facts import End, Error
from ratatoskr.dialects.profiles.schema import Resume, Route
from ratatoskr.dialects.profiles.templates import Unfilled

CANCEL_SECONDS = 10.0  # for the server to confirm a cancel
LINGER_SECONDS = 2.0  # for the server to close a stream after its terminal event
CONFORM_HINT = "`ratatoskr conform URL` shows where the profile and the server differ"
_IN_FLIGHT_SECONDS = 0.2  # a server also refuses to cancel a turn whose last events are on their way


class RunningTurn:
    def __init__(
        self,
        requester: Requester,
        tasks: TaskSupervisor,
        dialect: Dialect,
        cancel_after: int | None,
        cut_after: int | None,
    ) -> None:
        self.events = 0
        self.reply: list[Item] = []  # for the next request; parsed only at the end, to spare the collector
        self._requester = requester
        self._tasks = tasks
        self._route = requester.server.turn
        self._reader = dialect.reader(None)
        self._is_generic = dialect.is_generic
        self._has_history = "messages" in self._route.placeholders
        self._cancel_after = cancel_after
        self._cut_after = cut_after
        self._handles = [StreamHandle(stepwise=cancel_after is not None or cut_after is not None)]
        self._unkept = list(self._route.keep)
        self._headers = httpx.Headers()
        self._cursor = ""
        self._deadline: asyncio.Timeout | None = None
        self._cancel_call: asyncio.Task[None] | None = None
        self._is_cancelled = self._has_ended = self._has_error = self._is_hung_up = False

    @property
    def streams(self) -> list[int]:
        return [handle.stream for handle in self._handles if handle.stream is not None]

    async def run(self, request: httpx.Request) -> None:
        """Send the request and read its reply to the end. The recording says how it ended."""
        try:
            with suppress(httpx.TransportError):
                async with asyncio.timeout(None) as self._deadline:
                    await self._read(request)
        except TimeoutError:
            if self._is_cancelled and not (self._is_hung_up or self._has_ended):
                self._note("cancel", f"the server did not confirm the cancel in {CANCEL_SECONDS:g} s", warn=True)
        finally:
            self._deadline = None
        if self._cancel_call:  # or it could land on the next turn
            await asyncio.wait([self._cancel_call])

    def cancel(self) -> None:
        """Call the profile's cancel route, or close the stream if it has none or was called already."""
        route = self._requester.server.profile.cancel
        if self._deadline is None or self._has_ended:
            return
        was_cancelled, self._is_cancelled = self._is_cancelled, True
        if route is None or was_cancelled:
            self._note("cancel", "cancelled by closing the stream")
            self._hang_up()
        else:
            self._note("cancel", "asked the server to cancel")
            self._close_in(CANCEL_SECONDS, "the cancel was not confirmed")
            self._cancel_call = self._tasks.start("the cancel", self._ask_to_cancel(route))

    def cut(self) -> bool:
        """Break the connection, unless the turn is over."""
        if self._deadline is None or self._has_ended:
            return False
        self._note("fault", f"cutting the connection after {units.counted(self.events, 'event')}", data="cut")
        self._handles[-1].cut = True
        self._handles[-1].stop_waiting()
        return True

    async def _ask_to_cancel(self, route: Route) -> None:
        try:
            await self._requester.call("cancel", route, CANCEL_SECONDS)
        except (CallFailed, Unfilled) as error:
            await asyncio.sleep(_IN_FLIGHT_SECONDS)
            if self._deadline and not self._has_ended:
                self._note("cancel", f"the cancel route failed, so the stream is closed instead: {error}", warn=True)
                self._hang_up()

    async def _read(self, request: httpx.Request) -> None:
        async with aclosing(await self._requester.send(request, self._handles[0])) as response:
            self._headers = response.headers
            self._keep([])
            if self._cancel_after == 0:
                self.cancel()
            if hint := self._requester.key_hint(self._route, response.status_code):
                self._note("key-missing", f"the server wants a key{hint}", warn=True)
            if response.status_code in statuses.WRONG_ROUTE:
                self._note("refused", f"{self._route.route} was refused; {CONFORM_HINT}")
            resume = self._requester.server.profile.resume
            if resume and is_event_stream(response):
                await self._read_resuming(response, resume)
                return
            parser = BodyParser(response.headers.get("content-type", ""))
            async for data in response.aiter_raw():
                for item in parser.feed(data) if response.is_success else ():
                    self._take(item)
                if self._is_hung_up:  # the deadline fires only at a wait, and buffered data never waits
                    return
            for item in parser.close():
                self._take(item)

    async def _read_resuming(self, response: httpx.Response, resume: Resume) -> None:
        tries = Counter[str]()

        async def reconnect(last_event_id: str) -> httpx.Response:
            more = {}
            if resume.cursor:
                tries[self._cursor] += 1
                if tries[self._cursor] > resume.attempts:  # each may have brought events, but none of the turn's
                    raise CannotResume(f"gave up after {resume.attempts} reconnects that brought nothing new")
                more = {"cursor": self._cursor}
            request = self._requester.resuming_request(resume, last_event_id, **more)
            self._handles.append(StreamHandle(continues=self.streams[-1], closing=self._handles[-1].closing))
            return await self._requester.send(request, self._handles[-1])

        def on_break(reason: str, delay: float) -> None:
            when = units.duration(delay * 1e6)
            self._note("reconnect", f"{reason}; resuming after id {self._cursor or resuming.last_event_id} in {when}")

        resuming = ResumingEvents(reconnect, attempts=resume.attempts, is_over=self._is_over, on_break=on_break)
        try:
            async with aclosing(resuming.read(response)) as events:
                async for event in events:
                    self._take(Item(EVENT, 0, 0, event.data.encode(), "" if event.event == "message" else event.event))
                    if resume.cursor:
                        self._cursor = pick_text(jsontext.loads_or(event.data), resume.cursor) or self._cursor
                        resuming.needs_id = not self._cursor
                    if self._is_hung_up:
                        return
        except (CannotResume, Unfilled) as error:
            self._note("reconnect", f"cannot resume: {error}", warn=True)

    def _is_over(self, clean: bool) -> bool:
        """Whether the turn needs no resume now that its stream has closed, cleanly or not."""
        if self._has_ended or self._has_error:
            return True
        return clean and (self._is_generic or any(isinstance(fact, End) for fact in self._reader.close(clean)))

    def _take(self, item: Item) -> None:
        if item.kind not in (EVENT, DOCUMENT):
            return
        if self._has_history:
            self.reply.append(item)
        if self._unkept and isinstance(value := jsontext.loads_or(item.data), dict | list):
            self._keep([value])
        if item.kind == EVENT:
            self.events += 1
            self._watch_for_the_end(item)
            if self.events == self._cancel_after:
                self.cancel()
            if self.events == self._cut_after:
                self.cut()

    def _watch_for_the_end(self, item: Item) -> None:
        for fact in self._reader.read(item):
            self._has_ended |= isinstance(fact, End)
            self._has_error |= isinstance(fact, Error)
        # A resume route is often the session's endless feed, which no error will close either.
        if self._has_ended or (self._has_error and len(self._handles) > 1):
            self._close_in(LINGER_SECONDS, "the turn was over, and the server kept the stream open")

    def _keep(self, replies: list[Json]) -> None:
        if self._unkept:
            self._unkept = self._requester.keep(self._route, self._unkept, self._headers, replies)

    def _hang_up(self) -> None:
        self._close_in(0, "")
        self._is_hung_up = True

    def _close_in(self, seconds: float, reason: str) -> None:
        deadline, when = self._deadline, asyncio.get_running_loop().time() + seconds
        if deadline and not deadline.expired() and when < (deadline.when() or float("inf")):
            self._handles[-1].closing = reason
            deadline.reschedule(when)

    def _note(self, kind: NoteKind, text: str, *, warn: bool = False, data: str | None = None) -> None:
        stream = self.streams[-1] if self.streams else None
        self._requester.note(kind, text, "warning" if warn else "info", stream=stream, data=data)
