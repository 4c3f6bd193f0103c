import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratatoskr.core.wire.body import PARSERS, BodyParser, parse_body
from ratatoskr.core.wire.items import DOCUMENT, EVENT, OVERSIZE, STRAY, UNTERMINATED
from ratatoskr.core.wire.sse import BOM

SSE, NDJSON, JSON = "text/event-stream", "application/x-ndjson", "application/json"
FRAGMENTS = [
    *(b"data: ", b"data", b"event: e", b"id: 1", b"retry: 5", b":", b"\n", b"\r", b"\r\n", b"\n\n", b" ", BOM, b"\x1e"),
    *(b"{", b"}", b"[", b"]", b",", b'"', b"\\", b'{"a":"}"}', b'{"b":[1]}\n', b"\xff", b"x" * 30, b" " * 4090),
]
bodies = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map(b"".join)
limits = st.sampled_from([40, 10_000_000])


def fed(parser, body, cuts=()):
    items = [item for start, end in pairwise([0, *sorted(cuts), len(body)]) for item in parser.feed(body[start:end])]
    return items + parser.close()


@pytest.mark.parametrize("framing", PARSERS)
@settings(max_examples=150)
@given(bodies, limits)
def test_any_chunking_gives_the_same_items(framing, body, limit):
    body = body.replace(b" " * 4090, b" ")
    whole = fed(PARSERS[framing](0, limit), body)
    for step in (1, 2, 7):
        assert fed(PARSERS[framing](0, limit), body, range(0, len(body), step)) == whole
    assert all(0 <= item.start < item.end <= len(body) for item in whole)
    assert [item.end for item in whole] == sorted(item.end for item in whole)


@settings(max_examples=300)
@given(bodies, st.sampled_from(["", SSE, NDJSON, JSON]), limits, st.data())
def test_any_chunking_gives_the_same_framing(body, content_type, limit, data):
    cuts = [*range(min(len(body), 40)), *data.draw(st.lists(st.integers(0, len(body)), max_size=8))]
    whole, split = BodyParser(content_type, limit=limit), BodyParser(content_type, limit=limit)
    assert (fed(split, body, cuts), split.framing) == (fed(whole, body), whole.framing)


@pytest.mark.parametrize(
    ("body", "content_type", "framing"),
    [
        (b"data: 1\n\n", JSON, "sse"),
        (b": hi\n", "", "sse"),
        (b"a warning\ndata: 1\n\n", "", "sse"),
        (b"not a field\n", "Text/Event-Stream; charset=utf-8", "sse"),
        (b'{"error":1}\ndata: 1\n\n', SSE, "sse"),
        (b'{"a":1}\n{"a":2}\n', SSE, "ndjson"),
        (BOM + b'{"a":1}\r\n{"a":2}', "", "ndjson"),
        (b'{"a":1}\n', NDJSON, "ndjson"),
        (b'{"a":1}\n', SSE, "document"),
        (b'{\n"a":1}\n', "", "document"),
        (b'{"a":{}\n,"b":1}', "", "document"),
        (b'[\n{"a":1}]', JSON, "json-array"),
        (b"[1, 2]", JSON, "document"),
        (b"<html>Bad Gateway</html>", "text/html", "document"),
    ],
)
def test_the_content_outranks_the_content_type(body, content_type, framing):
    parser = BodyParser(content_type)
    fed(parser, body)
    assert parser.framing == framing


@pytest.mark.parametrize(
    ("body", "content_type", "items"),
    [
        ('{"a":"\u2028"}\r\n\n{"b":1}'.encode(), NDJSON, [(EVENT, '{"a":"\u2028"}'.encode()), (EVENT, b'{"b":1}')]),
        (b'{"a":1}\n{"b":"}', NDJSON, [(EVENT, b'{"a":1}'), (UNTERMINATED, b'{"b":"}')]),
        (b'\x1e{"a":1}\n\x1e{"b":2}\n', "application/json-seq", [(EVENT, b'{"a":1}'), (EVENT, b'{"b":2}')]),
        (b'[{"a":"\\"}"},\r\n{"b":[{}]}]', JSON, [(EVENT, b'{"a":"\\"}"}'), (EVENT, b'{"b":[{}]}')]),
        (b'[{"a":1},oops{"b":', JSON, [(EVENT, b'{"a":1}'), (STRAY, b",oops"), (UNTERMINATED, b'{"b":')]),
        (BOM + b'{"a":1}', JSON, [(DOCUMENT, b'{"a":1}')]),
        (b"", SSE, []),
    ],
)
def test_json_framings(body, content_type, items):
    assert [(item.kind, item.data) for item in parse_body(body, content_type)] == items


def test_bytes_on_either_side_of_a_gap_are_never_joined():
    parser = BodyParser(SSE)
    items = parser.feed(b"data: pay 1") + parser.restart(100) + parser.feed(b"000\n\ndata: next\n\n")
    assert [(item.kind, item.data, item.start) for item in items] == [
        (UNTERMINATED, b"pay 1", 0),
        (STRAY, b"000", 100),
        (EVENT, b"next", 105),
    ]


@pytest.mark.parametrize(("start", "content_type"), [(b"data: ", SSE), (b'{"', NDJSON), (b'{"', ""), (b'[{"', JSON)])
def test_an_endless_line_costs_bounded_memory(start, content_type):
    parser, filler = BodyParser(content_type, limit=100_000), b"x" * 50_000
    tracemalloc.start()
    items = parser.feed(start) + [item for _ in range(100) for item in parser.feed(filler)] + parser.close()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [item.kind for item in items] == [OVERSIZE]
    assert peak < 1_000_000
