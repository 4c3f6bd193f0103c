"""A package outside ours adds dialects and profiles through entry points."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.dialects.profiles import loading, registry
from tests.dialects.samples import read, read_document

MANUAL = (Path(__file__).parents[3] / "docs" / "dialects.md").read_text()
ACORN = "".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)[:2])  # its replies, and its requests
MORE = """
BEECH = 'version = 1\\n[events]\\ntext = { event = "leaf", text = "/leaf" }'
BLIGHTED = 'version = 1\\n[events]\\nsong = 1'
NOSY = Dialect("nosy", lambda name, value: value["nose"], AcornReader)
"""
ANSWER = "It is four degrees below zero, and the wind is from the north."
ENTRIES = "[ratatoskr.dialects]\nacorn = oak:DIALECT\n%s\n[ratatoskr.profiles]\nbeech = oak:BEECH\n%s\n"


def forget():
    sys.modules.pop("oak", None)
    for cached in (registry._installed_dialects, registry._installed_profiles, registry.warn, registry.builtin_profile):
        cached.cache_clear()
    registry._table_dialects.cache_clear()


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(dialect="", profile=""):
        (tmp_path / "oak.py").write_text(ACORN + MORE)
        (info := tmp_path / "oak-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: oak-tree\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(ENTRIES % (dialect, profile))
        monkeypatch.syspath_prepend(tmp_path)
        forget()

    yield install
    forget()


def test_the_manuals_dialect_is_detected(install):
    install()
    view, findings = read("", [{"acorn": "It is"}, {"acorn": " cold.", "last": True}])
    assert (view.dialect, view.status, view.text, findings) == ("acorn", "done", "It is cold.", [])
    assert read_document({"acorn": "Whole"})[0].text == "Whole"


@pytest.mark.parametrize("malformed", [{}, {"acorn": 5}, {"acorn": ["a"]}])
def test_an_event_that_a_reader_fails_on_is_a_finding_and_the_rest_is_read(install, malformed):
    install()
    view, findings = read("", [{"acorn": "It is"}, malformed, {"acorn": " cold.", "last": True}])
    assert (view.status, view.text, findings) == ("done", "It is cold.", ["unexpected-shape"])


def test_a_profile_is_known_by_name_and_its_table_is_detected(install):
    install()
    assert loading.load_profile("beech").events.text.text == "/leaf"
    view, _ = read("", [b'event: leaf\ndata: {"leaf": "Green"}\n\n'])
    assert (view.dialect, view.text) == ("beech", "Green")
    assert loading.parse_profile('version = 1\ndialect = "acorn"', "p.toml", "p.toml").dialect == "acorn"


@pytest.mark.parametrize(
    ("dialect", "profile", "message"),
    [
        ("ash = ash:DIALECT", "", "plug-in ash of oak-tree (ash:DIALECT) is left out: ModuleNotFoundError"),
        ("ash = oak:BEECH", "", "expected a Dialect, found a str"),
        ("anthropic = oak:DIALECT", "", "its name is taken"),
        ("nosy = oak:NOSY", "", "plug-in nosy failed on an event or a request, which is read without it: KeyError"),
        ("", "elm = oak:BLIGHTED", "installed profile elm:3: events.song: unknown key"),
    ],
)
def test_a_broken_plug_in_is_named_once_and_the_rest_work(install, caplog, dialect, profile, message):
    install(dialect, profile)
    assert read("", [{"other": 1}, {"other": 2}, {"acorn": "Hello"}])[0].text == "Hello"
    (warning,) = caplog.messages
    assert message in warning


def test_asking_for_a_broken_profile_is_an_error(install):
    install(profile="elm = oak:BLIGHTED")
    with pytest.raises(RatatoskrError, match="installed profile elm"):
        loading.load_profile("elm")


def test_no_plug_in_is_loaded_for_a_dialect_of_ours(install):
    install()
    assert read("", [{"object": "chat.completion.chunk", "choices": []}])[0].dialect == "openai-chat"
    assert "oak" not in sys.modules


def test_the_command_uses_a_plug_in_and_reports_a_broken_one(install, tmp_path):
    install("ash = ash:DIALECT")
    (tmp_path / "a.sse").write_text('data: {"acorn": "Hello", "last": true}\n\n')
    command = [sys.executable, "-m", "ratatoskr", "show", tmp_path / "a.sse", "--json", "--dialect", "acorn"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert json.loads(done.stdout)["turns"][0]["text"] == "Hello"
    assert done.stderr.startswith("ratatoskr: the plug-in ash of oak-tree") and done.stderr.count("\n") == 1


def output_for_two_turns(tmp_path, command, sent_back):
    """Run a command on a conversation whose second request holds `sent_back` in place of the first reply."""
    question, follow_up = {"by": "me", "says": "How cold is it?"}, {"by": "me", "says": "And tomorrow?"}
    reply = {"mimeType": "text/event-stream", "text": f"data: {json.dumps({'acorn': ANSWER, 'last': True})}\n\n"}
    entries = [
        {
            "request": {
                "method": "POST",
                "url": "http://oak/grow",
                "postData": {"text": json.dumps({"branches": sent})},
            },
            "response": {"status": 200, "content": reply},
        }
        for sent in ([question], [question, sent_back, follow_up])
    ]
    (tmp_path / "a.har").write_text(json.dumps({"log": {"entries": entries}}))
    arguments = [sys.executable, "-m", "ratatoskr", command, tmp_path / "a.har", "--json"]
    done = subprocess.run(arguments, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    return json.loads(done.stdout), done.stderr


def test_a_plug_in_that_reads_requests_gets_threads(install, tmp_path):
    install()
    shown, _ = output_for_two_turns(tmp_path, "show", {"by": "oak", "says": ANSWER})
    assert [(turn["prompt"], turn["parent"]) for turn in shown["turns"]] == [
        ("How cold is it?", None),
        ("And tomorrow?", 0),
    ]


def test_a_plug_in_that_reads_requests_gets_history_findings(install, tmp_path):
    install()
    checked, _ = output_for_two_turns(tmp_path, "check", {"by": "oak", "says": ANSWER[:30]})
    assert [found["code"] for found in checked["findings"]] == ["history-altered"]


@pytest.mark.parametrize("sent_back", [{"says": "It has no author."}, "It is no object."])
def test_a_message_that_a_plug_in_fails_on_is_named_and_the_rest_is_read(install, tmp_path, sent_back):
    install()
    shown, warnings = output_for_two_turns(tmp_path, "show", sent_back)
    assert "And tomorrow?" in shown["turns"][1]["prompt"]
    assert "the plug-in acorn failed on an event or a request" in warnings
