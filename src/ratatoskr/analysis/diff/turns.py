"""Compare what two runs asked and were told, turn by turn."""

from collections.abc import Iterator
from itertools import islice, zip_longest

from msgspec import Struct
from msgspec.structs import asdict

from ratatoskr.analysis.diff.meaning import meaning_changes
from ratatoskr.core import jsontext
from ratatoskr.core.jsondiff import ABSENT, changes, common_prefix_length
from ratatoskr.core.jsontext import Json
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.dialects.pings import is_ping
from ratatoskr.dialects.steady import steady, steady_path, steady_text
from ratatoskr.timeline.describe import describe_usage
from ratatoskr.timeline.reading import url_path
from ratatoskr.timeline.sameness import Sameness
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import PassageKind, ToolCall, Turn

_MOST_OF_A_KIND = 10
_BEFORE, _AFTER = 24, 56  # characters shown around the place where two texts part


class ComparedTurn(Struct, frozen=True):
    """One run's turn."""

    timeline: Timeline
    turn: Turn

    def event(self, position: int | None) -> int | None:
        """The number of the event at `position`, or else of the turn's last event."""
        n = None if position is None else self.timeline.event_number(position)
        return self.timeline.event_number(self.turn.events[-1]) if n is None and self.turn.events else n

    def payloads(self) -> Iterator[tuple[int, str, Json]]:
        """The position, name and data of each event, or of the one body. Pings and repeated events are left out."""
        turn, repeats = self.turn, set(self.turn.repeated_events)
        for position in turn.events if turn.document is None else [turn.document]:
            item = None if position in repeats else self.timeline.entry(position).item
            if item and not is_ping(item):
                yield position, "" if item.name == "message" else item.name, jsontext.loads_or(item.data, item.text)


class Difference(Struct, frozen=True):
    """`a` and `b` say what each run has, or are None where it has nothing. The events are each run's own `n`."""

    kind: str
    where: str
    a: str | None
    b: str | None
    event_a: int | None = None
    event_b: int | None = None


def content_differences(a: ComparedTurn, b: ComparedTurn, sameness: Sameness) -> list[Difference]:
    """How two turns differ in request and reply."""
    found = list(islice(_requests(a, b, sameness), _MOST_OF_A_KIND))
    # A time or an id of another length changes the count of input tokens too.
    is_recounted = not found and a.turn.request.body() != b.turn.request.body()
    return found + reply_differences(a, b, with_input=not is_recounted or _is_translated(a, b))


def reply_differences(a: ComparedTurn, b: ComparedTurn, *, with_input: bool = True) -> list[Difference]:
    """How two replies differ in text, tools, phases, ending and usage, however the text was split."""
    found: list[Difference] = []
    kinds: tuple[PassageKind, ...] = ("thinking", "text", "refusal", "choice")
    for kind in kinds:
        found += _texts(a, b, kind)
    found += islice(_tools(a, b), _MOST_OF_A_KIND)
    found += _phases(a, b)
    if _is_translated(a, b):
        return [*found, *_translated_endings(a, b)]
    if not (a.turn.parts or b.turn.parts or a.turn.error or b.turn.error):  # the events are all there is
        found += _events(a, b)
    return [*found, *_endings(a, b), *_usage(a, b, with_input)]


def _is_translated(a: ComparedTurn, b: ComparedTurn) -> bool:
    one, other = (side.turn.dialect_at(side.timeline.last) for side in (a, b))
    return one.name != other.name and bool(one.provider and other.provider)


def _translated_endings(a: ComparedTurn, b: ComparedTurn) -> Iterator[Difference]:
    """Each API has its own words for an ending, and its own way to count. Some finish a call as they do an answer."""
    meant = []
    for side in (a, b):
        view = side.turn.view(side.timeline.last)
        kind = finish_meaning(view.finish_reason).kind
        ending = {"status": view.status, "finish": "stopped" if kind == "calls" else kind}
        extras = {"signatures": bool(side.turn.signatures), "citations": len(view.citations)}
        counts = {name: count for name, count in asdict(view.tokens).items() if count}
        meant.append({"ending": ending, "reply": extras, "usage": counts})
    for pointer, one, other in changes(meant[0], meant[1]):
        _, part, name = pointer.split("/")
        yield Difference(part, name, *_shown(one, other))


def _requests(a: ComparedTurn, b: ComparedTurn, sameness: Sameness) -> Iterator[Difference]:
    streams = a.turn.first_stream, b.turn.first_stream
    if not all(stream.request.method for stream in streams):
        return
    if _is_translated(a, b) and a.turn.request.is_parsed and b.turn.request.is_parsed:
        left, right = (side.turn.request.parsed for side in (a, b))
        for where, one, other in meaning_changes(left, right, sameness):
            kind = "lost" if other is ABSENT else "added" if one is ABSENT else "changed"
            yield Difference("request", f"{kind} in translation: {where}", *_shown(one, other))
        return
    routes = [f"{stream.request.method} {steady_path(url_path(stream.request.url))}" for stream in streams]
    if routes[0] != routes[1]:
        yield Difference("request", "route", routes[0], routes[1])
    values = [steady(jsontext.value_or_text(stream.request_body())) for stream in streams]
    for pointer, one, other in sameness.differences(values[0], values[1]):
        yield Difference("request", pointer or "body", *_shown(one, other))


