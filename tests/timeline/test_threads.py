import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.core.records import Request, RequestChunk, Response
from tests.agents import RESENDING, Agent, one_by_one
from tests.dialects.samples import rpc
from tests.support import chat_reply, exchange, sse, timeline_of

LONG = "The oak is a tree that keeps its dead leaves through much of the winter, which few other trees do."


def tree(*turns):
    """Each turn's thread and parent."""
    with timeline_of(one_by_one(*turns)) as timeline:
        return [(turn.thread, turn.parent) for turn in timeline.view()]


def chatted(dialect, turns=3, **options):
    agent = Agent(dialect, **options)
    for number in range(turns):
        agent.say(f"Question {number}?").reply(f"Answer {number}.")
    return agent


def line(count):
    return [(0, number - 1 if number else None) for number in range(count)]


@pytest.mark.parametrize("dialect", RESENDING)
def test_sub_agents_hang_under_the_turn_that_called_them(dialect):
    lead = Agent(dialect, "Lead.", ["ask"]).say("Plan a trip.")
    lead.reply(calls=[("ask", "Is it dry in Oslo?"), ("ask", "When is low tide?")]).reply("Go.")
    tides = (
        Agent(dialect, "Tides.").say("When is low tide?").reply(calls=[("look", "Oslo")], result="noon").reply("Noon.")
    )
    sky = (
        Agent(dialect, "Sky.")
        .say("Task: Is it dry in Oslo?")
        .reply(calls=[("look", "Oslo")], result="dry")
        .reply("Dry.")
    )
    turns = lead.turns[0], tides.turns[0], sky.turns[0], sky.turns[1], tides.turns[1], lead.turns[1]
    with timeline_of(one_by_one(*turns)) as timeline:
        views = timeline.view()
        assert [(turn.thread, turn.parent) for turn in views] == [(0, None), (1, 0), (2, 0), (2, 2), (1, 1), (0, 0)]
        assert ["noon" in str(views[1].tool_calls[0].result), "dry" in str(views[2].tool_calls[0].result)] == [
            True,
            True,
        ]
        assert [thread.caller for thread in timeline.threads] == [None, *reversed(timeline.turns[0].calls())]


def test_two_calls_with_one_task_start_two_threads_and_a_retry_starts_none():
    lead = Agent(system="Lead.").say("Ask twice.").reply(calls=[("ask", "Name a tree."), ("ask", "Name a tree.")])
    helper = Agent().say("Name a tree.").reply("Oak.")
    assert tree(lead, helper, helper, helper) == [(0, None), (1, 0), (2, 0), (2, 0)]


def test_a_prompt_that_only_mentions_a_running_calls_argument_is_no_sub_agent():
    first = Agent().say("Is it dry?").reply(calls=[("look", "Oslo")])
    assert tree(first, Agent().say("What is the population of Oslo?").reply("Large.")) == [(0, None), (1, None)]


def clock(agent):
    agent.system += " It is 2031-05-04T10:11:12Z."


def window(agent):
    del agent.history[:-2]


def summary(agent):
    agent.history[:-1] = [agent.dialect.history.user_message("So far we spoke of trees.")]


def edit(agent):
    agent.history = json.loads(json.dumps(agent.history).replace("Question 1?", "Another question?"))


def lost_reply(agent):
    agent.history.pop()


def hand_off(agent):
    agent.system, agent.tools = "You are someone else.", ["other"]


@pytest.mark.parametrize("change", [clock, window, summary, edit, lost_reply, hand_off])
@pytest.mark.parametrize("dialect", RESENDING)
def test_a_thread_survives(dialect, change):
    agent = chatted(dialect)
    change(agent)
    assert tree(agent.say("And now?").reply("Still here.")) == line(4)


@pytest.mark.parametrize("dialect", RESENDING)
def test_a_thread_survives_rewritten_ids_and_results_find_their_calls(dialect):
    agent = Agent(dialect).say("Look.").reply(calls=[("look", "a"), ("look", "b")], result="seen")
    agent.history = json.loads(json.dumps(agent.history).replace("call_1", "x").replace("call_2", "y"))
    with timeline_of(one_by_one(agent.reply("Done."))) as timeline:
        first, second = timeline.view()
    assert (second.thread, second.parent) == (0, 0)
    assert ["seen" in str(call.result) for call in first.tool_calls] == [True, True]


def test_a_history_that_is_all_replaced_by_a_summary_continues_the_turn_that_wrote_it():
    agent = chatted("anthropic", 2)
    agent.system = "Summarise."
    agent.say("Sum it up.").reply(f"<summary>\n{LONG}\n</summary>")
    agent.system, agent.history = "Be brief.", []
    assert tree(agent.say(f"Earlier: {LONG} Go on.").reply("Yes.")) == line(4)


