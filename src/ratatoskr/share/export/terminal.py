"""Writes a recording as text for a terminal, for `show`, `context` and the MCP server."""

from collections.abc import Iterator
from itertools import islice
from textwrap import indent

from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.analysis.timing.overview import overview, rows_of, spend_in_words
from ratatoskr.core import jsontext, units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.printing import Terminal
from ratatoskr.core.safetext import safe, safe_line
from ratatoskr.timeline.context import (
    context_rows,
    describe_cache,
    describe_context,
    describe_origin,
    digest_in_row,
    label_of,
    preview,
    source_of_row,
)
from ratatoskr.timeline.describe import describe_exception, describe_exit, describe_request, turn_summary
from ratatoskr.timeline.outcome import Outcome, last_words, outcome_of, printed
from ratatoskr.timeline.request import Change, TurnRequest
from ratatoskr.timeline.sections import (
    CallSection,
    PassageSection,
    ResultSection,
    TextSection,
    TurnSections,
    UnassembledSection,
    thread_label,
    title_of,
)
from ratatoskr.timeline.sources import describe_source
from ratatoskr.timeline.system_prompts import SystemPrompts, SystemSection
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.tree import Branch
from ratatoskr.timeline.turn import Thread, Turn

_MOST_LINES = 300  # on a terminal
_SHOWN_EVENTS = 200
_SHOWN_CHARACTERS = 2000
_SHOWN_OF_A_PROMPT = 800  # characters, where room is short
_COLOURS = {"new": "green", "changed": "yellow", "moved": "yellow", "doubled": "yellow", "dropped": "red"}
_KEPT_SHOWN = 6  # at either end of a stretch of kept elements


