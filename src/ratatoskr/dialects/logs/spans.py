"""Read the spans of a trace: OTLP JSON, an export from Jaeger or Tempo, or what an SDK's console exporter prints."""

from collections.abc import Iterator

from msgspec import Struct

from ratatoskr.core.jsontext import Json, JsonObject, as_count, as_object, as_text
from ratatoskr.core.pointer import lookup, pick
from ratatoskr.dialects.fields import first_text, objects
from ratatoskr.dialects.logs.conversation import time_of

_RESOURCES = ["/resourceSpans", "/resource_spans", "/batches", "/trace/resourceSpans", "/result/resourceSpans"]
_SCOPES = ["/scopeSpans", "/scope_spans", "/instrumentationLibrarySpans"]
_FAILED = (2, "STATUS_CODE_ERROR", "ERROR")


class Span(Struct, eq=False, kw_only=True):
    trace: str
    id: str
    parent: str
    name: str
    library: str  # that made it
    start: int | None
    end: int | None
    attributes: JsonObject
    events: list[tuple[str, JsonObject]]  # each one's name and attributes
    has_failed: bool
    status: str  # the words that go with a failure

    @property
    def error(self) -> str:
        """Why it failed, or an empty string if it did not."""
        if not (self.has_failed or "error.type" in self.attributes):
            return ""
        raised = (as_text(details.get("exception.message")) for _, details in self.events)
        return self.status or next(filter(None, raised), "") or str(self.attributes.get("error.type", "it failed"))


def recognises(value: JsonObject) -> bool:
    return next(spans_in(value), None) is not None


def spans_in(value: JsonObject) -> Iterator[Span]:
    for resource in objects(pick(value, _RESOURCES)):
        for scope in objects(pick(resource, _SCOPES)):
            library = as_text(pick(scope, ["/scope/name", "/instrumentationLibrary/name"]))
            yield from (_otlp_span(span, library) for span in objects(scope.get("spans")))
    for trace in [value, *objects(value.get("data"))]:
        yield from (_jaeger_span(span) for span in objects(trace.get("spans")) if "spanID" in span)
    if "span_id" in as_object(value.get("context")):
        yield _printed_span(value)


def _otlp_span(span: JsonObject, library: str) -> Span:
    return Span(
        trace=first_text(span, "traceId", "trace_id"),
        id=first_text(span, "spanId", "span_id"),
        parent=first_text(span, "parentSpanId", "parent_span_id"),
        name=as_text(span.get("name")),
        library=library,
        start=time_of(pick(span, ["/startTimeUnixNano", "/start_time_unix_nano"])),
        end=time_of(pick(span, ["/endTimeUnixNano", "/end_time_unix_nano"])),
        attributes=_otlp_pairs(span.get("attributes")),
        events=[(as_text(one.get("name")), _otlp_pairs(one.get("attributes"))) for one in objects(span.get("events"))],
        has_failed=lookup(span, "/status/code") in _FAILED,
        status=as_text(lookup(span, "/status/message")),
    )


def _otlp_pairs(pairs: Json) -> JsonObject:
    return {as_text(pair.get("key")): _otlp_value(pair.get("value")) for pair in objects(pairs)}


def _otlp_value(wrapped: Json) -> Json:
    """An integer stays a string, as OTLP writes it."""
    kind, value = next(iter(as_object(wrapped).items()), ("", None))
    if kind.startswith("array"):
        return [_otlp_value(item) for item in objects(lookup(value, "/values"))]
    return _otlp_pairs(lookup(value, "/values")) if kind.startswith("kvlist") else value


def _jaeger_span(span: JsonObject) -> Span:
    tags, start = _jaeger_pairs(span.get("tags")), time_of(span.get("startTime"))
    logs = [_jaeger_pairs(entry.get("fields")) for entry in objects(span.get("logs"))]
    return Span(
        trace=as_text(span.get("traceID")),
        id=as_text(span.get("spanID")),
        parent=as_text(pick(span, ["/references/0/spanID", "/parentSpanID"])),
        name=as_text(span.get("operationName")),
        library=first_text(tags, "otel.scope.name", "otel.library.name"),
        start=start,
        end=None if start is None else time_of(start + (as_count(span.get("duration")) or 0)),
        attributes=tags,
        events=[(as_text(fields.get("event")), fields) for fields in logs],
        has_failed=tags.get("error") in (True, "true") or tags.get("otel.status_code") in _FAILED,
        status=as_text(tags.get("otel.status_description")),
    )


def _jaeger_pairs(pairs: Json) -> JsonObject:
    return {as_text(pair.get("key")): pair.get("value") for pair in objects(pairs)}


def _printed_span(span: JsonObject) -> Span:
    return Span(
        trace=as_text(lookup(span, "/context/trace_id")),
        id=as_text(lookup(span, "/context/span_id")),
        parent=as_text(span.get("parent_id")),
        name=as_text(span.get("name")),
        library="",
        start=time_of(span.get("start_time")),
        end=time_of(span.get("end_time")),
        attributes=as_object(span.get("attributes")),
        events=[(as_text(one.get("name")), as_object(one.get("attributes"))) for one in objects(span.get("events"))],
        has_failed=lookup(span, "/status/status_code") in _FAILED,
        status=as_text(lookup(span, "/status/description")),
    )
