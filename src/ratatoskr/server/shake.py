"""`shake`: find the legal framing of a reply that breaks a client.

A framing is another legal way to send the same replies, such as one byte a write, and is spelled as `--fault` specs.
A correct client reads them all alike. `Shaker` runs the command against the plain replies, then against each framing,
and narrows a failure down to the fewest splits that still cause it.
"""

import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsondiff import common_prefix_length
from ratatoskr.core.narrowing import narrowed
from ratatoskr.core.records import header_value
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.units import counted
from ratatoskr.core.wire.beats import Beat, ReplyHead, Wait, Write
from ratatoskr.core.wire.faults import Injector, parse_faults
from ratatoskr.server.proxy.child import Child
from ratatoskr.server.stub.replies import Reply
from ratatoskr.server.stub.server import StubServer

Split: TypeAlias = tuple[int, int]  # a request's number, and how many bytes of its reply come before the split

_MOST_SPLITS = 24  # each one makes the server pause
_MOST_SINGLE_BYTES = 200_000
_CONTINUATION_BYTE = re.compile(rb"[\x80-\xbf]")
_INSIDE_CRLF = re.compile(rb"(?<=\r)\n")
_LINE = re.compile(rb"([^\r\n]{2,})(?:\r\n|\r|\n)?")
_REFRAMINGS = {
    "crlf": "CRLF line ends",
    "comments": "keep-alive comments",
    "multiline": "data on two lines",
    "nospace": "no space after the colon",
}

# With no gap at all, whether a client reads two events together would be a matter of luck.
_GAP_SECONDS, _GAPS_PER_REPLY = 0.002, 250
_CONFIRMATIONS = 4
_SHOWN_BEFORE, _SHOWN = 30, 80
_ERROR_LINE = re.compile(r"[\w.]*(?:Error|Exception)\b|panic")

_BYTES_AROUND = 24


class FramedBody(Struct):
    """A reply's body, as the writes in which the stub sent it."""

    content_type: str
    writes: list[bytes]

    def with_faults(self, specs: Sequence[str]) -> bytes:
        injector = Injector(parse_faults(specs), self.content_type)
        steps = injector.feed(b"".join(self.writes)) + injector.close()
        return b"".join(step.data for step in steps if isinstance(step, Write))


class Framing(Struct):
    name: str
    base: list[str] = []  # the faults that are not splits
    splits: Sequence[Split] = ()
    why_skipped: str = ""  # set if it would change nothing in these replies


def framings(bodies: Mapping[int, FramedBody]) -> Iterator[Framing]:
    """Every framing to try. `bodies` are the plain replies, by request number."""
    plain = {number: body.with_faults([]) for number, body in bodies.items()}
    yield _splitting("a split inside an event", [], _splits_in_lines(plain), "there are no lines")
    yield _splitting(
        "a split inside a UTF-8 character", [], _splits_at(_CONTINUATION_BYTE, plain), "every byte is ASCII"
    )
    every_byte = [(number, at) for number, body in plain.items() for at in range(1, len(body))[:_MOST_SINGLE_BYTES]]
    yield Framing("one byte a write", [], every_byte, "" if every_byte else "there is no body")
    several = any(len(body.writes) > 1 for body in bodies.values())
    yield Framing("events merged into one write", ["merge"], why_skipped="" if several else "there is only one write")
    for spec, name in _REFRAMINGS.items():
        changed = {number: body.with_faults([spec]) for number, body in bodies.items()}
        yield Framing(name, [spec], why_skipped="it changes no byte" if changed == plain else "")
        if spec == "crlf":
            base = [] if changed == plain else [spec]
            yield _splitting("a split inside a CRLF", base, _splits_at(_INSIDE_CRLF, changed), "there are no line ends")


def split_specs(splits: Sequence[Split], *, name_requests: bool) -> list[str]:
    specs = []
    for number, run in _consecutive(splits):
        # A few are spelled one by one, because only then does the server pause at each.
        places = [f"{run[0]}-{run[-1]}"] if len(run) > 4 else map(str, run)
        specs += [f"split@byte:{place}{f',request={number}' if name_requests else ''}" for place in places]
    return specs


def _consecutive(splits: Sequence[Split]) -> list[tuple[int, list[int]]]:
    """The splits in runs of neighbouring bytes, each with the number of its request."""
    runs: list[tuple[int, list[int]]] = []
    for number, at in splits:
        if runs and (runs[-1][0], runs[-1][1][-1] + 1) == (number, at):
            runs[-1][1].append(at)
        else:
            runs.append((number, [at]))
    return runs


