"""A request that contradicts itself or its server, and tools and parameters that go wrong over time."""

import pytest

from ratatoskr.analysis.check.checker import Checker
from tests.agents import SCHEMA, Agent, one_by_one
from tests.analysis.check.support import check
from tests.analysis.check.test_runs_gone_wrong import LONG, cached, counted, marked
from tests.support import timeline_of

OLLAMA = "127.0.0.1:11434"
FORCED = {"type": "function", "function": {"name": "look"}}
JSON = {"response_format": {"type": "json_object"}}


def warnings(*agents):
    """The errors and warnings that nothing else explains."""
    found = check(one_by_one(*agents))
    return [finding for finding in found if finding.severity != "note" and finding.caused_by is None]


def only(*agents):
    (finding,) = warnings(*agents)
    return finding


def asked(system, tools=(), **extra):
    agent = Agent(system=system, tools=tools)
    agent.extra = extra
    return agent.say("Plan the repair.").reply("First, a survey.")


@pytest.mark.parametrize(
    ("system", "tools", "extra", "words"),
    [
        ("Save each plan with the save_plan tool.", [], {}, "the request has no tools"),
        ("Never guess: use web_search, and do not skip it.", ["dig"], {}, "web_search is not among"),
        ("Use the search tool for facts.", [], {}, "the request has no tools"),
        ("Always call `lookup` first.", ["look", "dig"], {}, "lookup"),
        ("Use the tool savePlan when you are done.", ["dig"], {}, "savePlan is not among the request's 1 tool"),
        ("Use the save_plan tool.", ["save_plans"], {}, "is called save_plans"),
        ("Use the save_plan tool.", ["save_plan"], {"tool_choice": "none"}, 'the tool choice is "none"'),
    ],
)
def test_a_prompt_asks_for_a_tool_that_cannot_be_called(system, tools, extra, words):
    finding = only(asked(system, tools, **extra))
    assert finding.code == "tool-unavailable"
    assert words in finding.evidence


def test_a_json_format_keeps_an_open_model_from_calling_its_tool():
    def answer(model):
        agent = Agent(system="Use the save_plan tool.", tools=["save_plan"])
        agent.extra = {"model": model, **JSON}
        return warnings(agent.say("Plan it.").reply("{}"))

    assert [finding.blame.pointer for finding in answer("qwen3")] == ["/response_format/type"]
    assert answer("gpt-5") == []


@pytest.mark.parametrize(
    ("system", "tools"),
    [
        ("Use the save_plan tool.", ["mcp__office__save_plan"]),
        ("Use the save_plan tool.", ["tool_search"]),
        ("Use the search tool for facts.", ["google"]),
        ("Use snake_case for names, and call McDonald if in doubt.", []),
        ("Use `apply_patch` for edits.", ["shell"]),
        ("Do not use the save_plan tool.", []),
        ("If you have the save_plan tool, use it.", []),
        ("Use the save_plan tool, like this: <save_plan>the plan</save_plan>", []),
        ("Use the save_plan tool.\nAction: the name\nAction Input: its input", []),
        ("Write Python code. At the end, call save_plan.", []),
        ("Use the right tool for the job, and call home.", []),
        (f"{LONG} Use the save_plan tool.", ["dig"]),
    ],
)
def test_other_mentions_of_a_tool_are_no_warning(system, tools):
    assert warnings(Agent(system=system, tools=tools).say("Plan.").reply("So.", usage=(3000, 2))) == []


def without_tools_after_a_call(*kept):
    agent = Agent(tools=["look", "dig"]).say("Look.").reply(calls=[("look", "a")])
    agent.tools = list(kept)
    return agent


@pytest.mark.parametrize(
    "text",
    ['<｜｜DSML｜｜invoke name="look">', '{"name": "look", "input": "b"}', "I no longer have access to any tools.", ""],
)
def test_withdrawn_tools_are_the_one_cause_of_a_reply_that_wants_them(text):
    finding = only(without_tools_after_a_call().reply(text))
    assert (finding.code, finding.turn) == ("tools-withdrawn", 1)


