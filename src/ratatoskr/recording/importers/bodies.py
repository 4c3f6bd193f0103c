"""A saved response body as chunk records, and the text of a container as HTTP's bytes."""

import base64
from collections.abc import Iterable, Iterator

from ratatoskr.core.jsontext import Json
from ratatoskr.core.records import Chunk, Headers, header_value
from ratatoskr.recording.importers.compression import compression_of, inflated
from ratatoskr.recording.importers.conversion import Blocks, Conversion


def decoded(body: Blocks, headers: Headers, conversion: Conversion, stream: int) -> Blocks:
    """The body without its content encoding; `body` itself when it has none."""
    kind = compression_of(body.peek(), header_value(headers, "content-encoding"))
    return Blocks(inflated(kind, body, conversion, stream)) if kind else body


def as_one_chunk(body: Iterable[bytes], stream: int, *, side: bool = False) -> Iterator[Chunk]:
    """Records for a body whose chunk boundaries were not saved. Only its end is marked as a boundary."""
    held = b""
    for block in body:
        if held:
            yield Chunk(None, stream, held, partial=[0], side=side)
        held = block
    if held:
        yield Chunk(None, stream, held, side=side)


def to_bytes(value: Json) -> bytes:
    if isinstance(value, bytes):
        return value
    text = "" if value is None or isinstance(value, dict | list) else str(value)
    try:
        return text.encode()
    except UnicodeEncodeError:  # YAML can spell one character as two escapes, and JSON can hold half of one
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def to_text(value: Json) -> str:
    return to_bytes(value).decode("utf-8", "replace")


def to_headers(pairs: Iterable[tuple[Json, Json]]) -> Headers:
    """Names and values as headers, without HTTP/2's pseudo-headers, which repeat the method, URL and status."""
    headers = [(to_bytes(name).decode("latin-1"), to_bytes(value).decode("latin-1")) for name, value in pairs]
    return [(name, value) for name, value in headers if name and not name.startswith(":")]


def to_status(value: Json) -> int | None:
    code = to_text(value).partition(" ")[0].removesuffix(".0")
    return int(code) if len(code) == 3 and code.isascii() and code.isdigit() else None


def from_base64(value: Json) -> bytes | None:
    packed = b"".join(to_bytes(value).split()).rstrip(b"=")
    try:
        return base64.b64decode(packed + b"=" * (-len(packed) % 4), b"-_", validate=True)
    except ValueError:
        return None
