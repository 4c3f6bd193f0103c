"""Import the cassettes of vcrpy and Ruby VCR, and of the serializers and ports that keep to their outline."""

import json
from collections.abc import Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import zip_longest
from urllib.parse import urlencode

from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object
from ratatoskr.core.records import Close, Headers, Record, Request, Response, header_value
from ratatoskr.recording.importers.bodies import (
    as_one_chunk,
    decoded,
    from_base64,
    to_bytes,
    to_headers,
    to_status,
    to_text,
)
from ratatoskr.recording.importers.conversion import Blocks, Conversion, Unreadable
from ratatoskr.recording.importers.foreign import ForeignFile


def read(file: ForeignFile) -> Iterator[Record] | None:
    interactions = _interactions_in(file.document)
    return None if interactions is None else _records(interactions, file.conversion)


def _interactions_in(document: Json) -> list[JsonObject] | None:
    """Return a cassette's pairs of request and response, or None if `document` is no cassette."""
    fields = as_object(document)
    found = fields.get("interactions", fields.get("http_interactions", document))  # the oldest are a bare list
    if isinstance(fields.get("requests"), list) and "responses" in fields:  # LangChain's serializer
        pairs = zip_longest(fields["requests"], as_list(fields["responses"]))
        found = [{"request": request, "response": response} for request, response in pairs]
    if not isinstance(found, list):
        return None
    interactions = [_fields(interaction) for interaction in found]
    is_cassette = any("method" in _fields(interaction.get("request")) for interaction in interactions)
    return interactions if is_cassette or (not found and found is not document) else None


def _records(interactions: list[JsonObject], conversion: Conversion) -> Iterator[Record]:
    if not interactions:
        conversion.warn("the cassette holds no request")
    with suppress(ValueError, IndexError, OverflowError):  # Ruby's; whole seconds are too coarse to time anything
        conversion.started = parsedate_to_datetime(to_text(interactions[0].get("recorded_at"))).isoformat()
    if any("parsed_body" in _fields(interaction.get("response")) for interaction in interactions):
        conversion.remark("this cassette keeps JSON bodies parsed, so their spacing and key order are not the server's")
    return (
        record
        for stream, interaction in enumerate(interactions)
        for record in _interaction(interaction, stream, conversion)
    )


def _interaction(interaction: JsonObject, stream: int, conversion: Conversion) -> Iterator[Record]:
    request, response = _fields(interaction.get("request")), _fields(interaction.get("response"))
    method, headers = to_text(request.get("method")).lstrip(":").upper(), _headers(request.get("headers"))
    yield Request(None, stream, method, _url(request), headers, _body(request, headers, conversion, stream))
    status = _fields(response.get("status"))
    code = to_status(
        status.get("code") or response.get("status_code") or response.get("code") or response.get("status")
    )
    headers = _headers(response.get("headers"))
    if code:
        reason = to_text(status.get("message")) or to_text(response.get("status")).partition(" ")[2]
        version = to_text(response.get("http_version") or response.get("proto")).removeprefix("HTTP/") or "1.1"
        yield Response(None, stream, code, reason, headers, f"HTTP/{version}")
    elif response:
        conversion.warn(f"interaction {stream} has no status code; the cassette may be cut short", stream)
    saved = Blocks([_body(response, headers, conversion, stream)])
    yield from as_one_chunk(decoded(saved, headers, conversion, stream), stream)
    if response:
        yield Close(None, stream, "complete" if code else "unknown")
    else:
        yield Close(None, stream, "error", "the cassette holds no response")


def _fields(value: Json) -> JsonObject:
    """Return an object, without the colons that early Ruby cassettes put before its keys."""
    return {to_text(key).removeprefix(":"): field for key, field in as_object(value).items()}


def _url(request: JsonObject) -> str:
    if "host" in request and "path" in request:  # vcrpy before 1.0
        return "{}://{}:{}{}".format(*(to_text(request.get(part)) for part in ("protocol", "host", "port", "path")))
    return to_text(request.get("uri") or request.get("url"))


def _headers(saved: Json) -> Headers:
    """Return headers from a map of names to one value or several or, in old cassettes, from a list of pairs or
    lines.
    """
    pairs = list(as_object(saved).items())
    for item in as_list(saved):
        name, *value = item if isinstance(item, list) and item else to_text(item).split(":", 1)
        pairs.append((name, [to_text(part).strip() for part in value]))
    return to_headers((name, value) for name, values in pairs for value in as_list(values) or [values])


def _body(message: JsonObject, headers: Headers, conversion: Conversion, stream: int) -> bytes:
    if message.get("parsed_body") is not None:  # Pydantic AI's serializer
        return _as_json(message["parsed_body"])
    body = message.get("body", message.get("content"))
    if isinstance(body, list):  # an iterator's pieces
        return b"".join(map(to_bytes, body))
    if not isinstance(body, dict):
        return to_bytes(body)
    if encoded := body.get("base64_string"):
        if (data := from_base64(encoded)) is None:
            conversion.warn(f"interaction {stream} has a base64_string that is not base64", stream)
        return data or to_bytes(encoded)
    if "string" in body or "base64_string" in body:
        return _body({"body": body.get("string")}, headers, conversion, stream)
    if "urlencoded" in header_value(headers, "content-type"):  # aiohttp's stub keeps the caller's own dict
        return urlencode([(to_bytes(name), to_bytes(value)) for name, value in body.items()]).encode()
    return _as_json(body)


def _as_json(value: Json) -> bytes:
    try:
        return to_bytes(json.dumps(value, ensure_ascii=False, skipkeys=True, default=to_text))
    except RecursionError:  # aliases can nest deeper than the text does
        raise Unreadable("holds a body that is nested too deeply") from None
