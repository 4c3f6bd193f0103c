"""Import the recordings of nock, WireMock and Charles, by rewriting them as HAR entries."""

from collections.abc import Iterator
from contextlib import suppress

from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object
from ratatoskr.core.records import Record
from ratatoskr.recording.importers.bodies import from_base64, to_text
from ratatoskr.recording.importers.conversion import Unreadable
from ratatoskr.recording.importers.foreign import ForeignFile
from ratatoskr.recording.importers.har import har_message, har_records


def read(file: ForeignFile) -> Iterator[Record] | None:
    entries = _entries_in(file.document)
    return har_records(entries, file.conversion) if entries else None


def _entries_in(document: Json) -> list[JsonObject] | None:
    """Return the document as HAR entries, or None if none of these tools wrote it."""
    items = [as_object(item) for item in as_list(as_object(document).get("mappings", document)) or [document]]
    if {"scope", "path"} <= items[0].keys():
        return list(map(_from_nock, items))
    if {"scheme", "host", "method"} <= items[0].keys():
        return list(map(_from_charles, items))
    request = as_object(items[0].get("request"))
    is_mapping = "response" in items[0] and request.keys() & {"url", "urlPath", "urlPattern", "urlPathPattern"}
    return list(map(_from_wiremock, items)) if is_mapping else None


def _from_nock(saved: JsonObject) -> JsonObject:
    raw, body = saved.get("rawHeaders") or saved.get("headers"), saved.get("response")
    headers = list(as_object(raw).items()) or list(zip(as_list(raw)[::2], as_list(raw)[1::2], strict=False))
    # A body that is binary is in hex, and one that is compressed is a list of chunks in hex.
    if saved.get("responseIsBinary") or any(to_text(name).lower() == "content-encoding" for name, _ in headers):
        with suppress(TypeError, ValueError):
            body = bytes.fromhex("".join(body or ""))
    url = to_text(saved.get("scope")).removesuffix(":443") + to_text(saved.get("path"))
    request = har_message(as_object(saved.get("reqheaders")).items(), "postData", saved.get("body"))
    return {
        "request": request | {"method": saved.get("method", "GET"), "url": url},
        "response": har_message(headers, "content", body) | {"status": saved.get("status", 200)},
    }


def _from_wiremock(saved: JsonObject) -> JsonObject:
    request, response = as_object(saved.get("request")), as_object(saved.get("response"))
    if "bodyFileName" in response:
        raise Unreadable("is a WireMock mapping that keeps its body apart; open the file that it names, in __files")
    url = next((value for key, value in request.items() if key.startswith("url")), "")
    pattern = as_object(next(iter(as_list(request.get("bodyPatterns"))), None))
    body = from_base64(response.get("base64Body")) or response.get("jsonBody", response.get("body"))
    sent = har_message([], "postData", pattern.get("equalToJson", pattern.get("equalTo")))
    answered = har_message(as_object(response.get("headers")).items(), "content", body)
    return {
        "request": sent | {"method": request.get("method"), "url": url},
        "response": answered | {"status": response.get("status", 200)},
    }


def _from_charles(saved: JsonObject) -> JsonObject:
    def side(name: str, key: str) -> JsonObject:
        message = as_object(saved.get(name))
        body, headers = as_object(message.get("body")), as_list(as_object(message.get("header")).get("headers"))
        pairs = [(header.get("name"), header.get("value")) for header in map(as_object, headers)]
        data = from_base64(body["encoded"]) if isinstance(body.get("encoded"), str) else body.get("text")
        return har_message(pairs, key, data) | {"status": message.get("status")}

    scheme, host, port, path, query = (to_text(saved.get(key)) for key in ("scheme", "host", "port", "path", "query"))
    address = f"{host}:{port}" if port else host
    url = f"{scheme}://{address}{path}?{query}" if query else f"{scheme}://{address}{path}"
    return {
        "startedDateTime": as_object(saved.get("times")).get("start"),
        "time": as_object(saved.get("durations")).get("total"),
        "request": side("request", "postData") | {"method": saved.get("method"), "url": url},
        "response": side("response", "content") | {"_error": saved.get("errorMessage")},
    }
