"""`rerun`: run a command against its recording, and say how it went.

The command runs behind the same proxy as under `run`, so a rerun is recorded too. Behind the proxy, a `ReplayUpstream`
takes the place of each recorded server.
"""

import asyncio
import math
import shlex
import socket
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
from ratatoskr.core.wire.headers import is_websocket
from ratatoskr.core.wire.http1 import Head
from ratatoskr.dialects.hosts import authority_of, host_of, is_housekeeping, stand_in_keys
from ratatoskr.recording import store
from ratatoskr.server.net.dialing import Address
from ratatoskr.server.net.link import Link
from ratatoskr.server.net.upstream import Upstream
from ratatoskr.server.proxy.child import Child
from ratatoskr.server.proxy.forward import ASKED
from ratatoskr.server.proxy.run import ForwardProxy
from ratatoskr.server.proxy.scope import Scope
from ratatoskr.server.proxy.worker import Worker
from ratatoskr.server.rerun.live import OUR_PREFIX, GoLive, LiveConnection
from ratatoskr.server.rerun.replaying import LivePolicy, ReplayedStream, Replayer, TurnNotes, address_of, replay_stdio
from ratatoskr.server.stub.replies import RequestContext
from ratatoskr.server.stub.responder import Incoming, MissPolicy, Refuse, Responder, StubConnection
from ratatoskr.timeline.timeline import Timeline

_MOST_LISTED = 8


class ReplayUpstream:
    """Takes a server's place on one connection of the proxy. It answers from the recording, or forwards under --live.

    The proxy has parsed each request's head, and hands it over as it is. Bodies and replies go through a pair of
    sockets, so that the proxy meets back-pressure and hang-ups just as it does with a real server.
    """

    def __init__(self, upstream: Upstream, new_stream: Callable[[int], ReplayedStream]) -> None:
        self.origin = upstream.origin
        self._upstream, self._new_stream = upstream, new_stream
        self._connection: StubConnection | None = None

    def as_sent(self, head: Head, stream: int) -> bytes:
        # The proxy sends one request at a time, so the latest is always the one to be answered.
        self._head, self._stream_number = head, stream
        if self._connection:
            self._connection.receive_head(head)
        return b""

    async def connect(self, link: Link) -> None:
        loop, connection = asyncio.get_running_loop(), StubConnection(link.links, self._answer)
        our_end, proxys_end = socket.socketpair()
        with our_end, proxys_end:  # the transports get copies, so nothing leaks if this is cancelled
            await loop.connect_accepted_socket(lambda: connection.client, our_end.dup())
            self._connection = connection
            connection.receive_head(self._head)
            await loop.connect_accepted_socket(lambda: link, proxys_end.dup())

    async def _answer(self, incoming: Incoming) -> bool:
        stream, context = self._new_stream(self._stream_number), RequestContext(authority_of(self.origin))
        return await Responder(incoming, context, source=stream, on_miss=self._miss_policy(incoming, stream)).respond()

    def _miss_policy(self, incoming: Incoming, stream: ReplayedStream) -> MissPolicy:
        request, live = incoming.request, stream.replayer.live
        is_aside = is_housekeeping(request.method, self._upstream.host, request.path)
        if live:
            server = LiveConnection(incoming.connection.client.links, self._upstream)
            return GoLive(stream, server, live.budget, is_housekeeping=is_aside)
        if is_aside and not is_websocket(request.headers):  # a client does without these, so the rerun need not fail
            return Refuse(lambda why: None, OUR_PREFIX)
        return Refuse(stream.replayer.count_miss, OUR_PREFIX)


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
    worker: Worker | None = None  # it can serve only one run

    def __post_init__(self) -> None:
        if not 0 <= self.speed < math.inf:
            raise RatatoskrError(f"--speed takes a number from 0, not {self.speed}")
        if not any(turn.request.method for turn in self.timeline.turns):
            raise RatatoskrError(f"{self.timeline.reader.name} holds no request; record one with `ratatoskr run`")
        for stream in self.timeline.streams.values():
            if not stream.request.tool and (address := address_of(stream.request.url)):
                self.scope.add_model(address)
        for _, note in self.timeline.notes:  # what the user kept out of the recording stays out of the rerun's too
            if isinstance(note, Note) and (note.kind, note.data) == ("tunnelled", ASKED.code):
                self.scope.add_passed(note.text)

    def run(self, output: Path | None, live: LivePolicy | None, *, force: bool = False, **options: Any) -> RerunOutcome:
        """Run the command once. `options` are for `Popen`."""
        child, replayer, notes = Child(self.command), Replayer(self.timeline, self.ignore, live), TurnNotes()
        new_stream = partial(ReplayedStream, replayer, notes, self.speed)
        with ForwardProxy(
            self.scope,
            output,
            force=force,
            faults=self.faults,
            command=self.line,
            label="rerun",
            tap=notes.watch,
            worker=self.worker,
        ) as proxy:
            notes.journal = proxy.journal
            proxy.routes.is_replayed = partial(self._is_replayed, replayer)
            proxy.routes.stand_in = partial(ReplayUpstream, new_stream=new_stream)
            if not live:
                proxy.routes.is_offline = True
                proxy.stdio.stand_in = partial(_stdio_stand_in, replayer, new_stream)
                proxy.variables |= self._stand_in_keys()
            return RerunOutcome(replayer, proxy, proxy.run(child, **options))

    def _is_replayed(self, replayer: Replayer, address: Address) -> bool:
        if address in replayer.real_servers or self.scope.is_passed(address):
            return False
        return address in replayer.servers or self.scope.is_model(address)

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

    def _stand_in_keys(self) -> dict[str, str]:
        """Variables for the clients that will not start without a key."""
        turns, end = self.timeline.turns, self.timeline.last
        hosts = {host_of(turn.request.url) for turn in turns}
        return stand_in_keys(hosts, {turn.dialect_at(end).provider for turn in turns})


