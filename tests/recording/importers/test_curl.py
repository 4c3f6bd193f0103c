import gzip
import random
import zlib

import brotli
import pytest
import zstandard

from ratatoskr.core.records import Chunk, Note, Response
from ratatoskr.core.wire.sse import BOM
from ratatoskr.recording.importers.curl import HeadSplitter
from tests.recording.importers.support import HEAD, STREAM, Imported
from tests.recording.support import body, flattened

LINES = b'{"n":1}\n{"n":2}\n'
EARLIER_HEADS = [
    b"HTTP/1.1 100 Continue\r\n\r\n",
    b"HTTP/1.1 200 Connection established\r\n\r\n",
    b"HTTP/2 307 \r\nlocation: /new\r\ncontent-type: text/html\r\ncontent-length: 90\r\n\r\n",
]


def with_header(line):
    return HEAD.replace(b"\r\n\r\n", b"\r\n" + line + b"\r\n\r\n")


@pytest.mark.parametrize(
    "saved",
    [
        STREAM,
        LINES,
        BOM + STREAM,
        STREAM.replace(b"\n", b"\r\n"),
        b": ping\n\n",
        b"data: it said curl: (7) refused\n\n",
        b"data: a raw newline\n```\n",
        b'[{"n":1},',
        b"<b>Notice</b>\n" + STREAM,
    ],
)
def test_a_bare_body_is_kept_exactly_with_nothing_invented(saved):
    imported = Imported(saved)
    assert (imported.body, imported.responses, imported.notes) == (saved, [], [])
    assert {record.t for record in imported.records} == {None}
    assert (imported.header.origin, imported.header.started, imported.closes[0].how) == ("import", None, "unknown")


@pytest.mark.parametrize(
    "head",
    [
        HEAD,
        BOM + b"\n" + HEAD,
        HEAD.replace(b"Content-Type", b"\x1b[1mContent-Type\x1b[0m"),
        HEAD.replace(b"\r", b""),
        HEAD.replace(b"\r", b"\r\r"),
        *(h + HEAD for h in EARLIER_HEADS),
    ],
)
def test_the_last_head_is_the_response(head):
    imported = Imported(head + b"\n" + STREAM)
    assert imported.responses == [Response(None, 0, 200, "OK", [("Content-Type", "text/event-stream")])]
    assert (imported.body, imported.warning, len(imported.notes)) == (b"\n" + STREAM, "", head.count(b"HTTP/") - 1)


@pytest.mark.parametrize(
    ("saved", "status", "rest"),
    [
        (b"".join(EARLIER_HEADS) + HEAD + STREAM, 200, STREAM),
        (b"HTTP/2 401 \r\nx: one\r\n two\r\n\r\nHTTP says no", 401, b"HTTP says no"),
        (b"HTTP/1.1 200 OK\nx: y\n" + STREAM, 200, STREAM),
        (b"HTTP/1.1 204 No Content\r\nx: y", 204, b""),
        (b"HTTP/1.1 502", 502, b""),
        (b"HTT", None, b"HTT"),
        (STREAM, None, STREAM),
    ],
)
def test_a_head_splits_the_same_byte_by_byte(saved, status, rest):
    outcomes = []
    for step in (1, len(saved)):
        splitter = HeadSplitter()
        records = [record for at in range(0, len(saved), step) for record in splitter.feed(None, saved[at : at + step])]
        records += splitter.close(None)
        assert (splitter.response and splitter.response.status, body(records)) == (status, rest)
        outcomes.append([record for record in records if not isinstance(record, Chunk)])
    assert outcomes[0] == outcomes[1]


def test_a_pipe_gets_its_head_and_bytes_as_soon_as_they_come():
    splitter = HeadSplitter(3)
    assert splitter.feed(1, EARLIER_HEADS[0]) == []
    assert [(type(record), record.t) for record in splitter.feed(2, HEAD)] == [(Note, 1), (Response, 2)]
    assert splitter.feed(5, b"H") == [Chunk(5, 3, b"H")]
    assert HeadSplitter().feed(1, b"d") == [Chunk(1, 0, b"d")]


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        (b"gzip", gzip.compress),
        (b"deflate", zlib.compress),
        (b"deflate", lambda data: zlib.compress(data, wbits=-15)),
        (b"br", brotli.compress),
        (b"zstd", zstandard.compress),
    ],
)
def test_a_content_encoding_is_decoded_unless_curl_already_did(name, compress):
    head, long = with_header(b"Content-Encoding: " + name), STREAM * 60_000
    for saved, expected in ((compress(STREAM), STREAM), (STREAM, STREAM), (compress(long), long)):
        imported = Imported(head + saved)
        assert (imported.body == expected, imported.warning) == (True, "")


