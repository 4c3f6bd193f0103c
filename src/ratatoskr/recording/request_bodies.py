"""Undo the compression of a request body, so that it can be masked and read."""

from contextlib import suppress

from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.wire.codings import CODINGS, DECODING_ERRORS, ContentCoding
from ratatoskr.core.wire.headers import Headers, header_list

_MAGIC = {"gzip": b"\x1f\x8b", "x-gzip": b"\x1f\x8b", "zstd": b"\x28\xb5\x2f\xfd"}
_SLICE = 64  # a damaged body gives nothing of the slice that holds the damage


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
        for at in range(0, len(body), _SLICE):
            for output in inflater.feed(body[at : at + _SLICE]):
                plain += output
                if len(plain) > MAX_EVENT_BYTES:
                    return bytes(plain[:MAX_EVENT_BYTES]), False
        return bytes(plain), inflater.finished
    return bytes(plain), False
