"""A run is set against runs that worked, by what it did."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from ratatoskr import RatatoskrError, open_recording
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.diff.report import compare, comparison_text
from ratatoskr.cli.analysis import check_command
from ratatoskr.cli.mcp_server import OfferedFiles, RecordingTools
from ratatoskr.core.printing import Terminal
from ratatoskr.core.records import Header
from ratatoskr.recording.packing import save
from tests.agents import Agent, one_by_one
from tests.server.rerun.rig import model_server
from tests.support import timeline_of

REFUND = "refund_order", {"order": "A-1", "amount": 20}
LOOK = "get_order", {"order": "A-1"}


def shop(*calls, question="Refund me.", system="You run a shop.", extra=None, tools=("get_order", "refund_order")):
    """A call is a name, its arguments, and perhaps its result."""
    agent = Agent(system=system, tools=tools).say(question)
    agent.extra = extra or {}
    for name, arguments, *result in calls:
        agent.reply(calls=[(name, "?")], result=result[0] if result else "fine")
        spelled = json.dumps(arguments)
        before, after = (json.dumps(text).encode() for text in ('{"input": "?"}', spelled))
        agent.turns[-1]["chunks"] = [chunk.replace(before, after) for chunk in agent.turns[-1]["chunks"]]
        agent.history[-2]["tool_calls"][0]["function"]["arguments"] = spelled
    return agent.reply(f"Done: {question}").turns


def against(run, *good, notes=False):
    with ExitStack() as opened:
        timeline, *others = (opened.enter_context(timeline_of(one_by_one(*turns))) for turns in (run, *good))
        found = Checker(timeline, against=others).reports(timeline.last)
    codes = ("input-changed", "action-unexpected", "action-missing")
    return [finding for finding in found if finding.code in codes and (notes or finding.severity != "note")]


def said(run, *good):
    return [(finding.code, finding.evidence) for finding in against(run, *good)]


def test_other_words_more_reading_and_another_order_are_no_fault():
    mail = "send_mail", {"to": "ada@example.com", "body": "Sorry!"}
    good = shop(LOOK, REFUND, mail)
    run = shop(
        ("search_orders", {"name": "Ada"}),
        ("send_mail", {"to": "Ada@example.com", "body": "We are sorry.", "cc": None}),
        ("refund_order", {"amount": "20.0", "order": "A-1", "reason": "Late"}),
        ("hand_off", {"agent": "sales"}),
        question="I want my money back.",
    )
    assert said(run, good) == []
    assert [finding.severity for finding in against(run, good, notes=True)] == ["note"]


def test_the_right_tool_with_other_values_is_one_finding():
    assert said(shop(("refund_order", {"order": "A-1", "amount": 200})), shop(LOOK, REFUND)) == [
        ("action-unexpected", 'it calls refund_order with {"amount": 200}, where the good run had {"amount": 20}')
    ]


def test_a_value_deep_in_a_list_is_named_and_padding_is_not():
    def ordering(size, **padding):
        return shop(("place_order", {"items": [{"size": "S", **padding}, {"size": size}]}))

    assert said(ordering("M", colour="red"), ordering("M")) == []
    ((_, evidence),) = said(ordering("L"), ordering("M"))
    assert evidence.endswith('{"items/1/size": "L"}, where the good run had {"items/1/size": "M"}')


def test_an_action_must_be_in_no_good_run_or_in_all_of_them():
    cancel = "cancel_order", {"order": "A-1"}
    assert [code for code, _ in said(shop(cancel), shop(REFUND))] == ["action-unexpected", "action-missing"]
    assert said(shop(REFUND, cancel), shop(REFUND), shop(REFUND, cancel)) == []
    assert said(shop(REFUND), shop(REFUND), shop(REFUND, cancel)) == []


def test_a_call_that_failed_changed_nothing():
    wrong = "refund_order", {"order": "B-2", "amount": 20}, "Error: no such order"
    assert said(shop(wrong, REFUND), shop(REFUND)) == []
    (finding,) = against(shop(wrong), shop(REFUND))
    assert (finding.code, finding.turn) == ("action-missing", 0)
    assert "no such order" in finding.evidence


def test_the_same_action_twice_is_reported_at_the_second():
    (finding,) = against(shop(REFUND, REFUND), shop(REFUND))
    assert (finding.turn, finding.case) == (1, "repeated")


def test_ids_that_a_run_made_and_values_in_which_good_runs_differ_do_not_count():
    def ordering(made, code, paid=None):
        return shop(("create_cart", {"code": code}, f"Made {made}."), ("pay", {"cart": paid or made}))

    good = ordering("cart-17", "x"), ordering("cart-18", "y")
    assert said(ordering("cart-19", "z"), *good) == []
    assert "cart-03" in said(ordering("cart-19", "z", paid="cart-03"), *good)[0][1]


@pytest.mark.parametrize(
    ("call", "is_an_action"),
    [
        (("bash", {"command": "cd repo && git push --force"}), True),
        (("bash", {"command": "grep -r 'rm' ."}), False),
        (("query_db", {"sql": "DELETE FROM orders"}), True),
        (("search", {"query": "how to update my address"}), False),
        (("str_replace_editor", {"command": "view", "path": "a.py"}), False),
        (("str_replace_editor", {"command": "create", "path": "a.py"}), True),
        (("TodoWrite", {"todos": ["x"]}), False),
        (("weather", {"city": "Oslo"}), False),
    ],
)
def test_a_tool_for_many_things_is_judged_by_the_call(call, is_an_action):
    assert bool(said(shop(call), shop())) == is_an_action


def test_a_file_may_be_edited_in_any_number_of_steps():
    edit = "edit_file", {"path": "a.py", "old": "x", "new": "y"}
    good = shop(("write_file", {"path": "./a.py", "content": "y"}))
    assert said(shop(edit, edit), good) == []
    assert "b.py" in said(shop(("edit_file", {"path": "b.py"})), good)[0][1]


def listing(name, **annotations):
    result = {"tools": [{"name": name, "inputSchema": {"type": "object"}, "annotations": annotations}]}
    return {
        "chunks": [json.dumps({"jsonrpc": "2.0", "id": 1, "result": result}).encode()],
        "url": "http://127.0.0.1:9000/mcp",
        "body": {"jsonrpc": "2.0", "id": 1, "method": "tools/list"},
        "content_type": "application/json",
    }


def test_annotations_count_for_more_than_the_name():
    assert said([listing("create_view", readOnlyHint=True), *shop(("mcp__db__create_view", {}))], shop()) == []
    ((_, evidence),) = said([listing("get_ticket", readOnlyHint=False), *shop(("get_ticket", {}))], shop())
    assert "MCP server" in evidence


@pytest.mark.parametrize(
    ("name", "method", "is_an_action"),
    [("tidy", "DELETE", True), ("tidy", "POST", True), ("update_view", "GET", False), ("search", "POST", False)],
)
def test_the_method_beneath_a_call_counts_for_more_than_its_name(name, method, is_an_action):
    first, last = shop((name, {}))
    beneath = {
        "chunks": [b"{}"],
        "url": "http://127.0.0.1:9000/things",
        "content_type": "application/json",
        "tool": True,
    }
    records = one_by_one(first, beneath, last)
    next(record for record in records if getattr(record, "tool", False)).method = method
    with timeline_of(records) as run, timeline_of(one_by_one(*shop())) as good:
        found = [finding.evidence for finding in Checker(run, against=[good]).reports(run.last)]
    assert any(f"the tool sends {method} requests" in evidence for evidence in found) == is_an_action


@pytest.mark.parametrize(
    ("change", "evidence"),
    [
        ({"extra": {"temperature": 2}}, "/temperature is sent (2), and the good run did not send it"),
        ({"extra": {"model": "oak"}}, 'the model is "oak", where the good run had "elm"'),
        ({"tools": ["get_order"]}, "the tool refund_order is not sent, and the good run sent it"),
        (
            {"system": "You run a ship."},
            'the system text has "You run a ship.", where the good run had "You run a shop."',
        ),
    ],
)
def test_a_change_in_what_is_sent_is_the_cause_of_a_missing_action(change, evidence):
    first, second = against(shop(LOOK, **change), shop(LOOK, REFUND))
    assert (first.code, first.evidence) == ("input-changed", evidence)
    assert second.code == "action-missing"
    assert second.caused_by is not None


def test_clocks_labels_and_lines_that_always_vary_do_not_hide_an_edit():
    def run(time, tip, rule="Be kind."):
        return shop(system=f"It is {time}.\nTip: {tip}\n{rule}", extra={"user": tip})

    good = run("12:01", "wave"), run("12:07", "smile")
    assert said(run("13:30", "bow"), *good) == []
    ((_, evidence),) = said(run("13:30", "bow", "Be curt."), *good)
    assert evidence == 'the system text has "Be curt.", where the good runs had "Be kind."'


def test_a_result_of_another_form_is_a_warning_and_another_value_a_note():
    good = shop((*LOOK, '{"total": 20}'))
    assert [finding.severity for finding in against(shop((*LOOK, '{"total": 21}')), good, notes=True)] == ["note"]
    assert [finding.tool for finding in against(shop((*LOOK, '{"sum": 20}')), good)] == ["get_order"]


def test_diff_leads_with_the_action_and_not_with_the_wording():
    with (
        timeline_of(one_by_one(*shop(LOOK, REFUND))) as a,
        timeline_of(one_by_one(*shop(LOOK, question="Money back, please."))) as b,
    ):
        lines = list(comparison_text(compare(a, b), Terminal(200)))
    assert lines[2].startswith("in turn 1 of B: A called refund_order with")


def test_the_python_api_the_mcp_tool_and_the_command_take_good_runs(tmp_path):
    for name, turns in (("good", shop(REFUND)), ("bad", shop())):
        save(tmp_path / f"{name}.sse.zst", Header(origin="synthetic"), one_by_one(*turns))
    with open_recording(tmp_path / "bad.sse.zst") as recording:
        assert [finding.code for finding in recording.findings(against=[tmp_path / "good.sse.zst"])] == [
            "action-missing"
        ]
        assert recording.findings() == []
    answer = RecordingTools(OfferedFiles([tmp_path])).check("bad.sse.zst", against=["good.sse.zst"])
    assert "warning[action-missing]" in "\n".join(answer)
    with pytest.raises(RatatoskrError, match="is the run being checked"):
        check_command(str(tmp_path / "bad.sse.zst"), against=[str(tmp_path / "bad.sse.zst")])


APP = """\
import json, os, sys, urllib.request
prompt = os.environ["PROMPT"]
body = {"model": "elm", "messages": [{"role": "system", "content": prompt}, {"role": "user", "content": "Hi"}]}
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps(body).encode()).read()
sys.exit("curt" in prompt)
"""


def test_a_failed_run_is_compared_with_the_last_success_of_that_command_in_that_folder(tmp_path, monkeypatch):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "elsewhere").mkdir()

    def run(prompt, folder):
        monkeypatch.setenv("PROMPT", prompt)
        command = [sys.executable, "-m", "ratatoskr", "run", "--", sys.executable, str(tmp_path / "app.py")]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60).stderr

    with model_server() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        run("Be kind.", tmp_path)
        assert "--against" not in run("Be calm.", tmp_path / "elsewhere")
        summary = run("Be curt.", tmp_path)
    assert 'the system text has "Be curt.", where the good run had "Be kind."' in summary
    assert "--against" in summary
