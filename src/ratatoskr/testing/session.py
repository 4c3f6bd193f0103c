"""One test's use of the fixture: what it plays or records, and what is kept afterwards."""

import hashlib
import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import msgspec
import pytest

from ratatoskr.api import Stub, start_stub
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Note
from ratatoskr.dialects.profiles.mistakes import Mistake, typed
from ratatoskr.recording.store import SUFFIX
from ratatoskr.server.net.upstream import Upstream
from ratatoskr.server.proxy.journal import ExchangeOutcome
from ratatoskr.server.proxy.server import ProxyServer
from ratatoskr.testing.server import Requests, Server

_LONGEST_NAME = 100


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


class FixtureUse:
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
                cacert = options.cacert and test.path.parent / options.cacert
                urls = [options.upstream] if isinstance(options.upstream, str) else options.upstream
                upstreams = [Upstream(url, None if urls[1:] and url.startswith("http:") else cacert) for url in urls]
            else:
                self._stub = undo.enter_context(_play(files, options))
                upstreams = [Upstream(self._stub.url)]
            requests, others = Requests(upstreams), upstreams if self._destination else []
            self._proxy = undo.enter_context(
                ProxyServer(upstreams[0], folder / f"test{SUFFIX}", others=others, report=self._take, tap=requests.take)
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
    def doubts(self) -> list[str]:
        return self._stub.warnings if self._stub else []

    def explanation(self) -> str:
        lines = [
            *self.problems,
            *self.doubts,
            f"to see what the client saw: ratatoskr replay {shlex.quote(str(self._proxy.path))}",
        ]
        if self._destination:
            lines.append(f"the test did not pass, so {self._destination} was not written")
        return "\n".join(lines)

    def close(self) -> None:
        self._running.close()
        if self._destination and self.passed:
            self._destination.parent.mkdir(parents=True, exist_ok=True)
            arriving = self._destination.with_name(f".{self._destination.name}.tmp")
            shutil.copy(self._proxy.path, arriving)
            arriving.replace(self._destination)

    def _take(self, news: ExchangeOutcome | Note) -> None:
        if isinstance(news, ExchangeOutcome) and news.close.how == "error" and self._destination:
            self._failures.append(news.description)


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
    if options.upstream and (options.faults or len(files) > 1 or any(not file.name.endswith(SUFFIX) for file in files)):
        raise RatatoskrError(f"a test that records takes one {SUFFIX} file and no faults; upstream=None only replays")
    if not (files or options.upstream or options.script is not None):
        raise RatatoskrError("say what to play: mark the test with @pytest.mark.ratatoskr(FILE), script= or upstream=")
    return files or ([_recording_of(test)] if options.upstream else []), options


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
