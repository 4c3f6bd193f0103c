"""`run`: start a command behind a forward proxy that records its traffic, and sum the run up at its end."""

import gc
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from ratatoskr.core import units
from ratatoskr.core.errors import RatatoskrError, cannot, crash_site
from ratatoskr.core.records import Note
from ratatoskr.core.wire.faults import Fault
from ratatoskr.dialects.hosts import EXAMPLE_VARIABLE
from ratatoskr.recording import store
from ratatoskr.server.net import loopback
from ratatoskr.server.net.authority import Authority
from ratatoskr.server.net.dialing import Address
from ratatoskr.server.net.foreground import on_stop_signals
from ratatoskr.server.proxy.child import Child
from ratatoskr.server.proxy.forward import DIRECT, ForwardRoutes
from ratatoskr.server.proxy.journal import Tap
from ratatoskr.server.proxy.probing import FOLDER_VARIABLE, Probe
from ratatoskr.server.proxy.program import RecordedProgram
from ratatoskr.server.proxy.scope import Scope
from ratatoskr.server.proxy.server import RecordingServer
from ratatoskr.server.proxy.stdio import StdioHost
from ratatoskr.server.proxy.tunnels import NewConnection
from ratatoskr.server.proxy.worker import Worker

if TYPE_CHECKING:
    from ratatoskr.analysis.check.checker import Checker
    from ratatoskr.timeline.indexer import Indexer
    from ratatoskr.timeline.timeline import Timeline

_MOST_ROWS, _MOST_FINDINGS, _MOST_HOSTS = 24, 8, 8


class ForwardProxy(RecordingServer):
    """The proxy of one run. Its `warnings` are kept for the end, because the command has the terminal until then.

    With a `worker`, call `serve_survivors` after `close`. With `keeps_index`, call `summary` or `timeline` after it,
    which then need not index the recording again. `progress` is told how the work at the end is going.
    """

    def __init__(
        self,
        scope: Scope,
        output: Path | None,
        *,
        force: bool = False,
        faults: Sequence[Fault] = (),
        command: Sequence[str] = (),
        label: str = "run",
        tap: Tap | None = None,
        worker: Worker | None = None,
        keeps_index: bool = False,
    ) -> None:
        self.progress: Callable[[str, float], None] = lambda label, fraction: None
        self.finds_sources = True
        self._keeps_index = keeps_index
        self._indexer: Indexer | None = None
        self.warnings: dict[str, None] = {}
        authority = Authority()
        with ExitStack() as undo:
            # It is closed at once, because Windows lets no other process read a temporary file that is open.
            with (
                cannot("write a certificate to the temporary folder"),
                tempfile.NamedTemporaryFile(prefix="ratatoskr-ca-", suffix=".pem", delete=False) as bundle,
            ):
                undo.callback(Path(bundle.name).unlink, missing_ok=True)
                bundle.write(scope.roots() + authority.pem)
            super().__init__(loopback.HOST, 0, faults)
            self._record(output, force=force, command=command, label=label, report=self._keep_warning, tap=tap)
            self._undo = undo.pop_all()
        self.journal.writer.masker.learn(scope.secret)
        own = Address(self._listener.host, self._listener.port)
        self.variables = scope.variables(own, Path(bundle.name))
        self.variables["PYTEST_CURRENT_TEST"] = None  # a test that started us is not one of the command's own
        self.routes = ForwardRoutes(scope, authority, own, self.journal)
        self.probe = Probe(self.journal, scope.login, authority.pem, partial(self.routes.note_unread, why=DIRECT))
        self._undo.callback(self.probe.close)
        self.routes.client_trusts, self.routes.sender_on = self.probe.trusts_our_ca, self.probe.sender_on
        if scope.probes:
            self.variables |= self.probe.variables(own.port, Path(bundle.name), scope, self.variables)
        else:
            self.variables[FOLDER_VARIABLE] = None
        self.stdio = StdioHost(self.journal)
        self.program = RecordedProgram(self.journal, scope, worker)
        self._serve(lambda links: NewConnection(links, self.routes, self._relay).client)

    def run(self, child: Child, **options: object) -> int:
        """Run the command to its end, and return its exit status. `options` are for `Popen`."""
        status = self.program.run(child, self.variables, options)
        self.probe.read()  # a crash must be recorded before the exit
        self.program.record_exit()
        return status

    def close(self) -> None:
        """End the recording. The proxy stops too, unless the command left something running that may need it."""
        with on_stop_signals(lambda number: None):
            self.probe.read()
            if not self.program.has_survivors:
                self._stop_serving()
            self.routes.note_unused_tunnels()
            self._record_sources()
            if not self._keeps_index:
                self._drop_index()
            elif self._indexer:
                self._indexer.timeline.reader.free_memory()  # packing needs as much again
            self._writer.close(progress=partial(self.progress, "packing the recording"))
            if self._writer.hindsight.has_changed_any:  # the index shows secrets that the file now hides
                self._drop_index()

    def _drop_index(self) -> None:
        if self._indexer:
            self._indexer.timeline.reader.close()
            self._indexer = None
            gc.collect()  # the index is full of cycles, and would stay in memory

    def _record_sources(self) -> None:
        """Search the project for the run's prompts and tools, while its files are still as the command saw them."""
        if not (self.journal.has_streams or self.program.has_a_fault) or self.loss or not self.finds_sources:
            return
        from ratatoskr.analysis.sources.search import find_sources
        from ratatoskr.timeline.indexer import Indexer
        from ratatoskr.timeline.opening import index_to_end, open_reader

        try:
            self._indexer = Indexer(open_reader(self.path))
            index_to_end(self._indexer, self.progress)
            self.progress("searching the project for source lines", 1)
            self.journal.append(*find_sources(self._indexer.timeline, Path.cwd(), self._writer.now()))
        except Exception as error:  # the recording must still be closed
            self.journal.note("task-failed", f"the project was not searched for source lines: {crash_site(error)}")

    @contextmanager
    def timeline(self) -> Iterator["Timeline"]:
        """Open the recording, once it is closed. An index that was kept only has to take the last few records."""
        from ratatoskr.timeline.indexer import Indexer
        from ratatoskr.timeline.opening import open_reader, open_timeline

        indexer, self._indexer = self._indexer or Indexer(open_reader(self.path)), None
        with indexer.timeline.reader, open_timeline(indexer, progress=self.progress) as timeline:
            self.progress("checking the run", 1)
            yield timeline

    def serve_survivors(self, status: int) -> None:
        """If the command left processes running, give the shell `status` now, and relay for them until they end."""
        if self.program.has_survivors:
            try:
                self.program.outlast_survivors(status)
            finally:
                self._stop_serving()

    def when_stopped(self, action: Callable[[], None]) -> None:
        """Have `action` called once no more requests can come."""
        self._undo.callback(action)

    def _stop_serving(self) -> None:
        with self._undo:
            self._listener.close()
            self.stdio.close()

    def _keep_warning(self, news: object) -> None:
        if isinstance(news, Note) and news.level != "info":
            self.warnings[news.text if news.stream is None else f"stream {news.stream}: {news.text}"] = None


