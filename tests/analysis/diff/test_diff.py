import json
import uuid

import pytest

from ratatoskr.analysis.diff.report import compare
from ratatoskr.dialects.facts import End, Error, Finish, Text, Thinking, Usage
from tests.agents import Agent, one_by_one
from tests.analysis.check.support import SPOKEN, bare, calling, data_of, reply, saying
from tests.support import chat, chat_reply, exchange, sse, timeline_of


def compared(a, b, **options):
    with timeline_of(a) as one, timeline_of(b) as other:
        return compare(one, other, **options)


def differences(a, b, **options):
    return [(each.kind, each.where, each.a, each.b) for each in compared(a, b, **options).turns[0].differences]


@pytest.mark.parametrize("dialect", SPOKEN)
def test_text_parts_at_the_event_that_differs_however_it_was_split(dialect):
    a, b = (
        reply(dialect, saying("The ferry ", "is ", "late.")),
        reply(dialect, saying("The ", "ferry", " is ", "early.")),
    )
    result = compared(a, b)
    assert (result.same, result.first.kind) == (False, "text")
    assert "late." in data_of(a, result.first.event_a)
    assert "early." in data_of(b, result.first.event_b)
    assert compared(a, b, shape=True).same
    assert compared(a, reply(dialect, saying("The ", "ferry is late."), step=90_000)).same


def test_ids_and_timestamps_are_ignored_but_not_in_a_tools_arguments():
    def run(serial, order):
        body = {"messages": [{"role": "tool", "tool_call_id": serial, "content": "ebb"}]}
        facts = [*calling(f'{{"order_id": {order}}}', id=serial), End()]
        return reply("openai-chat", facts, body=body, url=f"http://127.0.0.1:{order}/v1/sessions/{serial}/messages")

    assert differences(run("call_a", 5), run("call_b", 5)) == []
    assert differences(run("call_a", 5), run("call_b", 6)) == [("tools", "call 0 /arguments/order_id", "5", "6")]


@pytest.mark.parametrize(
    ("facts", "difference"),
    [
        ([Text("a"), Usage(1, 3), End()], ("usage", "", "1 in, 2 out", "1 in, 3 out")),
        ([Text("a"), Usage(1, 2), Finish("length"), End()], ("ending", "", "done · end_turn", "done · max_tokens")),
        ([Thinking("hm"), Text("a"), Usage(1, 2), End()], ("thinking", "from character 0", None, '"hm"')),
    ],
)
def test_each_kind(facts, difference):
    assert differences(reply("anthropic", [Text("a"), Usage(1, 2), End()]), reply("anthropic", facts)) == [difference]


def test_errors_differ_by_their_words_and_not_by_a_request_id():
    def failing(message):
        return reply("openai-chat", [Text("a"), Error(message)])

    assert compared(failing("busy (req_4f9a8b7c6d)"), failing("busy (req_1a2b3c4d5e)")).same
    assert not compared(failing("busy"), failing("broken")).same


def test_requests_are_compared_only_if_both_were_recorded():
    warm, cold = (exchange(chat_reply("a"), body={"temperature": degrees}) for degrees in (1, 0))
    assert differences(warm, cold) == [("request", "/temperature", "1", "0")]
    assert differences(warm, bare(b"".join(chat_reply("a")))) == []


def test_a_turn_that_only_one_run_has():
    one = exchange(chat_reply("a"))
    result = compared(one, exchange(chat_reply("a")) + exchange(chat_reply("b"), stream=1, start=90_000))
    assert (result.first.turn, result.first.kind) == (1, "turn")


def events(*payloads):
    return bare(b"".join(sse(payload, payload["type"]) for payload in payloads))


OPEN, SHUT, PING = {"type": "open"}, {"type": "shut"}, {"type": "ping"}


def level(**fields):
    return {"type": "level", **fields}


def test_with_no_dialect_the_events_are_compared():
    a = events(OPEN, level(id="x", cm=1), level(cm=2))
    assert differences(a, events(OPEN, PING, level(id="y", cm=1), level(cm=2))) == []
    assert differences(a, events(OPEN, level(cm=1), level(cm=3))) == [("events", "/cm", "2", "3")]
    assert not compared(a, events(OPEN, level(cm=1))).same
    assert not compared(bare(sse("Yes") + sse(".")), bare(sse("Yes") + sse("?"))).same


@pytest.mark.parametrize(
    ("other", "found"),
    [
        ([OPEN, PING, level(cm=7.5, tags=[]), level(cm=9, tags=[]), SHUT], []),
        ([OPEN, level(cm="1", tags=["a"]), SHUT], [("field", "level /cm", "number", "string")]),
        ([OPEN, level(tags=["a"]), SHUT], [("field", "level /cm", "number", None)]),
        ([OPEN, level(cm=1, tags=[1]), SHUT], [("field", "level /tags/*", "string", "number")]),
        ([OPEN, level(cm=1, tags=["a"], at={"x": 1}), SHUT], [("field", "level /at", None, "object")]),
        ([OPEN, level(cm=1, tags=["a"])], [("event type", "shut", "present", None)]),
        (
            [level(cm=1, tags=["a"]), OPEN, SHUT],
            [("order", "", "open, then level", "level, then open")],
        ),
    ],
)
def test_shape(other, found):
    assert differences(events(OPEN, level(cm=1, tags=["a"]), SHUT), events(*other), shape=True) == found


