"""A digest is what the timeline keeps of an element in place of its content: two hashes, its size and its two ends.

The hashes come from Python's `hash`, so they are valid in one process only and must never be stored.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from collections.abc import Set as AbstractSet
from functools import cached_property, lru_cache, partial
from itertools import accumulate, chain, takewhile
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from ratatoskr.core import jsontext
from ratatoskr.core.jsondiff import common_prefix_length
from ratatoskr.core.jsontext import Json
from ratatoskr.core.resent import ResentList
from ratatoskr.dialects.elements import Element, ElementKind, Message, ParsedRequest, Role, Section, messages_of

DISTINCTIVE = 40  # bytes of a text, past which it is unlikely to come twice by chance
_EXCERPT = 48
_LONGEST_REMEMBERED = 65_536
_encode = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode

_Read: TypeAlias = Callable[[Json], Iterable[Element]]


class Digest(Struct, frozen=True, gc=False):
    meaning: int  # a hash that ignores ids, key order, the spacing of JSON and cache markers
    spelling: int  # a hash of what a prompt cache sees, which ignores only cache markers
    kind: ElementKind
    role: Role
    id: str
    name: str
    size: int  # of the value, in bytes
    start: str  # the value's first and last few characters
    end: str
    failed: bool
    vendor: bool
    is_stored: bool
    is_pending: bool


_Readable: TypeAlias = dict[tuple[Digest, ...], list[Message]]


def digest_of(element: Element) -> Digest:
    """A reply is digested to file it, to compare it with the next request, and again as part of that request."""
    if type(element.value) is str and len(element.value) <= _LONGEST_REMEMBERED:
        return _remembered_digest(astuple(element)[1:])
    return _digest(element)


@lru_cache(64)
def _remembered_digest(fields: tuple[Any, ...]) -> Digest:
    """`fields` are an element's, without its pointer."""
    return _digest(Element("", *fields))


def _digest(element: Element) -> Digest:
    kind, value = element.kind, element.value
    spelled = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else _encoded(value)
    if kind == "call":
        meant = _encoded(_whole_numbers(_arguments(value)), _encode_sorted)
    else:
        meant = spelled if isinstance(value, str) else _encoded(value, _encode_sorted)
    # Some APIs name the tool beside its result and some do not, and they disagree on whose message a result is.
    meaning = hash((kind, meant) if kind == "result" else (kind, element.role, element.name, meant))
    start = spelled[:_EXCERPT].decode("utf-8", "ignore")
    end = spelled[-_EXCERPT:].decode("utf-8", "ignore")
    return Digest(
        meaning=meaning,
        spelling=hash((meaning, element.id, spelled)),
        kind=kind,
        role=element.role,
        id=element.id,
        name=element.name,
        size=len(spelled),
        start=start,
        end=end,
        failed=element.failed,
        vendor=element.vendor,
        is_stored=element.is_stored,
        is_pending=element.is_pending,
    )


def hash_of(value: Json) -> int:
    return hash(_encoded(value, _encode_sorted))


def _encoded(value: Json, encode: Callable[[Json], bytes] = _encode) -> bytes:
    try:
        return encode(value)
    except UnicodeEncodeError:  # half of a surrogate pair
        return jsontext.dumps(value).encode()


def _arguments(value: Json) -> Json:
    """APIs give arguments as JSON or as JSON text, and no arguments in several ways."""
    if isinstance(value, str):
        return jsontext.loads_or(value, value) if value.strip() else {}
    return {} if value is None else value


