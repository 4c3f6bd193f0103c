import gzip
import json
import random
import struct
import tracemalloc
import uuid
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.core.records import Chunk, Close, Request, RequestChunk, Response, header_value
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.recording.exchanges import Exchange, read_exchanges
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.server.stub.matching import Matcher
from ratatoskr.server.stub.recorded import RecordedReplies, RecordedReply
from ratatoskr.server.stub.replies import Reply, RequestContext
from ratatoskr.share.export.exchanges import response_of
from ratatoskr.timeline.comparison.comparer import Asked, exact_comparer
from tests.server.stub.clients import CHAT, recorded, serving
from tests.support import saved, timeline_of

LONG = "elm " * 20


def asked(bodies, path=lambda stream: CHAT):
    for stream, body in enumerate(bodies):
        yield Request(0, stream, "POST", path(stream), body=body[:9], more=True)
        yield RequestChunk(0, stream, body[9:])
        yield from (Response(0, stream, 200), Close(0, stream, "complete"))


def body_matcher(reader):
    return Matcher(RecordedReplies(read_exchanges(reader), "body").entries, "body", loop=True)


def chosen(replies, body, path=CHAT):
    reply = replies.choose(ReceivedRequest("POST", path, body=body), RequestContext())
    return int(reply.source.rpartition(" ")[2]) if isinstance(reply, Reply) else None


def bodies_of(words):
    texts = st.lists(st.sampled_from(words), max_size=4).map("".join)
    values = st.recursive(
        texts | st.sampled_from([1, 1.0, True, -1, -2, None]),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
        max_leaves=3,
    )
    return (values.map(json.dumps) | texts.map("k={}".format) | st.just("")).map(str.encode)


@given(st.lists(bodies_of(["a", LONG, "[masked-1]"]), min_size=1, max_size=8), bodies_of(["a", "b", LONG]), st.data())
def test_the_index_finds_what_comparing_with_each_would(bodies, stranger, data):
    unmasked = data.draw(st.sampled_from(bodies)).replace(
        b"[masked-1]", data.draw(st.sampled_from([b"", b"a", b"key"]))
    )
    for body in (stranger, unmasked):
        with recorded(asked(bodies)) as reader:
            found = chosen(body_matcher(reader), body)
        same = [exact_comparer().compare_requests(Asked(body=known), Asked(body=body)).is_same for known in bodies]
        assert same[found] if found is not None else not any(same)


def test_json_that_masking_broke_is_compared_as_text():
    with recorded(asked([b'{"pin": [masked-1]}'])) as reader:
        assert chosen(body_matcher(reader), b'{"pin": 1234}') == 0


@pytest.mark.parametrize(
    "shape", ['{"q": "oak %d"}', '{"q": "oak %d", "key": "KEY"}', '{"q": "KEY and KEY, oak %d"}', "key=KEY&q=%d"]
)
@pytest.mark.parametrize("path", [lambda stream: CHAT, "/threads/{}/runs".format])
def test_a_request_is_compared_with_two_replies_at_most_however_many_there_are(monkeypatch, shape, path):
    bodies = [(shape % number).encode() for number in range(100, 300)]
    with recorded(asked([body.replace(b"KEY", b"[masked-1]") for body in bodies], path)) as reader:
        replies, compared, fits = (
            body_matcher(reader),
            [],
            RecordedReply.fits,
        )
        monkeypatch.setattr(RecordedReply, "fits", lambda *pair: compared.append(pair) or fits(*pair))
        assert chosen(replies, bodies[150], path(150)) == 150 and len(compared) <= 2


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("ratatoskr.recording.packing._TABLE_PER_BLOCK", 500_000)
    monkeypatch.setattr("ratatoskr.recording.reader._READ_AHEAD", 0)
    monkeypatch.setattr("ratatoskr.recording.reader._CACHE_BYTES", 0)


