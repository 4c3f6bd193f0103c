"""What a rerun's proxy reaches in place of a server: the recording, and through it the server if that is allowed."""

import asyncio
import socket
from contextlib import ExitStack, closing

from msgspec.structs import replace

from ratatoskr.core.wire.beats import error_body, whole
from ratatoskr.core.wire.headers import is_websocket, with_header
from ratatoskr.core.wire.http1 import Head, ReplyEncoder
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.dialects.clients import is_housekeeping
from ratatoskr.dialects.hosts import authority_of
from ratatoskr.server.net.link import Link
from ratatoskr.server.net.playback import Holds
from ratatoskr.server.net.upstream import Upstream
from ratatoskr.server.rerun.live import LiveConnection
from ratatoskr.server.rerun.marks import Marks
from ratatoskr.server.rerun.replaying import Replayer
from ratatoskr.server.rerun.sockets import SocketRerun
from ratatoskr.server.stub.connection import LoggedPlayback, StubConnection
from ratatoskr.server.stub.content import body_of
from ratatoskr.server.stub.replies import Asker, Reply
from ratatoskr.server.stub.sockets import RecordedSocket

_STREAM = "x-ratatoskr-stream"  # tells this end which stream of the new recording a request is


class Understudy:
    def __init__(self, replayer: Replayer, marks: Marks, speed: float, upstream: Upstream) -> None:
        self.origin = upstream.origin
        self._replayer, self._marks, self._speed, self._upstream = replayer, marks, speed, upstream

    def as_sent(self, head: Head, stream: int) -> bytes:
        return head.raw.replace(b"\n", f"\n{_STREAM}: {stream}\r\n".encode(), 1)

    async def connect(self, link: Link) -> None:
        loop, ends, self._links = asyncio.get_running_loop(), socket.socketpair(), link.links
        with ends[0], ends[1]:
            await loop.connect_accepted_socket(lambda: StubConnection(link.links, self._answer).client, ends[0].dup())
            await loop.connect_accepted_socket(lambda: link, ends[1].dup())

    async def _answer(self, request: ReceivedRequest, encoder: ReplyEncoder, connection: StubConnection) -> bool:
        replayer, stream = self._replayer, int(request.header(_STREAM))
        request = replace(request, headers=with_header(request.headers, _STREAM, None))
        found = replayer.find(request, asker := Asker(authority_of(self.origin)))
        is_aside = is_housekeeping(request.method, self._upstream.host, request.path)
        try:
            if isinstance(found, Reply) and isinstance(found.entry, RecordedSocket) and found.entry.is_accepted:
                return await self._converse(request, connection, stream, replace(asker, socket=found.entry))
            if isinstance(found, Reply):
                self._marks.replayed(stream, [stream], replayer.turns_of(found.entry))
            elif is_websocket(request.headers) and replayer.may_go_live(found, is_turn=False):
                return await self._converse(request, connection, stream, asker)
            elif replayer.live if is_aside else not is_websocket(request.headers) and replayer.may_go_live(found):
                return await self._go_live(request, connection, None if is_aside else stream)
            else:
                found = Reply("", whole(404, error_body("no_reply", f"ratatoskr: {found.message}")))
        except ConnectionError as error:
            replayer.misses.append(str(error))
            found = Reply("", whole(502, error_body("proxy_error", f"ratatoskr: {error}")))
        return await LoggedPlayback(connection.client, encoder, (), Holds()).run(found, self._speed, lambda said: None)

    async def _go_live(self, request: ReceivedRequest, connection: StubConnection, stream: int | None) -> bool:
        if stream is not None:
            self._marks.mark(stream, None)
        alone = self._replayer.standing_alone(request.path, body := body_of(request))
        with closing(LiveConnection(self._links, self._upstream)) as live:
            return await live.relay(request, request.body if alone in (None, body) else alone or b"", connection)

    async def _converse(self, upgrade: ReceivedRequest, connection: StubConnection, stream: int, asker: Asker) -> bool:
        with ExitStack() as undo:
            live = undo.enter_context(closing(LiveConnection(self._links, self._upstream)))
            talk = SocketRerun(self._replayer, self._marks, self._speed, upgrade, connection, stream, live)
            undo.callback(talk.close)
            await talk.run(asker)
        return False
