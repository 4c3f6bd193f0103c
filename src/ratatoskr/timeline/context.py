"""What a turn's model was given, as `context` and the dashboard show it."""

from collections import Counter
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from ratatoskr.core import jsontext, units
from ratatoskr.core.records import Frame
from ratatoskr.dialects.elements import Element, ElementKind, HistoryHolder, Role
from ratatoskr.timeline.alignment import State
from ratatoskr.timeline.digests import Digest, digest_of
from ratatoskr.timeline.request import Change, Origin, TurnRequest
from ratatoskr.timeline.sent_back import reply_elements
from ratatoskr.timeline.sources import SourceView, source_view
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn


class OriginView(Struct, frozen=True):
    """`event` is the `n` of the event that began to stream an element. It is None if no event did."""

    turn: int
    event: int | None


class ElementView(Struct, frozen=True):
    """For a dropped element, `pointer` is where it belongs."""

    pointer: str
    kind: ElementKind
    bytes: int
    state: State | Literal["dropped"]
    origin: OriginView
    role: Role
    name: str
    preview: str
    text: str | None  # the whole of a system text; None for any other kind of element
    source: SourceView | None  # the line of the project at which a prompt starts, or that defines a tool


class ContextView(Struct, frozen=True):
    """What the model was given, with the keys of `context --json`."""

    turn: int
    parent: int | None
    elements: list[ElementView]
    dropped: list[ElementView]
    history: HistoryHolder | Literal["logged"]
    kept_by_server: int  # how many earlier elements the server holds, so that the request lacks them
    shared_prefix: int | None  # how many elements start both this request and its parent's: the most a cache can hold
    changed_parameters: list[str]


def context_view(timeline: Timeline, turn: Turn) -> ContextView:
    def view(pointer: str, digest: Digest, row: Change) -> ElementView:
        return ElementView(
            pointer=pointer,
            kind=digest.kind,
            bytes=digest.size,
            state=row.state,
            origin=origin_view(timeline, row.origin),
            role=digest.role,
            name=digest.name,
            preview=preview(digest),
            text=_text_in_row(timeline, turn, row) if digest.kind == "system" else None,
            source=source_view(source_of_row(timeline, request, row)),
        )

    request = turn.request
    states = request.states()
    return ContextView(
        turn=turn.number,
        parent=turn.parent_number,
        elements=[view("", digest_in_row(request, row), row) for row in _logged_earlier(request)]
        + [
            view(element.pointer, digest, Change(states.get(index, "kept"), index, None, request.origin(index)))
            for index, (element, digest) in enumerate(zip(request.elements, request.digests, strict=True))
        ],
        dropped=[view(request.pointer(change), change.was, change) for change in request.dropped() if change.was],
        history="logged" if request.dialect.is_log else request.held_by,
        kept_by_server=0 if request.dialect.is_log else request.inherited,
        shared_prefix=request.shared_prefix,
        changed_parameters=request.changed_parameters,
    )


def _text_in_row(timeline: Timeline, turn: Turn, row: Change) -> str | None:
    element = earlier_version(timeline, turn, row) if is_held_elsewhere(row) else turn.request.element(row.index)
    return text_of_element(element) if element else None


def origin_view(timeline: Timeline, origin: Origin) -> OriginView:
    return OriginView(origin.turn, timeline.event_number(origin.position) if origin.streamed else None)


def describe_origin(timeline: Timeline, origin: Origin) -> str:
    """For example "turn 3, event 16". Where no event is known, it is "turn 3, reply" or "turn 3, request"."""
    if (event := origin_view(timeline, origin).event) is not None:
        return f"turn {origin.turn}, event {event}"
    return f"turn {origin.turn}, {'reply' if origin.streamed else 'request'}"


