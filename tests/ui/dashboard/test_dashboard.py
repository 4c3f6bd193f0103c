import inspect
import json
from operator import attrgetter

import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Chunk, Header, Log, Note
from ratatoskr.recording.writer import Writer
from ratatoskr.ui.dashboard import keys
from ratatoskr.ui.dashboard.panes.timing import TimingPane
from tests.support import chat, chat_reply, exchange, sse
from tests.ui.dashboard.driver import in_loop, viewing

WIDE = (160, 48)
ASK = {"model": "elm", "messages": [{"role": "user", "content": "Who runs?"}]}
REPLY = exchange(chat_reply("The ", "**red** ", "squirrel ", "runs."), body=ASK)
HOSTILE = "[/INST] [bold]x[/] [@click=app.quit]y[/] \x1b]52;c;aGk=\x07 \x9b31m \u202e"


@in_loop
async def test_a_word_leads_to_its_event_and_an_event_to_its_words():
    async with viewing(REPLY) as viewer:
        await viewer.click("squirrel runs", 3)
        assert (viewer.player.timeline.event_number(viewer.player.position), viewer.marked) == (3, "squirrel ")
        await viewer.click('"runs."')
        assert viewer.marked == "runs."
        await viewer.press("b", "b")
        assert viewer.marked == "red "
        await viewer.press("m")
        assert viewer.marked == "**red** "


@in_loop
async def test_thinking_shows_as_it_arrives_then_folds_and_can_be_opened():
    chunks = [chat(role="assistant", reasoning_content="Let me ponder"), *chat_reply("Yes")[1:]]
    async with viewing(exchange(chunks), at="0") as viewer:
        assert "Let me ponder" in viewer.pane("Transcript")
        await viewer.press("right")
        assert "Let me ponder" not in viewer.pane("Transcript")
        await viewer.click("▸ thinking")
        assert "Let me ponder" in viewer.pane("Transcript")
        await viewer.press("t")
        assert "Let me ponder" not in viewer.pane("Transcript")


@in_loop
async def test_transport_by_keys_and_by_mouse():
    async with viewing(REPLY) as viewer:
        await viewer.type("g", "2")
        assert "event 2/6" in viewer.screen
        await viewer.type("/", "red squirrel")
        assert viewer.player.message == "no match for red squirrel"
        await viewer.type("/", "rel ru")
        assert "event 4/6" in viewer.screen
        await viewer.type("g", "soon")
        assert "is not a place" in viewer.screen
        await viewer.click_at(1, 21)
        assert viewer.player.position == 0
        await viewer.click("1×+", 2)
        await viewer.click("play  ")
        await viewer.until("✔ done")
        assert viewer.player.speed == 2


@in_loop
async def test_the_wire_filters_and_its_rows_move_the_cursor():
    async with viewing(REPLY) as viewer:
        await viewer.type("f", "delta -role -stop")
        assert len(viewer.pane("Wire").splitlines()) == 2 + 4
        await viewer.press("up", "up", "y")
        assert json.loads(viewer.app.clipboard)["choices"][0]["delta"] == {"content": "squirrel "}
        await viewer.press("enter")
        assert '"object"' in viewer.screen


@in_loop
async def test_the_detail_shows_line_ends_and_where_chunks_split_a_character():
    event = 'id: 7\r\ndata: {"a":"é"}\r\n\r\n'.encode()
    cut = event.index(b"\xa9")
    async with viewing(exchange([event[:cut], event[cut:]]), at="0") as viewer:
        detail = viewer.pane("Event")
    assert '{\n  "a": "é"\n}' in detail
    assert 'id: 7\\r\\n\ndata: {"a":"\\xc3┃\\xa9"}\\r\\n\n\\r\\n' in detail
    assert f"byte {cut}  0.030000 s" in detail


@in_loop
async def test_tools_stream_in_and_the_request_shows_what_changed():
    def ask(system, temperature, *messages):
        tool = {"type": "function", "function": {"name": "dig", "description": "Digs a hole"}}
        messages = [{"role": "system", "content": system}, *ASK["messages"], *messages]
        return {"model": "elm", "temperature": temperature, "tools": [tool], "messages": messages}

    call = {"index": 0, "id": "c", "function": {"name": "dig", "arguments": '{"depth":'}}
    chunks = [
        chat(role="assistant", tool_calls=[call]),
        chat("tool_calls", tool_calls=[{"index": 0, "function": {"arguments": "3}"}}]),
    ]
    result = {"role": "tool", "tool_call_id": "c", "content": "an acorn"}
    records = exchange(chunks, body=ask("Be brief", 0)) + exchange(
        chat_reply("Found"), stream=1, start=280_000, body=ask("Be kind", 1, result)
    )
    async with viewing(records, at="0") as viewer:
        assert viewer.pane("Tools").endswith('arguments arriving · turn 0 · c\n{"depth":')
        await viewer.press("end")
        assert viewer.pane("Tools").endswith('done · 250 ms · turn 0 · c\n{"depth":3}\n↳ result\nan acorn')
        assert "~ temperature: 0 → 1\n- system: Be brief\n+ system: Be kind" in viewer.pane("Request")
        assert "Digs a hole" in viewer.pane("Inventory")
        assert viewer.pane("Transcript").count("Who runs?") == 1


