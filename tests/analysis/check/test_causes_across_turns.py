"""More runs that went wrong: refusals that no rule knows, sessions, costs, loops and answers that are none."""

import json

import pytest

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.core.pointer import edited
from ratatoskr.dialects.elements import Section
from tests.agents import Agent, one_by_one
from tests.analysis.check.test_runs_gone_wrong import LONG, TOOLS, cached, call, causes, counted, marked, turn
from tests.support import sse, timeline_of

CASES, QUIET = [], []
QUESTION = "When is high tide at Gull Point on Saturday morning?"


def case(code, pointer=None):
    return lambda make: CASES.append(pytest.param(make, code, pointer, id=make.__name__))


def quiet(make):
    QUIET.append(pytest.param(make, id=make.__name__))


def looking(dialect="openai-chat", **options):
    return Agent(dialect).say("Look.").reply(calls=[("look", "north"), ("look", "south")], **options)


def chained(*inputs, error=""):
    """Responses that each name the one before, and count these inputs."""
    agent = Agent("openai-responses")
    for count in inputs:
        agent.say("And then?").reply("An oak.", usage=(count, 5))
        created = json.loads(agent.turns[-1]["chunks"][0].split(b"data: ")[1])
        agent.history, agent.extra = [], {"previous_response_id": created["response"]["id"]}
    return [agent.say("Why?").refuse(400, error) if error else agent]


def rpc(number, method, params, *answers):
    chunks = [sse({"jsonrpc": "2.0", "id": number, **answer}) for answer in answers]
    body = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
    return {"chunks": chunks, "body": body, "url": "http://127.0.0.1:8000/rpc"}


def task(number, state, text="Which port?", **ids):
    def message(role, said):
        return {"kind": "message", "role": role, "messageId": f"{role}{number}", "parts": [{"text": said}]}

    status = {"state": state} | ({"message": message("agent", text)} if text else {})
    update = {"kind": "status-update", "taskId": ids.get("taskId", f"task-{number}"), "contextId": "c", "final": True}
    answer = {"result": update | {"status": status}} if state else {"error": {"code": -32602, "message": text}}
    return rpc(number, "message/stream", {"message": message("user", f"Tide {number}?") | ids}, answer)


def tool_call(name, arguments, **answer):
    listed = {"tools": [{"name": "tide", "inputSchema": TOOLS[0]["function"]["parameters"]}]}
    params = {"name": name, "arguments": arguments}
    return [rpc(0, "tools/list", {}, {"result": listed}), rpc(1, "tools/call", params, answer)]


def ui_run(*events, messages=()):
    run = {"threadId": "t", "runId": "r"}
    chunks = map(sse, [{"type": "RUN_STARTED", **run}, *events, {"type": "RUN_FINISHED", **run}])
    asked = [*messages, {"id": "u", "role": "user", "content": QUESTION}]
    return [{"chunks": list(chunks), "body": run | {"messages": asked}, "url": "http://127.0.0.1:8000/agent"}]


@case("refused-part", "/top_k")
def the_first_request_has_a_parameter_that_is_refused():
    agent = Agent().say("One?")
    agent.extra = {"top_k": 1}
    return [agent.refuse(400, "Unsupported parameter: 'top_k'.")]


@case("refused-change", "")
def a_header_is_lost_on_the_second_request():
    agent = Agent("anthropic").say("One?").reply("An oak.").say("Two?").refuse(400, "The prompt is too long.")
    agent.turns[0]["headers"] = [("anthropic-beta", "long-context")]
    return [agent]


@case("refused-change", "")
def the_key_is_lost_on_the_second_request():
    agent = Agent().say("One?").reply("An oak.").say("Two?").refuse(401)
    agent.turns[0]["headers"] = [("Authorization", "Bearer x")]
    return [agent]


@quiet
def a_key_that_is_refused_is_not_blamed_on_another_header():
    agent = Agent().say("One?").reply("An oak.").say("Two?").refuse(401)
    agent.turns[0]["headers"], agent.turns[1]["headers"] = [("x-turn", "1")], [("x-turn", "2")]
    return [agent]


