"""What the model was not given, what it only claims, and what is done twice. Each fault has a healthy twin."""

import json

import pytest

from ratatoskr.core.records import Exit, Frame, Raised
from tests.agents import Agent, one_by_one
from tests.analysis.check.support import check, codes, paced, saying
from tests.analysis.check.test_hand_overs import found
from tests.programs import fetch, numbered, through_gateway, turn_of
from tests.support import chat, chat_reply, exchange, sse

FORGOT = "I don't have access to previous messages."
PASSAGE = "Low tide at Gull Point is at noon on Saturday, and the causeway is then dry."
SUMMARY = "The user wants tide tables for three harbours, and two have been read."


def cases(records, **options):
    return [(finding.code, finding.case) for finding in found(records, **options)]


def test_a_model_that_forgets_was_not_sent_the_earlier_question():
    first = Agent().say("My boat is the Tern.").reply("A fine name.")
    assert cases(one_by_one(first, Agent().say("What is it called?").reply(FORGOT))) == [("input-missing", "")]
    assert cases(one_by_one(first.say("What is it called?").reply(FORGOT))) == []


def test_another_agents_question_is_no_lost_history():
    other = Agent(system="You translate.").say("My boat is the Tern.").reply("Min båt er Terna.")
    assert cases(one_by_one(other, Agent().say("What is it called?").reply(FORGOT))) == []


@pytest.mark.parametrize(
    ("system", "prompt", "answer", "case"),
    [
        ("Use this:\n<context>\n</context>", "When is low tide?", "I don't know.", "empty"),
        (f"Use this:\n<context>{PASSAGE}</context>", "When is high tide?", "I don't know.", None),
        ("Use this:\n<context>\n</context>", "Hello.", "Hello.", None),
        ("Be brief.", "What is in this picture?", "I can't see any image.", "attachment"),
        ("Be brief.", "The screenshot is attached. What is wrong?", "Nothing.", "attachment"),
        ("Be brief.", "If a screenshot is attached, describe it.", "Very well.", None),
    ],
)
def test_a_missing_input_needs_two_witnesses(system, prompt, answer, case):
    expected = [("input-missing", case)] if case else []
    assert cases(one_by_one(Agent(system=system).say(prompt).reply(answer))) == expected


@pytest.mark.parametrize(("context", "expected"), [("", [("lost-in-hand-over", "retrieval")]), (PASSAGE, [])])
def test_what_a_search_found_reaches_a_prompt(context, expected):
    search = fetch("/search", body={"q": "tide"}, reply={"hits": [PASSAGE]})
    assert cases(numbered(search, turn_of(Agent().say(f"{context} Tide?").reply("At noon.").turns[0]))) == expected


def working(*work, result):
    agent = Agent(tools=["book"]).say("Go.").reply(calls=[("book", "berth 7")], result=result).reply("Sorry.")
    return numbered(turn_of(agent.turns[0]), *work, turn_of(agent.turns[1]))


@pytest.mark.parametrize(
    ("first", "headers", "expected"),
    [
        ({"status": 504}, [], [("done-twice", "")]),
        ({"status": 504}, [("Idempotency-Key", "a")], []),
        ({"status": 429}, [], []),
        ({"reply": {"id": 1}}, [], [("done-twice", "one call")]),
        ({"reply": {"id": 2}}, [], []),
    ],
)
def test_an_action_that_is_sent_again(first, headers, expected):
    sent = {"body": {"what": "berth 7"}, "headers": headers}
    tries = fetch("/bookings", **sent, **first), fetch("/bookings", **sent, reply={"id": 2})
    assert cases(working(*tries, result="Booking 2")) == expected


@pytest.mark.parametrize(
    ("result", "expected"), [("Error: HTTP 422", [("lost-in-hand-over", "reason")]), ("Error: length is needed", [])]
)
def test_the_model_is_told_why_its_call_was_refused(result, expected):
    refused = fetch("/bookings", body={"what": "berth 7"}, status=422, reply={"detail": "length is needed"})
    assert cases(working(refused, result=result)) == expected


def test_a_slip_in_a_url_explains_its_refusal():
    slip, error = found(exchange([b"{}"], url="http://host/v1/undefined/chat/completions", status=404))
    assert (slip.code, slip.case, error.caused_by) == ("pasted-value", "url", 0)


