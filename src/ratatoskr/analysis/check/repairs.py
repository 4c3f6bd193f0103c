"""Work out the edits that would put a request right. Where no edit is sure to, the repair is empty."""

from collections import Counter
from functools import cached_property

from msgspec import Struct

from ratatoskr.analysis.check.candidates import Attempt
from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import JsonEdit, child_pointer, edited, lookup
from ratatoskr.dialects.elements import Element, Section
from ratatoskr.timeline.chooser import url_path
from ratatoskr.timeline.digests import Digest, digest_of
from ratatoskr.timeline.request import Change, TurnRequest
from ratatoskr.timeline.sent_back import reply_messages
from ratatoskr.timeline.turn import Turn

Repair = tuple[JsonEdit, ...]


class CorrectMessage(Struct):
    """A message as it should be sent, in the API's own shape, with its elements."""

    value: Json
    elements: list[Element]
    digests: list[Digest]


class Repairs:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._request = attempt, attempt.request

    @cached_property
    def reply(self) -> list[CorrectMessage]:
        """The messages that a faithful client makes of the reply that the request continues."""
        messages = self._reply_and_stand_ins
        return [message for message in messages if any(element.role == "assistant" for element in message.elements)]

    @cached_property
    def _reply_and_stand_ins(self) -> list[CorrectMessage]:
        """The reply's messages, and results that say that its calls were not run."""
        parent, history = self._parent_in_same_dialect(), self._request.parsed.history_section
        if parent is None or history is None:
            return []
        messages = reply_messages(self._attempt.timeline, parent, self._request.position)
        return [_read_message(value, history) for value in messages]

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
        found = self._original_of(change)
        if found is None:
            return ()
        original, section = found
        remnant = self._remnant_of(original, change) if change.state == "dropped" else change.index
        if remnant is None:
            return self._inserting(original, section, change.index)
        return self._replacing(original, remnant, change)

    def answering(self, call_ids: list[str], index: int) -> Repair:
        """Put in a stand-in result for each of these calls of the reply, before the element at `index`."""
        request, history = self._request, self._request.parsed.history_section
        stand_ins = self._stand_ins_for(call_ids)
        if not (stand_ins and history and history.is_list):
            return ()
        before = request.element(index - 1) if index else None
        are_results_parts = bool(stand_ins[0][1].pointer)  # of one message, and not each a message
        if before and before.role == "tool" and are_results_parts:
            parts = [lookup(message.value, result.pointer) for message, result in stand_ins]
            return tuple(JsonEdit("insert", before.pointer, part) for part in parts)
        place = request.message_of(index)[1] if index < request.element_count else len(history.values)
        values = {id(message): message.value for message, _ in stand_ins}.values()
        return tuple(JsonEdit("insert", f"{history.pointer}/{at}", value) for at, value in enumerate(values, place))

    def _stand_ins_for(self, call_ids: list[str]) -> list[tuple[CorrectMessage, Element]]:
        return [
            (message, element)
            for message in self._reply_and_stand_ins
            for element in message.elements
            if element.role == "tool" and element.id and element.id in call_ids
        ]

    def _parent_in_same_dialect(self) -> Turn | None:
        parent = self._attempt.turn.continues
        if parent and parent.request.is_parsed and parent.request.dialect is self._request.dialect:
            return parent
        return None

    def _original_of(self, change: Change) -> tuple[CorrectMessage, Section] | None:
        """The message that held an element's earlier version, and the section in which it belongs."""
        parent, was = self._parent_in_same_dialect(), change.was
        if parent is None or was is None:
            return None
        if self._attempt.is_from_last_reply(change.origin):
            history = self._request.parsed.history_section
            for message in self.reply:
                if history and any(digest.meaning == was.meaning for digest in message.digests):
                    return message, history
            return None
        if was not in parent.request.digests:
            return None
        section, place = parent.request.message_of(parent.request.digests.index(was))
        return _read_message(section.values[place], section), section

    def _remnant_of(self, original: CorrectMessage, change: Change) -> int | None:
        """The index of the nearest element that is left of a message from which one was dropped."""
        digests, reach = self._request.digests, len(original.digests)
        meanings = {digest.meaning for digest in original.digests}
        near = range(max(change.index - reach, 0), min(change.index + reach, len(digests)))
        remnants = [index for index in near if digests[index].meaning in meanings]
        gap = change.index - 0.5  # the dropped element belongs just before `change.index`
        return min(remnants, key=lambda index: abs(index - gap), default=None)

    def _replacing(self, original: CorrectMessage, index: int, change: Change) -> Repair:
        """Replace the message of the element at `index`, unless that would lose something else in it."""
        request = self._request
        meanings = {digest.meaning for digest in original.digests}
        others = (request.digests[other] for other in request.same_message(index) if other != change.index)
        if any(other.size and other.meaning not in meanings for other in others):
            return ()
        section, place = request.message_of(index)
        return (JsonEdit("set", section.pointer_of(place), original.value),)

    def _inserting(self, original: CorrectMessage, section: Section, index: int) -> Repair:
        """Insert a message before the element at `index`, or put its whole section back if that is gone too."""
        request = self._request
        if section.is_list and isinstance(lookup(request.json, section.pointer), list):
            place = "-"  # the end of the list
            if index < request.element_count:
                next_section, next_place = request.message_of(index)
                if next_section.pointer == section.pointer:
                    place = str(next_place)
            return (JsonEdit("insert", f"{section.pointer}/{place}", original.value),)
        holder = lookup(request.json, section.pointer.rpartition("/")[0])
        if not isinstance(holder, dict):
            return ()
        return (JsonEdit("set", section.pointer, section.values if section.is_list else original.value),)


