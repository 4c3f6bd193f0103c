"""A turn: one request and its reply, as they stood at any position."""

import re
import sys
from array import array
from bisect import bisect_right
from operator import attrgetter
from typing import Any, Literal, TypeAlias

from msgspec import Struct, field
from msgspec.structs import replace

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.core.records import Frame
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.facts import SPEAKER, Billing, Citation, Error, Signature, ToolResult, Usage
from ratatoskr.dialects.generic import DIALECT as GENERIC
from ratatoskr.dialects.tokens import Charge, Tokens, charges_in
from ratatoskr.timeline.program import SiteView, own_frame
from ratatoskr.timeline.request import TurnRequest
from ratatoskr.timeline.stamped import GrowingText, Stamped
from ratatoskr.timeline.stream import Stream

Status: TypeAlias = Literal["streaming", "done", "cancelled", "error", "cut"]
PassageKind: TypeAlias = Literal["text", "thinking", "refusal", "choice", "aside"]  # the last is not the model's
_FAILURE = re.compile(r"(?i)\W{0,3}(error|exception|traceback|failed|an error)\b")
_position = attrgetter("position")
_STAMPED: Any = field(default_factory=Stamped)
_POSITIONS: Any = field(default_factory=lambda: array("I"))


class Passage(Struct, eq=False):
    """An unbroken run of one kind of text."""

    kind: PassageKind
    position: int
    choice: int = 0
    text: GrowingText = field(default_factory=GrowingText)
    voice: str = ""  # "commentary" for text on the way to the answer, or the role of an aside
    withdrawn: int | None = None  # the position at which the server took it back


class ToolCall(Struct, eq=False):
    turn: int
    position: int
    vendor: bool  # the model's vendor runs the tool, not the application
    freeform: bool = False  # its arguments are plain text, not JSON
    is_async: bool = False  # the model goes on without its result
    id: Stamped[str] = _STAMPED
    name: Stamped[str] = _STAMPED
    arguments: GrowingText = field(default_factory=GrowingText)
    ended: int | None = None  # the position that completed the arguments
    result: Stamped[ToolResult] = _STAMPED
    answered_in: int | None = None  # the later turn whose request carried the result, if it did not stream
    started: "Stamped[Turn]" = _STAMPED  # the first turns of sub-agents, and calls to a tool's server
    requests: "Stamped[Turn]" = _STAMPED  # its plain HTTP requests, each from when it was known to be this call's
    withdrawn: int | None = None

    def run_start(self, position: int) -> int:
        """Return the position at which the tool began to run, which is that of the last of its arguments."""
        count = bisect_right(self.arguments.positions, min(self.result[0][0], position) if self.result else position)
        return self.arguments.positions[count - 1] if count else self.position

    def view(self, position: int) -> "ToolCallView":
        raw, result = self.arguments.at(position), self.result.at(position)
        is_complete = self.ended is not None and self.ended <= position
        return ToolCallView(
            id=self.id.at(position),
            name=self.name.at(position) or "",
            arguments={} if is_complete and not raw.strip() else jsontext.loads_or(raw, raw),
            arguments_raw=raw,
            result=result.result if result else None,
            failed=bool(result and result.failed),
        )


Part: TypeAlias = Passage | ToolCall


def text_of(part: Part) -> GrowingText:
    return part.text if isinstance(part, Passage) else part.arguments


def is_withdrawn(part: Part, position: int) -> bool:
    return part.withdrawn is not None and part.withdrawn <= position


class Thread(Struct, eq=False):
    """One conversation in a run. The plain HTTP requests that no turn caused also have one thread between them."""

    number: int
    caller: ToolCall | None  # the tool call that started it
    above: "Turn | None" = None  # the turn that made that call, or else the service's request that started it
    is_conversation: bool = True
    turns: "Stamped[Turn]" = _STAMPED  # a conversation's do not include its tools' plain HTTP requests


class Identity(Struct, frozen=True, gc=False):
    """What is known of who sent a request, beside its content. A field is empty if there is no evidence."""

    test: str = ""
    user: tuple[str, ...] = ()
    conversation: tuple[str, ...] = ()
    process: int | None = None
    errand: int | None = None  # the inbound request that it serves: the number of that one's first try
    is_unsure: bool = False  # it serves one of several inbound requests

    def names_another_user_than(self, other: "Identity") -> bool:
        return bool(self.user and other.user) and not ({*self.user} <= {*other.user} or {*other.user} <= {*self.user})

    def is_of_another_test_than(self, other: "Identity") -> bool:
        return bool(self.test and other.test) and self.test != other.test

    def is_stranger_to(self, other: "Identity") -> bool:
        """Whether they are of two users or two tests, which seldom share a conversation."""
        return self.names_another_user_than(other) or self.is_of_another_test_than(other)

    def contradicts(self, other: "Identity") -> bool:
        """Whether anything shows that one is not a retry of the other."""
        pairs = (self.conversation, other.conversation), (self.process, other.process), (self.errand, other.errand)
        both_known = (pair for pair in pairs if None not in pair and () not in pair)
        return self.is_stranger_to(other) or any(ours != theirs for ours, theirs in both_known)


