"""Rerun a conversation on a WebSocket or on stdio."""

import asyncio
import os

from ratatoskr.core.records import STDIO, WEBSOCKET
from ratatoskr.core.wire.beats import error_event
from ratatoskr.core.wire.headers import header_value
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.core.wire.websocket import SocketMessage, close_message, farewell
from ratatoskr.dialects import jsonrpc
from ratatoskr.server.proxy.stdio import reads_of, write_whole
from ratatoskr.server.rerun.live import LiveConnection
from ratatoskr.server.rerun.marks import Marks
from ratatoskr.server.rerun.replaying import Replayer
from ratatoskr.server.stub.connection import StubConnection
from ratatoskr.server.stub.matching import Miss
from ratatoskr.server.stub.replies import Asker, Reply
from ratatoskr.server.stub.sockets import RecordedSocket, SocketStep, play_step

_HELD_BY_THE_SERVER = "its socket's earlier turns were replayed, so no server knows them; go live from the first"


class SocketRerun:
    """One WebSocket. Where the server keeps the conversation, it goes live for good, and only before its first turn."""

    def __init__(
        self,
        replayer: Replayer,
        marks: Marks,
        speed: float,
        upgrade: ReceivedRequest,
        connection: StubConnection,
        stream: int,
        live: LiveConnection,
    ) -> None:
        self._replayer, self._marks, self._speed = replayer, marks, speed
        self._upgrade, self._connection, self._stream, self._live = upgrade, connection, stream, live
        self._passing: asyncio.Task[None] | None = None
        self._told: list[SocketMessage] | None = []  # what the client said, until a turn is replayed
        self._heard = 0  # messages that were replayed

    def close(self) -> None:
        if self._passing:
            self._passing.cancel()
            self._live.say(close_message(1000))

    async def run(self, asker: Asker) -> None:
        if isinstance(asker.socket, RecordedSocket):
            self._connection.upgrade(self._upgrade, asker.socket.protocol)
            is_open = await self._play(asker.socket.steps[0].take(self._upgrade), [])
        else:
            await self._connect(for_good=True, accepts=True)
            is_open = True
        while is_open:
            message, opened = await self._connection.messages.get(), self._marks.next_message(self._stream)
            request = ReceivedRequest(WEBSOCKET, self._upgrade.path, body=message.data)
            is_live = self._stream in self._marks.live_sockets
            found = Miss(404, "its socket is live") if is_live else self._replayer.find(request, asker)
            if isinstance(found, Miss):
                is_open = await self._missed(found, message, opened)
                continue
            asker.socket = found.entry.socket if found.entry else asker.socket
            if self._told is not None:
                self._told.append(message)
            is_open = await self._play(found, opened)

    async def _play(self, reply: Reply, opened: list[int]) -> bool:
        assert isinstance(reply.entry, SocketStep)
        self._marks.replayed(self._stream, opened, turns := self._replayer.turns_of(reply.entry))
        self._told, self._heard = None if turns else self._told, self._heard + len(reply.entry.messages)
        return await play_step(reply, self._speed, self._connection.send)

    async def _missed(self, miss: Miss, message: SocketMessage, opened: list[int]) -> bool:
        try:
            if not self._replayer.may_go_live(miss, is_turn=bool(opened)):
                return self._fail(miss.message)
            alone = self._replayer.standing_alone(self._upgrade.path, message.data)
            if not self._passing:
                if alone is None and self._told is None:
                    self._replayer.went_live -= bool(opened)
                    raise ConnectionError(f"{miss.message}; {_HELD_BY_THE_SERVER}")
                await self._connect(for_good=alone is None)
        except ConnectionError as error:
            self._replayer.misses.append(str(error))
            return self._fail(str(error))
        for stream in opened:
            self._marks.mark(stream, None)
        self._live.say(message._replace(data=alone or message.data))
        return True

    async def _connect(self, *, for_good: bool, accepts: bool = False) -> None:
        head = await self._live.upgrade(self._upgrade)
        if accepts:
            self._connection.upgrade(self._upgrade, header_value(head.headers, "sec-websocket-protocol"))
        if for_good:
            self._marks.live_sockets.add(self._stream)
            for message in self._told or ():
                self._live.say(message)
        self._passing = asyncio.create_task(self._live.pass_messages(self._connection.send, self._heard * for_good))
        self._passing.add_done_callback(lambda task: self._connection.hang_up())

    def _fail(self, why: str) -> bool:
        self._connection.client.write(farewell(error_event(404, "no_reply", f"ratatoskr: {why}"), why))
        return False


def replay_stdio(replayer: Replayer, marks: Marks, speed: float, url: str, stream: int, stdin: int, stdout: int) -> int:
    """Answer in the place of a server on stdio, and return its exit status."""

    async def send(data: bytes) -> None:
        write_whole(stdout, data)

    async def serve() -> int:
        asker = Asker(url, next(each for each in replayer.recording.sockets if each.request.url == url))
        for line in (line for _, lines in reads_of(stdin) for line in lines):
            found, opened = replayer.find(ReceivedRequest(STDIO, "", body=line), asker), marks.next_message(stream)
            if isinstance(found, Reply):
                marks.replayed(stream, opened, replayer.turns_of(found.entry))
                asker.socket = found.entry.socket if found.entry else asker.socket
                if not await play_step(found, speed, send):
                    return 1
            elif opened and not replayer.may_go_live(found):  # a notification needs no reply
                await send(jsonrpc.refusal(line, f"ratatoskr: {found.message}") + b"\n")
        return 0

    try:
        return asyncio.run(serve())
    finally:
        os.close(stdin)
        os.close(stdout)
