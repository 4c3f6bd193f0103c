"""Find the parts of a JSON body that earlier bodies had too, by comparing bytes.

Theory of operation

An agent sends its whole history in every request, as a list of objects. `ResentItems` walks a body's outer objects, and
cuts each such list into stretches of whole items. A stretch is either new, or byte for byte a stretch of an earlier
list. For example, with a clock in the system prompt, a list of messages has three:

    [ system | question, call, result, call, result | call, result ]
      new      resent                                 new

Only the first item of a resent stretch is scanned. Its hash leads to an earlier list that held it, and from there the
two lists are compared as bytes for as long as they agree. So it does not matter where a list was edited, which field
holds it, or how many conversations are interleaved. A hash only suggests where to look; the bytes decide.

A list takes the place of an earlier one if it holds most of that one's items. So about one list is remembered for each
conversation, and those that were used longest ago are forgotten when the memory is full.

`ResentJson` builds on that, and parses only the new stretches. Neither class may be shared between threads.
"""

import json
import re
from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import count
from typing import Any, Generic, TypeVar, cast

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.core.limits import MIB

_T = TypeVar("_T")

SMALLEST_BODY = 4096  # bytes; a smaller body is handled whole in less time than the search takes
_SMALLEST_LIST = 256
_MEMORY = 16 * MIB
_SHARE_NOT_COPIED = 0.9  # of a body
_COST_OF_AN_ITEM = 256  # beside its bytes, as counted towards the memory
_DEEPEST_LIST = 3  # objects around it, as in /request/toolConfig/tools
_FIRST_REACH = 2048  # bytes in which a value is expected to end
_LONGEST_END_OF_A_NUMBER = 2  # `1e-7` that is cut to `1e-` still reads as a number

_SPACE = r"[ \t\r\n]*+"
_START_OF_OBJECT = re.compile(rf'{_SPACE}\{{(?={_SPACE}")'.encode())
_START_OF_LIST = re.compile(rf"\[{_SPACE}(?=\{{)".encode())
_KEY = re.compile(rf'{_SPACE}("{jsontext.STRING_CONTENT}"){_SPACE}:{_SPACE}'.encode())
_AFTER_MEMBER = re.compile(rf"{_SPACE}([,}}])".encode())
_AFTER_ITEM = re.compile(rf"{_SPACE}(?:,{_SPACE}|(\]))".encode())
_scan_value = json.JSONDecoder().raw_decode


class ItemList(Generic[_T]):
    """A list of objects in a body. Its items lie from `start` to `end`, without the brackets."""

    def __init__(self, path: tuple[str, ...], start: int) -> None:
        self.path = path  # the keys that lead to it, such as ("messages",)
        self.start = start
        self.note: _T | None = None  # for the caller, who gets it back with each later stretch that repeats this list
        self._data = memoryview(b"")
        # These are arrays because a long stretch of each is copied for every request.
        self._ends = array("q")  # of the items, from `start`
        self._hashes = array("q")

    def __len__(self) -> int:
        return len(self._ends)

    @property
    def end(self) -> int:
        return self.start + self._ends[-1]

    @cached_property
    def _index_by_hash(self) -> dict[int, int]:
        return dict(zip(reversed(self._hashes), count(len(self) - 1, -1)))

    @property
    def _cost(self) -> int:
        return len(self._data) + _COST_OF_AN_ITEM * len(self)


class Stretch(Struct, Generic[_T]):
    """Neighbouring items of a list. `body[start:end]` is those items with the commas between them."""

    start: int
    end: int
    count: int
    earlier: ItemList[_T] | None = None  # the list that had the same bytes, or None if they are new
    earlier_index: int = 0  # of the first of these items in that list
    earlier_start: int = 0  # of these bytes in that list's body


class _Slot(Struct, Generic[_T], eq=False):
    """The place of one conversation's latest list."""

    latest: ItemList[_T]
    filed: set[int]  # the hashes that have led here


class _Cut(Struct, Generic[_T]):
    """A list that has been cut into stretches, and is not remembered yet."""

    items: ItemList[_T]
    stretches: list[Stretch[_T]] = []
    scanned: list[int] = []  # the indexes of the new items, and of the first item of each resent stretch
    shared: dict[_Slot[_T], int] = {}  # how many items came from each earlier list


