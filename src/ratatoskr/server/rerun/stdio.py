"""Take the place of a server on stdio in a rerun.

Offline, the server is not started. Under --live it is, but it is sent only the messages that set up its session and
those that the recording cannot answer. So a call that did not change is not carried out twice.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from ratatoskr.core.records import STDIO
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.dialects import jsonrpc
from ratatoskr.server.proxy.stdio import reads_of, write_whole
from ratatoskr.server.rerun.answering import NOT_IN_THE_RECORDING, ReplayedStream
from ratatoskr.server.stub.replies import Miss, Reply, RequestContext
from ratatoskr.server.stub.responder import play_step


def stand_in_for_stdio(
    new_stream: Callable[[int], ReplayedStream], url: str, number: int, own: Sequence[int], server: Sequence[int]
) -> int:
    """The `StdioStandIn` of a rerun. It closes all the descriptors that it is given."""
    stand_in = _StandIn(new_stream(number), url, own, server[0] if server else None)
    try:
        if not server:
            return asyncio.run(stand_in.answer_client())
        threading.Thread(target=asyncio.run, args=[stand_in.answer_client()], daemon=True).start()
        with suppress(OSError):
            for _, lines in reads_of(server[1]):
                stand_in.to_client(b"".join(lines))
        os.close(server[1])
        return 0
    finally:
        stand_in.close_output()


class _StandIn:
    def __init__(self, stream: ReplayedStream, url: str, own: Sequence[int], server_input: int | None) -> None:
        self._stream, self._replayer, self._server_input = stream, stream.replayer, server_input
        self._input = own[0]
        self._output: int | None = own[1]
        self._writing = threading.Lock()  # replayed lines and the real server's come from two threads
        recorded = next((known for known in self._replayer.recording.sockets if known.url == url), None)
        self._context = RequestContext(url, recorded)

    def to_client(self, lines: bytes) -> None:
        with self._writing:
            if self._output is not None:
                write_whole(self._output, lines)

    def close_output(self) -> None:
        with self._writing:
            if self._output is not None:
                os.close(self._output)
            self._output = None

    async def answer_client(self) -> int:
        """Returns the exit status of the recorded server."""
        try:
            for _, lines in reads_of(self._input):
                for line in lines:
                    if not await self._answer(line):
                        return 1
        except OSError:
            return 1
        finally:
            os.close(self._input)
            if self._server_input is not None:
                os.close(self._server_input)
        return 0

    async def _answer(self, line: bytes) -> bool:
        """Returns whether the server is still running."""
        stream = self._stream
        if self._server_input is not None and jsonrpc.sets_up_a_session(line):
            stream.notes.streams_of_next_message(stream.number)
            write_whole(self._server_input, line)
            return True
        found = stream.find_step(ReceivedRequest(STDIO, "", body=line), self._context)
        if isinstance(found, Reply):
            return await play_step(found, stream.speed, self._send)
        if stream.opened:
            await self._answer_miss(found, line)
        elif self._server_input is not None:  # a notification opens no turn, and needs no reply
            write_whole(self._server_input, line)
        return True

    async def _answer_miss(self, miss: Miss, line: bytes) -> None:
        why: str | None = miss.message
        if self._server_input is not None:
            self._replayer.note_divergence(miss.message)
            why = miss.message if self._replayer.must_not_send(miss) else self._replayer.spend_budget()
            if why is None:
                self._stream.notes.live(self._stream.opened[0])
                write_whole(self._server_input, line)
        if why is not None:
            self._replayer.count_miss(why)
            await self._send(jsonrpc.refusal(line, NOT_IN_THE_RECORDING) + b"\n")

    async def _send(self, data: bytes) -> None:
        self.to_client(data)
