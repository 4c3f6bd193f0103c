"""Takes the tutorial's steps, read from the page itself, and checks the output that it and the README show."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import duckdb

ROOT = Path(__file__).parent.parent
DURATION = re.compile(r"\b[\d.]+ ?(?:ms|s)\b")


def blocks(page, *languages):
    return re.findall(rf"(?ms)^```({'|'.join(languages)})\n(.*?)^```", (ROOT / page).read_text("utf-8"))


def commands(block):
    """Return each command in a console block, with the output that is shown under it."""
    return re.findall(r"(?ms)^\$ ([^\n]*)\n(.*?)(?=^\$ |\Z)", block)


def is_shown_truly(shown, printed):
    """Compare the two without their spacing and their durations. In what is shown, `...` stands for any text."""
    shown, printed = (" ".join(DURATION.sub("TIME", text).split()) for text in (shown, printed))
    pattern = ".*".join(re.escape(part.strip()) for part in shown.split("..."))
    return re.fullmatch(pattern, printed) is not None


class Reader:
    """Does what the tutorial says, as its reader would."""

    def __init__(self, folder, first_terminal):
        self.folder = folder
        self.first_terminal = first_terminal
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.environment = os.environ | {"PATH": path, "COLUMNS": "120"}

    def start(self, words):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        return subprocess.Popen(words, cwd=self.folder, env=self.environment, stdin=subprocess.DEVNULL, **output)

    def type(self, command):
        words = shlex.split(command)
        if words[0] == "cd":
            self.folder /= words[1]
            return ""
        if "--serve" in words:
            return self.start_model(words)
        if words[0] == "pytest":
            self.first_terminal.close()  # the page says that the test needs no model
        return self.start(words).communicate()[0]

    def start_model(self, words):
        model = self.first_terminal.enter_context(self.start(words))
        self.first_terminal.callback(model.terminate)
        url = model.stdout.readline().strip()
        self.environment["DEMO_LLM_URL"] = url  # another test may have the usual port
        return "http://127.0.0.1:8485\n" + model.stdout.readline()

    def edit(self, diff):
        old, new = (line[1:] for line in diff.splitlines())
        agent = self.folder / "agent.py"
        assert old in agent.read_text()
        agent.write_text(agent.read_text().replace(old, new))


def test_the_tutorial_and_the_readme_show_what_their_commands_print(tmp_path):
    first_outputs = {}
    with ExitStack() as first_terminal:
        reader = Reader(tmp_path, first_terminal)
        for language, block in blocks("docs/tutorial.md", "console", "diff"):
            if language == "diff":
                reader.edit(block)
            for command, shown in commands(block):
                printed = reader.type(command)
                assert is_shown_truly(shown, printed), f"$ {command}\n{printed}"
                first_outputs.setdefault(command, printed)

    in_readme = [step for _, block in blocks("README.md", "console") for step in commands(block)]
    assert in_readme
    for command, shown in in_readme:
        assert is_shown_truly(shown, first_outputs[command]), f"$ {command}\n{first_outputs[command]}"

    # The query in the how-to runs on the recordings that the tutorial made.
    reader.type("ratatoskr export broken.sse.zst fixed.sse.zst -o turns.parquet")
    [(_, query)] = blocks("docs/how-to.md", "sql")
    rows = duckdb.sql(query.replace("turns.parquet", str(reader.folder / "turns.parquet"))).fetchall()
    assert ("result-without-call", 1, "broken.sse.zst") in rows


def test_only_what_is_marked_as_left_out_may_differ():
    assert is_shown_truly("a  7 turns\n...\nin 2.71s\n", "a 7 turns\nmore\nin 105 ms\n")
    assert not is_shown_truly("a 7 turns\n...\n", "a 8 turns\n")
    assert not is_shown_truly("a 7 turns\n", "a 7 turns\nmore\n")
