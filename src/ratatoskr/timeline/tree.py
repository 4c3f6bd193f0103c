"""Walk a run as a tree, once `threads.py` has placed its turns."""

from collections.abc import Iterator

from msgspec import Struct

from ratatoskr.timeline.turn import Thread, Turn


class Branch(Struct, frozen=True, gc=False):
    """One row of a run's tree, which has threads, their turns, and under a turn whatever it caused."""

    depth: int
    node: Thread | Turn


def branches(root: Thread, position: int) -> Iterator[Branch]:
    """Yield a thread and all below it, as far as was known at `position`."""
    if not root.above and next(_below(root, position), None) is None:  # all of its turns are shown under others
        return
    stack: list[Iterator[Thread | Turn]] = [iter([root])]  # not recursion: sub-agents may nest without limit
    while stack:
        if (node := next(stack[-1], None)) is None:
            stack.pop()
        else:
            yield Branch(len(stack) - 1, node)
            stack.append(_below(node, position))


def turn_above(turn: Turn) -> Turn | None:
    """Return the turn directly under which this one is shown, or None if it is shown in its own thread.

    A call to a tool's server, for example, stands under the call that it carries out, and not in its session.
    """
    lineage, thread = turn.lineage[0][1], turn.thread
    first = thread.turns[0][1]
    if turn.may_be_plain_http and not turn.request.is_parsed:
        return lineage.above
    if lineage.caller:
        return None if lineage.caller is thread.caller else lineage.above
    has_the_same_cause = thread.above is not None and lineage.inbound is first.inbound
    return None if has_the_same_cause else lineage.above


def _below(node: Thread | Turn, position: int) -> Iterator[Thread | Turn]:
    if isinstance(node, Thread):
        yield from (turn for _, turn in node.turns.upto(position) if turn_above(turn) is None)
        return
    for _, turn in node.below.upto(position):
        if turn_above(turn):
            yield turn
        elif turn is turn.thread.turns[0][1]:
            yield turn.thread
