"""The exported page, used in a real browser."""

import json

import pytest
from msgspec.structs import replace

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.findings import Blame, Versions
from ratatoskr.share.export import html as html_export
from ratatoskr.timeline.request import Origin
from ratatoskr.ui.dashboard import keys
from tests.agents import Agent, one_by_one
from tests.share.export.support import HOSTILE, command, tool_conversation
from tests.support import chat, exchange, saved, sse
from tests.ui.web.browser import SHIFT


@pytest.fixture
def page(browser, tmp_path):
    def opened(records, **size):
        command("export", saved(tmp_path / "in.sse.zst", records), "-o", tmp_path / "out.html")
        return browser.opened((tmp_path / "out.html").as_uri(), **size)

    return opened


def delegating():
    lead, helper = Agent(), Agent(system="Know the tides.")
    lead.say("Plan a day at the rock pools.").reply(calls=[("look", "When is low tide at Gull Point?")])
    helper.say("When is low tide at Gull Point?").reply("At five past two (a.k.a. 14:05).")
    lead.reply("Go at two.")
    return one_by_one(lead.turns[0], helper, lead.turns[1])


def broken_call():
    call = {"index": 0, "id": "call_1", "function": {"name": "weather", "arguments": '{"city": Oslo}'}}
    return exchange([chat(role="assistant", tool_calls=[call]), chat("tool_calls"), sse("[DONE]")])


def test_text_stays_text_and_the_keys_move_as_in_the_dashboard(page):
    with page(tool_conversation(HOSTILE)) as tab:
        shown = HOSTILE.replace("\x1b", "␛").replace("\u202e", "⟨U+202E⟩").replace("\x85", "␤")
        assert (tab.texts(".assistant p"), tab.value("document.images.length")) == ([shown], 0)
        tab.press("b", "b")
        assert tab.texts(".assistant p") == [HOSTILE[:5]]
        tab.press("[")
        assert tab.texts(".summary b") == ["done"]
        tab.press("ArrowRight", modifiers=SHIFT)
        assert len(tab.texts("article")) == 2
        tab.press("Home", *"+++", " ")
        tab.until("document.querySelector('#place').textContent.startsWith('16 / 16')")
        tab.press("?")
        assert {"/", "g", "!", "shift+left"} <= set(tab.texts("dialog kbd"))
        ours = tab.value("Object.entries(KEYS).map(([name, [keys]]) => [name, keys[0]])")
    arrows = str.maketrans({"←": "left", "→": "right", "↑": "up", "↓": "down"})
    theirs = {name: keys.shown(key.keys).translate(arrows).replace("esc", "escape") for name, key in keys.KEYS.items()}
    assert dict(ours).items() - theirs.items() <= {("pane", "1")}


def test_the_overview_leads_to_threads_and_search_and_go_to_to_places(page):
    with page(delegating()) as tab:
        assert tab.texts("button.branch .name") == ["thread 0", "turn 0", "thread 1", "turn 1", "turn 2"]
        assert tab.texts("#totals") == ["3 turns · 2.08 s · 30 in · 15 out"]
        tab.click(".branch", "thread 1")
        assert [heading[:6] for heading in tab.texts("article h2")] == ["Turn 1"]
        tab.press("/", *"TWO (a.k", "Enter")  # three deltas hold it
        assert (tab.texts(".hit"), tab.texts("#message output")) == (["two (a.k"], ["1 of 1 match, in the transcript"])
        tab.press("/", *"finish_reason", "Enter", "n")
        assert (tab.texts("#detail .hit"), tab.texts("#message output")[0][:4]) == (["finish_reason"], "2 of")
        tab.press("Escape", "g", *"turn:1", "Enter")
        assert (len(tab.texts("article")), tab.texts(".hit")) == (2, [])
        tab.press("g", "3", "Enter")
        assert tab.texts("#detail h2") == ["message · event 3 · stream 0"]
        tab.press("g", *"turn:9", "Enter")
        assert tab.texts("#message output") == ["There is no turn 9 on this page"]


def test_a_finding_is_whole_and_its_turn_is_not_green_on_a_phone(page, tmp_path):
    with page(broken_call(), width=360, height=640) as tab:
        (found,) = json.loads(command("check", tmp_path / "in.sse.zst", "--json").stdout)["findings"]
        (card,) = tab.texts(".finding")
        assert all(words in card for words in ("turn 0", f"event {found['event']}", found["cause"], found["advice"]))
        tab.click(".link", "turn 0")
        assert (tab.texts(".summary b.error"), tab.texts(".finding")) == (["done, with 1 error"], [])
        for key, name in zip("1239", ("transcript", "run", "wire", "findings"), strict=True):
            tab.press(key)
            size = tab.value(f"[innerWidth, $('{name}').scrollWidth <= 360, $('{name}').clientHeight > 400]")
            assert size == [360, True, True]


def test_a_finding_about_a_request_shows_both_versions_and_leads_to_the_origin(page, monkeypatch):
    def blamed(timeline, turns):
        (report,) = Checker(timeline).reports(timeline.last)
        blame = Blame("/messages/1", Origin(0, timeline.events[1], True), Versions("oak \n", "oak"))
        return [replace(report, blame=blame)]

    monkeypatch.setattr(html_export, "findings_of", blamed)
    with page(broken_call()) as tab:
        assert tab.texts(".finding pre div, .finding code") == ['was:  "oak \\n"', 'sent: "oak"', "/messages/1"]
        tab.click(".link", "turn 0, event 1")
        assert tab.texts("#detail h2") == ["message · event 1 · stream 0"]


def test_what_is_new_in_a_long_request_is_shown_wherever_it_lies(page):
    agent = Agent(tools=[f"tool_{number}" for number in range(200)])  # they follow the messages
    agent.say("oak " * 8000).reply("Yes.").say("And the rowan?").reply("No.")
    with page(one_by_one(agent)) as tab:
        tab.click("article:last-of-type .request")
        assert tab.texts("#detail h2")[1:] == ["new · /messages/3/content · user", "body"]
        *_, new, body = tab.texts("#detail pre")
        assert (new, "left out" in body, "tool_199" in body) == ("And the rowan?", True, True)
