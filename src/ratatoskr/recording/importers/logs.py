"""Import a program's log of its traffic, in which events stand behind a logger's prefix or as Python printed them.

`logged_values.py` finds the values in the text. Here they are sorted into requests and their replies. The dialects say
which is which, and where a reply ends. Replies that were logged at the same time are told apart by their ids.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, count, pairwise

from ratatoskr.core import units
from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.core.records import SOCKET, STDIO, Close, Record, Request, Response
from ratatoskr.core.wire.items import EVENT, Item
from ratatoskr.dialects import jsonrpc
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.facts import End, Error, Fact, Finish, Model, Text, Thinking, ToolStart, Usage
from ratatoskr.dialects.reader import DONE, ReplyReader
from ratatoskr.dialects.requests import path_names_an_api
from ratatoskr.recording.importers.bodies import as_one_chunk
from ratatoskr.recording.importers.conversion import Unreadable, read_whole
from ratatoskr.recording.importers.foreign import ForeignFile
from ratatoskr.recording.importers.logged_values import LoggedValue, compact, values_in
from ratatoskr.recording.importers.sockets import SocketRecords

_FIRST_ERROR = 400
_MOST_AT_ONCE = 256  # replies


class _LoggedTurn:
    def __init__(self, request: bytes = b"") -> None:
        self.request = request
        self.url, self.status = "", 0
        self.refusal = b""  # the body that came with a failing status
        self.events: list[LoggedValue] = []
        self.reply_id = ""
        self.was_overlapped = False  # another reply began before this one had ended
        self.starts = 0  # events with which a reply begins; there are several if replies overlap
        self.unread = 0  # values in the middle of the reply
        self._reader: ReplyReader | None = None
        self.has_finished = self._has_failed = self.has_ended = False

    def is_over_before(self, event: LoggedValue, dialect: Dialect | None) -> bool:
        """A log may lack a reply's end, so after a finish or an error, an event that could open a reply does so."""
        if event.data == DONE or not (self.has_finished or self.has_ended):
            return False
        if self.has_ended:
            return True
        is_same = not self._has_failed and (ids := _ids_in(event)) and ids == _ids_in(self.events[-1])
        kinds = set(map(type, _facts(dialect.reader(None), event))) if dialect and not is_same else set()
        is_opening = Model in kinds and (self._has_failed or not kinds & {Usage, Finish})
        return is_opening or bool(kinds & {Text, Thinking, ToolStart})

    def resembles(self, value: JsonObject) -> bool:
        """Some events show no dialect by themselves, but are an error, or have a `type` as those before them do."""
        has_types = bool(self.events) and "type" in as_object(self.events[0].value)
        return not self.has_ended and (("type" in value and has_types) or value.keys() == {"error"})

    def add(self, event: LoggedValue, dialect: Dialect | None) -> None:
        self._reader = self._reader or (dialect.reader(None) if dialect else None)
        facts = _facts(self._reader, event) if self._reader else []
        if kind := as_object(event.value).get("type"):
            is_first = not self.events and any(isinstance(fact, Model) for fact in facts)
            self.starts += is_first or (self.starts > 0 and kind == as_object(self.events[0].value).get("type"))
        self.reply_id = self.reply_id or _reply_id(event)
        self.has_finished |= any(isinstance(fact, Finish | Error) for fact in facts)
        self._has_failed |= any(isinstance(fact, Error) for fact in facts)
        self.has_ended |= event.data == DONE or any(isinstance(fact, End) for fact in facts)
        self.events.append(event)

    def records(self, stream: int) -> Iterator[Record]:
        """Write SSE if the log kept the events' names, or else JSON lines. One JSON line would read as a document."""
        if any(event.name for event in self.events) or (len(self.events) == 1 and self.events[0].is_field):
            body = b"".join(map(_as_sse, self.events))
        else:
            body = b"".join(event.data + b"\n" for event in self.events)
        yield Request(None, stream, "POST" if self.request or self.url else "", self.url, body=self.request)
        if self.status >= _FIRST_ERROR:  # a good status would have the rules judge a framing that is ours
            yield Response(None, stream, self.status)
        yield from as_one_chunk([self.refusal or body], stream)
        yield Close(None, stream, "unknown")


