"""Tools' requests, users, tests, services and gateways: the places of the turns of a whole program."""

from functools import partial
from random import Random

import pytest
from msgspec.structs import replace

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.verdict import coverage
from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.analysis.timing.overview import rows_of
from ratatoskr.analysis.timing.stats import samples_of
from ratatoskr.core.printing import Terminal
from ratatoskr.core.records import Close, Frame, Request
from ratatoskr.core.wire.body import BodyParser
from ratatoskr.share.export.genai import spans_of
from ratatoskr.share.export.terminal import RunPrinter
from ratatoskr.timeline.indexer import Indexer, index
from ratatoskr.timeline.tree import turn_above
from ratatoskr.timeline.turn import Turn
from tests.agents import RESENDING, Agent
from tests.analysis.check.support import check, opened
from tests.programs import GATEWAY, SERVICE, around, fetch, inbound, numbered, through_gateway, turn_of
from tests.support import chat_reply, timeline_of


def root_of(turn):
    """Return the thread at the top of the tree that holds `turn`."""
    while above := turn_above(turn) or turn.thread.above:
        turn = above
    return turn.thread


def views(*exchanges):
    """The last views, having seen that the tree has each turn once, and that nothing worse than a note was found."""
    records = numbered(*exchanges)
    assert [found.message for found in check(records, "proxy") if found.severity != "note"] == []
    with opened(records, "proxy") as reader:
        timeline = index(reader)
        shown, root = [], None
        for row in rows_of(timeline, timeline.last):
            root = row.node if row.depth == 0 else root
            if isinstance(row.node, Turn):
                shown.append(row.node.number)
                assert root_of(row.node) is root
        assert sorted(shown) == list(range(len(timeline.turns)))
        return timeline.view()


def shopper(*calls, results=None, **options):
    """The two turns of an agent that makes these calls."""
    agent = Agent(tools=[name for name, _ in calls], **options).say("Order one.").reply(calls=calls)
    for message, result in zip(agent.history[2:], results or [], strict=False):
        message["content"] = result
    return [turn_of(sent) for sent in agent.reply("Done.").turns]


def caller(view):
    return view.parent, view.caller and view.caller.id


@pytest.mark.parametrize(
    ("content_type", "data"),
    [("text/csv", b"a,b\n" * 2000), ("video/mp4", bytes(8000)), ("application/octet-stream", b"{\xff}\n\xfe\n\0")],
    ids=["text", "video", "like JSON lines"],
)
def test_a_download_from_a_models_host_has_no_events_to_find_fault_with(monkeypatch, content_type, data):
    monkeypatch.setattr("ratatoskr.timeline.indexer.BodyParser", partial(BodyParser, limit=5000))
    download = fetch("/v1/files/f1/content", reply=data, content_type=content_type, tool=False)
    assert [found.code for found in check(numbered(download), "proxy")] == []


def test_a_request_is_beneath_the_only_running_call_and_others_have_a_thread_of_their_own():
    first, second = shopper(("stock", "A-1"))
    found = views(fetch("/config"), first, fetch("/inventory"), second, fetch("/bye"))
    assert [(view.thread, view.parent, view.plain_http) for view in found] == [
        (0, None, True), (1, None, False), (1, 1, True), (1, 1, False), (0, None, True),
    ]  # fmt: skip
    assert found[2].caller.name == "stock"


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (fetch("/x?sku=B%202"), "call_2"),
        (fetch("/items/A-1"), "call_1"),
        (fetch("/x", body={"query": "the price of b 2, please"}), "call_2"),
        (fetch("/x", body=b"sku=B+2&n=3"), "call_2"),
        (fetch("/x?sku=A-1", frames=[Frame("a.py", 1, "get"), Frame("a.py", 9, "Shop.unitPrice")]), "call_2"),
        (fetch("/items/A-12"), None),
        (fetch("/x?skus=A-1,B+2"), None),
    ],
)
def test_parallel_calls_are_told_apart_by_the_request_or_not_at_all(request_, expected):
    first, second = shopper(("stock", "A-1"), ("unit_price", "B 2"))
    assert caller(views(first, request_, second)[1]) == (0, expected)


