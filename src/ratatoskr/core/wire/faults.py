"""`--fault`: break a reply, or frame it in another legal way. Body bytes go in, and beats come out."""

import heapq
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.wire.beats import Beat, Cut, Hold, Wait, Write, error_body
from ratatoskr.core.wire.body import BodyParser
from ratatoskr.core.wire.items import EVENT, FIELDS, Item

# Each kind's forms, which are also what an error shows.
_FORMS = {
    "cut": (r"@EVENT|@BYTE", "cut@3 or cut@byte:120"),
    "stall": (r"=TIME(@EVENT|@BYTE)?", "stall=2s, stall=2s@3 or stall=500ms@byte:120"),
    "status": (r"=[45]\d\d", "status=503, with a status from 400 to 599"),
    "repeat": (r"@EVENT", "repeat@3"),
    "drop": (r"@EVENT", "drop@3"),
    "split": (r"=[1-9]\d{0,8}|@BYTE(-\d{1,15})?", "split=1, split@byte:120 or split@byte:120-140"),
    **{kind: ("", kind) for kind in ("merge", "crlf", "comments", "multiline", "nospace")},
}
_PARTS = {"EVENT": r"\d{1,15}", "BYTE": r"byte:\d{1,15}", "TIME": r"(\d{1,9}(\.\d+)?|\.\d+)m?s"}
_SPEC = re.compile(r"([^=@,]*)(.*?)(?:,request=(\d{1,15}))?", re.DOTALL | re.ASCII)
_REFRAMINGS = frozenset({"crlf", "comments", "multiline", "nospace"})
_SPLIT_SECONDS = 0.05  # long enough that the client reads the two sides apart
_LINE_END = re.compile(rb"\r\n|\r|\n")
_SPACE_AFTER_COLON = re.compile(rb"(?<![^\r\n])(data|event|id|retry): (?! )")
_JSON_OPENING = re.compile(rb"(?<![^\r\n])(data: ?)([{\[])")

FAULT_HELP = (
    "Break or reshape replies on purpose. The faults are "
    "cut@3, cut@byte:120, stall=2s@3, status=503, repeat@3, drop@3, split=1, split@byte:120, merge, crlf, comments, "
    "multiline and nospace. @3 means event 3 of a reply. Add ,request=0 to affect only the first request. Repeatable."
)


class Fault(Struct, frozen=True):
    """One `--fault`. Places count from 0: events as the source sent them, and bytes as the client gets them."""

    spec: str
    kind: str
    amount: float = 0  # seconds, a status or a size; a stall of `inf` is a hold
    event: int | None = None
    byte: int | None = None
    request: int | None = None
    last_byte: int | None = None  # of a range


def parse_fault(spec: str) -> Fault:
    parts = _SPEC.fullmatch(spec)
    assert parts  # it matches any text
    kind, rest, request = parts.groups()
    if kind not in _FORMS:
        raise RatatoskrError(f"--fault {spec}: there is no such fault; the faults are {', '.join(_FORMS)}")
    form, example = _FORMS[kind]
    if not re.fullmatch(re.sub("|".join(_PARTS), lambda part: _PARTS[part[0]], form), rest, re.ASCII):
        raise RatatoskrError(f"--fault {spec}: write it as {example} (and add ,request=N for one request only)")
    value, _, place = rest.removeprefix("=").partition("@")
    amount = float(value.rstrip("ms") or 0) / (1000 if value.endswith("ms") else 1)
    if kind == "stall" and not place:
        place = "byte:0"
    event = int(place) if place.isdigit() else None
    first, _, last = place.partition(":")[2].partition("-")
    byte, number, last_byte = (int(text) if text else None for text in (first, request, last))
    if last and int(last) < int(first):
        raise RatatoskrError(f"--fault {spec}: the range ends before it starts; put the smaller number first")
    return Fault(spec, kind, amount, event=event, byte=byte, request=number, last_byte=last_byte)


def parse_faults(specs: Iterable[str] | None) -> list[Fault]:
    return [parse_fault(spec) for spec in specs or ()]


def for_request(faults: Iterable[Fault], number: int) -> list[Fault]:
    return [fault for fault in faults if fault.request in (None, number)]


def error_reply(faults: Iterable[Fault]) -> tuple[int, bytes] | None:
    """The status and JSON body that stand in for the whole reply, if a `status` fault says so."""
    for fault in faults:
        if fault.kind == "status":
            message = f"ratatoskr injected this error (--fault {fault.spec})"
            return int(fault.amount), error_body("injected_fault", message)
    return None


