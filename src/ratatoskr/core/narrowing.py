"""Find the smallest part of something that still fails. `shake`, `shrink` and `bisect` all search this way."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def first_true(count: int, is_true: Callable[[int], bool], start: int = 0) -> int:
    """The first number from `start` for which `is_true` holds, given that it holds from there on. At most `count`."""
    return bisect_left(range(count), True, start, key=is_true)


def narrowed(items: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> Sequence[T]:
    """The shortest prefix of failing `items` that still fails, and then the shortest tail of that."""
    if len(items) < 2:
        return items
    end = first_true(len(items), lambda size: fails(items[:size]), 1)
    if fails(items[end - 1 : end]):
        return items[end - 1 : end]
    return items[end - first_true(end, lambda size: fails(items[end - size : end]), min(2, end)) : end]


def smallest(items: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> list[T]:
    """The fewest of failing `items`, in order, that still fail. One culprit among n takes log2(n) + 2 tries."""
    before: list[T] = []
    after: list[T] = []
    while items and not fails([*before, *after]):
        needed = narrowed(items, lambda some: fails([*before, *some, *after]))
        if len(needed) < 3 or (before and len(needed) == len(items)):  # as when only their size matters
            return [*before, *needed, *after]
        before.append(needed[0])
        after.insert(0, needed[-1])
        items = needed[1:-1]
    return [*before, *after]
