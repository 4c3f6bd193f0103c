import base64
import gzip
import json

import pytest

from ratatoskr.core.records import Chunk
from tests.recording.importers.support import STREAM, Imported
from tests.recording.support import body, flattened

ZIPPED = gzip.compress(STREAM)
NOON = 1_798_200_000  # 2026-12-25T12:00:00Z


def entry(content=None, method="POST", response=(), **fields):
    content = {"mimeType": "text/event-stream", **({"text": STREAM.decode()} if content is None else content)}
    headers = [{"name": ":path", "value": "/s"}, {"name": "authorization", "value": "Bearer abc"}]
    return {
        "startedDateTime": "2026-12-25T12:00:00.000Z",
        "time": 900,
        "timings": {"blocked": 5, "dns": -1, "connect": 20, "ssl": 15, "send": 0.5, "wait": 100, "receive": 774.5},
        "request": {"method": method, "url": "https://h/s?key=xyz", "headers": headers, "postData": {"text": "{}"}},
        "response": {"status": 200, "httpVersion": "h2", "headers": [], "content": content, **dict(response)},
        **fields,
    }


def har(*entries):
    return Imported({"log": {"version": "1.2", "entries": entries}})


def b64(data):
    return base64.b64encode(data).decode()


def pieces(imported):
    return [(item[3].t, item[3].data) for item in flattened(imported.records) if isinstance(item, tuple)]


def test_an_entry_is_masked_and_keeps_only_the_times_that_it_has():
    imported = har(entry(startedDateTime="2026-12-25T13:00:02+01:00"), entry())
    request, response = imported.requests[0], imported.responses[0]
    assert (request.url, request.body) == ("https://h/s?key=[masked-2]", b"{}")
    assert request.headers == [("authorization", "Bearer [masked-1]")]
    assert (response.version, response.headers) == ("HTTP/2", [("content-type", "text/event-stream")])
    assert [record.t for record in imported.records[:4]] == [2_000_000, 2_125_500, None, 2_900_000]
    assert (imported.header.started, imported.warning) == ("2026-12-25T12:00:00.000+00:00", "")


def test_pollys_wait_is_not_taken_for_the_time_of_the_head():
    assert har(entry(timings={"wait": 900, "receive": 0})).responses[0].t is None


@pytest.mark.parametrize(
    ("content", "headers"),
    [
        ({"text": b64(STREAM), "encoding": "base64"}, []),
        ({"text": b64(ZIPPED), "encoding": "base64"}, []),
        ({"text": json.dumps([b64(ZIPPED[:7]), b64(ZIPPED[7:])]), "encoding": "base64"}, []),
        ({"text": json.dumps([ZIPPED[:7].hex(), ZIPPED[7:].hex()]), "_isBinary": True}, []),
        ({"text": json.dumps([ZIPPED.hex()])}, [{"name": "content-encoding", "value": "gzip"}]),
        ({"text": STREAM.hex(), "_isBinary": True}, []),
        ({"text": STREAM.decode()}, [{"name": "content-encoding", "value": "br"}]),
    ],
)
def test_every_way_of_keeping_a_body(content, headers):
    imported = har(entry(content, response={"headers": headers}))
    assert (imported.body, imported.warning) == (STREAM, "")


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ({"size": 0}, "without its response body"),
        ({"size": 50, "text": ""}, "without its response body"),
        ({"size": 3_000_000, "text": ":" * 2**20}, "1,048,576 of its 3,000,000 bytes"),
        ({"text": "data: !", "encoding": "base64"}, "but it is not"),
    ],
)
def test_what_saving_lost_is_said(content, warning):
    assert warning in har(entry(content)).warning


def test_chromes_event_list_gives_times_or_stands_in_for_the_body():
    messages = [
        {"time": NOON + 0.25, "eventName": "message", "eventId": "", "data": "up"},
        {"time": NOON + 0.5, "eventName": "fall", "eventId": "2", "data": "a\nb"},
    ]
    rebuilt = har(entry({}, _eventSourceMessages=messages))
    assert pieces(rebuilt) == [(250_000, b"data: up\n\n"), (500_000, b"id: 2\nevent: fall\ndata: a\ndata: b\n\n")]
    assert "rebuilt" in rebuilt.warning
    exact = har(entry({"text": ":hi\r\ndata:1\r\n\r\ndata:2\r\n\r\n"}, _eventSourceMessages=messages))
    assert pieces(exact) == [(250_000, b":hi\r\ndata:1\r\n\r\n"), (500_000, b"data:2\r\n\r\n")]


def test_a_pages_own_requests_are_a_side_channel():
    script = entry({"mimeType": "text/javascript", "text": "go()"}, "GET")
    imported = har(script, entry({"mimeType": ""}, "OPTIONS"), entry(method="GET", _resourceType="eventsource"))
    assert [request.role for request in imported.requests] == ["page", "page", "turn"]
    assert (imported.body, body(imported.records, 0)) == (STREAM, b"go()")


@pytest.mark.parametrize(
    ("response", "how"),
    [
        ({"status": 0}, "error"),
        ({"_error": "net::ERR_ABORTED"}, "client-closed"),
        ({"_error": "net::ERR_FAILED"}, "cut"),
    ],
)
def test_failed_requests(response, how):
    assert har(entry(response=response)).closes[0].how == how


def test_our_own_extensions():
    chunked = entry({"text": "abc", "_chunks": [{"size": 1, "time": 2}, {"size": 2, "time": 3}]}, _close="timeout")
    imported = har(chunked, entry(_untimed=True, _role="tools", _continues=0))
    assert pieces(imported)[:2] == [(2000, b"a"), (3000, b"bc")]
    assert (imported.closes[0].how, imported.requests[1].role, imported.requests[1].continues) == (
        "timeout",
        "tools",
        0,
    )
    assert imported.records[-3:-1] == [Chunk(None, 1, STREAM, side=True), imported.closes[1]]
    assert imported.closes[1].t is None


def test_fields_of_the_wrong_type_cost_only_themselves():
    odd = entry({"text": "data: \ud83d\n\n"}, request=[1], time="soon", startedDateTime=5, timings={"wait": 1e308})
    imported = har(None, odd, entry())
    assert [body(imported.records, stream) for stream in range(3)] == [b"", "data: \ufffd\n\n".encode(), STREAM]
