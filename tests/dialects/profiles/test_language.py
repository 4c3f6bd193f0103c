"""Loops, repeats and panes in an `[events]` table, and the built-in profiles that need them."""

import pytest
from msgspec.structs import replace

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.dialects.profiles.loading import parse_profile
from ratatoskr.dialects.profiles.registry import builtin_profile
from ratatoskr.dialects.profiles.schema import messages_in
from tests.dialects.profiles.test_table import read
from tests.support import exchange, sse, timeline_of, view_of


def calls_of(turn):
    return [(call.name, call.arguments, call.result, call.failed) for call in turn.tool_calls]


def test_pointers_loop_together_and_items_keep_their_order(tmp_path):
    table = """
    text = { event = "m", text = "/parts/*/say", unless = { "/parts/*/aside" = true } }
    tool_start = { event = "m", name = "/parts/*/fn", arguments = "/parts/*/with" }
    """
    parts = [{"say": "a"}, {"fn": "f", "with": {"x": 1}}, {"say": "no", "aside": True}, {"say": "b"}]
    (tmp_path / "p.toml").write_text(f"version = 1\n[events]{table}")
    with timeline_of(exchange([sse({"parts": parts}, "m")]), profile=str(tmp_path / "p.toml")) as timeline:
        assert [getattr(part, "kind", "call") for part in timeline.turns[0].parts] == ["text", "call", "text"]
        assert (timeline.view()[0].text, calls_of(timeline.view()[0])) == ("ab", [("f", {"x": 1}, None, False)])


@pytest.mark.parametrize(
    ("events", "text", "codes"),
    [
        ("w:A w:AB w:AB w:ABC", "ABC", []),
        ("d:A d:B w:AB d:C w:C", "ABC", []),
        ("d:A d:B w:A w:B", "AB", []),
        ("d:A w:AB", "AB", []),
        ("w:A w:B", "AB", []),
        ("d:A w:A d:B w:AB", "AB", []),
        ("d:A d:B w:AX", "AB", ["snapshot-mismatch"]),
        ("d1:A w2:A w1:A w2:A", "AA", []),
        ("d:A w1:A w1:B w2:B", "ABB", []),
    ],
)
def test_whole_text_adds_only_what_is_new(tmp_path, events, text, codes):
    table = 'text = [{ event = "d", text = "/t", id = "/id" }, { event = "w", text = "/t", id = "/id", whole = true }]'
    pairs = [event.split(":") for event in events.split()]
    turn, findings = read(tmp_path, table, [sse({"id": name[1:], "t": piece}, name[0]) for name, piece in pairs])
    assert (turn.text, [finding.code for finding in findings]) == (text, codes)


def test_deltas_read_in_bulk_still_count_against_their_whole(tmp_path):
    table = 'text = [{ event = "d", text = "/t" }, { event = "w", text = "/t", whole = true }]'
    pieces = [f"word{n} " for n in range(500)]
    body = b"".join([*(sse({"t": piece}, "d") for piece in pieces), sse({"t": "".join(pieces) + "end"}, "w")])
    turn, findings = read(tmp_path, table, [body])
    assert (turn.text, findings) == ("".join(pieces) + "end", [])


def test_a_result_under_another_name_is_kept_and_reported(tmp_path):
    events = [sse({"id": "1", "name": "f"}, "tool_start"), sse({"id": "1", "gave": 2}, "tool_result")]
    turn, (finding,) = read(tmp_path, "", events)
    assert turn.tool_calls[0].result == {"id": "1", "gave": 2}
    assert finding.evidence.startswith("events.tool_result.result")
    assert not read(tmp_path, "", [events[0], sse({"id": "1", "result": None}, "tool_result")])[1]


def test_an_event_of_the_turn_feeds_a_pane():
    events = [sse({"content": "a"}, "text"), sse({"joy": 1}, "affect_update")]
    with timeline_of(exchange(events), profile="worldtree") as timeline:
        assert list(timeline.channels["affect"]) == [timeline.events[1]]
        assert not timeline.observed


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            '[[events.text]]\nevent = "a"\ntext = "/t"\n[[events.text]]\nevent = "b"\ntext = "t"',
            r":7: events.text\[1\].text",
        ),
        ('[events.text]\nevent = "a"\ntext = "/t"\nunless = { a = 1 }', "events.text.unless: a JSON Pointer"),
        ('dialect = "ollama"\n[turn]\nroute = "POST /a"\nbody = "{prompt}"\nform = {}', "either a body or a form"),
        ('dialect = "ollama"\n[resume]\nroute = "GET /a?after={cursor}"', "resume.cursor: must say"),
        ('dialect = "ollama"\n[history]\nroute = "GET /a"', "history: must say"),
        ('dialect = "ollama"\n[cancel]\nroute = "GET /a"\nkey_env = "sk-1"', "cancel.key_env: must be the name"),
    ],
)
def test_a_mistake_is_named(source, words):
    with pytest.raises(RatatoskrError, match=words):
        parse_profile(f"version = 1\n{source}", "p.toml", "p.toml")


def test_a_channel_may_still_be_called_history():
    profile = parse_profile('version = 1\ndialect = "ollama"\n[channels.history]\nroute = "GET /h"', "p.toml", "p")
    assert profile.key_of("history") == "channels.history"


