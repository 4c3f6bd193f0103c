"""A turn: one request and its reply, as they stood at any position."""

import sys
from array import array
from bisect import bisect_right
from typing import Any, Literal, TypeAlias

from msgspec import Struct, field

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.core.records import Frame
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.facts import Citation, Error, Signature, ToolResult, Usage
from ratatoskr.dialects.generic import DIALECT as GENERIC
from ratatoskr.dialects.tokens import Tokens
from ratatoskr.timeline.program import SiteView, own_frame
from ratatoskr.timeline.request import TurnRequest
from ratatoskr.timeline.stamped import GrowingText, Stamped
from ratatoskr.timeline.stream import Stream

Status: TypeAlias = Literal["streaming", "done", "cancelled", "error", "cut"]
PassageKind: TypeAlias = Literal["text", "thinking", "refusal", "choice", "aside"]  # the last is not the model's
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
    id: Stamped[str] = _STAMPED
    name: Stamped[str] = _STAMPED
    arguments: GrowingText = field(default_factory=GrowingText)
    ended: int | None = None  # the position that completed the arguments
    result: Stamped[ToolResult] = _STAMPED
    answered_in: int | None = None  # the later turn whose request carried the result, if it did not stream
    started: "Stamped[Turn]" = _STAMPED  # the first turns of sub-agents, and calls to a tool's server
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
    """One conversation in a run."""

    number: int
    caller: ToolCall | None  # the tool call that started it
    turns: "Stamped[Turn]" = _STAMPED


class Lineage(Struct):
    """Where a turn stands in the run."""

    thread: Thread
    continues: "Turn | None" = None
    caller: ToolCall | None = None  # the tool call that caused it
    repeats: "Turn | None" = None  # the latest turn that sent the same conversation

    @property
    def parent(self) -> int | None:
        """The number of the turn that this one continues, or else of the one that called it."""
        if self.continues:
            return self.continues.number
        return self.caller.turn if self.caller else None


class ToolCallView(Struct, frozen=True):
    """`arguments` is parsed JSON, or the raw string where it does not parse."""

    id: str | None
    name: str
    arguments: Json
    arguments_raw: str
    result: Json
    failed: bool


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
    cost: float | None = None  # an estimate in US dollars
    site: SiteView | None = None  # the line of the program that made the request
    test: str | None = None  # pytest's id of the test that was running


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
    item_ids: dict[str, int] = {}  # the ids of the reply's stored items, and where each came
    signatures: Stamped[Signature] = _STAMPED
    detected: Stamped[Dialect] = _STAMPED
    status: Stamped[Status] = _STAMPED
    model: Stamped[str] = _STAMPED
    phases: Stamped[str] = _STAMPED
    citations: Stamped[Citation] = _STAMPED
    usage: Stamped[Usage] = _STAMPED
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
        """The tool call that caused this turn, if it starts a sub-agent or goes to a tool's server."""
        return self.lineage[0][1].caller if self.lineage else None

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
        return self.parts[: bisect_right(self.parts, position, key=lambda part: part.position)]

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

    def is_over(self, position: int) -> bool:
        """Whether its terminal event had come."""
        return self.terminal is not None and self.terminal <= position

    def tokens_at(self, position: int) -> Tokens:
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
        return is_unknown and self.status_at(position) != "streaming"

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
        """The request's prompt or, if no request was read, the first thing that the reply says that a person said."""
        if request := self.request_at(position):
            return request.prompt
        asides = self.passages("aside", position)
        return next((aside.text.at(position) for aside in asides if aside.voice == "user"), None)

    def view(self, position: int) -> TurnView:
        def joined(kind: PassageKind) -> str:
            return "".join(passage.text.at(position) for passage in self.passages(kind, position))

        lineage = self.lineage.at(position)
        calls = self.calls(position)
        choices = sorted(self.passages("choice"), key=lambda passage: passage.choice)
        start, end = self.times_at(position)
        site = self.site
        return TurnView(
            turn=self.number,
            streams=[stream.number for stream in self.streams_at(position)],
            dialect=self.dialect_at(position).name,
            status=self.status_at(position),
            prompt=self._prompt_at(position),
            text=joined("text"),
            thinking=joined("thinking"),
            events=self.event_count(position),
            finish_reason=self.finish.at(position),
            usage=self.usage.at(position),
            error=self.error.at(position),
            tool_calls=[call.view(position) for call in calls if not call.vendor],
            vendor_tool_calls=[call.view(position) for call in calls if call.vendor],
            refusal=joined("refusal"),
            other_choices=[passage.text.at(position) for passage in choices if passage.position <= position],
            citations=[citation for _, citation in self.citations.upto(position)],
            phases=[phase for _, phase in self.phases.upto(position)],
            model=self.model.at(position),
            repeated_events=self.repeat_count(position),
            thread=lineage.thread.number if lineage else None,
            parent=lineage.parent if lineage else None,
            url=self.request.url or None,
            started=None if start is None else start / 1e6,
            duration=None if start is None or end is None else (end - start) / 1e6,
            tokens=self.tokens_at(position),
            site=SiteView(site.file, site.line, site.function) if site else None,
            test=self.test,
        )
