"""`shrink`: find the smallest request that still fails in the same way.

It takes pieces out in stages, from whole exchanges down to the fields of a tool, and then cuts the texts that are left.
A piece is a list of pointers that must go together, such as a call and its result. Each try is sent to the server.
"""

import asyncio
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from msgspec import Struct

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.client.capture import Feedback
from ratatoskr.client.resend.sending import RecordedRequest
from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import Json, as_object
from ratatoskr.core.narrowing import narrowed, smallest
from ratatoskr.core.pointer import JsonEdit, child_pointer, edited, leaves, lookup
from ratatoskr.core.records import Header
from ratatoskr.core.wire import statuses
from ratatoskr.dialects.demands import demands_of
from ratatoskr.dialects.elements import Element, ParsedRequest
from ratatoskr.dialects.normalise import without_generated_ids
from ratatoskr.recording.writer import Writer
from ratatoskr.timeline.opening import open_timeline
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_STAND_IN = "x"

Piece: TypeAlias = list[str]

_ALWAYS_KEPT = ("model", "stream")
# These say nothing about the request, so the search stops when it meets one.
_SERVER_IS_BUSY = statuses.TEMPORARY.difference(statuses.MAY_REFUSE_THE_CONTENT)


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
    steady = re.sub(r"\d[\d,.]*", "0", without_generated_ids(message))[:160]
    codes = [finding.code for finding in Checker(timeline).gravest_first(turn)]
    return Failure(response.status if response else 0, message, steady, codes)


def _same_failure_test(recorded: Failure, first: Failure, until: str | None) -> Callable[[Failure], bool]:
    """How to tell that a smaller request still fails. `first` is how the unchanged request went when sent again."""
    code = until or ("" if recorded.message else recorded.codes[0])
    # Only the status must be the recorded one, because another server may word the same refusal in its own way.
    fails_again = code in first.codes if code else bool(first.message) and first.status == recorded.status
    if not fails_again:
        raise RatatoskrError(
            f"the request does not fail in the same way now: sent again unchanged, it gives {first.words}, and not "
            f"{code or recorded.words}; `resend --times 10` shows how often it fails"
        )
    if code:
        return lambda now: code in now.codes
    return lambda now: (now.status, now.error) == (first.status, first.error)


class _Stopped(Exception):
    pass


class Shrinker:
    """`best` is the recording of the smallest request so far that failed. Recordings go in `folder`."""

    def __init__(
        self, request: RecordedRequest, folder: Path, budget: int, feedback: Feedback, command: list[str]
    ) -> None:
        self._request, self._folder, self._budget, self._feedback = request, folder, budget, feedback
        self._header = Header(origin="live", command=command)
        self.body, self.best = request.body, folder
        self.sent = 0
        self.stopped = ""  # why it ended early
        self._is_same: Callable[[Failure], bool] = bool
        self._tried: dict[int, bool] = {}  # by the hash of a body

    def run(self, recorded: Failure, until: str | None) -> None:
        if (request := self._request.ask(self.body)) is None:
            raise RatatoskrError(
                "this turn's request is in a format that Ratatoskr does not know, so it cannot be taken apart; "
                "use `resend --drop` to leave parts out yourself"
            )
        if request.history == "none":
            raise RatatoskrError("this turn calls a tool, which each try would really run; shrink a model's turn")
        if not (until or recorded.message or recorded.codes):
            raise RatatoskrError(
                "this turn did not fail; choose another, or name the finding to keep with --until CODE"
            )
        self._request.check(self.body)
        self._feedback.say(f"sending at most {self._budget:,} requests to {self._request.place}")
        self.best, first = self._send(self.body)
        self._is_same = _same_failure_test(recorded, first, until)
        try:
            for stage in (_exchanges, _messages, _tools, _parameters, _parts, _tool_fields):
                self._take_out(stage(self._ask(), self.body))
            for pointer in _texts(self._ask(), self.body):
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
            return self._fails(_without(body, [found[at] for at in set(range(len(found))).difference(kept)]))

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
            request = self._request.ask(body)
            self._tried[key] = False
            if request and any(element.role != "system" for element in request.elements):
                path, failure = self._send(body)
                self._tried[key] = self._is_same(failure)
                if not self._tried[key] and failure.status in _SERVER_IS_BUSY:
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
        with open_timeline(writer.path) as timeline:
            return writer.path, failure_of(timeline, timeline.turns[0])