@case("refused-change", "/messages/3/content")
def a_result_is_an_object_where_text_is_wanted():
    agent = looking("ollama")
    agent.history[2]["content"] = {"depth": 3}
    return [agent.refuse(400, "cannot unmarshal object into field ChatRequest.messages.content of type string")]


@case("malformed-request", "/messages/3/tool_calls/0")
def each_call_of_a_reply_gets_a_message_of_its_own():
    agent = looking()
    agent.history[1:2] = [agent.history[1] | {"tool_calls": [each]} for each in agent.history[1]["tool_calls"]]
    return [agent.refuse(400, "An assistant message with 'tool_calls' must be followed by tool messages.")]


@case("history-lost", "/tools/0")
def the_tools_are_left_out_of_a_history_that_uses_them():
    agent = looking("anthropic")
    agent.tools = []
    return [agent.refuse(400, "Tools must be defined when using toolUse and toolResult blocks.")]


@case("stale-reference", "/previous_response_id")
def the_server_forgets_a_reply():
    return chained(10, error="Previous response not found.")


@case("prompt-truncated")
def the_server_drops_the_input_of_the_reply_that_is_named():
    return chained(3000, 40)


@case("prompt-truncated")
def the_count_stays_at_the_size_of_the_window():
    def grow(agent, number):
        agent.system = "Be brief."
        agent.say(LONG[: 4000 - number])

    return counted("openai-chat", {"prompt_tokens": 2047}, {"prompt_tokens": 2048}, between=grow)


@case("pause-ignored", "/messages/2/content")
def a_paused_reply_is_taken_for_an_answer():
    agent = Agent("anthropic").say("Search.").reply("I will search.")
    agent.turns[0]["chunks"] = [each.replace(b"end_turn", b"pause_turn") for each in agent.turns[0]["chunks"]]
    return [agent.say("Thanks.").reply("Gladly.")]


@case("pause-ignored", "/params/message")
def the_answer_to_a_task_s_question_starts_another_task():
    return [task(0, "input-required"), task(1, "completed", contextId="c")]


@quiet
def a_task_s_question_is_answered():
    return [task(0, "input-required"), task(1, "completed", contextId="c", taskId="task-0")]


@case("no-answer")
def a_task_is_completed_with_nothing():
    return [task(0, "completed", "")]


@case("no-answer")
def an_agent_s_run_is_empty():
    return ui_run()


@quiet
def an_agent_answers_with_state_alone():
    return ui_run({"type": "STATE_SNAPSHOT", "snapshot": {"tide": 3}})


@case("doubled-start")
def a_message_has_the_id_of_an_earlier_one():
    events = [
        {"type": f"TEXT_MESSAGE_{stage}", "messageId": "a", "delta": "Hi"} for stage in ("START", "CONTENT", "END")
    ]
    return ui_run(*events, messages=[{"id": "a", "role": "assistant", "content": "Hello."}])


@case("schema-mismatch", "/params")
def a_tool_s_server_is_sent_arguments_that_it_did_not_list():
    return tool_call("tide", {"ports": "Oban"}, result={"content": [], "isError": True})


@quiet
def a_tool_s_server_coerces_an_argument():
    return tool_call("tide", {"ports": "Oban"}, result={"content": []})


@case("garbled-content", "/messages/3")
def two_results_are_swapped():
    agent = looking()
    agent.history[2]["content"], agent.history[3]["content"] = "south: calm", "north: rough"
    return [agent.reply("Go north.")]


@case("history-doubled", "/messages/3/content")
def the_system_prompt_is_added_on_every_turn():
    agent = Agent(system=LONG[:90]).say("One?").reply("An oak.")
    agent.history.append({"role": "system", "content": agent.system})
    return [agent.say("Two?").reply("An elm.")]


