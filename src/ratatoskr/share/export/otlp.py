"""A run as OpenTelemetry spans, written as OTLP/JSON or sent over OTLP/HTTP."""

import base64
import hashlib
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from logging.handlers import BufferingHandler
from urllib.parse import urlsplit

from ratatoskr.core import jsontext, units
from ratatoskr.core.errors import RatatoskrError, missing_extra
from ratatoskr.core.jsontext import Json
from ratatoskr.core.version import __version__
from ratatoskr.share.export import genai
from ratatoskr.share.export.selection import ExportJob, Warn, wall_clock
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

try:
    import requests
    from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped]
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.sdk.trace.export import SpanExportResult
    from opentelemetry.sdk.util.instrumentation import InstrumentationScope
    from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags
except ModuleNotFoundError as missing:
    raise missing_extra("--format otlp", "otlp", missing) from None

_BATCH = 256
_BATCH_CHARACTERS = 1_000_000
_OS_ERROR = re.compile(r"\[Errno -?\d+\] ([\w ]+)")
_EPOCH = datetime.fromtimestamp(0, UTC)
_SCOPE = InstrumentationScope("ratatoskr", __version__)


def export(job: ExportJob) -> None:
    """Write the spans, send them, or with both `-o` and `--endpoint` do both."""
    with job.opened() as (timeline, turns):
        if job.output or not job.endpoint:
            job.write(json_lines(spans(timeline, turns, job.warn, content=job.content)))
        if job.endpoint:
            warn = (lambda said_already: None) if job.output else job.warn
            sent = send(spans(timeline, turns, warn, content=job.content), job.endpoint, job.warn)
            job.say(f"sent {units.counted(sent, 'span')}")


def spans(timeline: Timeline, turns: list[Turn], warn: Warn, *, content: bool) -> Iterator[ReadableSpan]:
    """Make one trace for the run. Its ids follow from the recording, so a second export repeats them."""
    header = timeline.reader.header
    resource = Resource.create({"ratatoskr.origin": header.origin, "ratatoskr.exact": header.exact})
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "ratatoskr"}))
    opening = timeline.turns[0].first_stream.body(0, 4096) if timeline.turns else b""
    trace = hashlib.sha256(f"{header.started}".encode() + opening).digest()

    def context(key: str) -> SpanContext:
        span_id = int.from_bytes(hashlib.sha256(trace + key.encode()).digest()[:8])
        return SpanContext(int.from_bytes(trace[:16]), span_id, False, TraceFlags(TraceFlags.SAMPLED))

    untimed = 0
    for span in genai.spans_of(timeline, turns, content=content):
        start, end = wall_clock(header, span.start), wall_clock(header, span.end)
        if start is None or end is None or start < _EPOCH:
            if span.is_request:
                untimed += 1
            continue
        failed = "error.type" in span.attributes
        yield ReadableSpan(
            _encodable(span.name),
            context(span.key),
            context(span.parent) if span.parent else None,
            resource,
            {key: _encodable(value) for key, value in span.attributes.items() if value is not None},
            kind=SpanKind.CLIENT if span.is_request else SpanKind.INTERNAL,
            status=Status(StatusCode.ERROR, _encodable(span.error) or None) if failed else Status(),
            start_time=_nanoseconds(start),
            end_time=_nanoseconds(max(start, end)),
            instrumentation_scope=_SCOPE,
        )
    if untimed == len(turns):
        raise RatatoskrError(
            f"{timeline.reader.name} has no turn with a date and times, and a span needs both; "
            "export a recording made by `ratatoskr run`, or use --format parquet"
        )
    if untimed:
        warn(f"left out {units.counted(untimed, 'turn')} with no times")


def json_lines(made: Iterable[ReadableSpan]) -> Iterator[str]:
    """Each line is the body of one OTLP/JSON request, as in the collector's files."""
    for batch in _batches(made):
        request = MessageToDict(encode_spans(batch), use_integers_for_enums=True)
        for resource in request["resourceSpans"]:
            for span in (span for scope in resource["scopeSpans"] for span in scope["spans"]):
                for key in span.keys() & {"traceId", "spanId", "parentSpanId"}:
                    span[key] = base64.b64decode(span[key]).hex()  # where OTLP departs from protobuf's JSON
        yield jsontext.dumps(request, compact=True) + "\n"


def send(made: Iterable[ReadableSpan], endpoint: str, warn: Warn) -> int:
    """Send the spans, and return how many the receiver took."""
    try:
        url = urlsplit(endpoint)
    except ValueError:
        url = urlsplit("")
    if url.scheme not in ("http", "https") or not url.hostname:
        raise RatatoskrError("--endpoint takes an OTLP/HTTP URL, such as http://127.0.0.1:4318")
    rejected: list[int] = []

    def read_answer(response: requests.Response, **options: object) -> None:
        """The exporter takes any 200 for success, though the body may say that spans were dropped."""
        answer = ExportTraceServiceResponse()
        with suppress(DecodeError):
            answer.ParseFromString(response.content if response.ok else b"")
        rejected.append(count := answer.partial_success.rejected_spans)
        if (why := answer.partial_success.error_message) or count:
            warn(f"{url.hostname} rejected {units.counted(count, 'span')}: {why or 'no reason given'}")

    session = requests.Session()
    session.hooks["response"].append(read_answer)
    address = endpoint if url.path.strip("/") else url._replace(path="/v1/traces").geturl()
    exporter = OTLPSpanExporter(address, session=session)
    # The exporter says why it failed only in its log.
    log, logger = BufferingHandler(1000), logging.getLogger("opentelemetry.exporter")
    logger.addHandler(log)
    sent = 0
    try:
        for batch in _batches(made):
            if exporter.export(batch) != SpanExportResult.SUCCESS:
                reason = log.buffer[0].getMessage() if log.buffer else "no reason given"
                reason = match[1] if (match := _OS_ERROR.search(reason)) else reason
                raise RatatoskrError(
                    f"{url.hostname} took {units.counted(sent, 'span')} and no more: {reason}; "
                    "check --endpoint and the receiver's log"
                )
            sent += len(batch)
    finally:
        exporter.shutdown()  # type: ignore[no-untyped-call]
        logger.removeHandler(log)
    return sent - sum(rejected)


def _batches(made: Iterable[ReadableSpan]) -> Iterator[list[ReadableSpan]]:
    """A batch ends when it has enough spans or enough text."""
    batch, size = [], 0
    for span in made:
        batch.append(span)
        size += sum(len(value) for value in (span.attributes or {}).values() if isinstance(value, str))
        if len(batch) == _BATCH or size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _nanoseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1) * 1000


def _encodable(value: Json) -> Json:
    """Protobuf takes neither a lone surrogate nor an integer past 64 bits."""
    if isinstance(value, list):
        return [_encodable(item) for item in value]
    if isinstance(value, int) and abs(value) >= 2**63:
        return str(value)
    return value.encode("utf-8", "replace").decode() if isinstance(value, str) else value
