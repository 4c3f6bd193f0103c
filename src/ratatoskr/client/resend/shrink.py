"""`shrink`: the smallest request that still fails in the same way."""

import asyncio
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from msgspec import Struct

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.client.capture import Feedback
from ratatoskr.client.resend.sending import Resendable
from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import Json, as_object
from ratatoskr.core.narrowing import narrowed, smallest
from ratatoskr.core.pointer import JsonEdit, child_pointer, edited, leaves, lookup
from ratatoskr.core.records import Header
from ratatoskr.core.wire import statuses
from ratatoskr.dialects.demands import demands_of
from ratatoskr.dialects.elements import Element, ParsedRequest
from ratatoskr.dialects.steady import steady_text
from ratatoskr.recording.writer import Writer
from ratatoskr.timeline.opening import open_timeline
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_STAND_IN = "x"

Piece: TypeAlias = list[str]

_ALWAYS_KEPT = ("model", "stream")


class Failure(Struct, frozen=True):
    """How a turn went. `error` lacks its numbers and ids, which change as the request shrinks."""

    status: int
    message: str
    error: str
    codes: list[str]  # of its findings, the gravest first

    @property
    def words(self) -> str:
        return self.message or ", ".join(self.codes) or "no failure"


def failure_of(timeline: Timeline, turn: Turn) -> Failure:
    error, response = turn.error.at(timeline.last), turn.streams[-1].response
    message = error.message if error else ""
    steady = re.sub(r"\d[\d,.]*", "0", steady_text(message))[:160]
    codes = [each.code for each in Checker(timeline).gravest_first(turn)]
    return Failure(response.status if response else 0, message, steady, codes)


class _Stopped(Exception):
    pass


class Shrinker:
    """`best` is the recording of the smallest request so far that failed. Recordings go in `folder`."""

    def __init__(self, request: Resendable, folder: Path, budget: int, feedback: Feedback, command: list[str]) -> None:
        self._request, self._folder, self._budget, self._feedback = request, folder, budget, feedback
        self._header = Header(origin="live", command=command)
        self.body, self.best = request.body, folder
        self.sent = 0
        self.stopped = ""  # why it ended early
        self._is_same: Callable[[Failure], bool] = bool
        self._tried: dict[int, bool] = {}  # by the hash of a body

    def run(self, recorded: Failure, until: str | None) -> None:
        if self._request.ask(self.body) is None:
            raise RatatoskrError("no dialect can read this turn's request, so it cannot be taken apart")
        if not (until or recorded.message or recorded.codes):
            raise RatatoskrError("this turn did not fail; say what to keep with --until CODE")
        self._request.check(self.body)
        self._feedback.say(f"sending at most {self._budget:,} requests to {self._request.place}")
        self.best, first = self._send(self.body)
        code = until or ("" if recorded.message else recorded.codes[0])
        # Another server may word the same refusal in its own way.
        if not (code in first.codes if code else first.message and first.status == recorded.status):
            raise RatatoskrError(f"sent again unchanged, it gives {first.words}, and not {code or recorded.words}")
        self._is_same = lambda now: (
            code in now.codes if code else (now.status, now.error) == (first.status, first.error)
        )
        try:
            for stage in (exchanges, messages, tools, parameters, parts, tool_fields):
                self._take_out(stage(self._ask(), self.body))
            for pointer in texts(self._ask(), self.body):
                self._cut(pointer)
        except KeyboardInterrupt:
            self.stopped = "it was interrupted"
        except (_Stopped, RatatoskrError) as why:
            self.stopped = str(why)

    def _ask(self) -> ParsedRequest:
        return self._request.ask(self.body) or ParsedRequest()

    def _take_out(self, found: list[Piece]) -> None:
        body = self.body

        def fails(kept: Sequence[int]) -> bool:
            return self._fails(without(body, [found[at] for at in set(range(len(found))).difference(kept)]))

        smallest(range(len(found)), fails)

    def _cut(self, pointer: str) -> None:
        body, text = self.body, lookup(self.body, pointer)

        def fails(words: Sequence[str]) -> bool:
            return self._fails(edited(body, [JsonEdit("set", pointer, "".join(words))]))

        if len(text) > len(_STAND_IN) and not fails(_STAND_IN):
            narrowed(re.findall(r"\s*\S{1,40}|\s+", text), fails)

    def _fails(self, body: Json) -> bool:
        key = hash(text := jsontext.dumps(body))
        if key not in self._tried:
            ask = self._request.ask(body)
            self._tried[key] = False
            if ask and any(each.role != "system" for each in ask.elements):
                path, failure = self._send(body)
                self._tried[key] = self._is_same(failure)
                if not self._tried[key] and failure.status in statuses.SERVER_BUSY:
                    raise _Stopped(f"the server answered {failure.words}")
                if self._tried[key] and len(text) <= len(jsontext.dumps(self.body)):
                    self.best, self.body = path, body
        return self._tried[key]

    def _send(self, body: Json) -> tuple[Path, Failure]:
        if self.sent >= self._budget:
            raise _Stopped(f"the budget of {self._budget:,} requests was used up")
        self.sent += 1
        self._feedback.update(f"request {self.sent} · the smallest so far has {len(jsontext.dumps(self.body)):,} bytes")
        with Writer(self._folder / f"{self.sent}.sse.zst", self._header, secrets=self._request.secrets) as writer:
            asyncio.run(self._request.send(writer, body))
        with open_timeline(writer.path, hide_echoes=True) as timeline:
            return writer.path, failure_of(timeline, timeline.turns[0])