def test_a_retry_and_a_branch_stay_in_their_thread():
    agent = chatted("openai-chat", 2)
    fork = list(agent.history[:2])
    agent.say("Third?").refuse(429).reply("Third.")
    agent.history = fork
    agent.say("A different second?").reply("Different.")
    assert tree(agent) == [(0, None), (0, 0), (0, 1), (0, 1), (0, 0)]


def test_a_first_turn_is_retried_with_a_new_clock_or_after_a_failure_at_another_server():
    first, again = (Agent(system=f"It is {time}.").say("Hello?").reply("Hi.") for time in ("10:01", "10:02"))
    assert tree(first, again) == [(0, None), (0, None)]
    assert tree(Agent().say("Hello?").refuse(503), Agent(host="b").say("Hello?").reply("Hi.")) == [(0, None)] * 2


def test_the_two_sides_of_a_gateway_are_two_threads():
    outer, inner = chatted("openai-chat", 2), chatted("openai-chat", 2, host="inner")
    turns = outer.turns[0], inner.turns[0], outer.turns[1], inner.turns[1]
    assert tree(*turns) == [(0, None), (1, None), (0, 0), (1, 1)]


def test_what_conversations_have_in_common_makes_no_match():
    def classify(text, answer):
        agent = Agent(system=LONG)
        for example, label in (("Lovely.", "good"), ("Awful.", "bad")):
            agent.say(example).history.append({"role": "assistant", "content": label})
        return agent.say(text).reply(answer)

    assert tree(classify("Fine.", "good"), classify("Poor.", "bad"), classify("So-so.", "good")) == [
        (number, None) for number in range(3)
    ]
    assert tree(*(Agent(system=f"You are {who}.").say("Hello?").reply("Hi.") for who in "AB")) == [(0, None), (1, None)]


def reply_id(turn):
    return json.loads(turn["chunks"][0].partition(b"data: ")[2])["response"]["id"]


def test_a_turn_continues_the_reply_that_it_names():
    agent = Agent("openai-responses").say("Look.").reply(calls=[("look", "a")], result="seen")
    other = Agent("openai-responses").say("Other.").reply(calls=[("look", "a")])
    agent.history, agent.extra = agent.history[-1:], {"previous_response_id": reply_id(agent.turns[0])}
    agent.refuse(500).reply("Done.")
    with timeline_of(one_by_one(agent.turns[0], other, *agent.turns[1:])) as timeline:
        views = timeline.view()
        assert timeline.turns[3].repeats is timeline.turns[2]
    assert [(turn.thread, turn.parent) for turn in views] == [(0, None), (1, None), (0, 0), (0, 0)]
    assert [turn.tool_calls[0].result for turn in views[:2]] == ["seen", None]


def a2a(text, sent=None, given="c1"):
    message = {"parts": [{"text": text}], **({"contextId": sent} if sent else {})}
    answer = {"kind": "message", "messageId": "m", "contextId": given, "role": "agent", "parts": [{"text": "Yes."}]}
    return {"chunks": [sse(rpc(result=answer))], "body": rpc(method="message/stream", params={"message": message})}


def ag_ui(thread, *texts):
    body = {"threadId": thread, "runId": "r", "messages": [{"role": "user", "content": text} for text in texts]}
    return {
        "chunks": [sse({"type": "RUN_STARTED", "threadId": thread, "runId": "r"})],
        "body": body,
        "url": "http://a/",
    }


def worldtree(session):
    return {"chunks": [], "body": {"content": "Hello?"}, "url": f"http://a/v1/sessions/{session}/turns"}


@pytest.mark.parametrize(
    "turns",
    [
        [a2a("Hello?"), a2a("Other?", given="c2"), a2a("More?", "c1"), a2a("More?", "c2", "c2")],
        [ag_ui("t1", "Hello?"), ag_ui("t2", "Hello?"), ag_ui("t1", "Hello?", "More?"), ag_ui("t2", "Quite new?")],
        [worldtree(1), worldtree(2), worldtree(1), worldtree(2)],
    ],
)
def test_a_turn_continues_its_session(turns):
    assert tree(*turns) == [(0, None), (1, None), (0, 0), (1, 1)]


