import os
from functools import partialmethod
from pathlib import Path

import pytest

from ratatoskr.cli import dashboard
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.recording import store
from ratatoskr.ui.dashboard.app import RecordingPicker
from tests.share.export.support import asking, command, user
from tests.support import chat_reply, exchange, saved
from tests.ui.dashboard.driver import screen_of


@pytest.fixture
def replay(monkeypatch):
    """Run `ratatoskr replay` with no file, and press keys. Returns the picker's screen and the files that opened."""

    def run(*keys):
        screens, opened = [], []

        async def press(pilot):
            await pilot.pause()
            screens.append(screen_of(pilot.app))
            await pilot.press(*keys)

        def open_dashboard(reader, **options):
            opened.append(Path(reader.name).name)
            return 0

        headless = partialmethod(RecordingPicker.run, headless=True, size=(160, 24), auto_pilot=press)
        monkeypatch.setattr(RecordingPicker, "run", headless)
        monkeypatch.setattr(dashboard, "_has_terminal", lambda: True)
        monkeypatch.setattr(dashboard, "run_dashboard", open_dashboard)
        assert command("replay").exit_code == 0
        return screens[0], opened

    return run


@pytest.mark.parametrize(
    ("keys", "expected"),
    [(["enter"], ["newer.sse.zst"]), (["down", "enter"], ["older.sse.zst"]), (["escape"], []), (["ctrl+c"], [])],
)
def test_the_newest_recording_comes_first_and_the_picked_one_opens(replay, keys, expected):
    store.directory().mkdir(parents=True, exist_ok=True)
    for day, (name, prompt) in enumerate([("older", "Who climbs?"), ("newer", "[/b] Who digs?")], 1):
        path = store.directory() / f"{name}.sse.zst"
        saved(path, exchange(chat_reply("A squirrel"), body=asking(user(prompt))))
        os.utime(path, (day * 86_400, day * 86_400))
    screen, opened = replay(*keys)
    assert screen.index("[/b] Who digs?") < screen.index("Who climbs?")
    assert opened == expected


def test_with_no_recordings_it_says_how_to_make_one(replay):
    with pytest.raises(RatatoskrError, match="try `ratatoskr demo`"):
        replay()
