import json

import pytest
from msgspec.structs import replace

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.schemas import Schema
from ratatoskr.analysis.check.sources import source_of
from ratatoskr.core.records import Exit, Frame
from ratatoskr.dialects.fields import error_message
from ratatoskr.timeline.indexer import index
from tests.agents import Agent, one_by_one
from tests.analysis.check.support import opened, reply, saying
from tests.programs import SERVICE, around, fetch, inbound, numbered, through_gateway, turn_of
from tests.support import SSE, exchange, sse

TASK = "When is low tide at Gull Point on Saturday?"
CONTEXT = "The walker has a small child with her, and no car."
OAKS = {"query": "oak", "trees": [{"place": "Gull Point", "age": 90}]}
ANSWER = (
    "Low tide is at noon, and the causeway is dry for two hours on each side of it.\nTake boots, and start back by one."
)


def found(records, origin="synthetic"):
    with opened(records, origin) as reader:
        timeline = index(reader)
        return [one for one in Checker(timeline).reports(timeline.last) if one.severity != "note"]


def handed_over(records, **options):
    return [(one.code, one.case) for one in found(records, **options) if "hand" in one.code or "hidden" in one.code]


def calling(work, result, tool="look", given="oak"):
    agent = Agent(tools=[tool]).say("Go.").reply(calls=[(tool, given)], result=result).reply("Done.")
    return numbered(turn_of(agent.turns[0]), *work, turn_of(agent.turns[1]))


def rpc(method, params, result):
    body, answer = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}, {"jsonrpc": "2.0", "id": 1}
    return exchange([sse(answer | {"result": result})], url="http://tools/mcp", body=body)


def text(*blocks):
    return [{"type": "text", "text": block} for block in blocks]


@pytest.mark.parametrize(
    ("status", "body", "result", "code"),
    [
        (401, {}, "", "failure-hidden"),
        (500, {}, "No results found.", "failure-hidden"),
        (200, {"error": "quota"}, "[]", "failure-hidden"),
        (200, {"trees": [{"name": "oak", "age": 90}]}, "None", "lost-in-hand-over"),
        (401, {}, "The search failed.", None),
        (404, {}, "No such tree.", None),
        (200, {"query": "oak", "trees": []}, "[]", None),
        (200, {"trees": [{"name": "oak", "age": 90}]}, "One tree.", None),
        (200, OAKS, '{"query": "oak", "count": 0, "trees": []}', "lost-in-hand-over"),
        (200, OAKS, '{"query": "oak", "age": null}', "lost-in-hand-over"),
        (200, OAKS, '{"query": "oak"}', "lost-in-hand-over"),
        (200, OAKS, "No results found for oak.", "lost-in-hand-over"),
        (200, OAKS, '{"query": "oak", "is_protected": false}', None),
        (200, OAKS, '{"query": "oak", "saplings": 0}', None),
        (200, OAKS, "No diseases found.", None),
        (200, {"trees": []}, '{"query": "oak", "trees": []}', None),
        (200, {"trees": []}, "No results found.", None),
    ],
)
def test_a_tools_reply_into_its_result(status, body, result, code):
    assert handed_over(calling([fetch("/oak", status=status, reply=body)], result)) == ([(code, "")] if code else [])


def test_a_receipt_that_repeats_the_arguments_has_lost_nothing():
    felled = fetch("/fell", body={"tree": "oak"}, reply=OAKS)
    assert handed_over(calling([felled], '{"felled": "oak"}')) == []


def test_a_hidden_failure_leads_to_the_line_that_made_the_request():
    line = Frame(file="wood.py", line=7, function="look")
    with opened(calling([fetch("/oak", status=401, frames=[line])], "[]"), "synthetic") as reader:
        timeline = index(reader)
        lines = {one.code: source_of(timeline, one) for one in Checker(timeline).reports(timeline.last)}
    assert lines == {"failure-hidden": line, "request-failed": line}


@pytest.mark.parametrize(("relayed", "is_named"), [({}, True), ({"input": "oak"}, False)])
def test_a_calls_arguments_into_the_mcp_call(relayed, is_named):
    refusal = {"content": text("Error: no such tree"), "isError": True}
    served = rpc("tools/call", {"name": "look", "arguments": relayed}, refusal)
    assert handed_over(calling([served], "Error: no such tree")) == (
        [("lost-in-hand-over", "arguments")] if is_named else []
    )