@pytest.mark.parametrize(
    ("results", "expected"),
    [(['{"sku": "A-1", "price": 9.7}', "7 left"], "call_2"), (["7", "7"], None), (["A-1", "none"], None)],
)
def test_a_result_that_repeats_the_reply_shows_the_call_from_then_on(results, expected):
    first, second = shopper(("price", "A-1"), ("stock", "A-1"), results=results)
    with timeline_of(numbered(first, fetch("/x?sku=A-1", reply={"sku": "A-1", "left": 7}), second)) as timeline:
        assert caller(timeline.view(timeline.turns[2].position - 1)[1]) == (0, None)
        assert caller(timeline.view()[1]) == (0, expected)


def test_the_calls_of_two_conversations_need_evidence():
    ann, bob = shopper(("stock", "A-1"), system="Ann's."), shopper(("stock", "B-2"), system="Bob's.")
    assert [view.parent for view in views(ann[0], bob[0], fetch("/B-2"), fetch("/all"))[2:]] == [1, None]
    for mark, ours, theirs in (("test", "test_a", "test_b"), ("process", 7, 8)):
        marked = [[replace(turn[0][0], **{mark: value}), *turn[0][1:]] for turn, value in ((ann, ours), (bob, theirs))]
        assert views(*marked, fetch("/all", **{mark: ours}))[2].parent == 0


def test_a_child_process_works_for_the_call_but_another_agent_does_not():
    first, _ = shopper(("shell", "make"))
    other = Agent(system="Other.").say("Hi.").reply(calls=[("look", "x")]).reply("Bye.")
    found = views(
        *(turn_of(sent, process=8) for sent in other.turns), first, fetch("/a", process=8), fetch("/b", process=9)
    )
    assert [view.parent for view in found[3:]] == [None, 2]


def test_a_sub_agents_call_comes_before_the_call_that_waits_for_it():
    task = "When is low tide at Gull Point on Saturday?"
    lead = Agent(system="Lead.", tools=["ask"]).say("Plan.").reply(calls=[("ask", task)])
    helper = Agent().say(task).reply(calls=[("look", "tides")])
    assert views(turn_of(lead.turns[0]), turn_of(helper.turns[0]), fetch("/table"))[2].parent == 1


def test_telemetry_and_a_poll_that_runs_anyway_are_not_a_calls():
    first, second = shopper(("stock", "A-1"))
    found = views(fetch("/flags"), first, fetch("/flags"), fetch("/v1/traces", body={"sku": "A-1"}), second)
    assert [view.parent for view in found[2:4]] == [None, None]


REFUSED = [Request(0, 0, "GET", "http://127.0.0.1:8000/health/liveliness"), Close(0, 0, "error", "refused")]
ODD_REQUESTS = [
    REFUSED,
    fetch("/gone", status=404, reply={"error": {"message": "no such item"}}),
    fetch("/moved", status=302),
    fetch("/page", reply=b"<html>\xff", headers=[("accept", "text/event-stream")]),
    fetch("/rows", body={"q": 1}, reply=[{"done": True, "response": "", "model": "x"}]),
    fetch("/usage", reply={"choices": [{"message": {"content": ""}}], "usage": {"prompt_tokens": 9}}),
    fetch("/moderate", body={"messages": [{"role": "tool", "content": "x"}]}),
    fetch("/feed", reply=b'stray\ndata: {"broken\n\ndata: cut', content_type="text/event-stream", how="cut"),
]