def summary(proxy: ForwardProxy) -> Iterator[str]:
    """What `run` says when its command has ended. The proxy must be closed, and the lines are not yet sanitised."""
    for warning in filter(None, [*islice(proxy.warnings, _MOST_FINDINGS), proxy.loss]):
        yield f"ratatoskr: warning: {warning}"
    yield from passed_on(proxy.routes)
    yield from (f"ratatoskr: {remark}" for remark in proxy.program.remarks)
    if proxy.journal.has_streams or proxy.program.has_a_fault:
        yield from _recorded(proxy)
    elif proxy.warnings or proxy.routes.passed:
        yield "ratatoskr: warning: no request was recorded"
    else:
        yield "ratatoskr: warning: no request came to the proxy"
        yield "  Without the probe, these ignore proxy variables: Node before 22, aiohttp, Java, and Go on localhost."
        yield f"  Give the client its URL in a variable such as {EXAMPLE_VARIABLE}, which run points at the proxy."


def passed_on(routes: ForwardRoutes) -> Iterator[str]:
    """A line for each reason why hosts were passed on unread."""
    by_reason: dict[str, list[str]] = {}
    for address, why in routes.passed:
        by_reason.setdefault(why.words, []).append(str(address).removesuffix(":443"))
    for reason, hosts in by_reason.items():
        more = f" and {len(hosts) - _MOST_HOSTS:,} more" if len(hosts) > _MOST_HOSTS else ""
        yield f"ratatoskr: passed on unread: {', '.join(hosts[:_MOST_HOSTS])}{more} ({reason})"


def _recorded(proxy: ForwardProxy) -> Iterator[str]:
    from ratatoskr.analysis.check.answer import as_one_answer
    from ratatoskr.analysis.check.diagnostics import alike, in_brief
    from ratatoskr.analysis.check.sources import source_of
    from ratatoskr.analysis.timing.ledger import Ledger
    from ratatoskr.analysis.timing.overview import overview, rows_of, spend_in_words
    from ratatoskr.core.printing import Terminal, terminal
    from ratatoskr.timeline.sources import describe_source

    with proxy.timeline() as timeline:
        last, ledger = timeline.last, Ledger(timeline)
        yield f"ratatoskr: recorded {' · '.join(spend_in_words(ledger.of_run(last)))}"
        if 0 < len(rows := list(islice(rows_of(timeline, last), _MOST_ROWS + 1))) <= _MOST_ROWS:
            yield from (f"  {line}" for line in overview(ledger, rows, last, Terminal(terminal().width - 2)))
        checker, earlier = _checker_of(timeline, proxy.path)
        if earlier:
            yield f"ratatoskr: compared with the last run of this command that succeeded, {earlier.name}"
        answer = as_one_answer(timeline, checker.reports(last))
        reports = [report for report, *_ in alike(answer) if report.severity != "note"]
        for report in reports[:_MOST_FINDINGS]:
            yield in_brief(report) if report.caused_by is None else f"  then {in_brief(report)}"
            if source := source_of(timeline, report):
                yield f"  --> {describe_source(source)}"
    name = shlex.quote(str(proxy.path))
    if reports:
        yield f"ratatoskr: {units.counted(len(reports), 'finding')}; for causes and advice:"
        against = f" --against {shlex.quote(str(earlier))}" if earlier else ""
        yield f"  ratatoskr check {name}{against}"
    else:
        yield "ratatoskr: no error or warning was found"
    yield f"  ratatoskr replay {name}"


def _checker_of(timeline: "Timeline", path: Path) -> tuple["Checker", Path | None]:
    """If the command failed, and an earlier run of it succeeded, return a checker against that run, and its path."""
    from ratatoskr.analysis.check.checker import Checker
    from ratatoskr.timeline.opening import open_timeline
    from ratatoskr.timeline.outcome import status_of

    start, has_failed = timeline.program.start, status_of(timeline.program, timeline.last) in ("crashed", "failed")
    if start and has_failed and (earlier := store.earlier_success(path, timeline.reader.header, start.folder)):
        with suppress(RatatoskrError), open_timeline(earlier) as good:  # a damaged one must not hide the summary
            if timeline.turns and good.turns:
                return Checker(timeline, against=[good]), earlier
    return Checker(timeline), None
