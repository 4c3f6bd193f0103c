"""Run a client against each legal framing of a recording, and narrow a failure to the smallest split."""

import os
import re
import signal
import subprocess
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.errors import RatatoskrError
from ratatoskr.recording.records import header_value
from ratatoskr.safetext import safe_line
from ratatoskr.shake.framings import FramedBody, Framing, Split, framings, split_specs
from ratatoskr.stub.replies import Beat, Data, Reply, ReplyHead
from ratatoskr.stub.server import StubServer
from ratatoskr.wire.faults import Wait

Invocation: TypeAlias = Callable[[str], tuple[list[str], dict[str, str]]]  # from a URL, arguments and environment

# With no gap at all, whether a client reads two events together would be a matter of luck.
_GAP_SECONDS, _GAPS_PER_REPLY = 0.002, 250
_CONFIRMATIONS = 4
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


class Verdict(Struct):
    framing: Framing
    skipped: str = ""
    failure: ClientResult | None = None
    faults: list[str] = []  # the fewest that were seen to cause it
    splits: Sequence[Split] = ()


class Varies(RatatoskrError):
    """The same bytes gave two results, so a difference would prove nothing."""

    def __init__(self, first: ClientResult, second: ClientResult) -> None:
        super().__init__("the command's result varies by itself")
        self.runs = first, second


class _WatchedStub(StubServer):
    def __init__(self, file: str, faults: Sequence[str]) -> None:
        super().__init__([file], speed=0, faults=faults)
        self.bodies: dict[int, FramedBody] = {}

    def _observed(self, reply: Reply, number: int) -> Reply:
        return replace(reply, beats=self._noted(reply.beats, self.bodies.setdefault(number, FramedBody("", []))))

    @staticmethod
    def _noted(beats: Iterable[Beat], body: FramedBody) -> Iterator[Beat]:
        for beat in beats:
            if isinstance(beat, ReplyHead):
                body.content_type = header_value(beat.headers, "content-type")
            elif isinstance(beat, Data):
                if 0 < len(body.writes) <= _GAPS_PER_REPLY:
                    yield Wait(_GAP_SECONDS)
                body.writes.append(beat.data)
            yield beat


class Shaker:
    def __init__(
        self,
        file: str,
        invocation: Invocation,
        *,
        timeout: float,
        status_only: bool = False,
        progress: Callable[[str], None] = lambda text: None,
    ) -> None:
        self._file, self._invocation = file, invocation
        self._timeout, self._status_only, self._progress = timeout, status_only, progress
        self._progress("plain")
        self.plain, stub = self._run([])
        self.bodies, self.problems, self._requests = stub.bodies, stub.problems, len(stub.requests)
        if not self._requests or not self.bodies or self.plain.status is None:
            raise RatatoskrError(self._why_nothing_to_shake())
        self._check_plain()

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
                runs[key] = self._run(key)[0]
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
            if self._differs(again := self._run(specs(splits))[0]):
                return Verdict(framing, "", again, specs(splits), splits)
            self._check_plain()
        raise Varies(runs[tuple(specs(splits))], again)

    def _check_plain(self) -> None:
        self._progress("plain, again")
        if self._differs(again := self._run([])[0]):
            raise Varies(self.plain, again)

    def _differs(self, run: ClientResult) -> bool:
        return run.status != self.plain.status or (run.stdout != self.plain.stdout and not self._status_only)

    def _run(self, faults: Sequence[str]) -> tuple[ClientResult, _WatchedStub]:
        with _WatchedStub(self._file, faults) as stub:
            run = _run_command(*self._invocation(stub.url), self._timeout)
        address = stub.url.removeprefix("http://").encode()  # each run has a port of its own
        return replace(run, stdout=run.stdout.replace(address, b"127.0.0.1:PORT")), stub

    def _why_nothing_to_shake(self) -> str:
        if self.plain.status is None:
            return f"the command was still running after {self._timeout:g} s with the plain replies; see --timeout"
        if self.problems:
            return f"the command got no reply: {self.problems[0]}"
        said = self.plain.complaint and f' after "{self.plain.complaint}"'
        return (
            f"no request came, and the command exited with {self.plain.status}{said}; "
            "give it {url}, or name its base URL's variable with --env"
        )


def narrowed(splits: Sequence[Split], fails: Callable[[Sequence[Split]], bool]) -> Sequence[Split]:
    """The shortest run of `splits`, all of which fail together, that ends where failure first becomes possible."""
    if len(splits) < 2:
        return splits
    end = bisect_left(range(len(splits)), True, 1, key=lambda size: fails(splits[:size]))
    if fails(splits[end - 1 : end]):
        return splits[end - 1 : end]
    size = bisect_left(range(end), True, 2, key=lambda size: fails(splits[end - size : end]))
    return splits[end - size : end]


def _run_command(arguments: list[str], environment: dict[str, str], timeout: float) -> ClientResult:
    # Files rather than pipes, which a grandchild could hold open.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            process = subprocess.Popen(
                arguments,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        except OSError as error:
            raise RatatoskrError(f"cannot run {arguments[0]}: {error.strerror or error}") from None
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
