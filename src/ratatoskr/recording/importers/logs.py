"""Import a program's log, in which events stand behind a logger's prefix, as JSON, or as Python printed them.

First the values are found in the text; nothing in it is ever run. Then they are sorted into requests and their
replies. The dialects say which is which, and where a reply ends.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterator

from msgspec import Struct

from ratatoskr.core import jsontext, units
from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Close, Record, Request
from ratatoskr.core.wire.items import EVENT, Item
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.facts import End, Error, Fact, Finish, Model, Text, Thinking, ToolStart, Usage
from ratatoskr.dialects.reader import DONE, ReplyReader
from ratatoskr.recording.importers.bodies import as_one_chunk, to_bytes, to_text
from ratatoskr.recording.importers.conversion import read_whole
from ratatoskr.recording.importers.foreign import ForeignFile

# One that is cut short ends with its line, or each later quote would start a search to there.
_STRING = r"""'(?:[^'\\\n]|\\.)*+'?|"(?:[^"\\\n]|\\.)*+"?"""
_START = re.compile(
    rf"""(?<![\w"'\\])(?:(?=b?['"](?:data: ?[{{\[]|event: ?\w|\{{\\?"))(?P<quoted>b?(?:{_STRING}))"""
    r"""|data: ?(?:(?P<done>\[DONE\])|(?P<field>)(?=\{"))|event: ?(?P<name>[\w.-]+)[ \t]*$)"""
    r"""|(?=\{\s*+["']|\b[A-Z]\w{3,60}+(?:\[\w++\])?\(\s*+\w++=)""",
    re.MULTILINE,
)
# Within a value, a line ends after an opening bracket or a comma, or before a closing bracket.
_TOKEN = re.compile(rf"{_STRING}|(?P<open>[{{\[(])\s*+|,\s*+|(?:\n\s*+)?(?P<close>[}}\])])|(?P<end>\n)")
_ENUM = re.compile(r"<[\w.]+: ('\w*')>")
_MESSAGE_KEYS = ("log", "msg", "message", "event", "line")  # of a logger that writes JSON
_MOST_WRAPPINGS = 2

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class LoggedValue(Struct):
    """A value found in a log. With no data it is an `event:` line, and with no name either it could not be read."""

    data: bytes = b""
    value: Json = None
    name: str = ""
    is_field: bool = False  # it stood after `data:`, so it is an event whatever it holds
    is_printed: bool = False


def _values_in(text: str, depth: int = 0) -> Iterator[LoggedValue]:
    at = 0
    while depth <= _MOST_WRAPPINGS and (match := _START.search(text, at)):
        at = match.end()
        if match["quoted"]:
            yield from _values_in(to_text(_from_printed(match["quoted"])), depth + 1)
        elif match["name"] or match["done"]:
            yield LoggedValue(to_bytes(match["done"]), name=match["name"] or "", is_field=True)
        else:
            at = _end_of_value(text, at)
            yield from _parse(text[match.end() : at], depth, is_field=match["field"] is not None)


def _end_of_value(text: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if token["open"]:
            depth += 1
        elif token["close"]:
            depth -= 1
        if token["end"] or (token["close"] and depth <= 0):
            return token.start() if token["end"] else token.end()
    return len(text)


def _parse(text: str, depth: int, *, is_field: bool) -> Iterator[LoggedValue]:
    value = jsontext.loads_or(text)
    message = next(filter(None, (as_text(as_object(value).get(key)) for key in _MESSAGE_KEYS)), "")
    if is_field:
        yield LoggedValue(to_bytes(text.replace("\n", " ")), value, is_field=True)
    elif _START.search(message) and "type" not in value:
        yield from _values_in(message, depth + 1)
    elif isinstance(found := value or _from_printed(text), dict):
        yield LoggedValue(_compact(found), found, is_printed=value is None)
    else:
        yield LoggedValue()


def _compact(value: Json) -> bytes:
    return to_bytes(json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=to_text))