@pytest.mark.parametrize("odd", ODD_REQUESTS)
def test_a_plain_request_trips_no_rule_and_is_not_counted_as_a_turn(odd):
    first, second = shopper(("stock", "A-1"))
    assert views(first, odd, second)[1].dialect == "generic"
    with opened(numbered(first, odd, second), "proxy") as reader:
        timeline = index(reader)
        spend, read = Ledger(timeline).of_run(timeline.last), coverage(timeline)
        assert (spend.turns, spend.failed, spend.other_requests, spend.unpriced, spend.tokens.input) == (2, 0, 1, 2, 20)
        assert (read.generic, read.empty) == ([], [])
        assert [sample.turn for sample in samples_of(timeline, "file")] == [0, 2]


def test_a_model_at_an_unknown_host_is_known_by_its_request_or_its_events():
    asked = turn_of(Agent().say("Hi.").reply("Hello.").turns[0], tool=True)
    streamed = fetch("/ask", body={"q": 1}, reply=b"".join(chat_reply("Yes.")), content_type="text/event-stream")
    assert [(view.plain_http, view.text) for view in views(asked, streamed)] == [(False, "Hello."), (False, "Yes.")]


def test_a_tools_turn_reads_as_a_request_and_its_reply():
    first, second = shopper(("order", "A-1"))
    with timeline_of(numbered(first, fetch("/orders", body={"sku": "A-1"}, reply={"no": 77}), second)) as timeline:
        text = list(RunPrinter(timeline, timeline.last, turn=1).transcript())
        lines = list(RunPrinter(timeline, timeline.last).overview(Terminal(width=120)))
    assert text[:3] == [
        "turn 1 · for order in turn 0 · POST http://shop.example/orders",
        '  sent: {"sku": "A-1"}',
        '  body: {"no": 77}',
    ]
    assert text[3].startswith("done · 200 OK")
    assert lines[3].startswith("    turn 1") and lines[3].endswith("order: POST shop.example/orders → 200")
    assert lines[-1].startswith("2 turns · 1 other request")


def banker(dialect="openai-chat", **extra):
    agent = Agent(dialect)
    agent.extra = extra
    return agent.say("My balance?").reply("One moment.").say("Well?").reply("Ten.").turns


@pytest.mark.parametrize(
    "sender",
    [
        lambda name: ({"user": name}, {}),
        lambda name: ({"metadata": {"user_id": name}}, {}),
        lambda name: ({"metadata": {"sessionId": name}}, {}),
        lambda name: ({}, {"headers": [("X-Session-Id", name)]}),
        lambda name: ({}, {"headers": [("Helicone-User-Id", name)]}),
        lambda name: ({}, {"test": f"test_a.py::test_{name}"}),
        lambda name: ({}, {"process": 100 + int(name)}),
    ],
)
def test_many_senders_who_say_the_same_are_many_threads(sender):
    senders = [sender(str(number)) for number in range(20)]
    found = views(*(turn_of(banker(**extra)[step], **marks) for step in (0, 1) for extra, marks in senders))
    assert [(view.thread, view.parent) for view in found] == [(n, None) for n in range(20)] + [
        (n, n) for n in range(20)
    ]


def test_a_conversation_survives_a_new_process_and_a_new_user_name_in_each_request():
    first, second = banker(user="a")[0], banker(user="b")[1]
    assert [view.parent for view in views(turn_of(first, process=1), turn_of(second, process=2))] == [None, 0]


def test_a_fallback_that_leaves_out_the_user_is_still_a_retry():
    failed = Agent().say("Hi.")
    failed.extra = {"user": "ann"}
    sent = turn_of(failed.refuse(503).turns[0]), turn_of(Agent(host="b").say("Hi.").reply("Hello.").turns[0])
    with timeline_of(numbered(*sent)) as timeline:
        assert timeline.turns[1].repeats is timeline.turns[0]


def served(sent, **marks):
    return turn_of(sent, process=SERVICE, **marks)


def test_a_services_request_is_the_parent_of_its_model_calls_and_of_no_others():
    agent = Agent().say("Look.").reply(calls=[("look", "oak")]).reply("Seen.").say("More.").reply("No.")
    work = [served(agent.turns[0]), fetch("/oak", process=SERVICE), served(agent.turns[1]), turn_of(banker()[0])]
    found = views(around([inbound("/chat")], *work), around([inbound("/chat")], served(agent.turns[2])))
    assert [(view.parent, view.inbound) for view in found] == [
        (None, None), (0, 0), (1, 0), (1, 0), (None, None), (None, None), (3, 5),
    ]  # fmt: skip


