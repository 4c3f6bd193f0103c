"""The stub: an HTTP server, on a thread of its own, that plays recordings and scripts."""

import asyncio
import math
import os
import socket
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from itertools import count
from pathlib import Path
from typing import Self, TypeAlias

from ratatoskr.crash import crash_site
from ratatoskr.errors import RatatoskrError
from ratatoskr.importers.sources import open_source
from ratatoskr.net import loopback
from ratatoskr.recording.masking import Masker
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.stub.connection import StubConnection
from ratatoskr.stub.matching import Miss, choose
from ratatoskr.stub.playing import Holds, Playback, hold_at
from ratatoskr.stub.recorded import RecordedReplies
from ratatoskr.stub.replies import Received, Reply, WaitingReply, error_body, whole
from ratatoskr.stub.script import Script, load_script
from ratatoskr.stub.scripted import Stage
from ratatoskr.units import counted
from ratatoskr.wire.faults import Fault, error_reply, for_request, parse_faults

Source: TypeAlias = str | os.PathLike[str] | RecordingReader | Script | WaitingReply


class StubServer:
    """A path that ends in `.toml` is a script. Sources are read here, and played once it is started."""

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
        loop: bool = False,
        log: Callable[[str], None] = lambda line: None,
        keep_requests: bool = True,
    ) -> None:
        if match not in ("path", "body"):
            raise RatatoskrError(f"--match takes path or body, not {match}")
        if not 0 <= speed < math.inf:
            raise RatatoskrError(f"--speed takes a number from 0, not {speed}")
        self.url = ""
        self.requests: list[Received] = []
        self.problems: list[str] = []  # each request that had no reply, and why
        self.warnings: list[str] = []  # what the recordings lack
        self._address, self._allow_hosts = (bind, port), allow_hosts
        self._speed, self._faults, self._loops = speed, parse_faults(faults), loop
        self._log, self._keep_requests = log, keep_requests
        self._numbers = count()
        self._holds, self._next_holds = Holds(), deque[Fault]()
        self._stage = Stage()
        self._sources: list[Stage | RecordedReplies] = [self._stage]
        self._entries = [entry for source in sources for entry in self._read(source, match == "body")]
        self.summary = _summary(self._entries)
        self._entries += self._stage.fallbacks
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def has_holds(self) -> bool:
        return self._stage.has_holds

    def start(self) -> Self:
        bind, port = self._address
        try:
            listener = socket.create_server(self._address, family=socket.AF_INET6 if ":" in bind else socket.AF_INET)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise RatatoskrError(f"cannot listen on {bind}:{port}: {reason}") from None
        self.url = loopback.http_url(loopback.reachable(bind), listener.getsockname()[1])
        started: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(listener, started), name="stub", daemon=True)
        self._thread.start()
        started.result()
        return self

    def stop(self) -> None:
        """Cut any open reply and stop listening."""
        if thread := self._thread:
            self._thread = None
            self._loop.call_soon_threadsafe(self._stopping.set)
            thread.join()

    def hold(self, event: int | None = None) -> None:
        """Make the next reply wait for `release`: just after this event, or else before its first byte."""
        self._next_holds.append(hold_at(event))

    def wait_for_hold(self, timeout: float = 10.0) -> None:
        if not self._holds.wait_until_reached(timeout):
            raise TimeoutError(f"no reply reached a hold within {timeout:g} s")

    def release(self) -> None:
        """Let the oldest held reply go on. If none is held, the next hold does not wait."""
        self._holds.release()

    def _read(self, source: Source, match_body: bool) -> Iterable[WaitingReply]:
        if isinstance(source, WaitingReply):
            return [source]
        if isinstance(source, Script):
            return self._stage.add(source)
        if not isinstance(source, RecordingReader) and Path(source).suffix.lower() == ".toml":
            return self._stage.add(load_script(Path(source)))
        with source if isinstance(source, RecordingReader) else open_source(source) as reader:
            recording = RecordedReplies(reader, match_body=match_body)
        self._sources.append(recording)
        self.warnings += recording.warnings
        return recording.entries

    def _run(self, listener: socket.socket, started: Future[None]) -> None:
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(self._serve(listener, started))

    async def _serve(self, listener: socket.socket, started: Future[None]) -> None:
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        alive: set[StubConnection] = set()
        server = await self._loop.create_server(
            lambda: StubConnection(self._answer, alive), sock=listener, backlog=1024
        )
        started.set_result(None)
        await self._stopping.wait()
        self._loop.remove_reader(listener)
        while asyncio.all_tasks() - {asyncio.current_task()} or alive:  # some may be only half accepted
            for connection in list(alive):
                connection.abort()
            await asyncio.sleep(0)
        server.close()

    async def _answer(self, request: Received, connection: StubConnection) -> None:
        name = f"{request.method} {request.path}"
        try:
            reply, faults, number = self._choose(request)
            name = f"{'' if number is None else f'#{number} '}{name}"
            await Playback(reply, faults, self._speed, self._holds).play(
                connection, lambda said: self._log(name + said)
            )
        except Exception as error:
            self.problems.append(f"ratatoskr hit a bug of its own in answering {name}: {crash_site(error)}")
            self._log(self.problems[-1])
            connection.cut()

    def _choose(self, request: Received) -> tuple[Reply, list[Fault], int | None]:
        """The reply, its faults, and the request's number. Only requests that faults can reach are counted."""
        if refusal := loopback.refusal(request.header("host"), request.header("origin"), self._allow_hosts):
            return Reply(refusal, whole(403, error_body("forbidden", refusal))), [], None
        if self._keep_requests:
            self.requests.append(request)
        on_route = [entry for entry in self._entries if entry.is_on_route(request)]
        is_side = bool(on_route) and all(entry.is_side for entry in on_route)
        number = None if is_side else next(self._numbers)
        faults = [] if number is None else for_request(self._faults, number)
        if injected := error_reply(faults):
            return Reply("--fault", whole(*injected)), [], number
        follow_ups = (source.follow_up(request) for source in self._sources)
        reply = next(filter(None, follow_ups), None) or choose(self._entries, on_route, request, loop=self._loops)
        if isinstance(reply, Miss):
            masker = Masker()
            masker.headers(request.headers)
            self.problems.append(message := masker.text(reply.message))
            return Reply(message, whole(reply.status, error_body("no_reply", message))), [], number
        if self._next_holds and not is_side:
            faults.append(self._next_holds.popleft())
        return reply if number is None else self._observed(reply, number), faults, number

    def _observed(self, reply: Reply, number: int) -> Reply:
        """For a subclass that wants to see a reply before the faults do."""
        return reply


def _summary(entries: list[WaitingReply]) -> str:
    routes = Counter(entry.route for entry in entries)
    where = " and ".join(routes) if 0 < len(routes) <= 2 else counted(len(routes), "route")
    return f"{counted(len(entries), 'reply', 'replies')} for {where}"
