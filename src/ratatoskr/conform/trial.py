"""Hold the short conversation that `conform` judges. Only the profile's own routes are called, and /openapi.json."""

import asyncio
import copy
from collections.abc import Callable
from contextlib import suppress

import httpx
from msgspec import Struct
from msgspec.structs import replace

from ratatoskr import jsontext
from ratatoskr.client.backend import Backend
from ratatoskr.client.conversation import Conversation
from ratatoskr.conform.openapi import ApiOperation, operations_in
from ratatoskr.errors import RatatoskrError
from ratatoskr.profiles.schema import Route
from ratatoskr.recording.writer import Writer
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.timeline.turn import Turn

_OPENAPI = "/openapi.json"
_SECONDS_FOR_REST = 10.0
_EVENTS_BEFORE_A_BREAK = 2


class TrialTurn(Struct):
    """`turn` is None where it was never sent, and `problem` then says why."""

    turn: Turn | None = None
    problem: str = ""
    timed_out: bool = False


class Trial:
    def __init__(self, writer: Writer, server: Backend, indexer: Indexer, prompt: str, seconds: float) -> None:
        self.profile = server.profile
        self.timeline = indexer.timeline
        self.seconds = seconds
        self.operations: list[ApiOperation] = []
        self.prefix = ""  # the path that the server's URL puts before each route
        self.plain = self.cancelled = self.resumed = TrialTurn(problem="it needs a turn that ends well")
        self.has_key = bool(server.key)
        self._writer = writer
        self._server = server
        self._indexer = indexer
        self._prompt = prompt

    async def run(self, choice: str | None, progress: Callable[[str], None]) -> None:
        # With a wrong name for the terminal event, a client that may resume would wait for it again and again.
        direct = copy.copy(self._server)
        direct.profile = replace(self.profile, resume=None)
        async with Conversation(self._writer, direct, choice=choice) as conversation:
            progress("a turn")
            self.plain = await self._say(conversation)
            if conversation.unreachable:
                raise RatatoskrError(conversation.unreachable)
            await conversation.settle(_SECONDS_FOR_REST)
            events = len(self.plain.turn.events) if self.plain.turn else 0
            early = max(min(_EVENTS_BEFORE_A_BREAK, events - 2), 1)
            if events and not self.plain.timed_out:
                progress("a cancel")
                self.cancelled = await self._say(conversation, cancel_after=early)
                await conversation.settle(_SECONDS_FOR_REST)
        if self.profile.resume and self.plain.turn and self.plain.turn.terminal is not None and events:
            progress("a resume")
            async with Conversation(self._writer, self._server, choice=choice, channels=False) as conversation:
                self.resumed = await self._say(conversation, cut_after=early)
        self._indexer.advance()
        self.operations = await self._read_openapi()

    async def _say(self, conversation: Conversation, **faults: int) -> TrialTurn:
        attempt = TrialTurn()

        def give_up() -> None:
            attempt.timed_out = True
            conversation.cancel()
            conversation.cancel()  # the second one closes the stream

        timer = asyncio.get_running_loop().call_later(self.seconds, give_up)
        outcome = await conversation.say(self._prompt, **faults)
        timer.cancel()
        self._indexer.advance()
        stream = self.timeline.streams.get(outcome.streams[0]) if outcome.streams else None
        attempt.turn = self.timeline.turns[stream.turn] if stream and stream.turn is not None else None
        attempt.problem = outcome.problem
        return attempt

    async def _read_openapi(self) -> list[ApiOperation]:
        """From beside the API, or else from the root of its host."""
        async with self._server.client(None) as client:
            request = self._server.request(client, Route(route=f"GET {_OPENAPI}"), {})
            prefix = self.prefix = request.url.path.removesuffix(_OPENAPI)
            for path in dict.fromkeys([prefix + _OPENAPI, _OPENAPI]):
                request.url = request.url.copy_with(path=path)
                with suppress(httpx.HTTPError, TimeoutError):
                    response = await asyncio.wait_for(client.send(request), _SECONDS_FOR_REST)
                    if operations := operations_in(jsontext.loads_or(response.content), prefix):
                        return operations
        return []