class Injector:
    """Applies faults to the decoded body of one reply. The bytes that come out never depend on the chunking."""

    def __init__(self, faults: Sequence[Fault], content_type: str = "") -> None:
        self.applied: list[Fault] = []  # those that have taken effect, in order
        self._at_events = [fault for fault in faults if fault.event is not None]
        self._at_bytes = sorted((f.byte, order, f) for order, f in enumerate(faults) if f.byte is not None)  # a heap
        self._overall = {fault.kind: fault for fault in faults if fault.event is None and fault.byte is None}
        self._needs_events = bool(self._at_events or _REFRAMINGS & self._overall.keys())
        self._events = _EventCutter(content_type)
        self._seen_events = self._sent_events = self._sent_bytes = 0
        self._unsent = bytearray()
        self._beats: list[Beat] = []
        self._cut = False

    def feed(self, data: bytes) -> list[Beat]:
        """The beats for the next bytes of the body. Call it with b"" after the head, for the faults at byte 0."""
        if self._needs_events:
            for before, event in self._events.feed(data):
                self._take(before, event)
        else:
            self._unsent += data
        if "merge" not in self._overall or len(self._unsent) > MAX_EVENT_BYTES or not self._unsent:
            self._send()
        return self._take_beats()

    def close(self) -> list[Beat]:
        """The beats for what was held back. Call it when the body has ended in any way."""
        for before, event in self._events.close():
            self._take(before, event)
        self._send()
        return self._take_beats()

    def _take(self, before: bytes, event: bytes | None) -> None:
        framing = self._events.parser.framing
        if event is None:
            self._unsent += self._with_line_ends(before) if framing in ("sse", "ndjson") else before
            return
        faults = [fault for fault in self._at_events if fault.event == self._seen_events]
        kinds = [fault.kind for fault in faults]
        copies = 0 if "drop" in kinds else 1 + kinds.count("repeat")
        if framing == "json-array":
            self._unsent += before if copies and self._sent_events else before.replace(b",", b"")
            self._unsent += b",".join([event] * copies)
        else:
            framed = self._reframed(event) if framing == "sse" else event
            joint = b"" if framed.endswith((b"\n", b"\r")) else b"\n"  # NDJSON's last line may have no end
            self._unsent += self._with_line_ends(before + joint.join([framed] * copies))
        self._seen_events += 1
        self._sent_events += copies
        for fault in faults:
            if fault.kind in ("cut", "stall"):
                self._send()
            self._apply(fault)

    def _reframed(self, event: bytes) -> bytes:
        # A newline after JSON's first bracket is white space, so the value is the same.
        opening = _JSON_OPENING.search(event)
        if opening and "multiline" in self._overall and _holds_json(event) and self._use("multiline"):
            event = event[: opening.end()] + b"\ndata: " + event[opening.end() :]
        if self._use("nospace"):
            event = _SPACE_AFTER_COLON.sub(rb"\1:", event)
        return b": keep-alive\n\n" + event if self._use("comments") else event

    def _with_line_ends(self, data: bytes) -> bytes:
        if not data or not self._use("crlf"):
            return data
        return (_LINE_END if self._events.parser.framing == "sse" else re.compile(rb"\r?\n")).sub(b"\r\n", data)

    def _use(self, kind: str) -> bool:
        """Whether there is a fault of this kind for the whole reply. If so, it is noted as applied."""
        if fault := self._overall.get(kind):
            self._note(fault)
        return fault is not None

    def _send(self) -> None:
        data, self._unsent = bytes(self._unsent), bytearray()
        if data:
            self._use("merge")
        start = self._sent_bytes
        while self._at_bytes and self._at_bytes[0][0] <= start + len(data):
            byte, order, fault = heapq.heappop(self._at_bytes)
            self._write(data[self._sent_bytes - start : byte - start])
            self._apply(fault)
            if byte < (fault.last_byte or 0):
                heapq.heappush(self._at_bytes, (byte + 1, order, fault))
        self._write(data[self._sent_bytes - start :])

    def _write(self, data: bytes) -> None:
        self._sent_bytes += len(data)
        if data and not self._cut:
            size = int(self._overall["split"].amount) if self._use("split") else len(data)
            self._beats += [Write(data[at : at + size]) for at in range(0, len(data), size)]

    def _apply(self, fault: Fault) -> None:
        if self._cut:
            return
        self._note(fault)
        if fault.kind == "cut":
            self._beats.append(Cut())
            self._cut = True
        elif fault.amount == math.inf:
            self._beats.append(Hold())
        elif fault.kind in ("stall", "split") and fault.last_byte is None:
            self._beats.append(Wait(fault.amount if fault.kind == "stall" else _SPLIT_SECONDS))

    def _note(self, fault: Fault) -> None:
        if not self._cut and fault not in self.applied:
            self.applied.append(fault)

    def _take_beats(self) -> list[Beat]:
        beats, self._beats = self._beats, []
        return beats


def _holds_json(event: bytes) -> bool:
    fields = [line.partition(b":") for line in event.splitlines()]
    data = [value for name, _, value in fields if name == b"data"]
    return len(data) == 1 and isinstance(jsontext.loads_or(data[0]), dict | list)


class _EventCutter:
    """Cuts a body into whole events, each with the bytes that came before it. Nothing is left out."""

    def __init__(self, content_type: str) -> None:
        self.parser = BodyParser(content_type)
        self._items: deque[Item] = deque()
        self._held = bytearray()
        self._start = 0  # of what is held

    def feed(self, data: bytes) -> Iterator[tuple[bytes, bytes | None]]:
        self._held += data
        self._items += self.parser.feed(data)
        yield from self._release(ended=False)
        if self.parser.framing == "document":
            yield self._take(len(self._held)), None

    def close(self) -> Iterator[tuple[bytes, bytes | None]]:
        self._items += self.parser.close()
        yield from self._release(ended=True)
        yield self._take(len(self._held)), None

    def _release(self, *, ended: bool) -> Iterator[tuple[bytes, bytes | None]]:
        while self._items and self.parser.framing != "document":
            item = self._items[0]
            start, end = item.start - self._start, item.end - self._start
            if self._held[end - 1 : end + 1] == b"\r" and not ended:
                return  # its LF may be in the next chunk
            if self._held[end - 1 : end + 1] == b"\r\n":
                end += 1
            self._items.popleft()
            if item.kind == EVENT:
                yield self._take(start), self._take(end - start)
            elif item.kind == FIELDS or not self._held[:start].strip():  # else it lies inside an event
                yield self._take(end), None

    def _take(self, size: int) -> bytes:
        data = bytes(self._held[:size])
        del self._held[:size]
        self._start += len(data)
        return data