def is_safe(repair: Repair, request: TurnRequest) -> bool:
    """Whether a repair keeps every result, and parts no call from its result.

    Each rule repairs only the fault that it sees. To put back a message with two calls, for example, does harm if the
    result of one of them is gone too.
    """
    try:
        repaired = request.dialect.read_request(url_path(request.url), edited(request.json, repair))
    except RatatoskrError:  # the pointers are not those of the body, as in a form
        return False
    if repaired is None:
        return False
    before, after = request.elements, repaired.elements
    old, new = (_results(elements) for elements in (before, after))
    drops_only_copies = all(call_id and (call_id, value) in new for call_id, value in old - new)
    if new.total() < old.total() and not drops_only_copies:
        return False
    return request.held_by != "resent" or _unpaired(after) <= _unpaired(before)


def _results(elements: list[Element]) -> Counter[tuple[str, str]]:
    return Counter((part.id, jsontext.display(part.value)) for part in elements if part.role == "tool")


def _unpaired(elements: list[Element]) -> Counter[tuple[str, str]]:
    """Count the calls that have no result, and the results that have no call."""
    calls = Counter(part.id for part in elements if part.kind == "call" and not (part.vendor or part.is_pending))
    results = Counter(part.id for part in elements if part.role == "tool")
    unanswered = [("call", call_id) for call_id in (calls - results).elements()]
    return Counter(unanswered + [("result", call_id) for call_id in (results - calls).elements()])


def pointer_to(value: Json, wanted: Json, pointer: str) -> str | None:
    """The pointer of the first value equal to `wanted` inside `value`, which is at `pointer`."""
    if type(value) is type(wanted) and value == wanted:
        return pointer
    members = value.items() if isinstance(value, dict) else enumerate(jsontext.as_list(value))
    found = (pointer_to(member, wanted, child_pointer(pointer, key)) for key, member in members)
    return next(filter(None, found), None)


def _read_message(value: Json, section: Section) -> CorrectMessage:
    elements = list(section.read(value))
    return CorrectMessage(value, elements, list(map(digest_of, elements)))