ASKED = {"type": "human", "id": "h", "content": "Dig twice."}
CALLS = [{"id": "c1", "name": "dig", "args": {"feet": 3}}, {"id": "c2", "name": "dig", "args": {"feet": 4}}]
CALLING = {
    "type": "ai",
    "id": "a",
    "content": "",
    "tool_calls": CALLS,
    "usage_metadata": {"input_tokens": 5, "output_tokens": 2},
}
RESULTS = [
    {"type": "tool", "id": "r1", "tool_call_id": "c1", "content": "clay", "status": "success"},
    {"type": "tool", "id": "r2", "tool_call_id": "c2", "content": "rock", "status": "error"},
]
ANSWER = {
    "type": "ai",
    "id": "b",
    "content": [{"type": "text", "text": "Only clay."}],
    "usage_metadata": {"input_tokens": 9, "output_tokens": 3},
}
EARLIER = [ASKED | {"id": "h0"}, {"type": "ai", "id": "old", "content": "Not now."}, ASKED]
DUG = [("dig", {"feet": 3}, "clay", False), ("dig", {"feet": 4}, "rock", True)]


def graph_events(mode, step):
    """What one stream mode sends for the call (0), its results (1) or the answer (2)."""
    added = [[CALLING], RESULTS, [ANSWER]]
    if mode == "values":
        return [sse({"messages": [*EARLIER, *(one for each in added[: step + 1] for one in each)]}, "values")]
    if mode == "updates":
        return [sse({"node": {"messages": added[step]}}, "updates")]
    if mode == "messages":
        drafts = [[CALLING | {"tool_calls": [CALLS[0] | {"args": {}}]}], [], [ANSWER | {"content": "Only"}]][step]
        return [sse([one], "messages/partial") for one in [*drafts, *added[step]]]
    pieces = [(0, "c1", '{"feet"'), (1, "c2", '{"feet": 4'), (0, None, ": 3}"), (1, None, "}")]
    chunks = [[{"index": index, "id": call, "name": call and "dig", "args": text}] for index, call, text in pieces]
    chunk = {"type": "AIMessageChunk", "tool_calls": []}
    sent = [
        [CALLING | chunk | {"tool_call_chunks": one} for one in chunks],
        RESULTS,
        [ANSWER | chunk | {"content": text} for text in ("Only", " clay.")],
    ]
    return [sse([one, {"langgraph_node": "node"}], "messages|sub:1") for one in sent[step]]


@pytest.mark.parametrize("modes", ["tuple", "messages", "updates", "values", "tuple updates values", "messages values"])
def test_langgraph_reads_alike_in_any_stream_modes(modes):
    events = [event for step in range(3) for mode in modes.split() for event in graph_events(mode, step)]
    with timeline_of(exchange([sse({"run_id": "r", "attempt": 1}, "metadata"), *events])) as timeline:
        (turn,) = timeline.view()
        assert not timeline.observed
    assert (turn.dialect, turn.status, turn.text, calls_of(turn)) == ("langgraph", "done", "Only clay.", DUG)
    assert (turn.tokens.input, turn.tokens.output) == (14, 5)


def test_langgraph_is_known_from_the_middle_of_a_stream():
    assert view_of(graph_events("tuple", 2)).text == "Only clay."


def test_a_stored_session_reads_in_order():
    messages = messages_in(
        builtin_profile("langgraph").history, {"values": {"messages": [ASKED, CALLING, RESULTS[0], ANSWER]}}
    )
    assert [f"{each['role']} {each['text']}" for each in messages] == [
        "user Dig twice.",
        'call dig {"feet": 3}',
        'call dig {"feet": 4}',
        "result clay",
        "assistant Only clay.",
    ]


def test_adk_is_not_gemini_though_it_passes_its_usage_on():
    def event(*parts, **more):
        usage = {"modelVersion": "gemini-x", "usageMetadata": {"promptTokenCount": 7, "candidatesTokenCount": 2}}
        return sse({"invocationId": "i", "author": "mole", "content": {"parts": parts}} | usage | more)

    thought = {"text": "Hm.", "thought": True}
    turn = view_of(
        [
            event(thought, partial=True),
            event(thought, {"functionCall": {"id": "c", "name": "dig", "args": {"feet": 3}}}, id="1"),
            event({"functionResponse": {"id": "c", "name": "dig", "response": {"soil": "clay"}}}, usageMetadata=None),
            *(event({"text": text}, partial=True) for text in ("Only", " clay.")),
            event({"text": "Only clay."}, id="2", finishReason="STOP"),
        ]
    )
    assert (turn.dialect, turn.status, turn.thinking, turn.text) == ("adk", "done", "Hm.", "Only clay.")
    assert (calls_of(turn), turn.tokens.input) == ([("dig", {"feet": 3}, {"soil": "clay"}, False)], 14)


MULTIPART = b'--x\r\nContent-Disposition: form-data; name="message"\r\n\r\nGr\xc3\xa4v & dig\r\n--x--\r\n'


@pytest.mark.parametrize("form", [b"message=Gr%C3%A4v+%26+dig&stream=true", MULTIPART])
def test_an_agno_team_is_asked_in_a_form_and_does_not_end_with_its_member(form):
    def event(name, **fields):
        return sse({"event": name, "run_id": "t", "created_at": 1, **fields}, name)

    member = {"run_id": "m", "parent_run_id": "t", "content": "aside"}
    events = [event("TeamRunStarted"), event("RunContent", **member), event("RunCompleted", **member)]
    request, *rest = exchange([*events, event("TeamRunContent", content="Clay.")], url="http://a/teams/moles/runs")
    with timeline_of([replace(request, body=form), *rest]) as timeline:
        (turn,) = timeline.view()
    assert (turn.dialect, turn.prompt, turn.text, turn.status) == ("agno", "Gräv & dig", "Clay.", "cut")
