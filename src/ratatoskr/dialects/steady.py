"""What is left of a request or an event without the ids and times that differ on every run."""

import re

from ratatoskr.core.jsontext import Json

# What lies under these is the tool's own, where an `order_id` is data like any other.
TOOL_DATA = ("arguments", "args", "input", "parameters", "input_schema", "inputSchema")

_FLEETING_KEY = re.compile(
    r"(?!model)(?:\w+_)?(?:ids?|uuid|at|ts|timestamp|duration|ms|signature|fingerprint)"
    r"|(?!model)\w*[a-z](?:Ids?|ID|At|Time|Timestamp|Ms|Signature)"
    r"|created|time|timings|obfuscation|encrypted_content|sequence_number|progressToken"
)
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}|\b[0-9a-f]{24,}\b"
_FLEETING_TEXT = re.compile(
    rf"{_UUID}|\b(?:req|msg|resp|call|toolu|chatcmpl)[_-][A-Za-z0-9]{{8,}}|\d{{4}}-\d\d-\d\dT\d\d:\d\d:\d\d[\d.:+Z-]*"
)
_ID_IN_PATH = re.compile(r"(/(?:session|conversation|thread|run|response|task|turn|chat)s/)[^/:]+")


def steady(value: Json) -> Json:
    """`value` without its ids and timestamps."""
    if isinstance(value, list):
        return list(map(steady, value))
    if not isinstance(value, dict):
        return value
    kept = {key: inner for key, inner in value.items() if not _FLEETING_KEY.fullmatch(key)}
    return {
        key: inner if key in TOOL_DATA and isinstance(inner, dict) else steady(inner) for key, inner in kept.items()
    }


def steady_text(text: str) -> str:
    return _FLEETING_TEXT.sub("{id}", text)


def steady_path(path: str) -> str:
    return _ID_IN_PATH.sub(r"\1{id}", steady_text(path))