@pytest.mark.parametrize("match", ["path", "body"])
def test_request_bodies_are_not_kept(small_blocks, match):
    with recorded(asked(b'["%d%b"]' % (number, b"oak " * 100_000) for number in range(50))) as reader:
        tracemalloc.start()
        recording = RecordedReplies(read_exchanges(reader, keep_replies=True), match)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert len(recording.entries) == 50
    assert held < 10_000_000  # of 20 MB


def test_a_file_that_is_overwritten_meanwhile_is_named(tmp_path, small_blocks):
    bodies = [b'["%d%b"]' % (number, b"oak " * 300_000) for number in range(4)]
    path = saved(tmp_path / "chat.sse.zst", asked(bodies))
    with serving(path, match="body") as (stub, client):
        path.write_bytes(b"")
        assert client.post(CHAT, content=bodies[1]).status_code == 404
    assert stub.problems[0].endswith("was overwritten or cut short after it was opened; open it again")


def test_no_request_is_read_before_it_is_needed(monkeypatch):
    read, request_body = [], Exchange.request_body
    monkeypatch.setattr(Exchange, "request_body", lambda self: read.append(self.number) or request_body(self))
    with recorded(asked(b'{"q": "oak %d"}' % number for number in range(20))) as reader:
        assert chosen(body_matcher(reader), b'{"q": "oak 0"}') == 0 and read == [0]


def test_many_requests_with_fresh_ids_are_found_in_any_order():
    rng = random.Random(0)

    def bodies():
        return [b'{"q": "run %032x asks question %d"}' % (rng.getrandbits(128), number) for number in range(200)]

    with recorded(asked(bodies())) as reader:
        replies = Matcher(RecordedReplies(read_exchanges(reader), "content").entries, "content", loop=True)
        for _ in range(2):
            assert [chosen(replies, body) for body in reversed(bodies())] == list(range(199, -1, -1))


def test_a_fresh_id_in_hex_may_happen_to_be_mostly_digits():
    with recorded(asked([b'{"q": "run 4081937265aa01928374650c19283746"}'])) as reader:
        replies = Matcher(RecordedReplies(read_exchanges(reader), "content").entries, "content")
        assert chosen(replies, b'{"q": "run 40819372650019283746500192837461"}') is None  # a number is no id
        assert chosen(replies, b'{"q": "run 9173502846fe56473829103b84756291"}') == 0


def test_a_path_may_hold_a_fresh_id_but_not_another_number():
    paths = f"/jobs/{uuid.uuid4()}", "/orders/1041"
    with recorded(asked([b"{}", b"{}"], paths.__getitem__)) as reader:
        replies = Matcher(RecordedReplies(read_exchanges(reader), "content").entries, "content")
        assert [chosen(replies, b"{}", path) for path in (f"/jobs/{uuid.uuid4()}", "/orders/1042")] == [0, None]


def test_a_compressed_request_is_matched_by_its_plain_body(tmp_path):
    with RecordingReader.open(saved(tmp_path / "a", asked([b'{"q": "oak"}', b'{"q": "elm"}']))) as reader:
        request = ReceivedRequest("POST", CHAT, "", [("Content-Encoding", "gzip")], gzip.compress(b'{"q": "elm"}'))
        assert body_matcher(reader).choose(request, RequestContext()).source.endswith("stream 1")


def test_a_bedrock_body_with_no_head_has_one_type_in_the_stub_and_in_an_export(tmp_path):
    prelude = struct.pack(">II", 18, 0)
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + b"{}"
    chunk = Chunk(0, 0, data=frame + struct.pack(">I", zlib.crc32(frame)))
    records = [Request(0, 0), chunk, Close(0, 0, "complete")]
    with timeline_of(records) as timeline:
        exported = header_value(response_of(timeline.streams[0]).headers, "content-type")
    with RecordingReader.open(saved(tmp_path / "a", records)) as reader:
        head = next(iter(body_matcher(reader).choose(ReceivedRequest("POST", CHAT), RequestContext()).beats))
    assert header_value(head.headers, "content-type") == exported == "application/vnd.amazon.eventstream"
