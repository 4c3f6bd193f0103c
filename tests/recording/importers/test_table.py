"""An importer is one module and one row of `IMPORTERS`."""

import shutil
import subprocess
import sys
from pathlib import Path

import ratatoskr

ROW = """IMPORTERS = (
    Importer("acorns", "acorn file", suffixes=(".acorn",), signature=rb"ACORN\\n"),"""
MODULE = """
from ratatoskr.core.records import Chunk, Close, Request


def read(file):
    body = b"".join(file.blocks).removeprefix(b"ACORN\\n")[::-1]
    return iter([Request(None, 0), Chunk(None, 0, body), Close(None, 0, "complete")])
"""


def test_a_new_row_and_module_are_recognised_read_and_found_in_a_folder(tmp_path):
    importers = shutil.copytree(Path(ratatoskr.__file__).parent, tmp_path / "ratatoskr") / "recording" / "importers"
    (importers / "acorns.py").write_text(MODULE)
    table = importers / "__init__.py"
    table.write_text(table.read_text().replace("IMPORTERS = (", ROW))
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / "a.acorn").write_bytes(b"ACORN\n" + b'{"error": "the oak fell"}'[::-1])

    def output_of(*arguments):
        command = [sys.executable, "-m", "ratatoskr", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    assert "the oak fell" in output_of("check", "saved/a.acorn")
    output_of("export", "saved", "-o", "turns.parquet")
    assert (tmp_path / "turns.parquet").stat().st_size > 0