class Lineage(Struct):
    """Where a turn stands in the run."""

    thread: Thread
    continues: "Turn | None" = None
    caller: ToolCall | None = None  # the tool call that caused it
    repeats: "Turn | None" = None  # the latest turn that sent the same conversation
    inbound: "Turn | None" = None  # the request that its sender, a server of the program's, was answering
    is_forwarded: bool = False  # that server is a gateway, and this is the inbound request as it passed it on
    is_one_of_equals: bool = False  # equal requests were open at the gateway, so their replies may be paired wrongly
    above: "Turn | None" = None  # the turn whose call caused it, even if the call is not known, or else `inbound`

    @property
    def parent(self) -> int | None:
        """The number of the turn that this one continues, or else of the one that caused it."""
        parent = self.continues or self.above
        return parent.number if parent else None


class CallerView(Struct, frozen=True):
    turn: int
    id: str | None
    name: str


class ToolCallView(Struct, frozen=True):
    """`arguments` is parsed JSON, or the raw string where it does not parse."""

    id: str | None
    name: str
    arguments: Json
    arguments_raw: str
    result: Json
    failed: bool


def has_failed(outcome: ToolResult | ToolCallView) -> bool:
    """Most APIs have no flag for it, so the result's first words count too."""
    return outcome.failed or bool(_FAILURE.match(jsontext.display(outcome.result)))


class TurnView(Struct, frozen=True):
    """A turn at one position, with the keys of `show --json`."""

    turn: int
    streams: list[int]
    dialect: str
    status: Status
    prompt: str | None
    text: str
    thinking: str
    events: int
    finish_reason: str | None
    usage: Usage | None
    error: Error | None
    tool_calls: list[ToolCallView]
    vendor_tool_calls: list[ToolCallView]
    refusal: str
    other_choices: list[str]
    citations: list[Citation]
    phases: list[str]
    model: str | None
    repeated_events: int
    thread: int | None = None  # None until its request has been sent whole
    parent: int | None = None
    url: str | None = None
    started: float | None = None  # seconds from the start of the recording
    duration: float | None = None  # seconds, once it has closed
    tokens: Tokens = Tokens()
    cost: float | None = None  # in US dollars, as the server states it or else as estimated
    why_unpriced: str | None = None  # why `cost` is None or too low, for a turn that may have cost something
    site: SiteView | None = None  # the line of the program that made the request
    test: str | None = None  # pytest's id of the test that was running
    plain_http: bool = False  # it is a tool's or a service's request, and no model's
    caller: CallerView | None = None  # the tool call that caused it
    inbound: int | None = None  # the request that its sender was answering
    forwarded: bool = False  # it is that request, as a gateway passed it on


