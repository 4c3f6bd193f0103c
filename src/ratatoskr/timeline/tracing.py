"""Fill in a turn's request: trace each of its elements to where it came from, and list what has changed.

A faithful client sends the previous request again, then the reply to it, and then something new. So a request is
aligned with the previous request followed by its reply. An element that has a partner there keeps that partner's
origin, and any other has this request as its origin. The preamble and the history are aligned separately.
"""

from collections.abc import Set as AbstractSet

from msgspec import Struct

from ratatoskr.core.jsontext import as_text
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import Element, Message
from ratatoskr.dialects.vendors import model_asked_for
from ratatoskr.timeline.alignment import Alignment, align
from ratatoskr.timeline.digests import Digest, DigestedRequest, digest_of, hash_of
from ratatoskr.timeline.request import NO_ELEMENTS, Change, ElementList, Origin
from ratatoskr.timeline.sent_back import reply_elements
from ratatoskr.timeline.turn import Turn

_MOST_KEPT, _LARGEST_KEPT = 8, 4096  # elements of one request, and bytes of one
_MOST_ADDED_AFTER_A_REPLY = 64  # elements; references to a reply's items are sought only this near the end


class _Traced(Struct):
    """The result for a preamble or a history."""

    elements: ElementList
    changes: list[Change]
    diverges_at: int | None
    unchanged: int  # how many of the earlier elements start it, spelled as they were
    inherited: int = 0


def fill_request(turn: Turn, dialect: Dialect, sent: DigestedRequest, position: int) -> None:
    """Fill in `turn.request` from what `dialect` parsed at `position`. The turn must be in its thread already."""
    request, parsed, here = turn.request, sent.parsed, Origin(turn.number, position)
    parent = None if parsed.history == "none" else turn.continues
    previous = parent.request if parent else None

    expected = _expected_preamble(previous.preamble, sent) if previous else NO_ELEMENTS
    preamble = _Tracer(expected, [], first_index=0, here=here).trace(sent.preamble)
    history = _trace_history(sent, parent, here)
    request.preamble, request.history = preamble.elements, history.elements
    request.held_by = parsed.history
    request.inherited = history.inherited
    request.unchanged_history = history.unchanged
    request.changes = preamble.changes + history.changes

    hashes = {name: hash_of(value) for name, value in parsed.parameters.items()}
    request.parameter_hashes = hashes
    if previous and previous.is_parsed:
        request.diverges_at = _divergence(preamble, history)
        before = previous.parameter_hashes
        request.changed_parameters = [name for name in before | hashes if before.get(name) != hashes.get(name)]
        if before == hashes:
            request.parameter_hashes = before  # shared, to save memory

    request.previous = turn.continues.request if turn.continues else None
    request.dialect = dialect
    if previous and dialect.is_log and not request.tools:
        request.tools_from = previous.tools_from or previous
    request.model = model_asked_for(request.url, parsed.parameters)
    request.rpc_method = as_text(parsed.parameters.get("method"))
    request.wants_stream = parsed.stream
    request.new_messages = _new_messages(sent, request.changes, is_repeat=turn.repeats is not None)
    request.new_elements = _worth_keeping(sent, request.changes)
    request.prompt = sent.prompt
    request.position, request.is_parsed = position, True


def _expected_preamble(previous: ElementList, sent: DigestedRequest) -> ElementList:
    """Return the previous preamble, without the elements that the server keeps and the request rightly leaves out."""
    if sent.parsed.history != "kept":
        return previous
    meanings = {digest.meaning for digest in sent.preamble}
    due = [at for at, digest in enumerate(previous.digests()) if not digest.is_stored or digest.meaning in meanings]
    return ElementList([previous.digest(at) for at in due], [previous.origin(at) for at in due])


def _trace_history(sent: DigestedRequest, parent: Turn | None, here: Origin) -> _Traced:
    earlier = parent.request.history if parent else NO_ELEMENTS
    reply = _reply_to_send_back(parent, sent, here.position) if parent else []
    first = sent.preamble_length
    if sent.parsed.history != "kept":
        return _Tracer(earlier, reply, first_index=first, here=here).trace(sent.history, sent.repeated_spellings)

    # The server puts the earlier turns and its own reply in front of what was sent.
    kept = earlier.spliced(len(earlier), [digest for digest, _ in reply], [origin for _, origin in reply])
    if kept and not any(digest.role == "assistant" for digest in sent.history):  # so nothing can be doubled
        count = len(sent.history)
        changes = [Change("new", index, None, here) for index in range(first, first + count)]
        elements = kept.spliced(len(kept), sent.history, [here] * count)
        traced = _Traced(elements, changes, diverges_at=None, unchanged=len(kept))
    else:
        traced = _Tracer(kept, [], first_index=first - len(kept), here=here).trace(kept.digests() + sent.history)
    traced.inherited = len(kept)
    return traced


def _reply_to_send_back(parent: Turn, sent: DigestedRequest, position: int) -> list[tuple[Digest, Origin]]:
    """Return the parent's reply. Where the request names the reply's items by id, those references stand for it."""
    reply = reply_elements(parent, position)
    items, start = [(at, digest_of(element)) for at, element in reply], len(parent.request.history)
    if parent.signatures or [digest for _, digest in items] != sent.history[start : start + len(items)]:
        reply = reply_elements(parent, position, _last_reply_in(sent))  # it may be sent back in another right way
        items = [(at, digest_of(element)) for at, element in reply]
    tail = sent.history[-len(reply) - _MOST_ADDED_AFTER_A_REPLY :] if parent.item_ids else []
    references = {digest.id: digest for digest in tail if digest.kind == "reference"}
    if not references.keys().isdisjoint(parent.item_ids):
        calls_in_full = {digest.id for digest in sent.history if digest.kind == "call"}
        items = [(at, references[item]) for item, at in parent.item_ids.items() if item in references]
        items += [(at, digest_of(call)) for at, call in reply if call.kind == "call" and call.id in calls_in_full]
        items.sort(key=lambda item: item[0])
    return [(digest, Origin(parent.number, at, streamed=True)) for at, digest in items]


