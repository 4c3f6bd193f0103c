"""Remote procedure calls that are answered on another stream, or cancelled by another request."""

from typing import TYPE_CHECKING, TypeAlias
from urllib.parse import urljoin

from msgspec import Struct

from ratatoskr.core.records import Request
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Relayed
from ratatoskr.dialects.vendors import session_of

if TYPE_CHECKING:
    from ratatoskr.timeline.assembly import Assembler

_Address: TypeAlias = tuple[str, str, str]  # a URL, a session and a call's id
_MOST_CALLS = 2048


class Inbox(Struct):
    """A stream that carries the replies to what is posted to one URL."""

    is_open: bool = True
    waiting: "dict[str, Assembler]" = {}
    held: dict[str, list[Relayed]] = {}  # a HAR or cassette has the whole stream before the first call


class CallsApart:
    def __init__(self) -> None:
        self._calls: dict[_Address, Assembler] = {}
        self._inboxes: dict[str, Inbox] = {}

    def asked(self, caller: "Assembler", request: Request, ask: ParsedRequest, position: int) -> None:
        place = request.url, session_of(request.headers)
        if ask.cancels and (cancelled := self._calls.pop((*place, ask.cancels), None)):
            cancelled.cancel(position)
        if ask.call_id:
            self._calls[*place, ask.call_id] = caller
            if len(self._calls) > _MOST_CALLS:
                del self._calls[next(iter(self._calls))]

    def open_inbox(self, stream_url: str, posted_to: str) -> Inbox | None:
        try:
            inbox = self._inboxes[urljoin(stream_url, posted_to)] = Inbox()
        except ValueError:
            return None
        return inbox

    def accepted(self, caller: "Assembler", url: str, call_id: str, position: int) -> Inbox | None:
        """A call's own stream has closed. Returns the inbox on which it is answered, if there is one."""
        if inbox := self._inboxes.get(url):
            inbox.waiting[call_id] = caller
            for fact in inbox.held.pop(call_id, ()):
                caller.take_relayed(fact, position)
        return inbox


def deliver(inbox: Inbox, fact: Relayed, position: int) -> None:
    if caller := inbox.waiting.get(fact.call_id):
        caller.take_relayed(fact, position)
    else:
        inbox.held.setdefault(fact.call_id, []).append(fact)
