"""From a real command to the line, through everything that shows it."""

import sys

from ratatoskr import open_recording
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.diagnostics import diagnostics
from ratatoskr.core.printing import Terminal
from ratatoskr.core.records import SourcePlace
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.share.export.terminal import context_table
from ratatoskr.timeline.indexer import index
from ratatoskr.timeline.sources import SourceView
from tests.server.rerun.rig import model_server, record

KEY = "sk-proj-9fQ2xLm7Vb3NcR8tYw1ZkP5dGh4Js6Ua"
APP = f"""\
import json, os, urllib.request
KEY, PROMPT = "{KEY}", "You are the harbour master of {{port}}. Be brief."
body = {{"model": "elm", "messages": [{{"role": "system", "content": PROMPT}}, {{"role": "user", "content": "Hi"}}]}}
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps(body).encode()).read()
"""


def test_a_finding_and_a_prompt_lead_to_their_line_after_the_file_is_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app.py").write_text(APP)
    with model_server() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        path = record([sys.executable, "app.py"])
    (tmp_path / "app.py").unlink()

    with open_recording(path) as recording:
        sources = {finding.code: finding.source for finding in recording.findings()}
        assert sources["unfilled-placeholder"] == recording.context(0).elements[0].source == SourceView("app.py", 2)
    with RecordingReader.open(path) as reader:
        timeline, out = index(reader), Terminal(200)
        lines = list(diagnostics(timeline, Checker(timeline).reports(timeline.last), out))
        at = lines.index("  --> app.py:2")
        assert lines[at + 1].startswith(" 2 | KEY, PROMPT = ")
        assert lines[at + 1].index("{port}") == lines[at + 2].index("^^^^^^")
        assert "app.py:2" in "\n".join(context_table(timeline, timeline.turns[0], out, in_full=True))
        stored = [place.text for place in reader.records_again() if isinstance(place, SourcePlace)]
        assert stored and KEY not in "".join(stored)
