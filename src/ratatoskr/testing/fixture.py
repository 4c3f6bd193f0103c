"""The `ratatoskr_server` fixture: the `Server` that a test gets, and what is played or recorded behind it."""

import hashlib
import re
import shlex
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import msgspec
import pytest

from ratatoskr.api import ReceivedRequest, Stub, TurnView, open_recording, start_stub
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Note, Record, Request, RequestChunk
from ratatoskr.core.settings import Mistake, typed
from ratatoskr.recording.packing import save
from ratatoskr.recording.store import SUFFIX
from ratatoskr.server.net.upstream import FOR_A_HOST, Upstream, url_behind
from ratatoskr.server.proxy.journal import ExchangeOutcome
from ratatoskr.server.proxy.server import ProxyServer
from ratatoskr.timeline.opening import open_reader

_SETTLE_SECONDS = 0.5
_SETTLE_POLL_SECONDS = 0.01

_LONGEST_NAME = 100


class _RequestLog:
    """Collects whole requests, unmasked, from a proxy's records."""

    def __init__(self, upstreams: Sequence[Upstream]) -> None:
        self.whole: list[ReceivedRequest] = []
        self._upstreams = upstreams
        self._parts: dict[int, tuple[Request, bytearray]] = {}

    def take(self, records: Sequence[Record]) -> None:
        for record in records:
            if isinstance(record, Request):
                self._parts[record.stream] = record, bytearray(record.body)
            elif isinstance(record, RequestChunk):
                self._parts[record.stream][1].extend(record.data)
            if isinstance(record, Request | RequestChunk) and not record.more:
                request, body = self._parts.pop(record.stream)
                path, _, query = self._target(request.url).partition("?")
                self.whole.append(ReceivedRequest(request.method, path, query, request.headers, bytes(body)))

    def _target(self, url: str) -> str:
        """The URL without its host or a lone upstream's path, so that it is the same in recording and in replay."""
        has_one_upstream = len(self._upstreams) == 1
        target = url.removeprefix(self._upstreams[0].url) if has_one_upstream else "/" + url.split("/", 3)[3]
        for_a_host = FOR_A_HOST.fullmatch(target)
        return for_a_host[2] if for_a_host else target


# Users keep snapshots of these, so a key that is added to a turn must not appear in them.
_SNAPSHOT_KEYS = (
    *("dialect", "status", "prompt", "text", "thinking", "events", "finish_reason", "usage", "error", "tool_calls"),
    *("vendor_tool_calls", "refusal", "other_choices", "citations", "phases", "model", "repeated_events"),
)


class Server:
    """The server that a test's client talks to. It behaves the same whether it replays or records."""

    def __init__(self, _proxy: ProxyServer, _stub: Stub | None, _requests: _RequestLog) -> None:
        self._proxy = _proxy
        self._requests = _requests
        self._holds = _stub or _proxy.holds

    @property
    def url(self) -> str:
        """The base URL for the client, in place of the marker's `upstream`."""
        return self._proxy.url

    def url_for(self, upstream: str) -> str:
        """The base URL in place of one of several upstreams."""
        return url_behind(self.url, upstream)

    @property
    def requests(self) -> list[ReceivedRequest]:
        return list(self._requests.whole)

    def hold(self, event: int | None = None) -> None:
        """Pause the next reply just after this event of it, or before its first byte, until `release`."""
        self._holds.hold(event)

    def wait_for_hold(self, timeout: float = 5.0) -> None:
        """Wait until a reply has paused. Raises `TimeoutError` if none does."""
        self._holds.wait_for_hold(timeout)

    def release(self) -> None:
        self._holds.release()

    def conversation(self) -> list[dict[str, Any]]:
        """The turns so far as plain data with no times in it, for `assert ... == snapshot`."""
        deadline = time.monotonic() + _SETTLE_SECONDS  # a client's hang-up takes a moment to arrive
        while True:
            with open_recording(self._proxy.path) as recording:
                turns = recording.turns()
            if all(turn.status != "streaming" for turn in turns) or time.monotonic() > deadline:
                return [_without_times(turn) for turn in turns]
            time.sleep(_SETTLE_POLL_SECONDS)


def _without_times(turn: TurnView) -> dict[str, Any]:
    """What is empty is left out, and so are the vendor's raw usage and error, which hold durations and request ids."""
    plain = msgspec.to_builtins(turn)
    for key in ("usage", "error"):
        if plain[key]:
            del plain[key]["raw"]
    return {key: value for key, value in plain.items() if value and key in _SNAPSHOT_KEYS}


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    upstream: str | list[str] | None = None
    cacert: Any = None
    script: str | None = None
    speed: float = 0
    faults: list[str] | str = []
    match: Literal["path", "body", "content"] = "path"
    ignore: list[str] | str = []
    strict: bool = False
    loop: bool = False


