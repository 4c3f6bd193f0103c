"""Healthy runs, damaged at random in each way that an application can, must get a finding at the damaged element."""

import copy
import json
import random

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.repairs import pointer_to
from ratatoskr.core.pointer import JsonEdit, edited, lookup
from tests.agents import RESENDING, Agent, one_by_one
from tests.support import timeline_of

TEXTS = {
    "trimmed": lambda text: text.strip(),
    "cut": lambda text: text[: len(text) // 2],
    "headless": lambda text: text[4:],
    "mojibake": lambda text: text.encode().decode("latin-1"),
    "ascii": lambda text: text.encode("ascii", "replace").decode(),
    "escaped": lambda text: json.dumps(text),
    "twice": lambda text: text * 2,
    "squeezed": lambda text: text.replace(" ", ""),
}
SEEDS = 24
HARMLESS = ("trimmed",)


def healthy(dialect, rounds, calls):
    """An agent whose next request sends back a reply with thinking, text and, if `calls`, that many calls."""
    agent = Agent(dialect)
    for number in range(rounds):
        agent.say(f"Question {number}?").reply(calls=[("look", f"page {number}")], result=f"Result {number}.")
        agent.reply(f"Answer {number} is long enough to be told from any other answer.")
    agent.say("And the last one?")
    made = [("look", f"café {number}") for number in range(calls)]
    agent.reply(
        "The café by the quay opens at nine, and shuts at four.\n", thinking="Let mé see the hours.\n", calls=made
    )
    return agent if calls else agent.say("Thanks. And on Sunday?")


def elements_of(agent):
    url = agent.turns[0]["url"]
    return agent.dialect.read_request(url, agent.body()).elements


def findings(agent, body, refusal=None):
    (agent.refuse(400, refusal) if refusal else agent.reply("Fine.")).turns[-1]["body"] = body
    with timeline_of(one_by_one(agent)) as timeline:
        return [each for each in Checker(timeline).reports(timeline.last) if each.code != "http-error"]


def message_of(pointer):
    return "/".join(pointer.split("/")[:3])


def dropped(body, pointer):
    """Without the element, and without its message if that leaves it empty."""
    body = edited(body, [JsonEdit("drop", pointer)])
    left = lookup(body, message_of(pointer)) if pointer != message_of(pointer) else {"content": True}
    is_empty = not any(left.get(key) for key in ("content", "parts", "tool_calls", "summary"))
    return edited(body, [JsonEdit("drop", message_of(pointer))]) if is_empty else body


RUNS = {"rounds": st.integers(0, 2), "calls": st.integers(0, 2)}


@pytest.mark.parametrize("dialect", RESENDING)
@settings(max_examples=6)
@given(**RUNS)
def test_a_healthy_run_has_no_finding(dialect, rounds, calls):
    agent = healthy(dialect, rounds, calls)
    assert [each.code for each in findings(agent, agent.body()) if each.severity != "note"] == []


@pytest.mark.parametrize("dialect", RESENDING)
@settings(max_examples=15)
@given(**RUNS, kind=st.sampled_from(["text", "thinking"]), how=st.sampled_from(list(TEXTS)), refuse=st.booleans())
def test_altered_text_is_found_and_repaired(dialect, rounds, calls, kind, how, refuse):
    agent = healthy(dialect, rounds, calls)
    body, ours = agent.body(), [each for each in elements_of(agent) if (each.kind, each.role) == (kind, "assistant")]
    assume(ours and ours[-1].value.endswith("\n"))
    leaf = pointer_to(lookup(body, ours[-1].pointer), ours[-1].value, ours[-1].pointer)
    damaged = edited(body, [JsonEdit("set", leaf, TEXTS[how](ours[-1].value))])
    is_refused = refuse and kind == "thinking"
    found = findings(agent, damaged, "The signature is not valid." if is_refused else None)
    (report,) = [each for each in found if each.code == "history-altered"]
    assert report.severity == ("error" if is_refused else "note" if how in HARMLESS else "warning")
    assert (report.blame.pointer, report.blame.origin.turn) == (ours[-1].pointer, report.turn - 1)
    assert edited(damaged, report.blame.repair) == body
    assert [each for each in found if each.severity != "note"] in ([], [report])


@pytest.mark.parametrize("dialect", RESENDING)
@settings(max_examples=20)
@given(**RUNS, how=st.sampled_from(["drop", "double"]), choice=st.integers(0, 20), refuse=st.booleans())
def test_a_lost_or_doubled_part_is_found_once(dialect, rounds, calls, how, choice, refuse):
    agent = healthy(dialect, rounds, calls)
    body, elements = agent.body(), elements_of(agent)
    last = max(at for at, each in enumerate(elements) if each.value == "And the last one?")
    parts = [
        each
        for each in elements[last + 1 :]
        if each.kind in ("call", "result") or (each.kind, each.role) == ("text", "assistant")
    ]
    part = parts[choice % len(parts)]
    if how == "drop":
        damaged = dropped(body, part.pointer)
    else:
        pointer = part.pointer if part.pointer.rpartition("/")[2].isdecimal() else message_of(part.pointer)
        assume(part.kind != "text" or pointer == part.pointer or not calls)
        damaged = edited(body, [JsonEdit("insert", pointer, copy.deepcopy(lookup(body, pointer)))])
    is_refused = refuse and part.kind != "text"
    found = findings(agent, damaged, "Bad request." if is_refused else None)
    (report,) = [each for each in found if each.severity != "note"]
    assert report.severity == ("error" if is_refused else "warning")
    assert report.turn == len(agent.turns) - 1
    places = [int(each.split("/")[2]) for each in (report.blame.pointer, part.pointer)]
    assert abs(places[0] - places[1]) <= calls + 1


@pytest.mark.parametrize("dialect", RESENDING)
@pytest.mark.parametrize("value", [{}, {"input": "cafe 0"}, {"input": "café 0café 0"}])
def test_altered_arguments_are_found_and_repaired(dialect, value):
    agent = healthy(dialect, 1, 1)
    body, call = agent.body(), [each for each in elements_of(agent) if each.kind == "call"][-1]
    leaf = pointer_to(lookup(body, call.pointer), call.value, call.pointer)
    damaged = edited(body, [JsonEdit("set", leaf, json.dumps(value) if isinstance(call.value, str) else value)])
    (report,) = [each for each in findings(agent, damaged) if each.severity != "note"]
    assert (report.code, report.blame.pointer) == ("history-altered", call.pointer)
    assert edited(damaged, report.blame.repair) == body


@pytest.mark.parametrize("dialect", RESENDING)
def test_lost_instructions_are_found_and_repaired(dialect):
    agent = healthy(dialect, 1, 0)
    body, system = agent.body(), next(each for each in elements_of(agent) if each.kind == "system")
    holder = (
        message_of(system.pointer) if system.pointer.startswith("/messages") else f"/{system.pointer.split('/')[1]}"
    )
    damaged = edited(body, [JsonEdit("drop", holder)])
    (report,) = [each for each in findings(agent, damaged) if each.severity != "note"]
    assert (report.code, edited(damaged, report.blame.repair)) == ("history-lost", body)


@pytest.mark.parametrize("dialect", RESENDING)
@pytest.mark.parametrize("purpose", ["window", "hand-off", "renamed ids", "cleared results"])
def test_what_applications_do_on_purpose_is_at_most_a_note(dialect, purpose):
    agent = healthy(dialect, 2, 1)
    if purpose == "window":
        agent.history = agent.history[agent.history.index(agent.dialect.history.user_message("Question 1?")) :]
    elif purpose == "hand-off":
        agent.system, agent.tools = "You sell tickets, and do nothing else.", ["look", "sell"]
    else:
        old, new = ('"call_', '"mine_') if purpose == "renamed ids" else ("Result 0.", "[cleared]")
        agent.history = json.loads(json.dumps(agent.history).replace(old, new).replace('"mine_id"', '"call_id"'))
    assert [each.code for each in findings(agent, agent.body()) if each.severity != "note"] == []


def calls_and_results(agent, body):
    """The ids of the calls that lack a result, and the results without their copies."""
    elements = agent.dialect.read_request(agent.turns[0]["url"], body).elements
    results = [element for element in elements if element.kind == "result"]
    calls = {element.id for element in elements if element.kind == "call"}
    return calls - {result.id for result in results}, {
        (result.id or at, json.dumps(result.value)) for at, result in enumerate(results)
    }


def damaged_at_random(agent, chance):
    body = agent.body()
    for _ in range(chance.randint(1, 3)):
        elements = agent.dialect.read_request(agent.turns[0]["url"], body).elements
        part = chance.choice([element for element in elements if element.role != "system"][-8:])
        how, message = chance.choice(["drop", "drop message", "double", "rename", "cut"]), message_of(part.pointer)
        old = part.id if how == "rename" else part.value
        leaf = pointer_to(lookup(body, part.pointer), old, part.pointer) if old and isinstance(old, str) else None
        if how == "drop":
            body = dropped(body, part.pointer)
        elif how == "drop message":
            body = edited(body, [JsonEdit("drop", message)])
        elif how == "double":
            body = edited(body, [JsonEdit("insert", message, lookup(body, message))])
        elif leaf:
            body = edited(body, [JsonEdit("set", leaf, old[: len(old) // 2])])
    return body


@pytest.mark.parametrize("dialect", RESENDING)
def test_a_repair_never_does_harm(dialect):
    repairs = 0
    for seed in range(SEEDS):
        chance = random.Random(seed)
        agent = healthy(dialect, chance.randint(1, 2), chance.randint(0, 2))
        body, refusal = damaged_at_random(agent, chance), chance.choice([None, "Bad request."])
        unanswered, results = calls_and_results(agent, body)
        # A refusal is given only one cause, so the faults are compared as if the server had taken both requests.
        faults = findings_of_next(agent, body)
        for report in findings_of_next(agent, body, refusal) if refusal else faults:
            if report.blame and report.blame.repair:
                repairs += 1
                repaired = edited(body, report.blame.repair)
                still_unanswered, kept = calls_and_results(agent, repaired)
                assert still_unanswered <= unanswered, seed
                assert len(kept) >= len(results), seed
                codes = {found.code for found in findings_of_next(agent, repaired) if found.severity != "note"}
                known = {found.code for found in [report, *faults]}
                if report.code in ("tool-without-result", "result-without-call"):  # these hide what else was lost
                    known.add("history-lost")
                assert codes <= known, seed
    assert repairs > SEEDS / 4


def findings_of_next(agent, body, refusal=None):
    found = findings(agent, body, refusal)
    agent.turns.pop()
    return found


def test_a_lasting_fault_is_one_finding_for_its_thread():
    agent = Agent()
    for number in range(8):
        agent.say(f"Question {number}?").reply(f"Café number {number} is the one by the quay, with the green door.")
        agent.history[-1]["content"] = agent.history[-1]["content"].encode().decode("latin-1")
    with timeline_of(one_by_one(agent)) as timeline:
        (report,) = Checker(timeline).reports(timeline.last)
    assert (report.code, report.turn, report.count > 1) == ("history-altered", 1, True)


def test_a_masked_password_is_no_damage():
    agent = Agent().say("Sign me up.").reply(calls=[("look", "hunter2")])
    body = json.loads(json.dumps(agent.body()).replace("hunter2", "[masked-1]"))
    assert findings(agent, body) == []