def _last_reply_in(sent: DigestedRequest) -> list[Element]:
    """Return the last unbroken run of the model's own elements in a request."""
    indexes: list[int] = []
    for index in reversed(range(sent.preamble_length, len(sent.digests))):
        if sent.digests[index].role == "assistant":
            indexes.append(index)
        elif indexes:
            break
    return [sent.element(index) for index in reversed(indexes)]


class _Tracer:
    """Traces a list of elements to the `earlier` ones and the `reply` that followed those.

    `first_index` is the number that the list's first element has in the request, and `here` is the origin of whatever
    is new.
    """

    def __init__(
        self, earlier: ElementList, reply: list[tuple[Digest, Origin]], *, first_index: int, here: Origin
    ) -> None:
        self._earlier, self._reply, self._first_index, self._here = earlier, reply, first_index, here
        self._before = earlier.digests()
        self._before += [digest for digest, _ in reply]

    def trace(self, after: list[Digest], repeated_spellings: AbstractSet[int] | None = None) -> _Traced:
        if not self._reply and self._before == after:  # as a preamble usually is
            return _Traced(self._earlier, [], diverges_at=None, unchanged=len(after))
        aligned = align(self._before, after, repeated_spellings)
        origins = self._origins(aligned)
        changes = self._changed(aligned, after, origins) + self._dropped(aligned)
        changes.sort(key=lambda change: (change.index, change.state != "dropped"))
        keep = min(aligned.same, len(self._earlier))  # the common prefix may reach into the reply
        added_origins = [*map(self._origin, range(keep, aligned.same)), *origins.values()]
        elements = self._earlier.spliced(keep, after[keep:], added_origins)
        unchanged = self._count_unchanged(keep, after)
        diverges_at = self._first_index + unchanged if unchanged < len(self._earlier) else None
        return _Traced(elements, changes, diverges_at=diverges_at, unchanged=unchanged)

    def _origin(self, old_index: int) -> Origin:
        count = len(self._earlier)
        return self._earlier.origin(old_index) if old_index < count else self._reply[old_index - count][1]

    def _origins(self, aligned: Alignment) -> dict[int, Origin]:
        """Return the origin of each element after the common prefix, in order."""
        origins = dict.fromkeys(aligned.states, self._here)
        for index, old_index in aligned.pairs.items():
            origins[index] = self._origin(old_index)
        for index, original in aligned.copies.items():
            origins[index] = self._origin(original) if original < aligned.same else origins[original]
        return origins

    def _changed(self, aligned: Alignment, after: list[Digest], origins: dict[int, Origin]) -> list[Change]:
        changes = []
        for index, state in aligned.states.items():
            if state == "kept":
                continue
            if state == "new":
                was = None
            elif state == "doubled":
                was = after[index]
            else:
                was = self._before[aligned.pairs[index]]
            changes.append(Change(state, self._first_index + index, was, origins[index]))
        return changes

    def _dropped(self, aligned: Alignment) -> list[Change]:
        """A dropped element belongs just after the last element before it that stayed in its place."""
        if not aligned.dropped:
            return []
        stayed = {old: index for index, old in aligned.pairs.items() if aligned.states[index] != "moved"}
        changes, place, dropped = [], aligned.same, set(aligned.dropped)
        for old in range(aligned.same, len(self._before)):
            if old in stayed:
                place = stayed[old] + 1
            elif old in dropped:
                changes.append(Change("dropped", self._first_index + place, self._before[old], self._origin(old)))
        return changes

    def _count_unchanged(self, start: int, after: list[Digest]) -> int:
        for index in range(start, len(self._earlier)):
            if index >= len(after) or self._before[index].spelling != after[index].spelling:
                return index
        return len(self._earlier)


def _divergence(preamble: _Traced, history: _Traced) -> int | None:
    """An element that is added to the preamble comes before the history, so it ends the common prefix too."""
    added = (change.index for change in preamble.changes if change.state != "dropped")
    found = [index for index in (preamble.diverges_at, next(added, None), history.diverges_at) if index is not None]
    return min(found, default=None)


def _worth_keeping(sent: DigestedRequest, changes: list[Change]) -> dict[int, Element]:
    """Return the last few new and changed elements that are short. Every view of a turn starts with those."""
    indexes = [change.index for change in changes[-_MOST_KEPT:] if change.state in ("new", "changed")]
    return {index: sent.element(index) for index in indexes if index >= 0 and sent.digests[index].size <= _LARGEST_KEPT}


def _new_messages(sent: DigestedRequest, changes: list[Change], *, is_repeat: bool) -> list[Message]:
    """Return what a transcript shows of a request: all that follows the last element that was there before."""
    unseen = {change.index for change in changes if change.state != "dropped" and not change.origin.streamed}
    start = len(sent.digests)
    while start - 1 in unseen:
        if is_repeat and sent.digests[start - 1].role == "assistant":
            break
        start -= 1
    return sent.messages_from(start)