def read(file: ForeignFile) -> Iterator[Record] | None:
    text, conversion = read_whole(file.blocks), file.conversion
    values = list(values_in(text))
    has_calls = any(jsonrpc.is_clients_request(as_object(found.value)) for found in values)
    messages = [found for found in values if has_calls and jsonrpc.is_rpc(as_object(found.value))]
    turns = _turns([found for found in values if not (has_calls and jsonrpc.is_rpc(as_object(found.value)))])
    _check_overlaps(turns)
    if any(turn.was_overlapped for turn in turns):
        turns = _without_doubtful_requests(turns)
        conversion.warn("some replies were logged at the same time, so they are shown apart from their requests")
    events = [*messages, *(event for turn in turns for event in turn.events)]
    if not (events or any(turn.status >= _FIRST_ERROR for turn in turns)):
        file.blocks.unread(text)
        return None
    what = "printed objects" if any(event.is_printed for event in events) else "a log"
    conversion.warn(
        f"rebuilt {units.counted(len(events), 'event')} from {what}, so the framing is not the server's and there are "
        "no times; `ratatoskr run -- COMMAND` records the real stream"
    )
    unread = sum(map(_is_unread, values)) if has_calls else sum(turn.unread for turn in turns)
    if unread:
        conversion.warn(
            f"left out {units.counted(unread, 'value')} among the events, cut short or not readable as data"
        )
    records = (record for stream, turn in enumerate(turns) for record in turn.records(stream))
    return chain(records, _remote_calls(messages, len(turns), has_losses=bool(unread)) if messages else ())


def _is_unread(found: LoggedValue) -> bool:
    return not (found.data or found.name or found.status)


def _remote_calls(messages: list[LoggedValue], stream: int, *, has_losses: bool) -> Iterator[Record]:
    """Read both sides of a JSON-RPC session, as an MCP client logs them. A missing response may be the log's loss."""
    socket = SocketRecords(stream, STDIO, "", count(stream + 1).__next__, jsonrpc.RpcTurns())
    sides = jsonrpc.Sides()
    yield Request(None, stream, STDIO, role=SOCKET)
    for message in messages:
        take = socket.sent if sides.is_from_client(message.value) else socket.received
        yield from take(None, message.data)
    yield from socket.close(None, "client-closed" if has_losses else "unknown")
    yield Close(None, stream, "unknown")


def _check_overlaps(turns: list[_LoggedTurn]) -> None:
    """Where two replies with no ids overlap, one turn gets both their starts, and the next gets an end alone."""
    if any(turn.starts > 1 and after.events and not after.starts for turn, after in pairwise(turns)):
        raise Unreadable(
            "has replies that were logged at the same time, and their events have no id to tell them apart; "
            "keep only the lines of one, or record the program with `ratatoskr run -- COMMAND`"
        )


def _without_doubtful_requests(turns: list[_LoggedTurn]) -> list[_LoggedTurn]:
    """A reply that came while several requests were waiting may be the answer to any of them."""
    apart: list[_LoggedTurn] = []
    for before, turn in pairwise([_LoggedTurn(), *turns]):
        if turn.request and turn.events and before.request and not (before.events or before.refusal):
            apart.append(_LoggedTurn(turn.request))
            turn.request = b""
        apart.append(turn)
    return apart