@case("history-doubled", "/system")
def the_system_prompt_is_added_to_itself():
    agent = Agent("anthropic", system=QUESTION).say("One?").reply("An oak.")
    agent.system *= 2
    return [agent.say("Two?").reply("An elm.")]


@case("history-lost", "/messages/1/content/0")
def a_model_that_needs_its_thinking_does_not_get_it():
    agent = Agent("anthropic")
    agent.extra = {"model": "claude-elm"}
    del agent.say("Look.").reply(thinking="Hm.", calls=[("look", "a")]).history[1]["content"][0]
    return [agent.reply("Fine.")]


@case("cache-miss", "/system/0")
def the_cache_marker_is_lost():
    def mark(agent, number):
        agent.system = [{"type": "text", "text": LONG} | ({} if number else {"cache_control": {"type": "ephemeral"}})]

    return counted("anthropic", marked(5, 0, 3000), marked(3020, 0, 0), between=mark)


def first_question_edited(total, kept):
    def edit(agent, number):
        agent.history[:1] = [{"role": "user", "content": LONG[: kept if number else None] + "It rains." * (number < 1)}]

    return counted("openai-chat", cached(6000, 0), cached(total, 0), between=edit)


case("cache-miss", "/messages/1/content")(lambda: first_question_edited(6010, None))
quiet(lambda: first_question_edited(3000, 99))


@case("cache-miss", "/messages/0/content")
def a_clock_keeps_conversations_from_sharing_their_instructions():
    def start(minute):
        def between(agent, number):
            agent.say(f"Port {minute}?").system = f"It is 12:0{minute}. {LONG}"

        return counted("openai-chat", cached(3000, 0), between=between)

    return [*start(1), *start(2), *start(3)]


@case("session-changed", "")
def the_session_header_is_made_anew_for_each_request():
    agent = Agent().say("One?").reply("An oak.").say("Two?").reply("An elm.").say("Three?").reply("An ash.")
    for number, each in enumerate(agent.turns):
        each["headers"] = [("Session-Id", str(number))]
    return [agent]


@case("field-changed", "")
def the_server_asks_for_a_field_of_its_own_reply():
    agent = looking("anthropic")
    held = b'"container": {"id": "box"}, "stop_reason": "tool_use"'
    agent.turns[0]["chunks"] = [each.replace(b'"stop_reason": "tool_use"', held) for each in agent.turns[0]["chunks"]]
    return [agent.refuse(400, "container_id is required while code is running.")]


@case("history-altered", "/messages/2/tool_calls/0")
def an_older_call_s_arguments_are_cut_in_storage():
    agent = looking().reply("Calm.")
    agent.history[1]["tool_calls"][0]["function"]["arguments"] = '{"input": "no'
    return [agent.say("Again?").reply("Still calm.")]


@quiet
def a_reply_is_joined_to_the_start_that_it_was_given():
    agent = Agent("anthropic").say(QUESTION)
    agent.history.append({"role": "assistant", "content": "High tide at Gull Point on Saturday morning is"})
    agent.reply(" at noon.")
    agent.history[1:] = [{"role": "assistant", "content": f"{agent.history[1]['content']} at noon."}]
    return [agent.say("And low?").reply("At six.")]


@case("field-changed", "/input/2/id")
def an_id_in_the_complaint_outweighs_a_word_that_is_also_a_parameter():
    agent = Agent("openai-responses")
    agent.extra = {"reasoning": {"effort": "low"}}
    agent.say(QUESTION).reply("At noon.", thinking="Let me look.").history[2] = {
        "role": "assistant",
        "content": "At one.",
    }
    return [agent.say("Sure?").refuse(400, f"Item '{agent.history[1]['id']}' of type 'reasoning' lacks its next item.")]


@case("usage-wrong")
def cached_tokens_are_counted_twice():
    return counted("anthropic", marked(3000, 0, 0), marked(3020, 2900, 0))


@case("call-loop")
def a_call_comes_round_with_a_new_time_in_each_result():
    agent = Agent().say("Look.")
    for number in range(4):
        agent.reply(calls=[("look", "a")], result=f"Calm at 12:0{number}")
    return [agent]


