"""Follow a request through a gateway, and a model's reply back through a gateway or a backend."""

from collections.abc import Iterator
from operator import attrgetter

from ratatoskr.analysis.check.findings import Findings
from ratatoskr.analysis.check.parcels import Parcel, Piece, is_empty, letters_of, pieces_of
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.analysis.check.rules.hand_overs import FAILURE_HIDDEN, HandOver, failure_of, report
from ratatoskr.core import jsontext
from ratatoskr.core.pointer import leaves
from ratatoskr.core.wire.statuses import NOT_WORTH_RETRYING
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.timeline.request import TurnRequest
from ratatoskr.timeline.sent_back import reply_elements
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import Turn
from ratatoskr.timeline.values import MOST_BYTES

_SETTINGS = ("tool_choice", "json", "stops", "limit")  # of `Demands`
_MOST_ELEMENTS = 256  # of one request that are compared
_MOST_EVENTS = 5000  # of a backend's stream in no dialect
_EVENTS_OF_A_FRAME = 5  # that only start and end a run and its step
_meaning = attrgetter("meaning")


class Relays(RunRule):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        # A HAR file has the whole of an inbound request before anything that was sent for it.
        self._closed_early: dict[Turn, None] = {}

    def close(self, stream: Stream, position: int) -> None:
        turn = None if stream.turn is None else self.timeline.turns[stream.turn]
        if turn is None or not turn.lineage:
            return
        if turn.forwards and stream is turn.first_stream and _is_surely_for(turn, turn.forwards, position):
            report(self.findings, _request_through(turn.forwards, turn), turn.position, known=position)
        if turn.inbound and turn.inbound.first_stream.close_at(turn.position):
            self._closed_early[turn.inbound] = None
        self._check_reply(turn, position, known=position)

    def plain_http_closed(self, turn: Turn, position: int) -> None:
        self._check_reply(turn, position, known=position)

    def end(self) -> None:
        for inbound in self._closed_early:
            self._check_reply(inbound, inbound.streams[-1].close_position or 0, known=self.timeline.last)

    def _check_reply(self, inbound: Turn, closed_at: int, *, known: int) -> None:
        asked = [sent for _, sent in inbound.outbound.upto(known) if sent.request.dialect.provider]
        if not asked or inbound.status_at(known) != "done":
            return
        is_a_gateway = all(sent.forwards for sent in asked)
        sent = (inbound.answered_by(known) if is_a_gateway else None) or asked[-1]
        if sent.status_at(known) in ("streaming", "cancelled") or not _is_surely_for(sent, inbound, known):
            return
        if is_a_gateway:
            self._check_fallback(asked[0], sent, self.end_of(inbound, closed_at), known=known)
            hand_over = _reply_through_gateway(sent, inbound, known)
        else:
            hand_over = self._reply_through_backend(sent, inbound, known)
        report(self.findings, hand_over, self.end_of(inbound, closed_at), known=known)

    def _check_fallback(self, first: Turn, sent: Turn, position: int, *, known: int) -> None:
        """A fallback is meant for an outage. After a refusal it happens on every request."""
        response, wanted, used = first.first_stream.response, first.request.model, sent.request.model
        if response and response.status in NOT_WORTH_RETRYING and wanted != used and not sent.has_failed(known):
            evidence = f"the answer is from {used}, as turn {first.number} for {wanted} got {failure_of(first, known)}"
            self.findings.add(FAILURE_HIDDEN, evidence, position, known=known, case="fallback")

    def _reply_through_backend(self, sent: Turn, inbound: Turn, position: int) -> HandOver:
        """A backend may answer with anything that it works out, so other text in place of the model's is no fault."""
        answer, failure = sent.view(position).text, failure_of(sent, position)
        shown = inbound.view(position).text
        if not inbound.detected.at(position) or (failure and not shown):
            shown = self._text_in_body(inbound, "" if failure else answer, position)
        is_silent_on_purpose = is_empty(shown) and not _is_only_a_frame(inbound, position)
        return HandOver(
            case="backend",
            source=f"the model's reply in turn {sent.number}",
            carrier="the backend",
            given=Parcel([] if is_silent_on_purpose else [Piece("the text", "text", answer)], failure),
            received=Parcel([Piece("", "text", shown)]),
            is_verbatim=True,
        )

    def _text_in_body(self, turn: Turn, answer: str, position: int) -> str:
        """Join the field of a stream's events that spells the answer. If none does, return all of the body."""
        fields: dict[str, list[str]] = {}
        events = turn.events[: turn.event_count(position)]
        for item in (self.timeline.entry(at).item for at in events) if len(events) <= _MOST_EVENTS else ():
            if item is None or item.text == "[DONE]":
                continue
            data = jsontext.loads_or(item.data)
            for pointer, value in leaves(data if isinstance(data, dict | str) else item.text):
                fields.setdefault(f"{item.name} {pointer}", []).append(jsontext.as_text(value))
        wanted = letters_of(answer)
        spelled = (text for text in map("".join, fields.values()) if wanted and letters_of(text) == wanted)
        stream = turn.first_stream
        return next(spelled, "") or stream.body(0, min(stream.size, MOST_BYTES)).decode("utf-8", "replace")