class ResentItems(Generic[_T]):
    """Compares each body with those that it was given before. `_T` is the type of the caller's `ItemList.note`."""

    def __init__(self, memory: int = _MEMORY) -> None:
        self._memory = memory
        self._used = 0
        self._slots: OrderedDict[_Slot[_T], None] = OrderedDict()  # the one that was used last is at the end
        self._places: dict[int, tuple[_Slot[_T], int]] = {}  # by an item's hash, with the index that it last had

    def compare(self, body: bytes) -> list[tuple[ItemList[_T], list[Stretch[_T]]]]:
        """Return the body's lists of objects in order, each with its stretches, and remember them.

        Short lists are left out. There are none in a small body, or in one that is not a JSON object.
        """
        if len(body) < SMALLEST_BODY:
            return []
        cuts: list[_Cut[_T]] = []
        try:
            self._walk_object(body, _expect(_START_OF_OBJECT, body, 0).end(), (), cuts)
        except (ValueError, RecursionError):
            return []
        for cut in cuts:
            self._remember(cut)
        while self._used > self._memory and len(self._slots) > len(cuts):
            self._forget_oldest()
        return [(cut.items, cut.stretches) for cut in cuts]

    def _walk_object(self, body: bytes, at: int, path: tuple[str, ...], cuts: list[_Cut[_T]]) -> int:
        """Add the lists of the object whose first key is at `at` to `cuts`, and return where the object ends."""
        keys: set[str] = set()
        while True:
            member = _expect(_KEY, body, at)
            key, at = _key_of(member[1]), member.end()
            if key in keys:
                raise ValueError("a path would name two values")
            keys.add(key)
            if opening := _START_OF_LIST.match(body, at):
                cut: _Cut[_T] = _Cut(ItemList((*path, key), opening.end()))
                at = self._cut_list(body, cut)
                if cut.items.end - cut.items.start >= _SMALLEST_LIST:
                    cut.items._data = part_to_keep(body, cut.items.start, cut.items.end)
                    cuts.append(cut)
            elif len(path) + 1 < _DEEPEST_LIST and (opening := _START_OF_OBJECT.match(body, at)):
                at = self._walk_object(body, opening.end(), (*path, key), cuts)
            else:
                at = _end_of_value(body, at)
            after = _expect(_AFTER_MEMBER, body, at)
            at = after.end()
            if after[1] == b"}":
                return at

    def _cut_list(self, body: bytes, cut: _Cut[_T]) -> int:
        """Fill in `cut`, and return the offset after the list's closing bracket."""
        items, stretches, at = cut.items, cut.stretches, cut.items.start
        while True:
            end = _end_of_value(body, at)
            item_hash = hash(body[at:end])
            cut.scanned.append(len(items))
            if resent := self._add_resent(body, at, end, item_hash, cut):
                stretches.append(resent)
            else:
                items._ends.append(end - items.start)
                items._hashes.append(item_hash)
                if not stretches or stretches[-1].earlier:
                    stretches.append(Stretch(at, end, count=0))
                stretches[-1].end = end
                stretches[-1].count += 1
            after = _expect(_AFTER_ITEM, body, stretches[-1].end)
            at = after.end()
            if after[1]:
                return at

    def _add_resent(self, body: bytes, start: int, end: int, item_hash: int, cut: _Cut[_T]) -> Stretch[_T] | None:
        """If an earlier list has the item at `start`, add that item to `cut` with all that follows it in both lists."""
        if item_hash not in self._places:
            return None
        slot, first = self._places[item_hash]
        earlier, items = slot.latest, cut.items
        if item_hash not in earlier._hashes[first : first + 1]:
            first = earlier._index_by_hash.get(item_hash, -1)
            if first < 0:
                return None
        earlier_start = earlier._ends[first] - (end - start)
        stop = _first_difference(body, start, earlier, earlier_start, first)
        if stop == first:
            return None
        ends, shift = earlier._ends[first:stop], start - items.start - earlier_start
        items._ends += array("q", [earlier_end + shift for earlier_end in ends]) if shift else ends
        items._hashes += earlier._hashes[first:stop]
        cut.shared[slot] = cut.shared.get(slot, 0) + stop - first
        return Stretch(start, items.end, stop - first, earlier, first, earlier.start + earlier_start)

    def _remember(self, cut: _Cut[_T]) -> None:
        items = cut.items
        slot = max(cut.shared, key=cut.shared.__getitem__, default=None)
        if slot and 2 * cut.shared[slot] > len(slot.latest):
            self._used -= slot.latest._cost
            slot.latest = items
            self._slots.move_to_end(slot)
        else:
            slot = _Slot(items, set())
            self._slots[slot] = None
        self._used += items._cost
        for index in cut.scanned:
            self._places[items._hashes[index]] = slot, index
            slot.filed.add(items._hashes[index])

    def _forget_oldest(self) -> None:
        slot, _ = self._slots.popitem(last=False)
        self._used -= slot.latest._cost
        for item_hash in slot.filed:
            if item_hash in self._places and self._places[item_hash][0] is slot:
                del self._places[item_hash]


def part_to_keep(body: bytes, start: int, end: int) -> memoryview:
    """Return a span of a body. A view keeps the whole body in memory, so a span that is much smaller is copied."""
    is_nearly_all = end - start > _SHARE_NOT_COPIED * len(body)
    return memoryview(body)[start:end] if is_nearly_all else memoryview(body[start:end])