class Turn(Struct, eq=False):
    """The fields hold all that has been indexed. The methods that take a position give what was known there."""

    number: int
    position: int
    request: TurnRequest
    streams: list[Stream] = []
    parts: list[Part] = []
    events: "array[int]" = _POSITIONS
    repeated_events: "array[int]" = _POSITIONS  # of the events that were left out because they repeated
    terminal: int | None = None  # the position of the terminal event
    document: int | None = None  # the position of a body that did not stream
    lineage: Stamped[Lineage] = _STAMPED
    is_continued: bool = False
    identity: Identity = Identity()
    may_be_plain_http: bool = False  # the recorder did not take it for a request to a model; see `is_plain_http`
    below: "Stamped[Turn]" = _STAMPED  # the turns whose lineage has this one `above`
    outbound: "Stamped[Turn]" = _STAMPED  # the requests that its server sent in order to answer it
    passed_on: int | None = None  # the position from which its server is known to ask a model in its turn
    item_ids: dict[str, int] = {}  # the ids of the reply's stored items, and where each came
    signatures: Stamped[Signature] = _STAMPED
    withdrawn_signatures: Stamped[int] = _STAMPED  # how many of the first of those the server has taken back
    detected: Stamped[Dialect] = _STAMPED
    status: Stamped[Status] = _STAMPED
    model: Stamped[str] = _STAMPED
    phases: Stamped[str] = _STAMPED
    citations: Stamped[Citation] = _STAMPED
    usage: Stamped[Usage] = _STAMPED
    billing: Stamped[Billing] = _STAMPED
    finish: Stamped[str] = _STAMPED
    error: Stamped[Error | None] = _STAMPED

    @property
    def thread(self) -> Thread:
        """Known once the request has been sent whole, or the reply has begun."""
        return self.lineage[0][1].thread

    @property
    def continues(self) -> "Turn | None":
        """The turn before this one in its conversation."""
        return self.lineage[0][1].continues if self.lineage else None

    @property
    def caller(self) -> ToolCall | None:
        """The tool call that caused this turn. That of a plain request may come late, so rules ask `lineage.at`."""
        return self.lineage[-1][1].caller if self.lineage else None

    @property
    def inbound(self) -> "Turn | None":
        """The request that a gateway or a service of the program's was answering when it sent this one."""
        return self.lineage[0][1].inbound if self.lineage else None

    @property
    def forwards(self) -> "Turn | None":
        """The other side of a gateway: the inbound request that this one passes on."""
        return self.inbound if self.lineage and self.lineage[0][1].is_forwarded else None

    def tries(self, position: int) -> "list[Turn]":
        """Return the turns in which a gateway passed this request on, with its retries and fallbacks."""
        return [sent for _, sent in self.outbound.upto(position) if sent.forwards]

    def answered_by(self, position: int) -> "Turn | None":
        """Return the try whose reply a gateway had to pass back: the first that did not fail, or else the last."""
        tries = self.tries(position)
        return next((sent for sent in tries if not sent.has_failed(position)), tries[-1] if tries else None)

    def is_plain_http(self, position: int) -> bool:
        """Whether it is an ordinary request of a tool's, to a service or for telemetry, which no dialect reads."""
        return self.may_be_plain_http and not (self.request_at(position) or self.detected.at(position))

    def counts_as_a_turn(self, position: int) -> bool:
        """A plain request is not a model's turn, and a gateway's pair is counted on its outbound side."""
        return not (self.is_plain_http(position) or self.tries(position))

    def is_paid_for(self, position: int) -> bool:
        """Whether its tokens count. A gateway's or a service's do only if the model behind it gave no count."""
        if self.passed_on is None or position < self.passed_on:
            return True
        asked = [sent for _, sent in self.outbound.upto(position) if not sent.is_plain_http(position)]
        has_no_count = (sent.status_at(position) != "streaming" and not sent.usage.at(position) for sent in asked)
        return bool(asked) and all(has_no_count)

    @property
    def repeats(self) -> "Turn | None":
        """The latest earlier turn that sent the same conversation, as when this one is a retry."""
        return self.lineage[0][1].repeats if self.lineage else None

    @property
    def parent_number(self) -> int | None:
        return self.lineage[0][1].parent if self.lineage else None

    @property
    def first_stream(self) -> Stream:
        """The stream of the request itself. Any later streams resume its reply."""
        return self.request.stream

    @property
    def site(self) -> Frame | None:
        """The line of the program's own code that made the request. `request.record.frames` also has its callers."""
        return own_frame(self.request.record.frames)

    @property
    def test(self) -> str | None:
        """pytest's id of the test that made the request."""
        return self.request.record.test or None

    def request_at(self, position: int) -> TurnRequest | None:
        """Return the request, if a dialect had parsed it by `position`."""
        return self.request if self.request.is_parsed and self.request.position <= position else None

    def parts_at(self, position: int) -> list[Part]:
        return self.parts[: bisect_right(self.parts, position, key=_position)]

    def streams_at(self, position: int) -> list[Stream]:
        return [stream for stream in self.streams if stream.position <= position]

    def dialect_at(self, position: int) -> Dialect:
        """The generic dialect until another is detected."""
        return self.detected.at(position) or GENERIC

    def dialect_name(self, position: int) -> str:
        """Empty until a dialect is detected."""
        return dialect.name if (dialect := self.detected.at(position)) else ""

    def status_at(self, position: int) -> Status:
        return self.status.at(position) or "streaming"

    def has_failed(self, position: int) -> bool:
        return self.status_at(position) in ("error", "cut", "cancelled")

    def is_over(self, position: int) -> bool:
        """Whether its terminal event had come."""
        return self.terminal is not None and self.terminal <= position

    def charges_at(self, position: int) -> list[Charge]:
        """One charge for each time that the server ran a model for this turn. There is none without a usage."""
        usage = self.usage.at(position)
        return charges_in(usage, self.dialect_at(position).tokens) if usage else []

    def tokens_at(self, position: int) -> Tokens:
        """All the tokens that were billed. Every screen and export shows these."""
        return sum((charge.tokens for charge in self.charges_at(position)), Tokens())

    def own_tokens_at(self, position: int) -> Tokens:
        """The tokens of the prompt and the reply themselves, without those of an advisor or a compaction."""
        usage = self.usage.at(position)
        return self.dialect_at(position).tokens(usage) if usage else Tokens()

    def model_at(self, position: int) -> str | None:
        """The model that the reply named, or else the one asked for."""
        request = self.request_at(position)
        return self.model.at(position) or (request.model if request else None)

    def times_at(self, position: int) -> tuple[int | None, int | None]:
        """When it began and, once it has, when it closed, in microseconds."""
        close = self.streams_at(position)[-1].close_at(position)
        return self.request.record.t, close.t if close else None

    def event_count(self, position: int) -> int:
        return bisect_right(self.events, position)

    def repeat_count(self, position: int) -> int:
        return bisect_right(self.repeated_events, position)

    def shows_its_events(self, position: int) -> bool:
        """Whether to show its raw events when they add up to no text and no call."""
        return self.dialect_at(position).shows_events

    def wants_profile(self, position: int) -> bool:
        """Whether it has streamed to its end in a way that no dialect knows."""
        is_unknown = self.dialect_at(position).is_generic and self.event_count(position) > 1
        is_a_tools = self.is_plain_http(position) and self.request.record.server_process is None
        return is_unknown and not is_a_tools and self.status_at(position) != "streaming"

    def body_position(self, position: int) -> int | None:
        return self.document if self.document is not None and self.document <= position else None

    def standing(self, position: int = sys.maxsize) -> list[Part]:
        """The parts so far, less those that the server has withdrawn."""
        return [part for part in self.parts_at(position) if not is_withdrawn(part, position)]

    def passages(self, kind: PassageKind, position: int = sys.maxsize) -> list[Passage]:
        return [part for part in self.standing(position) if isinstance(part, Passage) and part.kind == kind]

    def calls(self, position: int = sys.maxsize) -> list[ToolCall]:
        return [part for part in self.standing(position) if isinstance(part, ToolCall)]

    def _prompt_at(self, position: int) -> str | None:
        """A transcript of the user's speech, or the request's prompt, or else what the reply says that a user said."""
        asides = self.passages("aside", position)
        if spoken := "".join(aside.text.at(position) for aside in asides if aside.voice == SPEAKER):
            return spoken.strip()
        if request := self.request_at(position):
            return request.prompt
        return next((aside.text.at(position) for aside in asides if aside.voice == "user"), None)

    def view(self, position: int) -> TurnView:
        texts: dict[PassageKind, list[str]] = {"text": [], "thinking": [], "refusal": []}
        calls: list[ToolCall] = []
        for part in self.standing(position):
            if isinstance(part, ToolCall):
                calls.append(part)
            elif part.kind in texts:
                texts[part.kind].append(part.text.at(position))
        lineage = self.lineage.at(position)
        choices = sorted(self.passages("choice"), key=lambda passage: passage.choice)
        start, end = self.times_at(position)
        site = self.site
        view = TurnView(
            turn=self.number,
            streams=[stream.number for stream in self.streams_at(position)],
            dialect=self.dialect_at(position).name,
            status=self.status_at(position),
            prompt=self._prompt_at(position),
            text="".join(texts["text"]),
            thinking="".join(texts["thinking"]),
            events=self.event_count(position),
            finish_reason=self.finish.at(position),
            usage=self.usage.at(position),
            error=self.error.at(position),
            tool_calls=[call.view(position) for call in calls if not call.vendor],
            vendor_tool_calls=[call.view(position) for call in calls if call.vendor],
            refusal="".join(texts["refusal"]),
            other_choices=[passage.text.at(position) for passage in choices if passage.position <= position],
            citations=[citation for _, citation in self.citations.upto(position)],
            phases=[phase for _, phase in self.phases.upto(position)],
            model=self.model.at(position),
            repeated_events=self.repeat_count(position),
            url=self.request.url or None,
            started=None if start is None else start / 1e6,
            duration=None if start is None or end is None else (end - start) / 1e6,
            tokens=self.tokens_at(position),
            site=SiteView(site.file, site.line, site.function) if site else None,
            test=self.test,
            plain_http=self.is_plain_http(position),
        )
        return _with_lineage(view, lineage, position) if lineage else view


def _with_lineage(view: TurnView, lineage: Lineage, position: int) -> TurnView:
    caller, inbound = lineage.caller, lineage.inbound
    return replace(
        view,
        thread=lineage.thread.number,
        parent=lineage.parent,
        caller=CallerView(caller.turn, caller.id.at(position), caller.name.at(position) or "") if caller else None,
        inbound=inbound.number if inbound else None,
        forwarded=lineage.is_forwarded,
    )
