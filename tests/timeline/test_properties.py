"""The view at p equals the last view of a still-open recording of entries 0 to p, however its bytes were chunked."""

import json
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.core.records import Chunk, Close, Header, Request, Response
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.recording.writer import Writer
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.timeline.timeline import Kind
from tests.support import SSE, chat, sse, timeline_of

words = st.text("ab é🐿\n\u2028", min_size=1, max_size=4)


def call(index, **function):
    return chat(tool_calls=[{"index": index, "id": f"call_{index}", "function": function}])


events = st.one_of(
    words.map(lambda word: chat(content=word)),
    words.map(lambda word: chat(reasoning_content=word)),
    st.builds(call, st.integers(0, 1), name=st.just("dig"), arguments=st.sampled_from(['{"a":', "1}", ""])),
    st.builds(lambda number, word: f"id: {number}\n".encode() + chat(content=word), st.integers(1, 3), st.just("x")),
    st.sampled_from(
        [
            b": ping\n\n",
            b"stray\n",
            b"retry: 5\n\n",
            b"data: {broken\n\n",
            chat("stop"),
            sse("[DONE]"),
            sse({"error": {"message": "overloaded"}}),
            sse({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 2}}),
        ]
    ),
)
bodies = st.builds(
    lambda parts, line_end, tail: b"".join(parts).replace(b"\n", line_end) + tail,
    st.lists(events, max_size=10),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.sampled_from([b"", b'data: {"cut']),
)
turns = st.lists(st.tuples(bodies, st.sampled_from(["complete", "cut", "client-closed"])), min_size=1, max_size=2)


def opening(stream):
    body = json.dumps({"messages": [{"role": "user", "content": f"question {stream}"}]}).encode()
    return [
        Request(0, stream, "POST", "http://127.0.0.1/v1/chat/completions", [], body),
        Response(0, stream, 200, "OK", [("content-type", SSE)]),
    ]


def chunked(conversation, cuts):
    for stream, (body, how) in enumerate(conversation):
        edges = sorted({0, len(body), *(cut % (len(body) + 1) for cut in cuts)})
        yield from opening(stream)
        yield from (Chunk(0, stream, body[start:end]) for start, end in pairwise(edges))
        yield Close(0, stream, how)


@given(turns, st.lists(st.integers(0, 5000), max_size=30))
def test_any_chunking_gives_the_same_entries_and_views(conversation, cuts):
    with timeline_of(chunked(conversation, [])) as whole:
        expected = list(whole.entries()), [whole.view(at) for at in range(len(whole))]
    # A second stream's chunks between them stop packing from merging the pieces again.
    records = [Request(0, 9, role="admin")]
    for record in chunked(conversation, cuts):
        records += [record, Chunk(0, 9, b"x", side=True)]
    with timeline_of(records) as split:
        own = [entry for entry in split.entries() if entry.stream != 9]
        assert [(entry.kind, entry.item) for entry in own] == [(entry.kind, entry.item) for entry in expected[0]]
        assert [split.view(entry.position) for entry in own] == expected[1]


@given(turns, st.lists(st.integers(0, 5000), max_size=10))
def test_the_view_at_a_position_is_what_a_follower_saw_there(tmp_path_factory, conversation, cuts):
    path = tmp_path_factory.mktemp("follow") / "live.sse.zst"
    with (
        timeline_of(chunked(conversation, cuts)) as whole,
        Writer(path, Header(origin="live")) as writer,
        RecordingReader.open(path) as reader,
    ):
        follower, sent = Indexer(reader), {}
        for entry in whole.entries():
            body, at = conversation[entry.stream][0], sent.get(entry.stream, 0)
            end = entry.item.end if entry.item else len(body) if entry.kind == Kind.CLOSE else at
            sent[entry.stream] = end
            writer.append(Chunk(0, entry.stream, body[at:end]))
            if entry.kind == Kind.REQUEST:
                writer.append(opening(entry.stream)[0])
            elif entry.record:
                writer.append(entry.record)
            follower.advance()
            if entry.kind != Kind.UNTERMINATED:  # only the close shows that an event was cut
                assert follower.timeline.last == entry.position
                assert follower.timeline.view() == whole.view(entry.position)


@given(st.lists(st.text("abc", min_size=1, max_size=3), min_size=1), st.data())
def test_growing_text_slices_like_a_string(deltas, data):
    text, whole = GrowingText(), "".join(deltas)
    for position, delta in enumerate(deltas):
        text.add(2 * position, delta)
        if data.draw(st.booleans()):
            text.compact()
    start, end = sorted(data.draw(st.integers(0, len(whole))) for _ in range(2))
    assert text.slice(start, end) == whole[start:end]
    index = data.draw(st.integers(0, len(deltas) - 1))
    assert text.at(2 * index + 1) == "".join(deltas[: index + 1])
    assert text.slice(*text.span_of(2 * index)) == deltas[index]
    assert text.position_of(text.span_of(2 * index)[0]) == 2 * index