def test_raw_chunks_keep_their_boundaries():
    head = with_header(b"Transfer-Encoding: chunked") + b"5\r\ndata:\r\n4;x=y\r\n 1\n\n\r\n"
    whole = Imported(head + b"0\r\nTrailer: x\r\n\r\n")
    assert [item[3].data for item in flattened(whole.records)[2:-2]] == [b"data:", b" 1\n\n"]
    assert (whole.closes[0].how, Imported(head).closes[0].how) == ("unknown", "cut")


def test_a_long_body_has_no_invented_boundaries():
    saved = b"data: " + random.Random(1).randbytes(1_500_000).hex().encode() + b"\n\n"
    imported = Imported(HEAD + saved)
    assert imported.body == saved
    assert sum(item[3].ends_http_chunk for item in flattened(imported.records)[2:-2]) == 1


def test_a_body_shorter_than_its_content_length_is_cut():
    assert "holds 16 of the 99 bytes" in Imported(with_header(b"Content-Length: 99") + LINES).closes[0].reason


def test_several_responses_become_several_streams():
    imported = Imported(HEAD + STREAM + b'HTTP/2 429 \r\nx: y\r\n\r\n{"e":1}' + HEAD + LINES)
    assert [response.status for response in imported.responses] == [200, 429, 200]
    assert [body(imported.records, stream) for stream in range(3)] == [STREAM, b'{"e":1}', LINES]
    assert "turn of its own" in imported.warning


@pytest.mark.parametrize("saved", [STREAM, LINES, HEAD + STREAM])
@pytest.mark.parametrize(
    ("above", "below"),
    [
        ("$ curl -N http://h/s\n", "$ "),
        (
            "me@tree:~/work$ curl -N http://h \\\n  -H 'x-api-key: abc' \\\n  -d '{\n\"a\": 1\n}'\n",
            "me@tree:~/work$ \n",
        ),
        ("PS C:\\Users\\me> curl.exe -N `\r\n  http://h\r\n", ""),
        ("➜  work git:(main) curl http://h\n", ""),
        ('❯ curl -d @- http://h <<EOF\n{"a": 1}\nEOF\n', ""),
        ("(venv) me@mac work % python client.py\n", ""),
        ("```text\n", "```\n"),
        ("*   Trying 127.0.0.1:80...\n", "* Connection #0 to host h left intact\n"),
    ],
)
def test_terminal_text_around_a_response_is_left_out(saved, above, below):
    imported = Imported(above.encode() + saved + below.encode())
    assert (imported.body, imported.warning) == (saved.removeprefix(HEAD), "")
    assert "terminal text above" in imported.notes[0].text


def test_unknown_lines_above_json_are_left_out_with_a_warning():
    imported = Imported(b"From Tuesday's run\n\n" + LINES)
    assert (imported.body, imported.warning) == (LINES, "left out 2 lines of unknown text above the response")


def test_the_progress_meter_is_taken_out_of_the_body():
    title = b"  % Total    % Received % Xferd  Average Speed\n                 Dload  Upload\n"
    meter = b"\r100  1554    0  1434  100   120   5491    459 --:--:--  0:00:01 --:--:--  5954"
    imported = Imported(title + meter + STREAM[:15] + meter * 2 + STREAM[15:] + meter + b"\n")
    assert (imported.body, "progress meter" in imported.warning) == (STREAM, True)


@pytest.mark.parametrize("repeated", [b"", HEAD])
def test_verbose_output_gives_the_request_head_and_how_it_ended(repeated):
    verbose = (
        b"*   Trying 127.0.0.1:80...\n> POST /s HTTP/1.1\r\n> Authorization: Bearer abc\r\n> \r\n} [9 bytes data]\n"
        b"< HTTP/1.1 100 Continue\r\n* uploaded\n"
        b"< HTTP/1.1 200 OK\r\n< Content-Type: text/event-stream\r\n< \r\n{ [5 bytes data]\n"
    )
    imported = Imported(verbose + repeated + STREAM + b"data: cucurl: (18) transfer closed\n")
    (request,), (close,) = imported.requests, imported.closes
    assert (request.method, request.url, request.headers) == ("POST", "/s", [("Authorization", "Bearer [masked-1]")])
    assert (imported.responses[0].status, imported.body) == (200, STREAM + b"data: cu")
    assert (close.how, close.reason) == ("cut", "curl said: transfer closed")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_powershells_encodings(encoding):
    imported = Imported((HEAD + STREAM).decode().encode(encoding))
    assert (imported.body, imported.responses[0].status) == (STREAM, 200)
    assert encoding[:6].upper() in imported.warning


@pytest.mark.parametrize(("trimmed", "is_ambiguous"), [(1, True), (2, True), (3, False)])
def test_a_trimmed_last_blank_line_is_pointed_out_and_never_put_back(trimmed, is_ambiguous):
    imported = Imported(STREAM[:-trimmed])
    assert (imported.body, "trimmed it" in imported.warning) == (STREAM[:-trimmed], is_ambiguous)
