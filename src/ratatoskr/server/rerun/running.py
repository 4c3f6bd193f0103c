"""`rerun`: run a command against its recording, and say how it went.

The command runs behind the same proxy as under `run`, so a rerun is recorded too. Behind the proxy, a `Seal`
keeps the real servers out of reach, and answers in their place.
"""

import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.analysis.timing.overview import figures
from ratatoskr.core import units
from ratatoskr.core.errors import RatatoskrError, cannot
from ratatoskr.core.records import Note
from ratatoskr.core.wire.faults import Fault
from ratatoskr.recording import store
from ratatoskr.recording.importers.sources import require_traffic
from ratatoskr.server.proxy.child import Child
from ratatoskr.server.proxy.forward import ASKED
from ratatoskr.server.proxy.run import ForwardProxy, passed_on
from ratatoskr.server.proxy.scope import Hosts, Scope
from ratatoskr.server.proxy.worker import Worker
from ratatoskr.server.rerun.answering import ReplayedStream, TurnNotes
from ratatoskr.server.rerun.clock import set_clock_back
from ratatoskr.server.rerun.differences import differences_in_summary
from ratatoskr.server.rerun.environment import recorded_base_urls, stand_in_keys
from ratatoskr.server.rerun.policy import address_of, describe_turn
from ratatoskr.server.rerun.replaying import LivePolicy, Replayer
from ratatoskr.server.rerun.sealing import Seal
from ratatoskr.server.rerun.stdio import stand_in_for_stdio
from ratatoskr.server.rerun.waiting import noticing_an_idle_server
from ratatoskr.timeline.comparison.comparer import Rules
from ratatoskr.timeline.comparison.runs import Run, current_run
from ratatoskr.timeline.timeline import Timeline

_MOST_LISTED = 8


class RerunOutcome(Struct):
    replayer: Replayer
    proxy: ForwardProxy
    status: int  # the command's

    def failures(self, *, strict: bool) -> list[str]:
        """Why the rerun failed, whatever the command's own status. With `strict`, each recorded turn had to be sent."""
        replayer = self.replayer
        if replayer.misses:
            return replayer.misses[:1]  # the others most likely follow from it
        if not (replayer.replayed or replayer.went_live):
            return [self._why_nothing_was_replayed()]
        if strict and (unused := replayer.unused):
            return [f"the command never sent {_listed([describe_turn(turn) for turn in unused])}"]
        return []

    def exit_status(self, *, strict: bool) -> int:
        return 1 if self.failures(strict=strict) else self.status

    def _why_nothing_was_replayed(self) -> str:
        if not self.replayer.replayable:
            return "nothing was replayed, because the recording has no reply from a server outside the command"
        return "nothing was replayed: the command sent none of the recorded requests, or they went around the proxy"


