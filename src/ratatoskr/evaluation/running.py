"""Send a set of prompts to a server, each in a conversation of its own, into one recording."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from ratatoskr.client.backend import Backend
from ratatoskr.client.conversation import Conversation
from ratatoskr.evaluation.prompts import Prompt
from ratatoskr.evaluation.report import Attempt
from ratatoskr.recording.writer import Writer

_SECONDS_TO_STOP = 5.0  # for a cancel to be confirmed, and then for the stream to close


class Evaluation:
    """`attempts` grows as samples end, and may be read from another thread."""

    def __init__(self, writer: Writer, server: Backend, *, model: str | None, seconds: float) -> None:
        self.attempts: list[Attempt] = []
        self._writer = writer
        self._server = server
        self._model = model
        self._seconds = seconds

    async def run(self, prompts: list[Prompt], repeat: int, concurrency: int) -> None:
        """The whole set is run before any of it is repeated, so that a repeat is not just a cache hit."""
        waiting = ((prompt, count) for count in range(repeat) for prompt in prompts)
        await asyncio.gather(*(self._work(waiting) for _ in range(min(concurrency, repeat * len(prompts)))))

    async def _work(self, waiting: Iterator[tuple[Prompt, int]]) -> None:
        for prompt, count in waiting:
            async with Conversation(self._writer, self._server, choice=self._model, channels=False) as conversation:
                await conversation.listed()  # or that request would share the server with the one being timed
                self.attempts.append(Attempt(prompt, count, *await self._say(conversation, prompt.text)))

    async def _say(self, conversation: Conversation, text: str) -> tuple[int | None, str]:
        """The turn's first stream, and any problem that the recording will not show."""
        saying = asyncio.create_task(conversation.say(text))
        try:
            await asyncio.wait([saying], timeout=self._seconds)
            problem = "" if saying.done() else f"not finished after {self._seconds:g} s"
            while not saying.done():  # a second cancel closes the stream
                conversation.cancel()
                await asyncio.wait([saying], timeout=min(self._seconds, _SECONDS_TO_STOP))
        finally:
            saying.cancel()
            with suppress(asyncio.CancelledError):
                await saying
        outcome = saying.result()
        return outcome.streams[0] if outcome.streams else None, problem or outcome.problem
