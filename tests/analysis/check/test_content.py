import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.core.records import Note
from ratatoskr.dialects.facts import End, Error, Text, Thinking, ToolResult
from ratatoskr.timeline.opening import open_timeline
from tests.analysis.check.support import SPOKEN, bare, calling, check, codes, data_of, opened, reply, saying, serious
from tests.support import chat, exchange, sse

KEY = "sk-proj-9fQ2xLm7Vb3NcR8tYw1ZkP5d"

FAULTS = [
    ("cumulative-deltas", ["The ferry", "The ferry leaves at", "The ferry leaves at noon."], "leaves at"),
    ("think-tags", ["<th", "ink>", "Count the oars.", "</think>", "Six."], "<th"),
    ("tool-markup", ["Looking.\n", "<tool_call>", '\n{"name": "tide"}', "</tool_call>"], "<tool_call>"),
    ("replacement-character", ["We moor in ", "Bod\ufffd", "\ufffd tonight."], "Bod"),
    ("key-echoed", ["It is ", KEY[:9], KEY[9:], " I think."], KEY[:9]),
]


@pytest.mark.parametrize("dialect", SPOKEN)
@pytest.mark.parametrize(("code", "deltas", "culprit"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_each_fault_is_found_at_its_event_in_every_dialect(dialect, code, deltas, culprit):
    records = reply(dialect, saying(*deltas))
    (report,) = serious(records)
    assert report.code == code
    assert culprit in data_of(records, report.event)


@pytest.mark.parametrize("dialect", SPOKEN)
def test_a_healthy_reply_has_no_finding(dialect):
    assert check(reply(dialect, [Thinking("Hm."), *saying("The ", "ferry ", "is ", "late.")])) == []


@pytest.mark.parametrize(
    ("code", "deltas"),
    [
        ("cumulative-deltas", ["H", "He", "Hel", "Hell", "Hello", "Hello y", "Hello yo", "Hello you"]),
        ("cumulative-deltas", ["Good", "Good morning"]),
        ("cumulative-deltas", ["港", "港口", "港口开", "港口开放"]),
        ("cumulative-deltas", ["\n\n", "We", "We sail at dawn", "We sail at dawn today", "We sail at dawn today."]),
        ("cumulative-deltas", [*"We sail at dawn, wind allowing.", "We sail at dawn, wind allowing."]),
        ("think-tags", ["Count the oars.\n", "</think>", "\n\nSix."]),
        ("think-tags", ["Sure. <think>There are three oars a side.</think>Six."]),
        ("think-tags", ["[THINK]", "hm"]),
        ("think-tags", ["<|channel|>", "analysis", "<|message|>"]),
        ("think-tags", ["```\ncode\n```\n", "<thinking>"]),
        ("tool-markup", ["Let me look. <tool_call>{"]),
        ("tool-markup", ["<function=", "tide>", "{}"]),
        ("tool-markup", ["[TOOL_CALLS]", '[{"name"']),
        ("tool-markup", ["<｜tool▁calls▁begin｜>"]),
        ("tool-markup", ['{"name": "tide", ', '"parameters": {', "}}"]),
        ("tool-markup", ["```tool_", "code\n", "print(tide())\n```"]),
        ("think-tags", ["◁think▷", "hm"]),
        ("control-token", ["At noon.", "\ue200cite", "\ue202turn0"]),
        ("control-token", ["High", "Ġtide", "Ġis", "Ġlate"]),
        ("control-token", ["High", "▁tide", "▁is", "▁late"]),
        ("key-echoed", ["It is ", KEY]),
    ],
)
def test_other_forms(code, deltas):
    assert codes(reply("openai-chat", saying(*deltas))) == [code]


@pytest.mark.parametrize(
    "deltas",
    [
        ["ha", "haha", "hahaha", "hahahahahahahaha", "hahahahahahahahahaha"],
        ["-", "--", "----", "-" * 16, "-" * 32, "-" * 64],
        ["1", "12", "123", "1234"],
        ["no", "no, no", "no, no, no"],
        ["in", "inter", "internal", " are prefixes."],
        ["the", "the", "the", " end"],
        ["Row your boat gently. ", "Row your boat gently. ", "Done."],
        ["Like so:\n```xml\n", "<think>", "\nhm\n", "</think>", "\n<tool_call>\n{}\n```"],
        ["Use `", "<think>", "` and `</think>`."],
        ["Models put it in <think> and </think> tags, or <think>...</think>, or a <tool_call> block."],
        ['The tag "<think>" opens it.'],
        ["U+FFFD looks like ", "\ufffd"],
        ["Set it to sk-", "your-own-key-goes-here-12345", " or AKIAIOSFODNN7EXAMPLE."],
        ["data:image/png;base64,iVBORw0KGgoAIzaSyD4kq9Lm2Vb7NcR8tYw1ZkP5dQ3xHf6JuE0gAAAABJRU5E"],
        ["A risk-assessment-for-the-2027-season is due."],
    ],
)
def test_legal_twins(deltas):
    assert check(reply("openai-chat", saying(*deltas))) == []


def asking(text, **more):
    return {"model": "elm", "stream": True, "messages": [{"role": "user", "content": text}], **more}


def test_tags_that_were_asked_for_are_a_note():
    (report,) = check(reply("openai-chat", saying("<think>", "hm", "</think>"), body=asking("Reason in <think> tags.")))
    assert (report.code, report.severity, report.count) == ("think-tags", "note", 1)


@pytest.mark.parametrize(("think", "severity"), [(True, "warning"), (False, "note")])
def test_ollama_leaves_a_closing_tag_in_when_thinking_is_off(think, severity):
    body, url = asking("Oars?", think=think), "http://127.0.0.1:11434/api/chat"
    (report,) = check(reply("ollama", saying("Hm.\n", "</think>", "Six."), body=body, url=url))
    assert (report.code, report.severity) == ("think-tags", severity)


def test_json_in_the_shape_of_a_call_counts_only_if_the_tool_is_on_offer():
    answer = saying('{"name": "tide", "arguments": {}}')
    offer = [{"type": "function", "function": {"name": "tide"}}]
    assert codes(reply("openai-chat", answer, body=asking("Describe a call."))) == []
    assert codes(reply("openai-chat", answer, body=asking("When is high water?", tools=offer))) == ["tool-markup"]


def test_markup_in_thinking_is_the_models_own_business():
    assert check(reply("openai-chat", [Thinking("<think>\n<tool_call>{}"), *saying("Six.")])) == []


def test_bytes_that_are_not_utf8_are_not_also_blamed_on_the_text():
    chunks = [chat(role="assistant"), chat(content="Bod@").replace(b"@", b"\xc3"), chat("stop"), sse("[DONE]")]
    assert codes(exchange(chunks)) == ["invalid-utf8"]


def test_repeats_are_counted():
    (report,) = check(reply("anthropic", saying("a\ufffd\ufffd", "b", "c\ufffd", "d\ufffd")))
    assert report.count == 3


@pytest.mark.parametrize(
    "records",
    [
        reply("openai-chat", [*calling(f'{{"key": "{KEY}"}}'), End()]),
        reply("worldtree", [*calling("{}"), ToolResult("call_0a1b2c", f"KEY={KEY}"), End()]),
        reply("anthropic", [Text("Hi"), Error(f"upstream refused {KEY}")]),
        exchange([f'{{"error": "bad key {KEY}"}}'.encode()], status=401, content_type="application/json"),
        bare(sse("hello") + sse(f"token {KEY}")),
        bare(chat(role="assistant", debug=f"sent:\n{KEY}") + chat("stop") + sse("[DONE]")),
    ],
    ids=["arguments", "result", "error", "refusal", "generic", "unread field"],
)
def test_a_key_is_found_anywhere_and_never_quoted(records):
    with opened(records) as reader, open_timeline(reader) as timeline:
        reports = Checker(timeline).reports(timeline.last)
    assert "key-echoed" in [report.code for report in reports]
    assert not any(KEY[8:] in report.evidence for report in reports if report.code != "no-answer")


def test_the_recorders_note_of_an_echo_is_a_finding():
    *records, close = reply("openai-chat", saying("hunter22"))
    assert codes([*records, Note(close.t, "key-echoed", "it came back", "warning", 0), close]) == ["key-echoed"]


def test_a_stream_with_no_dialect_is_searched_too():
    (report,) = check(bare(sse("We moor in ") + sse("Bod\ufffd") + sse("tonight")))
    assert (report.code, report.event) == ("replacement-character", 1)


PIECES = [
    "<",
    "think>",
    "</think>",
    "\n",
    "```",
    "`",
    " ",
    "\ufffd",
    "<tool_call>",
    "{",
    KEY[:12],
    KEY[12:],
    "The oar ",
]


@given(st.lists(st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("".join), min_size=1, max_size=12))
def test_what_is_reported_does_not_depend_on_slicing(deltas):
    reports = check(reply("openai-chat", saying(*deltas)))  # which compares the slicings
    assert all(1 <= report.event <= len(deltas) for report in reports if report.code != "no-answer")