@quiet
def a_job_is_polled_while_it_advances():
    agent = Agent().say("Look.")
    for number in range(6):
        agent.reply(calls=[("look", "a")], result=f"{number}0% done")
    return [agent]


@case("call-loop", "/messages/2/tool_calls/0")
def only_the_latest_step_is_sent():
    agent = Agent().say("Look.").reply(calls=[("look", "a" * 40)], result="one").reply(calls=[("look", "b" * 40)])
    del agent.history[1:3]
    return [agent.reply(calls=[("look", "a" * 40)])]


@case("call-loop")
def the_call_is_never_added_to_the_history():
    return [turn(call("tide", {"ports": []}), finish="tool_calls", tools=TOOLS)] * 4


@case("text-loop")
def the_thinking_loops_before_the_answer():
    return [turn({"reasoning_content": QUESTION + " Wait, let me check." * 20}, {"content": "At noon."})]


@case("cut-by-limit", "/max_tokens")
def a_gateway_calls_the_limit_a_plain_stop():
    return [turn({"content": "It is at"}, usage={"prompt_tokens": 9, "completion_tokens": 64}, max_tokens=64)]


@case("misplaced-text")
def an_error_is_sent_as_the_answer():
    return [turn({"content": '{"error": {"message": "Overloaded"}}'})]


@case("misplaced-text")
def the_answer_starts_with_the_prompt():
    return [turn({"content": f"{QUESTION} It is at noon."}, messages=[{"role": "user", "content": QUESTION}])]


@case("misplaced-text")
def a_call_s_arguments_are_content_too():
    return [turn({"content": QUESTION}, call("tide", {"ports": [QUESTION]}), finish="tool_calls", tools=TOOLS)]


@quiet
def a_reply_that_a_limit_stopped_is_joined_to_more():
    agent = Agent().say(QUESTION).reply("High tide at Gull Point on Saturday morning is")
    agent.turns[0]["chunks"] = [chunk.replace(b'"stop"', b'"length"') for chunk in agent.turns[0]["chunks"]]
    agent.turns[0]["body"]["max_tokens"] = 5
    agent.history[1]["content"] += " at noon."
    return [agent.say("And low?").reply("At six.")]


@quiet
def an_old_result_is_cleared_at_the_price_of_the_cache():
    def clear(agent, number):
        if number == 0:
            agent.say("Read it.").reply(calls=[("look", "a")], result=LONG).turns.clear()
        else:
            agent.history[2]["content"] = "[cleared]"

    return counted("openai-chat", cached(6000, 0), cached(5000, 0), between=clear)


@quiet
def a_model_that_does_not_exist_is_not_a_faulty_part():
    return [Agent().say("One?").refuse(400, "Invalid value for 'model'.")]


@quiet
def a_tool_that_takes_free_text_is_not_blamed_for_a_refusal():
    agent = looking()
    agent.extra = {"tools": [{"type": "custom", "custom": {"name": "look", "format": {"type": "text"}}}]}
    agent.history[1]["tool_calls"][0]["function"]["arguments"] = "north, please"
    agent.turns.clear()
    return [agent.refuse(400, "Bad request.")]


@quiet
def a_tool_s_definition_is_not_an_object():
    agent = Agent("gemini").say("One?")
    agent.extra = {"tools": [{"googleSearch": True}]}
    return [agent.refuse(400, "Bad request.")]


@pytest.mark.parametrize(("make", "code", "pointer"), CASES)
def test_the_cause_is_named_once(make, code, pointer):
    assert causes(one_by_one(*make())) == [(code, pointer)]


