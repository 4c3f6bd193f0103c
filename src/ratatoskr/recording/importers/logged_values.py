"""Find the values in a program's log: JSON behind a logger's prefix or inside its JSON, and what Python printed.

Nothing in the log is ever run.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterator

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, as_object, as_text
from ratatoskr.core.limits import MIB
from ratatoskr.recording.importers.bodies import to_bytes, to_text

# One that is cut short ends with its line, or each later quote would start a search to there.
_STRING = r"""'(?:[^'\\\n]|\\.)*+'?|"(?:[^"\\\n]|\\.)*+"?"""
_START = re.compile(
    rf"""(?<![\w"'\\])(?:(?=b?['"](?:data: ?[{{\[]|event: ?\w|\{{\\?"))(?P<quoted>b?(?:{_STRING}))"""
    r"""|data: ?(?:(?P<done>\[DONE\])|(?P<field>)(?=\{"))|event: ?(?P<name>[\w.-]+)[ \t]*$)"""
    r"""|(?:HTTP Re(?:quest|sponse): [A-Z]+ (?P<url>\S+) "(?:HTTP/[\d.]+ )?"""
    r"""|(?i:\bstatus(?:[ _]?code)?|\berror code)[:=] ?)(?P<status>[1-5]\d\d)\b"""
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
    """A value found in a log. One with no data is an `event:` line or a status, or else could not be read."""

    data: bytes = b""
    value: Json = None
    name: str = ""
    is_field: bool = False  # it stood after `data:`, so it is an event whatever it holds
    is_printed: bool = False
    status: int = 0  # of an HTTP response
    url: str = ""  # to which that response's request went


def values_in(log: bytes) -> Iterator[LoggedValue]:
    return _values_in(_COLOUR.sub("", to_text(log)).replace("\r\n", "\n"))


def holds_a_message(value: Json) -> bool:
    """Whether this is a logger's own JSON, around a message in which there are values."""
    return bool(_START.search(_message_in(value))) and "type" not in value


def _message_in(value: Json) -> str:
    return next(filter(None, (as_text(as_object(value).get(key)) for key in _MESSAGE_KEYS)), "")


def _values_in(text: str, depth: int = 0) -> Iterator[LoggedValue]:
    at = 0
    while depth <= _MOST_WRAPPINGS and (match := _START.search(text, at)):
        at = match.end()
        if match["quoted"]:
            yield from _values_in(to_text(_from_printed(match["quoted"])), depth + 1)
        elif match["status"]:
            yield LoggedValue(status=int(match["status"]), url=match["url"] or "")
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
    if is_field:
        yield LoggedValue(to_bytes(text.replace("\n", " ")), value, is_field=True)
    elif holds_a_message(value):
        yield from _values_in(_message_in(value), depth + 1)
    elif isinstance(found := value or _from_printed(text), dict):
        yield LoggedValue(compact(found), found, is_printed=value is None)
    else:
        yield LoggedValue()


def compact(value: Json) -> bytes:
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
