"""Whole runs that fail in ways that people have reported, each with the one finding that names why."""

import json

import pytest

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.schemas import Schema
from tests.agents import Agent, one_by_one
from tests.support import chat, exchange, sse, timeline_of

CASES = []
LONG = "The harbour rules are long. " * 400
PORTS = {"type": "object", "properties": {"ports": {"type": "array"}}, "required": ["ports"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": PORTS}}]


def case(code, pointer=None):
    return lambda make: CASES.append(pytest.param(make, code, pointer, id=make.__name__))


def turn(*deltas, finish="stop", usage=None, **parameters):
    chunks = [chat(role="assistant"), *(chat(**delta) for delta in deltas), chat(finish)]
    chunks += [sse({"choices": [], "usage": usage})] * bool(usage)
    body = {"model": "elm", "stream": True, "messages": [{"role": "user", "content": "When is high tide?"}]}
    return {"chunks": [*chunks, sse("[DONE]")], "body": body | parameters}


def call(name, arguments, index=0):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"index": index, "id": f"call_{index}", "function": function}]}


def counted(dialect, *usages, between=lambda agent, number: None):
    """A long conversation whose turns report these usages."""
    agent = Agent(dialect, system=LONG)
    for number, usage in enumerate(usages):
        between(agent, number)
        agent.say(f"Question {number}?").reply(f"Answer {number}.", usage=(11111, 5))
        key = "input_tokens" if dialect == "anthropic" else "prompt_tokens"
        spelled = json.dumps(usage)[1:-1].encode()
        agent.turns[-1]["chunks"] = [
            each.replace(f'"{key}": 11111'.encode(), spelled) for each in agent.turns[-1]["chunks"]
        ]
    return [agent]


def cached(total, read):
    return {"prompt_tokens": total, "prompt_tokens_details": {"cached_tokens": read}}


def marked(fresh, read, written):
    return {"input_tokens": fresh, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}


@case("tool-without-result", "/messages/3")
def one_of_two_results_is_skipped():
    agent = Agent().say("Read both.").reply(calls=[("look", "a"), ("look", "b")])
    del agent.history[2]
    return [agent.refuse(400, "An assistant message with 'tool_calls' must be followed by tool messages.")]


@case("result-without-call", "/input/0")
def a_result_is_sent_for_a_call_that_the_server_ran():
    agent = Agent("openai-responses")
    agent.extra = {"conversation": "conv_1"}
    agent.say("Search.").reply("Found it.")
    agent.history = [{"type": "function_call_output", "call_id": "mcp_77", "output": "x"}]
    return [agent.say("More.").refuse(400, "No tool call found for function call output with call_id mcp_77.")]


@case("malformed-request", "/messages/2/content/0")
def a_failed_tool_s_result_is_empty():
    agent = Agent("anthropic").say("Look.").reply(calls=[("look", "a")], result="")
    return [
        agent.refuse(400, "The content field at messages.2.content.0.toolResult cannot be empty when status is error.")
    ]


@case("history-lost", "/messages/2/content")
def only_the_prose_of_a_turn_with_tools_is_kept():
    agent = (
        Agent().say("Light on.").reply(calls=[("look", "lamp")]).reply("The light in the hall is now on, as you asked.")
    )
    del agent.history[1:3]
    return [agent.say("And off.").reply("The light in the hall is off.")]


@case("tool-markup")
def a_call_in_a_new_model_s_markup_is_content():
    return [turn({"content": '<|tool_call>call:tide{ports: "x"}<tool_call|>'}, tools=TOOLS)]


@case("unknown-tool")
def a_tool_s_name_is_made_up():
    return [turn(call("get_tide", {"ports": []}), finish="tool_calls", tools=TOOLS)]


@case("history-lost", "/messages/2/content")
def the_reply_never_reaches_the_history():
    agent = Agent().say("Pick a tree.").reply("An oak.")
    agent.history.pop()
    return [agent.say("Why that one?").reply("Which one?")]


@case("no-answer")
def the_model_only_thinks():
    return [turn({"reasoning_content": "I have a tool for this. Let me call it."}, tools=TOOLS)]


@case("cache-miss")
def no_cache_marker_is_ever_set():
    return counted("anthropic", *(marked(12_000 + 50 * n, 0, 0) for n in range(5)))