def _exchanges(request: ParsedRequest, body: Json) -> list[Piece]:
    """Each user's message with all that follows it, so that roles still alternate. The last exchange always stays."""
    return _grouped(request, lambda before, roles: roles == {"user"})[:-1]


def _messages(request: ParsedRequest, body: Json) -> list[Piece]:
    """Each message. A reply's items make one piece, together with the results of its calls."""
    return _grouped(request, lambda before, roles: "tool" not in roles and not (before == roles == {"assistant"}))


def _parts(request: ParsedRequest, body: Json) -> list[Piece]:
    """System text and the parts of messages. A call goes with its result."""
    pieces: dict[str, Piece] = {}
    for elements in request.by_message():
        for element in elements:
            if element.kind != "tool":
                is_paired = element.kind in ("call", "result")
                pointer = _removable(element, request) if len(elements) == 1 else element.pointer
                pieces.setdefault(f"{element.id or element.name}" if is_paired else pointer, []).append(pointer)
    return list(pieces.values())


def _tools(request: ParsedRequest, body: Json) -> list[Piece]:
    return [[element.pointer] for element in request.elements if element.kind == "tool"]


def _parameters(request: ParsedRequest, body: Json) -> list[Piece]:
    """Each parameter. The output limit stays, or a request that no longer fails could run up a bill."""
    limit = demands_of(request.parameters).limit
    kept = (*_ALWAYS_KEPT, limit.pointer.split("/")[1] if limit else "")
    return [[child_pointer("", name)] for name in request.parameters if name in body and name not in kept]


def _tool_fields(request: ParsedRequest, body: Json) -> list[Piece]:
    """The descriptions and properties of the tools that are left."""
    return [[pointer] for (tool,) in _tools(request, body) for pointer in _fields(lookup(body, tool), tool)]


def _texts(request: ParsedRequest, body: Json) -> list[str]:
    """The pointers of the texts that can be cut."""
    found = (
        element
        for element in request.elements
        if element.kind in ("text", "system", "result") and isinstance(element.value, str)
    )
    return [
        at
        for element in found
        for at, text in leaves(lookup(body, element.pointer), element.pointer)
        if text == element.value
    ]


def _without(body: Json, pieces: list[Piece]) -> Json:
    """The body without these pieces. A list or object that they leave empty goes too, as servers refuse empty ones."""
    pointers = {pointer for piece in pieces for pointer in piece}
    # Later items go first, so that the indexes of the earlier ones stay right.
    for pointer in sorted(pointers, key=lambda pointer: [step.zfill(12) for step in pointer.split("/")], reverse=True):
        while _is_present(body, pointer):
            body = edited(body, [JsonEdit("drop", pointer)])
            pointer = pointer.rpartition("/")[0]
            if not pointer or lookup(body, pointer) not in ([], {}) or pointer.endswith("/properties"):
                break
    return body


def _is_present(body: Json, pointer: str) -> bool:
    parent, _, key = pointer.rpartition("/")
    return lookup(body, pointer) is not None or key in as_object(lookup(body, parent))


def _grouped(request: ParsedRequest, starts_a_group: Callable[[set[str], set[str]], bool]) -> list[Piece]:
    groups: list[Piece] = []
    before: set[str] = set()
    for section in request.sections:
        for index in range(len(section.values) if section.is_list else 0):
            roles: set[str] = {element.role for element in section.elements_of(index)}
            if roles != {"system"}:
                if not groups or starts_a_group(before, roles):
                    groups.append([])
                groups[-1].append(section.pointer_of(index))
                before = roles
    return groups


def _removable(element: Element, request: ParsedRequest) -> str:
    """The pointer of the message that an element fills."""
    section = next(section for section in request.sections if f"{element.pointer}/".startswith(f"{section.pointer}/"))
    steps = element.pointer.removeprefix(section.pointer).split("/")
    return section.pointer + (f"/{steps[1]}" if section.is_list else "")


def _fields(value: Json, pointer: str) -> Iterator[str]:
    for key, inner in as_object(value).items():
        if key in ("description", "required") or pointer.endswith("/properties"):
            yield child_pointer(pointer, key)
        else:
            yield from _fields(inner, child_pointer(pointer, key))
