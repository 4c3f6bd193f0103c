"""Undo gzip, zlib, zstd and Brotli in bounded steps, keeping all that comes before any damage."""

import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial

import brotli
import zstandard

from ratatoskr.importers.conversion import Blocks, Conversion
from ratatoskr.limits import MIB

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<zlib>\x78[\x01\x5e\x9c\xda])"
)
_READ_BYTES = 64 * 1024
_ZSTD_STEP = 512  # its output has no cap, and four bytes can stand for 128 KiB
_DAMAGE = (zlib.error, zstandard.ZstdError, brotli.error)


def compression_of(start: bytes, content_encoding: str = "") -> str | None:
    """The bytes decide, since a saved head says `gzip` whether or not the client had already decoded the body."""
    if magic := _MAGIC.match(start):
        return magic.lastgroup if magic.lastgroup != "zlib" or _can_begin("zlib", start) else None
    declared = {"br": "brotli", "deflate": "deflate"}.get(content_encoding.rpartition(",")[2].strip().lower())
    is_text = not re.search(r"[\x00-\x08\x0e-\x1a\ufffd]", start[:256].decode("utf-8", "replace")[:-1])
    return declared if declared and not is_text and _can_begin(declared, start) else None


def inflated(kind: str, blocks: Blocks, conversion: Conversion, stream: int | None = None) -> Iterator[bytes]:
    size = 0
    try:
        while True:
            for block in _MEMBERS[kind](blocks):
                conversion.count_inflated(len(block))
                size += len(block)
                yield block
            if compression_of(blocks.peek(4)) != kind:
                break
        if blocks.peek().strip(b"\0\r\n"):
            conversion.warn(f"what follows the {kind} data is not {kind}, and was left out", stream)
    except EOFError:
        conversion.warn(f"the {kind} data is cut short; its first {size:,} bytes were read", stream)
    except _DAMAGE:
        conversion.warn(f"the {kind} data is damaged; the {size:,} bytes read from it may be wrong too", stream)


def _can_begin(kind: str, start: bytes) -> bool:
    try:
        return any(_MEMBERS[kind](Blocks([start])))
    except (EOFError, *_DAMAGE):
        return False


def _more(blocks: Blocks, size: int = _READ_BYTES) -> bytes:
    if not (data := blocks.read(size)):
        raise EOFError
    return data


def _zlib(window_bits: int, blocks: Blocks) -> Iterator[bytes]:
    decoder, block = zlib.decompressobj(window_bits), b""
    while not decoder.eof:
        is_drained = not decoder.unconsumed_tail and len(block) < MIB
        yield (block := decoder.decompress(_more(blocks) if is_drained else decoder.unconsumed_tail, MIB))
    blocks.unread(decoder.unused_data)


def _zstd(blocks: Blocks) -> Iterator[bytes]:
    decoder = zstandard.ZstdDecompressor().decompressobj()
    while not decoder.eof:
        data = _more(blocks)
        for at in range(0, len(data), _ZSTD_STEP):
            yield decoder.decompress(data[at : at + _ZSTD_STEP])
            if decoder.eof:
                blocks.unread(decoder.unused_data + data[at + _ZSTD_STEP :])
                break


def _brotli(blocks: Blocks) -> Iterator[bytes]:
    decoder, block = brotli.Decompressor(), b""
    while not decoder.is_finished():
        is_drained = not block and decoder.can_accept_more_data()
        yield (block := decoder.process(_more(blocks) if is_drained else b"", output_buffer_limit=MIB))


_MEMBERS: dict[str, Callable[[Blocks], Iterator[bytes]]] = {
    "gzip": partial(_zlib, 31),
    "zlib": partial(_zlib, 15),
    "deflate": partial(_zlib, -15),
    "zstd": _zstd,
    "brotli": _brotli,
}