@pytest.mark.parametrize(("prompt", "is_named"), [(TASK, True), (f"{TASK}\n\nBackground: {CONTEXT}", False)])
def test_a_calls_task_into_the_sub_agents_prompt(prompt, is_named):
    helper = Agent(system="You read tide tables.").say(prompt).reply(ANSWER)
    records = calling([turn_of(helper.turns[0])], ANSWER, "ask", {"task": TASK, "context": CONTEXT})
    assert handed_over(records) == ([("lost-in-hand-over", "task")] if is_named else [])


@pytest.mark.parametrize(
    ("given", "result", "code"),
    [
        ({"content": text("Found."), "structuredContent": {"age": 90, "place": "hill"}}, "Found.", "lost-in-hand-over"),
        ({"content": text("An oak.", "An elm.")}, "An oak.", "lost-in-hand-over"),
        ({"content": [{"type": "image", "data": "AA", "mimeType": "image/png"}]}, "", "lost-in-hand-over"),
        ({"content": text(ANSWER * 3)}, ANSWER, "changed-in-hand-over"),
        ({"content": text("Bodø")}, "BodÃ¸", "changed-in-hand-over"),
        ({"content": text("No such forest"), "isError": True}, "OK", "failure-hidden"),
        ({"content": text("No such forest"), "isError": True}, "No such forest", None),
        ({"content": text("Bodø\nis far.", "An elm.")}, json.dumps(text("Bodø\nis far.", "An elm.")), None),
        ({"content": text(ANSWER, TASK)}, "Saved to tides.txt.", None),
        ({"content": text("Found."), "structuredContent": {"age": 90, "place": "hill"}}, "90 years, hill", None),
    ],
)
def test_an_mcp_result_into_the_tools_result(given, result, code):
    served = rpc("tools/call", {"name": "look", "arguments": {"input": "oak"}}, given)
    assert handed_over(calling([served], result)) == ([(code, "tool server")] if code else [])


@pytest.mark.parametrize(
    ("offered", "listed", "code"),
    [
        (["look"], "input", None),
        (["mcp__wood__look"], "tree", "changed-in-hand-over"),
        ([], "input", "lost-in-hand-over"),
    ],
)
def test_a_listed_tool_into_the_request(offered, listed, code):
    tool = {"name": "look", "inputSchema": {"type": "object", "properties": {listed: {"type": "string"}}}}
    asked = turn_of(Agent(tools=offered).say("Go.").reply("Gone.").turns[0])
    assert handed_over(numbered(rpc("tools/list", {}, {"tools": [tool]}), asked)) == (
        [(code, "listing")] if code else []
    )


@pytest.mark.parametrize(
    ("fails", "result", "code"),
    [
        (True, "Task completed.", "failure-hidden"),
        (True, "The helper failed.", None),
        (False, "Task completed.", "lost-in-hand-over"),
        (False, f"The helper says: {ANSWER}", None),
    ],
)
def test_a_sub_agents_outcome_into_its_parent(fails, result, code):
    helper = Agent(system="You read tide tables.").say(TASK)
    work = [turn_of((helper.refuse(529) if fails else helper.reply(ANSWER)).turns[0])]
    assert handed_over(calling(work, result, "ask", TASK)) == ([(code, "sub-agent")] if code else [])


def sides(dialect="anthropic"):
    return Agent(host="127.0.0.1:4000").say("Go."), Agent(dialect, host="vendor").say("Go.")


@pytest.mark.parametrize("dialect", ["anthropic", "gemini", "ollama", "openai-responses"])
def test_a_gateway_that_only_translates_loses_nothing(dialect):
    outer, inner = (side.reply("Hm.", calls=[("look", "oak")]).reply(ANSWER).turns for side in sides(dialect))
    assert found(numbered(*map(through_gateway, outer, inner))) == []


def test_a_gateway_that_drops_the_system_text_is_named():
    outer, inner = sides()
    inner.system = ""
    (only,) = found(numbered(through_gateway(outer.reply("Hm.").turns[0], inner.reply("Hm.").turns[0])))
    assert (only.turn, only.case) == (1, "request")
    assert 'the system text "Be brief.", but the gateway' in only.evidence


