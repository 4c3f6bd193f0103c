"""Regroup httpx's pieces of a body into the socket reads that brought them."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable

_MOST_PIECES = 256  # a flood may never wait, and other streams must still be stamped

Read = tuple[int, list[bytes]]


class SocketReads:
    """httpx hands over what it has buffered without waiting, so pieces with no wait between them came together.

    A task of its own pulls them, since only another task can see it wait. One block for each read, rather than for each
    piece, is what lets a recorder that has fallen behind catch up.
    """

    def __init__(self, body: AsyncIterable[bytes], now: Callable[[], int]) -> None:
        self._body = body
        self._now = now
        self._reads: deque[Read] = deque()
        self._is_gathering = False
        self._changed = asyncio.Event()
        self._puller: asyncio.Task[None] | None = None

    async def __aiter__(self) -> AsyncIterator[Read]:
        self._puller = asyncio.create_task(self._pull())
        self._puller.add_done_callback(lambda task: self._end_read())
        while self._reads or not self._puller.done():
            if self._reads:
                self._is_gathering &= len(self._reads) > 1
                yield self._reads.popleft()
            else:
                self._changed.clear()
                await self._changed.wait()
        self._puller.result()

    async def stepwise(self) -> AsyncIterator[Read]:
        """Each piece as a read of its own, pulled only when it is asked for."""
        async for piece in self._body:
            yield self._now(), [piece]
            await asyncio.sleep(0)

    def stop(self) -> list[Read]:
        """Read no more, and give up what came but was not yet taken."""
        if self._puller:
            self._puller.cancel()
        left, self._reads = list(self._reads), deque()
        return left

    async def stopped(self) -> None:
        if self._puller:
            await asyncio.gather(self._puller, return_exceptions=True)

    async def _pull(self) -> None:
        async for piece in self._body:
            if not self._is_gathering:
                self._is_gathering = True
                self._reads.append((self._now(), []))
                asyncio.get_running_loop().call_soon(self._end_read)
            self._reads[-1][1].append(piece)
            if len(self._reads[-1][1]) >= _MOST_PIECES:
                await asyncio.sleep(0)

    def _end_read(self) -> None:
        self._is_gathering = False
        self._changed.set()
