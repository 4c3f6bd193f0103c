"""What a rerun expects of each recorded request: whether it must be sent, may be sent again, or cannot be answered.

A rerun that passes must mean that the program did the same thing. So each recorded request must be sent, and as often
as it was. The exceptions are the requests whose number depends on timing or on a cache, and not on the program's logic.
"""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from ratatoskr.core import units
from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import CONNECT, STDIO, Note, Request
from ratatoskr.core.wire.headers import header_value, is_websocket
from ratatoskr.dialects.hosts import asks_a_model, authority_of, host_of, is_housekeeping, is_telemetry_request
from ratatoskr.dialects.vendors import session_of
from ratatoskr.server.net.dialing import Address, split_url
from ratatoskr.timeline.chooser import is_health_check, url_path
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

READS = ("GET", "HEAD", "OPTIONS")

_LOGIN_PATH = re.compile(r"(?i)/(?:(?:access_)?token|log[-_]?in|sign[-_]?in|authenticate)/?$")


def address_of(url: str) -> Address | None:
    """The server of a recorded HTTP or WebSocket request, or of a failed connection."""
    with suppress(RatatoskrError):
        return split_url(re.sub("^ws|^tcp", "http", url), "the URL")[1]
    return None


def describe_turn(turn: Turn) -> str:
    """Such as "turn 3 (POST shop.test/orders)"."""
    url = turn.request.url
    place = url if turn.request.method == STDIO else f"{turn.request.method} {authority_of(url)}{url_path(url)}"
    return f"turn {turn.number} ({place})"


def is_aside(request: Request) -> bool:
    """Whether a client does without this request's reply: telemetry, housekeeping, or an MCP session's feed and end."""
    host, path = host_of(request.url), url_path(request.url)
    if is_telemetry_request(request.method, host, path):
        return True
    if is_websocket(request.headers):
        return False
    if request.method in ("GET", "DELETE") and session_of(request.headers):
        return True
    return is_housekeeping("" if request.tool else request.method, host, path)  # a tool's HEAD is like any read


class RecordedTraffic:
    """What a rerun needs to know of a recording's requests, beyond how to match them."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        streams = list(timeline.streams.values())
        self._addresses = {url: address_of(url) for url in {stream.request.url for stream in streams}}
        self.own_servers = self._servers_of(stream for stream in streams if stream.request.server_process)
        outside = [stream for stream in streams if self.address(stream) not in self.own_servers]
        self.failed_connections = [stream for stream in outside if stream.request.method == CONNECT]
        self.answered = {stream.number: stream for stream in outside if stream.request.method != CONNECT}
        self.servers = self._servers_of(self.answered.values())
        self.notes = [note for _, note in timeline.notes if isinstance(note, Note)]
        self.logins = {_route(stream.request) for stream in self.answered.values() if _is_a_login(stream)}
        self._reads = Counter(stream.request.url for stream in outside if stream.request.method in READS)
        self._gaps = {gap.stream: gap for gap in timeline.exchanges.gaps}
        self._cut_uploads = {
            note.stream for note in self.notes if note.kind == "long-request" and note.stream is not None
        }

    def address(self, stream: Stream) -> Address | None:
        return self._addresses[stream.request.url]

    def is_models(self, turn: Turn) -> bool:
        """Whether a turn asks a model, so that sending it again costs money but changes nothing."""
        request, end = turn.request.record, self._timeline.last
        if turn.dialect_at(end).provider and not turn.is_plain_http(end):
            return True
        if request.tool:
            return request.method == "POST" and asks_a_model(url_path(request.url))
        return request.method != STDIO and not session_of(request.headers)

    def is_login(self, request: Request) -> bool:
        return _route(request) in self.logins

    def is_polled(self, request: Request) -> bool:
        """Whether a read is a health check or was repeated, so that the number of them may depend on timing."""
        return request.method in READS and (self._reads[request.url] > 1 or is_health_check(request))

    def required(self, turns: Iterable[Turn]) -> list[Turn]:
        """Those of these turns that a rerun must send."""
        observers = self._servers_of(stream for stream in self.answered.values() if is_aside(stream.request))
        observers -= self._servers_of(turn.first_stream for turn in self._timeline.turns if self._is_work(turn))
        helpers = self._processes_of_stdio_servers()

        def is_required(turn: Turn) -> bool:
            request = turn.request.record
            if is_aside(request) or self.is_login(request) or is_health_check(request):
                return False
            if request.method in READS and self.address(turn.first_stream) in observers:
                return False  # a tracing library asks its server about itself, and only where tracing is on
            return request.method == STDIO or request.process not in helpers

        return list(filter(is_required, turns))

    def damage(self, stream: Stream) -> str | None:
        """Why a stream's reply cannot be played as its server sent it, if it cannot."""
        if gap := self._gaps.get(stream.number):
            return f"lacks {units.counted(stream.lost_bytes or gap.size, 'byte')} of its reply ({gap.reason})"
        close, is_ours = stream.close, self._timeline.reader.header.origin in ("proxy", "live")
        if close is None or (is_ours and close.is_broken and close.t is None):  # only a reader adds one with no time
            return "has a reply that was not stored to its end, because the recorder stopped or its disk failed"
        return None

    def is_too_long(self, stream: Stream) -> bool:
        """Whether its reply passed the limit on downloads, so that a new recording would lack the same bytes."""
        return stream.number in self._gaps and self._gaps[stream.number].by_limit

    def cut_upload(self, request: Request) -> str | None:
        """Why a request cannot be compared, if a recorded one on its route was too long to store."""
        for stream in (self.answered[number] for number in self.answered.keys() & self._cut_uploads):
            if _route(stream.request) == _route(request) and stream.turn is not None:
                name, host = describe_turn(self._timeline.turns[stream.turn]), authority_of(request.url)
                return (
                    f"{name} was too long to store, so it cannot be compared. To send it for real, add --allow {host}"
                )
        return None

    def _servers_of(self, streams: Iterable[Stream]) -> set[Address]:
        return set(filter(None, map(self.address, streams)))

    def _is_work(self, turn: Turn) -> bool:
        return turn.request.method not in READS and not is_aside(turn.request.record)

    def _processes_of_stdio_servers(self) -> set[int | None]:
        """The processes that sent requests only while a call on stdio was open. A rerun does not start those."""
        during: set[int | None] = set()
        # A call may stay open all along, as a subscription does. The first process to ask a model is the client anyway.
        first = next(filter(self.is_models, self._timeline.turns), None)
        outside = {first.request.record.process} if first else set()
        open_until = 0  # the position at which the calls so far have all closed
        for stream in self._timeline.streams.values():
            if stream.request.method != STDIO:
                (during if stream.position < open_until else outside).add(stream.request.process)
            elif stream.socket != stream.number:
                open_until = max(open_until, stream.close_position or 0)
        return during - outside


def _route(request: Request) -> tuple[str, str, str]:
    return request.method, authority_of(request.url), url_path(request.url)


def _is_a_login(stream: Stream) -> bool:
    """Whether it fetched a token or a cookie, which the recording holds only as a mask."""
    if stream.response is None or not _LOGIN_PATH.search(url_path(stream.request.url)):
        return False
    given = header_value(stream.response.headers, "set-cookie") + stream.body(0, MIB).decode("latin-1")
    return bool(MASK.search(given))
