import json

import pytest

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.excerpt import excerpt
from ratatoskr.analysis.check.findings import describe_event
from ratatoskr.core.records import Chunk, Close, Gap, Header, Note, Request, Response
from ratatoskr.dialects.facts import Error, Text, Usage
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.recording.writer import Writer
from ratatoskr.timeline.indexer import index
from tests.analysis.check.support import (
    SPOKEN,
    URL,
    bare,
    check,
    codes,
    data_of,
    dialect_named,
    reply,
    saying,
    serious,
    spoken,
)
from tests.support import chat, chat_reply, exchange, sse, timeline_of

JSON = "application/json"
BEGUN = [Text("The "), Text("ferry")]
PROGRESS = sse({"jsonrpc": "2.0", "method": "notifications/progress", "params": {"progress": 1}}, id="1")
RESULT = {"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": "ebb"}]}}


def asking(**more):
    return {"model": "elm", "messages": [{"role": "user", "content": "Hi"}], **more}


def document(dialect):
    writer = dialect_named(dialect).speaker({"model": "elm"})
    for fact in saying("Hi"):
        writer.say(fact)
    return json.dumps(writer.document()).encode()


@pytest.mark.parametrize("dialect", SPOKEN)
class TestEveryDialect:
    def test_an_error_inside_a_200(self, dialect):
        records = reply(dialect, [*BEGUN, Error("no worker")])
        (report,) = serious(records)
        assert (report.code, report.evidence) == ("error-in-stream", "no worker")
        assert "no worker" in data_of(records, report.event)

    def test_no_terminal_event(self, dialect):
        assert codes(reply(dialect, BEGUN)) == ["no-terminal-event"]

    def test_a_broken_connection(self, dialect):
        assert codes(reply(dialect, BEGUN, how="cut")) == ["connection-lost"]

    def test_a_cut_inside_an_event(self, dialect):
        (first, second), content_type = spoken(dialect, BEGUN)
        assert codes(exchange([first, second[:-9]], content_type=content_type)) == ["unterminated-event"]

    def test_a_cancel_is_no_fault_even_inside_an_event(self, dialect):
        (first, second), content_type = spoken(dialect, BEGUN)
        assert check(exchange([first, second[:-9]], content_type=content_type, how="client-closed")) == []

    def test_the_wrong_content_type(self, dialect):
        wrong = "text/event-stream" if dialect == "ollama" else JSON
        assert codes(reply(dialect, saying("The ", "ferry"), content_type=wrong)) == ["wrong-content-type"]

    def test_a_saved_body_has_no_head_to_blame(self, dialect):
        facts = [Usage(7, 2), *saying("The ", "ferry")]
        assert check(bare(b"".join(spoken(dialect, facts)[0])), origin="import") == []


@pytest.mark.parametrize("dialect", ["openai-chat", "openai-responses", "anthropic", "gemini", "ollama"])
def test_a_document_where_a_stream_was_due(dialect):
    assert codes(bare(document(dialect))) == ["not-a-stream"]
    assert codes(exchange([document(dialect)])) == ["not-a-stream"]


@pytest.mark.parametrize(("more", "found"), [({"stream": True}, ["not-a-stream"]), ({"stream": False}, []), ({}, [])])
def test_a_document_is_judged_by_its_request(more, found):
    assert codes(exchange([document("openai-chat")], body=asking(**more), content_type=JSON)) == found


def test_a_page_in_place_of_the_api():
    (report,) = check(exchange([b"<html>Log in</html>"], body=asking(stream=True), content_type="text/html"))
    assert report.code == "not-a-stream"
    assert "login page" in report.cause


def test_mcp_may_answer_with_json_or_with_nothing():
    accept = [("Accept", "application/json, text/event-stream")]
    assert check(exchange([json.dumps(RESULT).encode()], content_type=JSON, headers=accept)) == []
    assert check(bare(json.dumps(RESULT).encode())) == []
    assert check(exchange([], status=202, headers=accept)) == []
    assert codes([Request(0, 0, "GET", URL), Response(1, 0, 405), Close(2, 0, "complete")]) == []


def test_an_rpc_with_no_response():
    assert codes(exchange([PROGRESS])) == ["no-response-to-rpc"]
    assert codes(exchange([PROGRESS], how="client-closed")) == []


@pytest.mark.parametrize(("how", "found"), [("complete", "no-response-to-rpc"), ("cut", "connection-lost")])
def test_a_resume_withdraws_what_was_said_of_the_break(how, found):
    first = exchange([PROGRESS], how=how)
    records = first + exchange([sse(RESULT, id="2")], stream=1, start=90_000, continues=0)
    assert [(report.code, report.severity) for report in check(records)] == [("resumed", "note")]
    with timeline_of(records) as timeline:
        assert found in [report.code for report in Checker(timeline).reports(len(first) - 1)]


def test_a_resume_that_is_cut_too_is_still_a_fault():
    first, second = chat_reply("a", "b")[:2], [chat(content="b")[:-5]]
    records = exchange([*first, b"data: {"]) + exchange(second, stream=1, start=90_000, continues=0)
    (report,) = serious(records)
    assert (report.code, report.stream) == ("unterminated-event", 1)


