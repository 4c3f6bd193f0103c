"""The manual's links lead somewhere, and the commands and flags in it and in --help exist."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from ratatoskr.cli import COMMANDS, build_app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def anchors(page):
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in re.findall("(?m)^#+ (.*)", prose(page))}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_every_flag_in_an_example_exists():
    commands = get_command(build_app()).commands
    texts = [*(page.read_text("utf-8") for page in PAGES), *(each.help for each in commands.values())]
    examples = re.findall(
        r"(?m)(?:^ *|\$ |`)ratatoskr ([a-z][\w-]*)((?:(?! -- | \\?\| | [#<])[^`\n])*)", "\n".join(texts)
    )
    assert {name for name, _ in examples} == set(COMMANDS)
    for name, rest in examples:
        words, command = shlex.split(rest), commands[name]
        command = getattr(command, "commands", {}).get(words[0] if words else "", command)
        known = {flag for parameter in command.params for flag in parameter.opts} | {"--help"}
        assert name == "web" or {word for word in words if re.match("--?[a-zA-Z]", word)} <= known, (name, rest)


def test_every_page_is_linked_from_the_readme():
    linked = {ROOT / path for path in re.findall(r"\]\(([^)#]+\.md)", prose(ROOT / "README.md"))}
    assert set(PAGES[1:]) <= linked


def test_the_example_of_a_stub_runs():
    page = (ROOT / "docs/python.md").read_text("utf-8")
    exec(re.search("(?s)## Starting a stub.*?```python\n(.*?)```", page)[1], {})


def test_a_dialect_and_a_finding_take_one_file_each(tmp_path):
    package = shutil.copytree(ROOT / "src/ratatoskr", tmp_path / "ratatoskr")
    examples = {"dialects": "dialects/acorn.py", "maintainers/architecture": "analysis/check/rules/capitals.py"}
    for page, file in examples.items():
        (package / file).write_text(
            re.search("(?s)```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"))[1]
        )
    body = 'data: {"acorn": "OAK"}\n\ndata: {"acorn": "!", "last": true}\n\n'
    check = [sys.executable, "-m", "ratatoskr", "check", "-"]
    said = subprocess.run(check, cwd=tmp_path, input=body, capture_output=True, text=True).stdout
    assert "warning[all-capitals]" in said and "it starts OAK!" in said and "1 read as acorn" in said