def exchanges(ask: ParsedRequest, body: Json) -> list[Piece]:
    """A person's message with all that follows it, so that roles still alternate. The last one stays."""
    return _grouped(ask, lambda before, roles: roles == {"user"})[:-1]


def messages(ask: ParsedRequest, body: Json) -> list[Piece]:
    """A reply stays with its results, and its own items with each other."""
    return _grouped(ask, lambda before, roles: "tool" not in roles and not (before == roles == {"assistant"}))


def parts(ask: ParsedRequest, body: Json) -> list[Piece]:
    """System text and the parts of messages. A call goes with its result."""
    pieces: dict[str, Piece] = {}
    for elements in ask.by_message():
        for each in elements:
            if each.kind != "tool":
                is_paired = each.kind in ("call", "result")
                pointer = _removable(each, ask) if len(elements) == 1 else each.pointer
                pieces.setdefault(f"{each.id or each.name}" if is_paired else pointer, []).append(pointer)
    return list(pieces.values())


def tools(ask: ParsedRequest, body: Json) -> list[Piece]:
    return [[each.pointer] for each in ask.elements if each.kind == "tool"]


def parameters(ask: ParsedRequest, body: Json) -> list[Piece]:
    """The output limit stays, or a request that no longer fails could run up a bill."""
    limit = demands_of(ask.parameters).limit
    kept = (*_ALWAYS_KEPT, limit.pointer.split("/")[1] if limit else "")
    return [[child_pointer("", name)] for name in ask.parameters if name in body and name not in kept]


def tool_fields(ask: ParsedRequest, body: Json) -> list[Piece]:
    """The descriptions and properties of the tools that are left."""
    return [[pointer] for (tool,) in tools(ask, body) for pointer in _fields(lookup(body, tool), tool)]


def texts(ask: ParsedRequest, body: Json) -> list[str]:
    """The pointers of the texts that can be cut."""
    found = (each for each in ask.elements if each.kind in ("text", "system", "result") and isinstance(each.value, str))
    return [at for each in found for at, text in leaves(lookup(body, each.pointer), each.pointer) if text == each.value]


def without(body: Json, pieces: list[Piece]) -> Json:
    """A list that loses its last item goes too, as servers refuse empty ones."""
    pointers = {pointer for piece in pieces for pointer in piece}
    for pointer in sorted(pointers, key=lambda each: [step.zfill(12) for step in each.split("/")], reverse=True):
        while lookup(body, pointer) is not None or pointer.rpartition("/")[2] in as_object(
            lookup(body, pointer.rpartition("/")[0])
        ):
            body, pointer = edited(body, [JsonEdit("drop", pointer)]), pointer.rpartition("/")[0]
            if not pointer or lookup(body, pointer) not in ([], {}) or pointer.endswith("/properties"):
                break
    return body


def _grouped(ask: ParsedRequest, starts_a_group: Callable[[set[str], set[str]], bool]) -> list[Piece]:
    groups: list[Piece] = []
    before: set[str] = set()
    for section in ask.sections:
        for index in range(len(section.values) if section.is_list else 0):
            roles: set[str] = {each.role for each in section.elements_of(index)}
            if roles != {"system"}:
                groups += [[]] * (not groups or starts_a_group(before, roles))
                groups[-1] = [*groups[-1], section.pointer_of(index)]
                before = roles
    return groups


def _removable(element: Element, ask: ParsedRequest) -> str:
    """The pointer of the message that an element fills."""
    section = next(each for each in ask.sections if f"{element.pointer}/".startswith(f"{each.pointer}/"))
    steps = element.pointer.removeprefix(section.pointer).split("/")
    return section.pointer + (f"/{steps[1]}" if section.is_list else "")


def _fields(value: Json, pointer: str) -> Iterator[str]:
    for key, inner in as_object(value).items():
        if key in ("description", "required") or pointer.endswith("/properties"):
            yield child_pointer(pointer, key)
        else:
            yield from _fields(inner, child_pointer(pointer, key))
