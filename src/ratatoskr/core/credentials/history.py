"""Cut a request down to what is new in it, so that a resent history is not searched for secrets again.

What a search finds in one message does not depend on the messages around it. So each stretch of messages that an
earlier request had too is replaced by an empty object, and the caller reuses what it found there before:

    {"messages":[{system},{question},{call},{result},{call},{result}]}      the body
    {"messages":[{system},{},{call},{result}]}                              what is searched

There are exceptions, and then the body is left whole. Malformed JSON is searched in other ways. And a few fields, such
as `"type": "auth"`, make secrets of values that stand far from them.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.credentials.documents import Secrecy, has_a_login_verb, secrecy_of
from ratatoskr.core.credentials.formats import has_a_kubernetes_secret
from ratatoskr.core.credentials.found import Credential, shifted
from ratatoskr.core.resent import ItemList, ResentItems, Stretch

_T = TypeVar("_T")

_IN_PLACE_OF_A_STRETCH = b"{}"


class ResentPart(Struct, Generic[_T]):
    """A stretch of a body that was left out. `note` is what the caller noted for the list that had it before."""

    start: int
    end: int
    earlier_start: int
    note: _T

    def carry(self, found: list[Credential]) -> Iterator[Credential]:
        """Move here what was found in this stretch of the earlier body. `found` must be in order."""
        end = self.earlier_start + self.end - self.start
        first, last = (bisect_left(found, at, key=lambda item: item.start) for at in (self.earlier_start, end))
        return shifted((item for item in found[first:last] if item.end <= end), self.start - self.earlier_start)


class NewPart(NamedTuple):
    start: int
    end: int
    start_in_data: int


class ShortBody(Generic[_T]):
    """`data` is a body without its `resent` parts. Each of `lists` that gets a note is left out of later bodies."""

    def __init__(self, body: bytes, resent: list[ResentPart[_T]], lists: list[ItemList[_T]]) -> None:
        self.resent, self.lists = resent, lists
        self.new: list[NewPart] = []
        at = 0
        for start, end in zip([0, *(r.end for r in resent)], [*(r.start for r in resent), len(body)], strict=True):
            self.new.append(NewPart(start, end, at))
            at += end - start + len(_IN_PLACE_OF_A_STRETCH)
        self.data = _IN_PLACE_OF_A_STRETCH.join(body[part.start : part.end] for part in self.new)

    def in_body(self, found: Iterable[Credential]) -> Iterator[Credential]:
        """Move spans of `data` to their places in the whole body."""
        for credential in found:
            part = self.new[bisect_right(self.new, credential.start, key=lambda new: new.start_in_data) - 1]
            yield from shifted([credential], part.start - part.start_in_data)

    def rebuilt(self, changed: bytes, resent: Callable[[ResentPart[_T]], bytes | memoryview]) -> bytes:
        """Make a whole body of `changed`, which is `data` with some bytes overwritten, and of each resent part."""
        pieces: list[bytes | memoryview] = []
        for index, (start, end, at) in enumerate(self.new):
            pieces += [changed[at : at + end - start], *map(resent, self.resent[index : index + 1])]
        return b"".join(pieces)


class History(Generic[_T]):
    """The requests that one search has seen. `_T` is the type of its notes."""

    def __init__(self) -> None:
        self._items: ResentItems[_T] = ResentItems()

    def shortened(self, body: bytes) -> ShortBody[_T]:
        lists = [found for found in self._items.compare(body) if _is_ordinary(found[0].path)]
        resent = [
            ResentPart(stretch.start, stretch.end, stretch.earlier_start, earlier.note)
            for items, stretches in lists
            for stretch in stretches
            if (earlier := stretch.earlier) and earlier.note is not None and earlier.path == items.path
            if _is_between_objects(body, stretch)
        ]
        short = ShortBody(body, resent, [items for items, _ in lists])
        return short if lists and _has_independent_items(short.data) else ShortBody(body, [], [])


class NewParts:
    """For a search that keeps nothing of what it found."""

    def __init__(self) -> None:
        self._history: History[bool] = History()

    def of(self, body: bytes) -> bytes:
        """A request without the messages that an earlier one had."""
        short = self._history.shortened(body)
        for items in short.lists:
            items.note = True
        return short.data


def _is_ordinary(path: tuple[str, ...]) -> bool:
    return all(secrecy_of(name) is Secrecy.NONE for name in path)


def _is_between_objects(body: bytes, stretch: Stretch[_T]) -> bool:
    """A bare string in a list may be a secret because of the one before it."""
    return body.startswith(b"{", stretch.start) and body.endswith(b"}", 0, stretch.end)


def _has_independent_items(data: bytes) -> bool:
    try:
        jsontext.loads_strict(data)
    except ValueError:
        return False
    text = data.decode("utf-8", "replace")
    return not (has_a_login_verb(text) or has_a_kubernetes_secret(text))
