"""`shrink`: the smallest request that still fails in the same way."""

import asyncio
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.client.capture import Feedback
from ratatoskr.client.resend import pieces
from ratatoskr.client.resend.sending import Resendable
from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import Json
from ratatoskr.core.narrowing import narrowed, smallest
from ratatoskr.core.pointer import JsonEdit, edited, lookup
from ratatoskr.core.records import Header
from ratatoskr.core.wire import statuses
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.steady import steady_text
from ratatoskr.recording.writer import Writer
from ratatoskr.timeline.opening import open_timeline
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_STAGES = (pieces.exchanges, pieces.messages, pieces.tools, pieces.parameters, pieces.parts, pieces.tool_fields)
_STAND_IN = "x"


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
            for stage in _STAGES:
                self._take_out(stage(self._ask(), self.body))
            for pointer in pieces.texts(self._ask(), self.body):
                self._cut(pointer)
        except KeyboardInterrupt:
            self.stopped = "it was interrupted"
        except (_Stopped, RatatoskrError) as why:
            self.stopped = str(why)

    def _ask(self) -> ParsedRequest:
        return self._request.ask(self.body) or ParsedRequest()

    def _take_out(self, found: list[pieces.Piece]) -> None:
        body = self.body

        def fails(kept: Sequence[int]) -> bool:
            return self._fails(pieces.without(body, [found[at] for at in set(range(len(found))).difference(kept)]))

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
