"""The start of a command, beside a bare typer program."""

import subprocess
import sys
import time
from statistics import median

import data
from terminal import RATATOSKR


def startup(folder):
    bare = folder / "bare.py"
    bare.write_text("import typer\n\ndef main(name: str) -> None:\n    print(name)\n\ntyper.run(main)\n")

    def once(command):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return (time.perf_counter() - start) * 1e3

    commands = [*RATATOSKR, "show", data.chat(folder, 1, 100)], [sys.executable, bare, "x"]
    ours, baseline = map(median, zip(*[[once(command) for command in commands] for _ in range(31)], strict=True))
    return {"show_ms": ours, "bare_typer_ms": baseline, "ratio": ours / baseline}
