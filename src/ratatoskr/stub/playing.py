"""Send one reply: on time, and through any faults."""

import asyncio
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ratatoskr.recording.records import header_value
from ratatoskr.stub.connection import StubConnection
from ratatoskr.stub.replies import AwaitRelease, Beat, Data, Linger, Pause, Reply, ReplyHead
from ratatoskr.units import size
from ratatoskr.wire.faults import Cut, Fault, Injector, Step, Wait, Write

_BEATS_BETWEEN_YIELDS = 64  # so that a reply with no delays still lets the others, and a hang-up, through


class Holds:
    """Each release lets one hold go: the oldest, or else the next to come. Any thread may release."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._held: list[asyncio.Task[Any]] = []
        self._spare_releases = 0

    def wait_until_reached(self, timeout: float) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(lambda: self._held, timeout))

    def release(self) -> None:
        with self._changed:
            if self._held:
                held = self._held.pop(0)
                held.get_loop().call_soon_threadsafe(held.cancel)
            else:
                self._spare_releases += 1

    async def hold(self, wake: asyncio.Event) -> None:
        with self._changed:
            if self._spare_releases:
                self._spare_releases -= 1
                return
            self._held.append(held := asyncio.ensure_future(wake.wait()))
            self._changed.notify_all()
        try:
            await asyncio.wait([held])
        finally:
            held.cancel()
            with self._changed, suppress(ValueError):
                self._held.remove(held)


def hold_at(event: int | None) -> Fault:
    """A hold in any reply is a stall with no end of its own."""
    return Fault("hold", "stall", math.inf, event, 0 if event is None else None)


class Playback:
    def __init__(self, reply: Reply, faults: Sequence[Fault], speed: float, holds: Holds) -> None:
        self._sent = 0  # bytes of the body
        self._reply = reply
        self._wake = reply.wake or asyncio.Event()
        self._faults = faults
        self._speed = speed
        self._holds = holds
        self._injector: Injector | None = None
        self._clock = asyncio.get_running_loop().time
        self._due = self._clock()

    async def play(self, connection: StubConnection, log: Callable[[str], None]) -> None:
        """`log` gets what follows the request in a line of the log."""
        try:
            await self._send(connection, log)
        except asyncio.CancelledError:
            log(f": {'cut' if connection.is_aborted else 'the client hung up'} after {size(self._sent)}")
            raise
        for fault in self._faults:
            if not self._injector or fault not in self._injector.applied:
                log(f": {fault.spec} had no effect on this reply")

    async def _send(self, connection: StubConnection, log: Callable[[str], None]) -> None:
        for count, beat in enumerate(self._with_faults() if self._faults else self._reply.beats, 1):
            match beat:
                case Data():
                    self._sent += len(beat.data)
                    await connection.send(beat)
                case ReplyHead():
                    connection.send_head(beat)
                    log(f" → {beat.status}  {self._reply.source}")
                case Pause():
                    await self._sleep(beat.seconds / self._speed if self._speed else 0)
                case Wait() | Linger():
                    self._due = max(self._due, self._clock())
                    await self._sleep(beat.seconds)
                case AwaitRelease():
                    log(": held until it is released or cancelled")
                    await self._holds.hold(self._wake)
                    self._due = self._clock()
                case Cut():
                    connection.cut()
                    log(f": cut after {size(self._sent)}")
                    return
            if count % _BEATS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
        connection.end()

    async def _sleep(self, seconds: float) -> None:
        """Deadlines add up from the request, so lateness never does."""
        self._due += seconds
        if self._due > self._clock():
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._due):
                    await self._wake.wait()
                    self._due = self._clock()

    def _with_faults(self) -> Iterator[Beat]:
        injector = None
        for beat in self._reply.beats:
            if isinstance(beat, ReplyHead):
                injector = self._injector = Injector(self._faults, header_value(beat.headers, "content-type"))
                yield replace(beat, length=None)
                yield from _as_beats(injector.feed(b""))
            elif injector and isinstance(beat, Data):
                yield from _as_beats(injector.feed(beat.data))
            else:
                if injector and isinstance(beat, Cut | Linger):
                    yield from _as_beats(injector.close())
                yield beat
        if injector:
            yield from _as_beats(injector.close())


def _as_beats(steps: Iterable[Step]) -> Iterator[Beat]:
    for step in steps:
        if isinstance(step, Write):
            yield Data(step.data)
        else:
            yield AwaitRelease() if isinstance(step, Wait) and step.seconds == math.inf else step