@pytest.mark.parametrize("dialect", ["openai-chat", "openai-responses", "anthropic"])
@pytest.mark.parametrize("kept", [0, 1])
def test_a_missing_result_is_repaired_with_a_stand_in(dialect, kept):
    agent = looking(dialect)
    results = agent.history[-1]["content"] if dialect == "anthropic" else agent.history
    del results[kept - 2 :]
    agent.history = [each for each in agent.history if each.get("content") != []]
    agent.say("Well?").reply("Calm.")
    with timeline_of(one_by_one(agent)) as timeline:
        (report,) = Checker(timeline).reports(timeline.last)
    assert report.code == "tool-without-result"
    agent.turns[1]["body"] = edited(agent.turns[1]["body"], report.blame.repair)
    assert causes(one_by_one(agent)) == []


@pytest.mark.parametrize("make", QUIET)
def test_what_is_meant_or_unexplained_is_quiet(make):
    assert causes(one_by_one(*make())) == []


def findings_of(*turns):
    with timeline_of(one_by_one(*turns)) as timeline:
        return Checker(timeline).reports(timeline.last)


def test_arguments_that_never_parsed_may_be_mended_before_they_are_sent_back():
    agent = Agent().say("Look.").reply(calls=[("look", "north")])
    agent.turns[0]["chunks"] = [chunk.replace(b'north\\"}', b"north") for chunk in agent.turns[0]["chunks"]]
    found = [(finding.code, finding.severity) for finding in findings_of(agent.reply("Calm."))]
    assert found == [("broken-tool-arguments", "error"), ("history-altered", "note")]


def test_a_request_that_follows_a_broken_reply_is_still_checked():
    agent = Agent().say(QUESTION).reply("High tide at Gull Point on Saturday morning is")
    agent.turns[0]["chunks"][-2:] = [sse({"error": {"message": "The worker died."}})]
    agent.say("Go on.").reply("At noon.")
    del agent.turns[1]["body"]["messages"][0]
    assert [finding.code for finding in findings_of(agent)] == ["error-in-stream", "history-lost"]


def test_lost_instructions_are_put_back_with_the_object_that_held_them():
    agent = Agent("gemini").say(QUESTION).reply("At noon.").say("And low?").reply("At six.")
    del agent.turns[1]["body"]["systemInstruction"]
    (finding,) = findings_of(agent)
    assert finding.code == "history-lost"
    assert edited(agent.turns[1]["body"], finding.blame.repair)["systemInstruction"] == {
        "parts": [{"text": "Be brief."}]
    }


def test_calls_that_share_an_id_each_get_their_own_result():
    agent = looking()
    agent.turns[0]["chunks"] = [chunk.replace(b"call_2", b"call_1") for chunk in agent.turns[0]["chunks"]]
    agent.history = json.loads(json.dumps(agent.history).replace("call_2", "call_1"))
    agent.history[3]["content"] = "Error: no such place"
    with timeline_of(one_by_one(agent.reply("Go north."))) as timeline:
        assert [call.result for call in timeline.view()[0].tool_calls] == ["fine", "Error: no such place"]


def test_a_message_with_many_parts_is_not_read_again_for_each(monkeypatch):
    def reads_of(count):
        agent = Agent("anthropic").say("Look.").reply(calls=[("look", f"page {number}") for number in range(count)])
        reads.clear()
        findings_of(agent.refuse(400, "Bad request."))
        return len(reads)

    reads, elements_of = [], Section.elements_of
    monkeypatch.setattr(Section, "elements_of", lambda *arguments: reads.append(1) or elements_of(*arguments))
    assert 0 < reads_of(40) <= reads_of(20)


def test_a_tool_s_server_is_told_the_nearest_name_that_it_listed():
    (finding,) = findings_of(*tool_call("tides", {}, result={"content": [], "isError": True}))
    assert (finding.code, finding.evidence) == (
        "unknown-tool",
        '"tides" is not in the list of 1 tool; the closest name is tide',
    )


def test_a_turn_s_gravest_finding_comes_first():
    broken = turn({"content": "<think>"})
    del broken["chunks"][-2:]
    with timeline_of(one_by_one(broken, turn({"content": "<eos>"}))) as timeline:
        found = Checker(timeline).gravest_first(timeline.turns[0])
    assert [finding.code for finding in found] == ["no-terminal-event", "think-tags"]