def test_one_withdrawn_tool_is_named_when_it_is_called_later():
    finding = only(without_tools_after_a_call("dig").reply(calls=[("dig", "a")]).reply(calls=[("look", "b")]))
    assert finding.evidence == "since turn 1, the request no longer offers look, and the reply calls it"


def test_tools_may_be_withdrawn_to_get_an_answer():
    assert warnings(without_tools_after_a_call().reply("I had a look, and all is well.")) == []


def forced(choice, inputs, *, tools=("look",), result="fine"):
    agent = Agent(tools=tools).say("Look.")
    agent.extra = {"tool_choice": choice}
    for given in inputs:
        agent.reply(calls=[("look", given)], result=result)
    return agent


@pytest.mark.parametrize(("choice", "inputs"), [(FORCED, "abc"), ("required", "aaaaaa")])
def test_a_choice_that_stays_forced_is_the_cause_of_the_loop(choice, inputs):
    finding = only(forced(choice, inputs))
    assert (finding.code, finding.turn, finding.blame.pointer) == ("tool-choice-stuck", 2, "/tool_choice")


def test_a_forced_choice_is_right_for_progress_a_finishing_tool_or_another_try():
    assert warnings(forced("required", "abcd")) == []
    assert warnings(forced("required", "aba", tools=["look", "final_answer"])) == []
    assert warnings(forced(FORCED, "abc", result="That was not a port. Try again.")) == []


def with_tools(*schemas, **extra):
    agent = Agent().say("Look.")
    agent.extra = {"tools": [{"type": "function", "function": {"name": "look", "parameters": s}} for s in schemas]}
    agent.extra |= extra
    return agent


def test_a_required_field_that_is_not_defined_explains_a_refusal():
    schema = {"type": "object", "properties": {"at": {**SCHEMA, "required": ["input", "day"]}}}
    finding = only(with_tools(schema).refuse(400, "required fields ['day'] are not defined in the schema properties"))
    assert (finding.code, finding.severity) == ("request-contradicts", "error")
    assert finding.blame.pointer == "/tools/0/function/parameters/properties/at/required"
    assert finding.blame.repair[0].value == ["input"]
    assert warnings(with_tools(schema).reply("Fine.")) == []


def test_alternatives_may_require_the_fields_of_their_parent():
    schema = {**SCHEMA, "additionalProperties": False, "anyOf": [{"properties": {}, "required": ["input"]}]}
    assert check(one_by_one(with_tools(schema).reply("Fine."))) == []


def test_two_tools_of_one_name_and_a_choice_of_neither_are_contradictions():
    assert only(with_tools(SCHEMA, {"type": "object"}).reply("Fine.")).evidence == "2 different tools are called look"
    choice = {"type": "function", "function": {"name": "looks"}}
    assert (
        "the closest name is look" in only(with_tools(SCHEMA, tool_choice=choice).refuse(400, "Bad request.")).evidence
    )


def as_developer(text, *, tokens, host="127.0.0.1:8000", model="qwen3"):
    agent = Agent(host=host, tools=[])
    agent.extra = {
        "model": model,
        "messages": [{"role": "developer", "content": text}, {"role": "user", "content": "Hi"}],
    }
    return agent.reply("Hello.", usage=(tokens, 2))


def test_a_role_is_ignored_if_the_count_shows_it_or_the_server_is_known_for_it():
    assert only(as_developer(LONG, tokens=12)).blame.repair[0].value == "system"
    assert "ollama" in only(as_developer("You are Skip, the harbour's assistant.", tokens=10, host=OLLAMA)).evidence


def test_a_role_that_was_counted_or_that_the_model_knows_is_quiet():
    assert warnings(as_developer(LONG, tokens=2500, host=OLLAMA)) == []
    assert warnings(as_developer("You are Skip.", tokens=10)) == []
    assert warnings(as_developer("You are Skip.", tokens=10, host=OLLAMA, model="gpt-oss:20b")) == []


