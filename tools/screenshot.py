"""Make the README's pictures from the real demos, the real dashboard and the real `rerun`."""

import asyncio
import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

from ratatoskr.cli.demos import agent as demo_agent
from ratatoskr.cli.demos.model import URL_VARIABLE, start_model
from ratatoskr.cli.demos.worldtree import FIRST_PROMPT, demo_server
from ratatoskr.client.backend import Backend
from ratatoskr.client.recorder import LiveSession
from ratatoskr.core.records import Header
from ratatoskr.dialects.profiles.registry import builtin_profile
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.recording.writer import Writer
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.ui.dashboard.app import Dashboard
from ratatoskr.ui.dashboard.state import ViewState
from ratatoskr.ui.player import Player

DOCS = Path(__file__).resolve().parent.parent / "docs"
AGENT = Path(demo_agent.__file__).read_text()


async def dashboard(path, keys, session=None, prompts=()):
    with RecordingReader.open(path) as reader:
        app = Dashboard(ViewState(Player(Indexer(reader), live_clock=session and session.now), session))
        async with app.run_test(size=(150, 36)) as pilot:
            for prompt in prompts:
                session.send(prompt)
                while session.busy:
                    await pilot.pause(0.5)
            await pilot.pause(1.5)
            await pilot.press(*keys)
            await pilot.pause(0.5)
            return app.export_screenshot(title="ratatoskr", simplify=True)


def record(source, name):
    Path("agent.py").write_text(source)
    model = start_model()
    try:
        command = ["ratatoskr", "run", "-o", name, "--", "python", "agent.py"]
        subprocess.run(command, env=os.environ | {URL_VARIABLE: model.url}, capture_output=True)
    finally:
        model.stop()
    return Path(name)


def agent():
    return asyncio.run(dashboard(record(AGENT, "agent.sse.zst"), ["exclamation_mark"]))


def backend():
    with (
        demo_server() as demo,
        Writer(Path("demo.sse.zst"), Header(origin="synthetic", profile="worldtree")) as writer,
        LiveSession(writer, Backend(demo.url, builtin_profile("worldtree"), send_key=False)) as live,
    ):
        return asyncio.run(dashboard(writer.path, ["escape", "b", "b", "b"], live, [FIRST_PROMPT, "garble"]))


def test():
    console = Console(record=True, width=130, file=io.StringIO())

    def shell(line):
        done = subprocess.run(line, shell=True, capture_output=True, text=True)
        ours = [each for each in done.stderr.splitlines() if each.startswith(("ratatoskr", "  ")) and each[2] != " "]
        console.print(Text(f"$ {line}", "bold"), *(Text(each) for each in ours if "File" not in each), sep="\n")

    record(AGENT.replace("messages[-3:]", "messages"), "good.sse.zst")
    shell("ratatoskr rerun good.sse.zst -o same.sse.zst -- python agent.py")
    shell("sed -i s/squirrel/raven/ agent.py")
    shell("ratatoskr rerun good.sse.zst -o changed.sse.zst -- python agent.py")
    return console.export_svg(title="ratatoskr")


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    os.environ |= {"RATATOSKR_DIR": folder, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for make in (agent, backend, test):
        # Without its web font, a picture loads nothing from outside.
        picture = re.sub(r"@font-face \{.*?\}", "", make(), flags=re.DOTALL)
        fonts = "Fira Code, DejaVu Sans Mono, Menlo, Consolas, monospace"
        (DOCS / f"{make.__name__}.svg").write_text(picture.replace("Fira Code, monospace", fonts))
