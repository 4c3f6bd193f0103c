"""What a person in a hurry does: types ahead, scrolls while it streams, and resizes."""

from textual import events

from ratatoskr.core.records import Chunk, Header
from ratatoskr.recording.writer import Writer
from ratatoskr.ui import player
from tests.support import chat, chat_reply, exchange, sse
from tests.ui.dashboard.driver import in_loop, viewing
from tests.ui.dashboard.test_dashboard import REPLY, FakeControls


@in_loop
async def test_keys_typed_ahead_of_the_screen_keep_their_order(monkeypatch):
    monkeypatch.setattr(player, "SLICE_SECONDS", 60)  # or a loaded machine may put the first hit off
    async with viewing(exchange(chat_reply("an oak", "an elm", "an oak", "an oak"))) as viewer:
        await viewer.burst("slash", *"ox", "backspace", *"ak", "enter", "n")
        assert (viewer.app.state.query, "event 3/6" in viewer.screen) == ("oak", True)
        assert "n next  N previous  esc end search" in viewer.screen
        await viewer.burst("g", "1", "enter", "right")
        assert "event 2/6" in viewer.screen


@in_loop
async def test_the_prompt_box_takes_fast_edits_and_a_paste_from_outside_it():
    controls = FakeControls()
    async with viewing(REPLY, controls=controls) as viewer:
        await viewer.burst(*"ex", "backspace", *"lm", "home", *"an", "enter")
        await viewer.press("escape")
        viewer.app.post_message(events.Paste("q\r\n樹"))
        await viewer.until("│ 樹")
        await viewer.press("enter")
        assert controls.calls == [("send", "anelm"), ("send", "q\n樹")]


@in_loop
async def test_thinking_that_was_opened_stays_open_when_a_word_in_it_is_picked():
    chunks = [chat(role="assistant", reasoning_content="ponder"), chat(reasoning_content=" on"), *chat_reply("Yes")[1:]]
    async with viewing(exchange(chunks)) as viewer:
        await viewer.press("t")
        await viewer.click("ponder on")
        assert viewer.marked == "ponder"
        await viewer.press("t", "end")
        assert "ponder" not in viewer.pane("Transcript")


@in_loop
async def test_a_search_scrolls_to_its_match_inside_a_long_event():
    rows = [f"row {n}" for n in range(200)]
    async with viewing(exchange(chat_reply("\n".join(rows)))) as viewer:
        for row in ("row 77", "row 33"):
            await viewer.type("/", row)
            assert row in [line[:39].strip() for line in viewer.screen.splitlines()]
    async with viewing(exchange([sse({"rows": rows})]), (120, 35)) as viewer:
        await viewer.type("/", "row 177")
        assert '  "row 177",' in viewer.screen
    async with viewing(exchange([], body={"rows": rows})) as viewer:
        await viewer.click("Request")
        await viewer.type("/", "row 177")
        assert '  "row 177",' in viewer.screen


@in_loop
async def test_the_wire_stays_where_it_was_scrolled_to_while_more_arrives(tmp_path):
    with Writer(tmp_path / "live.sse.zst", Header(origin="live")) as writer:
        writer.append(*exchange(chat_reply(*"x" * 40)[:-2], how=None))
        async with viewing(writer.path, follow=True) as viewer:
            for _ in range(20):
                viewer.app.dashboard.arrangement.groups["top"].on_mouse_scroll_up()
            writer.append(Chunk(10**6, 0, chat(content=" more")))
            await viewer.until("event 41/41")
            assert "→ request" in viewer.screen
            await viewer.press("end")
            assert '" more"' in viewer.screen


@in_loop
async def test_a_new_filter_shows_the_rows_around_the_cursor():
    async with viewing(exchange(chat_reply(*(f"w{n} " for n in range(90)))), at="5") as viewer:
        await viewer.type("f", "content")
        assert "▸ 5" in viewer.screen


@in_loop
async def test_a_long_text_shows_its_end_after_a_resize():
    async with viewing(exchange(chat_reply("word " * 40_000 + "FINIS"))) as viewer:
        await viewer.pilot.resize_terminal(100, 24)
        await viewer.until(" FINIS")


@in_loop
async def test_a_turn_that_ends_well_still_names_its_faults():
    chunks = chat_reply(*"abcd")
    async with viewing(exchange([*chunks[:2], b"data: {oops\n\n", *chunks[2:]]), (120, 35)) as viewer:
        (report,) = viewer.player.reports()
        assert viewer.pane("Transcript").endswith(f"\n✖ {report.title}")
        assert "invalid-json · turn 0" in viewer.screen
        await viewer.click(f"✖ {report.title}")
        assert viewer.player.position == report.position
