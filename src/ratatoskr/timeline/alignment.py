"""Line up the elements of a request with those that came before it.

Theory of operation

`before` is what a faithful client would send again, and `after` is what it did send. Both are lists of digests. Their
common prefix is skipped. Nearly always the rest only adds to the end, or has one edit such as a clock in a prompt.

Otherwise elements are paired in passes, from the strongest evidence to the weakest. A pass sees only what the earlier
ones left unpaired.

1. Equal elements in the same order are *kept*. This is an ordinary diff, and leaves gaps where both lists differ.
2. An element with the same id anywhere is *moved* if its content is equal, and else *changed*. A tool's name is its id.
3. Equal content within a gap is *kept*, or *changed* if its id differs.
4. Equal content elsewhere is *moved*, unless it could be there by chance, like "go on".
5. Within a gap, an element of the same kind is *changed* if it starts or ends alike, or if nothing else could be its
   partner.

What is left of `before` is *dropped*. What is left of `after` is *new*, or *doubled* if it copies another element of
the same request. For example, [question, call, result] against [question, result, follow-up] gives a dropped call, a
kept result and a new follow-up.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from difflib import SequenceMatcher
from itertools import compress, count
from operator import attrgetter
from typing import Literal, TypeAlias, TypeVar

from msgspec import Struct

from ratatoskr.core.jsondiff import common_prefix_length
from ratatoskr.timeline.digests import DISTINCTIVE, Digest

State: TypeAlias = Literal["kept", "new", "changed", "moved", "doubled"]
_T = TypeVar("_T")

_SHARED_END = 12  # characters at either end that two versions of one text must share


class Alignment(Struct):
    """Indexes into the lists `before` and `after` that were aligned."""

    same: int  # how many leading elements are the very same in both
    pairs: dict[int, int]  # for each later element of `after` that has one, its earlier version
    states: dict[int, State]  # for each later element of `after`
    dropped: list[int]
    copies: dict[int, int]  # for each doubled element, the one in `after` that it repeats


def pair_by_key(left: Iterable[tuple[Hashable, _T]], right: Iterable[tuple[Hashable, _T]]) -> Iterator[tuple[_T, _T]]:
    """Pair each item of `left` with the first free item of `right` that has its key. A key of None pairs nothing."""
    waiting: dict[Hashable, deque[_T]] = defaultdict(deque)
    for key, item in right:
        waiting[key].append(item)
    for key, item in left:
        if key is not None and waiting[key]:
            yield item, waiting[key].popleft()


def align(before: list[Digest], after: list[Digest], repeated_spellings: AbstractSet[int] | None = None) -> Alignment:
    """If the caller knows which spellings `after` may have more than once, that saves a search for copies."""
    if before == after:
        return Alignment(same=len(after), pairs={}, states={}, dropped=[], copies={})
    return _Aligner(before, after, repeated_spellings).result()


class _Aligner:
    """Makes the passes. In its methods, `earlier` is an index into `before`, and `index` is one into `after`."""

    def __init__(self, before: list[Digest], after: list[Digest], repeated_spellings: AbstractSet[int] | None) -> None:
        self._before, self._after, self._repeated_spellings = before, after, repeated_spellings
        same = common_prefix_length(before, after)
        self._found = Alignment(same, {}, dict.fromkeys(range(same, len(after)), "new"), [], {})
        self._taken: set[int] = set()

    def result(self) -> Alignment:
        found = self._found
        if self._only_adds() or self._has_one_edit():
            return found
        gaps = self._pair_in_order()
        everywhere = range(found.same, len(self._before)), range(found.same, len(self._after))
        self._pair_by(*everywhere, _identity_and_content, "moved")
        self._pair_by(*everywhere, _identity, "changed")
        for gap in gaps:
            self._pair_by(*gap, attrgetter("meaning"), "kept")
        self._pair_moves(*everywhere)
        for gap in gaps:
            self._pair_edits(*gap)
        self._find_copies()
        found.dropped = [index for index in everywhere[0] if index not in self._taken]
        return found

    def _only_adds(self) -> bool:
        """Settle the usual case at once: all that came before is there, in order."""
        same = self._found.same
        old, new = self._before[same:], self._after[same:]
        if len(old) > len(new) or any((a.meaning, a.id) != (b.meaning, b.id) for a, b in zip(old, new, strict=False)):
            return False
        for index in range(same, len(self._before)):
            self._pair(index, index, "kept")
        self._find_copies()
        return True

    def _has_one_edit(self) -> bool:
        """Settle the next most usual case: one element has been rewritten, and all the others are in their places."""
        same = self._found.same
        old, new = self._before[same:], self._after[same:]
        if not old or len(old) != len(new) or old[1:] != new[1:] or _category(old[0]) != _category(new[0]):
            return False
        meanings = [new[0].meaning, *(digest.meaning for digest in old)]
        if meanings.count(old[0].meaning) > 1 or meanings.count(new[0].meaning) > 1:  # it may be a move or a copy
            return False
        self._pair(same, same, "changed")
        for index in range(same + 1, len(self._after)):
            self._pair(index, index, "kept")
        return True

    def _pair_in_order(self) -> list[tuple[range, range]]:
        same, gaps = self._found.same, []
        old, new = self._before[same:], self._after[same:]
        # Ids tell equal calls and results apart, unless the client has renamed them.
        ids = {digest.id for digest in old} & {digest.id for digest in new}
        old_keys, new_keys = (
            [(digest.meaning, digest.id if digest.id in ids else None) for digest in side] for side in (old, new)
        )
        for tag, start, stop, new_start, new_stop in SequenceMatcher(None, old_keys, new_keys).get_opcodes():
            olds, news = range(same + start, same + stop), range(same + new_start, same + new_stop)
            if tag == "equal":
                for earlier, index in zip(olds, news, strict=True):
                    self._pair(earlier, index, "kept")
            elif tag == "replace":
                gaps.append((olds, news))
        return gaps

    def _pair(self, earlier: int, index: int, state: State) -> None:
        old, new = self._before[earlier], self._after[index]
        if state == "moved" and new.kind == "signature":  # APIs put it on either side of what it signs
            state = "kept"
        if state == "kept" and old.id and old.id != new.id:  # where the server gave no id, a client may make one up
            state = "changed"
        self._taken.add(earlier)
        self._found.pairs[index], self._found.states[index] = earlier, state

    def _unpaired(self, olds: Sequence[int], news: range) -> tuple[list[int], list[int]]:
        states = self._found.states
        return [at for at in olds if at not in self._taken], [at for at in news if states[at] == "new"]

    def _pair_by(self, olds: Sequence[int], news: range, key: Callable[[Digest], Hashable], state: State) -> None:
        """Pair those with the same key, in order. An element whose key is None is not paired."""
        free_olds, free_news = self._unpaired(olds, news)
        if not (free_olds and free_news):
            return
        keyed_news = ((key(self._after[index]), index) for index in free_news)
        keyed_olds = ((key(self._before[earlier]), earlier) for earlier in free_olds)
        for index, earlier in pair_by_key(keyed_news, keyed_olds):
            self._pair(earlier, index, state)

    def _pair_moves(self, olds: range, news: range) -> None:
        """A window may drop "go on" from its start while a person says it again at the end. That is not a move."""
        without_id = [earlier for earlier in olds if not self._before[earlier].id]
        inside = range(news.start, max(self._found.pairs, default=0))
        self._pair_by(without_id, inside, attrgetter("meaning"), "moved")
        self._pair_by(without_id, news, _telling_content, "moved")

    def _pair_edits(self, olds: range, news: range) -> None:
        """An edit leaves one end of the text alone, or else leaves the gap with as many of that category as it had."""
        self._pair_by(olds, news, lambda digest: (_category(digest), digest.start[:_SHARED_END]), "changed")
        self._pair_by(olds, news, lambda digest: (_category(digest), digest.end[-_SHARED_END:]), "changed")
        free_olds, free_news = self._unpaired(olds, news)
        surplus = Counter(_category(self._before[earlier]) for earlier in free_olds)
        surplus.subtract(_category(self._after[index]) for index in free_news)
        self._pair_by(olds, news, lambda digest: None if surplus[_category(digest)] else _category(digest), "changed")

    def _find_copies(self) -> None:
        after, states, copies = self._after, self._found.states, self._found.copies
        fresh = [index for index, state in states.items() if state == "new"]
        wanted = {after[index].spelling for index in fresh}
        if not wanted or (self._repeated_spellings is not None and wanted.isdisjoint(self._repeated_spellings)):
            return
        first: dict[int, int] = {}
        for index in compress(count(), map(wanted.__contains__, map(attrgetter("spelling"), after))):
            if states.get(index) != "new":
                first.setdefault(after[index].spelling, index)
        repeats = {index: at for index in fresh if (at := first.setdefault(after[index].spelling, index)) != index}
        for index, original in repeats.items():
            if self._is_copy(index, repeats):
                states[index], copies[index] = "doubled", original

    def _is_copy(self, index: int, repeats: dict[int, int]) -> bool:
        """Whether an element that repeats an earlier one is there by mistake.

        A person may say the same again after a reply, and a tool may give the same result to another call.
        """
        digest = self._after[index]
        if not (digest.size or digest.id):
            return False
        follows_itself = self._after[index - 1].spelling == digest.spelling
        if follows_itself and (digest.id or digest.role != "tool"):
            return True
        repeated_neighbours = [self._after[at] for at in (index - 1, index + 1) if at in repeats]
        if digest.role in ("user", "tool"):
            return any(other.role == "assistant" for other in repeated_neighbours)
        if digest.id or digest.kind == "tool":
            return True
        if digest.kind != "signature" and digest.size >= DISTINCTIVE:
            return True
        return any(other.kind != "signature" for other in repeated_neighbours)


def _identity(digest: Digest) -> Hashable:
    """Return what stays the same when an element is edited, if anything does."""
    if digest.kind == "tool":
        return digest.kind, digest.name
    return (digest.kind, digest.id) if digest.id else None


def _identity_and_content(digest: Digest) -> Hashable:
    identity = _identity(digest)
    return (identity, digest.meaning) if identity else None


def _telling_content(digest: Digest) -> Hashable:
    """Return an element's meaning, unless it is so short that a person or a tool may well have said it twice."""
    is_telling = digest.role in ("assistant", "system") or digest.size >= DISTINCTIVE
    return digest.meaning if is_telling else None


def _category(digest: Digest) -> Hashable:
    """Only an element of the same category can be another version of this one."""
    return digest.kind, digest.role, digest.name if digest.kind in ("tool", "media") else ""