def _from_printed(text: str) -> Json:
    """Parse a Python literal, in which `Name(key=value)` stands for an object. Return None for anything else."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _literal(ast.parse(_ENUM.sub(r"\1", text), mode="eval").body) if len(text) <= MIB else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _literal(node: ast.expr | None) -> Json:
    match node:
        case ast.Constant(str() | bytes() | int() | float() | None as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(items) | ast.Tuple(items):
            return list(map(_literal, items))
        case ast.Dict(keys, values):
            return {str(_literal(key)): _literal(inner) for key, inner in zip(keys, values, strict=True)}
        case ast.Call(_, [], keywords):
            return {str(keyword.arg): _literal(keyword.value) for keyword in keywords}
    raise ValueError("not a literal")


class _LoggedTurn:
    def __init__(self, request: bytes = b"") -> None:
        self.request = request
        self.events: list[LoggedValue] = []
        self.unread = 0  # values in the middle of the reply
        self._reader: ReplyReader | None = None
        self.has_finished = self._has_failed = self._has_ended = False

    def is_over_before(self, event: LoggedValue, dialect: Dialect | None) -> bool:
        """A log may lack a reply's end, so after a finish or an error, an event that could open a reply does so."""
        if event.data == DONE or not (self.has_finished or self._has_ended):
            return False
        if self._has_ended:
            return True
        is_same = not self._has_failed and (ids := _ids_in(event)) and ids == _ids_in(self.events[-1])
        kinds = set(map(type, _facts(dialect.reader(None), event))) if dialect and not is_same else set()
        is_opening = Model in kinds and (self._has_failed or not kinds & {Usage, Finish})
        return is_opening or bool(kinds & {Text, Thinking, ToolStart})

    def resembles(self, value: JsonObject) -> bool:
        """Some events show no dialect by themselves, but are an error, or have a `type` as those before them do."""
        has_types = bool(self.events) and "type" in as_object(self.events[0].value)
        return not self._has_ended and (("type" in value and has_types) or value.keys() == {"error"})

    def add(self, event: LoggedValue, dialect: Dialect | None) -> None:
        self._reader = self._reader or (dialect.reader(None) if dialect else None)
        facts = _facts(self._reader, event) if self._reader else []
        self.has_finished |= any(isinstance(fact, Finish | Error) for fact in facts)
        self._has_failed |= any(isinstance(fact, Error) for fact in facts)
        self._has_ended |= event.data == DONE or any(isinstance(fact, End) for fact in facts)
        self.events.append(event)

    def records(self, stream: int) -> Iterator[Record]:
        """Write SSE if the log kept the events' names, or else JSON lines. One JSON line would read as a document."""
        if any(event.name for event in self.events) or (len(self.events) == 1 and self.events[0].is_field):
            body = b"".join(map(_as_sse, self.events))
        else:
            body = b"".join(event.data + b"\n" for event in self.events)
        yield Request(None, stream, "POST" if self.request else "", body=self.request)
        yield from as_one_chunk([body], stream)
        yield Close(None, stream, "unknown")


def read(file: ForeignFile) -> Iterator[Record] | None:
    text, conversion = read_whole(file.blocks), file.conversion
    turns = _turns(_values_in(_COLOUR.sub("", to_text(text)).replace("\r\n", "\n")))
    if not (events := [event for turn in turns for event in turn.events]):
        file.blocks.unread(text)
        return None
    what = "printed objects" if any(event.is_printed for event in events) else "a log"
    conversion.warn(
        f"rebuilt {units.counted(len(events), 'event')} from {what}, so the framing is not the server's and there are "
        "no times; `ratatoskr run -- COMMAND` records the real stream"
    )
    if unread := sum(turn.unread for turn in turns):
        conversion.warn(
            f"left out {units.counted(unread, 'value')} among the events, cut short or not readable as data"
        )
    return (record for stream, turn in enumerate(turns) for record in turn.records(stream))


def _turns(values: Iterator[LoggedValue]) -> list[_LoggedTurn]:
    turns, next_name = [_LoggedTurn()], ""
    for found in values:
        found.name, next_name = next_name, found.name  # an `event:` line names the value that follows it
        turn, value = turns[-1], as_object(found.value)
        if not found.data:
            if not next_name and turn.events and not turn.has_finished:
                turn.unread += 1
            continue
        dialect = _dialect_of(found.name, value)
        if dialect or found.is_field or turn.resembles(value):
            if turn.is_over_before(found, dialect):
                turns.append(_LoggedTurn())
            turns[-1].add(found, dialect)
        elif request := _request_in(value):
            is_logged_again = turn.request == request and not turn.events  # by another layer of the program
            if not is_logged_again:
                turns.append(_LoggedTurn(request))
    return [turn for turn in turns if turn.request or turn.events]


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
    return _compact(body) if any(dialect.read_request("", body) for dialect in DIALECTS.values()) else b""
