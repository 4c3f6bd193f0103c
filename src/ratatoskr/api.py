"""The public Python API, which `ratatoskr` exports. The servers are imported only when one is started."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self, TypeAlias

from ratatoskr.analysis.check.answer import as_one_answer
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.verdict import FindingView as FindingView
from ratatoskr.analysis.check.verdict import finding_view
from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.analysis.timing.ledger import ThreadView as ThreadView
from ratatoskr.core.errors import RatatoskrError as RatatoskrError
from ratatoskr.core.records import Gap
from ratatoskr.core.wire.received import ReceivedRequest as ReceivedRequest
from ratatoskr.recording.exchanges import Exchange, ExchangeIndex, read_exchanges
from ratatoskr.recording.packing import DIED
from ratatoskr.timeline.context import ContextView as ContextView
from ratatoskr.timeline.context import context_view
from ratatoskr.timeline.describe import describe_gap
from ratatoskr.timeline.events import Event as Event
from ratatoskr.timeline.events import read_events
from ratatoskr.timeline.opening import open_timeline
from ratatoskr.timeline.outcome import printed
from ratatoskr.timeline.places import resolve
from ratatoskr.timeline.program import ProgramView as ProgramView
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import ToolCallView as ToolCallView
from ratatoskr.timeline.turn import TurnView as TurnView

if TYPE_CHECKING:
    from ratatoskr.server.proxy.server import ProxyServer
    from ratatoskr.server.stub import server as stub_server

StrPath: TypeAlias = str | os.PathLike[str]


class _Closing:
    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Recording(_Closing):
    """What a file held when `open_recording` opened it."""

    def __init__(self, _timeline: Timeline, _opened: ExitStack) -> None:
        self._timeline = _timeline
        self._opened = _opened
        self._ledger = Ledger(self._timeline)

    def turns(self, at: int | str | None = None) -> list[TurnView]:
        """The conversation at its end, or just after an event (120), at a time ("3.5s") or after a turn ("turn:2")."""
        position = resolve(self._timeline, "end" if at is None else str(at))
        turns = self._timeline.turns[: self._timeline.turn_count(position)]
        return [self._ledger.turn_view(turn, position) for turn in turns]

    def threads(self) -> list[ThreadView]:
        """Each conversation of the run, as in `show --json`."""
        return [self._ledger.thread_view(thread, self._timeline.last) for thread in self._timeline.threads]

    def context(self, turn: int) -> ContextView:
        """What a turn's model was given, as in `context --json`."""
        return context_view(self._timeline, self._timeline.turn_with_context(turn))

    def program(self) -> ProgramView | None:
        """How the program ended, as in `show --json`. It is None unless `run` or `rerun` made the recording."""
        return self._timeline.program.view(self._timeline.last)

    def output(self, stream: Literal["stdout", "stderr"] | None = None) -> str:
        """What the program printed, as plain text. Where both streams went to one place, either name gives both."""
        runs = printed(self._timeline, self._timeline.last)
        return "".join(text for to, text in runs if stream is None or to in (stream, "both"))

    def findings(self, against: StrPath | Sequence[StrPath] = ()) -> list[FindingView]:
        """What `check` reports, as in `check --json`. `against` names one or more runs that worked."""
        paths = [against] if isinstance(against, str | os.PathLike) else against
        with ExitStack() as opened:
            good = [opened.enter_context(open_timeline(Path(path))) for path in paths]
            checker = Checker(self._timeline, against=good)
        found = as_one_answer(self._timeline, checker.reports(self._timeline.last))
        return [finding_view(self._timeline, finding) for finding in found]

    def events(self) -> Iterator[Event]:
        """Every event in order, read from the file as you go."""
        yield from read_events(self._timeline)

    def body(self, stream: int) -> bytes:
        """The exact response body of a stream. Unlike all else here, it holds any credential that a model wrote."""
        if stream not in self._timeline.streams:
            raise RatatoskrError(
                f"{self._timeline.reader.name} has no stream {stream}; each turn lists its own in `streams`"
            )
        return self._stored.by_stream[stream].body(0, self._timeline.streams[stream].size)

    @cached_property
    def _stored(self) -> ExchangeIndex[Exchange]:
        return read_exchanges(self._opened.enter_context(self._timeline.reader.exact()))

    @property
    def losses(self) -> list[str]:
        """What the file lacks through damage, a full disk or a killed recorder. Empty for a whole one."""
        gaps = [describe_gap(note) for _, note in self._timeline.notes if isinstance(note, Gap)]
        return [*gaps, DIED] if self._timeline.reader.state == "died" else gaps

    def close(self) -> None:
        self._opened.close()


