"""Worldtree is known only through its pinned spec. See docs/maintainers/SPEC-PIN.md."""

import ast
import re
import tomllib

from ratatoskr.dialects.profiles.registry import builtin_profile
from ratatoskr.recording.reader import RecordingReader
from tests.snapshots.recorded import FOLDER, SNAPSHOTS
from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
VERSION, COMMIT = (PROJECT["tool"]["ratatoskr"]["worldtree"][key] for key in ("spec-version", "spec-commit"))
WORLDTREES_PACKAGES = {"worldtree", "core"}  # its server runs as `python -m core.conversation_api`


def test_the_profile_has_the_pin():
    assert builtin_profile("worldtree").spec_pin == f"{VERSION}@{COMMIT}"


def test_every_snapshot_was_recorded_at_the_pin():
    pins = {}
    for path in FOLDER.glob("*.sse.zst"):
        with RecordingReader.open(path) as reader:
            pins[path.name.removesuffix(".sse.zst")] = reader.header.spec_pin
    assert pins == dict.fromkeys(SNAPSHOTS, f"{VERSION}@{COMMIT}")


def test_the_docs_name_the_pin_and_no_other():
    page = (ROOT / "docs/maintainers/SPEC-PIN.md").read_text("utf-8")
    assert set(re.findall(r"\bv\d+\.\d+\.\d+|\b[0-9a-f]{40}\b", page)) == {VERSION, COMMIT}
    for path in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        named = re.findall(r"(?i)(?:worldtree|spec_pin).*?\b(v\d+\.\d+\.\d+)", path.read_text("utf-8"))
        assert set(named) <= {VERSION}, path


def worldtree_imports_in(source):
    """Parsing every file is slow, so only those in which a package's name stands where an import could have it are."""
    if not re.search(rf"(?:import|from|,)[\s\\]*(?i:{'|'.join(WORLDTREES_PACKAGES)})\b", source):
        return set()
    return WORLDTREES_PACKAGES & set(imported_by(source))


def imported_by(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0].lower() for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0].lower()


def test_nothing_imports_or_depends_on_worldtree():
    for line in ("import Worldtree.x", "from core.api import y", "import os,core", "import \\\n worldtree"):
        assert worldtree_imports_in(f"def f():\n {line}"), line
    for path in (path for folder in ("src", "tests", "tools") for path in (ROOT / folder).rglob("*.py")):
        assert not worldtree_imports_in(path.read_text("utf-8")), path
    project = PROJECT["project"]
    requirements = [project["dependencies"], project["optional-dependencies"], PROJECT["dependency-groups"]]
    assert "worldtree" not in str(requirements).lower()
