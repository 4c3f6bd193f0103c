import json

import pytest

from ratatoskr.cli import dashboard
from ratatoskr.core.records import Log
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.ui.dashboard.app import Dashboard
from tests.support import exchange, saved, sse
from tests.ui.dashboard.driver import in_loop, viewing

EVENTS = [sse({"delta": "a tool_call"}, "text"), sse({}, "text_end"), sse({}, "tool_call"), sse("plain")]
FEED = sse({"kind": "started", "detail": "long " * 40}, "boot")


def records():
    feed = exchange([FEED], stream=1, start=100_000, role="admin", how="cut")
    return [*exchange(EVENTS, body={"say": "it's"}), *feed, Log(200_000, "polled")]


@in_loop
async def test_wire_keeps_to_the_turn_and_filters_by_name_or_either_word():
    expected = {"event:text": 1, "event:TEXT*": 2, "event:text|tool_call": 2, "event:message": 1, "tool_call": 2}
    expected |= {"plain | delta": 2, "-event:text*|message turn:0": 4, "stream:1 started": 1, "event:": 0, "|": 0}
    async with viewing(records()) as viewer:
        assert not any(word in viewer.pane("Wire") for word in ("polled", "admin"))
        heading = next(line for line in viewer.screen.splitlines() if " data" in line)
        assert heading.index(" data") <= 60
        await viewer.press("left")
        assert viewer.player.position == 6  # the turn's close
        counts = {}
        for query in expected:
            viewer.player.set_filter(query)
            await viewer.settle()
            counts[query] = int(viewer.pane("Wire").split()[0])
        assert counts == expected
        viewer.player.set_filter("event:boot")
        await viewer.settle()
        assert "0 matches, and 1 on the side (s)" in viewer.screen
        await viewer.press("s")
        assert "1 match\n" in viewer.pane("Wire")


@in_loop
async def test_numbers_pick_panes_and_admin_forgets_an_error_once_it_is_back():
    back = exchange([], stream=2, start=300_000, role="admin", how="client-closed")
    async with viewing([*records(), *back]) as viewer:
        picked = []
        for key in "7000":
            await viewer.press(key)
            picked.append(viewer.app.dashboard.arrangement.current.title)
        assert picked == ["Request", "Admin", "Log", "Admin"]
        assert [line.split()[1] for line in viewer.pane("Admin").splitlines()] == ["boot", "cut", "reconnected"]
        viewer.player.seek(10)
        assert viewer.pane("Admin").startswith("✖ cut off")
        await viewer.press("6")
        assert "pane 6 has nothing to show" in viewer.screen


@pytest.mark.parametrize("shape", [lambda tools: {"tools": tools}, lambda tools: {t.pop("name"): t for t in tools}])
@in_loop
async def test_inventory_is_a_table_of_whatever_the_server_lists(shape):
    schema = {"type": "object", "properties": {"to": {}, "ask": {}}, "required": ["to"]}
    tools = [{"description": "Go\nup.", "name": "climb", "input": schema}, {"name": "gnaw", "safe": False}]
    listing = exchange([json.dumps(shape(tools)).encode()], role="tools", content_type="application/json")
    async with viewing(listing) as viewer:
        assert viewer.pane("Inventory").splitlines() == [
            "  name   input     safe   description",
            "▸ climb  to, ask?         Go up.",
            "▸ gnaw             false",
        ]


@in_loop
async def test_a_request_is_copied_as_curl(tmp_path, monkeypatch):
    apps = []
    monkeypatch.setattr(Dashboard, "run_to_exit", lambda app: apps.append(app))
    with RecordingReader.open(saved(tmp_path / "f", records())) as reader:
        dashboard.run_dashboard(reader)
        apps[0].state.player.advance(None)
        async with apps[0].run_test() as pilot:
            await pilot.press("c")
    assert apps[0].clipboard.startswith("curl -sSiN http://127.0.0.1:8000/v1/chat/completions")
    assert """--data-raw '{"say": "it'"'"'s"}'""" in apps[0].clipboard