def test_a_call_to_a_tools_server_is_in_its_session_and_knows_the_models_call():
    def mcp(stream, method, session=(), **params):
        body, headers = rpc(method=method, params=params), [("Mcp-Session-Id", each) for each in session]
        return exchange([sse(rpc(result={}))], stream=stream, body=body, url="http://tools/mcp", headers=headers)

    opening = mcp(1, "initialize")
    opening[1].headers.append(("mcp-session-id", "s"))
    agent = Agent().say("Look.").reply(calls=[("mcp__trees__look", "oak"), ("mcp__trees__look", "elm")])
    records = [*one_by_one(agent), *opening, *mcp(2, "tools/call", "s", name="look", arguments={"input": "elm"})]
    with timeline_of([*records, *mcp(3, "initialize")]) as timeline:
        assert [(turn.thread, turn.parent) for turn in timeline.view()] == [(0, None), (1, None), (1, 1), (2, None)]
        assert timeline.turns[2].caller is timeline.turns[0].calls()[1]


def test_a_resume_joins_the_turn_at_its_own_url_though_another_has_the_same_ids():
    events = [b"id: %d\n" % number + event for number, event in enumerate(chat_reply("a", "b"))]
    records = [
        *exchange(events[:2], url="http://a/runs/1", how="cut"),
        *exchange(events[:2], url="http://a/runs/2", how="cut", stream=1),
        *exchange(events[2:], url="http://a/runs/1", headers=[("Last-Event-ID", "1")], stream=2),
    ]
    with timeline_of(records) as timeline:
        assert [turn.streams for turn in timeline.view()] == [[0, 2], [1]]


def test_a_turn_has_no_thread_until_its_request_is_whole_or_answered():
    body = json.dumps(Agent().say("Hello?").body()).encode()
    head = Request(0, 0, "POST", "http://a/v1/chat/completions", [], body[:9], more=True)
    for rest in ([RequestChunk(1, 0, body[9:])], [Response(1, 0, 413), RequestChunk(2, 0, body[9:])]):
        with timeline_of([head, *rest]) as timeline:
            assert [timeline.view(at)[0].thread for at in (0, 1)] == [None, 0]
            assert timeline.view()[0].prompt == "Hello?"


@pytest.mark.parametrize("dialect", RESENDING)
def test_a_refused_request_keeps_its_dialect(dialect):
    with timeline_of(one_by_one(chatted(dialect, 1).say("Again?").refuse())) as timeline:
        refused = timeline.view()[1]
    assert (refused.dialect, refused.status, refused.prompt, refused.parent) == (dialect, "error", "Again?", 0)


def tick(agent):
    agent.system = agent.system[:-2] + f"{len(agent.turns):02}"
    return agent


STEPS = {
    "chat": lambda agent: agent.say("Go on.").reply("OK."),
    "call": lambda agent: agent.say("Look.").reply(calls=[("look", "x")], result=agent.name).reply("OK."),
    "retry": lambda agent: agent.say("Go on.").refuse(429).reply("OK."),
    "forget": lambda agent: (
        agent.say("Look.").reply(calls=[("look", "x")]).history.pop(),
        agent.say("Well?").reply("OK."),
    ),
    "clock": lambda agent: tick(agent).say("Go on.").reply("OK."),
}


def described(records, owners):
    """For each conversation, its views and findings, with turns numbered within it."""
    with timeline_of(records) as timeline:
        views, reports = timeline.view(), Checker(timeline).reports(timeline.last)
        own = [owners[view.streams[0]] for view in views]
        found = {}
        for view, (agent, _) in zip(views, own, strict=True):
            first = next(other.thread for other, owner in zip(views, own, strict=True) if owner[0] == agent)
            parent = None if view.parent is None else own[view.parent]
            codes = [(r.code, r.severity, r.count) for r in reports if r.turn == view.turn]
            plain = replace(view, turn=0, streams=[], thread=view.thread == first, parent=parent)
            found.setdefault(agent, []).append((plain, codes))
        return found, len(timeline.threads)


@given(
    st.sampled_from(RESENDING),
    st.lists(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=3), min_size=2, max_size=3),
    st.booleans(),
    st.randoms(use_true_random=False),
)
def test_interleaving_conversations_with_the_same_ids_changes_no_view_and_no_finding(dialect, plans, by_system, random):
    queues, owners = [], {}
    for number, plan in enumerate(plans):
        agent = Agent(dialect, f"You are agent {'ABC'[number * by_system]}. It is 10:00")
        agent.name = f"result {number}"
        agent.say("Hello." if by_system else f"Hello from {number}.").reply("OK.")
        for step in plan:
            STEPS[step](agent)
        queues.append([])
        for index, turn in enumerate(agent.turns):
            owners[len(owners)] = number, index
            queues[-1] += [replace(record, t=None) for record in exchange(**turn, stream=len(owners) - 1)]
    alone = {number: described(queue, owners)[0][number] for number, queue in enumerate(queues)}
    order = [number for number, queue in enumerate(queues) for _ in queue]
    random.shuffle(order)
    assert described([queues[number].pop(0) for number in order], owners) == (alone, len(plans))
