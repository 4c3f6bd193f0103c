"""Decompress gzip, deflate, zstd and Brotli: a reply as its bytes arrive, or a whole request body."""

import zlib
from collections.abc import Iterator
from contextlib import suppress

import brotli
import zstandard

from ratatoskr.core.limits import MAX_EVENT_BYTES, MIB
from ratatoskr.core.wire.headers import Headers, header_list

CODINGS = ("gzip", "x-gzip", "deflate", "br", "zstd")  # as `Content-Encoding` names them
DECODING_ERRORS = (zlib.error, brotli.error, zstandard.ZstdError)

_ZSTD_SLICE = 128  # the library has no cap on output, and 4 bytes can stand for 128 KiB


class Inflater:
    """Decompresses one gzip member, zstd frame or other stream. Once it is `finished`, `unused` is what followed."""

    def __init__(self, coding: str, start: bytes) -> None:
        """`start` is the first input: `deflate` should have a zlib wrapper, and some servers leave it off."""
        self.finished = False
        self.unused = b""
        if coding == "br":
            self._brotli, self.feed = brotli.Decompressor(), self._feed_brotli
        elif coding == "zstd":
            self._zstd, self.feed = zstandard.ZstdDecompressor().decompressobj(), self._feed_zstd
        else:
            self._zlib, self.feed = zlib.decompressobj(_window_bits(coding, start)), self._feed_zlib

    def _feed_zlib(self, data: bytes) -> Iterator[bytes]:
        output = b""
        while (data or len(output) == MIB) and not self._zlib.eof:
            yield (output := self._zlib.decompress(data, MIB))
            data = self._zlib.unconsumed_tail
        self.finished, self.unused = self._zlib.eof, self._zlib.unused_data

    def _feed_brotli(self, data: bytes) -> Iterator[bytes]:
        while not self.finished:
            yield (output := self._brotli.process(data, output_buffer_limit=MIB))
            self.finished, data = self._brotli.is_finished(), b""
            if not output and self._brotli.can_accept_more_data():
                return

    def _feed_zstd(self, data: bytes) -> Iterator[bytes]:
        for at in range(0, len(data), _ZSTD_SLICE):
            yield self._zstd.decompress(data[at : at + _ZSTD_SLICE])
            if self._zstd.eof:
                self.finished, self.unused = True, self._zstd.unused_data + data[at + _ZSTD_SLICE :]
                return


def _window_bits(coding: str, start: bytes) -> int:
    """The number by which zlib is told which wrapper to expect: gzip's, its own, or none."""
    if coding != "deflate":
        return 16 + zlib.MAX_WBITS
    return zlib.MAX_WBITS if start[0] & 0x0F == zlib.DEFLATED else -zlib.MAX_WBITS


class ContentCoding:
    """Undoes one of `CODINGS` over a whole body, which may be several members or frames in a row."""

    def __init__(self, coding: str) -> None:
        self._coding = coding
        self._member: Inflater | None = None

    @property
    def finished(self) -> bool:
        """Whether the body may end here."""
        return self._member is not None and self._member.finished

    def feed(self, data: bytes) -> Iterator[bytes]:
        while data:
            if self._member is None or self._member.finished:
                self._member = Inflater(self._coding, data)
            yield from filter(None, self._member.feed(data))
            data = self._member.unused


_MAGIC = {"gzip": b"\x1f\x8b", "x-gzip": b"\x1f\x8b", "zstd": b"\x28\xb5\x2f\xfd"}
_REQUEST_SLICE = 64  # a damaged body gives nothing of the slice that holds the damage


def plain_body(headers: Headers, body: bytes) -> tuple[bytes, bool]:
    """`body` with its `Content-Encoding` undone, and whether all of it could be.

    Headers are stored as they were sent, so a body that is plain in spite of them is returned as it is.
    """
    is_whole = True
    for coding in reversed(header_list(headers, "content-encoding")):
        if coding in CODINGS and body.startswith(_MAGIC.get(coding, b"")):
            plain, finished = _inflated(coding, body)
            if finished or coding in _MAGIC:
                body, is_whole = plain, is_whole and finished
    return body, is_whole


def is_compressed(headers: Headers, body: bytes) -> bool:
    """Whether a stored body is still as its `Content-Encoding` says."""
    is_known = all(coding in (*CODINGS, "identity") for coding in header_list(headers, "content-encoding"))
    return not is_known or plain_body(headers, body)[0] != body


def _inflated(coding: str, body: bytes) -> tuple[bytes, bool]:
    inflater, plain = ContentCoding(coding), bytearray()
    with suppress(*DECODING_ERRORS):
        for at in range(0, len(body), _REQUEST_SLICE):
            for output in inflater.feed(body[at : at + _REQUEST_SLICE]):
                plain += output
                if len(plain) > MAX_EVENT_BYTES:
                    return bytes(plain[:MAX_EVENT_BYTES]), False
        return bytes(plain), inflater.finished
    return bytes(plain), False