@in_loop
async def test_a_finding_is_marked_and_jumped_to():
    chunks = chat_reply(*"abcdefgh")
    async with viewing(exchange([*chunks[:4], b"data: {oops\n\n", *chunks[4:]])) as viewer:
        assert "✖" in viewer.screen.splitlines()[21]
        await viewer.press("!")
        assert "invalid-json · turn 0 · event 4" in viewer.screen
        await viewer.press("left")
        assert "Nothing wrong so far" in viewer.screen


@in_loop
async def test_side_channels_rewind_and_say_why_they_failed():
    def reply(stream, role, value, **options):
        body = [json.dumps(value).encode()]
        return exchange(
            body, stream=stream, start=stream * 10**5, role=role, content_type="application/json", **options
        )

    records = [
        *reply(0, "affect", {"log": [{"joy": 0.0}, {"joy": 1.0}]}),
        *reply(1, "bifrost", {"state": "open"}),
        *reply(2, "bifrost", {"detail": "admins only"}, status=403),
        *reply(3, "weather", ["rain"]),
        Log(500_000, "worker started"),
    ]
    async with viewing(records, WIDE) as viewer:
        assert "may hold personal data\njoy      1 ▁▁▁███" in viewer.pane("Persona")
        assert viewer.pane("Bifrost") == "✖ HTTP/1.1 403: admins only\nstate open"
        assert (viewer.pane("Weather"), viewer.pane("Log")) == ("• rain", "  0.500 worker started")
        await viewer.type("g", "0.15s")
        assert (viewer.pane("Bifrost"), viewer.pane("Log")) == ("state open", "Nothing has come so far.")


@in_loop
async def test_hostile_text_is_drawn_as_text_in_every_pane():
    call = {"index": 0, "id": HOSTILE, "function": {"name": HOSTILE, "arguments": HOSTILE}}
    chunks = [
        chat(role="assistant", reasoning_content=HOSTILE),
        chat(content=f"{HOSTILE}\n```{HOSTILE}\n{HOSTILE}\n```\n| {HOSTILE} | &#27;[2J |\n"),
        b'data: {"choices":[{"delta":{"content":"\\ud83d!"}}]}\n\n',
        chat(tool_calls=[call]),
        sse(HOSTILE, HOSTILE, HOSTILE),
        sse({"error": {"message": HOSTILE}}),
    ]
    body = {
        HOSTILE: HOSTILE,
        "model": HOSTILE,
        "messages": [{"role": role, "content": HOSTILE} for role in ("system", "user")],
    }
    records = [
        Note(0, "choice", HOSTILE),
        Note(0, HOSTILE, HOSTILE, "error"),
        *exchange(chunks, body=body, url=HOSTILE, headers=[(HOSTILE, HOSTILE)]),
        *exchange([sse({HOSTILE: HOSTILE}, HOSTILE)], stream=1, role=HOSTILE),
        Log(10**6, HOSTILE),
    ]
    async with viewing(records, WIDE) as viewer:
        assert "[/INST] [bold]x[/] [@click=app.quit]y[/] ␛]52;c;aGk=␇" in viewer.screen
        titles = [pane.title for _, pane in viewer.app.dashboard.arrangement.panes]
        for position in range(len(viewer.player.timeline)):
            viewer.player.seek(position)
            viewer.app.dashboard.paint()
            shown = viewer.screen + "".join(map(viewer.pane, titles))
            assert not set(shown) & set("\x1b\x07\x9b\u202e\ud83d")
        await viewer.press("ctrl+p")
        assert viewer.app.exit_code == 0


@in_loop
async def test_a_pane_that_throws_says_so_and_leaves_the_rest(monkeypatch):
    secret = "sk-" + "x1" * 15
    monkeypatch.setattr(TimingPane, "document", lambda self, width: {}[secret])
    async with viewing(REPLY, WIDE) as viewer:
        assert "This pane failed: KeyError" in viewer.screen
        assert ("squirrel runs" in viewer.screen, secret in viewer.screen) == (True, False)
        assert viewer.app.exit_code == 70