def context_rows(request: TurnRequest) -> list[Change]:
    """List every element of a request, unchanged ones too, with each dropped one at the place where it belongs."""
    changed = request.states()
    unchanged = (index for index in range(request.element_count) if index not in changed)
    kept = [Change("kept", index, None, request.origin(index)) for index in unchanged]
    return _logged_earlier(request) + sorted([*request.changes, *kept], key=attrgetter("index"))


def _logged_earlier(request: TurnRequest) -> list[Change]:
    """Return a row for each part of a log's context that earlier turns hold. These rows have negative indexes."""
    if not request.dialect.is_log:
        return []
    lists = [(request.history, request.inherited)]
    earlier = request
    while earlier.held_by == "kept" and earlier.previous:
        earlier = earlier.previous
        lists.append((earlier.preamble, len(earlier.preamble)))
    parts = [(held.digest(at), held.origin(at)) for held, count in reversed(lists) for at in range(count)]
    return [Change("kept", index, digest, origin) for index, (digest, origin) in enumerate(parts, -len(parts))]


def is_held_elsewhere(row: Change) -> bool:
    """Whether a row's element is not in its own request, so that `earlier_version` must find it."""
    return row.state == "dropped" or row.index < 0


def digest_in_row(request: TurnRequest, row: Change) -> Digest:
    """Return the element that a row shows: the request's own, or else the earlier one."""
    return row.was if is_held_elsewhere(row) and row.was else request.digest(row.index)


def source_of_row(timeline: Timeline, request: TurnRequest, row: Change) -> Frame | None:
    """Return the line at which a row's prompt starts, or that defines its tool."""
    sources = timeline.program.sources
    return sources.of_element(request.element(row.index)) if sources and not is_held_elsewhere(row) else None


def earlier_version(timeline: Timeline, turn: Turn, change: Change) -> Element | None:
    """Return a changed or dropped element as it was before, from the reply or the request that held it."""
    if change.was and change.origin.streamed:
        for _, element in reply_elements(timeline.turns[change.origin.turn], turn.request.position):
            if digest_of(element).meaning == change.was.meaning:
                return element
    return turn.request.as_sent_before(change)


def preview(digest: Digest) -> str:
    """The first few characters of an element."""
    is_longer = digest.size > len(digest.start.encode())
    return f"{digest.start}…" if is_longer else digest.start


def label_of(element: Digest | ElementView) -> str:
    """A word or two for an element, such as "user", "thinking" or "call weather"."""
    if element.kind in ("media", "other") and element.name:
        return element.name
    word = element.role if element.kind == "text" else element.kind
    return f"{word} {element.name}".strip()


def text_of_element(element: Element) -> str:
    return "" if element.value is None else jsontext.display(element.value)


def describe_context(turn: Turn) -> list[str]:
    """Say where a turn stands, how large its request is, and what differs from the turn before."""
    request = turn.request
    details = [f"thread {turn.thread.number}"]
    if turn.continues:
        details.append(f"continues turn {turn.continues.number}")
    if turn.caller:
        details.append(f"called by turn {turn.caller.turn}")
    digests = [*(digest_in_row(request, row) for row in _logged_earlier(request)), *request.digests]
    details.append(f"{units.counted(len(digests), 'part')}, {units.size(sum(digest.size for digest in digests))}")
    if turn.continues and request.changes:
        states = Counter(change.state for change in request.changes)
        details.append(", ".join(f"{count:,} {state}" for state, count in states.items()))
    if request.dialect.is_log:
        details.append("rebuilt from a log")
    elif request.inherited:
        details.append(f"the server holds {units.counted(request.inherited, 'earlier part')}")
    if request.changed_parameters:
        details.append(f"other {', '.join(request.changed_parameters)}")
    return details


def describe_cache(turn: Turn, position: int) -> str:
    """The words that mark the place where a request stops being the same as the one before."""
    tokens = turn.tokens_at(position)
    read = f"; {tokens.cached:,} of {tokens.input:,} tokens were cached" if tokens.cache_share is not None else ""
    return f"the prefix that a cache can reuse ends here{read}"
