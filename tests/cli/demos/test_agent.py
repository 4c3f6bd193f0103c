import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ratatoskr.cli import JOBS
from ratatoskr.cli.demos import agent
from ratatoskr.core.errors import RatatoskrError
from tests.share.export.support import command
from tests.support import COMMAND, run

SOURCE = Path(agent.__file__).read_text()
BUG = "messages[-3:]"


def test_the_agent_demo_shows_the_whole_path_and_replaces_no_file(tmp_path):
    mine = tmp_path / "ratatoskr-demo" / "agent.py"
    mine.parent.mkdir()
    mine.write_text("mine")
    done = run("demo", "--agent", cwd=tmp_path)
    assert done.returncode == 0, done
    broken, cause, repair, fixed, test = done.stdout.decode().split("\n$ ratatoskr ")[1:]
    assert (broken.count("thread "), "1 failed" in broken) == (3, True)
    assert cause.index("error[result-without-call]") < cause.index(BUG) < cause.index("error[http-error]")
    assert "done" in repair
    assert "no error or warning was found" in fixed
    assert "the test passes" in test
    assert (mine.read_text(), (tmp_path / "ratatoskr-demo-2" / "agent.py").read_text()) == ("mine", SOURCE)

    source = json.loads(command("check", "last", "--json").stdout)["findings"][0]["source"]
    assert source["file"] == "agent.py"
    assert BUG in SOURCE.splitlines()[source["line"] - 1]


def test_with_serve_the_user_takes_the_steps_and_their_fix_is_kept(tmp_path):
    folder = tmp_path / "ratatoskr-demo"
    folder.mkdir()
    (folder / "agent.py").write_text(SOURCE.replace(BUG, "messages"))
    with subprocess.Popen([*COMMAND, "demo", "--agent", "--serve"], cwd=folder, stdout=subprocess.PIPE) as model:
        try:
            environment = os.environ | {"DEMO_LLM_URL": model.stdout.readline().decode().strip()}
            done = subprocess.run([sys.executable, "agent.py"], cwd=folder, env=environment, capture_output=True)
        finally:
            model.terminate()
    assert (model.returncode, done.returncode) == (0, 0)
    assert done.stdout.endswith(b"The roots will hold.\n")
    assert os.listdir(folder) == ["agent.py"]


@pytest.mark.parametrize("line", ["web demo --agent --serve", "demo --agent --serve -o run.sse.zst"])
def test_serve_is_refused_where_it_would_do_nothing(line):
    with pytest.raises(RatatoskrError, match="--serve"):
        command(*line.split())


def test_help_is_grouped_by_job_and_cuts_no_summary_short():
    lines = run("--help", env={"COLUMNS": "80"}).stdout.decode().splitlines()
    assert [line for line in lines if line.removesuffix(":") in JOBS] == [f"{job}:" for job in JOBS]
    assert [line for line in lines[1:] if line.endswith("...")] == []
