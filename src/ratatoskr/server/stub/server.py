"""The stub: an HTTP server, on a thread of its own, that plays recordings and scripts."""

import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Self, TypeAlias

from msgspec.structs import replace

from ratatoskr.core.crash import crash_site
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import WEBSOCKET
from ratatoskr.core.units import counted
from ratatoskr.core.wire.beats import error_body, error_event, whole
from ratatoskr.core.wire.faults import Fault, error_reply, for_request, parse_faults
from ratatoskr.core.wire.http1 import ReplyEncoder
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.core.wire.websocket import farewell
from ratatoskr.recording.importers.sources import open_source
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.server.net import loopback
from ratatoskr.server.net.listener import Listener
from ratatoskr.server.net.playback import Holds, Playback
from ratatoskr.server.net.upstream import FOR_A_HOST
from ratatoskr.server.stub.connection import LoggedPlayback, StubConnection
from ratatoskr.server.stub.content import body_of, is_clearly_different
from ratatoskr.server.stub.matching import Miss, WaitingReplies, body_difference, masked
from ratatoskr.server.stub.recordings import RecordedReplies
from ratatoskr.server.stub.replies import Asker, Reply, WaitingReply
from ratatoskr.server.stub.script import Script, load_script
from ratatoskr.server.stub.scripted import Stage
from ratatoskr.server.stub.sockets import RecordedSocket, SocketStep, play_step

_MOST_DOUBTS = 20

Source: TypeAlias = str | os.PathLike[str] | RecordingReader | Script | WaitingReply


