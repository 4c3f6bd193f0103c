from tests.agents import Agent, delegating, one_by_one
from tests.support import saved
from tests.ui.dashboard.driver import in_loop, viewing


async def choose(viewer, title):
    viewer.app.state.show_pane(title)
    await viewer.settle()


@in_loop
async def test_a_run_opens_on_its_waterfall_which_follows_the_cursor_both_ways():
    async with viewing(one_by_one(*delegating("gpt-4o")), size=(160, 48)) as viewer:
        assert "2,700 in · 170 out · an estimated $0.0084" in viewer.screen
        assert "thread 0's context: 1,000 → 1,200 tokens" in viewer.screen
        bars = {line.split()[1]: line for line in viewer.pane("Run").splitlines() if line.lstrip().startswith("turn")}
        assert "█━━━" in bars["0"]
        assert bars["0"].index("█") < bars["1"].index("█") < bars["2"].index("█")
        await choose(viewer, "Run")
        await viewer.press("up")
        assert viewer.player.turn.number == 1
        await viewer.press("up", "enter")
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
        assert '"An oak tree grows here. "       │ "An oak tree grows here."' in shown
        assert shown.index("user") < shown.index("a cache can reuse ends here") < shown.index("~ assistant")
        await viewer.press("o")
        assert viewer.player.timeline.event_number(viewer.player.position) == 1


@in_loop
async def test_a_finding_shows_both_versions_and_leads_to_either_end_and_to_resend(tmp_path):
    agent = Agent().say("One?").reply("The café is open.").say("Two?")
    agent.history[1]["content"] = "The cafÃ© is open."
    async with viewing(saved(tmp_path / "run.sse.zst", one_by_one(agent.reply("An elm."))), size=(160, 48)) as viewer:
        await viewer.press("exclamation_mark")
        assert '"The café is open."              │ "The cafÃ© is open."' in viewer.pane("Findings")
        await viewer.press("o")
        assert viewer.player.timeline.event_number(viewer.player.position) == 1
        await viewer.type("r", "")
        assert viewer.player.message.endswith("run.sse.zst --turn 1 --repair")
        await viewer.press("o", "enter")
        assert "changed · /messages/2/content" in viewer.screen
        await viewer.type("r", "")
        assert viewer.player.message.endswith("run.sse.zst --turn 1 --repair")
