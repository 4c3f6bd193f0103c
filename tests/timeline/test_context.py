import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.core.pointer import lookup
from ratatoskr.dialects.elements import Element
from ratatoskr.dialects.normalise import without_volatile_text
from ratatoskr.timeline.alignment import align
from ratatoskr.timeline.digests import digest_of
from tests.agents import RESENDING, Agent, one_by_one
from tests.support import sse, timeline_of
from tests.timeline.test_threads import LONG, chatted, clock, edit, reply_id, summary, window


def changes(*turns):
    """The last request's changes as state, kind and pointer, and where its cached prefix must end."""
    with timeline_of(one_by_one(*turns)) as timeline:
        turn = timeline.turns[-1]
        elements = turn.request.parse().elements
        found = [
            (change.state, change.was.kind, None)
            if change.state == "dropped"
            else (change.state, elements[change.index].kind, elements[change.index].pointer)
            for change in turn.request.changes
        ]
        return found, turn.request.diverges_at


def states(*turns):
    return [(state, kind) for state, kind, _ in changes(*turns)[0]]


def rewritten(agent, old, new):
    text = json.dumps(agent.history)
    assert old in text
    agent.history = json.loads(text.replace(old, new))
    return agent


@pytest.mark.parametrize("dialect", RESENDING)
def test_a_faithful_client_only_adds_and_every_element_knows_its_origin(dialect):
    agent = (
        Agent(dialect)
        .say("Look.")
        .reply("I will look.", calls=[("look", "a")])
        .reply("Seen.")
        .say("More?")
        .reply("No.")
    )
    with timeline_of(one_by_one(agent)) as timeline:
        turn = timeline.turns[2]
        elements, context = turn.request.parse().elements, turn.request
        origins = [context.origin(index) for index in range(len(elements))]
        assert [(each.kind, at.turn, at.streamed) for each, at in zip(elements, origins, strict=True)] == [
            *[("tool", 0, False), ("system", 0, False), ("text", 0, False), ("text", 0, True), ("call", 0, True)],
            *[("result", 1, False), ("text", 1, True), ("text", 2, False)],
        ]
        assert b"Seen" in timeline.entry(origins[6].position).item.data
        assert (context.states(), context.dropped(), context.diverges_at) == ({7: "new"}, [], None)
        assert [message.text for message in turn.request.new_messages] == ["More?"]
    assert all(lookup(agent.turns[2]["body"], each.pointer) is not None for each in elements)


@pytest.mark.parametrize(
    ("change", "expected", "diverges_at"),
    [
        (clock, [("changed", "system")], 1),
        (edit, [("changed", "text")], 4),
        (window, [("dropped", "text")] * 4, 2),
        (summary, [*[("dropped", "text")] * 5, ("new", "text")], 2),
        (lambda agent: agent.tools.append("more"), [("new", "tool")], 1),
        (lambda agent: agent.history.pop(), [("dropped", "text")], None),
        (lambda agent: agent.history.append(agent.history[-1]), [("doubled", "text")], None),
        (lambda agent: agent.history.extend(agent.history[:2]), [("doubled", "text")] * 2, None),
        (lambda agent: agent.history.append(agent.history.pop(1)), [("moved", "text")], 3),
        (lambda agent: rewritten(agent, "Answer 2.", "Answer 2"), [("changed", "text")], None),
    ],
)
@pytest.mark.parametrize("dialect", RESENDING)
def test_each_way_to_alter_a_history(dialect, change, expected, diverges_at):
    agent = chatted(dialect)
    change(agent)
    agent.say("And now?").reply("Yes.")
    assert (states(agent), changes(agent)[1]) == ([*expected, ("new", "text")], diverges_at)


def test_saying_the_same_again_is_new_even_in_a_window():
    agent = Agent().say("Go on.").reply("One.").say("Go on.").reply("Two.").say("Go on.").reply("Three.")
    assert states(agent) == [("new", "text")]
    agent = Agent().say("Go on.").reply("One.").say("Really?").reply("Two.")
    window(agent)
    assert states(agent.say("Go on.").reply("Three.")) == [("dropped", "text"), ("dropped", "text"), ("new", "text")]


def test_equivalent_spellings_and_cache_markers_change_nothing():
    agent = Agent("anthropic").say("Look.").reply("I will look.", calls=[("look", "a")]).reply("Seen it.")
    marker = {"cache_control": {"type": "ephemeral"}}
    agent.history[0]["content"] = [{"type": "text", "text": "Look.", **marker}]
    agent.history[2]["content"][0]["content"] = [{"type": "text", "text": "fine", **marker}]
    agent.history[3]["content"] = [{"type": "text", "text": "Seen "}, {"text": "it.", "type": "text"}]
    assert changes(agent.say("More?").reply("No.")) == ([("new", "text", "/messages/4/content")], None)