def _splitting(name: str, base: list[str], splits: list[Split], if_none: str) -> Framing:
    if len(splits) > _MOST_SPLITS:  # the first few, and a spread of the rest
        half = _MOST_SPLITS // 2
        rest = splits[half:]
        splits = splits[:half] + [rest[index * (len(rest) - 1) // (half - 1)] for index in range(half)]
    return Framing(name, base, splits, "" if splits else if_none)


def _splits_at(pattern: re.Pattern[bytes], bodies: Mapping[int, bytes]) -> list[Split]:
    return [(number, match.start()) for number, body in bodies.items() for match in pattern.finditer(body)]


def _splits_in_lines(bodies: Mapping[int, bytes]) -> list[Split]:
    """A split in the middle of each line, and one after it. In SSE that is just before an event's blank line."""
    splits = []
    for number, body in bodies.items():
        for line in _LINE.finditer(body):
            middle = (line.start() + line.end(1)) // 2
            while body[middle] & 0xC0 == 0x80 and middle > line.start():  # that is another framing's job
                middle -= 1
            splits += [(number, at) for at in (middle, line.end()) if 0 < at < len(body)]
    return list(dict.fromkeys(splits))


class ClientResult(Struct):
    status: int | None  # None if it had to be stopped
    stdout: bytes
    stderr: bytes

    @property
    def error_line(self) -> str:
        """The line of stderr that is likeliest to say what went wrong."""
        lines = self.stderr.decode(errors="replace").strip().splitlines()
        return safe_line(([line for line in lines if _ERROR_LINE.match(line)] or lines or [""])[-1], 160)

    def beside(self, other: "ClientResult") -> list[str]:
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


def _varies_by_itself(first: ClientResult, second: ClientResult) -> RatatoskrError:
    """The command gave two results for the same bytes, so a difference under a framing would prove nothing."""
    one, other = first.beside(second)
    hint = "; --status-only ignores the output" if first.status == second.status else ""
    return RatatoskrError(f"the command's result varies by itself: the same replies gave {one}, then {other}{hint}")


def _collected(beats: Iterable[Beat], body: FramedBody) -> Iterator[Beat]:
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
            raise RatatoskrError(
                f"shake reads FILE afresh for each run, so it must be a file, and {file} is not; "
                "save it to a file first"
            )
        self.file, self._child = file, child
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
            yield f"the command fails with the plain replies too: {self.plain.error_line or 'nothing on stderr'}"
        elif not self.plain.stdout and not self._status_only:
            yield "the command prints nothing, so only its exit status can show a difference"

    def verdicts(self) -> Iterator[Verdict]:
        failed: list[Verdict] = []
        for framing in framings(self.bodies):
            if framing.why_skipped:
                yield Verdict(framing, framing.why_skipped)
            elif framing.base and any(verdict.faults == framing.base for verdict in failed):
                yield Verdict(framing, "it would fail as the one above does")
            else:
                verdict = self._try(framing, failed)
                if verdict.failure:
                    failed.append(verdict)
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
        raise _varies_by_itself(runs[tuple(specs(splits))], again)

    def _check_plain(self) -> None:
        self._progress("plain, again")
        if self._differs(again := self._run([], {})[0]):
            raise _varies_by_itself(self.plain, again)

    def _differs(self, run: ClientResult) -> bool:
        return run.status != self.plain.status or (run.stdout != self.plain.stdout and not self._status_only)

    def _run(self, faults: Sequence[str], bodies: dict[int, FramedBody]) -> tuple[ClientResult, StubServer]:
        def observe(reply: Reply, number: int) -> Reply:
            return replace(reply, beats=_collected(reply.beats, bodies.setdefault(number, FramedBody("", []))))

        with StubServer([self.file], speed=0, faults=faults, observe=observe) as stub:
            run = _run_command(self._child, stub.url, self._timeout)
        address = stub.url.removeprefix("http://").encode()  # each run has a port of its own
        return replace(run, stdout=run.stdout.replace(address, b"127.0.0.1:PORT")), stub

    def _why_nothing_to_shake(self) -> str:
        if self.plain.status is None:
            return f"the command was still running after {self._timeout:g} s with the plain replies; see --timeout"
        if self._problems:
            return f"the command got no reply: {self._problems[0]}"
        said = self.plain.error_line and f' after "{self.plain.error_line}"'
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


def report(shaker: Shaker, verdicts: list[Verdict]) -> Iterator[str]:
    """Each distinct failure, with the `serve` line that shows it, and then a count."""
    reported = []
    for verdict in verdicts:
        if verdict.failure is None or verdict.faults in reported:
            continue
        reported.append(verdict.faults)
        yield from ("", f"With {verdict.framing.name}:")
        for number, at in verdict.splits[:1]:
            body = shaker.bodies[number].with_faults(verdict.framing.base)
            before, after = _escaped(body[:at][-_BYTES_AROUND:]), _escaped(body[at : at + _BYTES_AROUND])
            more = f" (the first of {len(verdict.splits):,})" if len(verdict.splits) > 1 else ""
            yield f"  split   {before} ┃ {after}{more}"
        plain, shaken = shaker.plain.beside(verdict.failure)
        yield from (f"  plain   {plain}", f"  shaken  {shaken}")
        if verdict.failure.error_line not in ("", shaker.plain.error_line):
            yield f"  stderr  {verdict.failure.error_line}"
        faults = [word for fault in verdict.faults for word in ("--fault", fault)]
        yield f"  {shlex.join(['ratatoskr', 'serve', shaker.file, '--speed', '0', *faults])}"
    tried = counted(sum(not verdict.skipped for verdict in verdicts), "framing")
    failed = sum(verdict.failure is not None for verdict in verdicts)
    yield from ("", f"{failed} of {tried} changed the result." if failed else f"The same result under {tried}.")


def _escaped(data: bytes) -> str:
    return data.decode("latin-1").encode("unicode_escape").decode()
