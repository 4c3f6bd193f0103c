"""Make a conversation's requests, and keep the values that replies give for later ones.

The calls that come before a turn are here too: the list of models or personas, a session, and its history.
"""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

import httpx

from ratatoskr.client.backend import Backend
from ratatoskr.client.resume import resume_headers
from ratatoskr.client.transport import CANNOT_CONNECT, HANDLE, StreamHandle, describe_refusal
from ratatoskr.core import jsontext, units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import Json
from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.pointer import candidates_in, pick, pick_text
from ratatoskr.core.records import Level, Note, NoteKind
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire.body import BodyParser
from ratatoskr.core.wire.items import DOCUMENT, EVENT
from ratatoskr.dialects.profiles.schema import HEADER_PREFIX, Choices, Profile, Route, messages_in
from ratatoskr.dialects.profiles.templates import Unfilled
from ratatoskr.recording.writer import Writer

_CALL_SECONDS = 30.0

_CHOICES_SECONDS = 10.0


class CallFailed(RatatoskrError):
    """A call that was refused with `status`, or that got no response."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Requester:
    """Makes a conversation's requests. `values` fill the placeholders of its routes."""

    def __init__(self, writer: Writer, server: Backend) -> None:
        self.writer = writer
        self.server = server
        self.client = server.client(writer)
        self.values: dict[str, Json] = dict(server.values_in_url)
        self.unreachable = ""  # why, while no request has ever got through
        self._has_connected = False

    def note(self, kind: NoteKind, text: str, level: Level = "info", **fields: Any) -> None:
        """Add a note to the recording. `fields` are its `stream`, `channel` and `data`."""
        self.writer.append(Note(self.writer.now(), kind, text, level, **fields))

    def take_server(self, server: Backend) -> None:
        """Use a reloaded profile, and put it in the recording, which reads later turns by it."""
        self.server, profile = server, server.profile
        for secret in server.secrets:
            self.writer.masker.learn(secret)
        self.note("profile", f"reloaded {profile.name}", data={"name": profile.name, "source": profile.source})

    def request(self, route: Route, **more: Json) -> httpx.Request:
        return self.server.request(self.client, route, self.values | more)

    def resuming_request(self, route: Route, last_event_id: str, **more: Json) -> httpx.Request:
        request = self.request(route, **more)
        request.headers.update(resume_headers(last_event_id))
        return request

    async def send(self, request: httpx.Request, handle: StreamHandle) -> httpx.Response:
        request.extensions[HANDLE] = handle
        try:
            response = await self.client.send(request, stream=True)
        except CANNOT_CONNECT as error:
            self.unreachable = "" if self._has_connected else str(error)
            raise
        self._has_connected, self.unreachable = True, ""
        return response

    async def call(self, role: str, route: Route, seconds: float = _CALL_SECONDS) -> list[Json]:
        """A request whose reply is read whole. Returns its JSON: one document, or each event if it streamed."""
        request, handle, body = self.request(route), StreamHandle(role), bytearray()
        what = f"{request.method} {request.url.path}"
        try:
            async with asyncio.timeout(seconds), aclosing(await self.send(request, handle)) as response:
                async for data in response.aiter_raw():
                    if len(body) < MAX_EVENT_BYTES:
                        body += data
        except TimeoutError:
            raise CallFailed(f"{what}: no whole reply in {seconds:g} s") from None
        except httpx.TransportError as error:
            raise CallFailed(f"{what}: {error}") from None
        if not response.is_success:
            refusal = describe_refusal(response, bytes(body)) + self.key_hint(route, response.status_code)
            raise CallFailed(f"{what}: {refusal}", response.status_code)
        parser = BodyParser(response.headers.get("content-type", ""), arrays_stream=False)
        items = [item for item in parser.feed(bytes(body)) + parser.close() if item.kind in (EVENT, DOCUMENT)]
        replies = [jsontext.loads_or(item.data, item.text.strip()) for item in items]
        self.keep(route, list(route.keep), response.headers, replies)
        return replies

    def keep(self, route: Route, names: list[str], headers: httpx.Headers, replies: Sequence[Json]) -> list[str]:
        """Copy these names of the route's `keep` table from a reply into `values`. Returns those not found."""
        missing = []
        for name in names:
            found = (
                value for source in candidates_in(route.keep[name]) for value in _values_at(source, headers, replies)
            )
            value = next((value for value in found if value not in (None, "")), None)
            if value is None:
                missing.append(name)
                continue
            if name == "session" and value != self.values.get(name):
                self.note("session", jsontext.display(value))
            self.values[name] = value
        return missing

    def key_hint(self, route: Route, status: int) -> str:
        variable = self.server.key_variable(route)
        lacks_key = status == 401 and variable and not self.server.key_for(route)
        return f" (no key was sent from ${variable})" if lacks_key else ""


