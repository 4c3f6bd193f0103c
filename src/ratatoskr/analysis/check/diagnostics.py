"""Findings laid out like a compiler's messages."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Hashable, Iterator

from rich.cells import cell_len

from ratatoskr.analysis.check.answer import in_one_sentence, what_happened
from ratatoskr.analysis.check.catalogue import catalogue, kind_of
from ratatoskr.analysis.check.causes import causes_of
from ratatoskr.analysis.check.excerpt import ExcerptLine, excerpt, source_excerpt
from ratatoskr.analysis.check.findings import BETWEEN_EVENTS, Finding, describe_event
from ratatoskr.analysis.check.sources import source_of
from ratatoskr.analysis.check.verdict import Coverage, coverage
from ratatoskr.core import units
from ratatoskr.core.printing import Terminal
from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.context import describe_origin
from ratatoskr.timeline.sections import count_of
from ratatoskr.timeline.sources import describe_source
from ratatoskr.timeline.timeline import Timeline

_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
_TURNS_LISTED = 8
_LONGEST_PATH = 400


def diagnostics(timeline: Timeline, findings: list[Finding], out: Terminal, *, ignored: int = 0) -> Iterator[str]:
    """Yield the lines of `check`: the answer in a sentence, a message for each finding, and then a summary.

    `findings` come from `as_one_answer`. Those that are alike are shown once, across turns.
    """
    is_wrong = bool(findings) and findings[0].severity != "note"
    opening = [in_one_sentence(findings[0])] if is_wrong else list(what_happened(timeline))
    for sentence in opening:
        yield from (out.paint(line, bold=is_wrong) for line in _wrapped(sentence, out.width))
    if opening:
        yield ""
    groups = alike(findings)
    for group in groups:
        relations = _relations(findings, group, groups)
        if is_wrong and group is groups[0]:
            relations["see"] = _command_that_shows(timeline, group[0])
        yield from _message(timeline, group, relations, out)
        yield ""
    if findings and findings[0].code in catalogue():  # another package's dialect may have codes of its own
        yield f"For what a code means, with an example: ratatoskr check --explain {findings[0].code}"
    yield from _summary(timeline, Counter(group[0].severity for group in groups), out, ignored)


def alike(findings: list[Finding]) -> list[list[Finding]]:
    """Group the findings that a reader would take for the same."""
    groups: dict[Hashable, list[Finding]] = {}
    for finding in findings:
        because = None if finding.caused_by is None else findings[finding.caused_by].code
        key = finding.code, finding.severity, finding.cause, finding.source, because
        groups.setdefault(key, []).append(finding)
    return list(groups.values())


def in_brief(finding: Finding) -> str:
    where = "" if finding.turn is None else f" in turn {finding.turn}"
    return f"{finding.severity}[{finding.code}]{where}: {finding.message}"


def _relations(findings: list[Finding], group: list[Finding], groups: list[list[Finding]]) -> dict[str, str]:
    """Return the words for what explains a finding or, if nothing does, for what followed from it."""
    if (index := group[0].caused_by) is not None:
        return {"cause": f"It follows from {findings[index].code} in turn {findings[index].turn}."}
    followers = (first for first, *_ in groups if any(findings[at] is group[0] for at in causes_of(findings, first)))
    steps = [f"{one.title} ({one.code}, turn {one.turn})" for one in followers]
    return {"then": "; ".join(steps)}


def _command_that_shows(timeline: Timeline, finding: Finding) -> str:
    """A finding with a repair already ends with the command that tests it."""
    file = shlex.quote(safe_line(timeline.reader.name))
    if kind_of(finding.code).group == "program":
        return f"\nratatoskr show {file} --program"
    if finding.turn is None or (finding.blame and finding.blame.repair):
        return ""
    is_in_the_request = finding.blame and finding.position == timeline.turns[finding.turn].position
    return f"\nratatoskr {'context' if is_in_the_request else 'show'} {file} --turn {finding.turn}"


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_on_hyphens=False)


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


def _message(timeline: Timeline, group: list[Finding], relations: dict[str, str], out: Terminal) -> Iterator[str]:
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
    yield f"{margin}{arrow} {_place(timeline, finding)}"
    yield from quoted(excerpt(timeline, finding, width), number)
    notes = {
        "seen": finding.evidence,
        "from": _origin(timeline, finding),
        "count": _repeats(group),
        "cause": finding.cause,
        "then": "",
        "try": finding.advice,
    }
    for label, text in (notes | relations).items():
        prose, *commands = text.split("\n")  # a command stays on one line, to be copied
        lines = _wrapped(prose, out.width - len(margin) - 10) + commands
        for index, words in enumerate(lines):
            lead = " " * 8 if index else f"{out.paint('=', 'blue')} {out.paint(f'{label}:'.ljust(6), bold=True)}"
            yield f"{margin} {lead} {words}"


def _place(timeline: Timeline, finding: Finding) -> str:
    words = [safe_line(timeline.reader.name)]
    if finding.turn is not None:
        words.append(f"turn {finding.turn}")
    if finding.stream not in (None, finding.turn):
        words.append(f"stream {finding.stream}")
    words.append(describe_event(timeline, finding))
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
    turns = list(dict.fromkeys(turn for finding in group for turn in finding.turns))
    if len(turns) < 2:
        return f"{total:,} times; this is the first" if total > 1 else ""
    return f"{total:,} times, in {_turns(turns)}; this is the first"


def _turns(numbers: list[int]) -> str:
    more = f" and {len(numbers) - _TURNS_LISTED:,} more" if len(numbers) > _TURNS_LISTED else ""
    return f"{units.plural(len(numbers), 'turn')} {', '.join(map(str, numbers[:_TURNS_LISTED]))}{more}"
