"""Assemble one turn from its events.

The turn's dialect reads each event into facts, such as "this text was added" or "the reply ended", and the assembler
applies those to the turn. Until an event shows which dialect it is, the generic one reads them, and they are kept to be
read again.
"""

from array import array
from collections.abc import Iterable

from ratatoskr.core import jsontext
from ratatoskr.core.limits import MAX_EVENT_BYTES, MIB
from ratatoskr.core.records import Close
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire import items
from ratatoskr.core.wire.eventstream import frame_size
from ratatoskr.core.wire.items import EVENT, Item
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.builtin import GENERIC
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Error, Fact, Finding, Text, Thinking, ToolResult
from ratatoskr.dialects.fields import error_in, error_message
from ratatoskr.dialects.reader import DONE, EventRun, ReplyReader, diagnose
from ratatoskr.dialects.vendors import session_of
from ratatoskr.timeline.event_ids import EventIds
from ratatoskr.timeline.parts import PartBuilder
from ratatoskr.timeline.remote_calls import Inbox, RemoteCalls
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.threads import ThreadBuilder
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Status, Turn, text_of

_EVENTS_TO_DETECT_IN = 32
_MAX_STRAY_BYTES = 64 * 1024
_MAX_ERROR_CHARACTERS = 4000
_ACCEPTED = 202
_NOT_OFFERED = (400, 404, 405, 406, 415, 422, 501)  # how a server answers a probe that it does not know
_FIRST_ERROR = 400
_CLEAN = ("complete", "unknown")


