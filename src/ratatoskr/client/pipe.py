"""Record whatever comes down a pipe, with or without the head that `curl -i` prints."""

import asyncio
import os
import select
from collections.abc import Callable

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Close, Request
from ratatoskr.recording.importers.curl import HeadSplitter
from ratatoskr.recording.writer import Writer

_READ_BYTES = 256 * 1024
_POLL_SECONDS = 0.1
_NOTHING = "nothing came on stdin; if it is fed by curl -s, add -S to see why"


async def copy_pipe(writer: Writer, descriptor: int, stopped: Callable[[], bool]) -> None:
    """Record it as one stream. A pipe cannot say whether the sender finished or died, so its end is `unknown`."""
    stream = writer.next_stream()
    splitter = HeadSplitter(stream)
    writer.append(Request(writer.now(), stream))
    how, reason = "client-closed", "interrupted"
    is_empty = True
    try:
        while not stopped():
            await asyncio.sleep(0)  # the loop has no other work, so this is only a place to be cancelled
            if os.name == "nt" or select.select([descriptor], [], [], _POLL_SECONDS)[0]:
                if not (data := os.read(descriptor, _READ_BYTES)):
                    if not stopped():  # Ctrl-C also ends whatever feeds the pipe
                        how, reason = ("error", _NOTHING) if is_empty else ("unknown", "")
                    break
                is_empty = False
                writer.append(*splitter.feed(writer.now(), data))
    finally:
        writer.append(*splitter.close(writer.now()), Close(writer.now(), stream, how, reason))
    if how == "error":
        raise RatatoskrError(reason)
