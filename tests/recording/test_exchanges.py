from ratatoskr.core.records import Chunk, Close, Note, Request, RequestChunk, Response, Sent
from ratatoskr.recording.exchanges import decoded_headers, read_exchanges
from tests.server.stub.clients import recorded


def test_interleaved_records_are_sorted_into_exchanges():
    records = [
        Request(0, 0, "POST", "/a", body=b"oa", more=True),
        Request(1, 1, "POST", "/b", body=b"elm"),
        RequestChunk(2, 0, b"k"),
        Response(3, 1, 200),
        Response(4, 0, 500),
        Chunk(5, 1, b"one "),
        Chunk(6, 0, b"no"),
        Chunk(7, 1, b"two"),
        Close(8, 1, "complete"),
    ]
    with recorded(records) as reader:
        first, second = read_exchanges(reader).by_stream.values()
        assert (first.request_body(), first.request_end_t, first.body(), first.failed) == (b"oak", 2, b"no", True)
        assert (second.request_body(), second.body(), second.body(2, 5)) == (b"elm", b"one two", b"e t")
        assert (first.close, second.close.how) == (None, "complete")


def test_the_records_of_a_socket_and_its_turns_come_back_in_order():
    records = [
        Request(0, 0, "GET", "/socket", role="socket"),
        Sent(1, 0, b"hello"),
        Request(2, 1, "WS", "/socket", socket=0),
        Request(3, 2, "GET", "/elsewhere"),
        Chunk(4, 1, b"reply"),
        Note(5, "socket-closed", stream=0, data=1000),
        Close(6, 1, "cut"),
    ]
    with recorded(records) as reader:
        index = read_exchanges(reader)
        assert [record.t for record in index.records_of([index.by_stream[1], index.by_stream[0]])] == [0, 1, 2, 4, 5, 6]


def test_headers_are_made_true_of_a_decoded_body():
    headers = [("Content-Length", "9"), ("Content-Encoding", "gzip"), ("Vary", "*")]
    assert decoded_headers(headers, 20) == [("Content-Length", "20"), ("Vary", "*")]
    assert decoded_headers(headers, None) == decoded_headers(headers[1:], 20) == [("Vary", "*")]
