"""A run as a tree: threads, their turns, and under a turn what its tool calls started."""

from collections.abc import Iterator

from msgspec import Struct

from ratatoskr.timeline.turn import Thread, Turn


class Branch(Struct, frozen=True, gc=False):
    """One row of the tree."""

    depth: int
    node: Thread | Turn


def branches(root: Thread, position: int) -> Iterator[Branch]:
    """A thread and all below it, as far as was known at `position`."""
    stack: list[Iterator[Thread | Turn]] = [iter([root])]  # not recursion: sub-agents may nest without limit
    while stack:
        if (node := next(stack[-1], None)) is None:
            stack.pop()
        else:
            yield Branch(len(stack) - 1, node)
            stack.append(_below(node, position))


def root_of(turn: Turn, turns: list[Turn]) -> Thread:
    """The thread at the top of the tree that holds `turn`."""
    while caller := turn.caller or turn.thread.caller:
        turn = turns[caller.turn]
    return turn.thread


def _below(node: Thread | Turn, position: int) -> Iterator[Thread | Turn]:
    """A call to a tool's server stands under the call that it carries out, and not in its own session."""
    if isinstance(node, Thread):
        return (turn for _, turn in node.turns.upto(position) if turn.caller in (None, node.caller))
    started = ((call, turn) for call in node.calls() for _, turn in call.started.upto(position))
    return (
        turn.thread if turn is turn.thread.turns[0][1] else turn
        for call, turn in started
        if turn.thread.caller is not call or turn is turn.thread.turns[0][1]
    )