@case("cache-miss")
def the_cache_marker_never_moves():
    return counted("anthropic", marked(10, 0, 3000), *(marked(9000 * n, 3000, 0) for n in range(1, 6)))


@case("cache-miss")
def the_server_does_not_credit_an_unchanged_prefix():
    return counted("openai-chat", *(cached(50_000 + 50 * n, 2048 * bool(n)) for n in range(5)))


@case("malformed-request", "/contents/3/parts/0")
def results_of_parallel_calls_come_in_separate_messages():
    agent = Agent("gemini").say("Read both.").reply(calls=[("look", "a"), ("look", "b")])
    agent.history[2:] = [{"role": "user", "parts": [part]} for part in agent.history[2]["parts"]]
    return [agent.refuse(400, "The number of function response parts must equal the number of function call parts.")]


@case("cut-by-limit", "/max_tokens")
def empty_deltas_go_on_until_the_limit():
    usage = {"prompt_tokens": 9, "completion_tokens": 500}
    return [turn({"content": "At noon."}, *[{"content": ""}] * 50, finish="length", usage=usage, max_tokens=500)]


@case("schema-mismatch", "/tools/0")
def a_parser_drops_a_call_s_arguments():
    return [turn(call("tide", {"ports": []}), call("tide", {}, 1), finish="tool_calls", tools=TOOLS)]


@case("cache-miss", "/messages/0/content")
def a_clock_starts_the_system_prompt():
    def wind(agent, number):
        agent.system = f"It is 12:0{number}. {LONG}"

    return counted("openai-chat", cached(3000, 0), cached(3020, 0), cached(3040, 0), between=wind)


@case("cache-miss", "/tools/0")
def tools_come_in_another_order():
    def shuffle(agent, number):
        agent.tools = ["look", "dig"][:: (-1) ** number]

    return counted("anthropic", marked(5, 0, 3000), marked(5, 0, 3020), between=shuffle)


@case("prompt-truncated", "/messages/0/content")
def the_server_counts_a_fraction_of_the_prompt():
    return counted("openai-chat", {"prompt_tokens": 512})


@case("context-overflow", "/messages/3")
def one_result_fills_the_context():
    agent = Agent().say("Read it.").reply(calls=[("look", "a")], result=LONG)
    return [agent.refuse(400, "This model's maximum context length is 2048 tokens.")]


@case("refused-change", "/temperature")
def a_new_parameter_is_refused():
    agent = Agent().say("One?").reply("An oak.").say("Two?")
    agent.extra = {"temperature": 3}
    return [agent.refuse(400, "Bad request.")]


@case("field-changed", "/messages/2/tool_calls/0/index")
def a_field_of_the_stream_is_left_in():
    agent = Agent().say("Look.").reply(calls=[("look", "a")])
    agent.history[1]["tool_calls"][0]["index"] = 0
    return [agent.refuse(422, "messages.2.tool_calls.0.index: Extra inputs are not permitted")]


@case("history-lost", "/messages/1/content/0")
def signed_thinking_is_left_out():
    agent = Agent("anthropic").say("Look.").reply(thinking="Hm.", calls=[("look", "a")])
    del agent.history[1]["content"][0]
    return [agent.refuse(400, "messages.1.content.0.type: Expected `thinking`, but found `tool_use`.")]


@case("malformed-request", "/messages/2/content")
def a_template_wants_roles_to_alternate():
    return [Agent().say("One?").say("Two?").refuse(500, "Conversation roles must alternate user/assistant")]


@case("stale-reference", "/previous_response_id")
def an_unstored_reply_is_continued():
    agent = Agent("openai-responses")
    agent.extra = {"store": False}
    reply = json.loads(agent.say("One?").reply("An oak.").turns[0]["chunks"][0].split(b"data: ")[1])["response"]["id"]
    agent.history, agent.extra = [], {"previous_response_id": reply}
    return [agent.say("Two?").refuse(400, f"Previous response with id '{reply}' not found.")]


@case("garbled-content", "/messages/3")
def a_result_is_not_awaited():
    return [Agent().say("Look.").reply(calls=[("look", "a")], result="[object Promise]").reply("Hm.")]


@case("call-loop")
def two_calls_take_turns():
    agent = Agent().say("Look.")
    for number in range(8):
        agent.reply(calls=[("look", "ab"[number % 2])])
    return [agent]


