"""A digest is what the timeline keeps of an element in place of its content: two hashes, its size and its two ends.

The hashes come from Python's `hash`, so they are valid in one process only and must never be stored.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property
from itertools import accumulate, chain
from operator import attrgetter
from zlib import crc32

import msgspec
from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.dialects.elements import Element, ElementKind, ParsedRequest, Role, Section

DISTINCTIVE = 40  # bytes of a text, past which it is unlikely to come twice by chance
_EXCERPT = 48
_LONG_LIST = 16
_encode = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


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


def digest_of(element: Element) -> Digest:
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


class DigestedRequest:
    """A request's digests, and a way back from any of them to its element without reading the others.

    The `preamble` is the tools and system text with which it starts, and the `history` is the rest.
    """

    def __init__(self, parsed: ParsedRequest, by_message: list[tuple[Digest, ...]]) -> None:
        self.parsed = parsed
        self.digests = list(chain.from_iterable(by_message))
        self._by_message = by_message
        self._read: dict[int, list[Element]] = {}  # by message, since one may hold thousands
        lead = (index for index, digest in enumerate(self.digests) if digest.kind not in ("tool", "system"))
        self.preamble_length = next(lead, len(self.digests))
        self.preamble, self.history = self.digests[: self.preamble_length], self.digests[self.preamble_length :]

    @cached_property
    def sums(self) -> list[int]:
        """A hash of each prefix of the history, from the empty one to the whole."""
        return list(accumulate(map(attrgetter("meaning"), self.history), initial=0))

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(map(len, self._by_message), initial=0))

    @cached_property
    def elements(self) -> list[Element]:
        return self.parsed.elements

    def element(self, index: int) -> Element:
        number = bisect_right(self._starts, index) - 1
        return self._message(number)[index - self._starts[number]]

    def message_of(self, index: int) -> tuple[Section, int]:
        """Return the section that holds an element, and the place in it of the element's message."""
        return self._place(bisect_right(self._starts, index) - 1)

    def same_message(self, index: int) -> range:
        """Return the indexes of all the elements of the same message."""
        number = bisect_right(self._starts, index)
        return range(self._starts[number - 1], self._starts[number])

    def messages_from(self, index: int) -> Iterator[list[Element]]:
        """Yield the elements from `index` on, grouped by message."""
        for number in range(bisect_right(self._starts, index) - 1, len(self._by_message)):
            yield self._message(number)[max(index - self._starts[number], 0) :]

    def message_around(self, index: int) -> list[Element]:
        return next(self.messages_from(self._starts[bisect_right(self._starts, index) - 1]))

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


class Digester:
    """Digests each distinct message once, so that a resent history costs one pass over its bytes."""

    def __init__(self) -> None:
        self._known: dict[Callable[[Json], Iterable[Element]], dict[int, tuple[Digest, ...]]] = {}
        self._interned: dict[Digest, Digest] = {}  # so that equal digests are one object, and compare at once
        # By its first items, the latest long list: the size and checksum of its JSON, and its digests.
        self._lists: dict[Hashable, tuple[int, int, list[tuple[Digest, ...]]]] = {}

    def digest(self, parsed: ParsedRequest) -> DigestedRequest:
        return DigestedRequest(parsed, list(chain.from_iterable(map(self._digest_section, parsed.sections))))

    def _digest_section(self, section: Section) -> list[tuple[Digest, ...]]:
        """A long list usually starts with the whole of an earlier one. One checksum shows that, and saves its work."""
        values = section.values
        if len(values) < _LONG_LIST:
            return self._digest_messages(section, values)
        key, spelled = (section.read, hash(_encoded(values[: _LONG_LIST // 2]))), memoryview(_encoded(values))
        size, checksum, found = self._lists.get(key, (0, 0, []))
        if crc32(spelled[:size]) != checksum or bytes(spelled[size : size + 1]) not in (b",", b"]"):
            size, checksum, found = 0, 0, []
        found = found + self._digest_messages(section, values[len(found) :])
        self._lists[key] = len(spelled) - 1, crc32(spelled[size:-1], checksum), found
        return found

    def _digest_messages(self, section: Section, values: list[Json]) -> list[tuple[Digest, ...]]:
        known, found = self._known.setdefault(section.read, {}), []
        for value in values:
            if (digests := known.get(key := hash(_encoded(value)))) is None:
                read = map(digest_of, section.read(value))
                digests = known[key] = tuple(self._interned.setdefault(digest, digest) for digest in read)
            found.append(digests)
        return found
