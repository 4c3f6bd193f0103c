"""Tell from its first bytes what a file is, and so which importers to try."""

import re

from ratatoskr.core.wire.body import BodyParser
from ratatoskr.core.wire.eventstream import frame_size
from ratatoskr.core.wire.jsonbodies import CODED_LINE
from ratatoskr.core.wire.sse import BOM
from ratatoskr.recording.importers import IMPORTERS, FileKind, Importer

EXPECTED = "a recording, a response body (SSE, NDJSON or JSON), a HAR file, a cassette or an agent's log"
SSE_LINE = re.compile(rb"(?:data|event|id|retry):|:")
_SSE_DATA = re.compile(rb"(?:\A|[\r\n])(?:data|event):[ \t]*\S")
_ONLY_SSE_LINES = re.compile(rb"(?:(?:data|event|id|retry)?:[^\r\n]*+[\r\n]*+)++")
_JSON = re.compile(rb'\x1e?(?:\{\s*(?:["}]|\Z)|\[\s*(?:[{\["\]]|\Z|-?[\d.]++\s*(?:,|\]\s*\Z)))')
_JSON_MARK = re.compile(b"|".join(row.json_mark for row in IMPORTERS if row.json_mark))
_YAML_MARK = re.compile(rb"(?:\A|[\r\n])(?:%b)" % b"|".join(row.yaml_mark for row in IMPORTERS if row.yaml_mark))
_SIGNATURE = re.compile(b"|".join(row.signature for row in IMPORTERS if row.signature))
_LOGGED = rb"[^\n{]{0,40}?(?:\d\d:\d\d:\d\d|\b(?:TRACE|DEBUG|INFO)\b)"
# A logger's prefix before a field, a logger's JSON that holds one, or one indented object after another.
_LOG = re.compile(
    rb"(?=%b)(?:[^\n]*+\n)*?%b[^\n]{0,300}?(?:data|event): ?\S" % (_LOGGED, _LOGGED)
    + rb'|(?:\{[^\n]*+\n)*?\{[^\n]{0,300}?"(?:log|msg|message|event|line)": ?"[^"\n]{0,100}?data: ?\{\\"'
    + rb"|\{\r?\n(?:[ \t][^\n]*+\n)++\}\s*\{\r?\n"
)
_BINARY = re.compile(rb"[\x00-\x06\x0e-\x19]")
_HOW_TO_RECORD = "`ratatoskr run -- COMMAND` records the real stream"
_PRINTED = f"objects as a program printed them, which are not what the server sent; {_HOW_TO_RECORD}"
_UNSUPPORTED = [
    (rb"PK\x03\x04", "a zip archive; unpack it first"),
    (rb"(?s).{257}ustar", "a tar archive; unpack it first"),
    (rb"\xfd7zXZ\0|BZh\d1AY", "xz or bzip2 data; decompress it first"),
    (rb"\xd4\xc3\xb2\xa1|\xa1\xb2\xc3\xd4|\x4d\x3c\xb2\xa1|\n\r\r\n.{4}\x4d\x3c", "a packet capture"),
    (rb"version https://git-lfs", "a Git LFS pointer; fetch the file with `git lfs pull`"),
    (rb"SQLite format 3\0", "an SQLite database"),
    (rb"%PDF-", "a PDF document"),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "an image"),
    (rb"\{\\rtf", "rich text (RTF); save it as plain text"),
    (rb"(?i)\s*<(?:!doctype html|html|head|body)", "an HTML page; save it with `curl -i` to open it with its status"),
    (rb"[A-Z]{3,7} \S+ HTTP/\d", "an HTTP request"),
    (rb"(?s).{0,2000}?(?:\b[A-Z]\w+\(\s*\w+=|\{'\w+': |\{\s+\w+: )", _PRINTED),
    (rb"\s*StatusCode +: \d", "PowerShell's summary of a response; save its .Content, or use `curl.exe -iN`"),
]

STATUS_LINE = re.compile(rb"(HTTP/\d(?:\.\d)?) +(\d{3})(?:[ \t]+([^\r\n]*))?\r*\n")


def importers_for(start: bytes) -> list[Importer]:
    """Return the rows of `IMPORTERS` that fit a file with these first bytes, in the order in which to try them."""
    kind = kind_of(start)
    if kind == "signed":
        text = start.removeprefix(BOM).lstrip()
        return [row for row in IMPORTERS if row.signature and re.match(row.signature, text)]
    kinds = {kind, "log"} if _may_be_log(start, kind) else {kind}
    return [row for row in IMPORTERS if not kinds.isdisjoint(row.kinds)]


def kind_of(start: bytes) -> FileKind | None:
    if frame_size(start):
        return "body"
    text = start.removeprefix(BOM).lstrip()
    if STATUS_LINE.match(text + b"\n"):
        return "response"
    if _SIGNATURE.match(text):
        return "signed"
    if _JSON.match(text):
        return "json-container" if _JSON_MARK.search(text) and not _is_ndjson(text) else "body"
    if CODED_LINE.match(text) or _ONLY_SSE_LINES.fullmatch(text) or (SSE_LINE.match(text) and _SSE_DATA.search(text)):
        return "body"
    if _YAML_MARK.search(text):
        return "yaml-container"
    data = _SSE_DATA.search(text, 0, 4096)
    return "body" if data and not _BINARY.search(text, 0, data.start()) else None


def _may_be_log(start: bytes, kind: FileKind | None) -> bool:
    """Tell whether to search the text for events, rather than read it as it stands."""
    if kind is None:
        return not _BINARY.search(start) and describe(start).endswith(_HOW_TO_RECORD)
    return kind == "body" and is_logged(start)


def is_json(start: bytes) -> bool:
    return bool(_JSON.match(start.removeprefix(BOM).lstrip()))


def is_logged(start: bytes) -> bool:
    text = start.removeprefix(BOM).lstrip()
    return not SSE_LINE.match(text) and bool(_LOG.match(text))


def describe(start: bytes) -> str:
    """Say what a file of no known kind seems to be. Its text is not quoted, since it may be a key."""
    for pattern, description in _UNSUPPORTED:
        if re.match(pattern, start.removeprefix(BOM)):
            return description
    if not start.removeprefix(BOM).strip():
        return "only blank lines"
    if _BINARY.search(start):
        return f"binary data that begins {start[:8].hex(' ')}"
    return f"text or a log with no event in it; {_HOW_TO_RECORD}"


def _is_ndjson(text: bytes) -> bool:
    parser = BodyParser()
    parser.feed(text.rstrip())
    return parser.framing == "ndjson"
