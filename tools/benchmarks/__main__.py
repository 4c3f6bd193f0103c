"""Measure the rows of docs/maintainers/performance.md: python tools/benchmarks [ROW...] [--keep FOLDER]

Each public function of a file named AREA_rows.py is a row. It takes a folder for its data and returns its figures.
"""

import argparse
import compileall
import importlib
import inspect
import os
import tempfile
from pathlib import Path

import ratatoskr


def find_rows():
    rows = {}
    for path in sorted(Path(__file__).parent.glob("*_rows.py")):
        for name, row in inspect.getmembers(importlib.import_module(path.stem), inspect.isfunction):
            if row.__module__ == path.stem and not name.startswith("_") and rows.setdefault(name, row) is not row:
                raise SystemExit(f"two rows are named {name}")
    return rows


def processor_ticks():
    return [int(ticks) for ticks in Path("/proc/stat").read_text().split()[1:9]]


ROWS = find_rows()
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
