"""Find where a run's prompts and tools are written, as records for its recording.

Call this only for a run that has just been made here. It reads the files that the run's frames name.
"""

import re
import time
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from ratatoskr.analysis.sources.project import project_file, project_files, read_source
from ratatoskr.analysis.sources.stretches import Line, Quote, SourceFile, TextSearch
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Frame, SourcePlace
from ratatoskr.dialects.elements import Element, tool_of
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.request import Origin, TurnRequest
from ratatoskr.timeline.timeline import Timeline

_MOST_SECONDS = 2.0
_MOST_CHARACTERS_READ = 64 * MIB
# These three limits hold for tools, for system texts and for users' texts, each on their own.
_MOST_TEXTS = 300
_MOST_CHARACTERS = 200_000
_LONGEST_TEXT = 50_000
_MOST_VERSIONS = 4  # of one text. Later ones usually differ in a clock, and the places of these fit them too

_WEIGHT_IF_IT_RAN, _WEIGHT_OF_A_COPY = 1.25, 0.3
_HOLDS_COPIES = re.compile(r"(?i)(.*[/._-])?(tests?|specs?|fixtures?|docs?|examples?|evals?)[/._-].*|.*\.(json\w*|csv)")

# The ways to define a tool called NAME, from the most telling to the least.
_DEFINITIONS = (
    r"\b(?:def|function|func|fn|fun) NAME\b",
    r"""\bNAME["']?\s*[:=]\s*[\w.]*[tT]ool[\w.]*\(|[tT]ool\(\s*["'`]NAME["'`]""",
    r"""\b[nN]ame["']?\s*(?:: str )?[:=]\s*["'`]?NAME(?:["'`]|$)""",
)
_SPEAKS_OF_TOOLS = re.compile(r'[Tt]ool|"function"')  # elsewhere, a function of that name may be a namesake
_NAME_REACH = 15  # lines between a tool's name and its description
_QUOTED_OF_A_DESCRIPTION = 80
_LONGEST_LINE = 400
_LAST_WORD = re.compile(r"[!-~]+\Z")


class _Wanted(NamedTuple):
    """A prompt, or a tool with its description as `text`, and the first request that held it."""

    text: str
    tool: str
    stream: int
    pointer: str


def find_sources(timeline: Timeline, root: Path, t: int | None) -> list[SourcePlace]:
    """Search the project in `root`. `t` is the time that the records get."""
    wanted, frames = list(_wanted(timeline)), _own_frames(timeline)
    places = list(_lines_of([frame for frame in frames if not frame.text], root, t))
    if not wanted:
        return places
    search = TextSearch([item.text for item in wanted])
    named: dict[str, list[SourceFile]] = {item.tool: [] for item in wanted if _has_only_a_name(item)}
    deadline = time.monotonic() + _MOST_SECONDS
    for file in _files(timeline, root, ran=list(dict.fromkeys(frame.file for frame in frames))):
        for text in search.texts_in(file):
            if time.monotonic() < deadline:
                search.compare(text, file)
        if named and _SPEAKS_OF_TOOLS.search(file.text):
            for name, files in named.items():
                if name in file.text:
                    files.append(file)
        if time.monotonic() > deadline:
            break
    for item in wanted:
        quotes = search.quotes(item.text)
        if item.tool:
            line = _named_in(named[item.tool], item.tool) if _has_only_a_name(item) else _described(item.tool, quotes)
            quotes = [Quote(item.text[:_QUOTED_OF_A_DESCRIPTION], line)] if line else []
        places += [_place(item, quote, t) for quote in quotes]
    return places


def _place(item: _Wanted, quote: Quote, t: int | None) -> SourcePlace:
    return SourcePlace(
        t,
        file=quote.line.file.name,
        line=quote.line.number,
        text=_shortened(quote.line.text),
        quote=quote.text,
        stream=item.stream,
        pointer=item.pointer,
        tool=item.tool,
    )


def _shortened(line: str) -> str:
    """A line is not cut inside a word, because half of a key would not be recognised and masked."""
    return line if len(line) <= _LONGEST_LINE else f"{_LAST_WORD.sub('', line[:_LONGEST_LINE])}…"


# What to look for, and where.