def _is_only_a_frame(turn: Turn, position: int) -> bool:
    """Whether a stream with no text has nothing else either. A backend may send only calls, state or a receipt."""
    return not turn.parts_at(position) and 0 < turn.event_count(position) <= _EVENTS_OF_A_FRAME


def _is_surely_for(sent: Turn, inbound: Turn, position: int) -> bool:
    """Equal requests may be paired wrongly. So may two that only overlapped, if no process is known."""
    lineage = sent.lineage.at(position)
    if lineage is None or lineage.is_one_of_equals:
        return False
    ended, answered = sent.times_at(position)[1], inbound.times_at(position)[1]
    is_marked = inbound.request.record.server_process is not None
    return is_marked or ended is None or answered is None or ended <= answered


def _request_through(inbound: Turn, sent: Turn) -> HandOver:
    """Only what is new in the inbound request is followed, and only what differs is read."""
    before, after = inbound.request, sent.request
    passed_on = set(map(_meaning, after.digests))
    missing = [index for index in _new_indexes(before) if before.digests[index].meaning not in passed_on]
    if after.held_by != "resent" and before.held_by == "resent":
        missing = []  # the server behind it holds the history
    given = [piece for index in missing[-_MOST_ELEMENTS:] for piece in pieces_of(before.element(index))]
    received: list[Piece] = []
    if given:
        original, new = set(map(_meaning, before.digests)), set(_new_indexes(after))
        others = [index for index, digest in enumerate(after.digests) if digest.meaning not in original]
        others.sort(key=lambda index: index not in new)
        received = [piece for index in others[: 2 * _MOST_ELEMENTS] for piece in pieces_of(after.element(index))]
    if len(after.tools) >= len(before.tools):  # a tool that seems to be lost was renamed
        renamed = before.tools.keys() - after.tools.keys()
        given = [piece for piece in given if piece.key not in renamed]
    return HandOver(
        case="request",
        source=f"the request in turn {inbound.number}",
        carrier="the gateway",
        given=Parcel([*given, *_settings(before)]),
        received=Parcel([*received, *_settings(after)], has_tools=bool(after.tools)),
        is_verbatim=True,
        pointer="",
    )


def _new_indexes(request: TurnRequest) -> list[int]:
    preamble = len(request.preamble)
    changed = [change.index for change in request.changes if change.state != "dropped" and change.index < preamble]
    first = preamble + max(request.unchanged_history - request.inherited, 0)
    return [*changed, *range(first, request.element_count)]


def _settings(request: TurnRequest) -> Iterator[Piece]:
    for name in _SETTINGS:
        if demand := getattr(request.demands, name):
            yield Piece(f"the setting {demand.pointer}", "setting", demand.value, name, is_minor=True)


def _reply_through_gateway(sent: Turn, inbound: Turn, position: int) -> HandOver:
    given, received = (
        [piece for _, element in reply_elements(turn, position) for piece in pieces_of(element)]
        for turn in (sent, inbound)
    )
    if inbound.calls(position) and not sent.calls(position):  # the gateway read the calls out of the text
        given = []
    reasons = [turn.finish.at(position) for turn in (sent, inbound)]
    was_stopped, says_so = (finish_meaning(reason).is_short for reason in reasons)
    if was_stopped and not says_so:  # only the finish reason counts, whatever the text says
        given, received = [], [Piece("", "setting", f"the finish reason {reasons[1]}")]
    stop = f"the finish reason {reasons[0]}" if was_stopped and not says_so else ""
    return HandOver(
        case="reply",
        source=f"the model's reply in turn {sent.number}",
        carrier="the gateway",
        given=Parcel(_with_text_joined(given), failure_of(sent, position) or stop),
        received=Parcel(_with_text_joined(received), reasons[1] or "" if says_so else ""),
        is_verbatim=True,
    )


def _with_text_joined(pieces: list[Piece]) -> list[Piece]:
    """One API splits a reply's text around its calls, and another does not."""
    text = "".join(piece.text for piece in pieces if piece.kind == "text")
    others = [piece for piece in pieces if piece.kind != "text"]
    return [Piece("the text", "text", text), *others] if text else others
