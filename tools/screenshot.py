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

from ratatoskr.cli.demos.agent import ScriptedModel, run_agent
from ratatoskr.cli.demos.worldtree import FIRST_PROMPT, demo_server
from ratatoskr.client.backend import Backend
from ratatoskr.client.recorder import LiveSession
from ratatoskr.core.records import Header
from ratatoskr.dialects.profiles.registry import builtin_profile
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.recording.writer import Writer
from ratatoskr.server.stub.server import StubServer
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.ui.dashboard.app import Dashboard
from ratatoskr.ui.dashboard.state import ViewState
from ratatoskr.ui.player import Player

DOCS = Path(__file__).resolve().parent.parent / "docs"
AGENT = """
import anthropic
anthropic.Anthropic(api_key="none", max_retries=0).messages.stream(
    model="demo", max_tokens=99, system="You are the eagle.", messages=[{"role": "user", "content": "Any wind?"}],
    tools=[{"name": "look", "input_schema": {"type": "object"}}],
).__enter__().until_done()
"""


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


def agent():
    with StubServer([ScriptedModel()]) as model, Writer(Path("agent.sse.zst"), Header(origin="synthetic")) as writer:
        asyncio.run(run_agent(model.url, writer))
    return asyncio.run(dashboard(writer.path, ["exclamation_mark"]))


def backend():
    with (
        demo_server() as demo,
        Writer(Path("demo.sse.zst"), Header(origin="synthetic", profile="worldtree")) as writer,
        LiveSession(writer, Backend(demo.url, builtin_profile("worldtree"), send_key=False)) as live,
    ):
        return asyncio.run(dashboard(writer.path, ["escape", "b", "b", "b"], live, [FIRST_PROMPT, "garble"]))


def test():
    console = Console(record=True, width=130, file=io.StringIO())

    def shell(line, shown=True):
        done = subprocess.run(line, shell=True, capture_output=True, text=True)
        ours = [each for each in done.stderr.splitlines() if each.startswith(("ratatoskr", "  ")) and each[2] != " "]
        if shown:
            console.print(Text(f"$ {line}", "bold"), *(Text(each) for each in ours if "File" not in each), sep="\n")

    Path("agent.py").write_text(AGENT)
    with StubServer([ScriptedModel()]) as model:
        os.environ["ANTHROPIC_BASE_URL"] = model.url
        shell("ratatoskr run -o good.sse.zst -- python agent.py", shown=False)
    shell("ratatoskr rerun good.sse.zst -o same.sse.zst -- python agent.py")
    shell("sed -i s/eagle/dragon/ agent.py")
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
