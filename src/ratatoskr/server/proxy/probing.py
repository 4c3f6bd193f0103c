"""The run's side of the probe: the variables that load it, and the reading of what it reports.

`ratatoskr.probe` says how the two sides work together.
"""

import os
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ratatoskr import probe
from ratatoskr.core.errors import cannot
from ratatoskr.core.records import Frame, Raised
from ratatoskr.dialects.hosts import is_base_url_variable
from ratatoskr.probe.clock import BEHIND_VARIABLE
from ratatoskr.probe.reports import apply_cipher
from ratatoskr.server.net.dialing import Address
from ratatoskr.server.proxy.journal import Journal
from ratatoskr.server.proxy.scope import LEADING_TO_THE_PROXY, Scope

# A probe starts only if this is set. So unsetting it also turns off the probe of a run that encloses this one.
FOLDER_VARIABLE = "RATATOSKR_PROBE_FOLDER"

_INHERITED = "RATATOSKR_PROBE_INHERITED"
_CODE = Path(probe.__file__).parent
_MOST_EXCEPTIONS = 2000  # caught ones, and as many uncaught, from all of the command's processes together
_MOST_IDS = 100_000
_STALE_MICROSECONDS = 60_000_000  # by then the port may belong to another connection


class _Report(Struct, tag_field="k"):
    pass


class Sender(_Report, tag="request"):
    """Who sends the next request from a TCP port."""

    port: int = 0
    frames: list[Frame] = []
    test: str = ""
    process: int | None = None


class _Trust(_Report, tag="trust"):
    port: int
    trusts: bool


class _Direct(_Report, tag="direct"):
    host: str
    port: int


class _Id(_Report, tag="id"):
    digest: int
    is_last: bool  # its process will report no more


class _Exception(_Report, tag="exception"):
    type: str
    message: str
    traceback: str
    frames: list[Frame]
    caught: bool
    test: str
    process: int
    time: int  # microseconds since 1970

    @property
    def identity(self) -> object:
        """What is the same in two reports of one exception."""
        own = next((frame for frame in self.frames if not frame.library), None)
        return self.process, self.type, self.message, own


class _Encrypted(_Report, tag="encrypted"):
    nonce: str
    data: str


_AnyReport: TypeAlias = Sender | _Trust | _Direct | _Id | _Exception | _Encrypted
_DECODER: msgspec.json.Decoder[_AnyReport] = msgspec.json.Decoder(_AnyReport)