def _values_at(source: str, headers: httpx.Headers, replies: Sequence[Json]) -> list[Json]:
    if source.startswith(HEADER_PREFIX):
        return [headers.get(source.removeprefix(HEADER_PREFIX).strip())]
    return [pick(reply, source) for reply in replies]


def session_has_choice(profile: Profile) -> bool:
    """Whether a session is tied to one model or persona. If it is, another choice needs another session."""
    return bool(profile.session and "choice" in profile.session.placeholders)


async def list_choices(requester: Requester) -> None:
    """Record the list, and take its first if a choice is needed."""
    server, values = requester.server, requester.values
    if (route := server.profile.choices) is None:
        return
    try:
        replies = await requester.call("choices", route, _CHOICES_SECONDS)
    except (CallFailed, Unfilled) as error:
        requester.note("channel", str(error), "info" if "choice" in values else "warning", channel="choices")
        return
    choices, values = choices_in(route, replies), requester.values
    requester.note("choices", "", data=choices)
    would_misname = "session" in values and session_has_choice(server.profile)
    if not choices:
        requester.note("channel", f"{route.route} lists nothing to choose from", "warning", channel="choices")
    elif "choice" not in values and (not would_misname or "choice" in server.turn.placeholders):
        values["choice"] = choices[0]["id"]
        requester.note("choice", choices[0]["id"])


def choices_in(route: Choices, replies: list[Json]) -> list[dict[str, str]]:
    listed: list[Json] = next((found for reply in replies if (found := pick(reply, route.items, list))), [])
    choices = []
    for entry in listed:
        name = entry if isinstance(entry, str) else pick_text(entry, route.id)
        if name := name.removeprefix(route.strip_prefix):
            choices.append({"id": name, "label": pick_text(entry, route.label) or name})
    return choices


async def open_session(requester: Requester) -> None:
    if requester.server.turn.makes_session:
        requester.values["session"] = str(uuid.uuid4())
        requester.note("session", requester.values["session"])
    elif route := requester.server.profile.session:
        replies = await requester.call("session", route)
        if "session" not in requester.values:
            where, seen = (
                ", ".join(candidates_in(route.keep["session"])),
                jsontext.display(replies[-1] if replies else ""),
            )
            raise RatatoskrError(
                f"session.keep.session ({where}) finds no id in the reply {safe_line(seen, 120)}; "
                "change that line of the profile to name the field with the session's id"
            )


async def load_history(requester: Requester) -> None:
    if (route := requester.server.profile.history) is None:
        requester.note("history", "the profile has no [history] route, so the session's earlier turns are not shown")
        return
    try:
        replies = await requester.call("history", route)
    except (CallFailed, Unfilled) as error:
        requester.note("history", f"the session's earlier turns could not be loaded: {error}", "warning")
        return
    messages = [message for reply in replies for message in messages_in(route, reply)]
    count = units.counted(len(messages), "earlier message")
    requester.note("earlier", f"{count} in this session", data=messages, channel="history")
