"""From a finding to its fix, by the keys that a person presses."""

import json
import re

import psutil
import pytest
from msgspec.structs import replace

import ratatoskr
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Exit, Frame, Output, Raised, Request, RequestChunk
from ratatoskr.ui import player
from ratatoskr.ui.dashboard.resending import parse_flags
from tests.agents import LONG_THINKING, Agent, altering_its_thinking, one_by_one
from tests.support import chat_reply, exchange, saved, until
from tests.ui.dashboard.driver import in_loop, viewing
from tests.ui.dashboard.test_goldens import golden as golden

NARROW, WIDE = (80, 24), (160, 48)
SITE = Frame("agent.py", 7, text="reply = client.send(messages)")


def failed_run():
    """Altered thinking is refused, and the program crashes."""
    records = one_by_one(altering_its_thinking())
    for record in records:
        if isinstance(record, Request):
            record.frames = [SITE]
    crash = Raised(2_100_000, "BadRequestError", "400", "Traceback:\n  agent.py\nBadRequestError: 400", [SITE])
    return [*records, Output(2_000_000, "asking\n", "stdout"), crash, Exit(2_200_000, 1)]


@pytest.mark.parametrize("size", [NARROW, WIDE], ids=["narrow", "wide"])
@in_loop
async def test_the_cause_comes_first_and_enter_opens_its_path(size, golden):
    async with viewing(failed_run(), size) as viewer:
        await viewer.press("!")
        listed = viewer.screen
        await viewer.press("enter")
        assert f"{listed}\n{viewer.screen}" == golden
        await viewer.press("escape")
        assert viewer.screen == listed


@in_loop
async def test_enter_again_shows_the_whole_text_and_the_origin_is_where_the_versions_part():
    async with viewing(failed_run()) as viewer:
        await viewer.press("!", "enter", "enter")
        whole = " ".join(viewer.pane("Path").split())
        assert LONG_THINKING.replace("200 is low", "200 is [-low-]{+high+}").strip() + "[-·↵-]" in whole
        await viewer.press("e")
        assert "agent.py is not a source file under this folder" in viewer.screen
    agent = Agent().say("One?").reply("The old café is open.").say("Two?")
    agent.history[1]["content"] = "The old cafÃ© is open."
    async with viewing(one_by_one(agent.reply("An elm."))) as viewer:
        await viewer.press("!", "enter", "o")
        assert viewer.marked == "café"
        await viewer.press("o")
        assert "The old [-café-]{+cafÃ©+} is open." in viewer.screen


@in_loop
async def test_a_crash_is_found_however_small_the_slices_in_which_the_file_is_indexed(monkeypatch):
    advance = player.Player.advance
    monkeypatch.setattr(player.Player, "advance", lambda self, seconds=None: advance(self, 1e-9))
    async with viewing(failed_run(), WIDE) as viewer:
        await viewer.until("✖ the program crashed")
        await viewer.press("9", "down", "down", "enter")
        assert "│ BadRequestError: 400" in viewer.screen
        assert re.search(r"from +part of the conversation was changed", viewer.screen)
        await viewer.press("end")
        assert re.search(r"asking\n.*raised BadRequestError: 400 at agent.py:7\n.*status 1", viewer.pane("Output"))


@in_loop
async def test_context_is_not_empty_at_a_finding_in_a_request_that_was_sent_in_parts():
    records = []
    for record in one_by_one(altering_its_thinking()):
        if isinstance(record, Request):
            records.append(replace(record, body=record.body[:50], more=True))
            record = RequestChunk(record.t, record.stream, record.body[50:])
        records.append(record)
    async with viewing(records, WIDE) as viewer:
        await viewer.press("!", "enter", "5")
        assert viewer.player.position < viewer.player.turn.request.position
        assert "changed · /messages/1/content/0" in viewer.screen


@in_loop
async def test_copy_gives_a_finding_as_words_and_no_pane_pads_its_text():
    async with viewing(failed_run(), WIDE) as viewer:
        await viewer.press("!", "y")
        assert "agent.py:7: reply = client.send(messages)" in viewer.app.clipboard
        assert "200 is [-low-]{+high+}." in viewer.app.clipboard
        assert viewer.app.clipboard.endswith("--turn 1 --repair")
        for _, pane in viewer.app.dashboard.arrangement.panes:
            assert not re.search(r"(.)\1{150}", pane.copy()), pane.title


