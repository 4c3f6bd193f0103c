"""A turn's context with its content, read again from the file."""

from functools import cached_property
from typing import Literal

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import Json
from ratatoskr.dialects.elements import Ask, Element, ElementKind, HistoryHolder, Role
from ratatoskr.timeline.alignment import State
from ratatoskr.timeline.context import Change, Context, Origin
from ratatoskr.timeline.digests import Digest, DigestedAsk, digest_of
from ratatoskr.timeline.sent_back import reply_elements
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


class ContextView(Struct, frozen=True):
    """What the model was given, with the keys of `context --json`."""

    turn: int
    parent: int | None
    elements: list[ElementView]
    dropped: list[ElementView]
    history: HistoryHolder
    kept_by_server: int  # how many earlier elements the server holds, so that the request lacks them
    shared_prefix: int | None  # how many elements start both this request and its parent's: the most a cache can hold
    changed_parameters: list[str]


class Given:
    """One turn's request, whose elements are numbered as in its `Context`. The body is read only if it is needed."""

    def __init__(self, timeline: Timeline, turn: Turn) -> None:
        if turn.context is None:
            why = "no dialect can read its request" if turn.streams[0].request_size else "its request has no body"
            raise RatatoskrError(f"turn {turn.number} has no context: {why}")
        self.timeline, self.turn = timeline, turn
        self.context: Context = turn.context
        self.position = turn.asked[0][0]
        self.digests = turn.context.digests()
        self.continues = turn.lineage[0][1].continues

    @cached_property
    def request(self) -> DigestedAsk:
        return self.timeline.digested(self.turn)

    @property
    def ask(self) -> Ask:
        return self.request.ask

    @cached_property
    def body(self) -> Json:
        return jsontext.loads_or(self.turn.streams[0].request_body())

    def element(self, index: int) -> Element:
        return self.request.element(index)

    def pointer(self, change: Change) -> str:
        """The element, or where a dropped one belongs: at the element that follows, or past the end of its list."""
        is_preamble = change.was is not None and change.was.kind in ("tool", "system")
        if change.state == "dropped" and is_preamble and change.index <= len(self.context.preamble):
            at = self._near(change.was.kind if change.was else "", change.index)
            return self.element(at).pointer if at is not None else self._section_for(change)
        return self.pointer_at(change.index)

    def pointer_at(self, index: int) -> str:
        if index < len(self.digests):
            return self.element(index).pointer
        last = next((each for each in reversed(self.ask.sections) if each.values), None)
        return last.pointer_of(len(last.values)) if last else ""

    def earlier(self, change: Change) -> Element | None:
        """The earlier version of a changed or dropped element, from the reply or the request that held it."""
        source = self.timeline.turns[change.origin.turn]
        if change.was is None:
            return None
        if change.origin.streamed:
            for _, element in reply_elements(source, self.position):
                if digest_of(element).meaning == change.was.meaning:
                    return element
        for turn in (self.continues, source):
            if turn and turn.context and change.was in (digests := turn.context.digests()):
                return self.timeline.digested(turn).element(digests.index(change.was))
        return None

    @property
    def shared_prefix(self) -> int | None:
        before = self.continues.context if self.continues and self.context.held_by != "none" else None
        if before is None or self.context.diverges_at is not None:
            return self.context.diverges_at
        return len(before.preamble) + (0 if self.context.held_by == "kept" else len(before.history))

    def view(self) -> ContextView:
        context, states = self.context, self.context.states()
        elements = zip(self.ask.elements, self.digests, strict=True)
        return ContextView(
            turn=self.turn.number,
            parent=self.turn.lineage[0][1].parent,
            elements=[
                self._view(element.pointer, digest, states.get(index, "kept"), context.origin(index))
                for index, (element, digest) in enumerate(elements)
            ],
            dropped=[self._view(self.pointer(c), c.was, "dropped", c.origin) for c in context.dropped() if c.was],
            history=context.held_by,
            kept_by_server=context.inherited,
            shared_prefix=self.shared_prefix,
            changed_parameters=context.changed_parameters,
        )

    def _view(self, pointer: str, each: Digest, state: State | Literal["dropped"], origin: Origin) -> ElementView:
        seen = origin_view(self.timeline, origin)
        return ElementView(pointer, each.kind, each.size, state, seen, each.role, each.name, preview(each))

    def _near(self, kind: str, index: int) -> int | None:
        return next(
            (at for at in (index, index - 1) if 0 <= at < len(self.digests) and self.digests[at].kind == kind), None
        )

    def _section_for(self, change: Change) -> str:
        """Where the turn before had it."""
        was = self.earlier(change)
        return was.pointer if was else ""


def origin_view(timeline: Timeline, origin: Origin) -> OriginView:
    return OriginView(origin.turn, timeline.event_number(origin.position) if origin.streamed else None)


def preview(each: Digest) -> str:
    return each.start + "…" * (each.size > len(each.start.encode()))


def label_of(each: Digest | ElementView) -> str:
    """Such as "user", "thinking" or "call weather"."""
    word = each.role if each.kind == "text" else each.kind
    return each.name if each.kind in ("media", "other") and each.name else f"{word} {each.name}".strip()


def text_of_element(element: Element) -> str:
    return "" if element.value is None else jsontext.display(element.value)