TRACE = "00-{}-00f067aa0ba902b7-01"


@pytest.mark.parametrize(
    "pair",
    [
        lambda name: (inbound(f"/chat/{name}"), served(banker(user=name)[0])),
        lambda name: (inbound("/chat", body={"q": name}), served(Agent().say(f"Q: {name}.").reply("A.").turns[0])),
        lambda name: (
            inbound("/chat", headers=[("traceparent", TRACE.format(name))]),
            served(banker()[0], headers=[("traceparent", TRACE.format(name))]),
        ),
    ],
)
def test_requests_that_a_service_has_at_once_are_told_apart(pair):
    requests, calls = zip(*map(pair, ("ann", "bob", "cy!")), strict=True)
    assert [view.parent for view in views(around(requests, *reversed(calls)))[3:]] == [2, 1, 0]


def test_with_no_evidence_a_services_users_are_still_apart_but_no_parent_is_guessed():
    requests = [inbound(f"/chat/{name}") for name in ("ann", "bob")]
    found = views(around(requests, served(banker()[0]), served(banker()[0])))
    assert [(view.thread, view.parent) for view in found[2:]] == [(1, None), (2, None)]
    found = views(around(requests[:1], served(banker()[0]), around(requests[1:], served(banker()[0]))))
    assert [(view.thread, view.parent) for view in found[1::2]] == [(1, 0), (2, 2)]


def totals(records):
    with timeline_of(records) as timeline:
        spend = Ledger(timeline).of_run(timeline.last)
        spans = spans_of(timeline, timeline.turns, content=False)
        assert sum(span.attributes.get("gen_ai.usage.input_tokens") or 0 for span in spans) == spend.tokens.input
        return spend.turns, spend.tokens.input


def order(dialect, question="Order one.", **options):
    return Agent(dialect, **options).say(question).reply(calls=[("look", "A-1")]).reply("Done.").turns


@pytest.mark.parametrize("dialect", RESENDING)
def test_a_gateways_sides_are_pairs_that_count_once(dialect):
    first, second = map(through_gateway, order("openai-chat"), order(dialect, host="vendor"))
    found = views(first, fetch("/A-1"), second)
    assert [(view.thread, view.parent, view.inbound, view.forwarded) for view in found] == [
        (0, None, None, False), (1, 0, 0, True), (0, 0, None, False), (0, 0, None, False), (1, 1, 3, True),
    ]  # fmt: skip
    assert totals(numbered(first, second)) == (2, 20)


def test_a_gateways_retries_and_fallbacks_are_tries_of_one_request():
    down = Agent("anthropic", host="a").say("Order one.").refuse(529).refuse(529).turns
    records = numbered(through_gateway(order("openai-chat")[0], *down, order("gemini", host="b")[0]))
    with timeline_of(records) as timeline:
        outer, *tries = timeline.turns
        assert outer.tries(timeline.last) == tries and outer.answered_by(timeline.last) is tries[-1]
        assert [turn.forwards for turn in tries] == [outer] * 3
    assert totals(records) == (3, 10)


@pytest.mark.parametrize("process", [GATEWAY, GATEWAY + 50, None])
def test_requests_that_a_gateway_has_at_once_are_paired_by_content_in_any_of_its_workers(process):
    requests = [turn_of(order("openai-chat", word)[0], server_process=GATEWAY) for word in "abb"]
    sent = [turn_of(order("anthropic", word, host="vendor")[0], process=process) for word in "bab"]
    assert [view.inbound for view in views(around(requests[:2], *sent[:2]))[2:]] == [1, 0]
    with timeline_of(numbered(around(requests, *sent))) as timeline:
        assert [turn.forwards.number for turn in timeline.turns[3:]] == [1, 0, 2]
        assert [turn.lineage[0][1].is_one_of_equals for turn in timeline.turns[3:5]] == [True, False]