def _turns(values: list[LoggedValue]) -> list[_LoggedTurn]:
    turns, next_name, status = [_LoggedTurn()], "", 0
    shared_ids = {reply_id for reply_id, times in Counter(map(_reply_id, values)).items() if reply_id and times > 1}
    for found in values:
        if found.status:
            status = found.status
            if path_names_an_api(found.url.partition("?")[0]):
                _turn_with_status(turns, status).url = found.url
        elif _is_unread(found):
            next_name = ""
            if turns[-1].events and not turns[-1].has_finished:
                turns[-1].unread += 1
        elif not found.data:
            next_name = found.name  # an `event:` line names the value that follows it
        elif status >= _FIRST_ERROR and "error" in as_object(found.value):
            _turn_with_status(turns, status).refusal, status = found.data, 0
        else:
            found.name, next_name, status = next_name, "", 0
            _add_value(turns, found, shared_ids)
    return [turn for turn in turns if turn.request or turn.events or turn.status >= _FIRST_ERROR]


def _turn_with_status(turns: list[_LoggedTurn], status: int) -> _LoggedTurn:
    """Give the status to the turn that waits for one. Several layers of a program may log the same status."""
    if turns[-1].events or turns[-1].status not in (0, status):
        turns.append(_LoggedTurn())
    turns[-1].status = status
    return turns[-1]


def _add_value(turns: list[_LoggedTurn], found: LoggedValue, shared_ids: set[str]) -> None:
    """Some servers give every event an id of its own, so only `shared_ids` tell replies apart."""
    turn, value = turns[-1], as_object(found.value)
    dialect = _dialect_of(found.name, value)
    if earlier := _earlier_turn_of(found, dialect, turns[-_MOST_AT_ONCE:]):
        earlier.was_overlapped = True
        earlier.add(found, dialect)
    elif dialect or found.is_field or turn.resembles(value):
        is_another = turn.reply_id in shared_ids and _reply_id(found) not in ("", turn.reply_id)
        if is_another or turn.status >= _FIRST_ERROR or turn.is_over_before(found, dialect):
            turns.append(_LoggedTurn())
        turns[-1].add(found, dialect)
    elif request := _request_in(value):
        is_logged_again = turn.request == request and not (turn.events or turn.status)  # by another layer
        if not is_logged_again:
            turns.append(_LoggedTurn(request))


def _earlier_turn_of(event: LoggedValue, dialect: Dialect | None, turns: list[_LoggedTurn]) -> _LoggedTurn | None:
    """The turn before the last that an event belongs to, if replies overlap."""
    *earlier, last = turns
    if event.data == DONE:
        waiting = (turn for turn in earlier if turn.was_overlapped and turn.has_finished and not turn.has_ended)
        return next(waiting, None)
    reply_id = _reply_id(event)
    if not (reply_id and dialect) or last.reply_id == reply_id:
        return None
    turn = next((turn for turn in reversed(earlier) if turn.reply_id == reply_id), None)
    if turn is None or turn.has_ended:
        return None
    # A server may give all its replies one id, so an event that says something does not join a finished reply.
    says_more = any(isinstance(fact, Text | Thinking | ToolStart) for fact in _facts(dialect.reader(None), event))
    return None if turn.has_finished and (says_more or not last.events) else turn


def _reply_id(event: LoggedValue) -> str:
    """An event that has a `type` has the id of its own item, if any."""
    value = as_object(event.value)
    return "" if "type" in value else as_text(value.get("id") or value.get("responseId"))


def _dialect_of(name: str, value: JsonObject) -> Dialect | None:
    return next((dialect for dialect in DIALECTS.values() if dialect.detects(name, value)), None)


def _as_sse(event: LoggedValue) -> bytes:
    name_line = f"event: {event.name}\n".encode() if event.name else b""
    return b"%bdata: %b\n\n" % (name_line, event.data)


def _ids_in(event: LoggedValue) -> list[Json]:
    return [value for key, value in as_object(event.value).items() if key.lower().endswith("id")]


def _facts(reader: ReplyReader, event: LoggedValue) -> list[Fact]:
    return reader.read(Item(EVENT, 0, 0, event.data, event.name))


def _request_in(value: JsonObject) -> bytes:
    """Several vendors' SDKs log a request's body among its options."""
    body = as_object(value.get("json_data")) or value
    return compact(body) if any(dialect.read_request("", body) for dialect in DIALECTS.values()) else b""