def open_recording(path: StrPath, *, dialect: str | None = None, profile: StrPath | None = None) -> Recording:
    """Open a recording, a body saved by curl, a HAR or a VCR cassette."""
    opened = ExitStack()
    profile_name = None if profile is None else os.fspath(profile)
    timeline = opened.enter_context(open_timeline(Path(path), dialect=dialect, profile=profile_name))
    return Recording(timeline, opened)


class Stub(_Closing):
    """A running server that plays recordings and scripts. `start_stub` makes one."""

    def __init__(self, _server: "stub_server.StubServer", _strict: bool = False) -> None:
        self._server, self._strict = _server, _strict

    def __exit__(self, *exception: object) -> None:
        if exception[0] is not None:
            self._strict = False  # the first failure says more
        self.close()

    @property
    def url(self) -> str:
        return self._server.url

    @property
    def requests(self) -> list[ReceivedRequest]:
        return list(self._server.requests)

    @property
    def problems(self) -> list[str]:
        """Why each request that found no reply did not."""
        return list(self._server.problems)

    @property
    def unused(self) -> list[str]:
        """Each reply that no request has taken."""
        return self._server.unused

    @property
    def warnings(self) -> list[str]:
        """Each reply that went to a request clearly unlike the recorded one."""
        return list(self._server.mismatches)

    def url_for(self, upstream: str) -> str:
        """The base URL in place of `upstream`, at which only that host's replies are played."""
        from ratatoskr.server.net.upstream import url_behind

        return url_behind(self.url, upstream)

    def hold(self, event: int | None = None) -> None:
        """Pause the next reply just after this event of it, or before its first byte, until `release`."""
        self._server.holds.hold(event)

    def wait_for_hold(self, timeout: float = 5.0) -> None:
        """Wait until a reply has paused. Raises `TimeoutError` if none does."""
        self._server.holds.wait_for_hold(timeout)

    def release(self) -> None:
        self._server.holds.release()

    def close(self) -> None:
        """Stop. A strict stub then raises `RatatoskrError` if a request found no reply, or a reply no request."""
        self._server.stop()
        is_strict, self._strict = self._strict, False
        if is_strict and (failures := [*self.problems, *self.unused]):
            raise RatatoskrError("\n".join(failures))


def start_stub(
    *sources: StrPath,
    script: str | None = None,
    port: int = 0,
    speed: float = 1.0,
    faults: Sequence[str] = (),
    match: Literal["path", "body", "content"] = "path",
    loop: bool = False,
    ignore: Sequence[str] = (),
    strict: bool = False,
) -> Stub:
    """Play files, or the text of a TOML `script`, on a thread of their own, as `ratatoskr serve` does."""
    from ratatoskr.server.stub import server
    from ratatoskr.server.stub.script import parse_script

    played: list[server.Source] = [Path(source) for source in sources]
    if script is not None:
        played.append(parse_script(script))
    stub = server.StubServer(
        played, port=port, speed=speed, faults=_as_list(faults), match=match, ignore=_as_list(ignore), loop=loop
    )
    return Stub(stub.start(), strict)


class Proxy(_Closing):
    """A running proxy that records. `start_proxy` makes one."""

    def __init__(self, _server: "ProxyServer") -> None:
        self._server = _server

    @property
    def url(self) -> str:
        return self._server.url

    @property
    def path(self) -> Path:
        """The recording, which can be opened while it grows."""
        return self._server.path

    def close(self) -> None:
        """Cut the streams still open and end the recording. Raises `RatatoskrError` if any of it was lost."""
        self._server.close()
        if self._server.loss:
            raise RatatoskrError(self._server.loss)


def start_proxy(
    upstream: str,
    output: StrPath | None = None,
    *,
    force: bool = False,
    port: int = 0,
    faults: Sequence[str] = (),
    cacert: StrPath | None = None,
) -> Proxy:
    """Relay to `upstream` and record, on a thread of its own, as `ratatoskr proxy` does."""
    from ratatoskr.core.wire.faults import parse_faults
    from ratatoskr.server.net.upstream import Upstream
    from ratatoskr.server.proxy.server import ProxyServer

    target = Upstream(upstream, None if cacert is None else Path(cacert))
    path = None if output is None else Path(output)
    return Proxy(ProxyServer(target, path, force=force, port=port, faults=parse_faults(_as_list(faults))))


def _as_list(given: Sequence[str]) -> list[str]:
    """Return a list, even if the caller gave one string."""
    return [given] if isinstance(given, str) else list(given)
