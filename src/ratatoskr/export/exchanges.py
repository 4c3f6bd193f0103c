"""What the HAR and cassette formats both need of a stream."""

from msgspec.structs import replace

from ratatoskr.export.selection import Warn
from ratatoskr.recording.records import Request, Response
from ratatoskr.timeline.stream import Stream
from ratatoskr.wire.body import SSE_TYPE

UNRECORDED_URL = "http://unrecorded.invalid/"
_TYPES = {"sse": SSE_TYPE, "ndjson": "application/x-ndjson", "json-array": "application/json"}


def request_of(stream: Stream, warn: Warn) -> Request:
    """The stream's request with its body. Both formats need one, so a stream with none is given a stand-in."""
    if stream.lost_bytes:
        warn(f"stream {stream.number} lacks {stream.lost_bytes:,} bytes, and this format cannot mark where")
    if stream.request.method:
        return replace(stream.request, body=stream.request_body())
    warn(f"stream {stream.number} has no recorded request, so it is written as POST {UNRECORDED_URL}")
    return replace(stream.request, method="POST", url=UNRECORDED_URL)


def response_of(stream: Stream) -> Response | None:
    """The stream's response head: a 200 if its body was saved without one, and None if the server never answered."""
    if stream.response or not stream.size:
        return stream.response
    content_type = _TYPES.get(stream.framing or "")
    return Response(None, stream.number, 200, "OK", [("content-type", content_type)] if content_type else [])


def readable(body: bytes) -> str | bytes:
    """The body as text if it is UTF-8, and else as it is."""
    try:
        return body.decode()
    except UnicodeDecodeError:
        return body
