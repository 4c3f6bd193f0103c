import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratatoskr.core.wire import sse
from ratatoskr.core.wire.items import COMMENT, EVENT, FIELDS, OVERSIZE, STRAY, UNTERMINATED
from ratatoskr.core.wire.sse import BOM, SseParser


def parse(body, **options):
    """The items of `body`, which must be the same whole and byte by byte."""
    whole, slow = SseParser(**options), SseParser(**options)
    items = whole.feed(body) + whole.close()
    assert [item for at in range(len(body)) for item in slow.feed(body[at : at + 1])] + slow.close() == items
    return items


@pytest.mark.parametrize(
    ("body", "data"),
    [
        (b"data: acorn\n\n", [b"acorn"]),
        (b"data:acorn\n\n", [b"acorn"]),
        (b"data:  acorn \n\n", [b" acorn "]),
        (b"data:\tacorn\n\n", [b"\tacorn"]),
        (b"data: a:b: c\n\n", [b"a:b: c"]),
        (b"data: up\ndata\ndata: down\n\n", [b"up\n\ndown"]),
        (b"data\n\n", [b""]),
        (b"data:\ndata:\n\n", [b"\n"]),
        (b"data: up\r\rdata: down\r\n\r\ndata: side\n\r", [b"up", b"down", b"side"]),
        (b"\r\n\n\rdata: up\n\n\n\n", [b"up"]),
        (BOM + b"data: up\n\n", [b"up"]),
        (BOM + BOM + b"data: up\n\n", []),
        (b"data: up\n\n" + BOM + b"data: down\n\n", [b"up"]),
        (b"Data: up\ndata : up\n data: up\n\n", []),
        (b"data: up\n: aside\nbark\ndata: down\n\n", [b"up\ndown"]),
        ("data: a\u2028b\x85c\x0bd\x0ce\x1cf\0\n\n".encode(), ["a\u2028b\x85c\x0bd\x0ce\x1cf\0".encode()]),
        (b"data: \xff\xfe\n\n", [b"\xff\xfe"]),
        (b"event: alone\n\n", []),
        (b"data: up\n\ndata: down\n", [b"up"]),
    ],
)
def test_what_is_dispatched(body, data):
    assert [item.data for item in parse(body) if item.kind == EVENT] == data


@pytest.mark.parametrize(
    ("fields", "name", "event_id", "retry"),
    [
        (b"event: climb\nid: 7\nretry: 0250\n", "climb", "7", 250),
        (b"event: climb\nevent: fall\n", "fall", None, None),
        (b"event: climb\nevent\n", "", None, None),
        (b"id\n", "", "", None),
        (b"id: 7\nid: 8\0\n", "", "7", None),
        (b"retry: 5\nretry: -1\nretry: 1_0\nretry: 2s\nretry:\n", "", None, 5),
        ("retry: ٣\n".encode(), "", None, None),
        (b"retry: " + b"9" * 5000 + b"\n", "", None, 10**18),
    ],
    ids=range(8),
)
def test_fields_belong_to_one_event(fields, name, event_id, retry):
    first, second = parse(fields + b"data: x\n\ndata: y\n\n")
    assert (first.name, first.id, first.retry) == (name, event_id, retry)
    assert (second.name, second.id, second.retry) == ("", None, None)


def test_what_the_standard_discards_is_kept_with_its_offsets():
    body = b": hello\r\nbark\nid: 4\n\ndata: up\r\n\r\nevent: last\ndata: cu"
    assert [(item.kind, body[item.start : item.end]) for item in parse(body)] == [
        (COMMENT, b": hello\r"),
        (STRAY, b"bark\n"),
        (FIELDS, b"id: 4\n\n"),
        (EVENT, b"data: up\r\n\r"),
        (UNTERMINATED, b"event: last\ndata: cu"),
    ]


@pytest.mark.parametrize(("tail", "kind"), [(b"da", UNTERMINATED), (b": pi", COMMENT), (b"bark", STRAY)])
def test_a_cut_last_line_keeps_its_kind(tail, kind):
    assert [item.kind for item in parse(b"data: up\n\n" + tail)] == [EVENT, kind]


LINES = [
    b"data: oak",
    b"data: ",
    b"data:elm",
    b"event: \xe2\x82",
    b"event: up",
    b"id: 7",
    b"id: \0",
    b"retry: 1",
    b": hi",
    b"",
]
blocks = st.lists(st.sampled_from(LINES), max_size=3).map(lambda lines: b"\n".join(lines) + b"\n\n")


@settings(max_examples=120)
@given(st.sampled_from([b"", BOM, b"data: x\r", b"dat"]), blocks, st.just(b"") | blocks, st.integers(0, 9))
def test_long_runs_of_events_read_as_they_do_line_by_line(before, usual, odd, cut):
    run = usual * (600 // len(usual) + 1)
    body = (run + odd + run)[cut : -cut or None]
    bulk, slow = SseParser(), SseParser()
    items = [item for at in range(0, len(before + body), 50) for item in slow.feed((before + body)[at : at + 50])]
    assert bulk.feed(before) + bulk.feed(body) + bulk.close() == items + slow.close()


def test_a_long_run_of_like_events_is_read_in_bulk():
    assert sse._uniform_events(b"id: 7\nevent: up\ndata: oak\n\n" * 2, 0) == parse(
        b"id: 7\nevent: up\ndata: oak\n\n" * 2
    )


def test_an_event_is_dispatched_at_its_cr_without_waiting_for_more():
    assert [item.data for item in SseParser().feed(b"data: up\r\n\r")] == [b"up"]


@pytest.mark.parametrize(
    "large", [b"data: " + b"x" * 99 + b"\n\n", b"data: x\n" * 20 + b"\n", b":" + b"x" * 99 + b"\n"]
)
def test_an_item_past_the_limit_is_marked_and_the_next_one_reads(large):
    oversize, after = parse(large + b"data: up\n\n", limit=50)
    assert (oversize.kind, oversize.start, oversize.end, oversize.data) == (OVERSIZE, 0, len(large), b"")
    assert (after.data, after.start) == (b"up", len(large))
