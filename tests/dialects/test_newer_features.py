"""Newer features of the APIs. Where an SDK has a type for an input, the input is checked against it."""

import json
from typing import get_args

import pytest
from anthropic.types.beta import BetaMessage, BetaMessageThreadParam, BetaStopReason, BetaToolResultBlockParam
from mcp_types import SubscriptionsAcknowledgedNotification
from openai.types.responses import ResponseOutputItem, ResponseStreamEvent
from openai.types.responses.response import IncompleteDetails
from pydantic import TypeAdapter

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.facts import Finding
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.dialects.vendors import smallest_cached_prompt
from ratatoskr.timeline.context import context_view
from ratatoskr.timeline.sent_back import reply_messages
from tests.agents import one_by_one
from tests.support import sse, timeline_of, view_of

TOOLS = [{"name": "tide", "input_schema": {"type": "object"}}]
QUESTION = {"role": "user", "content": "When is low tide?"}


def read(*turns):
    """Each turn's view, and the codes of the findings that are more than notes."""
    with timeline_of(one_by_one(*turns)) as timeline:
        reports = Checker(timeline).reports(timeline.last)
        views = [turn.view(timeline.last) for turn in timeline.turns]
        return views, [report.code for report in reports if report.severity != "note"]


def posted(path, body, reply, **options):
    chunks = [json.dumps(reply).encode()]
    return {
        "url": f"http://api.test{path}",
        "body": body,
        "chunks": chunks,
        "content_type": "application/json",
        **options,
    }


def valid(kind, value):
    TypeAdapter(kind).validate_python(value)
    return value


def text(words):
    return {"type": "text", "text": words}


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "tide", "input": {}}


def result(call_id, content, **more):
    block = {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}
    return {"role": "user", "content": [valid(BetaToolResultBlockParam, block)]}


def said(*content):
    return {"role": "assistant", "content": list(content)}


def claude(messages, *content, name="msg_1", model="claude-opus-5", usage=(), **asked):
    reply = said(*content) | {"id": name, "type": "message", "model": model}
    reply["stop_reason"] = "tool_use" if content[-1]["type"] == "tool_use" else "end_turn"
    reply["usage"] = {"input_tokens": 30, "output_tokens": 9, **dict(usage)}
    return posted("/v1/messages", {"model": model, "messages": messages, **asked}, valid(BetaMessage, reply))


def test_a_message_thread_keeps_its_history_its_tools_and_its_system_text():
    first = claude([QUESTION], use("a"), tools=TOOLS, system="Be brief.", thread={"type": "create"})
    thread = valid(BetaMessageThreadParam, {"type": "continue", "previous_message_id": "msg_1"})
    views, codes = read(first, claude([result("a", "Noon.")], use("b"), name="msg_2", thread=thread))
    assert (views[1].parent, views[0].tool_calls[0].result, codes) == (0, "Noon.", [])
    assert read(first, claude([QUESTION], text("Noon."), name="msg_2", thread=thread))[1] == ["tool-without-result"]


@pytest.mark.parametrize(("status", "failed"), [("completed", False), ("failed", True)])
def test_a_running_result_keeps_its_call_open(status, failed):
    running = [QUESTION, said(use("a")), result("a", "Looking.", status="running")]
    ended = [*running, said(text("One moment.")), result("a", "Noon.", status=status)]
    turns = [
        claude([QUESTION], use("a"), tools=TOOLS),
        claude(running, text("One moment."), tools=TOOLS),
        claude(ended, text("I see."), tools=TOOLS),
    ]
    views, codes = read(*turns)
    assert (views[0].tool_calls[0].result, views[0].tool_calls[0].failed, codes) == ("Noon.", failed, [])
    again = claude([*ended, said(text("I see.")), result("a", "Dusk.")], text("Oh."), tools=TOOLS)
    assert read(*turns, again)[1] == ["result-without-call"]


def test_a_fallback_takes_back_the_thinking_and_the_calls_before_it():
    models = {"from": {"model": "claude-fable-5"}, "to": {"model": "claude-opus-5"}}
    fallback = {"type": "fallback", "trigger": {"type": "refusal"}, **models}
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}
    first = claude([QUESTION], thinking, text("Well."), use("a"), fallback, use("b"), tools=TOOLS)
    faithful = said(text("Well."), fallback, use("b"))
    views, codes = read(first, claude([QUESTION, faithful, result("b", "Noon.")], text("Noon."), tools=TOOLS))
    assert (views[0].text, views[0].thinking, [call.id for call in views[0].tool_calls]) == ("Well.", "", ["b"])
    assert codes == []
    with timeline_of(one_by_one(first)) as timeline:
        assert reply_messages(timeline, timeline.turns[0], timeline.last)[0] == faithful


