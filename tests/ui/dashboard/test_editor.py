from contextlib import nullcontext

import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Frame, SourcePlace
from ratatoskr.ui.dashboard.editor import command_to_open
from tests.agents import Agent, one_by_one
from tests.ui.dashboard.driver import in_loop, viewing


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = tmp_path.resolve() / "project"
    root.mkdir()
    (root / "app.py").write_text("import os\nPROMPT = 'Be brief.'\nask()\n")
    monkeypatch.chdir(root)
    monkeypatch.delenv("VISUAL", raising=False)
    monkeypatch.setenv("EDITOR", "vi")
    return root


@pytest.mark.parametrize(
    ("editor", "expected"), [("emacs -nw", "emacs -nw +2 {}"), ("/bin/code -w", "/bin/code -w --goto {}:2")]
)
def test_each_editor_is_told_the_line_in_its_own_way(project, monkeypatch, editor, expected):
    monkeypatch.setenv("EDITOR", editor)
    assert " ".join(command_to_open(Frame("app.py", 2))) == expected.format(project / "app.py")


def test_a_line_that_has_moved_is_followed(project):
    assert command_to_open(Frame("app.py", 1, text="ask()"))[1] == "+3"


@pytest.mark.parametrize("name", ["../outside.py", "link.py", "{}/outside.py", ".env", "", "+!touch x", "a\0b"])
def test_a_recording_cannot_open_anything_but_a_source_file_of_the_project(project, name):
    (project.parent / "outside.py").write_text("x")
    (project / "link.py").symlink_to(project.parent / "outside.py")
    (project / ".env").write_text("x")
    with pytest.raises(RatatoskrError, match="not a source file under this folder"):
        command_to_open(Frame(name.format(project.parent), 1))


def test_a_name_like_an_option_stays_a_name(project):
    (project / "+!touch x").write_text("x")
    assert command_to_open(Frame("+!touch x", -5)) == ["vi", "+1", f"{project}/+!touch x"]


@in_loop
async def test_the_key_opens_the_call_site_or_the_picked_prompt(project, monkeypatch):
    monkeypatch.setenv("EDITOR", """sh -c 'echo "$0" >> opened'""")
    records = one_by_one(Agent(tools=()).say("Hi").reply("Hello."))
    records[0].frames = [Frame("app.py", 3)]
    records.append(SourcePlace(None, "app.py", 2, quote="Be brief", stream=0, pointer="/messages/0/content"))
    async with viewing(records, at="end") as viewer:
        await viewer.press("e")
        assert "an editor needs a terminal; the line is app.py:3" in viewer.screen
        monkeypatch.setattr(viewer.app, "suspend", nullcontext)
        await viewer.press("e", "5", "enter", "e")
        assert "app.py:2" in viewer.pane("Context")
    assert (project / "opened").read_text() == "+3\n+2\n"
