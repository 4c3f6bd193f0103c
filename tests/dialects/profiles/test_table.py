import json

import pytest

from ratatoskr.core.pointer import leaves, lookup, put
from ratatoskr.dialects import facts
from ratatoskr.dialects.profiles.loading import parse_profile
from ratatoskr.dialects.profiles.registry import builtin_profile, dialect_of
from tests.support import exchange, sse, timeline_of, view_of

SCRIPT = [
    facts.Phase("BuildingPrompt"),
    facts.Thinking("Hm."),
    facts.Text("Let "),
    facts.Text("me look."),
    facts.ToolStart("k", "c1", "climb"),
    facts.ToolArguments("k", '{"to": '),
    facts.ToolArguments("k", '"crown"}'),
    facts.ToolEnd("k"),
    facts.ToolResult("k", "slipped", failed=True),
    facts.Usage(3, 5),
    facts.Finish("stop"),
    facts.End(),
]


def read(tmp_path, table, chunks, **options):
    """The turn and its findings, under a profile with this [events] table, or else under `worldtree`."""
    (tmp_path / "p.toml").write_text(f"version = 1\n[events]\n{table}")
    with timeline_of(
        exchange(chunks, **options), profile=str(tmp_path / "p.toml") if table else "worldtree"
    ) as timeline:
        return timeline.view()[0], [observed.finding for observed in timeline.observed]


def phases(*names):
    return [sse({"phase": name}, "worker_phase") for name in names]


def test_what_is_spoken_reads_back_the_same_streamed_or_folded():
    writer = dialect_of(builtin_profile("worldtree")).speaker({})
    streamed = view_of([sse(frame.data, frame.name) for fact in SCRIPT for frame in writer.say(fact)])
    folded = view_of([json.dumps(writer.document()).encode()], content_type="application/json")
    for turn in (streamed, folded):
        assert (turn.dialect, turn.status, turn.text, turn.thinking) == ("worldtree", "done", "Let me look.", "Hm.")
        assert (turn.finish_reason, turn.usage.output_tokens, turn.phases) == ("stop", 5, ["BuildingPrompt"])
        (call,) = turn.tool_calls
        assert (call.id, call.arguments, call.result, call.failed) == ("c1", {"to": "crown"}, "slipped", True)


def test_any_candidate_and_a_name_in_the_json_will_do(tmp_path):
    chunks = [
        sse({"delta": "a"}, "text"),
        sse({"type": "text", "text": "b"}),
        sse({"reason": "user_cancel"}, "cancelled"),
    ]
    turn, findings = read(tmp_path, "", chunks)
    assert (turn.text, turn.status, turn.finish_reason, findings) == ("ab", "cancelled", "user_cancel", [])


@pytest.mark.parametrize(
    ("data", "name", "status"), [("", "done", "done"), ("[DONE]", "done", "done"), ("no", "error", "error")]
)
def test_an_ending_needs_no_json(tmp_path, data, name, status):
    turn, findings = read(tmp_path, "", [sse(data, name)])
    assert (turn.status, findings) == (status, [])


def test_a_wrong_guess_is_reported_once_with_what_came(tmp_path):
    _, findings = read(tmp_path, "", [sse({"chunk": "a"}, "text"), sse({}, "mood"), sse("", "ping")] * 3)
    assert [finding.code for finding in findings] == ["unexpected-shape", "unknown-event"]
    assert "events.text.text" in findings[0].evidence and '{"chunk": "a"}' in findings[0].evidence


def test_a_tool_loop_is_in_order_and_a_step_back_is_not(tmp_path):
    loop = phases("BuildingPrompt", "CallingLLM", "Streaming", "ProcessingTools", "CallingLLM", "Finishing")
    assert read(tmp_path, "", loop)[1] == []
    (finding,) = read(tmp_path, "", loop + phases("Streaming"))[1]
    assert (finding.code, finding.evidence) == ("phase-out-of-order", "Streaming comes after Finishing")


def test_results_without_ids_join_their_calls_by_name_and_order(tmp_path):
    starts = [sse({"name": name}, "tool_start") for name in "aba"]
    results = [sse({"name": name, "result": number}, "tool_result") for number, name in enumerate("baa")]
    assert [call.result for call in read(tmp_path, "", starts + results)[0].tool_calls] == [1, 0, 2]


def test_unnamed_ndjson_is_told_apart_by_when(tmp_path):
    table = """
    text = { event = "message", text = "/token" }
    error = { event = "message", message = "/oops" }
    done = { event = "message", when = { "/last" = true } }
    """
    lines = [b'{"token": "a", "last": false}\n', b'{"token": "b", "last": true}\n']
    views = [read(tmp_path, table, some, content_type="application/x-ndjson")[0] for some in (lines, lines[:1])]
    assert [(turn.text, turn.status) for turn in views] == [("ab", "done"), ("a", "cut")]


@pytest.mark.parametrize(("done", "last"), [("", []), ('done = { event = "[DONE]" }', [sse("[DONE]")])])
def test_data_may_be_plain_text(tmp_path, done, last):
    chunks = [sse("It is"), sse(" "), sse("42"), sse('"\\n"'), *last]
    turn, findings = read(tmp_path, f'text = {{ event = "message", text = "" }}\n{done}', chunks)
    assert (turn.text, turn.status, findings) == ("It is 42\n", "done", [])


@pytest.mark.parametrize(
    "event",
    [
        sse({"message": "x"}, "error"),
        sse({}, "done"),
        sse({"type": "text", "text": "x"}),
        sse({"words": 3}, "text"),
        sse({"phase": "Waxing"}, "worker_phase"),
    ],
)
def test_a_common_event_is_not_taken_for_worldtree(event):
    assert view_of([event]).dialect == "generic"


def test_the_prompt_is_found_by_the_profiles_own_template():
    source = """
    version = 1
    turn = { route = "POST /v1/{session}/ask", body = { in = [{ q = "Q: {prompt}!" }], stream = true } }
    events.done = { event = "end" }
    """
    read_request = dialect_of(parse_profile(source, "p.toml", "p.toml")).read_request
    body = {"in": [{"q": "Q: why!"}], "stream": True}
    ask = read_request("/behind/a/gateway/v2/s1/ask", body)
    assert ([message.text for message in ask.messages], ask.stream) == (["why"], True)
    assert read_request("/v1/s1/other", body) is None


def test_pointers_escape_and_index():
    built = {}
    put(built, "/a~1b/1/~0", 7)
    assert built == {"a/b": [None, {"~": 7}]}
    assert [(pointer, lookup(built, pointer)) for pointer, _ in leaves(built)] == [("/a~1b/0", None), ("/a~1b/1/~0", 7)]
    assert [lookup(built, pointer) for pointer in ("/a~1b/2", "/a~1b/-1", "/x/y")] == [None] * 3
