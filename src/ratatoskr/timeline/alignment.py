"""Line up the elements of a request with those that came before it."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from difflib import SequenceMatcher
from itertools import compress, count
from operator import attrgetter, is_not
from typing import Literal, TypeAlias

from msgspec import Struct

from ratatoskr.timeline.digests import DISTINCTIVE, Digest

State: TypeAlias = Literal["kept", "new", "changed", "moved", "doubled"]

_TELLING = 12  # characters at either end that two versions of one text must share


class Alignment(Struct):
    """Indexes into the lists `before` and `after` that were aligned."""

    same: int  # how many leading elements are the very same in both
    pairs: dict[int, int]  # for each later element of `after` that has one, its earlier version
    states: dict[int, State]  # for each later element of `after`
    dropped: list[int]
    copies: dict[int, int]  # for each doubled element, the one in `after` that it repeats


def align(before: Sequence[Digest], after: Sequence[Digest]) -> Alignment:
    same = next(compress(count(), map(is_not, before, after)), min(len(before), len(after)))
    return _Aligner(before, after, same).result()


class _Aligner:
    """Pairs what is equal and in order first. What is left lies in gaps, and is paired by ever weaker evidence."""

    def __init__(self, before: Sequence[Digest], after: Sequence[Digest], same: int) -> None:
        self._before, self._after = before, after
        self._found = Alignment(same, {}, dict.fromkeys(range(same, len(after)), "new"), [], {})
        self._taken: set[int] = set()

    def result(self) -> Alignment:
        found = self._found
        if self._only_adds():
            return found
        gaps = self._pair_in_order()
        everywhere = range(found.same, len(self._before)), range(found.same, len(self._after))
        self._pair_by(*everywhere, lambda each: each.id and (each.meaning, each.id), "moved")
        self._pair_by(*everywhere, _identity, "changed")
        for gap in gaps:
            self._pair_by(*gap, lambda each: each.meaning, "kept")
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

    def _pair_in_order(self) -> list[tuple[range, range]]:
        same, gaps = self._found.same, []
        old, new = self._before[same:], self._after[same:]
        # Ids tell equal calls and results apart, unless the client has renamed them.
        ids = {each.id for each in old} & {each.id for each in new}
        old_keys, new_keys = ([(each.meaning, each.id in ids and each.id) for each in side] for side in (old, new))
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
        """Pair those with the same key, in order. A false key pairs nothing."""
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        free_olds, free_news = self._unpaired(olds, news)
        for earlier in free_olds:
            waiting[key(self._before[earlier])].append(earlier)
        for index in free_news:
            if (wanted := key(self._after[index])) and waiting[wanted]:
                self._pair(waiting[wanted].popleft(), index, state)

    def _pair_moves(self, olds: range, news: range) -> None:
        """A window drops "go on" from its start while the person says it again at the end, and that is no move."""
        without_id = [earlier for earlier in olds if not self._before[earlier].id]
        inside = range(news.start, max(self._found.pairs, default=0))
        self._pair_by(without_id, inside, lambda each: each.meaning, "moved")
        is_own = ("assistant", "system")
        self._pair_by(
            without_id, news, lambda each: (each.role in is_own or each.size >= DISTINCTIVE) and each.meaning, "moved"
        )

    def _pair_edits(self, olds: range, news: range) -> None:
        """An edit leaves one end of the text alone, or else as many of its kind in the gap as there were."""
        self._pair_by(olds, news, lambda each: (_sort(each), each.start[:_TELLING]), "changed")
        self._pair_by(olds, news, lambda each: (_sort(each), each.end[-_TELLING:]), "changed")
        free_olds, free_news = self._unpaired(olds, news)
        surplus: dict[Hashable, int] = defaultdict(int)
        for side, indexes, step in ((self._before, free_olds, 1), (self._after, free_news, -1)):
            for index in indexes:
                surplus[_sort(side[index])] += step
        self._pair_by(olds, news, lambda each: not surplus[_sort(each)] and _sort(each), "changed")

    def _find_copies(self) -> None:
        after, states, copies = self._after, self._found.states, self._found.copies
        fresh = [index for index, state in states.items() if state == "new"]
        if not fresh:
            return
        wanted = {after[index].spelling for index in fresh}
        first: dict[int, int] = {}
        for index in compress(count(), map(wanted.__contains__, map(attrgetter("spelling"), after))):
            if states.get(index) != "new":
                first.setdefault(after[index].spelling, index)
        repeats = {index: at for index in fresh if (at := first.setdefault(after[index].spelling, index)) != index}
        for index, original in repeats.items():
            if self._is_copy(index, repeats):
                states[index], copies[index] = "doubled", original

    def _is_copy(self, index: int, repeats: dict[int, int]) -> bool:
        """A person may say the same again after a reply, and a tool may give the same result to another call."""
        each = self._after[index]
        if not (each.size or each.id):
            return False
        follows_itself = self._after[index - 1].spelling == each.spelling and (each.id or each.role != "tool")
        beside = [self._after[at] for at in (index - 1, index + 1) if at in repeats]
        if each.role in ("user", "tool"):
            return bool(follows_itself) or any(other.role == "assistant" for other in beside)
        is_distinctive = each.kind == "tool" or (each.kind != "signature" and each.size >= DISTINCTIVE)
        return bool(follows_itself or each.id or is_distinctive or any(other.kind != "signature" for other in beside))


def _identity(each: Digest) -> Hashable:
    """What stays the same when an element is edited."""
    return (each.kind, each.name) if each.kind == "tool" else each.id and (each.kind, each.id)


def _sort(each: Digest) -> Hashable:
    return each.kind, each.role, each.name if each.kind in ("tool", "media") else ""
