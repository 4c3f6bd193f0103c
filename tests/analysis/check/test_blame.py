"""Which event a finding points at, and whose fault it is said to be."""

import json

import pytest

from ratatoskr.core.records import Chunk, Close, Note, Request, Response
from ratatoskr.dialects.facts import End, Error
from ratatoskr.timeline.indexer import index
from tests.analysis.check.support import (
    ARGUMENTS_IN_PIECES,
    bare,
    calling,
    check,
    codes,
    data_of,
    opened,
    reply,
    saying,
    serious,
    spoken,
)
from tests.support import sse


def body_of(dialect, facts):
    return b"".join(spoken(dialect, facts)[0])


def found(body):
    return [(report.code, report.event) for report in serious(bare(body))]


def with_ids(*ids):
    return b"".join(b"id: %s\ndata: piece %d\n\n" % (str(each).encode(), at) for at, each in enumerate(ids))


def test_a_torn_end_points_at_the_last_whole_event():
    assert found(b'data: {"a":1}\n\ndata: {"a":2}\n\ndata: {"a') == [("unterminated-event", 1)]
    assert found(b'data: {"a') == [("unterminated-event", None)]


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ((1, 2, 4, 5), [("id-gap", 2)]),
        (("run_7", "run_8", "run_9", "run_12"), [("id-gap", 3)]),
        ((1, 2, 3, 4, 2, 3), [("resume-misplaced", 4)]),
        ((40, 41, 47), []),
        (("a-1", "a-2", "a-3", "b-9", "b-10"), []),
        (tuple(1_700_000_000_000 + ms for ms in (0, 1, 2, 30)), []),
    ],
)
def test_ids_that_count(ids, expected):
    assert found(with_ids(*ids)) == expected


def test_a_gemini_reply_sent_twice():
    candidate = {"content": {"role": "model", "parts": [{"text": "High tide."}]}, "finishReason": "STOP"}
    assert found(sse({"candidates": [candidate]}) * 2) == [("content-after-finish", 1)]


def test_an_ag_ui_run_sent_twice_is_not_a_second_run():
    run = body_of("ag-ui", saying("High tide."))
    assert found(run * 2) == [("content-after-finish", 5)]
    assert found(run + run.replace(b'"r"', b'"r2"').replace(b'"m"', b'"m2"')) == []


@pytest.mark.parametrize("dialect", ARGUMENTS_IN_PIECES)
@pytest.mark.parametrize("pieces", [('{"a', '{"a": "again', '{"a": "again"}'), ("{}", '{"again": ', "1", "}")])
def test_arguments_that_start_again_are_blamed_there(dialect, pieces):
    records = reply(dialect, [*calling(*pieces), End()])
    (report,) = serious(records)
    assert report.code == "broken-tool-arguments"
    assert json.dumps(pieces[1]) in data_of(records, report.event)


def test_arguments_that_an_error_cut_short_are_not_a_second_fault():
    assert codes(reply("ag-ui", [*calling('{"port":'), Error("The model failed.")])) == ["error-in-stream"]


@pytest.mark.parametrize("dialect", ARGUMENTS_IN_PIECES)
def test_a_call_that_names_no_tool(dialect):
    body = body_of(dialect, [*calling("{}"), End()]).replace(b'"tide"', b'""')
    assert codes(bare(body)) == ["unexpected-shape"]


@pytest.mark.parametrize(
    ("dialect", "healthy", "broken", "code"),
    [
        ("openai-chat", b'"stop"', b'"tool_calls"', "tool-call-missing"),
        ("anthropic", b'"end_turn"', b'"tool_use"', "tool-call-missing"),
        ("openai-chat", b'"stop"', b'"error"', "error-in-stream"),
        ("anthropic", b'"High tide."', b"null", "unexpected-shape"),
    ],
)
def test_one_wrong_value(dialect, healthy, broken, code):
    assert codes(bare(body_of(dialect, saying("High tide.")).replace(healthy, broken))) == [code]


@pytest.mark.parametrize("between", [b"\r", b",\n", b"", b"\\n"])
def test_json_lines_parted_by_something_else(between):
    (report,) = serious(bare(body_of("ollama", saying("High ", "tide.")).replace(b"\n", between)))
    assert report.code == "invalid-json"
    assert (json.dumps(between.decode()) if between else "nothing") in report.evidence


def test_a_comment_is_data_only_among_json():
    assert found(b'data: {"a":1}\n\ndata: : ping\n\n') == [("comment-as-data", 1)]
    assert found(b"data: Note\n\ndata: : this\n\n") == []


def test_an_mcp_server_may_ping_under_another_name():
    assert found(sse({"type": "ping"}, "ping") + sse({"jsonrpc": "2.0", "id": 1, "result": {"content": []}})) == []


def test_a_lone_error_has_the_dialect_of_its_shape_or_its_request():
    asked = [
        Request(0, 0, "POST", "http://127.0.0.1/api/generate", body=b'{"model": "elm", "prompt": "Tide?"}'),
        Response(1, 0, 200, "OK", [("content-type", "application/x-ndjson")]),
        Chunk(2, 0, b'{"error": "out of memory"}\n'),
        Close(3, 0, "complete"),
    ]
    google = bare(sse({"error": {"code": 503, "message": "Overloaded.", "status": "UNAVAILABLE"}}))
    for records, dialect in ((asked, "ollama"), (google, "gemini")):
        with opened(records) as reader:
            assert [(turn.dialect, turn.status) for turn in index(reader).view()] == [(dialect, "error")]


@pytest.mark.parametrize("how", ["cut", "complete"])
@pytest.mark.parametrize(
    ("notes", "is_on_purpose"),
    [
        (["injected cut@2"], True),
        (["injected crlf", "injected cut@2"], True),
        (["injected crlf"], False),
        (["the fault cut@9 found nothing to act on in this reply"], False),
    ],
)
def test_only_the_fault_that_brings_a_finding_about_excuses_it(notes, is_on_purpose, how):
    *records, close = reply("openai-chat", saying("High ", "tide.")[:-1], how=how)
    (report,) = check([*records, *(Note(close.t, "fault", text, stream=0) for text in notes), close])
    assert ("on purpose: injected cut@2" in report.cause, "on purpose" in report.cause) == (is_on_purpose,) * 2
