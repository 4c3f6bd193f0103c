"""Store a request's body as its differences from an earlier one, and put it together again.

Theory of operation

An agent resends its history in every request. Once a file has taken a few megabytes of requests, each further JSON body
is stored as a `Difference`: a list of new bytes, and of stretches to copy from one earlier body, its base.

    body 7    {"messages":[ system 10:02:07, question, call, result ]}
    body 8    copy 1040 bytes, "8", copy 90000 bytes, ",call,result", "]}"

`core.resent` finds the items that were resent. What lies between them is compared from both ends with what lay between
them in the base. That catches a long system prompt with a clock in it.

A base has a base of its own, so the bodies form chains. A chain is ended at a fixed length, and the next body is stored
whole. That limits how many requests one damaged block can take with it, and how far a reader has to look back.

Only the writer, the packer and the reader know of this. Everything above them gets whole bodies.
"""

from bisect import bisect_left, bisect_right
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, count
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Record, Request, RequestChunk
from ratatoskr.core.resent import ResentItems
from ratatoskr.recording.frames import (
    MAX_JOINED_BYTES,
    Difference,
    StoredRecord,
    body_of,
    join_large,
    split_large,
    with_body,
)

LONGEST_CHAIN = 512

_STORED_WHOLE_FIRST = 4 * MIB  # compression finds the repeats in so much, and version 0.1.0 can open such a file
_MEMORY = 16 * MIB
_SHORTEST_COPY = 32
_BASES_TRIED = 3
_SHARE_THAT_REPLACES = 0.95  # a body that holds so much of its base serves as well, and the base is forgotten

_Part: TypeAlias = bytes | tuple[int, int]  # new bytes, or an offset and a size in the base
RecordPlace: TypeAlias = tuple[int, int]  # the offset of a block in the file, and an index in its table


class _RecentBodies:
    """The bodies that were added last, by their numbers."""

    def __init__(self) -> None:
        self.by_number: OrderedDict[int, bytes] = OrderedDict()
        self._size = 0

    def add(self, number: int, body: bytes) -> None:
        self.drop(number)
        self.by_number[number] = body
        self._size += len(body)
        while self._size > _MEMORY:
            self.drop(next(iter(self.by_number)))

    def drop(self, number: int) -> None:
        self._size -= len(self.by_number.pop(number, b""))


class _Copy(NamedTuple):
    start: int
    start_in_base: int
    size: int


class _Link(NamedTuple):
    """A body that was stored, and how many differences lie between it and a whole body."""

    number: int
    depth: int


class DifferenceWriter:
    """Turns the records of one file into those to store."""

    def __init__(self, longest_chain: int = LONGEST_CHAIN) -> None:
        self.has_made_any = False
        self._longest_chain = longest_chain
        self._numbers = count()
        self._request_bytes = 0
        self._resent: ResentItems[_Link] = ResentItems()
        self._bases = _RecentBodies()

    def stored(self, records: Iterable[Record]) -> Iterator[StoredRecord]:
        for record in join_large(records):
            if not isinstance(record, Request | RequestChunk):
                yield record
            elif difference := self._difference(record):
                self.has_made_any = True
                yield difference
            else:
                yield from split_large(record)

    def start_afresh(self) -> None:
        """Refer to no body so far, because one of them did not reach the file."""
        self._bases = _RecentBodies()

    def _difference(self, record: Request | RequestChunk) -> Difference | None:
        body, earlier_bytes = body_of(record), self._request_bytes
        self._request_bytes += len(body)
        if earlier_bytes < _STORED_WHOLE_FIRST or record.more or len(body) > MAX_JOINED_BYTES:
            return None
        if not (lists := self._resent.compare(body)):
            return None
        resent: defaultdict[_Link, list[_Copy]] = defaultdict(list)
        for stretch in (stretch for _, stretches in lists for stretch in stretches):
            if stretch.earlier and (link := stretch.earlier.note) and link.number in self._bases.by_number:
                resent[link].append(_Copy(stretch.start, stretch.earlier_start, stretch.end - stretch.start))
        base, parts = self._best_base(body, resent)
        copied = sum(part[1] for part in parts if isinstance(part, tuple))
        if base and copied > _SHARE_THAT_REPLACES * len(self._bases.by_number[base.number]):
            self._bases.drop(base.number)
        if base and base.depth >= self._longest_chain:
            parts = [body]  # the base is still named, which tells a reader that it can forget that body
        own = _Link(next(self._numbers), base.depth + 1 if base and _has_copies(parts) else 0)
        for items, _ in lists:
            items.note = own
        self._bases.add(own.number, body)
        return Difference(with_body(record, b""), own.number, parts, base.number if base else None)

    def _best_base(self, body: bytes, resent: dict[_Link, list[_Copy]]) -> tuple[_Link | None, list[_Part]]:
        """Threads that take turns share their tools with one body, and their messages with another."""
        likeliest = sorted(resent, key=lambda link: -sum(copy.size for copy in resent[link]))[:_BASES_TRIED]
        parts = {link: _parts(body, self._bases.by_number[link.number], resent[link]) for link in likeliest}
        best = min(parts, key=lambda link: sum(len(p) for p in parts[link] if isinstance(p, bytes)), default=None)
        return (best, parts[best]) if best else (None, [body])


