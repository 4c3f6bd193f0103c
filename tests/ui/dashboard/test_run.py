import re

from tests.agents import Agent, delegating, one_by_one
from tests.programs import fetch, numbered, turn_of
from tests.ui.dashboard.driver import in_loop, viewing


async def choose(viewer, title):
    viewer.app.state.show_pane(title)
    await viewer.settle()


@in_loop
async def test_a_run_opens_on_its_waterfall_which_follows_the_cursor_both_ways():
    async with viewing(one_by_one(*delegating("gpt-4o")), size=(160, 48)) as viewer:
        assert "2,700 in · 170 out · an estimated $0.0084" in viewer.screen
        assert "context:" not in viewer.pane("Run")
        bars = {line.split()[1]: line for line in viewer.pane("Run").splitlines() if line.lstrip().startswith("turn")}
        assert "█━━━" in bars["0"]
        assert bars["0"].index("█") < bars["1"].index("█") < bars["2"].index("█")
        await choose(viewer, "Run")
        await viewer.press("up")
        assert viewer.player.turn.number == 1
        await viewer.press("up", "T")
        assert ("turn 1" in viewer.pane("Transcript"), "turn 0" in viewer.pane("Transcript")) == (True, False)
        await viewer.press("escape")
        assert "turn 0" in viewer.pane("Transcript")


@in_loop
async def test_one_key_goes_from_a_call_to_its_result_and_back():
    async with viewing(one_by_one(*delegating()), at="1") as viewer:
        start = viewer.player.position
        await viewer.press("o")
        assert viewer.player.position == viewer.player.timeline.turns[2].position
        await viewer.press("o")
        assert viewer.player.position == start


@in_loop
async def test_context_shows_what_changed_and_goes_to_the_event_that_streamed_it():
    agent = Agent().say("One?").reply("An oak tree grows here. ").say("Two?")
    agent.history[1]["content"] = "An oak tree grows here."
    async with viewing(one_by_one(agent.reply("An elm.")), size=(160, 48)) as viewer:
        await choose(viewer, "Context")
        await viewer.press("enter")
        shown = viewer.pane("Context")
        assert "~ assistant 23 B turn 0, event" in " ".join(shown.split())
        assert "An oak tree grows here.[-·-]" in shown
        assert shown.index("user") < shown.index("a cache can reuse ends here") < shown.index("~ assistant")
        await viewer.press("o")
        assert viewer.player.timeline.event_number(viewer.player.position) == 1


def rows_of(viewer):
    return [" ".join(row.groups()).strip() for row in re.finditer(r"(?m)^(.) *([▸▾]?\w+ \d+) ", viewer.pane("Run"))]


@in_loop
async def test_threads_fold_and_sort_and_the_dearest_is_marked():
    async with viewing(one_by_one(*delegating("gpt-4o")), size=(160, 48)) as viewer:
        await viewer.press("2", "up", "up", "enter")
        assert rows_of(viewer) == ["▾thread 0", "turn 0", "▸thread 1", "turn 2"]
        assert "$ dearest: turn 0, $0.0035  ◔ slowest: turn " in viewer.screen
        assert re.search(r"turn 0 +\$", viewer.screen)
        await viewer.press("F")
        assert "turn 1" in rows_of(viewer)
        await viewer.press("O", "enter")
        assert rows_of(viewer) == ["▾thread 0", "turn 0", "turn 2", "▸thread 1"]
        assert "by cost" in viewer.screen


@in_loop
async def test_every_round_of_a_loop_is_marked_a_missing_cost_is_explained_and_growth_is_plotted():
    agent = Agent().say("Go.")
    for step in [*"abcde", *"zzzz"]:
        agent.reply(calls=[("look", step)], result=step * 200)
    async with viewing(one_by_one(agent), size=(160, 48)) as viewer:
        await viewer.press("2", "z")
        assert [row for row in rows_of(viewer) if row.startswith("▲")] == [f"▲ turn {n}" for n in range(5, 9)]
        assert "no cost for 9 turns: elm has no listed price" in viewer.screen
        assert "thread 0's context:" in viewer.screen


@in_loop
async def test_a_tools_request_stands_under_its_call_and_enter_opens_it_as_a_request():
    agent = Agent().say("Stock?").reply(calls=[("look", "A-1")]).reply("Two.")
    first, second = map(turn_of, agent.turns)
    async with viewing(numbered(first, fetch("/stock?sku=A-1"), second), size=(160, 48)) as viewer:
        assert "→ look: GET shop.example/stock?sku=A-1 → 200" in viewer.pane("Tools")
        await viewer.press("2", "up", "enter")
        assert "GET http://shop.example/stock?sku=A-1" in viewer.screen
        assert viewer.app.dashboard.arrangement.current.title == "Request"


@in_loop
async def test_a_long_system_prompt_can_be_read_to_its_end():
    agent = Agent(system="\n".join(f"Rule {n}." for n in range(60))).say("Hi").reply("Hello.").say("And?").reply("Bye.")
    async with viewing(one_by_one(agent), size=(160, 48)) as viewer:
        await viewer.click("▸ system prompt")
        assert "The system prompt of turn 0" in viewer.screen
        await viewer.press("escape", "P", "pagedown", "y")
        assert ("Rule 59." in viewer.screen, viewer.app.clipboard) == (True, agent.system)
        await viewer.press("escape", "5", "pageup", "down", "enter")
        assert "Rule 59." not in viewer.screen
        await viewer.press("pagedown", "pagedown")
        assert "Rule 59." in viewer.screen