def _whole_numbers(value: Json) -> Json:
    """A client in another language may write 1.0 as 1."""
    if isinstance(value, dict):
        return {key: _whole_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(inner) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


class _History:
    """The digests that follow a request's preamble, and what every turn needs to know about them.

    All of that is taken over from an `earlier` history for the messages with which both start.
    """

    def __init__(self, by_message: list[tuple[Digest, ...]], earlier: "_History | None") -> None:
        self.by_message = by_message
        self.digests: list[Digest] = []
        self.starts = array("q", [0])  # the index of each message's first digest, and then the count of all
        self.sums = array("Q", [0])
        self.said_by_user: list[int] = []
        self.repeated_spellings: set[int] = set()
        self._first_with_spelling: dict[int, int] = {}
        shared = common_prefix_length(earlier.by_message, by_message) if earlier else 0
        if earlier and shared:
            self._take_over(earlier, shared)
        self._add(by_message[shared:])

    def _take_over(self, earlier: "_History", messages: int) -> None:
        count = earlier.starts[messages]
        self.digests, self.sums = earlier.digests[:count], earlier.sums[: count + 1]
        self.starts = earlier.starts[: messages + 1]
        self.said_by_user = earlier.said_by_user[: bisect_left(earlier.said_by_user, count)]
        # These are shared and only grow, so they may also know of digests that this history lacks.
        self.repeated_spellings, self._first_with_spelling = earlier.repeated_spellings, earlier._first_with_spelling

    def _add(self, by_message: list[tuple[Digest, ...]]) -> None:
        first, total, first_with_spelling = len(self.digests), self.sums[-1], self._first_with_spelling
        self.digests += chain.from_iterable(by_message)
        self.starts.extend(accumulate(map(len, by_message), initial=self.starts.pop()))
        for index, digest in enumerate(self.digests[first:], first):
            self.sums.append(total := (total + digest.meaning) % 2**64)
            if digest.role == "user" and digest.kind != "call":
                self.said_by_user.append(index)
            if first_with_spelling.setdefault(digest.spelling, index) != index:
                self.repeated_spellings.add(digest.spelling)


class DigestedRequest:
    """A request's digests, and a way back from any of them to its element without reading the others.

    The `preamble` is the tools and system text with which it starts, and the `history` is the rest.
    """

    def __init__(
        self, parsed: ParsedRequest, by_message: list[tuple[Digest, ...]], readable: _Readable | None = None
    ) -> None:
        self.parsed = parsed
        self._by_message, self._readable = by_message, {} if readable is None else readable
        self._read: dict[int, list[Element]] = {}  # by message, since one may hold thousands
        self.preamble = list(takewhile(_is_preamble, chain.from_iterable(by_message)))
        self.preamble_length = len(self.preamble)
        starts = accumulate(map(len, by_message), initial=0)
        # The last of these messages is the first of the history, though it may start with the end of the preamble.
        self._preamble_starts = list(takewhile(self.preamble_length.__ge__, starts))
        self._first_of_history = len(self._preamble_starts) - 1
        rest = by_message[self._first_of_history :]
        if rest:
            rest[0] = rest[0][self.preamble_length - self._preamble_starts[-1] :]

        section = parsed.history_section
        if section and isinstance(section.values, ResentList):
            self._history: _History = section.values.derived(partial(_History, rest), key=_History)
        else:
            self._history = _History(rest, earlier=None)
        self.history = self._history.digests
        self.digests = self.preamble + self.history

    @property
    def sums(self) -> Sequence[int]:
        """A hash of each prefix of the history, from the empty one to the whole."""
        return self._history.sums

    @property
    def repeated_spellings(self) -> AbstractSet[int]:
        """Every spelling that the history has more than once, and perhaps some others."""
        return self._history.repeated_spellings

    @property
    def prompt(self) -> str | None:
        """The text of the last message that a person sent."""
        if not (by_user := self._history.said_by_user):
            return None
        messages = self._as_a_person_reads(self._number_at(self.preamble_length + by_user[-1]))
        return next((message.text for message in reversed(messages) if message.role == "user"), None)

    @cached_property
    def elements(self) -> list[Element]:
        return self.parsed.elements

    def element(self, index: int) -> Element:
        number = self._number_at(index)
        return self._message(number)[index - self._start_of(number)]

    def message_of(self, index: int) -> tuple[Section, int]:
        """Return the section that holds an element, and the place in it of the element's message."""
        return self._place(self._number_at(index))

    def same_message(self, index: int) -> range:
        """Return the indexes of all the elements of the same message."""
        number = self._number_at(index)
        return range(self._start_of(number), self._start_of(number + 1))

    def messages_from(self, index: int) -> list[Message]:
        """Return the elements from `index` on, as a person reads them."""
        first, messages = self._number_at(index), list[Message]()
        for number in range(first, len(self._by_message)):
            messages += self._as_a_person_reads(number, index - self._start_of(first) if number == first else 0)
        return messages

    def _as_a_person_reads(self, number: int, skipped: int = 0) -> list[Message]:
        """Equal messages are read once, and share their text: many conversations may open with the same examples."""
        key = self._by_message[number][skipped:]
        if (messages := self._readable.get(key)) is None:
            messages = self._readable[key] = messages_of(self._message(number)[skipped:])
        return messages

    def _number_at(self, index: int) -> int:
        """Return the number of the message that holds an element. Messages are counted through all the sections."""
        if index < self.preamble_length:
            return bisect_right(self._preamble_starts, index) - 1
        return self._first_of_history + bisect_right(self._history.starts, index - self.preamble_length) - 1

    def _start_of(self, number: int) -> int:
        if number <= self._first_of_history:
            return self._preamble_starts[number]
        return self.preamble_length + self._history.starts[number - self._first_of_history]

    def _message(self, number: int) -> list[Element]:
        if number not in self._read:
            section, place = self._place(number)
            self._read[number] = section.elements_of(place)
        return self._read[number]

    def _place(self, number: int) -> tuple[Section, int]:
        for section in self.parsed.sections:
            if number < len(section.values):
                return section, number
            number -= len(section.values)
        raise IndexError(number)


def _is_preamble(digest: Digest) -> bool:
    return digest.kind in ("tool", "system")


class Digester:
    """Digests each distinct message once."""

    def __init__(self) -> None:
        self._known: dict[tuple[_Read, int], tuple[Digest, ...]] = {}  # by a message's reader and a hash of its JSON
        self._readable: _Readable = {}
        self._interned: dict[Digest, Digest] = {}  # so that equal digests are one object, and compare at once

    def digest(self, parsed: ParsedRequest) -> DigestedRequest:
        by_message: list[tuple[Digest, ...]] = []
        for section in parsed.sections:
            values, digest_message = section.values, partial(self._digest_message, section.read)
            if isinstance(values, ResentList):
                by_message += values.mapped(digest_message, key=section.read)
            else:
                by_message += map(digest_message, values)
        return DigestedRequest(parsed, by_message, self._readable)

    def _digest_message(self, read: _Read, value: Json) -> tuple[Digest, ...]:
        key = read, hash(_encoded(value))
        if (digests := self._known.get(key)) is None:
            new = list(map(digest_of, read(value)))
            digests = self._known[key] = tuple(map(self._interned.setdefault, new, new))
        return digests