@pytest.mark.parametrize(("model", "codes"), [("claude-haiku-4-5", []), ("claude-sonnet-4-5", ["cache-miss"])])
def test_a_prompt_that_is_too_short_to_cache_is_no_miss(model, codes):
    history, turns = [], []
    for number in range(9):
        history = [*history, {"role": "user", "content": f"Tide {number}?"}]
        usage = {"input_tokens": 3000 + number, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
        turns.append(claude(history, text(f"At {number}."), model=model, usage=usage))
        history = [*history, said(text(f"At {number}."))]
    assert read(*turns)[1] == codes


@pytest.mark.parametrize(
    ("model", "size"),
    [
        ("us.anthropic.claude-opus-4-5-20251101-v1:0", 4096),
        ("anthropic/claude-opus-4.7", 2048),
        ("claude-3-5-haiku-latest", 2048),
        ("claude-opus-4-20250514", 1024),
        ("claude-opus-5", 512),
        ("gpt-5", 1024),
    ],
)
def test_each_model_has_its_smallest_cached_prompt(model, size):
    assert smallest_cached_prompt(model) == size


def answer(words):
    content = [{"type": "output_text", "text": words, "annotations": []}]
    return {
        "type": "message",
        "id": f"msg_{len(words)}",
        "role": "assistant",
        "status": "completed",
        "content": content,
    }


def responded(items, *output, name="resp_1", **asked):
    output = [valid(ResponseOutputItem, item) for item in output]
    reply = {"id": name, "object": "response", "status": "completed", "output": output}
    return posted("/v1/responses", {"model": "m", "input": items, **asked}, reply)


@pytest.mark.parametrize("is_chained", [False, True])
def test_an_async_call_may_be_answered_in_any_later_request(is_chained):
    call = {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "tide", "arguments": "{}", "async": True}
    steps = [
        (QUESTION, call),
        ({"role": "user", "content": "Still there?"}, answer("Yes.")),
        ({"type": "function_call_output", "call_id": "a", "output": "Noon."}, answer("At noon.")),
    ]
    history, turns, asked = [], [], {"tools": [{"type": "function", "name": "tide", "async": True}]}
    for number, (item, output) in enumerate(steps):
        turns.append(responded([*history, item], output, name=f"resp_{number}", **asked))
        if is_chained:
            asked["previous_response_id"] = f"resp_{number}"
        else:
            history += [item, output]
    views, codes = read(*turns)
    assert (views[0].tool_calls[0].result, codes) == ("Noon.", [])


SHELL = {"environment": {"type": "container_reference", "container_id": "c"}, "action": {"commands": ["date"]}}
PRINTED = [{"stdout": "Noon", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]


@pytest.mark.parametrize(
    ("call", "output"),
    [
        ({"type": "clock_call"}, {"type": "clock_call_output", "output": "12:00"}),
        ({"type": "program", "code": "1", "fingerprint": "f"}, {"type": "program_output", "result": "1"}),
        ({"type": "shell_call", **SHELL}, {"type": "shell_call_output", "output": PRINTED}),
    ],
)
def test_the_output_of_a_hosted_tool_goes_back_with_the_reply(call, output):
    shared = {"call_id": "a", "status": "completed"}
    reply = [call | shared | {"id": "c_1"}, output | shared | {"id": "o_1"}, answer("Noon.")]
    later = responded([QUESTION, *reply, {"role": "user", "content": "Thanks."}], answer("Welcome."), name="resp_2")
    views, codes = read(responded([QUESTION], *reply), later)
    assert (len(views[0].vendor_tool_calls), views[1].parent, codes) == (1, 0, [])


def test_a_request_that_only_warms_the_cache_needs_no_answer():
    warming = responded([QUESTION], prompt_cache_options={"prewarm": True})
    assert read(warming, responded([QUESTION], answer("Noon."), name="resp_2"))[1] == []
    assert read(responded([QUESTION]))[1] != []


def test_a_reply_may_be_sent_back_as_references():
    history, turns = [QUESTION], []
    for words in ("Noon.", "At dusk.", "At midnight."):
        turns.append(responded(history, answer(words), name=f"resp_{words}"))
        history = [*history, {"type": "item_reference", "id": answer(words)["id"]}, {"role": "user", "content": "And?"}]
    with timeline_of(one_by_one(*turns)) as timeline:
        elements = context_view(timeline, timeline.turns[2]).elements
    origins = [(element.state, element.origin.turn) for element in elements]
    assert origins == [("kept", 0), ("kept", 0), ("kept", 1), ("kept", 1), ("new", 2)]


def test_every_event_and_finish_reason_in_the_sdks_is_known():
    events = [
        get_args(event.model_fields["type"].annotation)[0] for event in get_args(get_args(ResponseStreamEvent)[0])
    ]
    assert len(events) > 50
    for kind in events:
        facts = DIALECTS["openai-responses"].reader(None).event("", {"type": kind})
        assert [fact for fact in facts if isinstance(fact, Finding) and fact.code == "unknown-event"] == []
    incomplete = get_args(get_args(IncompleteDetails.model_fields["reason"].annotation)[0])
    reasons = [*get_args(BetaStopReason), *incomplete]
    assert [reason for reason in reasons if finish_meaning(reason).kind == "unknown"] == []


def rpc(number, method, reply, **options):
    envelope = {"jsonrpc": "2.0", "id": number}
    return posted("/mcp", envelope | {"method": method}, envelope | reply, **options)


@pytest.mark.parametrize("status", [200, 400, 404])
def test_a_refused_discovery_is_a_fault_only_if_the_client_gives_up(status):
    refused = rpc(1, "server/discover", {"error": {"code": -32601, "message": "Unknown."}}, status=status)
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": {"name": "s", "version": "1"}}
    views, codes = read(refused, rpc(2, "initialize", {"result": hello}))
    assert (views[0].status, views[0].finish_reason, codes) == ("done", "declined", [])
    assert read(refused)[1] == ["error-in-stream" if status == 200 else "http-error"]
    assert read(refused | {"status": 401})[1] == ["http-error"]


@pytest.mark.parametrize("how", ["complete", "client-closed"])
def test_a_subscription_is_owed_no_response_and_may_be_silent(how):
    params = {"notifications": {"toolsListChanged": True}, "_meta": {"io.modelcontextprotocol/subscriptionId": 1}}
    taken = {"method": "notifications/subscriptions/acknowledged", "params": params}
    news = [valid(SubscriptionsAcknowledgedNotification, taken), {"method": "notifications/tools/list_changed"}]
    body = {"jsonrpc": "2.0", "id": 1, "method": "subscriptions/listen", "params": params}
    chunks = [sse({"jsonrpc": "2.0", **message}) for message in news]
    views, codes = read({"chunks": chunks, "body": body, "how": how, "step": 60_000_000})
    assert (views[0].status, views[0].events, codes) == ("done", 2, [])


def ag_ui(*events):
    run = {"threadId": "t", "runId": "r"}
    return view_of([sse(event) for event in ({"type": "RUN_STARTED", **run}, *events, {"type": "RUN_FINISHED", **run})])


def test_each_sub_agent_s_chunks_go_on_with_its_own_call():
    def chunk(agent, delta, **call):
        return {"type": "TOOL_CALL_CHUNK", "subagentRunId": agent, "delta": delta, **call}

    starts = [chunk(name, '{"port":', toolCallId=name, toolCallName="tide") for name in "ab"]
    view = ag_ui(*starts, chunk("a", "1}"), chunk("b", "2}"))
    assert [call.arguments for call in view.tool_calls] == [{"port": 1}, {"port": 2}]


def test_a_reply_may_come_only_as_a_snapshot():
    roles = {"Hello.": "assistant", "When?": "user", "Noon.": "assistant"}
    messages = [{"id": words, "role": role, "content": words} for words, role in roles.items()]
    assert ag_ui({"type": "MESSAGES_SNAPSHOT", "messages": messages}).text == "Noon."


def test_an_ai_sdk_tool_may_take_plain_text():
    events = [
        {"type": "tool-input-start", "toolName": "shell", "inputEncoding": "text"},
        {"type": "tool-input-delta", "inputTextDelta": "ls -l"},
        {"type": "tool-input-available", "toolName": "shell", "input": "ls -l"},
    ]
    chunks = [*(sse(event | {"toolCallId": "a"}) for event in events), sse({"type": "finish"}), sse("[DONE]")]
    views, codes = read({"chunks": chunks})
    assert (views[0].tool_calls[0].arguments, codes) == ("ls -l", [])
