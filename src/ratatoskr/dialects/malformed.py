"""Name what is wrong with an event whose data is not the JSON it should be."""

import json
import re

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire.items import Item
from ratatoskr.dialects.facts import Finding

_FRAMED_AGAIN = re.compile(r"\s*(data|event):")
_SURROGATE = re.compile("[\ud800-\udfff]")
_QUOTED = 60


def diagnose(item: Item) -> Finding:
    text = item.text.strip(" \t\r\n")
    quoted = safe_line(text, _QUOTED)
    if _FRAMED_AGAIN.match(text):
        return Finding("double-data-prefix", f"the data itself starts with a field name: {quoted}")
    if text.startswith(":"):
        return Finding("comment-as-data", f"the data is a comment: {quoted}")
    try:
        jsontext.loads(text)
    except jsontext.TooDeep as error:
        return Finding("json-too-deep", str(error))
    except json.JSONDecodeError as error:
        return _diagnose_syntax(text, error)
    except ValueError as error:
        return Finding("invalid-json", f"{error}: {quoted}")
    return Finding("unexpected-shape", f"the data is not a JSON object: {quoted}")


def _diagnose_syntax(text: str, error: json.JSONDecodeError) -> Finding:
    before, after = text[: error.pos], text[error.pos :]
    around = safe_line(before[-_QUOTED // 2 :] + after[: _QUOTED // 2])
    if error.msg == "Extra data" and text.startswith("{") and after.startswith(("{", "[DONE]", "data:")):
        if "\n" in before[len(before.rstrip()) :] or after.startswith("data:"):
            return Finding("missing-blank-line", f"two events were dispatched as one: {around}")
        return Finding("two-objects-in-event", f"a second value starts at character {error.pos}: {around}")
    if error.msg.startswith("Invalid control character") and after.startswith("\n"):
        return Finding("raw-newline", f"a JSON string holds an unescaped newline: {around}")
    return Finding("invalid-json", f"{error.msg.removesuffix(' at')} at character {error.pos}: {around}")


def diagnose_encoding(item: Item) -> list[Finding]:
    try:
        item.data.decode()
    except UnicodeDecodeError as error:
        bad = item.data[error.start : error.end].hex(" ")
        return [Finding("invalid-utf8", f"byte {error.start} of the data ({bad}) is not UTF-8")]
    return []


def diagnose_tolerated(item: Item, value: Json) -> list[Finding]:
    """Say why a strict JSON parser refused data that the tolerant one read as `value`."""
    if findings := diagnose_encoding(item):
        return findings
    if half := _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        return [Finding("split-surrogate", f"\\u{ord(half[0]):04x} is half of a surrogate pair")]
    cause = "a byte-order mark" if item.text.lstrip().startswith("\ufeff") else "NaN, Infinity or a number out of range"
    return [Finding("nonstandard-json", f"{cause}: {safe_line(item.text, _QUOTED)}")]