def test_a_gateway_that_drops_a_call_or_a_failure_from_the_reply():
    outer, inner = sides()
    dropped = through_gateway(outer.reply("Hm.").turns[0], inner.reply("Hm.", calls=[("look", "oak")]).turns[0])
    assert handed_over(numbered(dropped)) == [("lost-in-hand-over", "reply")]
    hidden = through_gateway(outer.turns[0], sides()[1].refuse(503).turns[0])
    assert handed_over(numbered(hidden)) == [("failure-hidden", "reply")]


@pytest.mark.parametrize(("clients", "is_paired"), [(("app", "gateway"), True), (("app", "app"), False)])
def test_both_sides_in_one_capture_are_paired_by_time_and_content(clients, is_paired):
    outer, inner = sides()
    first = exchange(**outer.reply("Hm.").turns[0])
    second = exchange(**inner.reply("Hm.", calls=[("look", "oak")]).turns[0], stream=1, start=1000)
    first[-1] = replace(first[-1], t=9_000_000)
    for records, client in zip((first, second), clients, strict=True):
        records[0] = replace(records[0], headers=[("user-agent", client)])
    assert handed_over([*first, *second], origin="import") == ([("lost-in-hand-over", "reply")] if is_paired else [])


def test_a_tools_request_in_a_capture_needs_no_mark():
    records = calling([fetch("/oak", status=401, tool=False)], "")
    assert [one.code for one in found(records, origin="import")] == ["failure-hidden"]


@pytest.mark.parametrize(
    ("events", "code"),
    [
        ([{"delta": ANSWER[:9]}, {"delta": ANSWER[9:]}], None),
        ([{"label": "tides"}], None),
        (ANSWER.split(), "changed-in-hand-over"),
    ],
)
def test_a_reply_into_what_a_backend_streams(events, code):
    served = inbound("/chat", reply=b"".join(map(sse, events)), content_type=SSE)
    asked = turn_of(Agent().say(TASK).reply(ANSWER).turns[0], process=SERVICE)
    assert handed_over(numbered(around([served], asked))) == ([(code, "backend")] if code else [])


def test_a_backend_that_finishes_its_run_after_the_model_failed():
    served = reply("ag-ui", saying(), url="http://127.0.0.1:9000/agent", server_process=SERVICE)
    asked = turn_of(Agent().say(TASK).refuse(503).turns[0], process=SERVICE)
    assert handed_over(numbered(around([served], asked))) == [("failure-hidden", "backend")]


def test_a_history_that_lags_is_found_across_threads():
    first, second = Agent().say("I am Ada.").reply("Good day, Ada."), Agent().say("I sail.").reply("A fine pastime.")
    third = Agent()
    third.history = first.history + second.history
    (only,) = found(one_by_one(first, second, third.say("Who am I?").reply("Ada.")))
    assert (only.code, only.case, only.turn) == ("history-lost", "behind", 1)


def test_a_chain_that_quotes_a_reply_has_lost_nothing():
    assert found(one_by_one(Agent().say(TASK).reply(ANSWER), Agent().say(f"Shorten: {ANSWER}").reply("Noon."))) == []


@pytest.mark.parametrize(("tool", "codes"), [("look", ["run-unfinished"]), ("submit", [])])
def test_a_run_that_stops_while_the_model_still_calls(tool, codes):
    agent = Agent(tools=[tool]).say("Go.")
    for tree in ("oak", "elm", "ash", "yew"):
        agent.reply(calls=[(tool, tree)], result=tree)
    assert [one.code for one in found([*one_by_one(agent), Exit(9_000_000, 0)])] == codes
    assert found(one_by_one(agent)) == []


def test_a_missing_route_is_not_put_down_to_the_request():
    agent = Agent("openai-responses").say("Go.").reply("Gone.").say("Again.")
    del agent.history[1]["id"]
    agent.refuse(404, "Not Found").turns[1]["url"] += "/compact"
    (only,) = found(one_by_one(agent))
    assert only.evidence.endswith("Not Found (POST /v1/responses/compact)")


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "Upstream", "metadata": {"raw": '{"error": {"message": "No such tool."}}'}}},
        {"error": {"message": 'Upstream: {"type": "error", "error": {"message": "No such tool."}}'}},
    ],
)
def test_a_gateways_nested_error_is_unwrapped(body):
    assert error_message(body) == "Upstream: No such tool."


def test_a_missing_property_is_shown_with_what_is_in_its_place():
    schema = Schema({"required": ["age"]})
    assert schema.mismatch({"years": 9}).endswith('the object has only {"years": 9}')
    assert 'it is nested under "input"' in schema.mismatch({"input": {"age": 9}})
