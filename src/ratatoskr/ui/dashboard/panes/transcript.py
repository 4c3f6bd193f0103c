"""The Transcript pane shows the conversation as it stood at the cursor."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from itertools import islice, takewhile

from ratatoskr.core import jsontext, units
from ratatoskr.core.records import Gap, Note
from ratatoskr.timeline.chooser import url_path
from ratatoskr.timeline.describe import PROFILE_HINT, describe_record, turn_summary
from ratatoskr.timeline.sections import (
    CallSection,
    PassageSection,
    ResultSection,
    SourceSection,
    TurnSections,
    UnassembledSection,
    cause_label,
    earlier_messages,
    thread_label,
)
from ratatoskr.timeline.turn import Passage, Turn, is_withdrawn
from ratatoskr.ui.dashboard.keys import shown
from ratatoskr.ui.dashboard.layout.document import Document, LazyBlock, LineBlock
from ratatoskr.ui.dashboard.layout.lines import (
    Fragment,
    Line,
    fitted,
    fragments_of,
    label,
    paragraph,
    width_of,
    with_details,
    wrap,
)
from ratatoskr.ui.dashboard.palette import SEVERITY_SIGNS, STATUS_ROLES
from ratatoskr.ui.dashboard.panes.channels import CHANNELS_WITHOUT_A_PANE
from ratatoskr.ui.dashboard.panes.output import outcome_lines
from ratatoskr.ui.dashboard.panes.pane import BLANK, LINES_SEARCHED, Pane, clipped, fold, pointing_at, severity_sign
from ratatoskr.ui.dashboard.state import ViewState

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_STATUS_SIGNS = {"done": "✔", "cancelled": "■", "error": "✖", "cut": "✖"}
_MESSAGE_PREVIEW = 600
_ARGUMENT_PREVIEW = 240
_MOST_NOTES = 20
_MOST_EARLIER = 200
_MESSAGE_SIGNS = {"user": ("❯ ", "bold"), "tool": ("↳ ", "muted")}
_EARLIER_SIGNS = {"user": ("❯ ", "bold"), "call": ("◆ ", "muted"), "result": ("↳ ", "muted")}
_MOST_FAULTS = 5
_ROUTINE_NOTES = ("choices", "choice", "session", "channel", "upstream", "listening", "server")
SLOW_CLOCK_AFTER = 10_000_000  # a long wait counts in whole seconds, so an idle screen costs next to nothing


class TranscriptPane(Pane):
    title = "Transcript"
    tail = True

    def __init__(self, state: ViewState) -> None:
        super().__init__(state)
        self._opened: dict[Passage, bool] = {}  # the viewer's choice holds wherever the cursor goes

    def badge(self) -> list[Fragment]:
        narrowed = [Fragment(f" thread {self.state.thread.number}", "warning")] if self.state.thread else []
        return narrowed if self.state.markdown else [*narrowed, Fragment(" raw", "muted")]

    def subject(self) -> object:
        # While following or playing, someone who has scrolled up to read is left there.
        return self.player.position if self.player.mode == "paused" else self.player.mode, self.state.thread

    def show_subject(self, document: Document, height: int) -> None:
        self.viewport.reset()
        turn = self.player.turn
        after = self._count(turn.lineage[0][0] if self.state.thread and turn.lineage else turn.position) if turn else 0
        if self.player.mode == "paused" and turn and after < self._count(self.player.position):
            rows = list(islice(document.backward((after, 0, 0, 0)), height))
            self.viewport.top = rows[-1][0] if rows else None
        if turn and self.player.search_here and (added := self.state.added_by(self.player.position)):
            above = takewhile(lambda row: row[0][0] == after - 1, document.backward((after, 0, 0, 0)))
            texts = [text for _, text, _, _ in added]
            self.show_match(document, (row for row in islice(above, LINES_SEARCHED) if row[1].source in texts), height)

    def copy(self) -> str:
        turn = self.player.turn
        return turn.view(self.player.position).text if turn else ""

    def activate(self) -> None:
        """Open or close the thinking of the turn at the cursor."""
        turn = self.player.turn
        thinking = turn.passages("thinking") if turn else []
        passages = [passage for passage in thinking if passage.position <= self.player.position]
        if turn and passages:
            self._opened |= dict.fromkeys(passages, not self._is_open(turn, passages[-1]))
        else:
            self.player.message = "there is no thinking in this turn"

    def _is_open(self, turn: Turn, thinking: Passage) -> bool:
        if thinking in self._opened:
            return self._opened[thinking]
        parts = turn.parts_at(self.player.position)
        return thinking is parts[-1] and (len(parts) == 1 or turn.status_at(self.player.position) == "streaming")

    def document(self, width: int) -> Document:
        thread, turns = self.state.thread, self.timeline.turns
        if count := self._count(self.player.position):
            return Document(count, lambda index: self._turn(thread.turns[index][1] if thread else turns[index], width))
        controls, position = self.state.controls, self.player.position
        why = "Type a message below." if controls and controls.can_send else "No turns yet."
        listening, upstream = self.state.note("listening", position), self.state.note("upstream", position)
        if listening and upstream:
            why = f"Point your client at {listening.text}\nIt is forwarded to {upstream.text}"
        return Document.of(
            paragraph(why, width, "muted"), self._notes(0, position + 1, width), outcome_lines(self.state, width)
        )

    def _count(self, position: int) -> int:
        """Count the turns that the pane shows and that had begun at a position."""
        return self.state.thread.turns.count_at(position) if self.state.thread else self.timeline.turn_count(position)

    def _turn(self, turn: Turn, width: int) -> Iterator[LineBlock]:
        position, turns = self.player.position, self.timeline.turns
        sections = TurnSections(self.timeline, turn, position)
        yield BLANK if turn.number else self._notes(0, turn.position, width)
        yield [self._title(turn, width)]
        if sections.has_request:
            yield self._system_prompt(turn)
            if turn.repeats:
                yield [Line([Fragment("the same messages as an earlier request", "muted")])]
            yield LazyBlock(sections.message_count, partial(self._message, turn, sections, width))
        if sent := sections.sent():
            yield paragraph(sent.text.rstrip(), width, "", Fragment("❯ ", "accent"), target=turn.position)
        if unassembled := sections.unassembled():
            yield from self._unassembled(turn, unassembled, width)
        else:
            yield from self._parts(turn, sections, width)
        yield LazyBlock(sections.source_count, lambda index: _source(index, sections.source(index), width))
        if not unassembled:
            yield BLANK
        following = turns[turn.number + 1].position if turn.number + 1 < len(turns) else position + 1
        stop = min(following, position + 1)
        closed = min(turn.streams[-1].close_position or stop, stop)
        yield self._notes(turn.position, closed, width)
        if error := sections.error():
            yield paragraph(clipped(error.text), width, "error", target=error.position)
        yield self._ending(turn, width)
        yield self._notes(closed, stop, width)
        last = self.state.thread.turns.at(position) if self.state.thread else turns[self._count(position) - 1]
        if turn is last and (outcome := outcome_lines(self.state, width)):
            yield outcome

    def _parts(self, turn: Turn, sections: TurnSections, width: int) -> Iterator[LineBlock]:
        """Lay out the passages and calls, with a blank line before each, except between two calls."""
        parts, previous = sections.parts(), None
        for section in parts:
            is_between_calls = isinstance(previous, CallSection) and isinstance(section, CallSection)
            if (previous or sections.has_request) and not is_between_calls:
                yield BLANK
            if isinstance(section, CallSection):
                yield LazyBlock(1, partial(self._call, sections, section, width))
            else:
                yield from self._passage(turn, section, width, is_last=section is parts[-1])
            previous = section

    def _title(self, turn: Turn, width: int) -> Line:
        position, request = self.player.position, turn.request.record
        what = turn.model.at(position) or (request.method and f"{request.method} {url_path(request.url)}")
        room = max(width - len(f"turn {turn.number} "), 1)
        thread, cause = thread_label(self.timeline, turn, position), cause_label(turn, position)
        details = " · ".join(filter(None, [thread, turn.dialect_name(position), what, cause]))
        title = [Fragment(f"turn {turn.number} ", "heading"), label(f"{details} " if details else "", "muted", room)]
        return Line([*title, Fragment("╌" * (width - width_of(title)), "faint")], target=turn.position)

    def _system_prompt(self, turn: Turn) -> list[Line]:
        """A conversation's first turn has one line for its system prompt, which a click opens."""
        digests = [] if turn.continues or turn.repeats else turn.request.digests
        if not (size := sum(digest.size for digest in digests if digest.kind == "system")):
            return []
        key = shown(self.state.keymap["system-prompt"])
        words = label(f"system prompt · {units.size(size)} · {key} opens it", "muted")
        return fold(False, partial(self.state.show_prompt, turn), words)

    def _message(self, turn: Turn, sections: TurnSections, width: int, index: int) -> list[Line]:
        section = sections.message(index)
        if isinstance(section, ResultSection):
            speaker, text = section.role, jsontext.display(section.result.result)
        else:
            speaker, text = section.kind, section.text
        key, hidden = (turn, index), len(text) - _MESSAGE_PREVIEW
        sign, role = _MESSAGE_SIGNS.get(speaker, ("‹ ", "muted"))
        visible = text[:_MESSAGE_PREVIEW] if key not in self.state.toggled else clipped(text)
        lines = paragraph(visible.rstrip(), width, role, Fragment(sign, "accent"), target=turn.position)
        if hidden > 0:
            more = "less; the Request pane has it all" if key in self.state.toggled else f"{hidden:,} more characters"
            lines.append(Line([Fragment(f"  ▸ {more}", "muted")], action=partial(self.state.toggle, key)))
        return lines

    def _passage(self, turn: Turn, section: PassageSection, width: int, *, is_last: bool) -> Iterator[LineBlock]:
        state, passage = self.state, section.part
        if is_withdrawn(passage, state.position):
            yield [Line([Fragment("withdrawn by the server", "warning")], target=passage.withdrawn)]
            yield state.text_block(passage.text, width, role="thinking")
            return
        if passage.kind == "thinking":
            is_open = self._is_open(turn, passage) if is_last else self._opened.get(passage, False)
            size = units.counted(passage.text.length_at(state.position), "character")
            toggle = partial(self._opened.update, {passage: not is_open})
            yield fold(is_open, toggle, Fragment(f"thinking · {size}", "muted"))
            if is_open:
                yield state.text_block(passage.text, width, role="thinking")
            return
        if passage.kind != "text" or passage.voice:
            heading = label(section.kind, "muted" if passage.voice else "warning", width)
            yield [Line([heading], target=passage.position)]
        yield state.text_block(passage.text, width, "markdown" if state.markdown else "plain")

    def _call(self, sections: TurnSections, section: CallSection, width: int, piece: int) -> list[Line]:
        call = section.part
        length = call.arguments.length_at(self.player.position)
        arguments = call.arguments.slice(0, min(length, _ARGUMENT_PREVIEW)).replace("\n", " ")
        name = label(section.name or "tool", "bold name", 200)
        fragments = [name, Fragment(" "), *fragments_of(arguments, "muted", 0)]
        if length > _ARGUMENT_PREVIEW:
            fragments.append(Fragment("…", "muted"))
        if section.kind == "withdrawn call":
            fragments.append(Fragment(" withdrawn by the server", "warning"))
        lines = pointing_at(call.position, wrap(fragments, width, [Fragment("◆ ", "name")]))
        for line in lines:
            line.source = call.arguments
        if answer := sections.result_of(section):
            text = " ".join(jsontext.display(answer.result.result)[: 4 * width].split())
            outcome = Fragment(fitted(text, width - 4), "error" if answer.result.failed else "muted")
            lines.append(Line([Fragment("  ↳ ", "name"), outcome], target=call.result[0][0]))
        return lines

    def _unassembled(self, turn: Turn, section: UnassembledSection, width: int) -> Iterator[LineBlock]:
        if section.event_count:
            yield LazyBlock(section.event_count, lambda index: self._raw_event(section.events[index], width))
        if turn.wants_profile(self.player.position):
            yield paragraph(PROFILE_HINT, width, "muted")
        if section.body is not None:
            yield self._raw_body(section.body, width)

    def _raw_event(self, position: int, width: int) -> list[Line]:
        item = self.timeline.entry(position, 1024).item
        assert item
        name = [label(f"{item.name} ", "name", 40)] if item.name else []
        return pointing_at(position, wrap([*name, label(item.text, "", 4 * width)], width))

    def _raw_body(self, position: int, width: int) -> list[Line]:
        entry = self.state.cached(("preview", position), lambda: self.timeline.entry(position, _MESSAGE_PREVIEW))
        assert entry.item
        size, text = entry.item.end - entry.item.start, entry.item.text
        if b"\0" in entry.item.data:
            text = f"{units.size(size)}, not text"
        elif size > _MESSAGE_PREVIEW:
            text += "…"
        return paragraph(text.rstrip(), width, "muted", target=position)

    def _notes(self, start: int, stop: int, width: int) -> list[Line]:
        notes, lines = self.timeline.notes, []
        first, last = (bisect_left(notes, bound, key=lambda pair: pair[0]) for bound in (start, stop))
        for position, note in notes[max(first, last - _MOST_NOTES) : last]:
            level = "error" if isinstance(note, Gap) else note.level
            if isinstance(note, Note) and note.kind == "earlier":
                lines += self.state.cached(("earlier", position, width), partial(_earlier, note, position, width))
            elif isinstance(note, Gap) or not _is_shown_elsewhere(note):
                role = level if level in ("error", "warning") else "muted"
                when = "" if note.t is None or note.stream is None else f"at {note.t / 1e6:.2f} s: "
                sign = Fragment(f"{SEVERITY_SIGNS.get(level, '•')} ", role)
                lines += paragraph(when + clipped(describe_record(note)), width, role, sign, target=position)
        return lines

    def _ending(self, turn: Turn, width: int) -> list[Line]:
        position = self.player.position
        status = turn.status_at(position)
        if status == "streaming":
            return self._waiting(turn, width)
        role = STATUS_ROLES[status]
        sign = [Fragment(f"{_STATUS_SIGNS[status]} ", role)]
        lines = with_details([Fragment(status, role)], turn_summary(self.timeline, turn, position), width, sign)
        if status == "done":  # "done" alone would suggest that all was well
            for report in self.player.faults_of(turn)[:_MOST_FAULTS]:
                severity = report.severity
                lines += paragraph(report.title, width, severity, severity_sign(severity), target=report.position)
        return lines

    def _waiting(self, turn: Turn, width: int) -> list[Line]:
        position, timeline, now = self.player.position, self.timeline, self.player.now
        count, stream = turn.event_count(position), turn.streams_at(position)[-1]
        awaited = "the first event" if stream.response_at(position) else "a response"
        doing = turn.phases.at(position) or ("streaming" if count else f"waiting for {awaited}")
        fragments = [label(doing, "accent", 200)]
        sign, start = "…", timeline.time(turn.position)
        if start is not None:
            quiet = now - (timeline.time(turn.events[count - 1]) or start if count else start)
            is_slow = quiet >= SLOW_CLOCK_AFTER
            fragments.append(Fragment(f" · {(now - start) / 1e6:.{0 if is_slow else 1}f} s", "muted"))
            if count and quiet >= 1_000_000:
                fragments.append(Fragment(f" · no event for {quiet / 1e6:.{0 if is_slow else 1}f} s", "warning"))
            if self.player.mode != "paused":
                sign = _SPINNER[now // (1_000_000 if is_slow else 100_000) % len(_SPINNER)]
        return wrap(fragments, width, [Fragment(f"{sign} ", "accent")])


def _is_shown_elsewhere(note: Note) -> bool:
    """Whether the transcript leaves a note out: it is routine, or its side channel has a pane to show it."""
    if note.level == "info":
        return bool(note.channel) or note.kind in _ROUTINE_NOTES
    return bool(note.channel) and note.channel not in CHANNELS_WITHOUT_A_PANE


def _earlier(note: Note, position: int, width: int) -> list[Line]:
    """Lay out the messages of a reopened session."""
    messages = earlier_messages(note, position)
    cut = f"; the last {_MOST_EARLIER} follow" if len(messages) > _MOST_EARLIER else ""
    lines = paragraph(clipped(note.text) + cut, width, "muted", target=position)
    for message in messages[-_MOST_EARLIER:]:
        sign, role = _EARLIER_SIGNS.get(message.kind, ("‹ ", ""))
        text = clipped(message.text)
        if message.kind == "user":
            lines += BLANK
        elif message.kind in ("call", "result") and len(text) > _ARGUMENT_PREVIEW:
            text = text[:_ARGUMENT_PREVIEW] + "…"
        lines += paragraph(text, width, role, Fragment(sign, "accent"), target=position)
    return [*lines, *BLANK]


def _source(index: int, section: SourceSection, width: int) -> list[Line]:
    text = clipped(section.text or jsontext.display(section.citation.raw))
    return paragraph(text, width, "muted", Fragment(f"[{index + 1}] ", "name"), target=section.position)
