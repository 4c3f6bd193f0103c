"""Compare what two turns asked and were told. Between two dialects, it compares what the requests mean."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import islice, zip_longest
from typing import Any, TypeAlias

from msgspec import Struct
from msgspec.structs import asdict

from ratatoskr.core import jsontext
from ratatoskr.core.jsondiff import ABSENT, JsonChange, changes, common_prefix_length, excerpt
from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.dialects.demands import Demands, demands_of
from ratatoskr.dialects.elements import Element, ParsedRequest
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.dialects.normalise import path_without_ids, without_generated_ids, without_generated_keys
from ratatoskr.dialects.reader import is_ping
from ratatoskr.dialects.vendors import sampling_settings
from ratatoskr.timeline.chooser import url_path
from ratatoskr.timeline.comparison.comparer import Asked, Comparer
from ratatoskr.timeline.comparison.comparer import Difference as RequestDifference
from ratatoskr.timeline.describe import describe_tokens
from ratatoskr.timeline.digests import hash_of
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import PassageKind, ToolCall, Turn

_MOST_OF_A_KIND = 10
_SHOWN_BEFORE, _SHOWN_AFTER = 24, 56  # characters around the first difference of two texts

_DEMANDS = ("stops", "choices", "json", "tool_choice")

_Part: TypeAlias = tuple[str, JsonObject]  # a pointer into a request, and what is there in a form that has no dialect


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


def content_differences(a: ComparedTurn, b: ComparedTurn, comparer: Comparer) -> list[Difference]:
    """How two turns differ in request and reply."""
    bodies = a.turn.first_stream.request_body(), b.turn.first_stream.request_body()
    found = list(islice(_requests(a, b, bodies, comparer), _MOST_OF_A_KIND))
    # A time or an id of another length changes the count of input tokens too.
    is_recounted = not found and bodies[0] != bodies[1]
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


def _requests(
    a: ComparedTurn, b: ComparedTurn, bodies: tuple[bytes, bytes], comparer: Comparer
) -> Iterator[Difference]:
    streams = a.turn.first_stream, b.turn.first_stream
    if not all(stream.request.method for stream in streams):
        return
    if _is_translated(a, b) and a.turn.request.is_parsed and b.turn.request.is_parsed:
        left, right = (side.turn.request.parsed for side in (a, b))
        for where, one, other in translation_changes(left, right, comparer):
            kind = "lost" if other is ABSENT else "added" if one is ABSENT else "changed"
            yield Difference("request", f"{kind} in translation: {where}", *_shown(one, other))
        return
    # A model's path may hold a session's id, which its server handed out. A tool's path is compared like its body.
    are_tools = all(side.turn.is_plain_http(side.timeline.last) for side in (a, b))
    urls = [stream.request.url.partition("#")[0] for stream in streams]
    paths = [url_path(url) if are_tools else path_without_ids(url_path(url)) for url in urls]
    one, other = (
        Asked(f"{stream.request.method} {path}", url.partition("?")[2], body)
        for stream, path, url, body in zip(streams, paths, urls, bodies, strict=True)
    )
    comparison = comparer.compare_requests(one, other)
    comparer.accept(comparison)
    for difference in comparison.differences:
        if difference.where == "path":
            yield Difference("request", "route", one.path, other.path)
        else:
            yield Difference("request", difference.where, *_shown_at_its_edit(difference))


def _shown_at_its_edit(difference: RequestDifference) -> tuple[str | None, str | None]:
    """Two texts may part earlier, at a value that is allowed to differ. That is not what to show."""
    if not difference.edits:
        return _shown(difference.before, difference.after)
    first = difference.edits[0]
    return _shown(difference.before, difference.before[: first.start] + difference.after[first.new_start :])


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
        value |= {"result": without_generated_keys(view.result), "failed": view.failed}
    return value


def _position_in(call: ToolCall | None, other: ToolCall | None, field: str) -> int | None:
    if call is None:
        return None
    if field == "arguments" and other and call.arguments.length:
        texts = [side.arguments.slice(0, side.arguments.length) for side in (call, other)]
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
        for pointer, left, right in changes(without_generated_keys(one[2]), without_generated_keys(other[2])):
            yield Difference("events", pointer or "data", *_shown(left, right), *events)
            return


def _endings(a: ComparedTurn, b: ComparedTurn) -> Iterator[Difference]:
    described, events = [], []
    for side in (a, b):
        turn, end = side.turn, side.timeline.last
        error = turn.error.at(end)
        described.append(
            [turn.status_at(end), turn.finish.at(end), without_generated_ids(error.message) if error else None]
        )
        events.append(side.event(turn.error[-1][0] if error else turn.finish[-1][0] if turn.finish else turn.terminal))
    if described[0] != described[1]:
        one, other = (" · ".join(filter(None, words)) for words in described)
        yield Difference("ending", "", one, other, events[0], events[1])


def _usage(a: ComparedTurn, b: ComparedTurn, with_input: bool) -> Iterator[Difference]:
    one, other = (side.turn.tokens_at(side.timeline.last) for side in (a, b))
    described = [describe_tokens(tokens) or None for tokens in (one, other)]
    has_same_output = all(described) and one.output == other.output
    if described[0] != described[1] and (with_input or not has_same_output):
        events = [side.event(side.turn.usage[-1][0] if side.turn.usage else None) for side in (a, b)]
        yield Difference("usage", "", described[0], described[1], events[0], events[1])


def _shown(a: Json, b: Json) -> tuple[str | None, str | None]:
    """Both values as JSON, cut to the place where they first differ."""
    one, other = (None if value is ABSENT else jsontext.dumps(value) for value in (a, b))
    offset = common_prefix_length(one or "", other or "")
    start, end = max(offset - _SHOWN_BEFORE, 0), offset + _SHOWN_AFTER
    return one and excerpt(one, start, end), other and excerpt(other, start, end)


def translation_changes(a: ParsedRequest, b: ParsedRequest, comparer: Comparer) -> Iterator[JsonChange]:
    """Compare requests in different dialects, as on the two sides of a gateway, by what they mean.

    Each change's `pointer` says where it is in words, with the pointer into A, or else into B.
    """
    for pointer, before, after in changes(_settings(a), _settings(b)):
        if not comparer.ignores(pointer):
            yield JsonChange(pointer[1:], before, after)
    for old, new in _unequal_parts(_parts(a), _parts(b)):
        pointer, content = old or new
        if not comparer.ignores(pointer):
            yield from _part_changes(f"{content['is']} {pointer}", old and old[1], new and new[1], comparer)


def _unequal_parts(left: list[_Part], right: list[_Part]) -> Iterator[tuple[Any, Any]]:
    """Line the parts up, and pair the unequal ones kind by kind. One that has no partner is paired with None."""
    keys, other_keys = ([hash_of(content) for _, content in side] for side in (left, right))
    stretches = SequenceMatcher(None, keys, other_keys, autojunk=False).get_opcodes()
    for tag, start, stop, other_start, other_stop in stretches:
        if tag == "equal":
            continue
        olds, news = left[start:stop], right[other_start:other_stop]
        for kind in dict.fromkeys(content["is"] for _, content in [*olds, *news]):
            yield from zip_longest(*([part for part in side if part[1]["is"] == kind] for side in (olds, news)))


def _part_changes(
    where: str, old: JsonObject | None, new: JsonObject | None, comparer: Comparer
) -> Iterator[JsonChange]:
    if old is None or new is None:
        yield JsonChange(where, old["value"] if old else ABSENT, new["value"] if new else ABSENT)
        return
    for change in changes(old, new):
        if not comparer.compare(change.before, change.after, where).is_same:
            yield JsonChange(f"{where} {change.pointer.removeprefix('/value').lstrip('/')}".rstrip(), *change[1:])


def _settings(request: ParsedRequest) -> JsonObject:
    demands: Demands = demands_of(request.parameters)
    found: JsonObject = {name: demand.value for name in _DEMANDS if (demand := getattr(demands, name))}
    if demands.one_call:
        found["parallel calls"] = False
    if markers := sum(element.ends_cache for element in request.elements):
        found["cache markers"] = markers
    tools = {tool.name: {"description": tool.description, "schema": tool.schema} for tool in request.tools}
    return {**sampling_settings(request.parameters), **found, "tools": tools}


def _parts(request: ParsedRequest) -> list[_Part]:
    """APIs differ in how they split text, so neighbouring texts are joined, and their spacing does not count."""
    parts: list[_Part] = []
    for element in request.elements:
        kind, value = element.role if element.kind == "text" else element.kind, _meaning_of(element)
        previous = parts[-1][1] if parts else {}
        if element.kind in ("text", "system", "thinking") and previous.get("is") == kind:
            previous["value"] = f"{previous['value']} {value}".strip()
        elif element.kind != "tool" and (value != "" or element.kind == "result"):
            failure = {"failed": True} if element.failed else {}
            parts.append((element.pointer, {"is": kind, "value": value, **failure}))
    return parts


def _meaning_of(element: Element) -> Json:
    value = element.value
    if element.kind == "call":
        return {
            "name": element.name,
            "arguments": jsontext.loads_or(value or "{}", value) if isinstance(value, str) else value or {},
        }
    if element.kind == "media":
        return element.name
    if element.kind == "result":
        value = jsontext.loads_or(value, value) if isinstance(value, str) else value
        while isinstance(value, dict) and len(value) == 1:  # an API that wants an object gets a wrapper
            (value,) = value.values()
    return " ".join(value.split()) if isinstance(value, str) else value
