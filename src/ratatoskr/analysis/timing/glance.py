"""A run at a glance: its threads and turns as rows, what stands out, where the time went, and why a cost is missing.

The dashboard's Run pane and the exported page both draw a `Glance`. `overview.py` has the words and figures of a row.

    glance = Glance(timeline, Ledger(timeline), checker.reports_of_each_turn())
    for row in glance.rows("cost", is_folded=lambda thread: thread.above is not None):
        glance.marks_of(row.node), glance.severity_of(row.node), glance.spans_of(row.node)
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Literal, NamedTuple, TypeAlias

from ratatoskr.analysis.check.findings import Finding
from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.analysis.timing.overview import rows_of
from ratatoskr.core import units
from ratatoskr.dialects.facts import Severity
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.tree import Branch
from ratatoskr.timeline.turn import Passage, Thread, Turn

Node: TypeAlias = Thread | Turn
Activity: TypeAlias = Literal["waiting", "thinking", "text", "tool"]
Order: TypeAlias = Literal["start", "cost", "time"]
Mark: TypeAlias = Literal["dearest", "slowest"]

_FOLDED_FROM_TURNS = 20
_PLOT_FROM_TURNS = 8
_PLOT_FROM_GROWTH = 1.5
_STANDS_OUT_FROM_TURNS = 3


class Span(NamedTuple):
    """What a turn was doing between two times, in microseconds. `waiting` is the wait for the first word."""

    activity: Activity
    start: int
    end: int


class TimeSplit(NamedTuple):
    """Microseconds of the run. A moment counts once, for the first of these that was going on."""

    model: int
    waiting: int
    tools: int
    idle: int  # no request was open and no tool was running


class Glance:
    """Sums up all that the timeline holds now, each figure when it is first asked for. Make a new one as it grows."""

    def __init__(self, timeline: Timeline, ledger: Ledger, findings: Sequence[Finding]) -> None:
        """`findings` come from `Checker.reports_of_each_turn`, so that a lasting fault marks every turn that has it."""
        self._timeline, self._ledger, self._findings = timeline, ledger, findings
        self._position = timeline.last
        self._turns = list(timeline.turns)
        self._tree = list(rows_of(timeline, self._position))
        self._sorted_rows: dict[Order, list[Branch]] = {}

    # The rows.

    def rows(self, order: Order = "start", is_folded: Callable[[Thread], bool] = lambda thread: False) -> list[Branch]:
        """List the rows. By `start` they are a tree. In another order each thread stands alone, the largest first."""
        rows, hidden_below = [], None
        for row in self._tree if order == "start" else self._sorted(order):
            if hidden_below is None or row.depth <= hidden_below:
                rows.append(row)
                hidden_below = row.depth if isinstance(row.node, Thread) and is_folded(row.node) else None
        return rows

    def starts_folded(self, thread: Thread) -> bool:
        """In a long run, a sub-agent is one row until someone opens it."""
        return thread.above is not None and len(self._turns) > _FOLDED_FROM_TURNS

    def holds_every_row(self, thread: Thread, order: Order) -> bool:
        """Whether to fold this thread would leave only one row."""
        return self._roots == [thread] and (order == "start" or len(self._groups) == 1)

    @cached_property
    def _roots(self) -> list[Node]:
        return [row.node for row in self._tree if row.depth == 0]

    def threads_above(self, node: Node) -> Iterator[Thread]:
        """Yield the threads whose rows hold this one in the tree, the nearest first."""
        while thread := self._holders.get(node):
            yield thread
            node = thread

    @cached_property
    def _holders(self) -> dict[Node, Thread]:
        holders: dict[Node, Thread] = {}
        open_threads: list[tuple[int, Thread]] = []
        for row in self._tree:
            while open_threads and open_threads[-1][0] >= row.depth:
                open_threads.pop()
            if open_threads:
                holders[row.node] = open_threads[-1][1]
            if isinstance(row.node, Thread):
                open_threads.append((row.depth, row.node))
        return holders

    @cached_property
    def _groups(self) -> dict[Thread, list[list[Branch]]]:
        """Each thread's own turns, each followed by its tools' requests. Depths count from the thread."""
        groups: dict[Thread, list[list[Branch]]] = {}
        depths: dict[Thread, int] = {}
        for row in self._tree:
            if isinstance(row.node, Thread):
                groups[row.node], depths[row.node] = [], row.depth
                continue
            thread = self._holders[row.node]
            if (depth := row.depth - depths[thread]) == 1:
                groups[thread].append([])
            groups[thread][-1].append(Branch(depth, row.node))
        return groups

    def _sorted(self, order: Order) -> list[Branch]:
        if order not in self._sorted_rows:
            size = self._cost_of if order == "cost" else self._time_of
            rows = self._sorted_rows[order] = []
            for thread in sorted(self._groups, key=size, reverse=True):
                rows.append(Branch(0, thread))
                rows += chain(*sorted(self._groups[thread], key=lambda group: size(group[0].node), reverse=True))
        return self._sorted_rows[order]

    # What stands out.

    @cached_property
    def outstanding(self) -> dict[Mark, Turn]:
        """The dearest turn and the slowest, which may be a tool's request. A very short run has neither."""
        turns = [turn for turn in self._turns if turn.lineage and not turn.outbound]  # that includes those below it
        if len(turns) < _STANDS_OUT_FROM_TURNS:
            return {}
        sizes: dict[Mark, Callable[[Node], float]] = {"dearest": self._cost_of, "slowest": self._time_of}
        largest = {mark: max(turns, key=size) for mark, size in sizes.items()}
        return {mark: turn for mark, turn in largest.items() if sizes[mark](turn) > 0}

    def marks_of(self, node: Node) -> list[Mark]:
        """A thread has the marks of all the rows that it holds, which matters when it is folded."""
        return [mark for mark, turn in self.outstanding.items() if node in (turn, *self.threads_above(turn))]

    def describe_marks(self) -> dict[Mark, str]:
        """For example, "dearest: turn 7, $0.0412"."""
        return {
            mark: f"{mark}: turn {turn.number}, {self._figure(mark, turn)}" for mark, turn in self.outstanding.items()
        }

    def _figure(self, mark: Mark, turn: Turn) -> str:
        return units.dollars(self._cost_of(turn)) if mark == "dearest" else units.duration(self._time_of(turn) * 1e6)

    # These two sum a thread's turns themselves, as the ledger's sum of every figure is too slow to sort by.

    def _cost_of(self, node: Node) -> float:
        if isinstance(node, Thread):
            return sum(self._cost_of(turn) for _, turn in node.turns)
        return self._ledger.of_turn(node, self._position).cost or 0

    def _time_of(self, node: Node) -> float:
        if isinstance(node, Turn):
            return self._ledger.of_turn(node, self._position).duration or 0
        spends = [self._ledger.of_turn(turn, self._position) for _, turn in node.turns]
        return max((spend.started or 0) + (spend.duration or 0) for spend in spends) - (spends[0].started or 0)

    def why_no_cost(self) -> str:
        """Say why the total leaves turns out, as in "no cost for 5 turns: elm is a local model". It may be empty."""
        spend = self._ledger.of_run(self._position)
        if not spend.unpriced:
            return ""
        lack = "incomplete cost" if self._timeline.reader.header.log else "no cost"  # a log may have a part of it
        return f"{lack} for {units.counted(spend.unpriced, 'turn')}: {'; '.join(spend.why_unpriced)}"

    def is_worth_a_context_plot(self, thread: Thread) -> bool:
        """A few turns, or turns of nearly one size, would only make a solid block."""
        if not thread.is_conversation or len(thread.turns) < _PLOT_FROM_TURNS:
            return False
        sizes = [turn.request.size for _, turn in thread.turns]
        is_a_log = bool(self._timeline.reader.header.log)  # whose requests hold only what is new
        return is_a_log or max(sizes) >= _PLOT_FROM_GROWTH * min(sizes)

    # Findings.

    def findings_of(self, node: Node) -> list[Finding]:
        """List the warnings and errors that cover a turn, or any row that a thread holds."""
        return self._covered.get(node, [])

    def severity_of(self, node: Node) -> Severity | None:
        if not (findings := self.findings_of(node)):
            return None
        return "error" if any(finding.severity == "error" for finding in findings) else "warning"

    @cached_property
    def _covered(self) -> dict[Node, list[Finding]]:
        covered: dict[Node, list[Finding]] = defaultdict(list)
        for finding in self._findings:
            if finding.severity != "note":
                turns = [self._turns[number] for number in turns_covered_by(finding)]
                threads = {thread for turn in turns for thread in self.threads_above(turn)}
                nodes: list[Node] = [*turns, *threads]
                for node in nodes:
                    covered[node].append(finding)
        return covered

    # Time.

    @property
    def start(self) -> int:
        """The time at which the waterfall starts."""
        return (self._turns[0].request.record.t or 0) if self._turns else 0

    @cached_property
    def end(self) -> int | None:
        """The time at which the last turn closed, or None while one is open. The program may run on long after that."""
        ends = [
            turn.times_at(self._position)[1] for turn in self._turns if turn.status_at(self._position) != "streaming"
        ]
        return max(filter(None, ends), default=0) if len(ends) == len(self._turns) else None

    def spans_of(self, node: Node, now: int | None = None) -> list[Span]:
        """List a row's part of the waterfall. A later span is drawn over an earlier one. An open turn runs to `now`."""
        now = self._timeline.clock_at(self._timeline.last) if now is None else now
        turns = [turn for _, turn in node.turns] if isinstance(node, Thread) else [node]
        return [span for turn in turns for span in _spans(self._timeline, turn, now)]

    @cached_property
    def time_split(self) -> TimeSplit:
        steps: list[tuple[int, str, int]] = []
        for turn in self._turns:
            spans = self.spans_of(turn) if not turn.outbound else []  # the requests that it caused stand for it
            replying = min((span.start for span in spans if span.activity in ("thinking", "text")), default=None)
            for activity, start, end in spans:
                if activity == "waiting" and replying is not None:
                    end = replying
                field = {"waiting": "waiting", "tool": "tools"}.get(activity, "model")
                steps += [(start, field, 1), (max(end, start), field, -1)]
        steps.sort()
        going_on, totals = Counter[str](), Counter[str]()
        since = steps[0][0] if steps else 0
        for time, field, step in steps:
            totals[next((name for name in TimeSplit._fields if going_on[name] > 0), "idle")] += time - since
            going_on[field] += step
            since = time
        return TimeSplit(*(totals[name] for name in TimeSplit._fields))


def turns_covered_by(finding: Finding) -> list[int]:
    """List a finding's own turn, the earlier rounds of a loop, and the turn that a faulty part came from."""
    origin = finding.blame.origin.turn if finding.blame and finding.blame.origin else None
    return sorted({turn for turn in (finding.turn, origin, *finding.earlier_turns, *finding.turns) if turn is not None})


def _spans(timeline: Timeline, turn: Turn, now: int) -> Iterator[Span]:
    """Writing a call counts as text. So does the whole wait for a reply that does not stream."""
    position = timeline.last
    start, closed = turn.times_at(position)
    if start is None:
        return
    end = now if closed is None else closed
    if turn.is_plain_http(position) or turn.request.held_by == "none":
        yield Span("tool", start, end)
        return
    yield Span("waiting", start, end)
    for part in turn.parts:
        is_thinking = isinstance(part, Passage) and part.kind == "thinking"
        began = start if turn.document is not None else timeline.clock_at(part.position)
        yield Span("thinking" if is_thinking else "text", began, end)
    for call in turn.calls():
        if (took := timeline.duration(call, position)) is not None:
            answered = timeline.clock_at(call.result[0][0])
            yield Span("tool", answered - took if call.answered_in is None else end, answered)
