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
from ratatoskr.core.records import STDIO
from ratatoskr.recording.store import SUFFIX
from ratatoskr.server.rerun.replaying import LivePolicy
from ratatoskr.server.rerun.running import Rerunner

_STOPPED = (129, 130, 143)  # by SIGHUP, SIGINT or SIGTERM, which is no verdict


class Culprit(Struct):
    """The turn whose reply is to blame, if there is one."""

    turn: int | None
    why: str


class Bisection:
    """Each try replays the first turns and runs the rest live. A point is good if any of `times` tries exits 0."""

    def __init__(self, rerunner: Rerunner, times: int, budget: int | None, say: Callable[[str], None]) -> None:
        self._rerunner, self._times, self._say = rerunner, times, say
        self._turns = [turn for turn in rerunner.timeline.turns if turn.request.method != STDIO]
        self._most_runs = (len(self._turns).bit_length() + 2) * times
        self._left = self._budget = 2 * self._most_runs * len(self._turns) if budget is None else budget
        self._fails = cache(self._always_fails)

    def run(self) -> Culprit:
        count = len(self._turns)
        runs, requests = units.counted(self._most_runs, "rerun"), units.counted(self._budget, "live request")
        self._say(f"bisecting {units.counted(count, 'turn')} in at most {runs}, with a --budget of {requests}")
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
        live = LivePolicy(self._left, frozenset(self._turns[replayed:]))
        with tempfile.TemporaryDirectory(prefix="ratatoskr-") as folder:
            output = Path(folder, f"probe{SUFFIX}")
            outcome = self._rerunner.run(output, live, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL)
        replayer = outcome.replayer
        self._left -= replayer.went_live
        if outcome.status in _STOPPED:
            raise KeyboardInterrupt
        if replayer.misses:
            raise RatatoskrError(f"cannot bisect: {replayer.misses[0]}")
        if self._turns[:replayed] and not replayer.replayed:
            why = replayer.divergence or "no request came to the proxy"
            raise RatatoskrError(f"cannot bisect, as the command does not follow the recording: {why}")
        self._say(f"  {len(replayer.replayed):,} replayed, {replayer.went_live:,} live: exit {outcome.status}")
        return outcome.status