@pytest.mark.parametrize(("status", "word"), [(401, "key"), (404, "route"), (429, "rate limit"), (502, "gateway")])
def test_a_status_that_is_not_2xx(status, word):
    route = " (POST /v1/chat/completions)" if status == 404 else ""
    (report,) = check(exchange([b'{"error": {"message": "no"}}'], status=status, content_type=JSON))
    assert (report.code, report.severity, report.evidence) == ("http-error", "error", f"HTTP {status}: no{route}")
    assert word in report.cause


def test_a_failed_side_channel_is_a_note():
    (report,) = check(exchange([b"{}"], status=404, content_type=JSON, role="persona"))
    assert (report.code, report.severity, report.turn) == ("http-error", "note", None)


def test_a_request_that_nothing_answered():
    assert codes([Request(0, 0, "POST", URL), Close(50, 0, "error", "connection refused")]) == ["no-response"]


def test_a_break_after_the_terminal_event_is_only_a_warning():
    (report,) = check(exchange(chat_reply("a"), how="cut"))
    assert (report.code, report.severity) == ("connection-lost", "warning")


def test_an_injected_fault_is_not_blamed_on_the_server():
    *records, close = reply("openai-chat", BEGUN, how="cut")
    (report,) = check([*records, Note(close.t, "fault", "injected cut@3", stream=0), close])
    assert (report.code, report.cause) == ("connection-lost", "It was done on purpose: injected cut@3.")


def test_a_stream_with_no_events():
    assert codes(exchange([b": hello\n\n"])) == ["empty-stream"]


def test_a_body_that_cannot_be_decoded():
    request, response, chunk, close = exchange([b"\x1f\x8bnot gzip"])
    chunk.undecoded = True
    assert codes([request, response, chunk, close]) == ["undecodable-body"]


def test_lost_bytes_are_not_blamed_on_the_server():
    role, word, finish, done = chat_reply("a")
    request, response, first, second, third, close = exchange([role[:30], word[20:], finish + done])
    reports = serious([request, response, first, Gap(25_000, 0, 99, "No space left on device"), second, third, close])
    assert [report.code for report in reports] == ["lost-bytes"]


@pytest.mark.parametrize("how", [None, "complete"])
def test_a_dead_recorder_is_reported_once(tmp_path, how):
    with Writer(tmp_path / "live.sse.zst", Header(origin="live")) as writer:
        writer.append(*exchange(chat_reply("a")[: None if how else 2], how=how))
        (tmp_path / "dead.sse.zst").write_bytes(writer.path.read_bytes())
        with RecordingReader.open(writer.path) as reader:
            assert Checker(timeline := index(reader)).reports(timeline.last) == []
    with RecordingReader.open(tmp_path / "dead.sse.zst") as reader:
        (report,) = Checker(timeline := index(reader)).reports(timeline.last)
    assert (report.code, report.count) == ("recorder-died", 1)


@pytest.mark.parametrize(
    ("body", "event"),
    [
        (b"data: one\n\ndata: two\nthree\n\ndata: four\n\n", 1),
        (b"data: one\n\ndata: two\n\nthree\n\ndata: four\n\n", 1),
        (b"data: one\r\n\r\ndata: list:\r\nflour: 2 cups\r\n\r\n", 1),
        (chat(role="assistant") + chat(content="a@b").replace(b"@", b"\n") + chat("stop") + sse("[DONE]"), 1),
        (chat(role="assistant") + chat(content="a@b").replace(b"@", b"\n\n") + chat("stop") + sse("[DONE]"), 1),
    ],
)
def test_a_raw_newline_points_at_the_event_that_it_split(body, event):
    records = [Request(None, 0), *(Chunk(None, 0, line) for line in body.splitlines(True)), Close(None, 0, "unknown")]
    found = {report.code: report.event for report in check(records)}
    assert found.pop("raw-newline") == event
    assert found.keys() <= {"invalid-json"}


@pytest.mark.parametrize(
    ("stray", "severity"),
    [
        (b"Internal Server Error\n\n", "warning"),
        (b"DEBUG sending\n", "warning"),
        (b"Data: {}\n\n", "warning"),
        (b"x-trace: 7\n", "note"),
    ],
)
def test_other_text_outside_a_field(stray, severity):
    role, *rest = chat_reply("a")
    (report,) = check(exchange([role, stray, *rest]))
    assert (report.code, report.severity, report.event) == ("text-outside-field", severity, 0)


def test_an_error_written_into_the_body_is_both_findings():
    records = exchange([sse("one"), b'{"error": {"message": "no worker"}}\n'])
    assert codes(records) == ["error-in-stream", "text-outside-field"]


@pytest.mark.parametrize("later_events", [0, 2])
def test_the_excerpt_of_an_unframed_error_is_that_error(later_events):
    error = json.dumps({"error": {"code": 503, "message": "no worker"}}, indent=2).encode() + b"\n"
    with timeline_of(exchange([sse("one"), error, *[sse("more")] * later_events])) as timeline:
        finding = Checker(timeline).reports(timeline.last)[0]
        assert (finding.code, describe_event(timeline, finding)) == ("error-in-stream", "after event 0")
        lines = excerpt(timeline, finding, 80)
    assert [line.text[slice(*line.marked)] for line in lines if line.marked] == ['"no worker"']