@case("call-loop")
def a_tool_keeps_failing():
    agent = Agent().say("Look.")
    for number in range(4):
        agent.reply(calls=[("look", f"file {number}")], result="Error: no such file")
    return [agent]


@case("text-loop")
def a_sentence_repeats_until_the_limit():
    return [turn({"content": "Well. "}, *[{"content": "Mind the tide table. "}] * 30, finish="length", max_tokens=150)]


@case("control-token")
def an_end_of_turn_token_is_text():
    return [turn({"content": "At noon.<|im_"}, {"content": "end|>"})]


@case("no-answer", "/max_tokens")
def reasoning_uses_the_whole_limit():
    return [turn({"reasoning_content": "First I"}, finish="length", max_tokens=2)]


@case("schema-mismatch", "/response_format/type")
def json_comes_in_a_fence():
    return [turn({"content": "```json\n{}\n```"}, response_format={"type": "json_object"})]


@case("request-ignored", "/tool_choice")
def a_forced_call_is_not_made():
    return [turn({"content": "At noon."}, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "tide"}})]


@case("request-ignored", "/stream_options/include_usage")
def usage_is_asked_for_in_vain():
    return [turn({"content": "At noon."}, stream_options={"include_usage": True})]


@case("futile-retry")
def a_refused_request_is_sent_three_times():
    return [Agent().say("One?").refuse(401).refuse(401).refuse(401)]


def causes(records):
    with timeline_of(records) as timeline:
        reports = Checker(timeline).reports(timeline.last)
    serious = [each for each in reports if each.severity != "note" and each.code != "http-error"]
    return [(each.code, each.blame and each.blame.pointer) for each in serious]


@pytest.mark.parametrize(("make", "code", "pointer"), CASES)
def test_the_cause_is_named_once(make, code, pointer):
    assert causes(one_by_one(*make())) == [(code, pointer)]


def test_a_request_that_timed_out_and_was_sent_again_is_paid_twice():
    sent = turn({"content": "At noon."})
    first = exchange([], body=sent["body"], step=15_000_000, how="client-closed")
    assert causes([*first, *exchange(**sent, stream=1, start=31_000_000)]) == [("paid-twice", None)]


def test_a_refusal_about_something_else_does_not_blame_the_history():
    agent = Agent().say("Look.").reply(calls=[("look", "a")])
    agent.history[1]["content"], agent.extra = "", {"top_k": 1, "seed": 2}
    assert causes(one_by_one(agent.refuse(400, "Unknown parameter: 'top_k'."))) == [("refused-change", "/top_k")]


def test_a_cache_that_works_and_a_reply_at_its_own_limit_are_quiet():
    assert causes(one_by_one(*counted("openai-chat", cached(3000, 0), cached(3020, 2944), cached(3040, 2944)))) == []
    assert causes(one_by_one(turn({"content": "At"}, finish="length", max_tokens=2))) == []


def test_a_schema_is_never_fetched_and_never_takes_long():
    assert Schema({"$ref": "http://127.0.0.1:9/schema"}).mismatch(1) == ""
    levels = {f"a{n}": {"anyOf": [{"$ref": f"#/$defs/a{n + 1}"}] * 2} for n in range(60)} | {"a60": {"type": "string"}}
    assert Schema({"$ref": "#/$defs/a0", "$defs": levels}).mismatch(1) == ""
    assert "is not of type" in Schema({"$ref": "#/$defs/a60", "$defs": levels}).mismatch(1)
    assert Schema({"type": "STRING", "nullable": True}).mismatch(None) == ""
    Schema({"pattern": "(?=a)(a+)+$"}).mismatch("a" * 60 + "b")


@pytest.mark.parametrize(("count", "expected"), [(2, [("paid-twice", None)]), (3, [])])
def test_a_request_sent_twice_at_once_is_paid_twice_but_three_are_samples(count, expected):
    sent = [exchange(**turn({"content": "At noon."}), stream=number, start=number) for number in range(count)]
    assert causes(sorted((record for each in sent for record in each), key=lambda record: record.t)) == expected


def test_one_failed_tool_is_a_note():
    agent = Agent().say("Look.").reply(calls=[("look", "a")], result="An error occurred: no such file").reply("Sorry.")
    with timeline_of(one_by_one(agent)) as timeline:
        assert [(each.code, each.severity) for each in Checker(timeline).reports(timeline.last)] == [
            ("tool-failed", "note")
        ]