def _texts(a: ComparedTurn, b: ComparedTurn, kind: PassageKind) -> Iterator[Difference]:
    runs = [sorted(side.turn.passages(kind), key=lambda passage: passage.choice) for side in (a, b)]
    one, other = ("".join(passage.text.slice(0, passage.text.length) for passage in run) for run in runs)
    if one == other:
        return
    offset = common_prefix_length(one, other)
    events = []
    for side, run in zip((a, b), runs, strict=True):
        rest, position = offset, None
        for passage in run:
            if 0 <= rest < passage.text.length:
                position = passage.text.position_of(rest)
            rest -= passage.text.length
        if position is None and run:  # this text ended first, so point at the event that came instead
            later = side.turn.event_count(run[-1].text.positions[-1])
            position = side.turn.events[later] if later < len(side.turn.events) else None
        events.append(side.event(position))
    yield Difference(kind, f"from character {offset:,}", *_shown(one or ABSENT, other or ABSENT), events[0], events[1])


def _tools(a: ComparedTurn, b: ComparedTurn) -> Iterator[Difference]:
    for index, (one, other) in enumerate(zip_longest(a.turn.calls(), b.turn.calls())):
        values = _call(a, one), _call(b, other)
        for pointer, left, right in changes(*values):
            field = pointer.split("/")[1] if pointer else ""
            events = a.event(_position_in(one, other, field)), b.event(_position_in(other, one, field))
            yield Difference("tools", f"call {index} {pointer}".rstrip(), *_shown(left, right), *events)


def _call(side: ComparedTurn, call: ToolCall | None) -> Json:
    if call is None:
        return ABSENT
    view = call.view(side.timeline.last)
    value = {"name": view.name, "arguments": view.arguments}
    # A result that the client sent belongs to the next turn's request.
    if call.result and (stream := side.timeline.stream_at(call.result[0][0])) and stream.turn == call.turn:
        value |= {"result": steady(view.result), "failed": view.failed}
    return value


def _position_in(call: ToolCall | None, other: ToolCall | None, field: str) -> int | None:
    if call is None:
        return None
    if field == "arguments" and other and call.arguments.length:
        texts = [each.arguments.slice(0, each.arguments.length) for each in (call, other)]
        return call.arguments.position_of(common_prefix_length(*texts))
    if field in ("result", "failed"):
        return call.result[0][0] if call.result else None
    return call.position


def _phases(a: ComparedTurn, b: ComparedTurn) -> Iterator[Difference]:
    for index, (one, other) in enumerate(zip_longest(a.turn.phases, b.turn.phases, fillvalue=(None, None))):
        if one[1] != other[1]:
            yield Difference("phases", f"phase {index}", one[1], other[1], a.event(one[0]), b.event(other[0]))
            return


def _events(a: ComparedTurn, b: ComparedTurn) -> Iterator[Difference]:
    nothing = (None, ABSENT, ABSENT)
    for one, other in zip_longest(a.payloads(), b.payloads(), fillvalue=nothing):
        events = a.event(one[0]), b.event(other[0])
        if one[1] != other[1] and nothing not in (one, other):
            yield Difference("events", "name", one[1] or "message", other[1] or "message", *events)
            return
        for pointer, left, right in changes(steady(one[2]), steady(other[2])):
            yield Difference("events", pointer or "data", *_shown(left, right), *events)
            return


def _endings(a: ComparedTurn, b: ComparedTurn) -> Iterator[Difference]:
    described, events = [], []
    for side in (a, b):
        turn, end = side.turn, side.timeline.last
        error = turn.error.at(end)
        described.append([turn.status_at(end), turn.finish.at(end), steady_text(error.message) if error else None])
        events.append(side.event(turn.error[-1][0] if error else turn.finish[-1][0] if turn.finish else turn.terminal))
    if described[0] != described[1]:
        one, other = (" · ".join(filter(None, words)) for words in described)
        yield Difference("ending", "", one, other, events[0], events[1])


def _usage(a: ComparedTurn, b: ComparedTurn, with_input: bool) -> Iterator[Difference]:
    one, other = (side.turn.usage.at(side.timeline.last) for side in (a, b))
    described = [describe_usage(each) or None for each in (one, other)]
    if described[0] != described[1] and (with_input or not (one and other) or one.output_tokens != other.output_tokens):
        events = [side.event(side.turn.usage[-1][0] if side.turn.usage else None) for side in (a, b)]
        yield Difference("usage", "", described[0], described[1], events[0], events[1])


def _shown(a: Json, b: Json) -> tuple[str | None, str | None]:
    """Both values as JSON, cut to the place where they part."""
    texts = [None if value is ABSENT else jsontext.dumps(value) for value in (a, b)]
    offset = common_prefix_length(texts[0] or "", texts[1] or "")
    start, end = max(offset - _BEFORE, 0), offset + _AFTER
    one, other = (text and f"{'…' * (start > 0)}{text[start:end]}{'…' * (len(text) > end)}" for text in texts)
    return one, other