@lru_cache(256)
def _key_of(quoted: bytes) -> str:
    return cast(str, jsontext.loads(quoted))


def _end_of_value(body: bytes, start: int) -> int:
    """Only the bytes near the value are decoded, since most of a body is never scanned."""
    size = _FIRST_REACH
    while start + size < len(body):
        with suppress(json.JSONDecodeError):
            end = _scan_value(body[start : start + size].decode("latin-1"))[1]
            if end < size - _LONGEST_END_OF_A_NUMBER:
                return start + end
        size *= 8
    return start + _scan_value(body[start:].decode("latin-1"))[1]


def _expect(pattern: re.Pattern[bytes], body: bytes, at: int) -> re.Match[bytes]:
    if found := pattern.match(body, at):
        return found
    raise ValueError(f"not JSON at byte {at}")


def _first_difference(body: bytes, start: int, earlier: ItemList[Any], earlier_start: int, first: int) -> int:
    """Return the index of the first item of `earlier`, from `first` on, that does not follow `start` in the body."""
    agreed, limit, compared = first, len(earlier), earlier_start
    trial = limit  # usually all of them follow
    while agreed < limit:
        end = earlier._ends[trial - 1]
        if body.startswith(earlier._data[compared:end], start + compared - earlier_start):
            agreed, compared = trial, end
        else:
            limit = trial - 1
        trial = (agreed + limit + 1) // 2
    return agreed


_Results = dict[Hashable, Any]  # what was worked out for one list, by the key that was given to `mapped` or `derived`
_VALUES = "values"


class ResentList(list[Json]):
    """A parsed list that knows which of its items were resent. They are shared with earlier lists: change nothing."""

    __slots__ = ("_results", "_sources")

    _results: _Results
    _sources: list[tuple[int, _Results, int]]  # each stretch's count, and its earlier list's results and index there

    def mapped(self, function: Callable[[Json], _T], key: Hashable) -> list[_T]:
        """Return `function` of each item. A resent item gets the result that it had under the same `key` before."""
        if key not in self._results:
            found: list[_T] = []
            for length, earlier, index in self._sources:
                if key in earlier:
                    found += earlier[key][index : index + length]
                else:
                    found += map(function, self[len(found) : len(found) + length])
            self._results[key] = found
        return cast(list[_T], self._results[key])

    def derived(self, derive: Callable[[_T | None], _T], key: Hashable) -> _T:
        """Return `derive(earlier)`, where `earlier` is what this gave for the list that the longest stretch repeats."""
        _, earlier, _ = max(self._sources, key=lambda source: source[0] if key in source[1] else 0)
        result = self._results[key] = derive(earlier.get(key))
        return result


class ResentJson:
    """Parses a run's request bodies. `loads` gives what `jsontext.loads` does, with a `ResentList` for a long list."""

    def __init__(self, memory: int = _MEMORY) -> None:
        self._resent: ResentItems[_Results] = ResentItems(memory)

    def loads(self, body: bytes) -> Json:
        lists = self._resent.compare(body)
        if not lists:
            return jsontext.loads(body)
        starts, ends = [0, *(items.end for items, _ in lists)], [*(items.start for items, _ in lists), len(body)]
        value = jsontext.loads(b"".join(body[start:end] for start, end in zip(starts, ends, strict=True)))
        for items, stretches in lists:
            holder = value
            for key in items.path[:-1]:
                holder = holder[key]
            holder[items.path[-1]] = _parsed_list(body, items, stretches)
        return value

    def loads_or(self, body: bytes, default: Json = None) -> Json:
        try:
            return self.loads(body)
        except ValueError:
            return default


def _parsed_list(body: bytes, items: ItemList[_Results], stretches: list[Stretch[_Results]]) -> ResentList:
    values = ResentList()
    values._sources = []
    depth = len(items.path)
    for stretch in stretches:
        earlier, index = stretch.earlier, stretch.earlier_index
        # Items that were shallow enough in one place may be too deep in another.
        if earlier and earlier.note and len(earlier.path) >= depth:
            values += earlier.note[_VALUES][index : index + stretch.count]
            values._sources.append((stretch.count, earlier.note, index))
        else:
            values += _parsed_items(body[stretch.start : stretch.end], depth)
            values._sources.append((stretch.count, {}, 0))
    items.note = values._results = {_VALUES: list(values)}
    return values


def _parsed_items(data: bytes, depth: int) -> list[Json]:
    """Parse items as deep as they stand in their body, so that the limit on nesting is the same."""
    items: list[Json] = jsontext.loads(b"[" * (depth + 1) + data + b"]" * (depth + 1))
    for _ in range(depth):
        items = items[0]
    return items
