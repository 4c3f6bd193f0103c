"""A live session: a conversation on its own thread, which takes its prompts from another."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Self

from ratatoskr.client.backend import Backend
from ratatoskr.client.background import CaptureThread, TaskSupervisor
from ratatoskr.client.conversation import Conversation, ConversationSettings
from ratatoskr.core.controls import ChatAction
from ratatoskr.core.crash import crash_site
from ratatoskr.core.records import Note
from ratatoskr.recording.writer import Writer


class LiveSession:
    """Implements `Controls`. It runs from now until it is closed."""

    can_send = True

    def __init__(self, writer: Writer, server: Backend, settings: ConversationSettings | None = None) -> None:
        self._writer = writer
        self._conversation = Conversation(writer, server, settings)
        self._jobs: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue()
        self._listed = threading.Event()
        self._sent = self.answered = 0  # each is written by one thread only
        writer.append(Note(writer.now(), "server", str(server.url.copy_with(userinfo=b"", query=None))))
        self._thread = CaptureThread(self._run())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.stop()

    @property
    def busy(self) -> bool:
        return self._sent > self.answered and self._thread.is_alive()

    @property
    def trouble(self) -> str | None:
        if error := self._thread.error:
            return f"capture stopped on a bug in Ratatoskr: {crash_site(error)}"
        return self._writer.trouble

    def now(self) -> int:
        return self._writer.now()

    def send(self, text: str) -> None:
        self._sent += 1
        self._thread.call(self._jobs.put_nowait, partial(self._say, text))

    def cancel(self) -> None:
        self._thread.call(self._conversation.cancel)

    def choose(self, choice: str) -> None:
        self._thread.call(self._conversation.choose, choice)

    def act(self, action: ChatAction) -> None:
        conversation = self._conversation
        if action == "drop-connection":
            self._thread.call(conversation.drop_connection)
        else:
            job = conversation.start_afresh if action == "new-session" else conversation.reload_profile
            self._thread.call(self._jobs.put_nowait, job)

    def unreachable(self, patience: float) -> str:
        """Why the first request could not connect, if that is known within `patience` seconds."""
        self._listed.wait(patience)
        return self._conversation.unreachable

    async def _say(self, text: str) -> None:
        await self._conversation.say(text)
        self.answered += 1

    async def _run(self) -> None:
        try:
            async with self._conversation as conversation:
                listing = asyncio.create_task(conversation.listed())
                listing.add_done_callback(lambda task: self._listed.set())
                while True:
                    job = await self._jobs.get()
                    await job()
        except Exception as error:
            TaskSupervisor(self._writer).report("the session", error)
            raise
