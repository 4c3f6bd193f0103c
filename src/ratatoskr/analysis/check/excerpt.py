"""The bytes that a finding points at, as a few lines with the offending part marked."""

import json
import re

from msgspec import Struct

from ratatoskr.analysis.check.catalogue import kind_of
from ratatoskr.analysis.check.findings import BETWEEN_EVENTS, Finding, Versions
from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.jsondiff import common_prefix_length
from ratatoskr.core.records import Frame, Request, Response
from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.describe import describe_request, describe_response
from ratatoskr.timeline.outcome import last_words
from ratatoskr.timeline.timeline import Kind, Timeline

_READ_BYTES = 64 * 1024
_MOST_LINES = 5
_MOST_STRAY_LINES = 200
_LINES_AT_EACH_END = 10  # of a traceback
_LINE = re.compile(r"[^\r\n]+")
_TELLING_HEADERS = ("content-type", "content-encoding", "location", "retry-after")


class ExcerptLine(Struct):
    text: str
    marked: tuple[int, int] | None = None


def excerpt(timeline: Timeline, finding: Finding, width: int) -> list[ExcerptLine]:
    """Lines of at most `width` characters, safe to print."""
    if finding.blame and finding.blame.versions:
        return _both_versions(finding.blame.versions.in_brief(), width)
    if finding.position < 0 or not kind_of(finding.code).shows_bytes:
        return []
    if timeline.kinds[finding.position] in (Kind.EXCEPTION, Kind.EXIT):
        return _both_ends(last_words(timeline, finding.position), width)
    source = without_keys(_source(timeline, finding))
    start, end = _marked(finding.code, source) or (-1, -1)
    lines = [
        ExcerptLine(line[0], (start - line.start(), min(end, line.end()) - line.start()))
        if line.start() <= start < line.end()
        else ExcerptLine(line[0])
        for line in _LINE.finditer(source)
    ]
    marked = next((index for index, line in enumerate(lines) if line.marked), 0)
    first = max(marked - _MOST_LINES + 2, 0)
    shown = [_fitted(line, width) for line in lines[first : first + _MOST_LINES]]
    if first > 0:
        shown.insert(0, ExcerptLine("…"))
    if first + _MOST_LINES < len(lines):
        shown.append(ExcerptLine("…"))
    return shown


def source_excerpt(source: Frame, finding: Finding, width: int) -> list[ExcerptLine]:
    """The line of code. What the finding quotes from the request is marked, if the line has it."""
    text = without_keys(source.text).strip()
    quote = finding.blame.quote if finding.blame else ""
    if quote and quote in text:
        start = text.index(quote)
        return [_fitted(ExcerptLine(text, (start, start + len(quote))), width)]
    return [ExcerptLine(safe_line(text, width))] if text else []


def _both_ends(traceback: str, width: int) -> list[ExcerptLine]:
    """Some runtimes print the innermost frame first, and some last."""
    lines = [line.expandtabs(4) for line in _LINE.findall(traceback)]
    if (hidden := len(lines) - 2 * _LINES_AT_EACH_END) > 1:
        lines[_LINES_AT_EACH_END:-_LINES_AT_EACH_END] = [f"… {hidden:,} more lines; `show --program` has them"]
    return [_fitted(ExcerptLine(line), width) for line in lines]


def _both_versions(versions: Versions, width: int) -> list[ExcerptLine]:
    """Each version as a JSON string, so that white space shows, marked at their first difference."""
    before, after = (text if text is None else jsontext.dumps(text) for text in (versions.before, versions.after))
    at = common_prefix_length(before, after) if before and after and before != after else None
    lines = []
    for label, text in (("was:  ", before), ("sent: ", after)):
        mark = None if at is None else (len(label) + at, len(label) + at + 1)
        lines.append(_fitted(ExcerptLine(label + (text or "(not there)"), mark), width))
    return [ExcerptLine(lines[0].text), lines[1]]


def _source(timeline: Timeline, finding: Finding) -> str:
    position = finding.position
    if finding.event is not None and timeline.kinds[position] not in BETWEEN_EVENTS:
        position = timeline.events[finding.event]
    stream = timeline.stream_at(position)
    if stream and Kind(timeline.kinds[position]).is_body:
        start = timeline.starts[position]
        end = min(timeline.ends[_last_of_the_passage(timeline, position)], start + _READ_BYTES)
        body = stream.body(start, end)
        if stream.framing == "event-stream" and (item := timeline.entry(position, _READ_BYTES).item):
            body = b"%b %b" % (item.name.encode(), item.data)
        if finding.code == "raw-newline" and not re.search(kind_of(finding.code).mark.encode(), body):
            body += b"".join(stream.body(end, end + 200).lstrip(b"\r\n").splitlines()[:1])
        return body.decode("utf-8", "backslashreplace")
    record = timeline.entry(position).record
    if isinstance(record, Response):
        headers = [f"{name}: {value}" for name, value in record.headers if name.lower() in _TELLING_HEADERS]
        return "\n".join([describe_response(record), *headers])
    if timeline.reader.header.log:  # its requests were never sent, so they have no first line to show
        return ""
    return describe_request(record) if isinstance(record, Request) and record.method else ""


def _last_of_the_passage(timeline: Timeline, position: int) -> int:
    """Each stray line is an entry, but neighbouring ones are one text, such as an error in indented JSON."""
    kinds, streams, last = timeline.kinds, timeline.stream_numbers, position
    for later in range(position, min(position + _MOST_STRAY_LINES, len(timeline))):
        if streams[later] == streams[position]:
            if kinds[later] != Kind.STRAY:
                break
            last = later
    return last


def _marked(code: str, source: str) -> tuple[int, int] | None:
    if code == "invalid-json":
        return _syntax_error(source)
    pattern = kind_of(code).mark
    match = re.search(pattern, source) if pattern else None
    return match.span(match.lastindex or 0) if match else None


def _syntax_error(source: str) -> tuple[int, int] | None:
    field = re.search(r"(?m)^data: ?", source)
    start = field.end() if field else 0
    data = source[start:].rstrip()
    try:
        json.loads(data)
    except json.JSONDecodeError as error:
        at = start + min(error.pos, len(data) - 1)
        return at, at + 1
    except (ValueError, RecursionError):
        pass
    return None


def _fitted(line: ExcerptLine, width: int) -> ExcerptLine:
    """Cut a line to `width`, keeping its start and the part around its mark or, with no mark, its end."""
    text, marked = safe_line(line.text), line.marked
    if len(text) > width and (marked is None or marked[1] >= width):
        head = width // 5
        room = width - head - 1
        resume = len(text) - room if marked is None else min(marked[0] - room // 3, len(text) - room)
        if resume > head:
            text = f"{text[:head]}…{text[resume:]}"
            marked = marked and (marked[0] - resume + head + 1, marked[1] - resume + head + 1)
    return ExcerptLine(safe_line(text, width), marked and (marked[0], min(marked[1], width)))
