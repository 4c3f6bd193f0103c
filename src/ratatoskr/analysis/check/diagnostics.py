"""Findings laid out like a compiler's messages."""

import textwrap
from collections import Counter
from collections.abc import Iterator

from rich.cells import cell_len

from ratatoskr.analysis.check.excerpt import excerpt
from ratatoskr.analysis.check.findings import BETWEEN_EVENTS, Report
from ratatoskr.analysis.check.verdict import coverage
from ratatoskr.core import units
from ratatoskr.core.printing import Terminal
from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.context import origin_view
from ratatoskr.timeline.timeline import Timeline

_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
_TURNS_LISTED = 8


def diagnostics(timeline: Timeline, reports: list[Report], out: Terminal, *, ignored: int = 0) -> Iterator[str]:
    """Yield the lines of `check`: a message for each finding, once across turns, and then a summary."""
    alike: dict[tuple[str, str, str], list[Report]] = {}
    for report in reports:
        alike.setdefault((report.code, report.severity, report.cause), []).append(report)
    for group in alike.values():
        yield from _message(timeline, group, out)
        yield ""
    tally = Counter(severity for _, severity, _ in alike)
    counts = [out.paint(units.counted(tally[name], name), _COLOURS[name]) for name in _COLOURS if tally[name]]
    read = coverage(timeline)
    is_understood = bool(read.dialects) and not (read.generic or read.empty)
    clean = out.paint("no findings", "green") if is_understood else out.paint("not fully checked", "yellow")
    scope = f"{units.counted(len(timeline.turns), 'turn')} and {units.counted(len(timeline.events), 'event')}"
    verdict = f"{', '.join(counts) or clean}{' in' if counts or is_understood else ':'} {scope}"
    is_timed = any(stream.first_byte_t is not None for stream in timeline.streams.values())
    remarks = [
        ", ".join(f"{count:,} read as {safe_line(name)}" for name, count in read.dialects.items()),
        f"{ignored:,} ignored" * bool(ignored),
        "still being recorded" * (timeline.reader.state == "open"),
        "no arrival times, so timing was not checked" * (bool(timeline.events) and not is_timed),
    ]
    if read.generic:
        yield f"no dialect knows the reply in {_turns(read.generic)}, so only its framing and timing were checked"
        yield "  `ratatoskr profile new --from FILE` writes a profile for it"
    if read.empty:
        yield f"the reply in {_turns(read.empty)} holds no events, so there was nothing in it to check"
    yield "; ".join(filter(None, [verdict, *remarks]))


def _message(timeline: Timeline, group: list[Report], out: Terminal) -> Iterator[str]:
    report = group[0]
    colour = _COLOURS[report.severity]
    is_after_event = timeline.kinds[report.position] in BETWEEN_EVENTS
    number = "" if report.event is None or is_after_event else str(report.event)
    margin = " " * max(len(number), 2)
    bar = out.paint(" |", "blue")
    yield out.paint(f"{report.severity}[{report.code}]", colour, bold=True) + out.paint(f": {report.title}", bold=True)
    yield f"{margin}{out.paint('-->', 'blue')} {_place(timeline, report, is_after_event)}"
    for index, line in enumerate(excerpt(timeline, report, out.width - len(margin) - 3)):
        yield f"{out.paint((number if index == 0 else '').rjust(len(margin)), 'blue')}{bar} {line.text}"
        if line.marked:
            start, end = line.marked
            carets = "^" * max(cell_len(line.text[start:end]), 1)
            yield f"{margin}{bar} {' ' * cell_len(line.text[:start])}{out.paint(carets, colour, bold=True)}"
    notes = {
        "seen": report.evidence,
        "from": _origin(timeline, report),
        "count": _repeats(group),
        "cause": report.cause,
        "try": report.advice,
    }
    for label, text in notes.items():
        prose, *commands = text.split("\n")  # a command stays on one line, to be copied
        lines = textwrap.wrap(prose, out.width - len(margin) - 10, break_on_hyphens=False) + commands
        for index, words in enumerate(lines):
            lead = " " * 8 if index else f"{out.paint('=', 'blue')} {out.paint(f'{label}:'.ljust(6), bold=True)}"
            yield f"{margin} {lead} {words}"


def _place(timeline: Timeline, report: Report, is_after_event: bool) -> str:
    t = timeline.time(report.position)
    where = [
        None if report.turn is None else f"turn {report.turn}",
        None if report.stream in (None, report.turn) else f"stream {report.stream}",
        None if report.event is None else f"{'after ' * is_after_event}event {report.event}",
        None if t is None else f"at {t / 1e6:.3f}s",
        f"request {safe_line(report.blame.pointer, 120)}".rstrip() if report.blame else None,
    ]
    return ", ".join(filter(None, [safe_line(timeline.reader.name), *where]))


def _origin(timeline: Timeline, report: Report) -> str:
    if not (report.blame and report.blame.origin):
        return ""
    origin = origin_view(timeline, report.blame.origin)
    if origin.event is not None:
        return f"turn {origin.turn}, event {origin.event}"
    return f"the {'reply' if report.blame.origin.streamed else 'request'} of turn {origin.turn}"


def _repeats(group: list[Report]) -> str:
    total = sum(report.count for report in group)
    turns = list(dict.fromkeys(report.turn for report in group if report.turn is not None))
    if len(turns) < 2:
        return f"{total:,} times; this is the first" if total > 1 else ""
    return f"{total:,} times, in {_turns(turns)}; this is the first"


def _turns(numbers: list[int]) -> str:
    more = f" and {len(numbers) - _TURNS_LISTED:,} more" if len(numbers) > _TURNS_LISTED else ""
    return f"turn{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_TURNS_LISTED]))}{more}"
