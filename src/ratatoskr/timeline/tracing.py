"""Work out a request's context from the turn that it continues."""

import sys

from ratatoskr.dialects.elements import Element, Message, messages_of
from ratatoskr.timeline.alignment import Alignment, align
from ratatoskr.timeline.context import Change, Context, Held, Origin
from ratatoskr.timeline.digests import Digest, DigestedAsk, digest_of, hash_of
from ratatoskr.timeline.sent_back import reply_elements
from ratatoskr.timeline.turn import Turn


def trace(request: DigestedAsk, parent: Turn | None, here: Origin) -> Context:
    """`here` is the origin of whatever is new."""
    earlier = parent.context if parent and request.ask.history != "none" else None
    preamble = _Tracer(
        _due_again(earlier.preamble, request) if earlier else Held([], []), [], request.preamble, 0, here
    )
    history = earlier.history if earlier else Held([], [])
    reply = _reply(parent, request, here.position) if parent and request.ask.history != "none" else []
    inherited = 0
    if request.ask.history == "kept":
        history = history.spliced(len(history), [each for each, _ in reply], [origin for _, origin in reply])
        inherited, reply = len(history), []
    messages = _Tracer(history, reply, request.history, request.preamble_length, here, inherited)
    parameters = {name: hash_of(value) for name, value in request.ask.parameters.items()}
    before = earlier.parameters if earlier else parameters
    return Context(
        preamble=preamble.held,
        history=messages.held,
        held_by=request.ask.history,
        inherited=inherited,
        changes=preamble.changes + messages.changes,
        diverges_at=_divergence(preamble, messages) if earlier else None,
        parameters=before if before == parameters else parameters,
        changed_parameters=[name for name in before | parameters if before.get(name) != parameters.get(name)],
    )


def _due_again(preamble: Held, request: DigestedAsk) -> Held:
    """An earlier preamble, without what the server keeps and the request so leaves out."""
    if request.ask.history != "kept":
        return preamble
    sent = {each.meaning for each in request.preamble}
    due = [at for at, each in enumerate(preamble.digests()) if not each.is_stored or each.meaning in sent]
    return Held([*map(preamble.digest, due)], [*map(preamble.origin, due)])


def _reply(parent: Turn, request: DigestedAsk, position: int) -> list[tuple[Digest, Origin]]:
    """The parent's reply. What the request refers to by id, the server puts back itself."""
    reply = reply_elements(parent, position, _last_said(request))
    referred = {each.id: each for each in request.history[-len(reply) - 64 :] if each.kind == "reference"}
    if referred.keys().isdisjoint(parent.item_ids):
        return [(digest_of(element), Origin(parent.number, at, streamed=True)) for at, element in reply]
    whole = {each.id for each in request.history if each.kind == "call"}
    items = [(at, referred[item]) for item, at in parent.item_ids.items() if item in referred]
    items += [(at, digest_of(element)) for at, element in reply if element.kind == "call" and element.id in whole]
    return [(each, Origin(parent.number, at, streamed=True)) for at, each in sorted(items, key=lambda item: item[0])]


def _last_said(request: DigestedAsk) -> list[Element]:
    """The model's elements since the last thing that a person said before them."""
    indexes: list[int] = []
    for index in reversed(range(request.preamble_length, len(request.digests))):
        role = request.digests[index].role
        if role == "assistant":
            indexes.append(index)
        elif indexes:
            break
    return [request.element(index) for index in reversed(indexes)]


class _Tracer:
    """Aligns one run of a request's elements, the first of which has the index `first`, with what came before."""

    def __init__(
        self,
        held: Held,
        reply: list[tuple[Digest, Origin]],
        sent: list[Digest],
        first: int,
        here: Origin,
        inherited: int = 0,
    ) -> None:
        self._earlier, self._reply, self._first = held, reply, first
        if inherited and not any(each.role == "assistant" for each in sent):  # nothing can be doubled
            self.changes = [Change("new", index, None, here) for index in range(first, first + len(sent))]
            self.held, self.diverges_at = held.spliced(inherited, sent, [here] * len(sent)), None
            return
        self._before = held.digests() + [each for each, _ in reply]
        after = self._before + sent if inherited else sent
        self._first -= inherited
        aligned = align(self._before, after)
        origins = {index: self._origin(earlier) for index, earlier in aligned.pairs.items()}
        for index, original in aligned.copies.items():
            origins[index] = self._origin(original) if original < aligned.same else origins.get(original, here)
        later = range(aligned.same, len(after))
        self.changes = self._changes(aligned, after, origins, here)
        self.held = held.spliced(aligned.same, after[aligned.same :], [origins.get(index, here) for index in later])
        pairs = zip(self._before[aligned.same : len(held)], [*after[aligned.same :], None], strict=False)
        differing = (at for at, (old, new) in enumerate(pairs, aligned.same) if not new or old.spelling != new.spelling)
        self.diverges_at = next((self._first + at for at in differing), None)

    def _origin(self, earlier: int) -> Origin:
        count = len(self._earlier)
        return self._earlier.origin(earlier) if earlier < count else self._reply[earlier - count][1]

    def _changes(
        self, aligned: Alignment, after: list[Digest], origins: dict[int, Origin], here: Origin
    ) -> list[Change]:
        changes = []
        for index, state in aligned.states.items():
            if state != "kept":
                was = (
                    after[index]
                    if state == "doubled"
                    else None
                    if state == "new"
                    else self._before[aligned.pairs[index]]
                )
                changes.append(Change(state, self._first + index, was, origins.get(index, here)))
        landed = {earlier: index for index, earlier in aligned.pairs.items() if aligned.states[index] != "moved"}
        place, dropped = aligned.same, set(aligned.dropped)
        for earlier in range(aligned.same, len(self._before)):
            if earlier in landed:
                place = landed[earlier] + 1
            elif earlier in dropped:
                changes.append(Change("dropped", self._first + place, self._before[earlier], self._origin(earlier)))
        return sorted(changes, key=lambda change: (change.index, change.state != "dropped"))


def _divergence(preamble: _Tracer, messages: _Tracer) -> int | None:
    """What is added to the preamble comes before the history, so it ends the match too."""
    added = (change.index for change in preamble.changes if change.state != "dropped")
    found = [index for index in (preamble.diverges_at, next(added, None), messages.diverges_at) if index is not None]
    return min(found, default=None)


def new_messages(request: DigestedAsk, context: Context, is_repeat: bool) -> list[Message]:
    """What a transcript shows of a request: all that follows the last element that was there before."""
    unseen = {change.index for change in context.changes if change.state != "dropped" and not change.origin.streamed}
    start = len(request.digests)
    while start - 1 in unseen and not (is_repeat and request.digests[start - 1].role == "assistant"):
        start -= 1
    messages = [message for elements in request.messages_from(start) for message in messages_of(elements)]
    for message in messages:
        message.text = sys.intern(message.text)  # many conversations may open with the same long examples
    return messages


def last_prompt(request: DigestedAsk) -> str | None:
    """The text of the last message that a person sent."""
    for index in reversed(range(request.preamble_length, len(request.digests))):
        each = request.digests[index]
        if each.role == "user" and each.kind != "call":
            said = [message.text for message in messages_of(request.message_around(index)) if message.role == "user"]
            return sys.intern(said[-1]) if said else None
    return None