def test_shape_sees_order_among_events_that_have_no_type():
    role, word, finish, done = chat_reply("a")
    usage = sse({"id": "c1", "object": "chat.completion.chunk", "choices": [], "usage": {"completion_tokens": 1}})
    usual = exchange([role, word, finish, usage, done])
    assert compared(usual, exchange([role, word, chat(content="b"), finish, usage, done]), shape=True).same
    assert compared(usual, exchange([role, word, usage, finish, done]), shape=True).first.kind == "order"


def test_shape_sees_a_lost_event_line():
    found = differences(events(OPEN), bare(sse(OPEN)), shape=True)
    assert found == [("field", "open `event:` line", "present", None)]


def test_turns_are_paired_by_thread_whatever_their_order_and_fresh_ids():
    def run(session, order):
        agents = [Agent(system=f"This is {session}. You know {topic}.") for topic in ("tides", "winds")]
        for agent in agents:
            agent.say(f"Tell me of {agent.system[-6:]}").reply(calls=[("look", agent.system[-6:])]).reply("Calm.")
        return one_by_one(*(agents[which].turns.pop(0) for which in order))

    result = compared(run(uuid.uuid4(), [0, 1, 0, 1]), run(uuid.uuid4(), [1, 1, 0, 0]))
    assert (result.same, [(each.turn, each.turn_b) for each in result.turns]) == (
        True,
        [(0, 2), (1, 0), (2, 3), (3, 1)],
    )


def test_a_retry_in_one_run_is_the_only_difference():
    plain, retried = Agent().say("One?").reply("Oak."), Agent().say("One?").refuse(429).reply("Oak.")
    result = compared(*(one_by_one(each.say("Two?").reply("Elm.")) for each in (plain, retried)))
    assert [(each.turn_b, each.differences[0].kind) for each in result.turns if each.differences] == [(0, "turn")]


def test_a_part_of_the_request_can_be_ignored():
    runs = [reply("openai-chat", saying("a"), body={"messages": [], "user": name}) for name in ("Ask", "Embla")]
    assert (compared(*runs).first.kind, compared(*runs, ignore=["/user"]).same) == ("request", True)


@pytest.mark.parametrize("dialect", ["openai-chat", "openai-responses", "ollama"])
def test_across_dialects_only_what_was_lost_in_translation_differs(dialect):
    outer, inner = (Agent(name).say("Look.").reply(calls=[("look", "a")]) for name in ("anthropic", dialect))
    outer.extra = {"temperature": 0.5, "stop_sequences": ["END"]}
    inner.extra, inner.system = {"temperature": 0.5}, ""
    result = compared(*(one_by_one(each.reply("An oak.")) for each in (outer, inner)))
    assert [[each.where for each in turn.differences] for turn in result.turns] == [
        [],
        ["lost in translation: stops", "lost in translation: system /system"],
    ]


def thinking_run(serial, *, signature=None, answered=(0, 1), query=""):
    """Two turns. The first hands out a signature and two call ids, and the second sends them back."""
    ids, url = [f"toolu_{serial}_00000{n}" for n in (0, 1)], f"http://a.test/v1/messages{query}"
    thought = {"type": "thinking", "thinking": "Hm.", "signature": f"signed-{serial}"}
    calls = [{"type": "tool_use", "id": id, "name": "look", "input": {}} for id in ids]
    question = {"role": "user", "content": "Look twice."}
    sent_back = thought if signature is None else thought | {"signature": signature}
    results = [{"type": "tool_result", "tool_use_id": ids[n], "content": "ebb"} for n in answered]
    history = [question, {"role": "assistant", "content": [sent_back, *calls]}, {"role": "user", "content": results}]
    records = []
    for stream, (messages, content) in enumerate([([question], [thought, *calls]), (history, [])]):
        answer = json.dumps({"type": "message", "role": "assistant", "content": content, "stop_reason": "end_turn"})
        body = {"model": "elm", "max_tokens": 9, "messages": messages}
        records += exchange([answer.encode()], url=url, body=body, stream=stream, content_type="application/json")
    return records


@pytest.mark.parametrize(
    ("change", "places"),
    [
        ({}, []),
        ({"signature": ""}, ["/messages/1/content/0/signature"]),
        ({"signature": "signed-long-ago"}, ["/messages/1/content/0/signature"]),
        ({"answered": (1, 0)}, ["/messages/2/content/0/tool_use_id", "/messages/2/content/1/tool_use_id"]),
        ({"query": "?beta=true"}, ["query /beta"]),
    ],
)
def test_only_what_each_server_handed_out_may_differ(change, places):
    second = compared(thinking_run("a"), thinking_run("b", **change)).turns[1]
    assert [difference.where for difference in second.differences] == places


def test_an_id_that_no_server_handed_out_is_data():
    a, b = (exchange(chat_reply("a"), body={"metadata": {"order_id": order}}) for order in ("17", "18"))
    assert differences(a, b) == [("request", "/metadata/order_id", '"17"', '"18"')]
