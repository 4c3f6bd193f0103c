"""Remote procedure calls that are answered on another stream, or cancelled by another request.

In MCP's older transport, for example, a client holds one GET stream open. It posts each call, gets `202 Accepted`,
and finds the reply on that stream. Here such a stream is called an inbox.
"""

from typing import Protocol, TypeAlias
from urllib.parse import urljoin

from msgspec import Struct

from ratatoskr.core.records import Close, Request
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Finding, Relayed
from ratatoskr.dialects.vendors import session_of

_Address: TypeAlias = tuple[str, str, str]  # a URL, a session and a call's id
_MOST_CALLS = 2048


class RemoteCall(Protocol):
    """The turn that made a call, as other turns act on it."""

    def cancel(self, position: int) -> None: ...

    def take_relayed(self, fact: Relayed, position: int) -> None: ...

    def abandon(self, close: Close, position: int) -> list[Finding]: ...


class Inbox(Struct):
    """A stream that carries the replies to what is posted to one URL."""

    is_open: bool = True
    waiting: dict[str, RemoteCall] = {}  # by id
    early: dict[str, list[Relayed]] = {}  # a HAR or cassette has the whole stream before the first call

    def deliver(self, fact: Relayed, position: int) -> None:
        if call := self.waiting.get(fact.call_id):
            call.take_relayed(fact, position)
        else:
            self.early.setdefault(fact.call_id, []).append(fact)

    def close(self, close: Close, position: int) -> list[Finding]:
        """End the calls that still wait for a reply, and return what is wrong with them."""
        self.is_open = False
        return [finding for call in self.waiting.values() for finding in call.abandon(close, position)]


class RemoteCalls:
    """The latest calls of a recording, and its inboxes."""

    def __init__(self) -> None:
        self._calls: dict[_Address, RemoteCall] = {}
        self._inboxes: dict[str, Inbox] = {}

    def add_request(self, call: RemoteCall, request: Request, parsed: ParsedRequest, position: int) -> None:
        """Remember a call, or cancel the earlier one that this request names."""
        place = request.url, session_of(request.headers)
        if parsed.cancels and (cancelled := self._calls.pop((*place, parsed.cancels), None)):
            cancelled.cancel(position)
        if parsed.call_id:
            self._calls[*place, parsed.call_id] = call
            if len(self._calls) > _MOST_CALLS:
                del self._calls[next(iter(self._calls))]

    def open_inbox(self, stream_url: str, posted_to: str) -> Inbox | None:
        try:
            inbox = self._inboxes[urljoin(stream_url, posted_to)] = Inbox()
        except ValueError:
            return None
        return inbox

    def await_reply(self, call: RemoteCall, url: str, call_id: str, position: int) -> Inbox | None:
        """A call's own stream has closed with no reply. Return the inbox on which it is answered, if there is one."""
        if inbox := self._inboxes.get(url):
            inbox.waiting[call_id] = call
            for fact in inbox.early.pop(call_id, ()):
                call.take_relayed(fact, position)
        return inbox