class FixtureSession:
    """The client always talks to a proxy, so that a failed test leaves a recording of just what it saw."""

    def __init__(self, test: pytest.Item, folder: Path) -> None:
        self.passed = False
        self._stub: Stub | None = None
        self._failures: list[str] = []
        self._destination: Path | None = None
        files, options = _read_markers(test)
        self._strict = options.strict
        with ExitStack() as undo:
            if options.upstream and test.config.getoption("--record-snapshots"):
                self._destination = files[0]
                upstreams = _upstreams(options.upstream, options.cacert and test.path.parent / options.cacert)
            else:
                self._stub = undo.enter_context(_play(files, options))
                upstreams = [Upstream(self._stub.url)]
            requests, others = _RequestLog(upstreams), upstreams if self._destination else []
            self._proxy = undo.enter_context(
                ProxyServer(
                    upstreams[0], folder / f"test{SUFFIX}", others=others, report=self._note_failure, tap=requests.take
                )
            )
            self.server = Server(self._proxy, self._stub, requests)
            self._running = undo.pop_all()

    @property
    def problems(self) -> list[str]:
        return [*(self._stub.problems if self._stub else ()), *self._failures, *filter(None, [self._proxy.loss])]

    @property
    def unused(self) -> list[str]:
        return self._stub.unused if self._stub and self._strict else []

    @property
    def warnings(self) -> list[str]:
        return self._stub.warnings if self._stub else []

    def explanation(self) -> str:
        lines = [
            *self.problems,
            *self.warnings,
            f"to see what the client saw: ratatoskr replay {shlex.quote(str(self._proxy.path))}",
        ]
        if self._destination:
            lines.append(f"the test did not pass, so {self._destination} was not written")
        return "\n".join(lines)

    def close(self) -> None:
        self._running.close()
        if self._destination and self.passed:
            self._destination.parent.mkdir(parents=True, exist_ok=True)
            with open_reader(self._proxy.path) as reader:  # the copy goes into a repository, so it holds no credential
                save(self._destination, reader.header, reader.records(), force=True)

    def _note_failure(self, news: ExchangeOutcome | Note) -> None:
        if isinstance(news, ExchangeOutcome) and news.close.how == "error" and self._destination:
            self._failures.append(news.description)


def _upstreams(named: str | list[str], cacert: Path | None) -> list[Upstream]:
    """The servers to record from. Among several, the certificate is only for those that use TLS."""
    urls = [named] if isinstance(named, str) else named
    return [Upstream(url, None if len(urls) > 1 and url.startswith("http:") else cacert) for url in urls]


def _read_markers(test: pytest.Item) -> tuple[list[Path], _Options]:
    """A test's marker adds to those of its class and module. Files are relative to the test's own."""
    markers = list(test.iter_markers("ratatoskr"))
    files = [test.path.parent / name for name in next((marker.args for marker in markers if marker.args), ())]
    try:
        options = typed({k: v for marker in reversed(markers) for k, v in marker.kwargs.items()}, _Options)
    except Mistake as mistake:
        raise RatatoskrError(f"the ratatoskr marker is not valid: {mistake}") from None
    if options.script is not None:
        options.upstream = None
    if options.upstream:
        is_one_recording = len(files) <= 1 and all(file.name.endswith(SUFFIX) for file in files)
        if options.faults or not is_one_recording:
            raise RatatoskrError(
                f"a test that records takes one {SUFFIX} file and no faults; "
                "to replay without recording, add upstream=None to its marker"
            )
        return files or [_recording_of(test)], options
    if not files and options.script is None:
        raise RatatoskrError("say what to play: mark the test with @pytest.mark.ratatoskr(FILE), script= or upstream=")
    return files, options


def _recording_of(test: pytest.Item) -> Path:
    name = test.nodeid.partition("::")[2].replace("::", ".")
    plain = re.sub(r"[^\w.\[\]-]+", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    if plain != name:  # two parameters may differ only in what was replaced
        plain += f"-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
    return test.path.parent / "recordings" / test.path.stem / f"{plain}{SUFFIX}"


def _play(files: list[Path], options: _Options) -> Stub:
    if options.upstream and not files[0].exists():
        raise RatatoskrError(f"{files[0]} has not been recorded yet: run pytest --record-snapshots")
    return start_stub(
        *files,
        script=options.script,
        speed=options.speed,
        faults=options.faults,
        match=options.match,
        ignore=options.ignore,
        loop=options.loop,
    )
