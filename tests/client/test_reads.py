import asyncio
from itertools import count

import pytest

from ratatoskr.client.transport import SocketReads


async def body(*reads, failure=None):
    for read in reads:
        for piece in read:
            yield piece
        await asyncio.sleep(0.001)
    if failure:
        raise failure


def test_pieces_with_no_wait_between_them_are_one_read_and_a_failure_comes_after_them():
    async def read(taken):
        async for each in SocketReads(body([b"a", b"b"], [b"c"], failure=OSError("reset")), count().__next__):
            taken += [(piece.t, piece.data) for piece in each]

    with pytest.raises(OSError, match="reset"):
        asyncio.run(read(taken := []))
    assert taken == [(0, b"a"), (0, b"b"), (1, b"c")]


def test_what_came_while_the_reader_was_busy_keeps_its_own_time_and_is_given_up_at_the_stop():
    async def read():
        came = asyncio.Event()

        async def pieces():
            async for piece in body([b"a"], [b"b"], [b"c"]):
                yield piece
            came.set()
            await asyncio.Future()

        reads = SocketReads(pieces(), count().__next__)
        async for _ in reads:
            await came.wait()
            left = [(piece.t, piece.data) for piece in reads.stop()]
            await reads.stopped()
            return left
        return None

    assert asyncio.run(read()) == [(1, b"b"), (2, b"c")]
