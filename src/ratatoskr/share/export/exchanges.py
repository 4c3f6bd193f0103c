"""A stream as the request and response that another tool can use."""

from msgspec.structs import replace

from ratatoskr.core.records import Note, Request, Response
from ratatoskr.core.wire.body import usual_content_type
from ratatoskr.core.wire.codings import CODINGS
from ratatoskr.core.wire.headers import Headers, header_list, header_value
from ratatoskr.recording.exchanges import decoded_headers, with_true_length
from ratatoskr.recording.importers.bodies import compression_of
from ratatoskr.recording.importers.conversion import SNIFFED_BYTES
from ratatoskr.share.export.selection import Warn
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline

UNRECORDED_URL = "http://unrecorded.invalid/"


def request_as_stored(timeline: Timeline, stream: Stream) -> Request:
    """The stream's request, with its body and with headers that are true of it after decoding and masking."""
    body, headers = stream.request_body(), stream.request.headers
    if body and _can_decode(headers) and not _is_still_encoded(timeline, stream, body):
        headers = decoded_headers(headers, len(body))
    elif body:
        headers = with_true_length(headers, len(body))
    return replace(stream.request, body=body, headers=headers)


def request_of(timeline: Timeline, stream: Stream, warn: Warn) -> Request:
    """Like `request_as_stored`. Both formats need a request, so a stream with none is given a stand-in."""
    if stream.lost_bytes:
        warn(f"stream {stream.number} lacks {stream.lost_bytes:,} bytes, and this format cannot mark where")
    if stream.request.method:
        return request_as_stored(timeline, stream)
    warn(f"stream {stream.number} has no recorded request, so it is written as POST {UNRECORDED_URL}")
    return replace(stream.request, method="POST", url=UNRECORDED_URL)


def response_of(stream: Stream) -> Response | None:
    """The stream's response head, with headers that are true of its decoded body.

    A body that was saved without its head gets a 200. None means that the server never answered.
    """
    response = stream.response
    if response and stream.size and not stream.undecoded and _can_decode(response.headers):
        is_whole = stream.close and not stream.close.is_broken
        return replace(response, headers=decoded_headers(response.headers, stream.size if is_whole else None))
    if response or not stream.size:
        return response
    return Response(None, stream.number, 200, "OK", [("content-type", usual_content_type(stream.framing))])


def _can_decode(headers: Headers) -> bool:
    codings = set(header_list(headers, "content-encoding")) - {"identity"}
    return bool(codings) and codings <= set(CODINGS)


def _is_still_encoded(timeline: Timeline, stream: Stream, body: bytes) -> bool:
    """The proxy leaves a note if it cannot decode a request. Other sources may store one without trying."""
    notes = timeline.notes.upto(stream.response_position or timeline.last)
    if any(isinstance(note, Note) and (note.kind, note.stream) == ("undecoded", stream.number) for _, note in notes):
        return True
    return bool(compression_of(body[:SNIFFED_BYTES], header_value(stream.request.headers, "content-encoding")))


def readable(body: bytes) -> str | bytes:
    """The body as text if it is UTF-8, and else as it is."""
    try:
        return body.decode()
    except UnicodeDecodeError:
        return body
