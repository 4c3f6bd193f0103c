"""The exported page, used in a real browser."""

import json

import pytest

from ratatoskr.core.records import Exit, Frame, Output, Raised, Start
from ratatoskr.ui.dashboard import keys
from tests.agents import LONG_THINKING, Agent, altering_its_thinking, one_by_one
from tests.programs import fetch, numbered, turn_of
from tests.share.export.support import HOSTILE, command, tool_conversation
from tests.support import chat, exchange, saved, sse
from tests.ui.web.browser import SHIFT
from tests.ui.web.firefox import FIREFOX, firefox

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 640}
AT_BOTH_WIDTHS = pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
GO_BACK = "new Promise((done) => { addEventListener('popstate', () => setTimeout(done)); history.back(); })"
SITE = Frame("agent.py", 16, "ask", "reply = client.post(url, json=body)")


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


def crashing_on_altered_thinking():
    first, refused = altering_its_thinking().turns
    crash = Raised(9_000_000, "HTTPError", "400 Bad Request", "Traceback\nHTTPError: 400 Bad Request", [SITE])
    turns = numbered(turn_of(first, frames=[SITE]), fetch("/tides", reply={"low": 5}), turn_of(refused, frames=[SITE]))
    return [Start(0, "/home/ash/shop", "/home/ash"), *turns, Output(8_000_000, "asking\n"), crash, Exit(9_100_000, 1)]


def is_on_screen(selector):
    """A script that says whether a person can see the node: nothing hides it, covers it or has scrolled it away."""
    return f"""((node) => {{
        const box = node.getClientRects()[0];
        return node.contains(document.elementFromPoint(box.left + 2, box.top + box.height / 2));
    }})([...document.querySelectorAll({json.dumps(selector)})].find((node) => node.checkVisibility()))"""


def test_text_stays_text_and_the_keys_move_as_in_the_dashboard(page):
    with page(tool_conversation(HOSTILE)) as tab:
        shown = HOSTILE.replace("\x1b", "␛").replace("\u202e", "⟨U+202E⟩").replace("\x85", "␤")
        assert (tab.texts(".assistant p"), tab.value("document.images.length")) == ([shown], 0)
        tab.press("b", "b")
        assert tab.texts(".assistant p") == [HOSTILE[:5]]
        tab.click("#replaying button")
        assert (tab.texts(".assistant p"), tab.texts(".notice")) == ([shown], [])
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


def test_a_jump_hides_nothing_and_a_notice_lasts_only_while_it_is_true(page):
    with page(delegating()) as tab:
        tab.press("2")
        tab.click(".branch.thread:not(:first-child) .link", "only this thread")
        assert [heading[:6] for heading in tab.texts("article h2")] == ["Turn 1"]
        assert tab.texts(".notice output") == ["Only thread 1 is in the transcript"]
        tab.press("g", *"turn:0", "Enter")
        assert (len(tab.texts("article")), tab.texts(".notice")) == (3, [])
        tab.press("g", "3", "Enter")
        assert (tab.texts("#detail h2"), len(tab.texts("article"))) == (["message · event 3 · stream 0"], 3)
        tab.press("g", *"turn:9", "Enter")
        assert tab.texts(".notice output") == ["There is no turn 9 on this page"]
        tab.press("/", *"TWO (a.k", "Enter")  # three deltas hold it
        assert (tab.texts("article .hit"), tab.texts("#found b")) == (["two (a.k"], ["1 of 1 in the transcript"])
        assert len(tab.texts("article")) == 3


@AT_BOTH_WIDTHS
def test_search_counts_every_match_and_brings_each_into_view(page, size):
    filler = "Nothing here.\n" * 100
    agent = Agent(system=f"{filler}Mind the rowan.").say("Look.")
    agent.reply(thinking=f"{filler}A rowan?", calls=[("look", "x")], result=f"rowan\n{filler}rowan")
    agent.refuse(500, "The rowan fell.")
    with page(one_by_one(agent), **size) as tab:
        tab.press("t", "/", *"rowan", "Enter")
        seen = []
        for _ in range(8):
            assert tab.value(is_on_screen(".hit.current")), seen
            seen += tab.texts("#found b")
            tab.press("n")
        assert seen[:5] == [f"{number} of 5 in the transcript" for number in range(1, 6)]
        assert seen[5].endswith("in the findings") and seen[7].endswith("on the wire")
        tab.press("Escape")
        assert (tab.texts(".hit"), tab.texts(".notice")) == ([], [])


