"""What is fuzzed. A target takes any bytes, and may refuse them with RatatoskrError but must raise nothing else."""

import base64
import gzip
import io
import json
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import yaml
import zstandard

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Chunk, Close, Gap, Header, Log, Note, Request, RequestChunk, Response
from ratatoskr.core.wire.body import BodyParser, parse_body
from ratatoskr.dialects.profiles.loading import parse_profile
from ratatoskr.dialects.profiles.registry import BUILTIN, builtin_profile, dialect_of
from ratatoskr.recording import frames

# These are imported lazily, which would be too late for coverage.
from ratatoskr.recording.importers import cassettes, curl, har, logs, mitmproxy, recorders, yamltext  # noqa: F401
from ratatoskr.recording.importers.sources import open_bytes
from ratatoskr.recording.packing import in_temporary_file, with_ending
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.share.export.terminal import transcript
from ratatoskr.timeline.chooser import DialectChooser, chooser_for
from ratatoskr.timeline.indexer import index

RECORDINGS = Path(__file__).parent.parent / "recordings"
HEADER, FILE_ID = Header(origin="synthetic"), b"fuzzfuzz"
CONTENT_TYPES = ("text/event-stream", "application/x-ndjson", "application/json", "")
EVENTS = (
    b'id: 1\nevent: text\ndata: {"content":"up"}\n\n: ping\n\nevent: tool_start\ndata: {"id":1,"name":"climb"}\n\n'
    b'event: tool_result\ndata: {"id":1,"result":[2]}\n\nevent: done\ndata: {"usage":{"input_tokens":1}}\n\n'
)
WORDS = [
    *(b"data: ", b"event: ", b"id: ", b"retry: ", b"\r\n", b"\n\n", b"\xef\xbb\xbf", b"[DONE]", b"HTTP/1.1 200 OK\r\n"),
    *(b"null", b"true", b"[]", b"{}", b'""', b"-1", b"1e999", b"NaN", b"\\ud83d", b"9" * 30, b"[[1]]", b'{"a":{}}'),
    *(b"!!binary ", b"!!python/tuple ", b"!!int ", b"&a ", b"*a", b"<<: ", b"? ", b"$ curl ", b"curl: (18) "),
]


def body(data: bytes) -> None:
    """The first two bytes choose the content type and the chunk size."""
    if len(data) < 2:
        return
    content_type, step, data = CONTENT_TYPES[data[0] % 4], data[1] + 1, data[2:]
    pieces, parser = [data[at : at + step] for at in range(0, len(data), step)], BodyParser(content_type)
    assert [item for piece in pieces for item in parser.feed(piece)] + parser.close() == parse_body(data, content_type)
    with in_temporary_file(HEADER, _exchange(pieces, content_type), "fuzz") as reader:
        _look_at(reader)


def table(data: bytes) -> None:
    """`data` is a record table, inside a block whose checksums are right."""
    frame = zstandard.ZstdCompressor(write_checksum=True).compress(data)
    fields = frames.SKIPPABLE + struct.pack("<I4s8s4I", 32 + len(frame), frames.BLOCK_TAG, FILE_ID, 0, len(data), 0, 0)
    file = frames.encode_header(HEADER, FILE_ID) + fields + struct.pack("<I", zlib.crc32(fields)) + frame
    with open_bytes(io.BytesIO(file), "fuzz") as reader:
        _look_at(reader)
    with open_bytes(io.BytesIO(file), "fuzz") as reader, suppress(RatatoskrError):
        in_temporary_file(HEADER, with_ending(reader), "copy").close()


def profile(data: bytes) -> None:
    try:
        dialect = dialect_of(parse_profile(data.decode("utf-8", "replace"), "fuzz.toml", "fuzz.toml"))
    except RatatoskrError:
        return
    with in_temporary_file(HEADER, _exchange([EVENTS], CONTENT_TYPES[0]), "fuzz") as reader:
        _look_at(reader, DialectChooser(dialect))


def importers(data: bytes) -> None:
    try:
        reader = open_bytes(io.BytesIO(data), "fuzz")
    except RatatoskrError:
        return
    with reader:
        _look_at(reader)
        assert reader.header.origin != "import" or not reader.damaged


def _exchange(pieces: list[bytes], content_type: str) -> list:
    request = Request(
        0, 0, "POST", "http://h/v1/chat/completions", body=b'{"messages":[{"role":"user","content":"a"}]}'
    )
    chunks = [Chunk(2 + at, 0, piece) for at, piece in enumerate(pieces)]
    return [request, Response(1, 0, 200, "OK", [("content-type", content_type)]), *chunks, Close(9999, 0, "complete")]


