"""Findings laid out like a compiler's messages."""

import textwrap
from collections import Counter
from collections.abc import Iterator

from rich.cells import cell_len

from ratatoskr.analysis.check.excerpt import ExcerptLine, excerpt, source_excerpt
from ratatoskr.analysis.check.findings import BETWEEN_EVENTS, Finding
from ratatoskr.analysis.check.sources import source_of
from ratatoskr.analysis.check.verdict import Coverage, coverage
from ratatoskr.core import units
from ratatoskr.core.printing import Terminal
from ratatoskr.core.records import Frame
from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.context import describe_origin
from ratatoskr.timeline.sections import count_of
from ratatoskr.timeline.sources import describe_source
from ratatoskr.timeline.timeline import Timeline

_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
_TURNS_LISTED = 8
_LONGEST_PATH = 400


def diagnostics(timeline: Timeline, findings: list[Finding], out: Terminal, *, ignored: int = 0) -> Iterator[str]:
    """Yield the lines of `check`: a message for each finding, once across turns, and then a summary."""
    alike: dict[tuple[str, str, str, Frame | None], list[Finding]] = {}
    for finding in findings:
        alike.setdefault((finding.code, finding.severity, finding.cause, finding.source), []).append(finding)
    for group in alike.values():
        yield from _message(timeline, group, out)
        yield ""
    yield from _summary(timeline, Counter(severity for _, severity, *_ in alike), out, ignored)


def _summary(timeline: Timeline, tally: Counter[str], out: Terminal, ignored: int) -> Iterator[str]:
    read = coverage(timeline)
    if read.generic:
        yield f"no dialect knows the reply in {_turns(read.generic)}, so only its framing and timing were checked"
        yield "  `ratatoskr profile new --from FILE` writes a profile for it"
    if read.empty:
        yield f"the reply in {_turns(read.empty)} holds no events, so there was nothing in it to check"
    counts = [out.paint(units.counted(tally[name], name), _COLOURS[name]) for name in _COLOURS if tally[name]]
    scope = f"{count_of(timeline.turns, timeline.last)} and {units.counted(len(timeline.events), 'event')}"
    if counts:
        verdict = f"{', '.join(counts)} in {scope}"
    elif read.dialects and not (read.generic or read.empty):
        verdict = f"{out.paint('no findings', 'green')} in {scope}"
    else:
        verdict = f"{out.paint('not fully checked', 'yellow')}: {scope}"
    yield "; ".join([verdict, *_remarks(timeline, read, ignored)])


def _remarks(timeline: Timeline, read: Coverage, ignored: int) -> Iterator[str]:
    if read.dialects:
        yield ", ".join(f"{count:,} read as {safe_line(name)}" for name, count in read.dialects.items())
    if ignored:
        yield f"{ignored:,} ignored"
    if timeline.reader.state == "open":
        yield "still being recorded"
    if timeline.events and all(stream.first_byte_t is None for stream in timeline.streams.values()):
        yield "no arrival times, so timing was not checked"


def _message(timeline: Timeline, group: list[Finding], out: Terminal) -> Iterator[str]:
    finding = group[0]
    colour = _COLOURS[finding.severity]
    is_after_event = timeline.kinds[finding.position] in BETWEEN_EVENTS
    number = "" if finding.event is None or is_after_event else str(finding.event)
    source = source_of(timeline, finding)
    margin = " " * max(len(number), len(str(source.line)) if source else 0, 2)
    width, arrow, bar = out.width - len(margin) - 3, out.paint("-->", "blue"), out.paint(" |", "blue")

    def quoted(lines: list[ExcerptLine], number: str) -> Iterator[str]:
        for index, line in enumerate(lines):
            yield f"{out.paint((number if index == 0 else '').rjust(len(margin)), 'blue')}{bar} {line.text}"
            if line.marked:
                start, end = line.marked
                carets = "^" * max(cell_len(line.text[start:end]), 1)
                yield f"{margin}{bar} {' ' * cell_len(line.text[:start])}{out.paint(carets, colour, bold=True)}"

    yield out.paint(f"{finding.severity}[{finding.code}]", colour, bold=True) + out.paint(
        f": {finding.title}", bold=True
    )
    if source:
        yield f"{margin}{arrow} {safe_line(describe_source(source), _LONGEST_PATH)}"
        yield from quoted(source_excerpt(source, finding, width), str(source.line))
    yield f"{margin}{arrow} {_place(timeline, finding, is_after_event)}"
    yield from quoted(excerpt(timeline, finding, width), number)
    notes = {
        "seen": finding.evidence,
        "from": _origin(timeline, finding),
        "count": _repeats(group),
        "cause": finding.cause,
        "try": finding.advice,
    }
    for label, text in notes.items():
        prose, *commands = text.split("\n")  # a command stays on one line, to be copied
        lines = textwrap.wrap(prose, out.width - len(margin) - 10, break_on_hyphens=False) + commands
        for index, words in enumerate(lines):
            lead = " " * 8 if index else f"{out.paint('=', 'blue')} {out.paint(f'{label}:'.ljust(6), bold=True)}"
            yield f"{margin} {lead} {words}"


def _place(timeline: Timeline, finding: Finding, is_after_event: bool) -> str:
    words = [safe_line(timeline.reader.name)]
    if finding.turn is not None:
        words.append(f"turn {finding.turn}")
    if finding.stream not in (None, finding.turn):
        words.append(f"stream {finding.stream}")
    if finding.event is not None:
        words.append(f"after event {finding.event}" if is_after_event else f"event {finding.event}")
    if (time := timeline.time(finding.position)) is not None:
        words.append(f"at {time / 1e6:.3f}s")
    if finding.blame:
        words.append(f"request {safe_line(finding.blame.pointer, 120)}".rstrip())
    return ", ".join(filter(None, words))


def _origin(timeline: Timeline, finding: Finding) -> str:
    if not (finding.blame and finding.blame.origin):
        return ""
    return describe_origin(timeline, finding.blame.origin)


def _repeats(group: list[Finding]) -> str:
    total = sum(finding.count for finding in group)
    turns = list(dict.fromkeys(finding.turn for finding in group if finding.turn is not None))
    if len(turns) < 2:
        return f"{total:,} times; this is the first" if total > 1 else ""
    return f"{total:,} times, in {_turns(turns)}; this is the first"


def _turns(numbers: list[int]) -> str:
    more = f" and {len(numbers) - _TURNS_LISTED:,} more" if len(numbers) > _TURNS_LISTED else ""
    return f"{units.plural(len(numbers), 'turn')} {', '.join(map(str, numbers[:_TURNS_LISTED]))}{more}"
