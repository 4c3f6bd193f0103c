"""Turn the bodies, headers and statuses that a file holds into the bytes and records of HTTP.

Compression (gzip, zlib, zstd and Brotli) is undone in bounded steps, and all that comes before any damage is kept.
"""

import base64
import re
from collections.abc import Iterable, Iterator

from ratatoskr.core.jsontext import Json
from ratatoskr.core.records import Chunk, Headers, header_value
from ratatoskr.core.wire.codings import DECODING_ERRORS, Inflater
from ratatoskr.recording.importers.conversion import Blocks, Conversion

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<zlib>\x78[\x01\x5e\x9c\xda])"
)
_READ_BYTES = 64 * 1024
_CODINGS = {"zlib": "deflate", "brotli": "br"}  # where HTTP has another name


def decoded(body: Blocks, headers: Headers, conversion: Conversion, stream: int) -> Blocks:
    """Return the body without its content encoding; `body` itself when it has none."""
    kind = compression_of(body.peek(), header_value(headers, "content-encoding"))
    return Blocks(inflated(kind, body, conversion, stream)) if kind else body


def as_one_chunk(body: Iterable[bytes], stream: int, *, side: bool = False) -> Iterator[Chunk]:
    """Return records for a body whose chunk boundaries were not saved. Only its end is marked as a boundary."""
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
    """Return names and values as headers, without HTTP/2's pseudo-headers, which repeat the method, URL and status."""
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


def compression_of(start: bytes, content_encoding: str = "") -> str | None:
    """Say how a body that begins with `start` is compressed, if it is. A saved head may say `gzip` of a decoded one."""
    if magic := _MAGIC.match(start):
        return magic.lastgroup if magic.lastgroup != "zlib" or _can_begin("zlib", start) else None
    declared = {"br": "brotli", "deflate": "deflate"}.get(content_encoding.rpartition(",")[2].strip().lower())
    is_text = not re.search(r"[\x00-\x08\x0e-\x1a\ufffd]", start[:256].decode("utf-8", "replace")[:-1])
    return declared if declared and not is_text and _can_begin(declared, start) else None


def inflated(kind: str, blocks: Blocks, conversion: Conversion, stream: int | None = None) -> Iterator[bytes]:
    size = 0
    try:
        while True:
            for block in _member(kind, blocks):
                conversion.count_inflated(len(block))
                size += len(block)
                yield block
            if compression_of(blocks.peek(4)) != kind:
                break
        if blocks.peek().strip(b"\0\r\n"):
            conversion.warn(f"what follows the {kind} data is not {kind}, and was left out", stream)
    except EOFError:
        conversion.warn(f"the {kind} data is cut short; its first {size:,} bytes were read", stream)
    except DECODING_ERRORS:
        conversion.warn(f"the {kind} data is damaged; the {size:,} bytes read from it may be wrong too", stream)


def _can_begin(kind: str, start: bytes) -> bool:
    try:
        return any(_member(kind, Blocks([start])))
    except (EOFError, *DECODING_ERRORS):
        return False


def _member(kind: str, blocks: Blocks) -> Iterator[bytes]:
    """Decompress one member or frame, and leave what follows it in `blocks`."""
    inflater = Inflater(_CODINGS.get(kind, kind), blocks.peek(1))
    while not inflater.finished:
        if not (data := blocks.read(_READ_BYTES)):
            raise EOFError
        yield from inflater.feed(data)
    blocks.unread(inflater.unused)