def _wanted(timeline: Timeline) -> Iterator[_Wanted]:
    """Yield each prompt and tool once. A request's body is read only if it holds a new one."""
    seen: set[int] = set()
    versions: Counter[tuple[Origin, str]] = Counter()
    counts, sizes = Counter[str](), Counter[str]()
    for request in (turn.request for turn in timeline.turns):
        for change in request.changes:
            if change.state not in ("new", "changed"):
                continue
            digest = request.digest(change.index)
            if digest.meaning in seen or not _is_written_by_hand(digest):
                continue
            seen.add(digest.meaning)
            if change.was:
                versions[change.origin, digest.name] += 1
                if versions[change.origin, digest.name] >= _MOST_VERSIONS:
                    continue
            if counts[digest.kind] < _MOST_TEXTS and sizes[digest.kind] < _MOST_CHARACTERS:
                item = _wanted_of(request, request.element(change.index))
                counts[digest.kind] += 1
                sizes[digest.kind] += len(item.text)
                yield item


def _is_written_by_hand(digest: Digest) -> bool:
    return digest.kind in ("tool", "system", "text") and digest.role != "assistant" and not digest.vendor


def _wanted_of(request: TurnRequest, element: Element) -> _Wanted:
    tool = element.name if element.kind == "tool" else ""
    text = tool_of(element).description if tool else element.value
    return _Wanted(text[:_LONGEST_TEXT] if isinstance(text, str) else "", tool, request.stream.number, element.pointer)


def _own_frames(timeline: Timeline) -> list[Frame]:
    stacks = [turn.request.record.frames for turn in timeline.turns]
    stacks += [raised.frames for _, raised in timeline.program.exceptions]
    return list(dict.fromkeys(frame for stack in stacks for frame in stack if not frame.library))


def _files(timeline: Timeline, root: Path, *, ran: list[str]) -> Iterator[SourceFile]:
    started = timeline.reader.header.started
    written_before = datetime.fromisoformat(started).timestamp() if started else time.time()
    room = _MOST_CHARACTERS_READ
    for name in project_files(root, ran=ran, written_before=written_before):
        text = read_source(root / name)
        if (room := room - len(text)) < 0:
            return
        if name in ran:
            yield SourceFile(name, text, _WEIGHT_IF_IT_RAN)
        else:
            yield SourceFile(name, text, _WEIGHT_OF_A_COPY if _HOLDS_COPIES.fullmatch(name) else 1)


def _lines_of(frames: list[Frame], root: Path, t: int | None) -> Iterator[SourcePlace]:
    lines: dict[str, list[str]] = {}
    for frame in frames:
        if frame.file not in lines:
            path = project_file(root, frame.file)
            lines[frame.file] = read_source(path).split("\n") if path else []
        if 0 < frame.line <= len(lines[frame.file]):
            yield SourcePlace(t, frame.file, frame.line, text=_shortened(lines[frame.file][frame.line - 1]))


# A tool's definition.


def _has_only_a_name(item: _Wanted) -> bool:
    """A tool with a description is found by that, so that one from a dependency is not taken for a namesake here."""
    return bool(item.tool) and len(item.text.split()) < 2 and item.text.isascii()


def _described(name: str, quotes: list[Quote]) -> Line | None:
    """Return the line that names a tool beside its description, or else the description's first line."""
    if not quotes:
        return None
    file, number = quotes[0].line
    for form in _DEFINITIONS:
        near = [line for line in _definitions(file, name, form) if abs(line.number - number) <= _NAME_REACH]
        if near:
            return min(near, key=lambda line: abs(line.number - number))
    return quotes[0].line


def _named_in(files: list[SourceFile], name: str) -> Line | None:
    """Return the one line that defines a tool of this name, in the likeliest files that have any."""
    for weight in sorted({file.weight for file in files}, reverse=True):
        for form in _DEFINITIONS:
            if lines := [line for file in files if file.weight == weight for line in _definitions(file, name, form)]:
                return lines[0] if len(lines) == 1 else None
    return None


def _definitions(file: SourceFile, name: str, form: str) -> Iterator[Line]:
    pattern = re.compile(form.replace("NAME", re.escape(name)))
    for number, line in enumerate(file.lines, 1):
        if name in line and pattern.search(line, 0, _LONGEST_LINE):
            yield Line(file, number)
