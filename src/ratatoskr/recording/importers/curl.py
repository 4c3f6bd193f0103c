"""Import responses as curl saves them: a bare body, or heads and bodies."""

import re
from collections.abc import Generator, Iterator
from itertools import count

from ratatoskr.core import jsontext
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Chunk, Close, Headers, Note, Record, Request, Response, header_value
from ratatoskr.core.wire.sse import BOM
from ratatoskr.recording.importers.bodies import as_one_chunk, decoded, to_headers, to_text
from ratatoskr.recording.importers.conversion import Blocks, Conversion
from ratatoskr.recording.importers.foreign import ForeignFile
from ratatoskr.recording.importers.recognise import STATUS_LINE
from ratatoskr.recording.importers.terminal import TerminalSuffix

_NEXT_RESPONSE = re.compile(rb"HTTP/\d(?:\.\d)? \d{3}[^\r\n\"]{0,64}\r*\n[\w-]{1,64}: ")
_LONGEST_MATCH = 256
_CHUNK_SIZE = re.compile(rb"(?:\r\n)?([0-9a-fA-F]{1,8})(?:;[^\r\n]{0,200})?\r\n")
_OPEN_EVENT = re.compile(rb"(?:\A|[\r\n])data: ?([^\r\n]*+)(?:\r\n|\r|\n)?\Z")
_TAIL_BYTES = 64 * 1024
_CURL_TIMED_OUT = 28

_HEADER_LINE = re.compile(rb"([!#-'*+.^-z|~A-Z0-9-]+):[ \t]*(.*)", re.DOTALL)
_STYLING = re.compile(rb"\x1b\[[\d;]*m|\x1b\]8;;[^\x1b]*\x1b\\")  # curl makes names bold and links live on a terminal
_BODY_FIELDS = (b"data", b"event")
_START = b"HTTP/"
_LONGEST_HEAD = 256 * 1024

_FIELDS_ONLY = re.compile(rb"(?:(?:data|event|id|retry)?:[^\r\n]*+\r?\n)++")
_DATA_LINE = re.compile(rb"^(data: ?)([^\r\n]*+)(?:\r?\n){0,2}", re.MULTILINE)


def read(file: ForeignFile) -> Iterator[Record]:
    if file.kind == "response":
        file.blocks.read(file.start.index(b"HTTP/"))
    suffix = file.drop_suffix()
    blocks = _with_line_ends(file.blocks, file.conversion) if file.kind == "body" else file.blocks
    return _records(blocks, file.prefix.request, suffix, file.conversion)


def _records(
    blocks: Blocks, request_lines: list[bytes], suffix: TerminalSuffix, conversion: Conversion
) -> Iterator[Record]:
    for stream in count():
        yield _request(stream, [] if stream else request_lines)
        has_head = STATUS_LINE.match(blocks.peek() + b"\n")
        headers = (yield from _head(blocks, stream)) if has_head else []
        body = _Body(blocks, headers, conversion, stream)
        yield from body.chunks(may_be_followed=bool(has_head))
        is_last = not blocks.peek(1)
        if is_last and suffix.error:
            code, text = suffix.error
            yield Close(None, stream, "timeout" if code == _CURL_TIMED_OUT else "cut", f"curl said: {text}")
        else:
            yield Close(None, stream, "cut" if body.shortfall else "unknown", body.shortfall)
        if is_last:
            return
        if stream == 0:
            conversion.warn("the file holds more than one HTTP response, so each is read as a turn of its own")


def _request(stream: int, lines: list[bytes]) -> Request:
    """Return a request from the lines that `curl -v` prints, which lack its body and scheme."""
    if not lines:
        return Request(None, stream)
    method, _, rest = to_text(lines[0]).partition(" ")
    headers = to_headers((name, value.strip()) for name, _, value in (line.partition(b":") for line in lines[1:]))
    return Request(None, stream, method, rest.partition(" ")[0], headers)


def _head(blocks: Blocks, stream: int) -> Generator[Record, None, Headers]:
    splitter = HeadSplitter(stream)
    while not splitter.in_body:
        block = blocks.read(4096)
        for record in splitter.feed(None, block) if block else splitter.close(None):
            if isinstance(record, Chunk):
                blocks.unread(record.data)
            else:
                yield record
    return splitter.response.headers if splitter.response else []


