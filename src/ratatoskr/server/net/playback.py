"""Send a reply's beats to a client: on time, and through any faults and holds."""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ratatoskr.core.wire.beats import Beat, Cut, Hold, Linger, Pause, ReplyHead, Wait, Write
from ratatoskr.core.wire.faults import Fault, Injector
from ratatoskr.core.wire.headers import header_value
from ratatoskr.core.wire.http1 import ReplyEncoder
from ratatoskr.server.net.link import Link

_BEATS_BETWEEN_YIELDS = 64  # so that a reply with no delays still lets the others, and a hang-up, through
_ON_A_SOCKET = ("cut", "stall")


class Holds:
    """Lets any thread pause a server's replies and release them."""

    def __init__(self) -> None:
        self._wanted: deque[Fault] = deque()
        self._changed = threading.Condition()
        self._held: list[asyncio.Task[Any]] = []
        self._spare_releases = 0

    def hold(self, event: int | None = None) -> None:
        """Make the next reply wait for `release`: just after this event, or else before its first byte."""
        self._wanted.append(Fault("hold", "stall", math.inf, event=event, byte=0 if event is None else None))

    def wait_for_hold(self, timeout: float = 10.0) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._held, timeout):
                raise TimeoutError(f"no reply reached a hold within {timeout:g} s")

    def release(self) -> None:
        """Let the oldest held reply go on. If none is held, the next hold does not wait."""
        with self._changed:
            if self._held:
                held = self._held.pop(0)
                held.get_loop().call_soon_threadsafe(held.cancel)
            else:
                self._spare_releases += 1

    def take(self) -> list[Fault]:
        """The hold for the reply that starts now, if one was asked for."""
        return [self._wanted.popleft()] if self._wanted else []

    async def until_released(self, wake: asyncio.Event) -> None:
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


class Playback:
    """Plays one reply to a client. A subclass hears what happens in `notice`."""

    def __init__(self, client: Link, encoder: ReplyEncoder, faults: Sequence[Fault], holds: Holds) -> None:
        self.encoder = encoder
        self.write: Callable[[bytes], None] = client.write
        self.speed = 1.0
        self.wake = asyncio.Event()  # ends any silence early
        self.is_cut = False
        self.unused_faults = list(dict.fromkeys(faults))
        self.sent = 0  # bytes of the body
        self._writable = client.writable
        self._faults = faults
        self._holds = holds
        self._injector: Injector | None = None
        self._played = self._messages = 0
        self._clock = asyncio.get_running_loop().time
        self._due = self._clock()

    async def send(self, data: bytes) -> None:
        await self._writable.wait()
        if data:
            self.write(data)

    def notice(self, what: ReplyHead | Hold | Cut | Fault) -> None:
        """Called when such a beat is played, and when a fault first takes effect."""

    async def play(self, beat: Beat) -> None:
        """Play the next beat. After a cut it does nothing."""
        if self._faults and isinstance(beat, ReplyHead):
            self._injector = Injector(self._faults, header_value(beat.headers, "content-type"))
            await self._perform([replace(beat, length=None)])
            beat = Write(b"")  # for the faults at byte 0
        elif isinstance(beat, Cut | Linger):
            await self.flush()
        await self._perform(self._injector.feed(beat.data) if self._injector and isinstance(beat, Write) else [beat])

    async def passed_message(self) -> None:
        """Call it after each message on a socket, on which only a cut or a stall at an event can act."""
        for fault in list(self.unused_faults):
            if fault.event != self._messages or fault.kind not in _ON_A_SOCKET:
                continue
            self.unused_faults.remove(fault)
            self.notice(fault)
            if fault.kind == "cut":
                await self._perform([Cut()])
            else:
                await self._perform([Hold() if fault.amount == math.inf else Wait(fault.amount)])
        self._messages += 1

    async def flush(self) -> None:
        """Send what the faults hold back. Call it when the body has ended in any way."""
        if self._injector:
            await self._perform(self._injector.close())

    async def _perform(self, beats: Iterable[Beat]) -> None:
        for fault in self._injector.applied if self._injector else ():
            if fault in self.unused_faults:
                self.unused_faults.remove(fault)
                self.notice(fault)
        if self.is_cut:
            return
        for beat in beats:
            match beat:
                case Write():
                    self.sent += len(beat.data)
                    await self.send(self.encoder.body(beat))
                case ReplyHead():
                    await self.send(self.encoder.head(beat))
                    self.notice(beat)
                case Pause():
                    await self._sleep(beat.seconds / self.speed if self.speed else 0)
                case Wait():
                    self._due = max(self._due, self._clock())
                    await self._sleep(beat.seconds)
                case Hold():
                    self.notice(beat)
                    await self._holds.until_released(self.wake)
                    self._due = self._clock()
                case Cut():
                    self.is_cut = True
                    self.notice(beat)
            self._played += 1
            if self._played % _BEATS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)

    async def _sleep(self, seconds: float) -> None:
        """Each deadline counts from the one before, so lateness does not add up."""
        self._due += seconds
        if self._due > self._clock():
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._due):
                    await self.wake.wait()
                    self._due = self._clock()
