"""Each fault gets its own code and no other, in each dialect where it can occur."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ratatoskr.core.wire.items import EVENT, Item
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.reader import UNREADABLE
from tests.dialects.samples import (
    DONE,
    STREAMS,
    artifact,
    block,
    candidate,
    chunk,
    event,
    fragment,
    line,
    message,
    notification,
    read,
    rpc,
    status,
    task,
)
from tests.support import sse


def drop(*places):
    return lambda events: [each for at, each in enumerate(events) if at not in places]


def insert(at, *more):
    return lambda events: [*events[:at], *more, *events[at:]]


def repeat(at):
    return lambda events: [*events[: at + 1], *events[at:]]


def change(at, *path, to):
    def changed(value, path):
        copy = value.copy()
        copy[path[0]] = changed(value[path[0]], path[1:]) if path[1:] else to
        return copy

    return lambda events: changed(events, (at, *path))


def rename(name):
    return lambda events: [sse(each, name) for each in events]


def instead(*events):
    return lambda _: events


def unnumbered(edit):
    """Without sequence numbers, which would show every edit as a gap or a repeat too."""
    return lambda events: edit([{**each, "sequence_number": None} for each in events])


CALL = ("choices", 0, "delta", "tool_calls", 0)
SEARCH = block(0, event("server_tool_use", id="s1", name="web_search", input={}))
GEMINI_CALL = {"functionCall": {"id": "k1", "name": "weather"}}
FAULTS = {
    "openai-chat": [
        (drop(0), "missing-role"),
        (drop(6), "missing-finish-reason"),
        (change(6, to=chunk(audio={"expires_at": 1})), "note:missing-finish-reason"),
        (drop(8), "note:no-done-marker"),
        (change(3, "id", to="c2"), "id-changed"),
        (change(3, "id", to=""), ""),
        (insert(7, chunk(content="More")), "content-after-finish"),
        (insert(9, chunk(content="More")), "content-after-finish"),
        (insert(7, chunk("tool_calls", content="")), ""),
        (change(6, "choices", 0, "finish_reason", to="stop"), "tool-finishes-as-stop"),
        (change(4, *CALL, "id", to=""), "tool-id-missing"),
        (change(5, *CALL, "index", to=None), "tool-index-missing"),
        (change(5, *CALL, "id", to="k2"), "id-changed"),
        (change(5, *CALL, "id", to="k1"), "tool-name-repeated"),
        (change(5, *CALL, "function", "name", to="weather"), "tool-name-repeated"),
        (insert(6, fragment(0, "k2", "tide", "{}")), "tool-index-reused"),
        (insert(6, fragment(2, "k2", "tide", "{}")), "tool-index-skipped"),
        (insert(6, fragment(1, "k1", "tide", "{}")), "tool-id-reused"),
        (drop(4), "delta-before-start"),
        (change(3, "choices", 0, "delta", "content", to=7), "unexpected-shape"),
        (change(3, "choices", 0, "delta", to="cold"), "unexpected-shape"),
        (insert(3, event("ping")), "note:unknown-event"),
    ],
    "anthropic": [
        (drop(0), "delta-before-start"),
        (drop(5), "delta-before-start"),
        (drop(8), "part-left-open"),
        (drop(13), "missing-finish-reason"),
        (repeat(0), "doubled-start"),
        (repeat(5), "doubled-start"),
        (rename(None), "missing-event-name"),
        (rename("message"), "event-name-mismatch"),
        (change(0, "message", "role", to=None), "missing-role"),
        (change(10, "delta", to=event("text_delta", text="x")), "delta-wrong-type"),
        (change(10, "index", to=None), "tool-index-missing"),
        (change(9, "content_block", "id", to=""), "tool-id-missing"),
        (change(13, "delta", "stop_reason", to="end_turn"), "tool-finishes-as-stop"),
        (insert(9, STREAMS["anthropic"][7]), "content-after-finish"),
        (insert(15, *block(3, event("text", text="x"))), "content-after-finish"),
        (insert(13, *block(3, event("tool_use", id="k1", name="tide"))), "tool-id-reused"),
        (insert(13, *block(2, event("tool_use", id="k2", name="tide"))), "tool-index-reused"),
        (insert(13, *block(5, event("tool_use", id="k2", name="tide"))), "tool-index-skipped"),
        (insert(1, event("ping")), ""),
        (insert(1, event("weather_report")), "note:unknown-event"),
        (instead(*message(SEARCH)), "tool-without-result"),
        (instead(*message(SEARCH, reason="pause_turn")), ""),
        (instead(*message(SEARCH[:1], reason="max_tokens")), "note:part-left-open"),
    ],
    "openai-responses": [
        (unnumbered(drop(0)), "delta-before-start"),
        (drop(0), "note:delta-before-start"),
        (unnumbered(drop(4)), "delta-before-start"),
        (unnumbered(drop(5)), "delta-before-start"),
        (unnumbered(drop(7)), "snapshot-mismatch"),
        (unnumbered(drop(10)), "part-left-open"),
        (drop(6), "id-gap snapshot-mismatch"),
        (drop(8), "note:id-gap"),
        (repeat(6), "repeated-event snapshot-mismatch"),
        (unnumbered(repeat(0)), "doubled-start"),
        (unnumbered(repeat(4)), "doubled-start"),
        (unnumbered(repeat(5)), "doubled-start"),
        (rename(None), "note:missing-event-name"),
        (rename("delta"), "event-name-mismatch"),
        (change(4, "item", "role", to=None), "missing-role"),
        (change(7, "item_id", to="msg2"), "id-changed"),
        (change(15, "response", "id", to="r2"), "id-changed"),
        (change(15, "response", "output", to=[]), "snapshot-mismatch"),
        (change(15, "response", "output", to=None), "note:snapshot-mismatch"),
        (change(15, "response", "output", 1, "content", 0, "text", to="It is warm."), "snapshot-mismatch"),
        (change(13, "arguments", to='{"city":"Bodø"}'), "snapshot-mismatch"),
        (change(13, "arguments", to='{"city": "Oslo"}'), ""),
        (change(11, "item", "call_id", to=""), "tool-id-missing"),
        (change(12, "type", to="response.output_text.delta"), "missing-field delta-wrong-type"),
        (
            unnumbered(insert(16, event("response.output_text.delta", output_index=1, content_index=0, delta="x"))),
            "content-after-finish",
        ),
        (unnumbered(insert(1, event("keepalive"), event("response.web_search_call.searching"))), ""),
        (unnumbered(insert(1, event("response.weather"))), "note:unknown-event"),
    ],
    "ollama": [
        (insert(5, line(content="More")), "content-after-finish"),
        (insert(2, '{"message":{"content":"say \\"one', "two", 'three"},"done":false}'), "raw-newline"),
        (insert(2, '{"message":{"content":"one"}'), "invalid-json"),
        (insert(2, '{"done":false}{"done":false}'), "two-objects-in-event"),
        (change(0, "message", "role", to=""), "missing-role"),
        (change(3, "message", "tool_calls", 0, "function", "arguments", to="{}"), "unexpected-shape"),
        (insert(3, line(tool_calls=[{"id": "k1", "function": {"name": "tide"}}] * 2)), "tool-id-reused"),
    ],
    "gemini": [
        (change(2, "responseId", to="g2"), "id-changed"),
        (insert(1, candidate(GEMINI_CALL, GEMINI_CALL)), "tool-id-reused"),
        (instead(candidate({"text": "a"}, finishReason="STOP"), candidate({"text": "b"})), "content-after-finish"),
        (insert(4, candidate({"text": "More"}, finishReason="STOP")), "note:content-after-finish"),
        (insert(1, candidate({"functionCall": {"partialArgs": [{"jsonPath": "$.a"}]}})), "delta-before-start"),
    ],
    "ag-ui": [
        (drop(0), "delta-before-start"),
        (drop(4), "delta-before-start"),
        (drop(8), "delta-before-start"),
        (drop(6), "part-left-open"),
        (drop(11), "part-left-open"),
        (drop(7), "tool-without-result"),
        (drop(7, 8, 9, 10, 11), "note:tool-without-result"),
        (repeat(0), "doubled-start"),
        (repeat(4), "doubled-start"),
        (repeat(8), "doubled-start"),
        (change(2, "type", to="TEXT_MESSAGE_CONTENT"), "delta-wrong-type"),
        (change(7, "toolCallId", to="k9"), "delta-before-start tool-without-result"),
        (change(12, "runId", to="r2"), "id-changed"),
        (insert(12, STREAMS["ag-ui"][10]), "content-after-finish"),
        (insert(13, event("STATE_DELTA", delta=[])), "content-after-finish"),
        (insert(8, *STREAMS["ag-ui"][4:8]), "tool-id-reused"),
        (insert(1, event("STEP_STARTED", stepName="plan")), "part-left-open"),
        (
            insert(12, event("MESSAGES_SNAPSHOT", messages=[{"id": "m1", "content": "It is warm."}])),
            "snapshot-mismatch",
        ),
        (insert(12, event("MESSAGES_SNAPSHOT", messages=[{"id": "m1", "content": "It is cold."}])), ""),
        (insert(13, *(event(kind, threadId="t", runId="r2") for kind in ("RUN_STARTED", "RUN_FINISHED"))), ""),
    ],
    "vercel-ai": [
        (drop(2), "delta-before-start"),
        (drop(5), "delta-before-start"),
        (drop(5, 6), ""),
        (drop(14), "part-left-open"),
        (drop(8), "tool-without-result"),
        (drop(16), ""),
        (drop(17), "note:no-done-marker"),
        (repeat(0), "doubled-start"),
        (repeat(11), "doubled-start"),
        (change(3, "type", to="text-delta"), "delta-wrong-type"),
        (change(12, to=event("text-delta", id="0", text="It is")), "unexpected-shape"),
        (insert(15, STREAMS["vercel-ai"][13]), "content-after-finish"),
        (insert(17, event("text-start", id="1")), "content-after-finish"),
        (insert(9, *STREAMS["vercel-ai"][7:9]), "tool-id-reused"),
        (insert(2, event("data-weather", data={}, error="none")), ""),
        (instead(*STREAMS["vercel-ai"][:8], event("finish", finishReason="tool-calls"), DONE), ""),
    ],
    "mcp": [
        (drop(2), "no-response-to-rpc"),
        (repeat(2), "content-after-finish"),
        (change(2, "id", to=None), "unexpected-shape"),
        (change(2, "jsonrpc", to=None), "unexpected-shape"),
        (rename("result"), "event-name-mismatch"),
        (rename("message"), ""),
        (insert(0, sse("", id="1")), ""),
        (insert(0, sse("/messages?session=1", "endpoint")), ""),
        (instead(notification("tools/list_changed"), rpc(method="ping")), ""),
    ],
    "a2a": [
        (drop(2), "delta-before-start"),
        (insert(4, artifact("More", append=True)), "content-after-finish"),
        (insert(5, status("WORKING")), "content-after-finish"),
        (change(1, "result", "statusUpdate", "taskId", to="t2"), "id-changed"),
        (change(3, "result", "artifactUpdate", "lastChunk", to=False), "note:part-left-open"),
        (change(4, to=task("COMPLETED", "It is warm.")), "snapshot-mismatch"),
        (change(4, to=task("COMPLETED", "It is cold.")), ""),
    ],
}


@pytest.mark.parametrize(
    ("dialect", "edit", "codes"),
    [
        pytest.param(dialect, edit, codes, id=f"{dialect}-{number}-{codes or 'legal'}")
        for dialect, faults in FAULTS.items()
        for number, (edit, codes) in enumerate(faults)
    ],
)
def test_findings(dialect, edit, codes):
    view, findings = read(dialect, edit(STREAMS[dialect]))
    assert (view.dialect, findings) == (dialect, codes.split())


@pytest.mark.parametrize("dialect", [name for name in STREAMS if name != "ollama"])
@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (b'data: {"a":1}\ndata: {"a":2}\n\n', "missing-blank-line"),
        (b'data: {"a":1}{"a":2}\n\n', "two-objects-in-event"),
        (b'data: data: {"a":1}\n\n', "double-data-prefix"),
        (b'data: {"a":"one\ndata: two"}\n\n', "raw-newline"),
        (b"data: : still here\n\n", "comment-as-data"),
        (b"data: {'a': 1}\n\n", "invalid-json"),
        (b'data: {"a":1}\x0b\n\n', "invalid-json"),
        (b"data: 7\n\n", "unexpected-shape"),
    ],
)
def test_a_malformed_event_is_named_and_skipped(dialect, sent, code):
    view, findings = read(dialect, insert(2, sent)(STREAMS[dialect]))
    assert (view.status, view.text, findings) == ("done", "It is cold.", [code])


def test_invalid_utf8_in_a_delta_is_named_and_the_rest_is_kept():
    view, findings = read(
        "openai-chat", change(3, to=sse(chunk(content=" c?ld.")).replace(b"?", b"\xf8"))(STREAMS["openai-chat"])
    )
    assert (view.text, findings) == ("It is c\ufffdld.", ["invalid-utf8"])


@given(
    st.lists(
        st.sampled_from(
            [b'{"a":', b"1", b"NaN", b"}", b'"', b"\\ud83d", b"\xff", b"\xef\xbb\xbf", b"\x0c", b"\n", b" "]
        )
    )
)
@example([b" ", b"\xef\xbb\xbf", b'{"a":', b"1", b"}"])
def test_no_bytes_make_a_reader_raise(pieces):
    for dialect in DIALECTS.values():
        for data in (b"".join(pieces), b"".join([*pieces[:1], b'{"a":NaN}', *pieces[1:2]])):
            assert UNREADABLE not in repr(dialect.reader(None).read(Item(EVENT, 0, 0, data)))