class _Body:
    """One saved body. Once its chunks are read, `shortfall` says how it is known to be cut, if it is."""

    def __init__(self, blocks: Blocks, headers: Headers, conversion: Conversion, stream: int) -> None:
        self.shortfall = ""
        self._blocks, self._headers, self._conversion, self._stream = blocks, headers, conversion, stream

    def chunks(self, *, may_be_followed: bool) -> Iterator[Chunk]:
        says_chunked = "chunked" in header_value(self._headers, "transfer-encoding").lower()
        is_raw = says_chunked and _CHUNK_SIZE.match(self._blocks.peek(_LONGEST_MATCH))
        saved = self._until_next_response() if may_be_followed else self._blocks
        framed = Blocks(self._dechunked(Blocks(saved)) if is_raw else saved)
        body = decoded(framed, self._headers, self._conversion, self._stream)
        kept_boundaries = (Chunk(None, self._stream, data) for data in body)
        size, tail = 0, bytearray()
        for chunk in kept_boundaries if is_raw and body is framed else as_one_chunk(body, self._stream):
            size += len(chunk.data)
            tail += chunk.data[-_TAIL_BYTES:]
            del tail[:-_TAIL_BYTES]
            yield chunk
        for _ in saved:  # the trailers, or what followed damaged compressed data
            pass
        self._check_length(size)
        self._check_last_event(bytes(tail))

    def _until_next_response(self) -> Iterator[bytes]:
        """Return the bytes before the next head. Several URLs on a command line, or `>>`, put several in one file."""
        for block in self._blocks:
            found = _NEXT_RESPONSE.search(block + self._blocks.peek(_LONGEST_MATCH))
            if found and found.start() < len(block):
                self._blocks.unread(block[found.start() :])
                yield block[: found.start()]
                return
            yield block

    def _dechunked(self, raw: Blocks) -> Iterator[bytes]:
        """`curl --raw` keeps HTTP's own chunk framing."""
        while line := _CHUNK_SIZE.match(raw.peek(_LONGEST_MATCH)):
            raw.read(line.end())
            if not (left := int(line[1], 16)):
                return
            while left and (data := raw.read(min(left, MIB))):
                left -= len(data)
                yield data
        if len(raw.peek(16)) < 16:
            self.shortfall = "the saved body has no last chunk"
        else:
            self._conversion.warn("the chunk sizes stop adding up, so the rest is read as it stands", self._stream)
            yield from raw

    def _check_length(self, size: int) -> None:
        declared = header_value(self._headers, "content-length")
        if re.fullmatch(r"[0-9]{1,15}", declared) and not header_value(self._headers, "content-encoding"):
            is_more_than_a_newline = int(declared) - size > 2
            if is_more_than_a_newline:
                self.shortfall = f"the file holds {size:,} of the {int(declared):,} bytes that Content-Length promises"

    def _check_last_event(self, tail: bytes) -> None:
        last = _OPEN_EVENT.search(tail)
        if last and (last[1].strip() == b"[DONE]" or isinstance(jsontext.loads_or(last[1]), dict)):
            self._conversion.warn(
                "the last event looks whole but has no blank line after it, so it does not count; "
                "either the server left that out, or an editor or shell trimmed it",
                self._stream,
            )