class RunPrinter:
    """Makes what `show` prints of a run, a thread or a turn: a transcript, an overview or JSON."""

    def __init__(self, timeline: Timeline, position: int, turn: int | None = None, thread: int | None = None) -> None:
        self._timeline, self._position, self._ledger = timeline, position, Ledger(timeline)
        self._thread = None if thread is None else timeline.thread_numbered(thread)
        self._is_one_turn = turn is not None
        chosen = timeline.turns if turn is None else [timeline.turn_numbered(turn)]
        if self._thread:
            chosen = [candidate for candidate in chosen if candidate.lineage and candidate.thread is self._thread]
            if not chosen:
                raise RatatoskrError(
                    f"turn {turn} is not in thread {thread}; `show --overview` lists each thread's turns"
                )
        self.turns = [candidate for candidate in chosen if candidate.position <= position]

    def as_json(self) -> JsonObject:
        ledger, position = self._ledger, self._position
        threads = dict.fromkeys(turn.thread for turn in self.turns if turn.lineage.at(position))
        return {
            "turns": [ledger.turn_view(turn, position) for turn in self.turns],
            "threads": [
                ledger.thread_view(thread, position) for thread in sorted(threads, key=lambda thread: thread.number)
            ],
            "totals": ledger.of_turns(self.turns, position),
            "program": self._timeline.program.view(position),
        }

    def transcript(self, *, whole_prompts: bool = True) -> Iterator[str]:
        yield from transcript(self._timeline, self.turns, self._position, whole_prompts=whole_prompts)
        if outcome := self._outcome():
            yield from ("", safe_line(outcome.sentence))
            if detail := last_words(self._timeline, outcome.position):
                yield indent(safe(detail), "  ")

    def program(self) -> Iterator[str]:
        """Yield all that the program printed and raised, and how it ended."""
        program, position = self._timeline.program, self._position
        if program.view(position) is None:
            yield "this recording holds no program; `run` and `rerun` record one"
            return
        if program.start:
            yield safe_line(f"started in {program.start.folder}")
        for to, text in printed(self._timeline, position):
            yield safe(_labelled("output" if to == "both" else to, text.removesuffix("\n")))
        for _, raised in program.exceptions.upto(position):
            text = raised.traceback.rstrip() or describe_exception(raised)
            yield safe(_labelled("caught exception" if raised.caught else "uncaught exception", text))
        ending = program.exit.at(position)
        yield safe_line(f"the program {describe_exit(ending) if ending else 'had not ended'}")

    def _outcome(self) -> Outcome | None:
        """How the program failed, unless only other turns than the one that it was handling are shown."""
        outcome = outcome_of(self._timeline, self._position)
        is_narrowed = self._is_one_turn or self._thread is not None
        return None if outcome and is_narrowed and outcome.turn not in self.turns else outcome

    def overview(self, out: Terminal, most: int | None = None) -> Iterator[str]:
        whole = rows_of(self._timeline, self._position, self._thread)
        rows = [Branch(0, turn) for turn in self.turns] if self._is_one_turn else list(whole)
        yield from overview(self._ledger, rows[:most], self._position, out)
        if most and len(rows) > most:
            yield f"and {units.counted(len(rows) - most, 'more row')}"
        turns = [row.node for row in rows if not isinstance(row.node, Thread)]
        yield " · ".join(spend_in_words(self._ledger.of_turns(turns, self._position)))
        if outcome := self._outcome():
            yield out.paint(safe_line(outcome.sentence), "yellow" if outcome.status == "stopped" else "red")

    def bounded(self, out: Terminal) -> Iterator[str]:
        """Yield the transcript if it is short. Otherwise yield the overview, or the start of the only turn."""
        blocks = self.transcript(whole_prompts=False)
        lines = list(islice((line for block in blocks for line in block.split("\n")), _MOST_LINES + 1))
        if sum(len(line) // out.width + 1 for line in lines) <= _MOST_LINES:
            yield from lines
        elif len(self.turns) > 1:
            yield from self.overview(out, _MOST_LINES)
            yield out.paint("The transcript is long: pick with --turn N or --thread N, or pass --all.", dim=True)
        else:
            yield from "\n".join(lines[:_MOST_LINES])[: _MOST_LINES * out.width // 2].split("\n")
            yield out.paint("Cut short here: pass --all, or pipe it.", dim=True)


def transcript(timeline: Timeline, turns: list[Turn], position: int, *, whole_prompts: bool = True) -> Iterator[str]:
    """Yield the lines that `show` prints: these turns as they stood at `position`."""
    if not turns:
        yield "no turns"
    prompts = SystemPrompts()
    for turn in turns:
        if turn is not turns[0]:
            yield ""
        yield _heading(timeline, turn, position)
        for section in prompts.news_in(turn, position):
            yield safe(_labelled(section.kind, section.text if whole_prompts else _start_of_prompt(section, turn)))
        yield from map(safe, _turn(timeline, turn, position))


def _heading(timeline: Timeline, turn: Turn, position: int) -> str:
    request = turn.request.record
    thread = thread_label(timeline, turn, position)
    title = [f"turn {turn.number}", thread, *title_of(turn, position), request.method and describe_request(request)]
    return safe_line(" · ".join(filter(None, title)))


def _start_of_prompt(section: SystemSection, turn: Turn) -> str:
    if len(section.text) <= 2 * _SHOWN_OF_A_PROMPT:
        return section.text
    rest = units.counted(len(section.text) - _SHOWN_OF_A_PROMPT, "more character")
    command = f"ratatoskr context FILE --turn {turn.number} --system"
    return f"{section.text[:_SHOWN_OF_A_PROMPT]}…\n(and {rest}; `{command}` prints the whole prompt)"


def _turn(timeline: Timeline, turn: Turn, position: int) -> Iterator[str]:
    for section in TurnSections(timeline, turn, position):
        match section:
            case TextSection(text=text):
                yield _labelled(section.kind, text)
            case PassageSection(part=passage):
                yield _labelled(section.kind, passage.text.at(position))
            case CallSection(kind="withdrawn call", part=call):
                yield _labelled(section.kind, call.arguments.at(position))
            case CallSection(part=call):
                yield _labelled(section.kind, f"{section.name} {call.arguments.at(position)}".strip())
            case ResultSection(result=result, role=role):
                text = jsontext.display(result.result)
                yield _labelled(role, text) if role else _labelled(section.kind, _shortened(text))
            case UnassembledSection():
                yield from _unassembled(timeline, turn, section)
    yield safe_line(" · ".join([turn.status_at(position), *turn_summary(timeline, turn, position)]))


def _unassembled(timeline: Timeline, turn: Turn, section: UnassembledSection) -> Iterator[str]:
    for position in section.first_events(_SHOWN_EVENTS):
        if item := timeline.entry(position, 4 * _SHOWN_CHARACTERS).item:
            yield _labelled(safe_line(item.name, 40) or "event", _shortened(item.text))
    if (more := section.event_count - _SHOWN_EVENTS) > 0:
        yield f"  and {units.counted(more, 'more event')}; `ratatoskr events` prints them all"
    if section.body is not None and (item := timeline.entry(section.body, 4 * _SHOWN_CHARACTERS).item):
        is_binary = b"\0" in item.data or turn.streams[-1].undecoded
        text = f"{units.size(item.end - item.start)}, not text" if is_binary else _shortened(item.text)
        yield _labelled("body", text)


def _shortened(text: str) -> str:
    return text.rstrip() if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}… (cut short here)"


def _labelled(label: str, text: str) -> str:
    if "\n" not in text:
        return f"  {label}: {text}"
    return f"  {label}:\n{indent(safe(text), '    ')}"


def context_table(timeline: Timeline, turn: Turn, out: Terminal, *, in_full: bool) -> Iterator[str]:
    """Yield the lines of `context`. Unless `in_full`, it leaves out the middle of long runs of kept elements."""
    request = turn.request
    yield out.paint(safe_line(" · ".join([f"turn {turn.number}", *describe_context(turn)])), bold=True)
    count, cache_end = request.element_count, request.shared_prefix
    rows = context_rows(request)
    marks = [rows[0].index if rows else 0, 0, count, cache_end or 0, *(change.index for change in request.changes)]
    near = {index for mark in marks for index in range(mark - _KEPT_SHOWN, mark + _KEPT_SHOWN)}
    cache_line = ["", out.paint(f"── {describe_cache(turn, timeline.last)} ──", "cyan")]
    heading = ["state", "pointer", "part", "size", "from", "starts with"]
    if timeline.program.sources:
        heading.insert(-1, "source")
    table = [heading]
    for row in rows:
        if row.index == cache_end:
            table.append(cache_line)
            cache_end = None
        if in_full or row.index in near:
            table.append(_context_cells(timeline, request, row, out))
        elif row.index - 1 in near:
            table.append(["", out.paint("… more that were kept; --all lists them", dim=True)])
    if cache_end == count:
        table.append(cache_line)
    yield from out.table(table, "<<<>".ljust(len(heading), "<"))


def _context_cells(timeline: Timeline, request: TurnRequest, row: Change, out: Terminal) -> list[str]:
    digest = digest_in_row(request, row)
    cells = [
        out.paint(row.state, _COLOURS.get(row.state), dim=row.state == "kept"),
        safe_line(request.pointer(row), 40),
        safe_line(label_of(digest), 28),
        units.size(digest.size),
        describe_origin(timeline, row.origin),
    ]
    room = out.width - 84
    if timeline.program.sources:
        source = source_of_row(timeline, request, row)
        cells.append(safe_line(describe_source(source), 200) if source else "")
        room -= 16
    return [*cells, safe_line(" ".join(preview(digest).split()), max(room, 16))]