class StubServer:
    """Reads its sources when it is made, and serves them from `start`. A path that ends in `.toml` is a script."""

    def __init__(
        self,
        sources: Iterable[Source],
        *,
        port: int = 0,
        bind: str = loopback.HOST,
        allow_hosts: Collection[str] = (),
        speed: float = 1.0,
        faults: Iterable[str] = (),
        match: str = "path",
        ignore: Iterable[str] = (),
        loop: bool = False,
        log: Callable[[str], None] = lambda line: None,
        keep_requests: bool = True,
        observe: Callable[[Reply, int], Reply] = lambda reply, number: reply,  # sees a reply before the faults do
    ) -> None:
        if match not in ("path", "body", "content"):
            raise RatatoskrError(f"--match takes path, body or content, not {match}")
        if ignore and match != "content":
            raise RatatoskrError("--ignore needs --match content")
        if not 0 <= speed < math.inf:
            raise RatatoskrError(f"--speed takes a number from 0, not {speed}")
        self.url = ""
        self.requests: list[ReceivedRequest] = []
        self.problems: list[str] = []  # each request that had no reply, and why
        self.warnings: list[str] = []  # what the recordings lack
        self.doubts: list[str] = []  # each reply that went to a request unlike its own
        self._match, self._taken = match, set[WaitingReply | None]()
        self._address, self._allow_hosts = (bind, port), allow_hosts
        self._speed, self._faults, self._loops = speed, parse_faults(faults), loop
        self._log, self._keep_requests, self._observe = log, keep_requests, observe
        self._numbers, self._sockets = count(), count()
        self.holds = Holds()
        self._stage = Stage()
        self._sources: list[Stage | RecordedReplies] = [self._stage]
        with ExitStack() as files:
            entries = [entry for source in sources for entry in self._read(source, files)]
            self._replies = WaitingReplies(entries + self._stage.fallbacks, match, ignore)
            self._files = files.pop_all()
        self._entries = entries
        self.hosts = list(
            dict.fromkeys(entry.host for entry in entries if entry.host and not entry.host.startswith("stdio:"))
        )
        self.has_holds = self._stage.has_holds
        self.summary = _summary(entries)
        self._listener: Listener | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> Self:
        try:
            self._listener = Listener(*self._address)
        except RatatoskrError:
            self.stop()
            raise
        self._listener.start(lambda links: StubConnection(links, self._answer).client, self._fail)
        self.url = self._listener.url
        return self

    def stop(self) -> None:
        """Cut any open reply and stop listening."""
        if self._listener:
            self._listener.close()
        self._files.close()

    @property
    def unused(self) -> list[str]:
        """Each reply of a turn that no request has taken. Nothing on stdio can be, so that is left out."""
        waiting = (entry for entry in self._entries if entry not in self._taken and not entry.is_side)
        return [f"{entry.label} ({entry.route}) was not used" for entry in waiting if _is_wanted(entry)]

    def _read(self, source: Source, files: ExitStack) -> Iterable[WaitingReply]:
        if isinstance(source, WaitingReply):
            return [source]
        if isinstance(source, Script):
            return self._stage.add(source)
        if not isinstance(source, RecordingReader) and Path(source).suffix.lower() == ".toml":
            return self._stage.add(load_script(Path(source)))
        reader = files.enter_context(source if isinstance(source, RecordingReader) else open_source(source))
        recording = RecordedReplies(reader, match_body=self._match == "body", renumbers=self._match == "content")
        self._sources.append(recording)
        self.warnings += recording.warnings
        return recording.entries

    async def _answer(self, request: ReceivedRequest, encoder: ReplyEncoder, connection: StubConnection) -> bool:
        asker = Asker()
        if meant := FOR_A_HOST.fullmatch(request.path):
            asker.host, request = meant[1], replace(request, path=meant[2] or "/")
        name = f"{request.method} {request.path}"
        try:
            reply, faults, number = self._choose(request, asker)
            if isinstance(socket := reply.entry, RecordedSocket) and socket.is_accepted:
                self._log(f"{name} → 101  {socket.label}")
                connection.upgrade(request, socket.protocol)
                acting = Playback(
                    connection.client, encoder, for_request(self._faults, next(self._sockets)), self.holds
                )
                try:
                    await self._converse(
                        request, connection, Asker(asker.host, socket), socket.steps[0].take(request), acting
                    )
                finally:
                    for fault in acting.unused_faults:
                        self._log(f"{name}: {fault.spec} had no effect on this socket")
                return False
            name = f"{'' if number is None else f'#{number} '}{name}"
            playback = LoggedPlayback(connection.client, encoder, faults, self.holds)
            return await playback.run(reply, self._speed, lambda said: self._log(name + said))
        except Exception as error:
            self._fail(f"ratatoskr hit a bug of its own in answering {name}: {crash_site(error)}")
            return False

    async def _converse(
        self, upgrade: ReceivedRequest, connection: StubConnection, asker: Asker, step: Reply, acting: Playback
    ) -> None:
        while await play_step(step, self._speed, connection.send, acting):
            request = ReceivedRequest(WEBSOCKET, upgrade.path, body=(await connection.messages.get()).data)
            if self._keep_requests:
                self.requests.append(request)
            found = self._replies.choose(request, loop=self._loops, asker=asker)
            if isinstance(found, Miss):
                self._fail(message := masked(found.message, replace(upgrade, body=request.body)))
                connection.client.write(farewell(error_event(found.status, "no_reply", message), message))
                return
            step = self._handed_out(found, request)
            if isinstance(step.entry, SocketStep):
                asker.socket = step.entry.socket
                if step.entry.streams:
                    self._log(f"{WEBSOCKET} {upgrade.path} → {step.source}")

    def _handed_out(self, reply: Reply, request: ReceivedRequest) -> Reply:
        self._taken.add(entry := reply.entry)
        with suppress(RatatoskrError):  # the file was overwritten, and the replies are in memory
            recorded = (
                entry.recorded_body() if entry and self._match == "path" and len(self.doubts) < _MOST_DOUBTS else None
            )
            if recorded and is_clearly_different(request.path, recorded, body := body_of(request)):
                why = body_difference(recorded, body)
                doubt = f"{reply.source} was recorded for another request: {why}; match by content to be sure"
                self.doubts.append(masked(doubt, request))
                self._log(f"warning: {self.doubts[-1]}")
        return reply

    def _fail(self, problem: str) -> None:
        self.problems.append(problem)
        self._log(problem)

    def _choose(self, request: ReceivedRequest, asker: Asker) -> tuple[Reply, list[Fault], int | None]:
        """The reply, its faults, and the request's number. Side channels and refused requests have no number."""
        if refusal := loopback.refusal(request.header("host"), request.header("origin"), self._allow_hosts):
            return Reply(refusal, whole(403, error_body("forbidden", refusal))), [], None
        if self._keep_requests:
            self.requests.append(request)
        is_side = self._replies.on_route(request.method, request.path).is_side
        number = None if is_side else next(self._numbers)
        faults = [] if number is None else for_request(self._faults, number)
        if injected := error_reply(faults):
            return Reply("--fault", whole(*injected)), [], number
        follow_ups = (source.follow_up(request) for source in self._sources)
        reply = next(filter(None, follow_ups), None) or self._replies.choose(request, loop=self._loops, asker=asker)
        if isinstance(reply, Miss):
            self.problems.append(message := masked(reply.message, request))
            return Reply(message, whole(reply.status, error_body("no_reply", message))), [], number
        self._handed_out(reply, request)
        if number is None:
            return reply, [], None
        return self._observe(reply, number), faults + self.holds.take(), number


def _is_wanted(entry: WaitingReply) -> bool:
    return not isinstance(entry, SocketStep) or (bool(entry.streams) and entry.request.method == WEBSOCKET)


def _summary(entries: list[WaitingReply]) -> str:
    entries = [entry for entry in entries if _is_wanted(entry) and not isinstance(entry, RecordedSocket)]
    routes = Counter(entry.route for entry in entries)
    where = " and ".join(routes) if 0 < len(routes) <= 2 else counted(len(routes), "route")
    return f"{counted(len(entries), 'reply', 'replies')} for {where}"