def _stdio_stand_in(
    replayer: Replayer, new_stream: Callable[[int], ReplayedStream], url: str
) -> Callable[[int, int, int], int] | None:
    """What runs in the place of this server on stdio, or None if the recording does not hold it."""
    recorded = next((known for known in replayer.recording.sockets if known.url == url), None)
    if recorded is None:
        return None
    return lambda number, stdin, stdout: replay_stdio(new_stream(number), RequestContext(url, recorded), stdin, stdout)


def rerun_summary(outcome: RerunOutcome) -> Iterator[str]:
    """Lines for a person, which are not yet sanitised."""
    replayer, proxy = outcome.replayer, outcome.proxy
    for warning in filter(None, [*list(proxy.warnings)[:_MOST_LISTED], proxy.loss]):
        yield f"ratatoskr: warning: {warning}"
    yield from (f"ratatoskr: {remark}" for remark in proxy.program.remarks)
    if not proxy.journal.has_streams:
        yield "ratatoskr: warning: no request came to the proxy; `ratatoskr run` with this command says what to try"
    counts = f"{len(replayer.replayed):,} of {units.counted(len(replayer.replayable), 'turn')}"
    yield f"ratatoskr: replayed {counts}, {replayer.went_live:,} live, {len(replayer.misses):,} failed"
    yield from _differences(replayer)
    if proxy.journal.has_streams:
        for pointer in sorted(replayer.matcher.comparer.unused_ignores):
            yield f"  --ignore {pointer} points at nothing in any request"
    if saved := _savings(replayer):
        yield f"  saved {saved}"
    if replayer.misses and not replayer.live:
        yield "  --ignore POINTER lets a place differ, and --live asks the real server"
    yield f"  ratatoskr replay {shlex.quote(str(proxy.path))}"


def _differences(replayer: Replayer) -> Iterator[str]:
    """Each way in which the rerun was unlike the recording."""
    if replayer.divergence:
        yield f"  first divergence: {replayer.divergence}"
    for miss in list(dict.fromkeys(replayer.misses))[:_MOST_LISTED]:
        if miss != replayer.divergence:
            yield f"  failed: {miss}"
    if replayer.allowed_changes:
        places = _listed([pointer for pointer, _ in replayer.allowed_changes.most_common()])
        yield f"  passed over times and ids in {units.counted(replayer.inexact, 'request')}, at {places}"
    if unused := replayer.unused:
        noun = "turns" if len(unused) > 1 else "turn"
        yield f"  not asked for: {noun} {_listed([str(turn.number) for turn in unused])}"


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