@pytest.mark.parametrize(
    ("headers", "message", "case"),
    [
        ([], "Missing Authentication header", "no key"),
        ([("x-api-key", "[masked]")], "You didn't provide an API key.", "key unseen"),
        ([("x-api-key", "[masked]")], "Provider returned error", "upstream key"),
        ([("x-api-key", "[masked]")], "Incorrect key", "auth"),
        ([("authorization", "Bearer None")], "Incorrect key", "no key"),
    ],
)
def test_a_401_is_held_against_the_request(headers, message, case):
    refused = Agent().say("Tide?").refuse(401, message).turns[0]
    assert cases(exchange(**refused, headers=headers), origin="proxy") == [("http-error", case)]


def test_the_one_value_that_a_server_does_not_list_is_named():
    agent = Agent("gemini").say("Tide?").reply("Noon.").say("And then?")
    agent.history[1]["role"], agent.turns = "assistant", []
    cause = found(one_by_one(agent.refuse(400, "Please use a valid role: user, model.")))[0]
    assert cause.blame.pointer == "/contents/1/role"


def test_a_reply_that_hangs_is_no_short_timeout():
    assert cases(paced("openai-chat", [*saying("Low")[:-1], 600_000], how="client-closed"), origin="proxy") == [
        ("stall", "hung")
    ]


def test_a_crash_while_reading_quotes_the_last_event():
    left = exchange([chat(role="assistant"), b": odd\n\n"], how="client-closed")
    crash = found([*left, Raised(50_000, "ValueError", "bad"), Exit(60_000, 1)], origin="proxy")[-1]
    assert crash.case == "reading"
    assert ": odd" in crash.evidence


def test_a_gateway_that_writes_calls_as_text():
    outer = Agent(host="127.0.0.1:4000").say(PASSAGE).reply(calls=[("look", "tide")]).reply("Noon.")
    inner = Agent().say(PASSAGE).reply(calls=[("look", "tide")])
    del inner.history[1:]
    inner.history.append({"role": "assistant", "content": "[call look] tide"})
    inner.say("fine").reply("Noon.")
    records = numbered(*map(through_gateway, outer.turns, inner.turns))
    assert cases(records) == [("changed-in-hand-over", "request")]


@pytest.mark.parametrize(
    ("left", "expected"),
    [
        ("[Compacted] Start again.", [("lost-in-hand-over", "summary")]),
        (f"Summary: {SUMMARY}", []),
    ],
)
def test_a_summary_takes_the_place_of_the_history(left, expected):
    assert cases(compacted("Fetch tide tables for three harbours.", left)) == expected


def test_a_summary_keeps_the_task():
    task = "Afterwards email Ingrid the cheapest mooring."
    assert cases(compacted(task, f"Summary: {SUMMARY}")) == [("input-missing", "task")]
    assert cases(compacted(task, f"Summary: {SUMMARY} {task}")) == []


def compacted(task, left):
    agent = Agent().say(task)
    for harbour in ("Bodø", "Tromsø", "Alta"):
        agent.reply(calls=[("look", harbour)], result=harbour)
    summariser = Agent(system="You take notes.", tools=[]).say("Summarise the conversation so far.").reply(SUMMARY)
    return one_by_one(agent, summariser, Agent().say(left).reply("Ready."))


def test_a_claim_needs_a_call():
    claim = "I have booked the berth."
    assert codes(one_by_one(Agent(tools=["book"]).say("Book it.").reply(claim))) == ["answer-unfounded"]
    assert codes(one_by_one(Agent(tools=["book"]).say("Book it.").reply(calls=[("book", "7")]).reply(claim))) == []
    assert codes(one_by_one(Agent().say("Book it.").reply(claim))) == []


@pytest.mark.parametrize(
    ("result", "answer", "expected"),
    [
        ("Error: no port", PASSAGE, [("warning", "failed")]),
        ("Error: no port", "I could not find that port, so please name another one.", []),
        ("Noon [output truncated]", PASSAGE, [("note", "cut")]),
        ("Noon", PASSAGE, []),
    ],
)
def test_an_answer_is_held_to_the_last_results(result, answer, expected):
    agent = Agent().say("Tide?").reply(calls=[("look", "tide")], result=result).reply(answer)
    unfounded = [finding for finding in check(one_by_one(agent)) if finding.code == "answer-unfounded"]
    assert [(finding.severity, finding.case) for finding in unfounded] == expected


def test_a_history_that_stops_growing():
    agent = Agent().say("One?").reply("First.").say("Two?").reply("Second.").say("Three?").reply("Third.")
    assert cases(one_by_one(agent, *agent.turns[-1:] * 3)) == [("call-loop", "frozen")]
    assert cases(one_by_one(*agent.turns[:1] * 4)) == []


