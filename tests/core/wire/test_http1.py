import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.core.wire.http1 import MAX_HEAD_BYTES, BodyPieces, Head, ResponseReader
from tests.server.proxy.rig import END, OK, STREAM_HEAD, chunked


def read(reads, method="GET"):
    """The reader, the statuses, the HTTP chunks that were completed, and what was outside the message."""
    reader, statuses, chunks, extra = ResponseReader(method), [], [b""], b""
    for part in (part for data in reads for part in reader.feed(data)):
        if isinstance(part, Head):
            statuses.append(part.status)
        elif isinstance(part, bytes):
            extra += part
        elif isinstance(part, BodyPieces):
            chunks[-1:] = [chunks[-1] + part.pieces[0], *part.pieces[1:], *([] if part.mid_chunk else [b""])]
    return reader, statuses, chunks[:-1], extra


def bytewise(data):
    return [data[at : at + 1] for at in range(len(data))]


@given(st.lists(st.sampled_from([b"\r\n", b"0", b"0\r\n\r\n"]) | st.binary(min_size=1, max_size=40)), st.data())
def test_chunks_are_found_however_the_reads_fall(chunks, data):
    wire = b"HTTP/1.1 100 Continue\r\n\r\n" + STREAM_HEAD + chunked(*chunks) + END + b"after"
    cuts = sorted(data.draw(st.sets(st.integers(0, len(wire)))))
    reader, *found = read([wire[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)])
    assert found == [[100, 200], chunks, b"after"]
    assert reader.done


@pytest.mark.parametrize("split", [lambda wire: [wire], bytewise])
@pytest.mark.parametrize(
    "wire",
    [
        STREAM_HEAD + b"3;kind=tree\r\noak\r\n0\r\nDigest: 1\r\nMore: 2\r\n\r\n",
        STREAM_HEAD + b"0003 \r\noak\r\n000\r\n\r\n",
        b"HTTP/1.1 200\nTransfer-Encoding: Chunked\n\n3\noak\n0\n\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n" + chunked(b"oak") + END,
        b"HTTP/1.1 200 OK\r\nFolded: a\r\n b\r\nContent-Length: 3 \r\n\r\noak",
        b"\r\n" + OK,
    ],
)
def test_odd_spellings_that_clients_accept(wire, split):
    reader, statuses, chunks, extra = read(split(wire))
    assert (reader.done, statuses, b"".join(chunks), extra) == (True, [200], b"oak", b"")


@pytest.mark.parametrize("split", [lambda wire: [wire], bytewise])
@pytest.mark.parametrize("rubbish", [b"\r\ndata: elm\n\n", b"x\r\n", b"\r\n-1\r\n", b"\r\n" + b"f" * 17])
def test_all_that_follows_a_bad_chunk_is_kept(rubbish, split):
    reader, _, chunks, extra = read(split(STREAM_HEAD + b"3\r\noak" + rubbish))
    assert (reader.problem, chunks, extra) == ("Invalid chunk", [b"oak"], rubbish)


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nLong: ", STREAM_HEAD + b"1;", STREAM_HEAD + b"0\r\nLong: "])
def test_an_endless_line_is_not_held(start):
    reader, _, _, extra = read([start, *[b"a" * 65536] * 8])
    assert reader.problem
    assert extra.endswith(b"a" * 2 * MAX_HEAD_BYTES)
