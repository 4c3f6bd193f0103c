"""Pair the turns of two runs by thread and content, whatever order they came in."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import TypeAlias, TypeVar

from ratatoskr.dialects.steady import steady_path
from ratatoskr.timeline.reading import url_path
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Thread, Turn
from ratatoskr.timeline.volatile import steadied

Pair: TypeAlias = tuple[Turn | None, Turn | None]
_T = TypeVar("_T")


def paired_turns(a: Timeline, b: Timeline) -> list[Pair]:
    """In the order of A, with each turn that only B has where its number puts it."""
    threads, pairs = [list(a.threads), list(b.threads)], list[tuple[Turn, Turn]]()
    for key in (lambda t: (_task(t), _agent(t)), _task, _agent, lambda t: True):
        for one, other in _take_alike(threads, key):
            pairs += _aligned(one, other)
    taken = {turn for pair in pairs for turn in pair}
    rest = [[turn for turn in side.turns if turn not in taken] for side in (a, b)]
    pairs += _take_alike(rest, _asked)
    every: list[Pair] = [*pairs, *zip_longest(rest[0], rest[1])]
    return sorted(every, key=lambda pair: [turn.number for turn in pair if turn][:1])


def _take_alike(sides: list[list[_T]], key: Callable[[_T], Hashable]) -> list[tuple[_T, _T]]:
    """Pair those with equal keys, in order, and take them out of `sides`."""
    waiting: dict[Hashable, deque[_T]] = defaultdict(deque)
    for each in sides[1]:
        waiting[key(each)].append(each)
    pairs = [(each, waiting[name].popleft()) for each in sides[0] if waiting[name := key(each)]]
    taken = {each for pair in pairs for each in pair}
    sides[:] = [[each for each in side if each not in taken] for side in sides]
    return pairs


def _aligned(one: Thread, other: Thread) -> Iterator[tuple[Turn, Turn]]:
    """A retry in only one run must not shift all that follows it."""
    left, right = ([turn for _, turn in each.turns] for each in (one, other))
    keys, other_keys = ([(_asked(turn), bool(turn.error)) for turn in side] for side in (left, right))
    opcodes = (
        SequenceMatcher(None, keys, other_keys).get_opcodes()
        if len(left) != len(right)
        else [("", 0, len(left), 0, len(right))]
    )
    for _, start, stop, other_start, other_stop in opcodes:
        yield from zip(left[start:stop], right[other_start:other_stop], strict=False)


def _asked(turn: Turn) -> Hashable:
    if not turn.request.is_parsed:
        return steady_path(url_path(turn.request.url))
    asked = turn.request
    return (
        asked.rpc_method,
        steadied(asked.prompt or ""),
        steadied(asked.new_messages[-1].text if asked.new_messages else ""),
    )


def _task(thread: Thread) -> Hashable:
    return _asked(thread.turns[0][1])


def _agent(thread: Thread) -> Hashable:
    turn = thread.turns[0][1]
    if not turn.request.is_parsed or not len(turn.request.preamble):
        return steady_path(url_path(turn.request.url))
    return frozenset(each.name or steadied(each.start)[:24] for each in turn.request.preamble.digests())
