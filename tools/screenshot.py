"""Make the README's picture: record the demo's broken agent, and open the cause in the real dashboard."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from ratatoskr.cli.demos import agent
from ratatoskr.cli.demos.model import URL_VARIABLE, start_model
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.ui.dashboard.app import Dashboard
from ratatoskr.ui.dashboard.state import ViewState
from ratatoskr.ui.player import Player

PICTURE = Path(__file__).resolve().parent.parent / "docs/dashboard.svg"
RECORDING = Path("broken.sse.zst")


def record_the_agent():
    Path("agent.py").write_text(Path(agent.__file__).read_text())
    model = start_model()
    try:
        command = ["ratatoskr", "run", "-o", RECORDING, "--", "python", "agent.py"]
        subprocess.run(command, env=os.environ | {URL_VARIABLE: model.url}, capture_output=True)
    finally:
        model.stop()


async def screenshot(*keys):
    with RecordingReader.open(RECORDING) as reader:
        app = Dashboard(ViewState(Player(Indexer(reader))))
        async with app.run_test(size=(126, 25)) as pilot:
            await pilot.pause(1.5)
            await pilot.press(*keys)
            await pilot.pause(0.5)
            return app.export_screenshot(title=f"ratatoskr replay {RECORDING}", simplify=True)


with tempfile.TemporaryDirectory() as folder, chdir(folder):
    os.environ |= {"RATATOSKR_DIR": folder, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    record_the_agent()
    picture = asyncio.run(screenshot("exclamation_mark", "enter"))

# Without its web font, the picture loads nothing from outside.
picture = re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL)
picture = picture.replace("<text ", '<text xml:space="preserve" ')  # or some viewers drop the leading spaces
PICTURE.write_text(picture.replace("Fira Code, monospace", "Fira Code, DejaVu Sans Mono, Menlo, Consolas, monospace"))