@in_loop
async def test_any_terminal_size_works():
    async with viewing(REPLY, (1, 1)) as viewer:
        for size in [(2, 2), (5, 30), (200, 3), (20, 8), (69, 24), (100, 35), (300, 100), (80, 24)]:
            await viewer.pilot.resize_terminal(*size)
            await viewer.press("tab", "pagedown")
        assert (viewer.app.exit_code, "squirrel runs" in viewer.screen) == (0, True)


@in_loop
async def test_a_huge_event_opens_and_scrolls():
    async with viewing(exchange([sse({"blob": "0123456789" * 300_000})]), at="0") as viewer:
        await viewer.press("tab", "tab", "pagedown", "pagedown")
        assert viewer.screen.count("0123456789") > 30
        assert viewer.app.exit_code == 0


@in_loop
async def test_help_palette_theme_and_remapped_keys():
    keys.key_file().parent.mkdir(parents=True)
    keys.key_file().write_text('step-back = "h"\n')
    async with viewing(REPLY) as viewer:
        await viewer.press("left", "h")
        assert viewer.player.position == viewer.player.timeline.last - 1
        await viewer.press("?")
        assert "h  One step back" in viewer.screen
        await viewer.press("escape", "ctrl+p", *"dark or")
        await viewer.until("Dark or light")
        await viewer.app.workers.wait_for_complete()
        await viewer.press("enter")
        await viewer.settle()
        assert not viewer.app.current_theme.dark


@pytest.mark.parametrize(
    ("text", "words"), [('jump = "x"', "no action 'jump'"), ("play = 3", "must name keys"), ("=", "line 1")]
)
def test_a_wrong_key_file_names_the_cause(text, words):
    keys.key_file().parent.mkdir(parents=True)
    keys.key_file().write_text(text)
    with pytest.raises(RatatoskrError, match=words):
        keys.load_keymap()


class FakeControls:
    can_send, busy, trouble, t = True, False, None, 3_000_000

    def __init__(self):
        self.calls = []

    def now(self):
        return self.t

    def __getattr__(self, name):
        return lambda *arguments: self.calls.append((name, *arguments))


@in_loop
async def test_a_live_session_types_picks_follows_and_cancels(tmp_path):
    controls = FakeControls()
    with Writer(tmp_path / "live.sse.zst", Header(origin="live")) as writer:
        writer.append(Note(0, "choices", data=[{"id": "oak", "label": "Oak"}, {"id": "elm", "label": "[/b]"}]))
        async with viewing(writer.path, controls=controls, follow=True) as viewer:
            await viewer.press(*"q?", "ctrl+j", "m", "enter", "escape", "p", "down", "enter")
            assert controls.calls == [("send", "q?\nm"), ("choose", "elm")]

            controls.busy = True
            writer.append(*exchange(chat_reply("first")[:2], body=ASK, how=None))
            await viewer.until("streaming · 3.0 s · no event")
            await viewer.press("left")
            writer.append(Chunk(50_000, 0, chat(content=" second") * 3))
            await viewer.until("3 new")
            assert "first" not in viewer.pane("Transcript")

            controls.trouble = "the disk is full"
            await viewer.until("NOT RECORDING: the disk is full")
            await viewer.press("i", "up")
            assert viewer.app.focused.text == "Who runs?"
            await viewer.press("ctrl+c")
            assert (controls.calls[-1], viewer.app.return_code) == (("cancel",), None)
            await viewer.pilot.press("ctrl+c")
            assert viewer.app.return_code == 0


@in_loop
async def test_a_waiting_turn_keeps_its_clock_after_a_later_one_has_finished(tmp_path):
    controls = FakeControls()
    with Writer(tmp_path / "live.sse.zst", Header(origin="proxy")) as writer:
        writer.append(*exchange([], how=None), *exchange(chat_reply("hi"), stream=1, start=20_000))
        async with viewing(writer.path, controls=controls, follow=True) as viewer:
            await viewer.until("3.0 s")
            # Opening causes a few paints, which could show a step or two by chance. Only the clock shows them all.
            for seconds in range(4, 10):
                controls.t = seconds * 1_000_000
                await viewer.until(f"{seconds}.0 s")


@in_loop
async def test_every_key_names_a_method_that_takes_its_arguments():
    async with viewing(REPLY) as viewer:
        for key in keys.KEYS.values():
            inspect.signature(attrgetter(key.method)(viewer.app.dashboard)).bind(*key.arguments)
