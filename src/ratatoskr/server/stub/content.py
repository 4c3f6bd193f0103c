"""Find the recorded request that says the same as a new one, in whatever order they come."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.jsondiff import ABSENT, JsonChange
from ratatoskr.core.jsontext import Json
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.dialects import jsonrpc
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.recording.request_bodies import plain_body
from ratatoskr.server.stub.fingerprints import query_values
from ratatoskr.server.stub.replies import Asker, WaitingReply
from ratatoskr.timeline.reading import Reading
from ratatoskr.timeline.sameness import Sameness

_MOST_COMPARED = 32  # in full, for one request
_BOUNDARY = re.compile(rb"--([^\r\n]{1,70})\r\n")


def body_of(request: ReceivedRequest) -> bytes:
    return plain_body(request.headers, request.body)[0]


def comparable(body: bytes) -> Json:
    """A body without what a client picks only to frame it: a JSON-RPC id, or a form's boundary."""
    if (value := jsontext.loads_or(body, ABSENT)) is not ABSENT:
        return jsonrpc.unnumbered(value)
    boundary = _BOUNDARY.match(body)
    return (body.replace(boundary[1], b"") if boundary else body).decode("utf-8", "backslashreplace")


class ContentIndex:
    """The recorded requests of one route. It keeps hashes, and reads a body again only to tell close ones apart."""

    def __init__(self, entries: Iterable[WaitingReply], sameness: Sameness) -> None:
        self._sameness = sameness
        self._exact: dict[WaitingReply, int] = {}
        self._by_parts: dict[int, list[WaitingReply]] = defaultdict(list)
        self._masked: dict[int, list[WaitingReply]] = defaultdict(list)  # by how many parts they have
        for entry in entries:
            if (body := entry.recorded_body()) is not None:
                self._exact[entry], parts = hash(body), self._parts(body)
                self._by_parts[hash(parts)].append(entry)
                if b"[masked-" in body and MASK.search(body.decode("latin-1")):
                    self._masked[len(parts)].append(entry)

    def __contains__(self, entry: WaitingReply) -> bool:
        return entry in self._exact

    def is_exact(self, entry: WaitingReply, body: bytes) -> bool:
        return self._exact.get(entry) == hash(body)

    def matching(self, request: ReceivedRequest, asker: Asker) -> list[WaitingReply]:
        """The replies whose requests say the same. An unused one that fits best comes first, else the earliest."""
        parts = self._parts(body := body_of(request))
        found = [entry for entry in self._by_parts.get(hash(parts), ()) if not self._in_head(entry, request)]
        if all(entry.used for entry in found):
            masked = sorted(self._masked.get(len(parts), ()), key=lambda entry: entry.used)
            found += islice((entry for entry in masked if not self.difference(entry, request)), 1)

        def unlikeness(entry: WaitingReply) -> tuple[bool, ...]:
            is_elsewhere = bool(asker.host) and entry.host != asker.host
            return entry.used, is_elsewhere, entry.socket is not asker.socket, not self.is_exact(entry, body)

        found.sort(key=unlikeness)
        rivals = [entry for entry in found[:_MOST_COMPARED] if unlikeness(entry) == unlikeness(found[0])]
        if rivals[1:] and not self.is_exact(found[0], body):  # a date may be just what they ask about
            got = comparable(body)
            found.remove(best := min(rivals, key=lambda entry: len(list(self.changes(entry, got)))))
            found.insert(0, best)
        return found

    def nearest(self, request: ReceivedRequest) -> WaitingReply | None:
        parts = Counter(self._parts(body_of(request)))

        def distance(entry: WaitingReply) -> int:
            own = Counter(self._parts(entry.recorded_body() or b""))
            return (own - parts).total() + (parts - own).total()

        unused = [entry for entry in self._exact if not entry.used][:_MOST_COMPARED]
        return min([*unused, *[e for e in self._exact if e.used][-_MOST_COMPARED:]], key=distance, default=None)

    def difference(self, entry: WaitingReply, request: ReceivedRequest) -> tuple[str, JsonChange] | None:
        """The first one that counts, and the part of the request that it is in."""
        recorded, got = comparable(entry.recorded_body() or b""), comparable(body_of(request))
        change = next(self._sameness.differences(recorded, got), None)
        return ("the body", change) if change else self._in_head(entry, request)

    def changes(self, entry: WaitingReply, got: Json) -> Iterator[JsonChange]:
        return self._sameness.changes(comparable(entry.recorded_body() or b""), got)

    def _parts(self, body: bytes) -> tuple[int, ...]:
        with suppress(ValueError):
            if b'"jsonrpc"' not in body:
                return self._sameness.parts_in(body)
        return self._sameness.parts(comparable(body))

    def _in_head(self, entry: WaitingReply, request: ReceivedRequest) -> tuple[str, JsonChange] | None:
        if (last_id := request.header("last-event-id")) != entry.resumes_after:
            return "Last-Event-ID", JsonChange("", entry.resumes_after or ABSENT, last_id or ABSENT)
        queries = map(query_values, (entry.query, request.query))
        change = next(self._sameness.differences(*queries), None) if entry.query != request.query else None
        return ("the query", change) if change else None


def is_clearly_different(path: str, recorded: bytes, got: bytes) -> bool:
    """Whether two requests to a model end with different messages, times and ids apart."""
    reads = [Reading().ask(path, body) for body in (recorded, got)] if recorded != got else []
    endings = [_last_message(read[1]) for read in reads if read]
    return len(endings) == 2 and all(endings) and any(Sameness().differences(*endings))


def _last_message(ask: ParsedRequest) -> Sequence[Json]:
    for section in ask.sections[-1:]:
        return [each.value for each in section.elements_of(len(section.values) - 1)] if section.values else []
    return []