def test_arguments_laid_out_anew_keep_their_meaning_but_end_the_cached_prefix():
    agent = Agent().say("Look.").reply(calls=[("look", "a")]).reply("Seen.")
    rewritten(agent, '{\\"input\\": ', '{\\"input\\":').say("More?").reply("No.")
    assert changes(agent) == ([("new", "text", "/messages/5/content")], 3)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [("Hm, hm.", "Hm, hm", "thinking"), ('"signature": "', '"signature": "x', "signature"), ("call_1", "c", "call")],
)
def test_a_change_to_what_was_streamed(old, new, expected):
    agent = Agent("anthropic").say("Look.").reply(thinking="Hm, hm.", calls=[("look", "a")])
    assert states(rewritten(agent, old, new).refuse()) == [("changed", expected), ("new", "result")]


def test_a_server_that_keeps_the_history_has_it_doubled_by_a_client_that_resends_it_too():
    agent = Agent("openai-responses").say("Name a tree.").reply(LONG)
    agent.extra = {"previous_response_id": reply_id(agent.turns[0])}
    agent.say("Another?").refuse()
    assert states(agent) == [("doubled", "text"), ("doubled", "text"), ("new", "text")]
    del agent.history[:2]
    with timeline_of(one_by_one(agent.reply("Elm."))) as timeline:
        context = timeline.turns[2].request
    assert (context.inherited, len(context.digests), context.states()) == (2, 3, {2: "new"})
    assert context.changed_parameters == ["previous_response_id"]


def test_a_reference_stands_for_the_item_that_the_server_stores():
    agent = Agent("openai-responses").say("Name a tree.").reply("Oak.", thinking="Hm.")
    agent.history[1:] = [{"type": "item_reference", "id": item["id"]} for item in agent.history[1:]]
    assert states(agent.say("Another?").reply("Elm.")) == [("new", "text")]


def test_a_signature_of_googles_is_the_same_in_either_alphabet():
    agent = Agent("gemini").say("Look.").reply(calls=[("look", "a")])
    part = agent.history[1]["parts"][0]
    candidate = {"content": {"role": "model", "parts": [part | {"thoughtSignature": "a+b/"}]}, "finishReason": "STOP"}
    agent.turns[0]["chunks"] = [sse({"candidates": [candidate]})]
    assert states(agent.refuse()) == [("dropped", "signature"), ("new", "result")]
    part["thought_signature"] = "a-b_"
    assert states(agent.reply("Seen.")) == [("new", "result")]


digests = st.builds(
    lambda kind, role, value, id: digest_of(Element("", kind, role, value, id)),
    st.sampled_from(["text", "call", "result"]),
    st.sampled_from(["user", "assistant"]),
    st.sampled_from(["", "a", "b", LONG]),
    st.sampled_from(["", "1", "2"]),
)


@given(st.lists(digests, max_size=8), st.lists(digests, max_size=8))
def test_an_alignment_accounts_for_every_element_once(before, after):
    aligned = align(before, after)
    assert sorted([*aligned.pairs.values(), *aligned.dropped]) == list(range(aligned.same, len(before)))
    assert list(aligned.states) == list(range(aligned.same, len(after)))
    for index, state in aligned.states.items():
        assert (index in aligned.pairs) == (state not in ("new", "doubled"))
        if state in ("kept", "moved"):
            assert after[index].meaning == before[aligned.pairs[index]].meaning


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("2031-05-04T10:11:12.5+00:00", "2031-05-05 09:00"),
        ("Sunday, May 4, 2031", "Mon 5 May 2031"),
        ("9:05 PM", "21:06:01"),
        ("1935655872", "1935655873123"),
        ("/tmp/tmpa1b2/x.py", "/tmp/pytest-of-ann/pytest-3/test_a0/x.py"),
        ("123e4567-e89b-42d3-a456-426614174000", "00000000-0000-4000-8000-000000000000"),
    ],
)
def test_what_differs_from_run_to_run_is_passed_over(one, other):
    assert (
        without_volatile_text(f"At {one}, go.")
        == without_volatile_text(f"At {other}, go.")
        != without_volatile_text(f"At {other}, stop.")
    )


def test_other_numbers_are_not():
    assert (
        without_volatile_text("Worker 1 of 12 has 3.5 GB in /srv/tmp/a.") == "Worker 1 of 12 has 3.5 GB in /srv/tmp/a."
    )