def test_a_call_that_was_billed_and_never_came():
    def ending(tokens):
        records = one_by_one(Agent().say("Write it.").reply("Writing the file now.", usage=(10, tokens)))
        return cases([*records, Exit(records[-1].t, 0)])

    assert ending(9000) == [("run-unfinished", "dropped")]
    assert ending(5) == [("run-unfinished", "promise")]


@pytest.mark.parametrize(("line", "expected"), [("chunk.choices[0]", ["event-not-handled"]), ("rows[0]", [])])
def test_an_odd_event_explains_a_crash_only_on_a_line_that_names_its_field(line, expected):
    reply = exchange([*chat_reply("Noon.")[:-1], sse({"choices": [], "usage": {}}), sse("[DONE]")])
    raised = Raised(90_000, "IndexError", "list index out of range", frames=[Frame("a.py", 7, text=line)])
    *causes, crash = found([*reply, raised, Exit(100_000, 1)])
    assert [cause.code for cause in causes] == expected
    assert crash.caused_by == (0 if expected else None)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ('[look]\n{"input": "tide"}', [("tool-markup", "")]),
        ('[tide]\n{"input": "tide"}', []),
        ("Bodø og Tromsø".encode().decode("latin-1"), [("wrong-charset", "")]),
        ("Bodø og Tromsø, à côté", []),
    ],
)
def test_an_answer_that_is_a_call_or_was_misread(answer, expected):
    assert cases(one_by_one(Agent().say("Tide?").reply(answer))) == expected


@pytest.mark.parametrize(("status", "is_reported"), [(400, True), (503, False)])
def test_a_gateway_that_falls_back_after_a_refusal(status, is_reported):
    outer, other = Agent(host="127.0.0.1:4000").say(PASSAGE).reply("Noted."), Agent().say(PASSAGE)
    other.extra = {"model": "oak"}
    tries = Agent().say(PASSAGE).refuse(status).turns[0], other.reply("Noted.").turns[0]
    assert (("failure-hidden", "fallback") in cases(numbered(through_gateway(outer.turns[0], *tries)))) == is_reported


@pytest.mark.parametrize(
    ("answer", "message", "line", "case"),
    [
        ('{"a": 1} {"b": 2}', "Extra data: line 1 column 10 (char 9)", "", "not JSON"),
        ('{"a": 1} {"b": 2}', "Extra data: line 7 column 1 (char 80)", "", "reply"),
        ("At noon.", "Expecting value: line 1 column 1 (char 0)", "json.loads(reply)", "not JSON"),
        ("At noon.", "Expecting value: line 1 column 1 (char 0)", "json.load(settings)", "reply"),
    ],
)
def test_a_parser_is_known_to_have_failed_on_the_answer_by_its_place(answer, message, line, case):
    raised = Raised(90_000, "JSONDecodeError", message, frames=[Frame("a.py", 7, text=line)])
    assert cases([*exchange(chat_reply(answer)), raised, Exit(100_000, 1)]) == [("program-crashed", case)]


@pytest.mark.parametrize(("seconds", "case"), [(60, "timed out"), (913, "hung")])
def test_a_call_that_is_left_after_a_round_time_has_timed_out(seconds, case):
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "tide", "arguments": {}}}
    records = exchange([], url="http://tools/mcp", body=call, how="client-closed", step=seconds * 500_000)
    assert ("no-response-to-rpc", case) in cases(records)


@pytest.mark.parametrize(("seconds", "case"), [(480, "expired"), (1, "unused")])
def test_a_cache_that_misses_after_long_pauses_has_expired(seconds, case):
    history, records = [], []
    for number in range(4):
        history = [*history, {"role": "user", "content": f"Question {number}?"}]
        answer = {"role": "assistant", "content": [{"type": "text", "text": f"Answer {number}."}]}
        usage = {"input_tokens": 20 * number, "output_tokens": 5, "cache_read_input_tokens": 0}
        usage["cache_creation_input_tokens"] = 15_000
        reply = json.dumps(answer | {"type": "message", "stop_reason": "end_turn", "usage": usage}).encode()
        system = [{"type": "text", "text": PASSAGE * 700, "cache_control": {"type": "ephemeral"}}]
        body = {"model": "claude-sonnet-4-5", "max_tokens": 64, "system": system, "messages": history}
        options = {"url": "http://a/v1/messages", "content_type": "application/json", "body": body}
        records += exchange([reply], stream=number, start=number * seconds * 1_000_000, **options)
        history = [*history, answer]
    assert cases(records) == [("cache-miss", case)]
