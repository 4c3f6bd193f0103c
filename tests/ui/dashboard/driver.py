"""Drive the real dashboard, through the real player, in a headless terminal."""

import asyncio
from contextlib import asynccontextmanager
from functools import wraps
from pathlib import Path

from textual import events

from ratatoskr.core.records import Header
from ratatoskr.recording.packing import in_temporary_file
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.ui.dashboard.app import Dashboard
from ratatoskr.ui.dashboard.state import ViewState
from ratatoskr.ui.player import Player
from tests.support import until


def in_loop(test):
    return wraps(test)(lambda *arguments, **named: asyncio.run(test(*arguments, **named)))


def strips_of(app):
    return app.screen._compositor.render_strips()  # private, so it is called only here


def screen_of(app):
    return "\n".join(strip.text.rstrip() for strip in strips_of(app)) + "\n"


class Viewer:
    def __init__(self, app, pilot):
        self.app, self.pilot, self.player = app, pilot, app.state.player

    async def settle(self):
        for _ in range(2):  # a paint may change the layout, and so call for another
            self.player.advance(None)
            self.app.dashboard.paint()
            await self.pilot.pause(0)

    async def press(self, *keys):
        await self.pilot.press(*keys)
        await self.settle()

    async def burst(self, *keys):
        """Keys that arrive all at once, as they do over a slow link."""
        for key in keys:
            self.app.post_message(events.Key(key, key if len(key) == 1 else None))
        await self.pilot.pause()
        await self.settle()

    async def type(self, key, text):
        await self.press(key, *text, "enter")

    async def click(self, text, skip=0):
        """Click the first place where `text` shows, `skip` cells into it."""
        y, line = next((y, line) for y, line in enumerate(self.screen.splitlines()) if text in line)
        await self.click_at(line.index(text) + skip, y)

    async def click_at(self, x, y):
        await self.pilot.click(offset=(x, y))
        await self.settle()

    async def until(self, text):
        await until(lambda: text in self.screen, lambda: f"{text!r} never showed in:\n{self.screen}")

    @property
    def strips(self):
        return strips_of(self.app)

    @property
    def screen(self):
        return screen_of(self.app)

    @property
    def marked(self):
        """The text in reverse video between the title and the transport."""
        return "".join(part.text for strip in self.strips[1:-3] for part in strip if part.style and part.style.reverse)

    def pane(self, title):
        """All of a pane's text, whether or not it is on screen."""
        pane = next(pane for _, pane in self.app.dashboard.arrangement.panes if pane.title == title)
        return "\n".join(line.text.rstrip() for line in pane.lines(70, 400))


@asynccontextmanager
async def viewing(source, size=(80, 24), controls=None, raw=False, **opening):
    """`source` is a path or a list of records."""
    reader = (
        RecordingReader.open(source)
        if isinstance(source, Path)
        else in_temporary_file(Header(origin="live"), source, "test")
    )
    with reader:
        player = Player(Indexer(reader), live_clock=controls and controls.now)
        player.begin(**opening)
        app = Dashboard(ViewState(player, controls, raw=raw))
        async with app.run_test(size=size) as pilot:
            viewer = Viewer(app, pilot)
            await viewer.settle()
            yield viewer
