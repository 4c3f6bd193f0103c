"""Stamp httpx's pieces of a body with the time of the socket read that brought them, and batch them."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable

from ratatoskr.core.records import Piece

_MOST_PIECES = 256  # a flood may never wait, and other streams must still be stamped
_SHORTEST_BATCH_SECONDS = 0.005


class SocketReads:
    """Iterate over it for a response body as batches of timed pieces, at most one batch every 5 ms.

    httpx does not say where a socket read ends, but it yields buffered pieces without waiting. So a task pulls them,
    and gives one time to all that come before the event loop runs again. Batching saves a write for each piece.
    """

    def __init__(self, body: AsyncIterable[bytes], now: Callable[[], int]) -> None:
        self._body = body
        self._now = now
        self._pieces: list[Piece] = []
        self._read_at: int | None = None  # while the pieces of one read are being pulled
        self._changed = asyncio.Event()
        self._puller: asyncio.Task[None] | None = None

    async def __aiter__(self) -> AsyncIterator[list[Piece]]:
        loop = asyncio.get_running_loop()
        puller = self._puller = asyncio.create_task(self._pull())
        puller.add_done_callback(lambda task: self._changed.set())
        due = 0.0
        while self._pieces or not puller.done():
            if not self._pieces:
                self._changed.clear()
                await self._changed.wait()
                continue
            if loop.time() < due and not puller.done():
                await asyncio.wait([puller], timeout=due - loop.time())
            due = loop.time() + _SHORTEST_BATCH_SECONDS
            yield self._take()
        if not puller.cancelled():
            puller.result()

    async def stepwise(self) -> AsyncIterator[list[Piece]]:
        """Each piece as a batch of its own, pulled only when it is asked for."""
        async for data in self._body:
            yield [Piece(self._now(), data)]
            await asyncio.sleep(0)

    def interrupt(self) -> None:
        """End the batches with what has come."""
        if self._puller:
            self._puller.cancel()

    def stop(self) -> list[Piece]:
        """Read no more, and give up what came but was not yet taken."""
        self.interrupt()
        return self._take()

    async def stopped(self) -> None:
        if self._puller:
            await asyncio.gather(self._puller, return_exceptions=True)

    def _take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    async def _pull(self) -> None:
        async for data in self._body:
            if self._read_at is None:
                self._read_at = self._now()
                asyncio.get_running_loop().call_soon(self._end_read)
            self._pieces.append(Piece(self._read_at, data))
            if len(self._pieces) % _MOST_PIECES == 0:
                await asyncio.sleep(0)

    def _end_read(self) -> None:
        self._read_at = None
        self._changed.set()
