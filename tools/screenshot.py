"""Make docs/screenshot.svg: the real demo in the real dashboard, paused on a word of its second turn."""

import asyncio
import re
import tempfile
from pathlib import Path

from ratatoskr.client.backend import Backend
from ratatoskr.client.session import LiveSession
from ratatoskr.player.player import Player
from ratatoskr.profiles.loading import builtin_profile
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.recording.records import Header
from ratatoskr.recording.writer import Writer
from ratatoskr.stub.demo import FIRST_PROMPT, demo_server
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.ui.app import Dashboard
from ratatoskr.ui.scene import Scene

OUTPUT = Path(__file__).resolve().parent.parent / "docs" / "screenshot.svg"


async def shoot(reader: RecordingReader, session: LiveSession) -> str:
    player = Player(Indexer(reader), live_clock=session.now)
    app = Dashboard(Scene(player, session))
    async with app.run_test(size=(150, 42)) as pilot:
        for prompt in (FIRST_PROMPT, "garble"):
            session.send(prompt)
            while session.busy:
                await pilot.pause(0.5)
        await pilot.press("escape", "b", "b", "b")
        await pilot.pause(0.5)
        return app.export_screenshot(title="ratatoskr demo", simplify=True)


with (
    tempfile.TemporaryDirectory() as folder,
    demo_server() as demo,
    Writer(Path(folder, "demo.sse.zst"), Header(origin="synthetic", profile="worldtree")) as writer,
    LiveSession(writer, Backend(demo.url, builtin_profile("worldtree"), send_key=False)) as live,
    RecordingReader.open(writer.path) as following,
):
    picture = asyncio.run(shoot(following, live))

# Without its web font, the picture loads nothing from outside.
picture = re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL)
OUTPUT.write_text(picture.replace("Fira Code, monospace", "Fira Code, DejaVu Sans Mono, Menlo, Consolas, monospace"))