@AT_BOTH_WIDTHS
def test_the_path_from_a_crash_to_the_repair(page, size):
    clipboard = "navigator.clipboard.writeText = async (text) => (window.copied = text)"
    with page(crashing_on_altered_thinking(), before=clipboard, **size) as tab:
        assert tab.texts(".finding h2 b") == ["error[history-altered]", "error[http-error]", "error[program-crashed]"]
        assert tab.texts(".consequences .consequences .finding h2 b") == ["error[program-crashed]"]
        assert tab.texts(".source :is(code, pre)") == ["agent.py:16", SITE.text]
        assert tab.texts(".finding .stretches :is(del, ins)") == ["low", "high", "·↵\n"]

        tab.click(".link", "both versions")
        if size is PHONE:
            tab.click("#layout", "Side by side")
        was, sent = ("".join(tab.texts(f"#version-lines pre:{side}-child")) for side in ("first", "last"))
        assert was == LONG_THINKING.replace(" \n", "·↵\n")
        assert sent == LONG_THINKING.replace("200 is low", "200 is high").strip()
        assert (tab.texts("#versions del.current"), tab.value(is_on_screen("del.current"))) == (["low"], True)
        tab.press("n")
        assert (tab.texts("#difference"), tab.value(is_on_screen("ins.current"))) == (["2 of 2 differences"], True)
        tab.value(GO_BACK)

        tab.click(".link", "request /messages/1/content/0")
        assert tab.value(is_on_screen(".fault .stretches del"))
        assert tab.texts(".neighbour")[-1].endswith("result · fine")
        tab.value(GO_BACK)
        assert tab.value(is_on_screen(".finding.now dd .link"))

        tab.click(".link", "turn 0, event")
        assert (tab.texts(".landed p"), tab.value(is_on_screen(".landed mark"))) == ([LONG_THINKING], True)
        assert tab.texts(".traffic .body p") == ['{"low": 5}']
        assert [text.lower() for text in tab.texts("aside h3")] == ["output", "crashed"]
        tab.click(".leads .link", "GET shop.example/tides")
        assert tab.texts(".traffic.landed .request") == ["GET http://shop.example/tides"]
        tab.click("#back button" if size is PHONE else ".tab-findings")
        tab.until("$('findings').checkVisibility()")

        tab.click(".copy")
        (repair,) = tab.texts(".command pre")
        assert tab.until("window.copied") == repair and repair.startswith("ratatoskr resend in.sse.zst --turn 2 --")
        assert tab.value(
            "[...document.querySelectorAll('.command pre span')].every((w) => w.getClientRects().length < 2)"
        )


def test_each_link_to_the_wire_opens_the_row_that_it_names(page):
    with page(exchange([chat(role="assistant"), chat(content="Gale")], how="error")) as tab:
        tab.click(".finding .link", "close after event 1")
        assert tab.texts("#detail h2") == ["close · stream 0"]
        tab.value(GO_BACK)
        tab.click(".finding dd .link:last-child", "event 1")
        assert tab.texts("#detail h2") == ["message · event 1 · stream 0"]


def test_a_finding_is_whole_and_its_turn_is_not_green_on_a_phone(page, tmp_path):
    with page(broken_call(), **PHONE) as tab:
        (found,) = json.loads(command("check", tmp_path / "in.sse.zst", "--json").stdout)["findings"]
        (card,) = tab.texts(".finding")
        assert all(words in card for words in ("turn 0", f"event {found['event']}", found["cause"], found["advice"]))
        tab.click(".link", "turn 0")
        assert (tab.texts(".summary b.error"), tab.texts(".finding")) == (["done, with 1 error"], [])
        for key, name in zip("1239", ("transcript", "run", "wire", "findings"), strict=True):
            tab.press(key)
            size = tab.value(f"[innerWidth, $('{name}').scrollWidth <= 360, $('{name}').clientHeight > 400]")
            assert size == [360, True, True]


def test_a_phone_shows_long_event_numbers_and_names_whole(page):
    name = "response.function_call_arguments.delta"
    with page(exchange([sse("x", event=name) * 10_001]), **PHONE) as tab:
        tab.press("g", *"10000", "Enter")
        assert tab.texts(".row.now span")[:2] == ["10000", name]
        assert tab.value("[...document.querySelectorAll('.row.now span')].every((s) => s.scrollWidth <= s.clientWidth)")


