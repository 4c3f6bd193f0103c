"""Undo gzip, zlib, zstd and Brotli in bounded steps, keeping all that comes before any damage."""

import re
from collections.abc import Iterator

from ratatoskr.core.wire.codings import DECODING_ERRORS, Inflater
from ratatoskr.recording.importers.conversion import Blocks, Conversion

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<zlib>\x78[\x01\x5e\x9c\xda])"
)
_READ_BYTES = 64 * 1024
_CODINGS = {"zlib": "deflate", "brotli": "br"}  # where HTTP has another name


def compression_of(start: bytes, content_encoding: str = "") -> str | None:
    """How a body that begins with `start` is compressed, if it is. A saved head may say `gzip` of a decoded one."""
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
