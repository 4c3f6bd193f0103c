"""Read a stream of server-sent events across broken connections, with nothing lost and nothing doubled.

This file needs only httpx and httpx-sse, so it can be copied into another client as it is:

    async def reconnect(last_event_id):
        request = client.build_request("GET", events_url, headers=resume_headers(last_event_id))
        return await client.send(request, stream=True)

    async with httpx.AsyncClient(timeout=httpx.Timeout(None, connect=15)) as client:  # a stream may be quiet
        response = await client.send(client.build_request("POST", turn_url, json=body), stream=True)
        async with aclosing(ResumingEvents(reconnect).read(response)) as events:
            async for event in events:
                if event.event == "done":
                    break

The first request is never sent again, because it may not be safe to repeat.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field

import httpx
from httpx_sse import EventSource, ServerSentEvent

FIRST_DELAY = 0.5  # seconds, until the server sends `retry:`
MAX_DELAY = 30.0
_SHORTEST_BACK_OFF = 0.05  # `retry: 0` must not turn failures into a busy loop
_HEALTHY_SECONDS = 30.0  # a connection that lasted this long did not fail, even if it was quiet
_MOST_ERROR_BYTES = 64 * 1024
_EVENT_STREAM = "text/event-stream"
_WORTH_RETRYING = {408, 425, 429, *range(500, 600)} - {501, 505}


class CannotResume(Exception):
    """The stream ended early, and the rest of it cannot be had."""


def resume_headers(last_event_id: str) -> dict[bytes, bytes]:
    """In bytes, because an id may be any UTF-8 and httpx takes only ASCII in a string."""
    headers = {b"Accept": _EVENT_STREAM.encode(), b"Cache-Control": b"no-store"}
    return headers | {b"Last-Event-ID": last_event_id.encode()} if last_event_id else headers


def is_event_stream(response: httpx.Response) -> bool:
    media_type: str = response.headers.get("content-type", "").partition(";")[0]
    return response.is_success and response.status_code != 204 and media_type.strip().lower() == _EVENT_STREAM


@dataclass
class ResumingEvents:
    """One stream's events, over as many connections as it takes.

    SSE has no end marker, so even a clean close is a break, unless the caller has stopped reading or `is_over` (which
    is told whether the close was clean) says otherwise. `attempts` bounds the reconnects in a row that bring nothing
    new. A feed with no ids can only be joined again wherever it has got to, which `needs_id=False` allows. `on_break`
    is told the reason and the delay before each reconnect.
    """

    reconnect: Callable[[str], Awaitable[httpx.Response]]
    attempts: int = 5
    needs_id: bool = True
    is_over: Callable[[bool], bool] = lambda clean: False
    on_break: Callable[[str, float], None] = lambda reason, delay: None
    last_event_id: str = ""
    _retry: float = FIRST_DELAY
    _failures: int = 0
    _seen: set[int] = field(default_factory=set)

    async def read(self, response: httpx.Response | None = None) -> AsyncGenerator[ServerSentEvent, None]:
        """Start from `response`, or else by connecting. Raises CannotResume when it gives up."""
        while True:
            asked_to_wait, opened, is_clean = 0.0, None, False
            try:
                async with aclosing(response or await self.reconnect(self.last_event_id)) as connection:
                    if is_event_stream(connection):
                        opened = time.monotonic()
                        async with aclosing(self._new_events(connection)) as events:
                            async for event in events:
                                yield event
                        reason, is_clean = "the server closed the stream", True
                    else:
                        reason, asked_to_wait = await _reason_to_retry(connection), _retry_after(connection)
            except httpx.RequestError as error:
                reason = str(error) or type(error).__name__
            if self.is_over(is_clean):
                return
            if opened is not None and time.monotonic() - opened > _HEALTHY_SECONDS:
                self._failures = 0
            response = None
            await self._back_off(reason, asked_to_wait)

    async def _new_events(self, response: httpx.Response) -> AsyncGenerator[ServerSentEvent, None]:
        """The events of one connection that have not been seen before. One that is cut short does not count."""
        response.headers["content-type"] = _EVENT_STREAM  # httpx-sse compares it case-sensitively
        response.encoding = "utf-8-sig"  # SSE is UTF-8 whatever the header says, and may start with a BOM
        # httpx-sse repeats the latest id on events that have none, so an event is known by its distance from that id.
        latest_id, distance = "", 0
        async with aclosing(EventSource(response).aiter_sse()) as events:
            async for event in events:
                if event.retry is not None and event.retry >= 0:
                    self._retry = min(event.retry, MAX_DELAY * 1000) / 1000
                is_empty = not event.data and event.event == "message"  # a bare id or retry, or a comment's echo
                if event.id != latest_id:
                    latest_id, distance = event.id, 0
                elif is_empty:
                    continue
                else:
                    distance += 1
                if anchor := latest_id or self.last_event_id:
                    identity = hash((anchor, distance, event.event, event.data))
                    if identity in self._seen:
                        continue
                    self._seen.add(identity)
                    self.last_event_id = anchor
                if not is_empty:
                    self._failures = 0
                    yield event

    async def _back_off(self, reason: str, asked_to_wait: float) -> None:
        if self.needs_id and not self.last_event_id:
            raise CannotResume(f"{reason}, and it had sent no event id to resume from")
        if self._failures >= self.attempts:
            raise CannotResume(f"{reason}; gave up after {self.attempts} reconnects that brought nothing new")
        delay = max(self._retry, _SHORTEST_BACK_OFF) * 2**self._failures if self._failures else self._retry
        delay = min(max(delay, asked_to_wait), MAX_DELAY)
        self._failures += 1
        self.on_break(reason, delay)
        await asyncio.sleep(delay)


async def _reason_to_retry(response: httpx.Response) -> str:
    """Why this is not the stream. Raises CannotResume unless asking again may help."""
    start = b""
    async for data in response.aiter_bytes():
        if len(start := start + data) > _MOST_ERROR_BYTES:
            break
    body = " ".join(start[:200].decode("utf-8", "replace").split())
    reason = f"HTTP {response.status_code} {response.reason_phrase}".rstrip()
    if response.status_code == 204:
        raise CannotResume(f"{reason}: the server says that there is no more")
    if response.is_success:
        raise CannotResume(f"{reason}, but {response.headers.get('content-type', 'the body')} is not an event stream")
    reason = f"{reason}: {body}" if body else reason
    if response.status_code not in _WORTH_RETRYING:
        raise CannotResume(reason)
    return reason


def _retry_after(response: httpx.Response) -> float:
    seconds = response.headers.get("retry-after", "")
    return float(seconds) if seconds.isdecimal() else 0.0