def test_the_count_shows_which_kind_of_part_was_left_out():
    assert "the system prompt" in only(Agent(system=LONG).say("Hi").reply("Hello.", usage=(11, 2))).evidence
    agent = Agent().say("Hi")
    agent.extra = {"tools": [{"type": "function", "function": {"name": "look", "description": LONG}}]}
    assert only(agent.reply("Hello.", usage=(15, 2))).blame.pointer == "/tools/0"


def test_a_context_size_is_ignored_at_one_route_and_read_at_another():
    def sent(dialect):
        agent = Agent(dialect, host=OLLAMA).say("Hi")
        agent.extra = {"options": {"num_ctx": 32768}}
        return [finding.code for finding in warnings(agent.reply("Hello."))]

    assert (sent("openai-chat"), sent("ollama")) == (["setting-ignored"], [])


@pytest.mark.parametrize(("answer", "codes"), [("It is calm.", ["setting-lost"]), ('{"calm": true}', [])])
def test_a_format_that_is_lost_in_a_tool_loop_matters_if_the_answer_shows_it(answer, codes):
    agent = Agent().say("Look.")
    agent.extra = JSON
    agent.reply(calls=[("look", "a")]).extra = {}
    assert [finding.code for finding in warnings(agent.reply(answer))] == codes


def compacting(first, kept, *, turns_between=1):
    """A chat whose history is summarised three times. `kept` is what compaction leaves alone."""
    agents, history = [], first
    for number in range(3):
        summary = f"The user has been through part {number} of the harbour's rules."
        summariser = Agent(system="Write a summary of this conversation.", tools=[])
        chat = Agent(system=f"Be brief. {kept}").say(f"Summary so far: {summary}")
        agents += [summariser.say(history).reply(summary, usage=(len(history), 9)), chat]
        for turn in range(turns_between):
            chat.say(f"Question {number}.{turn}?").reply(f"Answer {number}.{turn}.", usage=(len(kept) + 30, 3))
        history = f"{summary} {kept} Question {number}?"
    with timeline_of(one_by_one(*agents)) as timeline:
        return [found for found in Checker(timeline).reports(timeline.last) if found.code == "compaction-loop"]


def test_compaction_that_fires_again_at_once_is_told_by_its_sizes():
    assert "not reset" in compacting(LONG, "")[0].cause
    assert "near the limit" in compacting(LONG * 2, LONG * 2)[0].cause
    assert {finding.severity for finding in compacting("Hello.", "")} == {"note"}
    assert compacting(LONG, "", turns_between=3) == []


def with_a_hash(agent, number):
    agent.system = f"build=2.1; check={0xD82C0 + 40_503 * number:x}; {LONG}"


def test_a_changing_first_line_defeats_a_cache_that_never_hit():
    finding = only(*counted("anthropic", marked(3000, 0, 0), marked(3020, 0, 0), between=with_a_hash))
    assert (finding.code, finding.blame.pointer) == ("cache-miss", "/system")
    assert "an id" in finding.cause


def test_a_server_that_does_not_report_its_cache_is_judged_by_the_requests():
    def with_history(agent, number):
        with_a_hash(agent, number)
        agent.say(f"{number} {LONG * 4}")

    usages = [{"prompt_tokens": 12_000 * number} for number in (1, 2, 3, 4)]
    assert "tokens could not be cached" in only(*counted("openai-chat", *usages, between=with_history)).evidence


def test_tools_in_a_new_order_have_moved_and_are_the_cause_of_the_miss():
    def shuffle(agent, number):
        agent.tools = ["look", "dig"][:: (-1) ** number]

    agents = counted("anthropic", marked(5, 0, 3000), marked(5, 0, 3020), between=shuffle)
    assert "dig has moved from position 2 to 1" in only(*agents).evidence
    with timeline_of(one_by_one(*agents)) as timeline:
        assert timeline.turns[1].request.changes[0].state == "moved"


def test_a_window_that_slides_on_every_turn_is_a_warning():
    def slide(agent, number):
        del agent.history[:-4]

    finding = only(*counted("openai-chat", *[cached(9000, 0)] * 2, *[cached(9000, 1024)] * 5, between=slide))
    assert "sliding window" in finding.cause
