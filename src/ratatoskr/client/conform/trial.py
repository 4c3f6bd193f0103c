"""Hold the short conversation that `conform` judges. Only the profile's own routes are called, and /openapi.json."""

import asyncio
import copy
from contextlib import suppress

import httpx
from msgspec.structs import replace

from ratatoskr.client.backend import Backend
from ratatoskr.client.capture import Capture
from ratatoskr.client.conform.openapi import ApiOperation, operations_in
from ratatoskr.client.conversation import Conversation, ConversationSettings, TurnOutcome
from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.dialects.profiles.schema import Route
from ratatoskr.timeline.turn import Turn

_OPENAPI = "/openapi.json"
_SECONDS_FOR_REST = 10.0
_EVENTS_BEFORE_A_BREAK = 2


class Trial:
    """Up to three turns with one prompt: a `plain` one, one that is `cancelled`, and one that is cut and `resumed`."""

    def __init__(self, capture: Capture, server: Backend, prompt: str, seconds: float) -> None:
        self.server = server
        self.seconds = seconds
        self.step = "a turn"  # what is being tried
        self.operations: list[ApiOperation] = []
        self.prefix = ""  # the path that the server's URL puts before each route
        self.plain = self.cancelled = self.resumed = TurnOutcome(problem="it needs a turn that ends well")
        self.capture = capture
        self.prompt = prompt

    async def run(self, choice: str | None) -> None:
        # With a wrong name for the terminal event, a client that may resume would wait for it again and again.
        direct = copy.copy(self.server)
        direct.profile = replace(self.server.profile, resume=None)
        async with Conversation(self.capture.writer, direct, ConversationSettings(choice)) as conversation:
            self.plain = await conversation.say_within(self.prompt, self.seconds)
            if conversation.unreachable:
                raise RatatoskrError(conversation.unreachable)
            await conversation.settle(_SECONDS_FOR_REST)
            turn = self.turn_of(self.plain)
            events = len(turn.events) if turn else 0
            early = max(min(_EVENTS_BEFORE_A_BREAK, events - 2), 1)
            if events and not self.plain.timed_out:
                self.step = "a cancel"
                self.cancelled = await conversation.say_within(self.prompt, self.seconds, cancel_after=early)
                await conversation.settle(_SECONDS_FOR_REST)
        if self.server.profile.history and conversation.session and events:
            self.step = "the history"
            settings = ConversationSettings(choice, conversation.session, channels=False)
            async with Conversation(self.capture.writer, self.server, settings) as reopened:
                await reopened.listed()
        if self.server.profile.resume and turn and turn.terminal is not None and events:
            self.step = "a resume"
            settings = ConversationSettings(choice, channels=False)
            async with Conversation(self.capture.writer, self.server, settings) as conversation:
                self.resumed = await conversation.say_within(self.prompt, self.seconds, cut_after=early)
        self.operations = await self._read_openapi()

    def turn_of(self, outcome: TurnOutcome) -> Turn | None:
        self.capture.indexer.advance()
        return outcome.turn_in(self.capture.indexer.timeline)

    async def _read_openapi(self) -> list[ApiOperation]:
        """Read the operations in /openapi.json. It is looked for beside the API and then at the root of its host."""
        async with self.server.client(None) as client:
            request = self.server.request(client, Route(route=f"GET {_OPENAPI}"), {})
            prefix = self.prefix = request.url.path.removesuffix(_OPENAPI)
            for path in dict.fromkeys([prefix + _OPENAPI, _OPENAPI]):
                request.url = request.url.copy_with(path=path)
                with suppress(httpx.HTTPError, TimeoutError):
                    response = await asyncio.wait_for(client.send(request), _SECONDS_FOR_REST)
                    if operations := operations_in(jsontext.loads_or(response.content), prefix):
                        return operations
        return []
