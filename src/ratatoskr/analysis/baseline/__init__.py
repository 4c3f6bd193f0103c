"""Compare a run with runs that worked, by what they did and not by their wording. `check` and `diff` both ask here."""

from collections.abc import Sequence

from ratatoskr.analysis.baseline.actions import actions_of, departures_in_actions
from ratatoskr.analysis.baseline.departure import Departure
from ratatoskr.analysis.baseline.effects import Effects
from ratatoskr.analysis.baseline.inputs import first_change
from ratatoskr.timeline.timeline import Timeline


def departures(
    run: Timeline, good: Sequence[Timeline], *, called: str = "", ignore: Sequence[str] = ()
) -> list[Departure]:
    """Return the first change in what the application sent, and the first actions that differ.

    `called` is what the evidence calls the good runs, and `ignore` holds pointers to parts of requests.
    """
    called = called or ("the good run" if len(good) == 1 else "the good runs")
    effects = Effects([run, *good])
    change = first_change(run, good, effects, called, ignore)
    theirs = [actions_of(timeline, effects) for timeline in good]
    return [*filter(None, [change]), *departures_in_actions(run, actions_of(run, effects), theirs, called)]