class Probe:
    """The probes in all of one command's processes. Any thread may call its methods.

    `on_direct` is told of each server that the program reached without the proxy, such as a database.
    """

    def __init__(self, journal: Journal, login: str, ca: bytes, on_direct: Callable[[Address], None]) -> None:
        self._command_folder = Path.cwd()
        self._journal, self._login, self._on_direct = journal, login, on_direct
        with cannot("write the probe's files to the temporary folder"):
            self._folder = tempfile.TemporaryDirectory(prefix="ratatoskr-probe-", ignore_cleanup_errors=True)
            Path(self._folder.name, "ca.pem").write_bytes(ca)
            self._reports = Path(self._folder.name, "reports").open("x+b", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        self._unfinished_line = b""
        self._last_read = 0
        # These two go by port, and each value has the time at which it was read.
        self._senders: dict[int, tuple[int, Sender]] = {}
        self._trust: dict[int, tuple[int, bool]] = {}
        self._stored = Counter[bool]()  # exceptions, by whether they were caught

    def variables(self, port: int, bundle: Path, scope: Scope, others: Mapping[str, str | None]) -> dict[str, str]:
        """What to set for the command. In `others`, the run's other variables, base URLs name the proxy."""
        self._journal.generated_ids = set()
        script = (_CODE / "node" / "index.cjs").as_posix().replace("\\", "\\\\").replace('"', '\\"')
        redirected = {name: url for name, url in others.items() if url and is_base_url_variable(name)}
        real_urls = [f"{name}\t{url}\t{scope.environment[name].strip()}" for name, url in redirected.items()]
        own = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_CODE / "startup"), os.environ.get("PYTHONPATH")])),
            "NODE_OPTIONS": f'--require "{script}" {os.environ.get("NODE_OPTIONS", "")}'.rstrip(),
            FOLDER_VARIABLE: self._folder.name,
            "RATATOSKR_PROBE_PORT": str(port),
            "RATATOSKR_PROBE_LOGIN": self._login,
            "RATATOSKR_PROBE_BUNDLE": str(bundle),
            "RATATOSKR_PROBE_URLS": "\n".join(real_urls),
            BEHIND_VARIABLE: scope.environment.get(BEHIND_VARIABLE, ""),
            "RATATOSKR_PROBE_SEALED": "1" if scope.is_sealed else "",
        }
        # A probe gives these to a child whose environment was cleared, as MCP clients do for their servers.
        inherited = [*own, *LEADING_TO_THE_PROXY, _INHERITED]
        return own | {_INHERITED: " ".join(name for name in inherited if name != "PYTHONPATH")}

    def sender_on(self, port: int) -> Sender:
        """Who sent the request that has just come from this port. It is empty if no probe said so."""
        self.read()
        read_at, sender = self._senders.pop(port, (0, Sender()))
        if sender.process is None:
            self._journal.generated_ids = None
        return sender if self._is_fresh(read_at) else Sender()

    def generated_ids(self) -> set[int] | None:
        """The digests of the ids that were generated so far, or None if a process with no probe has sent a request."""
        self.read()
        return self._journal.generated_ids

    def trusts_our_ca(self, port: int) -> bool | None:
        """Whether the client that has just started TLS from this port will accept our certificate, if that is known."""
        self.read()
        read_at, trusts = self._trust.get(port, (0, None))
        return trusts if self._is_fresh(read_at) else None

    def read(self) -> None:
        """Take in what has been reported so far, and record the exceptions."""
        with self._lock:
            if self._reports.closed:
                return
            now, exceptions = self._journal.writer.now(), list[_Exception]()
            for report in self._new_reports():
                match report:
                    case Sender():
                        self._senders[report.port] = now, replace(report, frames=self._relative(report.frames))
                    case _Trust():
                        self._trust[report.port] = now, report.trusts
                    case _Direct():
                        self._on_direct(Address(report.host, report.port))
                    case _Id():
                        self._take_id(report)
                    case _Exception():
                        exceptions.append(report)
            for exception in _without_repeats(exceptions):
                self._store(exception, now)
            self._last_read = now

    def close(self) -> None:
        self.read()
        with self._lock:
            self._reports.close()
            self._folder.cleanup()

    def _take_id(self, report: _Id) -> None:
        if (known := self._journal.generated_ids) is not None:
            known.add(report.digest)
            if report.is_last or len(known) == _MOST_IDS:  # an id that is not reported may then still be fresh
                self._journal.generated_ids = None

    def _is_fresh(self, read_at: int) -> bool:
        return self._journal.writer.now() - read_at < _STALE_MICROSECONDS

    def _new_reports(self) -> Iterator[_AnyReport]:
        *lines, self._unfinished_line = (self._unfinished_line + self._reports.readall()).split(b"\n")
        for line in lines:
            with suppress(ValueError):  # a full disk cut the line short
                report = _DECODER.decode(line)
                if isinstance(report, _Encrypted):
                    report = _DECODER.decode(apply_cipher(bytes.fromhex(report.data), self._login + report.nonce))
                yield report

    def _store(self, report: _Exception, now: int) -> None:
        self._stored[report.caught] += 1
        if self._stored[report.caught] > _MOST_EXCEPTIONS:
            return
        # The program's clock may be a fake one, but the report was surely written since the last read.
        age = time.time_ns() // 1000 - report.time
        raised = Raised(
            min(now, max(self._last_read, self._journal.writer.now() - age)),
            type=report.type,
            message=report.message,
            traceback=report.traceback,
            frames=self._relative(report.frames),
            caught=report.caught,
            test=report.test,
            process=report.process,
        )
        self._journal.append(raised)

    def _relative(self, frames: list[Frame]) -> list[Frame]:
        prefix = os.path.join(self._command_folder, "")
        return [replace(frame, file=os.path.normpath(frame.file).removeprefix(prefix)) for frame in frames]


def _without_repeats(exceptions: list[_Exception]) -> list[_Exception]:
    """A probe reports an exception as caught when it is raised, and again if it turns out that nothing catches it."""
    kept, uncaught = list[_Exception](), set[object]()
    for exception in reversed(exceptions):
        if exception.caught and exception.identity in uncaught:
            uncaught.remove(exception.identity)
            continue
        if not exception.caught:
            uncaught.add(exception.identity)
        kept.append(exception)
    return kept[::-1]