def test_a_gateways_own_count_stands_only_where_no_other_could():
    outer, inner = order("openai-chat")[0], order("openai-chat", host="vendor")[0]
    alone = turn_of(outer, server_process=GATEWAY)
    assert totals(numbered(alone)) == (1, 10)  # a model's server that the command started
    assert totals(numbered(through_gateway(outer, inner), alone)) == (2, 10)  # the gateway's cache answered
    assert totals(numbered(through_gateway(outer, inner | {"chunks": chat_reply("No usage.")}))) == (1, 10)


def program_of(number, scenes):
    """The records of one user, whose requests hold the user's name."""
    name, steps = f"user{number}", []
    for index_, scene in enumerate(scenes):
        agents = [Agent(dialect, host=host) for dialect, host in (("openai-chat", "near"), ("anthropic", "far"))]
        for agent in agents:
            agent.extra = {"metadata": {"user_id": name}}
            agent.say(f"Question {index_}.").reply(calls=[("look", name), ("look", "x")]).reply("Done.")
        near, far = (agent.turns for agent in agents)
        if scene == "direct":
            steps += [turn_of(near[0]), fetch(f"/{name}"), turn_of(near[1])]
        elif scene == "gateway":
            steps += [through_gateway(near[0], far[0]), fetch(f"/{name}"), through_gateway(near[1], far[1])]
        else:
            work = served(near[0]), fetch(f"/{name}", process=SERVICE), served(near[1])
            steps.append(around([inbound(f"/chat/{name}")], *work))
    return [replace(record, t=None) for record in numbered(*steps, first=100 * number)]


def by_stream(records):
    """Each turn's view and findings, with its first stream in place of every turn's or thread's number."""
    with timeline_of(records) as timeline:
        streams, findings = (
            [turn.first_stream.number for turn in timeline.turns],
            Checker(timeline).reports(timeline.last),
        )
        found = {}
        for turn, view in zip(timeline.turns, timeline.view(), strict=True):
            links = [None if number is None else streams[number] for number in (view.parent, view.inbound)]
            thread = turn.thread.is_conversation and turn.thread.turns[0][1].first_stream.number
            codes = [finding.code for finding in findings if finding.turn == turn.number]
            rest = replace(
                view, turn=0, thread=thread, parent=None, inbound=None, caller=view.caller and view.caller.id
            )
            found[streams[turn.number]] = rest, links, codes
        return found


def interleaved_programs(random):
    # A request to a service could be the work of any call that its client has running, so those two are not mixed.
    scenes = random.choice([["direct", "gateway"], ["service"]])
    programs = [program_of(number, random.choices(scenes, k=2)) for number in range(3)]
    owners = [number for number, records in enumerate(programs) for _ in records]
    random.shuffle(owners)
    queues = list(map(iter, programs))
    return programs, [next(queues[number]) for number in owners]


@pytest.mark.parametrize("seed", range(12))
def test_interleaving_users_of_tools_services_and_gateways_changes_no_view_and_no_finding(seed):
    programs, mixed = interleaved_programs(Random(seed))
    assert by_stream(mixed) == {key: value for records in programs for key, value in by_stream(records).items()}


@pytest.mark.parametrize("seed", range(4))
def test_the_view_and_the_totals_at_a_position_depend_on_nothing_later(seed):
    with opened(interleaved_programs(Random(seed))[1]) as reader:
        indexer, seen = Indexer(reader), []
        timeline = indexer.timeline
        while not indexer.finished:
            indexer.advance(1e-9)
            seen.append((timeline.last, timeline.view(), Ledger(timeline).of_run(timeline.last).tokens))
        ledger = Ledger(timeline)
        assert len(seen) > 30
        assert [(at, timeline.view(at), ledger.of_run(at).tokens) for at, _, _ in seen] == seen
