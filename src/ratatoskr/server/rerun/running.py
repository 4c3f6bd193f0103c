"""`rerun`: run a command against its recording, and say how it went."""

import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.analysis.timing.overview import figures
from ratatoskr.core import units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.wire.faults import Fault
from ratatoskr.dialects.clients import stand_in_keys
from ratatoskr.dialects.hosts import host_of
from ratatoskr.server.proxy.child import Child
from ratatoskr.server.proxy.run import ForwardProxy
from ratatoskr.server.proxy.scope import Scope
from ratatoskr.server.rerun.marks import Marks
from ratatoskr.server.rerun.replaying import LivePolicy, Replayer
from ratatoskr.server.rerun.sockets import replay_stdio
from ratatoskr.server.rerun.understudy import Understudy
from ratatoskr.timeline.timeline import Timeline

_MOST_LISTED = 8


class RerunOutcome(Struct):
    replayer: Replayer
    proxy: ForwardProxy
    status: int  # the command's

    def exit_status(self, *, strict: bool) -> int:
        return 1 if self.replayer.misses or (strict and self.replayer.unused) else self.status


class Rerunner(Struct):
    """The command is always the user's own. Nothing that the recording holds is run, or names where a request goes."""

    timeline: Timeline
    command: Sequence[str]
    scope: Scope
    ignore: Sequence[str] = ()
    speed: float = 0
    faults: Sequence[Fault] = ()
    line: Sequence[str] = ()  # our own command line

    def __post_init__(self) -> None:
        if not 0 <= self.speed < math.inf:
            raise RatatoskrError(f"--speed takes a number from 0, not {self.speed}")
        if not any(turn.request.method for turn in self.timeline.turns):
            raise RatatoskrError(f"{self.timeline.reader.name} holds no request; record one with `ratatoskr run`")
        for url in {stream.request.url for stream in self.timeline.streams.values()}:
            self.scope.add_url(url)

    def run(self, output: Path | None, live: LivePolicy | None, *, force: bool = False, **options: Any) -> RerunOutcome:
        """`options` are for `Popen`."""
        child, marks, timeline = Child(self.command), Marks(), self.timeline
        with (
            closing(Replayer(timeline, self.ignore, live)) as replayer,
            ForwardProxy(
                self.scope, output, force=force, faults=self.faults, command=self.line, label="rerun", tap=marks.watch
            ) as proxy,
        ):
            marks.journal = proxy.journal
            proxy.routes.stand_in = partial(Understudy, replayer, marks, self.speed)
            if not live:
                proxy.routes.is_offline = True
                proxy.stdio.stand_in = partial(self._stdio_stand_in, replayer, marks)
                providers = {turn.dialect_at(timeline.last).provider for turn in timeline.turns}
                proxy.variables |= stand_in_keys({host_of(t.request.url) for t in timeline.turns}, providers)
            return RerunOutcome(replayer, proxy, proxy.run(child, **options))

    def _stdio_stand_in(self, replayer: Replayer, marks: Marks, url: str) -> Callable[[int, int, int], int] | None:
        is_recorded = any(socket.request.url == url for socket in replayer.recording.sockets)
        return partial(replay_stdio, replayer, marks, self.speed, url) if is_recorded else None


def rerun_summary(outcome: RerunOutcome) -> Iterator[str]:
    """Lines for a person, which are not yet sanitised."""
    replayer, proxy = outcome.replayer, outcome.proxy
    timeline, unused = replayer.timeline, replayer.unused
    for warning in filter(None, [*list(proxy.warnings)[:_MOST_LISTED], proxy.loss]):
        yield f"ratatoskr: warning: {warning}"
    if not proxy.journal.has_streams:
        yield "ratatoskr: warning: no request came to the proxy; `ratatoskr run` with this command says what to try"
    counts = f"{len(replayer.replayed):,} of {units.counted(len(timeline.turns), 'turn')}"
    yield f"ratatoskr: replayed {counts}, {replayer.went_live:,} live, {len(replayer.misses):,} failed"
    if replayer.divergence:
        yield f"  first divergence: {replayer.divergence}"
    yield from (
        f"  failed: {miss}"
        for miss in list(dict.fromkeys(replayer.misses))[:_MOST_LISTED]
        if miss != replayer.divergence
    )
    if replayer.passed_over:
        places = _listed([pointer for pointer, _ in replayer.passed_over.most_common()])
        yield f"  passed over times and ids in {units.counted(replayer.inexact, 'request')}, at {places}"
    if unused:
        yield f"  not asked for: turn{'s' * bool(unused[1:])} {_listed([str(turn.number) for turn in unused])}"
    for pointer in sorted(replayer.replies.sameness.unused_ignores) if proxy.journal.has_streams else ():
        yield f"  --ignore {pointer} points at nothing in any request"
    if replayer.replayed:
        time, read, _, written, cost = figures(Ledger(timeline).of_turns(replayer.replayed, timeline.last))
        saved = [read and f"{read} tokens in", written and f"{written} out", cost and f"an estimated {cost}", time]
        yield from [f"  saved {', '.join(filter(None, saved))}"] * any(saved)
    if replayer.misses and not replayer.live:
        yield "  --ignore POINTER lets a place differ, and --live asks the real server"
    yield f"  ratatoskr replay {shlex.quote(str(proxy.path))}"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_LISTED]) + f" and {len(names) - _MOST_LISTED:,} more" * (len(names) > _MOST_LISTED)