def test_a_long_request_keeps_what_is_new_and_what_surrounds_each_change(page):
    agent = Agent(tools=[f"tool_{number}" for number in range(200)])  # they follow the messages
    agent.say("oak " * 4000 + "the ash is tall " + "elm " * 4000).reply("Yes.")
    agent.history[0]["content"] = agent.history[0]["content"].replace("tall", "ta\u200bll")
    with page(one_by_one(agent.say("And the rowan?").reply("No."))) as tab:
        tab.click("article:last-of-type .request")
        titles = ["changed · /messages/1/content · user", "new · /messages/3/content · user", "body"]
        assert tab.texts("#detail > h2")[1:] == titles
        _, changed, new, body = tab.texts("#detail > pre")
        assert "oak the ash is tallta⟨U+200B⟩ll elm" in changed and len(changed) < 300
        assert (new, "left out" in body, "tool_199" in body) == ("And the rowan?", True, True)


def test_a_long_run_lays_out_only_what_is_on_screen_and_jumps_still_land(page):
    agents = [Agent().say(f"Question {n}?").reply(thinking="Hm.\n" * (n % 7 * 5) + f"Answer {n}.") for n in range(120)]
    painted = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(done))))"
    with page(one_by_one(*agents), **PHONE) as tab:
        tab.value(painted)
        assert tab.value("turns[90].foot.checkVisibility({contentVisibilityAuto: true})") is False
        for keys_pressed, target in ((["/", *"Answer 90."], ".hit.current"), (["g", *"turn:40"], ".landed h2")):
            tab.press(*keys_pressed, "Enter")
            tab.value(painted)
            assert tab.value(is_on_screen(target))


def test_the_run_at_a_glance(page):
    prompt, question = "Know the tides. " * 100, "When is low tide at Gull Point?"
    lead, helper = Agent(system=prompt), Agent(system=prompt)
    lead.extra = {"model": "gpt-4o"}
    lead.host = "api.openai.com"
    lead.say("Plan a day at the rock pools.").reply(calls=[("look", question)])
    helper.say(question)
    for _ in range(20):
        helper.reply(calls=[("look", "again")])
    lead.reply("Go at two, and take your boots, since the rocks are wet.", usage=(9000, 500))
    with page(one_by_one(lead.turns[0], helper, lead.turns[1])) as tab:
        assert (len(tab.texts("details.system")), tab.texts("details.system p")) == (1, [])
        tab.press("2")
        assert tab.texts("#branches .name") == ["thread 0", "turn 0", "thread 1", "turn 21"]
        assert tab.texts("#branches em") == ["dearest", "slowest"]
        assert tab.texts(".why-no-cost")[0].startswith("no cost for 20 turns: ")
        assert {"waiting", "text", "tool"} <= set(
            tab.value("[...document.querySelectorAll('.bar i')].map(i => i.className)")
        )
        tab.click(".name", "thread 1")
        assert len(tab.texts(".branch:not(.thread) .marks b")) >= 20
        tab.click(".choices button", "By cost")
        assert tab.texts("#branches .name")[:4] == ["thread 0", "turn 21", "turn 0", "thread 1"]
        tab.click("#fold-all")
        assert tab.texts("#branches .name") == ["thread 0", "thread 1"]
        tab.click("#run .link", "dearest")
        assert tab.texts(".branch.now .name") == ["turn 21"]


@pytest.mark.real
@pytest.mark.skipif(not FIREFOX, reason="needs firefox")
def test_the_path_in_firefox(tmp_path):
    def click(words):
        tab.value(f"[...document.querySelectorAll('.link')].find((link) => link.innerText.includes('{words}')).click()")

    command("export", saved(tmp_path / "in.sse.zst", crashing_on_altered_thinking()), "-o", tmp_path / "out.html")
    with firefox(tmp_path / "profile") as tab:
        tab.open((tmp_path / "out.html").as_uri())
        for words, target in (("both versions", "del.current"), ("request /", ".fault .stretches del")):
            click(words)
            assert tab.value(is_on_screen(target))
            tab.value(GO_BACK)
            assert tab.value(is_on_screen(".finding.now dd .link"))
        tab.value("search('Tide 300')")
        assert tab.value(is_on_screen(".hit.current"))
