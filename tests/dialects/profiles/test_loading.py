import re
import tomllib

import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Header
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.profiles.loading import header_for, load_profile, parse_profile
from ratatoskr.dialects.profiles.registry import BUILTIN, builtin_profile, dialects
from ratatoskr.recording.masking import Masker
from ratatoskr.timeline.chooser import chooser_for
from tests.support import ROOT

GOOD = """version = 1
dialect = "generic"

[turn]
route = "POST /ask"
body = { q = "{prompt}" }
"""
TABLE = 'version = 1\n[events.text]\nevent = "say"\ntext = "/words"\n'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("version = ", "p.toml: not valid TOML"),
        ("", "p.toml: version: must be 1"),
        ("version = 2\nnovelty = 1", "p.toml:1: version: 2 needs a newer Ratatoskr"),
        ("version = 1", "dialect: give either"),
        pytest.param("version = " + "1" * 5000, "p.toml: not valid TOML", id="a huge integer"),
        ("hosts = [true]\n" + GOOD, "p.toml:1: hosts[0]: expected a string, got a boolean"),
        (GOOD + '"a\\nb" = 1', "turn.a\nb: unknown key"),
        (GOOD.replace("generic", "olama"), "p.toml:2: dialect: there is no dialect olama; did you mean ollama?"),
        (GOOD.replace("body", "bdy"), "p.toml:6: turn.bdy: unknown key; did you mean body?"),
        (GOOD.replace("[turn]", "[trun]"), "p.toml:4: trun: unknown key; did you mean turn?"),
        (GOOD.replace('"POST /ask"', "7"), "p.toml:5: turn.route: expected a string, got an integer"),
        (GOOD.replace("POST /ask", "POST //elsewhere/ask"), "p.toml:5: turn.route: expected a method and a path"),
        (GOOD.replace("{prompt}", "{promt}"), "turn.body: nothing gives {promt} a value; did you mean prompt?"),
        (GOOD.replace("{prompt}", "hello"), "turn.body: needs {prompt} or {messages}"),
        (GOOD.replace(" }", ", day = 2026-01-01 }"), "turn.body.day: JSON cannot hold 2026-01-01"),
        (GOOD.replace(" }", ", heat = nan }"), "turn.body.heat: JSON cannot hold nan"),
        (GOOD + 'headers = { "a b" = "c" }', "turn.headers.a b: not a valid HTTP header"),
        (GOOD + 'keep = { key = "/k" }', "turn.keep.key: this name is reserved"),
        (GOOD + '[session]\nroute = "POST /s"', "p.toml:7: session.keep: must say where the id is"),
        (GOOD + '[cancel]\nroute = "POST /{prompt}"', "cancel.route: nothing gives {prompt} a value"),
        (GOOD + "[channels.mood]\nrefresh = 1", "p.toml:7: channels.mood.route: is missing"),
        (GOOD + '[channels.a]\nroute = "GET /a"\nrefresh = "often"', 'p.toml:9: channels.a.refresh: expected "once"'),
        (GOOD + '[channels.turn]\nroute = "GET /a"', "channels.turn: this name is reserved"),
        ('key_env = "sk-abc"\n' + GOOD, "key_env: must be the name of an environment variable"),
        (
            TABLE.replace("/words", "a.b"),
            'p.toml:4: events.text.text: a JSON Pointer starts with a slash, as in "/a/b"',
        ),
        (TABLE + "txet = 1", "p.toml:5: events.text.txet: unknown key"),
        (TABLE.replace('"say"', "[]"), "events.text.event: is empty"),
    ],
)
def test_a_fault_is_named_by_file_line_key_and_reason(source, message):
    with pytest.raises(RatatoskrError, match=re.escape(message)):
        parse_profile(source, "p.toml", "p.toml")


def test_a_missing_profile_lists_the_built_in_ones(tmp_path):
    with pytest.raises(RatatoskrError, match=r"openai-chat, .*worldtree"):
        load_profile(str(tmp_path / "absent.toml"))


@pytest.mark.parametrize("name", BUILTIN)
def test_a_built_in_profile_survives_masking(name):
    source = builtin_profile(name).source
    assert Masker().source(source) == source


def test_detection_knows_every_built_in_table():
    assert [each.name for each in dialects()] == [*DIALECTS, *(n for n in BUILTIN if builtin_profile(n).events)]


def test_worldtree_carries_the_pin_and_marks_every_guess():
    pin = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["ratatoskr"]["worldtree"]
    profile = builtin_profile("worldtree")
    assert header_for(profile, "live", []).spec_pin == f"{pin['spec-version']}@{pin['spec-commit']}"
    ours = ("version", "description", "spec_pin", "refresh")
    settings = [line for line in profile.source.splitlines() if re.match(r"\w+ =", line) and not line.startswith(ours)]
    assert settings and [line for line in settings if not re.search("# .*(assumed|known)", line)] == []


def test_the_flag_beats_a_built_in_which_beats_the_embedded_copy(tmp_path):
    def reads_say(header, profile=None):
        reader = chooser_for(header, None, profile).forced.reader(None)
        return [type(fact).__name__ for fact in reader.event("say", {"words": "hi"})] == ["Text"]

    (tmp_path / "worldtree.toml").write_text(TABLE)
    stale = Header(origin="live", profile="worldtree", profile_source=TABLE)
    assert not reads_say(stale)
    assert reads_say(stale, str(tmp_path / "worldtree.toml"))
    assert reads_say(header_for(load_profile(str(tmp_path / "worldtree.toml")), "live", []))


def test_a_recorded_name_is_never_opened_and_a_bad_copy_falls_back_to_detection(tmp_path):
    (tmp_path / "p.toml").write_text(TABLE)
    header = Header(origin="live", profile=str(tmp_path / "p.toml"), profile_source="version = 9")
    assert chooser_for(header).forced is None


def test_an_unknown_dialect_lists_the_known_ones():
    with pytest.raises(RatatoskrError, match=r"no dialect oak; there are .*openai-chat, .*worldtree"):
        chooser_for(Header(origin="live"), "oak")
