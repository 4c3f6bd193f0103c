"""Run a client against each legal framing of a recording, and narrow a failure to the smallest split."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsondiff import common_prefix_length
from ratatoskr.core.narrowing import narrowed
from ratatoskr.core.records import header_value
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire.beats import Beat, ReplyHead, Wait, Write
from ratatoskr.recording import store
from ratatoskr.server.proxy.child import Child
from ratatoskr.server.shake.framings import FramedBody, Framing, Split, framings, split_specs
from ratatoskr.server.stub.replies import Reply
from ratatoskr.server.stub.server import StubServer

# With no gap at all, whether a client reads two events together would be a matter of luck.
_GAP_SECONDS, _GAPS_PER_REPLY = 0.002, 250
_CONFIRMATIONS = 4
_SHOWN_BEFORE, _SHOWN = 30, 80
_ERROR_LINE = re.compile(r"[\w.]*(?:Error|Exception)\b|panic")


class ClientResult(Struct):
    status: int | None  # None if it had to be stopped
    stdout: bytes
    stderr: bytes

    @property
    def complaint(self) -> str:
        """The line of stderr that is likeliest to say what went wrong."""
        lines = self.stderr.decode(errors="replace").strip().splitlines()
        return safe_line(([line for line in lines if _ERROR_LINE.match(line)] or lines or [""])[-1], 160)

    def contrasted(self, other: "ClientResult") -> list[str]:
        """For this run and the other: its status, and its output from just before where the two differ."""
        texts = [run.stdout.decode(errors="replace") for run in (self, other)]
        start = max(common_prefix_length(*texts) - _SHOWN_BEFORE, 0)

        def described(run: ClientResult, text: str) -> str:
            status = "no end before --timeout" if run.status is None else f"exit {run.status}"
            shown = f'"{"…" if start else ""}{safe_line(text[start:], _SHOWN)}"' if text else "no output"
            return status if self.stdout == other.stdout else f"{status}, {shown}"

        return list(map(described, (self, other), texts))


class Verdict(Struct):
    """What one framing did to the command."""

    framing: Framing
    skipped: str = ""
    failure: ClientResult | None = None
    faults: list[str] = []  # the fewest that were seen to cause it
    splits: Sequence[Split] = ()


def _varies(first: ClientResult, second: ClientResult) -> RatatoskrError:
    """The command gave two results for the same bytes, so a difference under a framing would prove nothing."""
    one, other = first.contrasted(second)
    hint = "; --status-only ignores the output" if first.status == second.status else ""
    return RatatoskrError(f"the command's result varies by itself: the same replies gave {one}, then {other}{hint}")


def _noted(beats: Iterable[Beat], body: FramedBody) -> Iterator[Beat]:
    """The same beats with a gap between writes. `body` collects what they send."""
    for beat in beats:
        if isinstance(beat, ReplyHead):
            body.content_type = header_value(beat.headers, "content-type")
        elif isinstance(beat, Write):
            if 0 < len(body.writes) <= _GAPS_PER_REPLY:
                yield Wait(_GAP_SECONDS)
            body.writes.append(beat.data)
        yield beat


class Shaker:
    """Runs the command against the plain replies when it is made, and against each framing in `verdicts`."""

    def __init__(
        self,
        file: str,
        child: Child,
        *,
        timeout: float,
        status_only: bool = False,
        progress: Callable[[str], None] = lambda text: None,
    ) -> None:
        if file == "-" or (os.path.exists(file) and not os.path.isfile(file)):
            raise RatatoskrError(f"shake reads FILE afresh for each run, so it must be a file, and {file} is not")
        self.file, self._child = str(store.last()) if file == "last" else file, child
        self._timeout, self._status_only, self._progress = timeout, status_only, progress
        self._progress("plain")
        self.bodies: dict[int, FramedBody] = {}
        self.plain, stub = self._run([], self.bodies)
        self._problems, self._requests = stub.problems, len(stub.requests)
        if not self._requests or not self.bodies or self.plain.status is None:
            raise RatatoskrError(self._why_nothing_to_shake())
        self._check_plain()

    def warnings(self) -> Iterator[str]:
        """What makes the plain run a poor one to compare with."""
        yield from self._problems[:1]
        if self.plain.status:
            yield f"the command fails with the plain replies too: {self.plain.complaint or 'nothing on stderr'}"
        elif not self.plain.stdout and not self._status_only:
            yield "the command prints nothing, so only its exit status can show a difference"

    def verdicts(self) -> Iterator[Verdict]:
        failed: list[Verdict] = []
        for framing in framings(self.bodies):
            if framing.idle:
                yield Verdict(framing, framing.idle)
            elif framing.base and any(verdict.faults == framing.base for verdict in failed):
                yield Verdict(framing, "it would fail as the one above does")
            else:
                verdict = self._try(framing, failed)
                failed += [verdict] if verdict.failure else []
                yield verdict
        self._check_plain()

    def _try(self, framing: Framing, failed: list[Verdict]) -> Verdict:
        runs: dict[tuple[str, ...], ClientResult] = {}

        def specs(splits: Sequence[Split]) -> list[str]:
            return framing.base + split_specs(splits, name_requests=self._requests > 1)

        def fails(splits: Sequence[Split]) -> bool:
            if (key := tuple(specs(splits))) not in runs:
                self._progress(f"{framing.name}: narrowing, run {len(runs)}" if runs else framing.name)
                runs[key] = self._run(key, {})[0]
            return self._differs(runs[key])

        if not fails(framing.splits):
            return Verdict(framing)
        for earlier in failed:
            if earlier.splits and earlier.framing.base == framing.base and set(earlier.splits) <= set(framing.splits):
                return replace(earlier, framing=framing)
        splits = narrowed(framing.splits, fails)
        # A busy client may read both sides of a split together, so one good run does not clear it.
        for _ in range(_CONFIRMATIONS):
            self._progress(f"{framing.name}: confirming")
            if self._differs(again := self._run(specs(splits), {})[0]):
                return Verdict(framing, "", again, specs(splits), splits)
            self._check_plain()
        raise _varies(runs[tuple(specs(splits))], again)

    def _check_plain(self) -> None:
        self._progress("plain, again")
        if self._differs(again := self._run([], {})[0]):
            raise _varies(self.plain, again)

    def _differs(self, run: ClientResult) -> bool:
        return run.status != self.plain.status or (run.stdout != self.plain.stdout and not self._status_only)

    def _run(self, faults: Sequence[str], bodies: dict[int, FramedBody]) -> tuple[ClientResult, StubServer]:
        def observe(reply: Reply, number: int) -> Reply:
            return replace(reply, beats=_noted(reply.beats, bodies.setdefault(number, FramedBody("", []))))

        with StubServer([self.file], speed=0, faults=faults, observe=observe) as stub:
            run = _run_command(self._child, stub.url, self._timeout)
        address = stub.url.removeprefix("http://").encode()  # each run has a port of its own
        return replace(run, stdout=run.stdout.replace(address, b"127.0.0.1:PORT")), stub

    def _why_nothing_to_shake(self) -> str:
        if self.plain.status is None:
            return f"the command was still running after {self._timeout:g} s with the plain replies; see --timeout"
        if self._problems:
            return f"the command got no reply: {self._problems[0]}"
        said = self.plain.complaint and f' after "{self.plain.complaint}"'
        return (
            f"no request came, and the command exited with {self.plain.status}{said}; "
            "give it {url}, or name its base URL's variable with --env"
        )


def _run_command(child: Child, url: str, timeout: float) -> ClientResult:
    # Files rather than pipes, which a grandchild could hold open.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        process = child.start(url, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True)
        status = None
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(timeout)
        finally:
            if status is None:
                with suppress(OSError, AttributeError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.wait()
        stdout.seek(0)
        stderr.seek(0)
        return ClientResult(status, stdout.read(), stderr.read())
