"""A reply as a faithful client sends it back in its next request: as elements, or as the API's own messages."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import TypeAlias

from ratatoskr.core.jsontext import Json
from ratatoskr.dialects.elements import Element, ElementKind
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Part, Passage, ToolCall, Turn

Streamed: TypeAlias = tuple[int, Element]  # with the position at which it began
_Cuts: TypeAlias = dict[Passage, list[tuple[int, str]]]  # each piece with the position at which it began

_KIND_OF_PASSAGE: dict[str, ElementKind] = {"text": "text", "refusal": "text", "thinking": "thinking"}


def reply_elements(turn: Turn, position: int, sent: Sequence[Element] = ()) -> list[Streamed]:
    """Return the turn's reply at `position` as elements.

    Some replies can be sent back in several right ways. Where `sent`, a later request's elements, has one, it is used.
    """
    parts = turn.standing(position)
    cut = _cut_as_sent(parts, sent, position) if sent else {}
    streamed: list[Streamed] = []
    for part in parts:
        if isinstance(part, ToolCall):
            streamed += _call(part, position)
        elif kind := _KIND_OF_PASSAGE.get(part.kind):
            for at, text in cut[part] if part in cut else [(part.position, part.text.at(position))]:
                streamed.append((at, Element("", kind, "assistant", text)))
    if turn.signatures:
        streamed += _signatures(turn, position, sent)
    return sorted(streamed, key=itemgetter(0))


def reply_messages(timeline: Timeline, turn: Turn, position: int) -> list[Json]:
    """Return the turn's reply at `position` as messages in the API's own JSON.

    The dialect builds them from the events, so they have fields that elements leave out. They end with a stand-in
    result for each call.
    """
    positions = turn.events[: turn.event_count(position)] or filter(None, [turn.document])
    items = [item for at in positions if (item := timeline.entry(at).item)]
    return list(turn.request.dialect.reply_messages(items))


def _cut_as_sent(parts: list[Part], sent: Sequence[Element], position: int) -> _Cuts:
    cut: _Cuts = {}
    for kind in ("thinking", "text"):
        passages = [part for part in parts if isinstance(part, Passage) and _KIND_OF_PASSAGE.get(part.kind) == kind]
        pieces = [
            element.value for element in sent if (element.kind, element.role) == (kind, "assistant") and element.value
        ]
        cut |= _cut_like(pieces, passages, position)
    return cut


def _cut_like(pieces: list[str], passages: list[Passage], position: int) -> _Cuts:
    """Cut the passages' texts where the last of `pieces` are cut, if those add up to the same text."""
    texts = [passage.text.at(position) for passage in passages]
    whole, lengths = "".join(texts), list(accumulate(map(len, reversed(pieces))))
    pieces = pieces[len(pieces) - bisect_right(lengths, len(whole)) :]
    if pieces == texts or "".join(pieces) != whole:
        return {}
    starts = list(accumulate(map(len, texts), initial=0))
    cut: _Cuts = {passage: [] for passage in passages}
    for offset, piece in zip(accumulate(map(len, pieces), initial=0), pieces, strict=False):
        number = bisect_right(starts, offset) - 1
        at = passages[number].text.position_of(offset - starts[number])
        cut[passages[number]].append((at, piece))
    return cut


def _signatures(turn: Turn, position: int, sent: Sequence[Element]) -> Iterator[Streamed]:
    """A server may sign one item several times over, and then takes any of those."""
    given = {(element.id, element.value) for element in sent if element.kind == "signature"}
    chosen: dict[str, Streamed] = {}
    withdrawn = turn.withdrawn_signatures.at(position) or 0
    for at, signature in turn.signatures.upto(position)[withdrawn:]:
        key = signature.id or signature.text
        first, earlier = chosen.get(key, (at, None))
        if earlier is None or (signature.text and (earlier.id, earlier.value) not in given):
            chosen[key] = first, Element("", "signature", "assistant", signature.text, signature.id)
    return iter(chosen.values())


def _call(call: ToolCall, position: int) -> Iterator[Streamed]:
    call_id, name = call.id.at(position) or "", call.name.at(position) or ""
    has_streamed_result = call.result and call.answered_in is None
    at, result = call.result[0] if has_streamed_result else (position + 1, None)
    if at > call.position or call.arguments.length:  # else all that came was the result of an earlier turn's call
        arguments = call.arguments.at(position)
        sent = Element("", "call", "assistant", arguments, call_id, name, vendor=call.vendor, is_pending=call.is_async)
        yield call.position, sent
    if result and at <= position:
        value = (call.result.at(position) or result).result
        yield at, Element("", "result", "assistant", value, call_id, name, failed=result.failed, vendor=call.vendor)