def _look_at(reader: RecordingReader, chooser: DialectChooser | None = None) -> None:
    """All that `show`, `check` and the wire pane would read."""
    timeline = index(reader, chooser or chooser_for(reader.header))
    for position in {timeline.last // 2, timeline.last}:
        jsontext.dumps(timeline.view(position)).encode()
        "".join(transcript(timeline, timeline.turns[: timeline.turn_count(position)], position)).encode()
    list(timeline.entries())
    for _, note in timeline.notes:
        jsontext.dumps(note)
    Checker(timeline).reports(timeline.last)


def _body_seeds() -> Iterator[bytes]:
    yield b"\0\7" + EVENTS
    yield b'\1\7{"model":"m","message":{"role":"assistant","content":"a"},"done":false}\n{"model":"m","done":true}\n'
    yield b'\2\7[{"candidates":[{"content":{"parts":[{"text":"a"}]}}]},\r\n{"candidates":[{"finishReason":"STOP"}]}]'
    for path in sorted(RECORDINGS.rglob("*.sse.zst")):
        with RecordingReader.open(path) as reader:
            chunks = (record for record in reader.records() if isinstance(record, Chunk) and not record.side)
            yield b"\0\xff" + b"".join(chunk.data for chunk in chunks)[:4096]


def _table_seeds() -> Iterator[bytes]:
    request, response, _, close = _exchange([b""], CONTENT_TYPES[0])
    split = Chunk(3, 0, EVENTS, sizes=[9, len(EVENTS) - 9], delays=[0, 5], partial=[0], undecoded=True)
    others = [Note(4, "choices", "a", stream=0, channel="c", data=[{"id": "a"}]), Log(5, "a"), Gap(6, 0, 3, "full")]
    second = [Request(7, 1, more=True, role="tools", continues=0), RequestChunk(8, 1, b"{}"), Chunk(9, 1, b"[]")]
    yield msgspec.msgpack.encode([request, response, Chunk(2, 0, EVENTS), close])
    yield msgspec.msgpack.encode([request, response, split, *others, *second])


def _profile_seeds() -> Iterator[bytes]:
    for name in BUILTIN:
        lines = builtin_profile(name).source.splitlines(keepends=True)
        yield "".join(line for line in lines if not line.startswith("#")).encode()


def _importer_seeds() -> Iterator[bytes]:
    head, zipped = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n", gzip.compress(EVENTS, mtime=0)
    yield from (EVENTS, zipped, zstandard.compress(EVENTS), EVENTS.decode().encode("utf-16"))
    yield b"HTTP/1.1 100 Continue\r\n\r\n" + head + b"Content-Encoding: br\r\nContent-Length: 9\r\n\r\n" + EVENTS
    yield head + b"\r\n9\r\ndata: 1\n\n\r\n0\r\n\r\n" + head
    yield b"$ curl -v \\\n -d '{\n}' <<E\nE\n* hi\n> GET / HTTP/1.1\n> a: b\n< HTTP/2 200\n< \n{}\ncurl: (28) late\n$ "
    request = {"method": "POST", "url": "http://u:p@h/?key=1", "headers": [{"name": "cookie", "value": "a=b"}]}
    for content in (
        {"text": "data: 1\n\n", "size": 9},
        {"text": f'["{base64.b64encode(zipped).decode()}"]', "encoding": "base64"},
    ):
        entry = {
            "startedDateTime": "2026-01-02T03:04:05.678Z",
            "time": 9,
            "timings": {"wait": 1, "receive": 2},
            "request": request | {"postData": {"text": '{"api_key":"a"}', "params": [{"name": "a"}]}},
            "response": {"status": 200, "content": content | {"_chunks": [{"size": 8, "time": 1}]}},
            "_eventSourceMessages": [{"time": 1767323046, "data": "1"}],
        }
        yield json.dumps({"log": {"entries": [entry]}}).encode()
    for saved in ({"body": {"string": zipped}}, {"parsed_body": {"a": [1, 2.5]}}, {"body": {"base64_string": "e30="}}):
        asked = {"method": "post", "uri": "/", "headers": {"a": ["b"]}, "body": "{}"}
        asked |= {"headers": {"a": ("b",)}, "body": io.BytesIO(b"{}")} if "parsed_body" in saved else {}
        interaction = {"request": asked, "response": {"status": {"code": 200}, "headers": ["a: b"], **saved}}
        yield yaml.dump({"interactions": [interaction | {"recorded_at": "Fri, 2 Jan 2026 03:04:05 GMT"}]}).encode()


TARGETS = {
    "body": (body, _body_seeds),
    "table": (table, _table_seeds),
    "profile": (profile, _profile_seeds),
    "importers": (importers, _importer_seeds),
}