@in_loop
async def test_an_emoji_is_drawn_as_characters_whose_widths_all_terminals_agree_on():
    reply = "a ⚠\ufe0f b 👍\U0001f3fd c 👨\u200d👩 d"
    async with viewing(exchange(chat_reply(reply))) as viewer:
        assert "a ⚠ b 👍 c 👨👩 d" in viewer.screen.replace("\u2060", "")
        assert not set(viewer.screen) & set("\ufe0f\U0001f3fd\u200d")
        await viewer.press("y")
        assert viewer.app.clipboard == reply


@pytest.fixture
def model(tmp_path):
    script = tmp_path / "model.toml"
    script.write_text('dialect = "anthropic"\n[[turn]]\nrepeat = true\nsteps = [{ text = "Low tide is at noon." }]\n')
    with ratatoskr.start_stub(script) as stub:
        yield stub


@in_loop
async def test_resend_repairs_the_turn_and_shows_the_new_reply_beside_the_old(tmp_path, model):
    async with viewing(saved(tmp_path / "run.sse.zst", failed_run())) as viewer:
        await viewer.press("!", "enter")
        await viewer.type("r", "")
        await viewer.until("its URL is not trusted")
        await viewer.press("r", "end")
        await viewer.burst(*f" --to {model.url}", "enter")
        await viewer.until("the new reply")
        assert re.search(r"HTTP 400.* │ Low tide is at noon\.", viewer.screen)
        assert "http-error did not come back" in viewer.screen
        assert "program-crashed" not in viewer.screen  # the program was not run again
        await viewer.press("escape")
        assert "2 differences" in viewer.screen
    (request,) = model.requests
    assert request.json["messages"][1]["content"][0]["thinking"] == LONG_THINKING


@in_loop
async def test_a_request_is_edited_inside_the_dashboard(tmp_path, model):
    agent = Agent("anthropic").say("When?").reply("Low tide is at dawn.")
    async with viewing(saved(tmp_path / "run.sse.zst", one_by_one(agent))) as viewer:
        await viewer.press("r", "end")
        await viewer.burst(*f" --to {model.url}", "enter")
        await viewer.until("The request of turn 0")
        await viewer.press("right", "7", "ctrl+s")
        assert "This is not JSON" in viewer.screen
        await viewer.burst("backspace", *'"top_k":7,')
        await viewer.press("ctrl+s")
        await viewer.until("Low tide is at noon.")
        assert "sent again with your edit, --to" in viewer.screen
        underlined = [part.text for strip in viewer.strips for part in strip if part.style and part.style.underline]
        assert underlined == ["dawn", "noon"]
    assert json.loads(model.requests[0].body) == {"top_k": 7, **agent.turns[0]["body"]}


@in_loop
async def test_going_back_stops_a_resend_that_is_waiting(tmp_path):
    script = tmp_path / "model.toml"
    script.write_text('dialect = "anthropic"\n[[turn]]\nsteps = [{ wait = inf }]\n')
    with ratatoskr.start_stub(script) as stub:
        async with viewing(saved(tmp_path / "run.sse.zst", failed_run())) as viewer:
            others = set(psutil.Process().children())
            await viewer.press("!", "r", "end")
            await viewer.burst(*f" --to {stub.url}", "enter")
            await until(lambda: stub.requests)
            assert "sending…" in viewer.screen
            await viewer.press("escape")
            await until(lambda: set(psutil.Process().children()) <= others)
            assert "sending…" not in viewer.screen


@pytest.mark.parametrize(
    ("typed", "words"),
    [("-o x --force", "-o is not one of"), ("--data=@x", "--data is not"), ("--to", "needs a value"), ("'", "quot")],
)
def test_flags_that_are_wrong_or_would_touch_a_file_are_refused(typed, words):
    with pytest.raises(RatatoskrError, match=words):
        parse_flags(typed)
