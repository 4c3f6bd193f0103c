"""Responses as curl saves them: a bare body, or heads and bodies."""

import re
from collections.abc import Generator, Iterator
from itertools import count

from ratatoskr.core import jsontext
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Chunk, Close, Headers, Record, Request, header_value
from ratatoskr.recording.importers.bodies import as_one_chunk, decoded, to_headers, to_text
from ratatoskr.recording.importers.conversion import Blocks, Conversion
from ratatoskr.recording.importers.heads import STATUS_LINE, HeadSplitter
from ratatoskr.recording.importers.terminal import Afterword

_NEXT_RESPONSE = re.compile(rb"HTTP/\d(?:\.\d)? \d{3}[^\r\n\"]{0,64}\r*\n[\w-]{1,64}: ")
_LONGEST_MATCH = 256
_CHUNK_SIZE = re.compile(rb"(?:\r\n)?([0-9a-fA-F]{1,8})(?:;[^\r\n]{0,200})?\r\n")
_OPEN_EVENT = re.compile(rb"(?:\A|[\r\n])data: ?([^\r\n]*+)(?:\r\n|\r|\n)?\Z")
_TAIL_BYTES = 64 * 1024
_CURL_TIMED_OUT = 28


def curl_records(
    blocks: Blocks, request_lines: list[bytes], afterword: Afterword, conversion: Conversion
) -> Iterator[Record]:
    for stream in count():
        yield _request(stream, [] if stream else request_lines)
        has_head = STATUS_LINE.match(blocks.peek() + b"\n")
        headers = (yield from _head(blocks, stream)) if has_head else []
        body = _Body(blocks, headers, conversion, stream)
        yield from body.chunks(may_be_followed=bool(has_head))
        is_last = not blocks.peek(1)
        if is_last and afterword.error:
            code, text = afterword.error
            yield Close(None, stream, "timeout" if code == _CURL_TIMED_OUT else "cut", f"curl said: {text}")
        else:
            yield Close(None, stream, "cut" if body.shortfall else "unknown", body.shortfall)
        if is_last:
            return
        if stream == 0:
            conversion.warn("another HTTP head follows the first response, so each is read as a turn of its own")


def _request(stream: int, lines: list[bytes]) -> Request:
    """A request from the lines that `curl -v` prints, which lack its body and scheme."""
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
        """The bytes before the next head. Several URLs on a command line, or `>>`, put several in one file."""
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
