import json

import pytest

from ratatoskr.analysis.check import causes
from ratatoskr.analysis.check.answer import as_one_answer
from ratatoskr.analysis.check.catalogue import catalogue
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.diagnostics import diagnostics
from ratatoskr.core.printing import Terminal
from ratatoskr.core.records import Exit, Raised
from tests.agents import Agent, one_by_one
from tests.analysis.check.support import check
from tests.programs import fetch, numbered, through_gateway, turn_of
from tests.support import chat, chat_reply, exchange, sse, timeline_of


def answer(records, **options):
    """Each finding as its code, its severity and the code of its cause."""
    with timeline_of(records) as timeline:
        found = as_one_answer(timeline, Checker(timeline).reports(timeline.last), **options)
    return [(one.code, one.severity, None if one.caused_by is None else found[one.caused_by].code) for one in found]


def printed(records):
    with timeline_of(records) as timeline:
        found = as_one_answer(timeline, Checker(timeline).reports(timeline.last))
        return list(diagnostics(timeline, found, Terminal(width=200)))


def crashing(records, kind, message):
    end = records[-1].t
    return [*records, Raised(end + 1, kind, message), Exit(end + 2, 1)]


def cut_by_its_limit():
    role, text, *_ = chat_reply('{"a": ')
    body = {"model": "elm", "max_tokens": 2, "stream": True, "messages": [{"role": "user", "content": "Hi."}]}
    finish = chat().replace(b'"finish_reason": null', b'"finish_reason": "length"')
    return exchange([role, text, finish, sse("[DONE]")], body=body)


def test_every_name_in_a_link_is_a_code_a_case_or_a_group():
    known = {"leaves-unread", "follows-unread"}
    for code, kind in catalogue().items():
        known |= {code, f"{kind.group}/*", *(f"{code}/{case.replace(' ', '_')}" for case in ["", *kind.when])}
    assert {name for link in causes._LINKS for name in f"{link.causes} {link.symptoms}".split()} - known == set()


def test_a_note_that_explains_a_crash_becomes_a_warning_and_leads():
    records = crashing(cut_by_its_limit(), "JSONDecodeError", "Expecting value")
    assert answer(records) == [("cut-by-limit", "warning", None), ("program-crashed", "error", "cut-by-limit")]
    lines = printed(records)
    assert lines[0].startswith("In turn 0, a token limit cut the reply short: ")
    assert "   = then:  the program crashed (program-crashed, turn 0)" in lines
    assert "   = cause: It follows from cut-by-limit in turn 0." in lines


def test_a_crash_that_the_reply_cannot_explain_has_no_cause():
    records = crashing(cut_by_its_limit(), "ZeroDivisionError", "division by zero")
    assert answer(records) == [("program-crashed", "error", None), ("cut-by-limit", "note", None)]


def test_a_cause_that_is_ignored_leaves_no_index_behind():
    records = crashing(cut_by_its_limit(), "JSONDecodeError", "Expecting value")
    assert answer(records, keep=lambda one: one.code != "cut-by-limit") == [("program-crashed", "error", None)]


def test_a_limit_that_empties_a_call_is_the_cause_of_the_loop():
    history, records = [{"role": "user", "content": "Write it."}], []
    for number in range(4):
        call = {"type": "tool_use", "id": f"toolu_{number}", "name": "write", "input": {}}
        message = {"type": "message", "id": "m", "role": "assistant", "content": [call], "stop_reason": "max_tokens"}
        message |= {"model": "elm", "usage": {"input_tokens": 50, "output_tokens": 64}}
        body = {"model": "elm", "max_tokens": 64, "messages": history}
        options = {"url": "http://a/v1/messages", "content_type": "application/json", "body": body}
        records.append(exchange([json.dumps(message).encode()], **options))
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": "Give the text."}
        history = [*history, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert answer(numbered(*records))[:2] == [
        ("cut-by-limit", "warning", None),
        ("call-loop", "warning", "cut-by-limit"),
    ]


@pytest.mark.parametrize(("failing", "cause"), [(range(4), "request-failed"), ([0], None)])
def test_a_loop_is_put_down_only_to_a_fault_that_comes_round_with_it(failing, cause):
    agent, records = Agent().say("Look."), []
    for number in range(4):
        agent.reply(calls=[("look", "oak")], result="The shop is unavailable.")
        records += [turn_of(agent.turns[-1]), fetch("/oak", status=503 if number in failing else 200)]
    assert ("call-loop", "warning", cause) in answer(numbered(*records))


def test_a_failure_on_both_sides_of_a_gateway_starts_behind_it():
    outer, inner = (Agent(host=host).say("Hi.").refuse(503).turns[0] for host in ("127.0.0.1:4000", "vendor"))
    found = check(numbered(through_gateway(outer, inner)))
    assert [(one.turn, one.caused_by) for one in found] == [(1, None), (0, 0)]


def test_a_failure_that_the_run_survived_does_not_lead():
    agent = Agent().say("Hi.").refuse(503).reply("<think>Hm.</think>").say("Dear {name}, [object Object]")
    agent.reply(calls=[("nothing", "x")])
    codes = [code for code, _, _ in answer(one_by_one(agent))]
    assert codes.index("unknown-tool") < codes.index("http-error") < codes.index("think-tags")


def test_a_quirk_of_every_turn_is_one_finding():
    records = numbered(*(exchange(chat_reply("<think>", f"{n}</think>Six.")) for n in range(5)))
    with timeline_of(records) as timeline:
        (only,) = as_one_answer(timeline, Checker(timeline).reports(timeline.last))
    assert (only.code, only.turn, only.turns) == ("think-tags", 0, (0, 1, 2, 3, 4))


def test_with_no_finding_it_says_what_the_run_did():
    agent = Agent().say("Look twice.").reply(calls=[("look", "oak"), ("look", "elm")]).reply("Two trees.")
    assert printed([*one_by_one(agent), Exit(9_000_000, 0)])[:4] == [
        'The run began with "Look twice."',
        "The model called look (2 times).",
        'The last reply, in turn 1, was "Two trees."',
        "The program exited with status 0.",
    ]