def _parts(body: bytes, base: bytes, resent: list[_Copy]) -> list[_Part]:
    """Spell `body` as new bytes and copies from `base`."""
    parts: list[_Part] = []
    done = done_in_base = 0
    for copy in [*_in_order(resent), _Copy(len(body), len(base), 0)]:
        between, between_in_base = body[done : copy.start], memoryview(base)[done_in_base : copy.start_in_base]
        front, back = _shared_ends(between, between_in_base)
        if front:
            parts.append((done_in_base, front))
        if front + back < len(between):
            parts.append(between[front : len(between) - back])
        if back + copy.size:
            parts.append((copy.start_in_base - back, back + copy.size))
        done, done_in_base = copy.start + copy.size, copy.start_in_base + copy.size
    return parts


def _in_order(copies: list[_Copy]) -> list[_Copy]:
    """Keep the largest copies that follow one another in the base as they do in the body."""
    kept: list[_Copy] = []
    for copy in sorted(copies, key=lambda copy: -copy.size):
        at = bisect_left(kept, copy)
        follows = at == 0 or kept[at - 1].start_in_base + kept[at - 1].size <= copy.start_in_base
        precedes = at == len(kept) or copy.start_in_base + copy.size <= kept[at].start_in_base
        if follows and precedes:
            kept.insert(at, copy)
    return kept


def _shared_ends(new: bytes, old: memoryview) -> tuple[int, int]:
    """How many bytes the two share at their start, and how many more at their end."""
    most = min(len(new), len(old))
    front = _longest(lambda size: new.startswith(old[:size]), most)
    return front, _longest(lambda size: new.endswith(old[-size:]), most - front)


def _longest(is_shared: Callable[[int], bool], most: int) -> int:
    if most < _SHORTEST_COPY or not is_shared(_SHORTEST_COPY):
        return 0
    return bisect_left(range(most + 1), True, _SHORTEST_COPY, key=lambda size: not is_shared(size)) - 1


class _Known(Struct, gc=False):
    place: RecordPlace
    size: int
    depth: int


class DifferenceReader:
    """Rebuilds the requests of one file. `load` reads a difference that was added before from the file again."""

    def __init__(self, load: Callable[[RecordPlace], Difference]) -> None:
        self._load = load
        self._known: dict[int, _Known] = {}
        self._recent = _RecentBodies()

    def add(self, difference: Difference, place: RecordPlace) -> bool:
        """Take the file's next difference. Returns False if its base was lost, or if it does not fit that base."""
        base = None if difference.base is None else self._known.get(difference.base)
        size = sum(map(_size_of, difference.parts))
        depth = base.depth + 1 if base and _has_copies(difference.parts) else 0
        bounds = [at for part in difference.parts if isinstance(part, tuple) for at in (part[0], sum(part))]
        bounds.append(base.size if base else 0)
        if bounds != sorted(bounds) or size > MAX_JOINED_BYTES or depth > LONGEST_CHAIN:
            return False
        return self._known.setdefault(difference.number, _Known(place, size, depth)).place == place

    def records(self, difference: Difference, place: RecordPlace) -> list[Record]:
        """The records that a difference stands for. If it could not be added, its request's body never ends."""
        known = self._known.get(difference.number)
        if known is None or known.place != place:
            return [replace(difference.record, more=True)]
        body = self._recent.by_number.get(difference.number) or self._body(difference, known.size)
        if difference.base is not None:
            self._recent.drop(difference.base)  # the conversation's next request will want this body instead
        self._recent.add(difference.number, body)
        return list(split_large(with_body(difference.record, body)))

    def forget_bodies(self) -> None:
        self._recent = _RecentBodies()

    def _body(self, difference: Difference, size: int) -> bytes:
        """Follow the stretches that are still wanted back along the chain. No body on the way is built."""
        found: list[tuple[int, memoryview]] = []  # each with its place in the result
        wanted, parts, base = [_Copy(0, 0, size)], difference.parts, difference.base
        while wanted := _take_from(parts, wanted, found):
            assert base is not None
            if whole := self._recent.by_number.get(base):
                parts = [whole]
            else:
                earlier = self._load(self._known[base].place)
                parts, base = earlier.parts, earlier.base
        return b"".join(piece for _, piece in sorted(found, key=itemgetter(0)))


def _take_from(parts: list[_Part], wanted: list[_Copy], found: list[tuple[int, memoryview]]) -> list[_Copy]:
    """Add to `found` what these parts hold of the `wanted` stretches. Returns what is wanted from their base."""
    starts = list(accumulate(map(_size_of, parts), initial=0))
    from_base = []
    for place, start, size in wanted:
        for index in range(bisect_right(starts, start) - 1, bisect_left(starts, start + size)):
            low, high = max(start, starts[index]), min(start + size, starts[index + 1])
            part, skipped = parts[index], low - starts[index]
            if isinstance(part, bytes):
                found.append((place + low - start, memoryview(part)[skipped : skipped + high - low]))
            elif low < high:
                from_base.append(_Copy(place + low - start, part[0] + skipped, high - low))
    return from_base


def _size_of(part: _Part) -> int:
    return len(part) if isinstance(part, bytes) else part[1]


def _has_copies(parts: list[_Part]) -> bool:
    return any(isinstance(part, tuple) for part in parts)