class Rerunner(Struct):
    """The command is always the user's own. Nothing that the recording holds is run, or names where a request goes."""

    timeline: Timeline
    command: Sequence[str]
    scope: Scope
    ignore: Sequence[str] = ()
    speed: float = 0
    faults: Sequence[Fault] = ()
    line: Sequence[str] = ()  # our own command line
    worker: Worker | None = None  # it can serve only one run
    allowed: Sequence[str] = ()  # the hosts that may be reached for real
    say: Callable[[str], None] = lambda line: None  # for what cannot wait until the command has ended
    noise: Sequence[str] | None = None  # these two are as in `Rules`
    is_learning: bool = False

    def __post_init__(self) -> None:
        require_traffic(self.timeline.reader, "rerun")
        if not 0 <= self.speed < math.inf:
            raise RatatoskrError(f"--speed takes a number that is 0 or more, not {self.speed}")
        if not any(turn.request.method for turn in self.timeline.turns):
            raise RatatoskrError(f"{self.timeline.reader.name} holds no request; record one with `ratatoskr run`")
        for stream in self.timeline.streams.values():
            if not stream.request.tool and (address := address_of(stream.request.url)):
                self.scope.add_model(address)
        allowed = Hosts(self.allowed, "--allow")
        for _, note in self.timeline.notes:  # what the user kept out of the recording stays out of the rerun's too
            if isinstance(note, Note) and (note.kind, note.data) == ("tunnelled", ASKED.code):
                address = address_of(f"http://{note.text}")
                if address and address in allowed:
                    self.scope.add_passed(note.text)

    def run(self, output: Path | None, live: LivePolicy | None, *, force: bool = False, **options: Any) -> RerunOutcome:
        """Run the command once. `options` are for `Popen`."""
        child, notes, new_run = Child(self.command), TurnNotes(), current_run(self.command)
        rules = Rules(ignore=self.ignore, noise=self.noise, is_learning=self.is_learning)
        replayer = Replayer(self.timeline, rules, new_run, live, self.allowed)
        scope, stand_ins = self._scope_for(replayer, new_run)
        new_stream = partial(ReplayedStream, replayer, notes, self.speed)
        with ForwardProxy(
            scope,
            output,
            force=force,
            faults=self.faults,
            command=self.line,
            label="rerun",
            tap=notes.watch,
            worker=self.worker,
        ) as proxy:
            notes.journal, new_run.generated_ids = proxy.journal, proxy.probe.generated_ids
            proxy.journal.writer.expect(stand_ins)
            # The proxy ends by packing the rerun's own recording, and may index it. Both need the room.
            proxy.when_stopped(self.timeline.reader.free_memory)
            proxy.when_stopped(replayer.comparer.free_memory)
            proxy.routes.gate = seal = Seal(replayer, scope, proxy.routes.own_servers, new_stream)
            proxy.stdio.stand_in, proxy.stdio.starts_servers = partial(stand_in_for_stdio, new_stream), live is not None
            with noticing_an_idle_server(replayer, proxy.routes.own_servers, child, self.say):
                status = proxy.run(child, **options)
            # A clean replay shows nothing that its original does not, and the search would have to index it all.
            proxy.finds_sources = bool(output or live or status or replayer.misses or proxy.program.has_a_fault)
        seal.finish()
        proxy.warnings |= seal.remarks
        return RerunOutcome(replayer, proxy, status)

    def _scope_for(self, replayer: Replayer, new_run: Run) -> tuple[Scope, list[str]]:
        """The scope of one rerun, and the keys that were made up for it."""
        if replayer.live:
            return self.scope.for_a_rerun({}), []
        urls = recorded_base_urls(self.timeline)
        keys = stand_in_keys(self.timeline, self.scope.for_a_rerun(urls).environment, replayer.allowed)
        clock = set_clock_back(new_run, replayer.recording.run) if self.scope.probes else {}
        return self.scope.for_a_rerun({**urls, **keys, **clock}), list(keys.values())

    def run_to_replace(self, recording: Path, live: LivePolicy | None, *, strict: bool) -> RerunOutcome:
        """Record beside `recording`, and take its place only if the rerun passes and nothing would be lost."""
        recording = recording.resolve()
        outcome = self.run(store.free_name(recording), live)
        proxy, replayer = outcome.proxy, outcome.replayer
        lacks_turns = replayer.unused and not replayer.went_live
        if outcome.exit_status(strict=strict) or lacks_turns or proxy.loss:
            proxy.warnings[f"{recording} is left as it was, because this rerun failed or lacks some of its turns"] = (
                None
            )
        else:
            with cannot(f"replace {recording}"):
                proxy.path = proxy.path.replace(recording)
        return outcome


def rerun_summary(outcome: RerunOutcome, *, strict: bool = True, suggests_options: bool = True) -> Iterator[str]:
    """Lines for a person, which are not yet sanitised."""
    replayer, proxy = outcome.replayer, outcome.proxy
    for warning in filter(None, [*list(proxy.warnings)[:_MOST_LISTED], proxy.loss]):
        yield f"ratatoskr: warning: {warning}"
    yield from (f"ratatoskr: {remark}" for remark in proxy.program.remarks)
    yield from passed_on(proxy.routes)
    counts = f"{len(replayer.replayed):,} of {units.counted(len(replayer.replayable), 'turn')}"
    yield f"ratatoskr: replayed {counts}, {replayer.went_live:,} live, {len(replayer.misses):,} failed"
    yield from differences_in_summary(replayer, proxy.path)
    if not replayer.misses:
        yield from (f"  failed: {failure}" for failure in outcome.failures(strict=strict))
    if (unused := replayer.unused) and not outcome.failures(strict=strict):
        yield f"  recorded, but not replayed: {_listed([f'turn {turn.number}' for turn in unused])}"
    if proxy.journal.has_streams:
        for pointer in sorted(replayer.comparer.unused_ignores):
            yield f"  --ignore {pointer} points at nothing in any request"
    if saved := _savings(replayer):
        yield f"  saved {saved}"
    if suggests_options:
        yield from _options_to_try(replayer, strict=strict)
    yield f"  ratatoskr replay {shlex.quote(str(proxy.path))}"


def _options_to_try(replayer: Replayer, *, strict: bool) -> Iterator[str]:
    if replayer.misses and not replayer.live:
        yield "  if the change is intended, --update accepts it; --ignore lets a place differ, and --live tries it out"
    elif strict and replayer.unused and replayer.replayed:
        yield "  --no-strict lets the command send only some of the recorded requests"


def _savings(replayer: Replayer) -> str:
    """The tokens, money and time that the replayed turns took when they were recorded."""
    if not replayer.replayed:
        return ""
    timeline = replayer.timeline
    time, read, _, written, cost = figures(Ledger(timeline).of_turns(replayer.replayed, timeline.last))
    saved = [read and f"{read} tokens in", written and f"{written} out", cost and f"an estimated {cost}", time]
    return ", ".join(filter(None, saved))


def _listed(names: list[str]) -> str:
    shown = ", ".join(names[:_MOST_LISTED])
    return f"{shown} and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else shown
