"""`run`: a command behind a forward proxy that records its model traffic."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ratatoskr.core.errors import cannot
from ratatoskr.core.records import Note
from ratatoskr.core.wire.faults import Fault
from ratatoskr.server.net import loopback
from ratatoskr.server.net.authority import Authority
from ratatoskr.server.net.dialing import Address, users_proxy
from ratatoskr.server.net.foreground import on_stop_signals
from ratatoskr.server.proxy.child import Child
from ratatoskr.server.proxy.forward import ForwardRoutes
from ratatoskr.server.proxy.gate import Gate
from ratatoskr.server.proxy.joining import StdioHost
from ratatoskr.server.proxy.journal import Tap
from ratatoskr.server.proxy.scope import Scope
from ratatoskr.server.proxy.server import RecordingServer, allow_many_sockets

_ALSO_PASSED_ON = ("SIGQUIT", "SIGUSR1", "SIGUSR2")


class ForwardProxy(RecordingServer):
    """`warnings` are kept for the end, as the command has the terminal until then."""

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
    ) -> None:
        self.warnings: dict[str, None] = {}
        for scheme in ("http", "https"):
            users_proxy(scheme)  # one that cannot be used must fail before anything runs
        authority = Authority(scope.names)
        with ExitStack() as undo:
            with cannot("write a certificate to the temporary folder"):
                bundle = undo.enter_context(tempfile.NamedTemporaryFile(prefix="ratatoskr-ca-", suffix=".pem"))
                bundle.write(scope.roots() + authority.pem)
                bundle.flush()
            super().__init__(loopback.HOST, 0, faults)
            self._record(output, force, command, label, self._keep_warning, tap)
            self._undo = undo.pop_all()
        self.journal.writer.masker.learn(scope.secret)
        own = Address(self._listener.host, self._listener.port)
        self.variables = scope.variables(own, Path(bundle.name))
        self.routes = ForwardRoutes(scope, authority, Path(bundle.name), own, self.journal)
        self.stdio = StdioHost(self.journal)
        self._serve(lambda links: Gate(links, self.routes, self._relay).client)

    def run(self, child: Child, **options: object) -> int:
        """Run the command to its end, and return its exit status. `options` are for `Popen`."""
        with on_stop_signals(child.pass_on, *_ALSO_PASSED_ON):
            child.start_with(self.variables, **options)
            allow_many_sockets()
            return child.wait()

    def close(self) -> None:
        with self._undo, on_stop_signals(lambda number: None):
            self._listener.close()
            self.stdio.close()
            self.routes.note_the_silent()
            super().close()

    def _keep_warning(self, news: object) -> None:
        if isinstance(news, Note) and news.level != "info":
            self.warnings[news.text if news.stream is None else f"stream {news.stream}: {news.text}"] = None