class Assembler:
    def __init__(self, timeline: Timeline, turn: Turn, threads: ThreadBuilder, remote_calls: RemoteCalls) -> None:
        self.turn = turn
        self.ids = EventIds()
        self.was_asked_to_cancel = False
        self._timeline = timeline
        self._threads = threads
        self._parsed: ParsedRequest | None = None
        self._request_dialect: Dialect | None = None
        self.reader: ReplyReader = GENERIC.reader(None)
        self._undetected: list[tuple[int, Item]] | None = []  # the events so far; None once detection is over
        self.reply_id = ""
        self._remote_calls = remote_calls
        self._own_inbox: Inbox | None = None  # this turn's stream, if it carries the replies of others
        self._reply_inbox: Inbox | None = None  # the stream that carries this turn's reply, if another does
        self._parts = PartBuilder(timeline, turn, threads)
        self._strays = bytearray()
        self._error: Error | None = None
        self._refusal: Error | None = None  # the current stream's failure, which a resume may yet mend
        self._cancelled = False
        self._has_document = self._has_torn_end = False
        self._close: Close | None = None

    def open(self, stream: Stream, position: int) -> None:
        stream.turn = self.turn.number
        if self.turn.streams:
            self._timeline.resumes += 1
        self.turn.streams.append(stream)
        self._close = self._refusal = None
        self.reader.resumed()
        self._has_torn_end = False
        if len(self.turn.streams) == 1 and not self.turn.may_be_plain_http:
            self._choose_forced_dialect(position)
        self._update_status(position)

    def take_request(self, dialect: Dialect, parsed: ParsedRequest) -> None:
        self._request_dialect = dialect
        self._parsed = self.reader.request = parsed
        self._threads.add_request(self.turn, dialect, parsed, self._timeline.last)
        if self.turn.may_be_plain_http and not self.turn.detected:
            self._choose_forced_dialect(self._timeline.last)
        self._remote_calls.add_request(self, self.turn.request.record, parsed, self._timeline.last)

    def cancel(self, position: int) -> None:
        """Another request called this one off."""
        if self.turn.terminal is None:
            self._cancelled = True
            self._update_status(position)

    def take_relayed(self, fact: facts.Relayed, position: int) -> None:
        self._apply(self.reader.read_document(fact.value), position)

    def abandon(self, close: Close, position: int) -> list[Finding]:
        """The stream that was to carry this turn's reply has closed. If no reply came, return what is wrong."""
        if self.turn.status_at(position) != "streaming":
            return []
        findings = [fact for fact in self.reader.close(False) if isinstance(fact, Finding)]
        self._close = close
        self._update_status(position)
        return findings

    def take_response(self, stream: Stream, position: int) -> None:
        self._threads.ensure_placed(self.turn, position)
        if stream.response and (session := session_of(stream.response.headers)):
            self._threads.add_handle(self.turn, facts.Handle("session", session), position)
        if stream.response and stream.failed:
            if stream.response.status < _FIRST_ERROR and self.turn.is_plain_http(position):
                return  # a tool follows a redirect, or has the page already
            self._choose_request_dialect(position)
            if self._parsed and self._parsed.is_probe and stream.response.status in _NOT_OFFERED:
                self._apply([facts.Finish(facts.DECLINED), facts.End()], position)
            else:
                self._refusal = Error(f"HTTP {stream.response.status} {stream.response.reason}".rstrip())
            self._update_status(position)

    def take(self, found: list[Item], first: int) -> None:
        """Read a stream's items, the first of which is at position `first`."""
        self._threads.ensure_placed(self.turn, first)
        for position, item in enumerate(found, first):
            if item.kind != EVENT:
                self._take_other(item, position)
                continue
            if self._undetected is not None:
                self._detect(item, position)
            self.turn.events.append(position)
            if not item.id or self._is_new(item.id, item, position):
                self._apply(self.reader.read(item), position)

    def accepts(self, run: EventRun) -> bool:
        """Whether a run is free of findings. If so the reader has taken it, and `take_run` must follow."""
        last = self.reader.last
        return bool(
            last and self._undetected is None and self.ids.are_next(run.ids) and self.reader.take_run(last, run)
        )

    def take_run(self, run: EventRun, found: list[Item]) -> None:
        """Add a run, whose events are the timeline's last. `found` has its items, if they have ids."""
        turn, positions = self.turn, self._timeline.events[-len(run.starts) :]
        turn.events.extend(positions)
        if run.delta:
            part = (
                self._parts.calls[run.delta.key] if isinstance(run.delta, facts.ToolArguments) else self._parts.current
            )
            assert part
            text_of(part).extend(positions, run.texts)
        if run.ids:
            self.ids.take_next(run.ids, found)
        for position, usage in zip(positions, run.usage, strict=False):
            turn.usage.set(position, usage)
        for position, phase in zip(positions, run.phases, strict=False):
            turn.phases.set(position, phase)

    def close(self, stream: Stream, close: Close, position: int) -> None:
        if stream is not self.turn.streams[-1]:  # a resume overtook it
            return
        self._close = close
        self._threads.ensure_placed(self.turn, position)
        if self._strays and (error := error_in(jsontext.loads_or(bytes(self._strays)))):  # written with no `data:`
            self._apply([error], position)
        self._strays.clear()
        if stream.response is None:
            self._close_without_response(stream, close, position)
        if self._undetected and not any(item.data.strip() for _, item in self._undetected):
            self._choose_request_dialect(position)  # only empty events came
        self._close_remote_calls(stream, close, position)
        if not (stream.failed or self._awaits_relayed_reply):
            self._close_reader(close, position)
        if self._error and len(self.turn.events) <= 1:
            self._choose_request_dialect(position)  # many APIs word a lone error alike
        self._update_status(position)
        self._threads.add_reply(self.turn, position)
        self._free_memory()

    def _close_without_response(self, stream: Stream, close: Close, position: int) -> None:
        if stream.request.method and close.how == "error" and not self.turn.events:
            self._refusal = Error(close.reason or "no response")
        if not stream.size:
            self._choose_request_dialect(position)

    def _close_remote_calls(self, stream: Stream, close: Close, position: int) -> None:
        if self._parsed and stream.response and stream.response.status == _ACCEPTED:
            self._choose_request_dialect(position)
            if call_id := self._parsed.call_id:
                self._reply_inbox = self._remote_calls.await_reply(self, stream.request.url, call_id, position)
        if self._own_inbox:
            self._apply(self._own_inbox.close(close, position), position)

    def _close_reader(self, close: Close, position: int) -> None:
        last_facts = self.reader.close(close.how in _CLEAN and not self._has_torn_end)
        # A server with no terminal event confirms a cancel by closing the stream.
        end = facts.End(self.was_asked_to_cancel)
        self._apply([end if fact == facts.End() else fact for fact in last_facts], position)

    @property
    def _awaits_relayed_reply(self) -> bool:
        return self._reply_inbox is not None and self._reply_inbox.is_open

    def _free_memory(self) -> None:
        """Let go of what only an open turn needs."""
        self.ids.free_memory()
        if self._parsed:
            self._parsed.sections = []
        for part in self.turn.parts:
            text_of(part).compact()

    def _is_new(self, event_id: str, item: Item, position: int) -> bool:
        finding = self.ids.take(event_id, item)
        if finding is None:
            return True
        self._observe(finding, position)
        if finding.code == "repeated-event":
            self.turn.repeated_events.append(position)
        return finding.code != "repeated-event"

    def _detect(self, item: Item, position: int) -> None:
        earlier = self._undetected or []
        chooser = self._timeline.chooser
        dialect = chooser.forced or chooser.detect_event(item, self.turn.streams[-1].framing, self._request_dialect)
        if dialect is None:
            if len(self.turn.events) > _EVENTS_TO_DETECT_IN:
                self._undetected = None
            elif len(item.data) <= MIB:
                self._undetected = [*earlier, (position, item)]
            return
        self._choose(dialect, position)
        if earlier:
            self._read_again(earlier, position)

    def _read_again(self, earlier: list[tuple[int, Item]], position: int) -> None:
        """Read the events that came before the dialect was known."""
        seen = {observed.finding.code for observed in self._timeline.observed[-8:] if observed.turn == self.turn.number}
        for where, held in earlier:
            for fact in self.reader.read(held):
                if isinstance(fact, facts.Aside):  # a pane's rows cannot be added after their time
                    continue
                if not isinstance(fact, Finding):
                    self._apply([fact], position)
                elif fact.code not in seen:  # else it was reported when the event came
                    self._timeline.observed.add(fact, self.turn.number, where, position)

    def _choose(self, dialect: Dialect, position: int) -> None:
        self._undetected = None
        self.reader = dialect.reader(self._parsed)
        self.turn.detected.set(position, dialect)

    def _choose_forced_dialect(self, position: int) -> None:
        if forced := self._timeline.chooser.forced:
            self._choose(forced, position)

    def _choose_request_dialect(self, position: int) -> None:
        """If the reply has shown no dialect, take the one that read the request."""
        if self._request_dialect and self._undetected is not None:
            self._choose(self._request_dialect, position)

    def _take_other(self, item: Item, position: int) -> None:
        if item.kind == items.FIELDS and item.id:
            self.ids.take(item.id, item)
        elif item.kind == items.DOCUMENT:
            self._take_document(item, position)
        elif item.kind == items.STRAY:
            self._take_stray(item, position)
        elif item.kind == items.UNTERMINATED:
            self._take_unterminated(item, position)
        elif item.kind == items.OVERSIZE:
            evidence = f"{item.end - item.start:,} bytes, past the limit of {MAX_EVENT_BYTES // MIB} MiB; not read"
            self._observe(Finding("event-too-large", evidence), position)

    def _take_unterminated(self, item: Item, position: int) -> None:
        if b"\n" in item.data and (cause := diagnose(item)).code == "missing-blank-line":
            self._observe(cause, position)
        self._has_torn_end = item.data.strip() != DONE  # an editor trims the final newline, and nothing is lost
        is_whole = not self._has_torn_end or isinstance(jsontext.loads_or(item.data), dict)
        if is_whole and self.turn.streams[-1].framing == "sse":
            what = "is whole, but no blank line follows it"
        else:
            what = "stops in the middle"
        evidence = f"the last event {what}: {safe_line(item.text or item.name, 60)}"
        self._observe(Finding("unterminated-event", evidence.rstrip(": ")), position)

    def _take_stray(self, item: Item, position: int) -> None:
        if self.turn.streams[-1].framing == "event-stream":
            what = "the frame" if frame_size(item.data) else "the length of the frame"
            self._observe(Finding("corrupt-frame", f"{what} at byte {item.start:,} does not match its CRC"), position)
            return
        if len(self._strays) + len(item.data) <= _MAX_STRAY_BYTES:
            self._strays += item.data + b"\n"
        self._observe(Finding("text-outside-field", f"clients ignore this line: {safe_line(item.text, 60)}"), position)

    def _take_document(self, item: Item, position: int) -> None:
        value = jsontext.loads_or(item.data)
        if self.turn.document is None:
            self.turn.document = position
        if self._refusal:
            body = item.text.strip()[:_MAX_ERROR_CHARACTERS] if value is None else value
            message = error_message(body)[:_MAX_ERROR_CHARACTERS]
            self._refusal = Error(f"{self._refusal.message}: {message}".removesuffix(": "), body)
        elif self.turn.is_plain_http(position) and self._timeline.chooser.reads_requests:
            pass  # a tool's JSON may look like anything
        elif value is not None and self.turn.finish.at(position) != facts.DECLINED:
            self._has_document = True
            if self._undetected is not None and (dialect := self._timeline.chooser.detect("", value)):
                self._choose(dialect, position)
            self._apply(self.reader.read_document(value), position)
        self._update_status(position)

    def _apply(self, read: Iterable[Fact], position: int) -> None:
        """Apply the facts that add to the reply's passages and calls, and pass any other on."""
        for fact in read:
            match fact:
                case Text():
                    self._parts.extend("text", fact.text, position)
                case facts.ToolArguments() | facts.ToolStart() | facts.ToolEnd():
                    self._parts.extend_call(fact, position)
                case Thinking():
                    self._parts.extend("thinking", fact.text, position)
                case ToolResult():
                    self._parts.finish_call(fact, position)
                case facts.Refusal():
                    self._parts.extend("refusal", fact.text, position)
                case facts.OtherChoice():
                    self._parts.extend_choice(fact, position)
                case facts.Into():
                    self._parts.enter(fact)
                case facts.Mark():
                    self._parts.mark()
                case facts.Withdraw():
                    self._parts.withdraw(fact, position)
                case facts.WithdrawThinking():
                    self._parts.withdraw_thinking(position)
                case _:
                    self._apply_detail(fact, position)

    def _apply_detail(self, fact: Fact, position: int) -> None:
        """Apply a fact that describes the reply, or else pass it on."""
        turn = self.turn
        match fact:
            case facts.Usage():
                turn.usage.set(position, fact)
            case facts.Billing():
                turn.billing.set(position, fact)
            case facts.Model(name):
                turn.model.set(position, name)
            case facts.Phase(name):
                turn.phases.set(position, name)
            case facts.Signature():
                turn.signatures.set(position, fact)
            case facts.Citation():
                turn.citations.append((position, fact))
            case facts.Handle():
                if fact.kind == "reply":
                    self.reply_id = fact.id
                self._threads.add_handle(turn, fact, position)
            case facts.Aside(channel):
                self._timeline.channels.setdefault(channel, array("I")).append(position)
            case facts.Inventory(tools):
                self._timeline.inventory.append((position, tools))
            case _:
                self._apply_outcome(fact, position)

    def _apply_outcome(self, fact: Fact, position: int) -> None:
        """Apply a fact that says how this turn went, or that carries another turn's reply."""
        turn = self.turn
        match fact:
            case facts.Finish(reason):
                turn.finish.set(position, reason)
                self._threads.add_reply(turn, position)
            case facts.End(cancelled) if turn.terminal is None:
                turn.terminal, self._cancelled = position, cancelled
                self._threads.add_reply(turn, position)
                self._update_status(position)
            case Error():
                self._error = self._error or fact
                self._update_status(position)
            case Finding():
                self._observe(fact, position)
            case facts.RepliesHere(url) if turn.request.url:
                self._own_inbox = self._remote_calls.open_inbox(turn.request.url, url)
            case facts.Relayed() if self._own_inbox:
                self._own_inbox.deliver(fact, position)
            case facts.Relayed():  # the stream was saved without the calls
                self.take_relayed(fact, position)

    def _observe(self, finding: Finding, position: int) -> None:
        if self.turn.is_plain_http(position):
            return
        stream = self.turn.streams[-1]
        if stream.holds_a_file and not (self._parsed or self.turn.detected):
            return  # a model's host has downloads too, such as speech or a batch's results, and those hold no events
        # Only SSE names its events. JSON lines from a server should have been SSE; saved from an SDK, they are right.
        is_due = stream.framing == "sse" or (stream.framing == "ndjson" and stream.response)
        if finding.code != "missing-event-name" or is_due:
            self._timeline.observed.add(finding, self.turn.number, position, position)

    def _update_status(self, position: int) -> None:
        has_ended = self.turn.terminal is not None and len(self.turn.streams) > 1  # so a failed resume does no harm
        error = self._error or (None if has_ended else self._refusal)
        if error or self.turn.error:
            self.turn.error.set(position, error)
        self.turn.status.set(position, "error" if error else self._status())

    def _status(self) -> Status:
        if self.turn.terminal is not None:
            return "cancelled" if self._cancelled else "done"
        if self._cancelled:
            return "cancelled"
        if self._close is None or self._awaits_relayed_reply:
            return "streaming"
        if self._close.how == "client-closed":
            return "cancelled"
        is_clean = self._close.how == "complete" or (self._close.how == "unknown" and not self._has_torn_end)
        is_generic = self.turn.dialect_at(self._timeline.last).is_generic
        return "done" if is_clean and (is_generic or self._has_document) else "cut"
