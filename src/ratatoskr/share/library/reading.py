"""Read a recording for the index."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError, crash_site
from ratatoskr.core.records import Exit, Raised
from ratatoskr.dialects.hosts import host_of
from ratatoskr.recording.hiding import HidingReader
from ratatoskr.recording.importers.sources import open_source
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.share.export.selection import wall_clock
from ratatoskr.share.library.folders import is_importable
from ratatoskr.share.library.rows import ListedRecording, SearchedPart, searchable
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.timeline.opening import Progress, open_timeline
from ratatoskr.timeline.outcome import headline, last_words, outputs, status_of
from ratatoskr.timeline.program import Program
from ratatoskr.timeline.sections import (
    CallSection,
    PassageSection,
    ResultSection,
    TextSection,
    TurnSection,
    TurnSections,
    UnassembledSection,
)
from ratatoskr.timeline.system_prompts import SystemPrompts
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_MOST_ENTRIES, _MOST_TURNS = 10_000, 100
_WORST_FIRST = ("error", "cut", "cancelled", "streaming", "done")
_PROMPT_LENGTH = 200
_LAST_BLOCKS = 2  # the exit is followed only by a few notes and places


@contextmanager
def whole_timeline(path: Path, progress: Progress | None = None) -> Iterator[Timeline]:
    """Open all of a known file."""
    with _reader(path) as reader, open_timeline(reader, progress=progress) as timeline:
        yield timeline


def read_recording(
    path: Path, *, to_search: bool, progress: Progress | None = None
) -> tuple[ListedRecording, list[SearchedPart]]:
    """Unless it is `to_search`, only the start of a long recording is read, so that listing stays quick."""
    try:
        if to_search:
            with whole_timeline(path, progress) as timeline:
                return _listed(path, timeline, is_whole=True), list(_parts(timeline, path.stat().st_mtime))
        with _reader(path) as stored, HidingReader(stored) as reader:
            indexer = Indexer(reader)
            timeline = indexer.timeline
            while not indexer.caught_up and len(timeline) < _MOST_ENTRIES and len(timeline.turns) < _MOST_TURNS:
                indexer.advance(0.002)
            return _listed(path, timeline, is_whole=indexer.caught_up), []
    except (RatatoskrError, OSError) as error:
        why = str(error)
    except Exception as error:  # one file must not hide all the others
        why = f"{path} met a bug in Ratatoskr: {crash_site(error)}"
    return ListedRecording(str(path), status="unreadable", error=why), []


def _reader(path: Path) -> RecordingReader:
    """Import only files whose suffix says so. Some other file may have taken a recording's name since it was made."""
    return open_source(path) if is_importable(path) or path.suffix == ".json" else RecordingReader.open(path)


def _listed(path: Path, timeline: Timeline, *, is_whole: bool) -> ListedRecording:
    reader, last = timeline.reader, timeline.last
    turns = timeline.turns_without_plain_http()
    statuses = timeline.statuses() - (set() if is_whole else {"streaming"})
    row = ListedRecording(str(path), path.stat().st_size, reader.header.started, reader.header.origin)
    spend = Ledger(timeline).of_run(last)
    row.turns, row.tokens, row.cost, row.partial = spend.turns, spend.tokens, spend.cost, not is_whole
    row.unpriced, row.uncounted = spend.unpriced, spend.uncounted
    row.threads = sum(thread.is_conversation for thread in timeline.threads)
    program = timeline.program if is_whole or not timeline.program.start else _ending_of(reader, timeline.program)
    program_status, crash = status_of(program, sys.maxsize), program.crash_at(sys.maxsize)
    row.exception = headline(crash[1]) if crash else None
    if reader.has_writer:
        row.status = "recording"
    elif reader.damaged or reader.state == "died":
        row.status = "damaged" if reader.damaged else "unclosed"
    elif program_status not in (None, "done"):
        row.status = program_status
    else:
        row.status = next((status for status in _WORST_FIRST if status in statuses), program_status)
    if timeline.turns:
        row.url = (turns or timeline.turns)[0].request.url or None
        prompts = (turn.request.prompt for turn in timeline.turns)
        row.prompt = next((prompt[:_PROMPT_LENGTH] for prompt in prompts if prompt), None)
    return row


def _ending_of(reader: RecordingReader, begun: Program) -> Program:
    """Read how the program ended from the end of a long recording, without indexing what lies between."""
    program = Program(begun.start)
    with reader.reopened() as again:
        for number, record in enumerate(again.last_records(_LAST_BLOCKS)):
            if isinstance(record, Raised):
                program.exceptions.append((number, record))
            elif isinstance(record, Exit):
                program.exit.append((number, record))
    return program


def _parts(timeline: Timeline, modified: float) -> Iterator[SearchedPart]:
    """Yield the parts to search. Every turn has at least one, so that the filters can find it."""
    last = timeline.last

    def part(turn: Turn | None, kind: str, text: str, code: str | None = None) -> SearchedPart:
        request, asked = (turn.request.record, turn.request_at(last)) if turn else (None, None)
        began = wall_clock(timeline.reader.header, (request and request.t) or 0)
        models = dict.fromkeys(filter(None, [turn and turn.model_at(last), asked and asked.model]))
        host = searchable(request.url.partition("://")[2].partition("/")[0]) if request and host_of(request.url) else ""
        time, model = began.timestamp() if began else modified, searchable(" ".join(map(str, models)))
        return SearchedPart(
            turn=turn.number if turn else None,
            time=time,
            model=model,
            host=host,
            kind=searchable(kind),
            code=code,
            text=searchable(text),
        )

    prompts = SystemPrompts()
    for turn in timeline.turns:
        for section in TurnSections(timeline, turn, last):
            yield part(turn, section.kind, _text(timeline, section))
        # These come last, so that a turn which a filter alone has found is shown by its question.
        yield from (part(turn, "system", news.new_text) for news in prompts.news_in(turn, last) if news.new_text)
    for report in Checker(timeline).reports(last):
        turn_found = None if report.turn is None else timeline.turns[report.turn]
        yield part(turn_found, report.severity, f"[{report.code}] {report.message}", report.code)
    for position, _ in timeline.program.exceptions:
        yield part(timeline.turn_at(position), "exception", last_words(timeline, position))
    for turn_before, pieces in groupby(outputs(timeline, last), key=lambda piece: timeline.turn_at(piece[0])):
        yield part(turn_before, "output", "".join(output.text for _, output in pieces))


def _text(timeline: Timeline, section: TurnSection) -> str:
    match section:
        case TextSection(text=text):
            return text
        case PassageSection(part=passage):
            return passage.text.at(timeline.last)
        case CallSection(part=call):
            raw = call.arguments.at(timeline.last)
            # Nobody would search for the JSON escapes in arguments.
            return f"{section.name} {jsontext.display(jsontext.loads_or(raw, raw))}" if section.name else raw
        case ResultSection(result=result):
            return f"{section.name} {jsontext.display(result.result)}"
        case UnassembledSection(body=int(body)):
            return _raw_text(timeline, [body])
        case UnassembledSection(only_has_events=True):
            return _raw_text(timeline, section.events)
    return ""


def _raw_text(timeline: Timeline, positions: Iterable[int]) -> str:
    items = (timeline.entry(position).item for position in positions)
    return " ".join(item.text for item in items if item and b"\0" not in item.data)