class HeadSplitter:
    """Turns the output of `curl -N`, with or without `-i`, into one stream's response, notes and chunks.

    A head that another follows (`100 Continue`, a redirect, a proxy's reply to CONNECT) becomes a note.
    """

    def __init__(self, stream: int = 0) -> None:
        self.response: Response | None = None
        self.in_body = False
        self._stream = stream
        self._held = b""
        self._head: Response | None = None  # whose header lines are being read
        self._head_size = 0

    def feed(self, t: int | None, data: bytes) -> list[Record]:
        if self.in_body:
            return [Chunk(t, self._stream, data)] if data else []
        self._held += data
        records: list[Record] = []
        while not self.in_body:
            step = self._header_line(t, self._head) if self._head else self._status_line(t)
            if step is None:
                break
            records += step
        return records

    def close(self, t: int | None) -> list[Record]:
        """Return what was still held back when the input ended."""
        if self.in_body:
            return []
        ends_in_head = self._head is not None or STATUS_LINE.fullmatch(self._held + b"\n")
        records = self.feed(t, b"\n") if ends_in_head and self._held else []
        if self._head:
            self.response, self._head = self._head, None
        return records if self.in_body else records + self._begin_body(t)

    def _status_line(self, t: int | None) -> list[Record] | None:
        held = self._held
        if _START.startswith(held[: len(_START)]) and b"\n" not in held and len(held) < _LONGEST_HEAD:
            return None
        status = STATUS_LINE.match(held)
        if status is None:
            return self._begin_body(t)
        earlier, self.response = self.response, None
        reason = (status[3] or b"").decode("latin-1").strip()
        self._head = Response(t, self._stream, int(status[2]), reason, [], status[1].decode())
        self._held, self._head_size = held[status.end() :], 0
        return [self._superseded(earlier)] if earlier else []

    def _header_line(self, t: int | None, head: Response) -> list[Record] | None:
        line, newline, rest = self._held.partition(b"\n")
        fits = self._head_size + len(line) < _LONGEST_HEAD
        if fits and not newline:
            return None
        self._head_size += len(line) + 1
        if fits and _add_header(head.headers, line):
            self._held = rest
            return []
        self.response, self._head = head, None
        if not fits or line.strip():
            text = "no blank line follows the response head, so the body is taken to begin where the headers stop"
            return [Note(t, "import", text, "warning", self._stream), *self._begin_body(t)]
        self._held = rest
        # Only the next bytes can tell whether any other head was the last one.
        is_last = head.status // 100 == 2 and header_value(head.headers, "content-type")
        return self._begin_body(t) if is_last else []

    def _begin_body(self, t: int | None) -> list[Record]:
        self.in_body = True
        held, self._held = self._held, b""
        return [*([self.response] if self.response else []), *self.feed(t, held)]

    def _superseded(self, head: Response) -> Note:
        text = f"{head.version} {head.status} {head.reason}".rstrip() + " came before the final response"
        if location := header_value(head.headers, "location"):
            text += f", pointing to {location}"
        return Note(head.t, "import", text, stream=self._stream)


def _add_header(headers: Headers, line: bytes) -> bool:
    if line[:1] in (b" ", b"\t") and line.strip() and headers:  # a folded line
        headers[-1] = (headers[-1][0], f"{headers[-1][1]} {line.strip().decode('latin-1')}")
        return True
    header = _HEADER_LINE.match(_STYLING.sub(b"", line))
    if header is None or header[1] in _BODY_FIELDS:
        return False
    headers.append((header[1].decode("latin-1"), header[2].strip().decode("latin-1")))
    return True


def _with_line_ends(blocks: Blocks, conversion: Conversion) -> Blocks:
    """Put back the line ends that a body with no head has lost in an editor or on a clipboard."""
    start = blocks.peek().removeprefix(BOM).strip()
    if start.startswith(b"{") and b"\n" not in start and b"}\r{" in start:
        conversion.warn(
            "its lines end in CR alone, which no NDJSON client accepts; they were read as if they ended in LF"
        )
        return Blocks(block.replace(b"\r", b"\n") for block in blocks)
    lines = start[: start.rfind(b"\n") + 1]
    first = _DATA_LINE.search(lines)
    is_run_together = first and _FIELDS_ONLY.fullmatch(lines) and _DATA_LINE.search(start, first.end())
    if first and is_run_together and isinstance(jsontext.loads_or(first[2]), dict):
        text = "no blank line parts its events: they were lost in pasting, or never sent. Each data line is read as one"
        conversion.remark(text, 0, "warning", "blank-lines")
        return Blocks(_DATA_LINE.sub(rb"\1\2\n\n", lines) for lines in _whole_lines(blocks))
    return blocks


def _whole_lines(blocks: Blocks) -> Iterator[bytes]:
    if blocks.peek(len(BOM)) == BOM:
        blocks.read(len(BOM))
    held: list[bytes] = []
    for block in blocks:
        lines, newline, rest = block.rpartition(b"\n")
        if newline:
            yield b"".join([*held, lines, newline])
            held = []
        held.append(rest)
    yield b"".join(held)
