"""Measure the rows of docs/performance.md: python tools/benchmarks [ROW...] [--keep FOLDER]"""

import argparse
import compileall
import os
import tempfile
from pathlib import Path

from rows import ROWS

import ratatoskr


def processor_ticks():
    return [int(ticks) for ticks in Path("/proc/stat").read_text().split()[1:9]]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(ROWS)}")
parser.add_argument("--keep", type=Path, metavar="FOLDER", help="make the data here and reuse it")
arguments = parser.parse_args()
if unknown := set(arguments.rows) - set(ROWS):
    parser.error(f"no such row: {', '.join(sorted(unknown))}")

with tempfile.TemporaryDirectory() as scratch:
    folder = arguments.keep or Path(scratch)
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["RATATOSKR_DIR"] = scratch
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    compileall.compile_dir(Path(ratatoskr.__file__).parent, quiet=1)  # as an installed copy is
    for name in arguments.rows or ROWS:
        before = processor_ticks()
        figures = ROWS[name](folder)
        spent = [after - earlier for earlier, after in zip(before, processor_ticks(), strict=True)]
        figures["stolen_percent"] = 100 * spent[7] / sum(spent)  # what a virtual machine's host took
        shown = (
            f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}" for key, value in figures.items()
        )
        print(f"{name}: {'  '.join(shown)}", flush=True)
