"""`bisect`: find the recorded reply after which a command can no longer succeed."""

import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from subprocess import DEVNULL

from msgspec import Struct

from ratatoskr.core import units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.narrowing import first_true
from ratatoskr.recording.store import SUFFIX
from ratatoskr.server.rerun.policy import RecordedTraffic, describe_turn
from ratatoskr.server.rerun.replaying import LivePolicy
from ratatoskr.server.rerun.running import Rerunner

_STOPPED = (129, 130, 143)  # by SIGHUP, SIGINT or SIGTERM, which is no verdict


class Culprit(Struct):
    """The turn whose reply is to blame, if there is one."""

    turn: int | None
    why: str


class Bisection:
    """Each try replays a model's first turns and runs the rest live. A point is good if any of `times` tries exits 0.

    A tool's request is no point to try. It is replayed whenever it is as recorded, so that no order is placed twice.
    """

    def __init__(self, rerunner: Rerunner, times: int, budget: int | None, say: Callable[[str], None]) -> None:
        self._rerunner, self._times, self._say = rerunner, times, say
        traffic = RecordedTraffic(rerunner.timeline)
        outside = [turn for turn in rerunner.timeline.turns if turn.first_stream.number in traffic.answered]
        self._turns = list(filter(traffic.is_models, outside))
        if not self._turns:
            raise RatatoskrError(
                f"{rerunner.timeline.reader.name} holds no reply from a model, so none is to blame; "
                "`ratatoskr check` can look for another cause"
            )
        self._has_tools = len(self._turns) < len(outside)
        self._most_runs = (len(self._turns).bit_length() + 2) * times
        self._left = self._budget = 2 * self._most_runs * len(outside) if budget is None else budget
        self._fails = cache(self._always_fails)

    def run(self) -> Culprit:
        count = len(self._turns)
        runs, requests = units.counted(self._most_runs, "rerun"), units.counted(self._budget, "live request")
        self._say(f"bisecting {units.counted(count, 'turn')} in at most {runs}, with a --budget of {requests}")
        if self._has_tools:
            self._say("  a tool's request is replayed if it is as recorded, and otherwise goes to its real server")
        if not self._fails(count):
            return Culprit(None, "the command succeeds with every reply replayed, so no reply is to blame")
        replayed = first_true(count, self._fails)
        if replayed == 0:
            return Culprit(None, "the command fails with no reply replayed too, so look at its own code and tools")
        number = self._turns[replayed - 1].number
        return Culprit(number, f"after the reply of turn {number}, the command no longer succeeds")

    def _always_fails(self, replayed: int) -> bool:
        return all(self._try(replayed) != 0 for _ in range(self._times))

    def _try(self, replayed: int) -> int:
        withheld = frozenset(self._turns[replayed:])
        live = LivePolicy(self._left, withheld)
        with tempfile.TemporaryDirectory(prefix="ratatoskr-") as folder:
            output = Path(folder, f"probe{SUFFIX}")
            outcome = self._rerunner.run(output, live, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL)
        replayer = outcome.replayer
        self._left -= replayer.went_live
        if outcome.status in _STOPPED:
            raise KeyboardInterrupt
        if failures := outcome.failures(strict=False):
            raise RatatoskrError(f"cannot bisect: {failures[0]}")
        # If a live reply stood in for one that was to be replayed, the result says nothing about the recorded one.
        skipped = [turn for turn in replayer.unused if turn in self._turns]
        if skipped and replayer.went_live and not withheld:
            why = replayer.divergence or f"it never sent {describe_turn(skipped[0])}"
            raise RatatoskrError(
                f"cannot bisect, as the command does not follow the recording: {why}; "
                "use the same code and input as in the recorded run"
            )
        self._say(f"  {len(replayer.replayed):,} replayed, {replayer.went_live:,} live: exit {outcome.status}")
        return outcome.status
