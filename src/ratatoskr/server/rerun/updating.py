"""`rerun --update`: judge a live rerun that is to replace its recording, and say what moved."""

from collections.abc import Iterator

from ratatoskr.analysis.diff.report import paired_turns
from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.analysis.timing.overview import figures
from ratatoskr.core import jsontext
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.worddiff import excerpts, marked, word_diff
from ratatoskr.server.rerun.policy import READS
from ratatoskr.server.rerun.printed import LineComparer, OutputNoise
from ratatoskr.server.rerun.running import RerunOutcome
from ratatoskr.timeline.comparison.comparer import Asked, Comparer, Difference, Rules
from ratatoskr.timeline.comparison.report import difference_lines
from ratatoskr.timeline.comparison.runs import recorded_run
from ratatoskr.timeline.outcome import outcome_of
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_MOST_PLACES = 12
_LONGEST_CALL = 200


def why_not_to_update(outcome: RerunOutcome, new: Timeline) -> str | None:
    if outcome.proxy.loss or outcome.failures(strict=False):
        return "the rerun failed"
    if ending := outcome_of(new, new.last):
        return f"the command {ending.words}"
    # A program may carry on after a 401 or a 429. Its test would then expect that error for ever.
    retried = {turn.repeats for turn in new.turns}
    for turn in _live_turns(new):
        if turn.counts_as_a_turn(new.last) and turn.has_failed(new.last) and turn not in retried:
            error = turn.error.at(new.last)
            return f"turn {turn.number} went live and failed: {error.message if error else 'its reply was cut off'}"
    return None


def what_moved(old: Timeline, new: Timeline, rules: Rules) -> Iterator[str]:
    """Yield lines for a person, which are not yet sanitised."""
    if differences := _edits(old, new, rules):
        yield "requests:"
        yield from (f"  {line}" for line in difference_lines(differences))
    calls = LineComparer(OutputNoise(), lambda one, other: False).differences(_calls(old), _calls(new))
    yield "tool calls:" if calls else "tool calls: the same"
    yield from (f"  {line}" for line in calls)
    before, after = _answer(old), _answer(new)
    yield "answer: the same" if before == after else "answer:"
    yield from (f"  {marked(excerpt)}" for excerpt in excerpts(word_diff(before, after))[:_MOST_PLACES])
    yield f"cost: {_cost(old, new)}"


def _live_turns(run: Timeline) -> list[Turn]:
    return [turn for turn in run.turns if turn.first_stream.source and not turn.first_stream.was_replayed]


def _edits(old: Timeline, new: Timeline, rules: Rules) -> list[Difference]:
    """How the first live turn of each thread differs. Later ones also differ in what the model has said since."""
    comparer = Comparer(recorded_run(old.exchanges), recorded_run(new.exchanges), rules)
    firsts = set({turn.thread: turn for turn in reversed(_live_turns(new))}.values())
    found: dict[object, Difference] = {}
    for before, after in paired_turns(old, new):
        if before and after and after in firsts and len(found) < _MOST_PLACES:
            asked = Asked(body=before.request.body()), Asked(body=after.request.body())
            for difference in comparer.compare_requests(*asked).differences:
                found.setdefault(difference.where, difference)
    return list(found.values())


def _calls(run: Timeline) -> list[str]:
    """The model's tool calls, and the requests with which tools changed something."""
    calls = []
    for turn in run.turns:
        if turn.counts_as_a_turn(run.last):
            views = (call.view(run.last) for call in turn.calls())
            calls += [f"{view.name}({jsontext.dumps(view.arguments)})" for view in views]
        elif turn.is_plain_http(run.last) and turn.request.method not in READS:
            calls.append(f"{turn.request.method} {turn.request.url} {turn.request.body().decode('utf-8', 'replace')}")
    return [safe_line(call, _LONGEST_CALL) for call in calls]


def _answer(run: Timeline) -> str:
    texts = (turn.view(run.last).text for turn in reversed(run.turns) if turn.counts_as_a_turn(run.last))
    return next(filter(None, texts), "")


def _cost(old: Timeline, new: Timeline) -> str:
    """Such as "3 → 4 turns, 1,200 → 1,450 tokens in, 80 → 75 out, $0.0012 → $0.0014"."""
    sides = []
    for run in (old, new):
        spend = Ledger(run).of_run(run.last)
        _, read, _, written, cost = figures(spend)
        sides.append([f"{spend.turns:,}", read, written, cost])
    moves = zip(*sides, (" turns", " tokens in", " out", ""), strict=True)
    return ", ".join(f"{before or '?'} → {after or '?'}{unit}" for before, after, unit in moves if before or after)
