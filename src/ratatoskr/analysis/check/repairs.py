"""Work out the edits that would put a request right."""

from functools import cached_property

from msgspec import Struct

from ratatoskr.analysis.check.suspects import Attempt
from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import JsonEdit, child_pointer, lookup
from ratatoskr.dialects.elements import Element, Section
from ratatoskr.timeline.digests import Digest, digest_of
from ratatoskr.timeline.request import Change
from ratatoskr.timeline.sent_back import reply_messages

Repair = tuple[JsonEdit, ...]


class Source(Struct):
    """A message as it should be sent, in the API's own shape, with its elements."""

    value: Json
    elements: list[Element]
    digests: list[Digest]


class Repairs:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, request = attempt, attempt.request
        self._request = request

    @cached_property
    def reply(self) -> list[Source]:
        """The messages that a faithful client makes of the reply that the request continues."""
        return [each for each in self._made if any(element.role == "assistant" for element in each.elements)]

    @cached_property
    def _made(self) -> list[Source]:
        """Those, and results that say that its calls were not run."""
        request, parent = self._request, self._attempt.turn.continues
        history = self.history
        if not (parent and history and parent.request.is_parsed and parent.request.dialect is request.dialect):
            return []
        messages = reply_messages(self._attempt.timeline, parent, request.position)
        return [_source(value, history) for value in messages]

    @property
    def history(self) -> Section | None:
        return self._request.parsed.history_section

    def setting(self, element: Element, old: Json, new: Json) -> Repair:
        """Set the field that holds `old`, in or beside an element."""
        found = pointer_to(lookup(self._request.json, element.pointer), old, element.pointer)
        return () if found is None else (JsonEdit("set", found, new),)

    def dropping(self, index: int) -> Repair:
        """Drop an element, with its message if it has nothing else."""
        request = self._request
        section, place = request.message_of(index)
        pointer = section.pointer_of(place) if len(request.same_message(index)) == 1 else request.element(index).pointer
        return (JsonEdit("drop", pointer),)

    def restoring(self, change: Change) -> Repair:
        """Put back the message that held the earlier version of an element."""
        if change.was is None or (found := self._source_of(change)) is None:
            return ()
        (source, home), request = found, self._request
        meanings, reach = {each.meaning for each in source.digests}, len(source.digests)
        near = range(max(change.index - reach, 0), min(change.index + reach, len(request.digests)))
        kin = [at for at in near if request.digests[at].meaning in meanings]
        kin = sorted(kin, key=lambda at: abs(at + 0.5 - change.index)) if change.state == "dropped" else [change.index]
        if kin:
            section, place = request.message_of(kin[0])
            others = (request.digests[at] for at in request.same_message(kin[0]) if at != change.index)
            is_alone = all(each.meaning in meanings or not each.size for each in others)
            return (JsonEdit("set", section.pointer_of(place), source.value),) if is_alone else ()
        if not (home.is_list and isinstance(lookup(self._request.json, home.pointer), list)):
            holder = lookup(self._request.json, home.pointer.rpartition("/")[0])
            value = home.values if home.is_list else source.value
            return (JsonEdit("set", home.pointer, value),) if isinstance(holder, dict) else ()
        after = request.message_of(change.index) if change.index < len(request.digests) else None
        is_inside = after is not None and after[0].pointer == home.pointer
        return (JsonEdit("insert", f"{home.pointer}/{after[1] if after and is_inside else '-'}", source.value),)

    def answering(self, call_ids: list[str], index: int) -> Repair:
        """Put in a stand-in result for each of the reply's calls, before the element at `index`."""
        request, history = self._request, self.history
        found = [(source, each) for source in self._made for each in source.elements if each.role == "tool"]
        missing = [(source, each) for source, each in found if each.id and each.id in call_ids]
        if not (missing and history and history.is_list):
            return ()
        before = request.element(index - 1) if index else None
        if before and before.role == "tool" and missing[0][1].pointer:  # results are parts of one message
            return tuple(
                JsonEdit("insert", before.pointer, lookup(source.value, each.pointer)) for source, each in missing
            )
        place = request.message_of(index)[1] if index < len(request.digests) else len(history.values)
        messages = {id(source): source.value for source, _ in missing}.values()
        return tuple(JsonEdit("insert", f"{history.pointer}/{at}", each) for at, each in enumerate(messages, place))

    def _source_of(self, change: Change) -> tuple[Source, Section] | None:
        request, parent = self._request, self._attempt.turn.continues
        if parent is None or not parent.request.is_parsed or change.was is None:
            return None
        if change.origin.streamed and change.origin.turn == parent.number:
            found = (each for each in self.reply if any(one.meaning == change.was.meaning for one in each.digests))
            return next(((source, self.history) for source in found if self.history), None)
        if parent.request.dialect is not request.dialect or change.was not in parent.request.digests:
            return None
        section, place = parent.request.message_of(parent.request.digests.index(change.was))
        return _source(section.values[place], section), section


def pointer_to(value: Json, wanted: Json, pointer: str) -> str | None:
    """The pointer of the first value equal to `wanted` inside `value`, which is at `pointer`."""
    if type(value) is type(wanted) and value == wanted:
        return pointer
    inner = value.items() if isinstance(value, dict) else enumerate(jsontext.as_list(value))
    found = (pointer_to(each, wanted, child_pointer(pointer, key)) for key, each in inner)
    return next(filter(None, found), None)


def _source(value: Json, section: Section) -> Source:
    elements = list(section.read(value))
    return Source(value, elements, list(map(digest_of, elements)))
