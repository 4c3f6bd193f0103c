"""Split what `curl -i` prints into the response head and its body, as the bytes arrive. No I/O."""

import re

from ratatoskr.core.records import Chunk, Headers, Note, Record, Response, header_value

STATUS_LINE = re.compile(rb"(HTTP/\d(?:\.\d)?) +(\d{3})(?:[ \t]+([^\r\n]*))?\r*\n")
_HEADER_LINE = re.compile(rb"([!#-'*+.^-z|~A-Z0-9-]+):[ \t]*(.*)", re.DOTALL)
_STYLING = re.compile(rb"\x1b\[[\d;]*m|\x1b\]8;;[^\x1b]*\x1b\\")  # curl makes names bold and links live on a terminal
_BODY_FIELDS = (b"data", b"event")
_START = b"HTTP/"
_LONGEST_HEAD = 256 * 1024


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
        """What was still held back when the input ended."""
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
