import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.core import jsontext, units
from ratatoskr.core.errors import crash_report, missing_extra
from ratatoskr.core.safetext import safe, safe_line
from ratatoskr.core.wire.headers import HeaderSet
from ratatoskr.server.net import loopback

any_text = st.text(st.characters(max_codepoint=0xE000) | st.sampled_from("\x1b\x07\x9b\r\u202e\ud83d"))


@given(any_text)
def test_safe_text_keeps_its_length_and_holds_no_control(text):
    shown = safe(text)
    assert len(shown) == len(text)
    assert not set(shown) & set("\x1b\x07\x9b\r\x00\x7f\u202e")
    shown.encode()


def test_controls_stay_recognisable():
    assert safe("\x1b]52;c;aGk=\x07 ok\n") == "␛]52;c;aGk=␇ ok\n"
    assert safe_line("a\nb\tcdef", 6) == "a␊b␉c…"


@given(any_text)
def test_dumped_json_is_safe_and_means_the_same(text):
    dumped = jsontext.dumps({"text": text})
    assert safe(dumped) == dumped
    assert json.loads(dumped) == json.loads(json.dumps({"text": text}))


def test_json_that_real_servers_send_is_read_and_written_validly():
    value = jsontext.loads(b'{"a": NaN, "b": 1e999, "c": "\\ud83d", "d": "\xff"}')
    assert value == {"a": "NaN", "b": "1e999", "c": "\ud83d", "d": "\ufffd"}
    assert json.loads(jsontext.dumps(value)) == value


@pytest.mark.parametrize("depth", [201, 5000, 1_000_000])
def test_deep_json_is_refused(depth):
    with pytest.raises(jsontext.TooDeep):
        jsontext.loads(b"[" * depth + b"]" * depth)


def test_json_at_the_depth_limit_is_read():
    assert isinstance(jsontext.loads(b"[" * 200 + b" " * 50 + b"]" * 200), list)


@pytest.mark.parametrize("host", ["127.0.0.1:80", "localhost", "LOCALHOST:1", "[::1]:9", "127.8.0.1", ""])
def test_loopback_hosts_are_accepted(host):
    assert loopback.refusal(host, host and f"http://{host}") is None


@pytest.mark.parametrize(
    ("host", "origin"),
    [("example.test", ""), ("localhost.example.test", ""), ("localhost", "null"), ("localhost", "http://example.test")],
)
def test_other_hosts_and_origins_are_refused_unless_allowed(host, origin):
    assert "--allow-host" in loopback.refusal(host, origin)
    assert loopback.refusal(host, origin, ["example.test", "localhost.example.test", "null"]) is None


def test_amounts_never_round_into_the_next_unit():
    durations = [units.duration(t) for t in (420, 9_960, 999_600, 59_999_000, 3_720_000_000)]
    assert durations == ["0.4 ms", "10 ms", "1.00 s", "1 min 00 s", "1 h 02 min"]
    assert [units.size(n) for n in (999, 1000, 999_999)] == ["999 B", "1.0 kB", "1.0 MB"]


def test_a_crash_report_names_the_place_and_quotes_nothing():
    key = "sk-" + "secret" * 5
    try:
        raise ValueError(f"bad header {key}")
    except ValueError as error:
        report = crash_report(error)
    assert "ValueError in test_text_helpers.py" in report
    assert key not in report


def test_a_word_agrees_with_its_count():
    assert [units.plural(count, "call") for count in (0, 1, 2)] == ["calls", "call", "calls"]
    assert (units.plural(2, "is", "are"), units.counted(1200, "try", "tries")) == ("are", "1,200 tries")


def test_a_set_of_headers_matches_whole_names_and_prefixes_in_any_case():
    headers = HeaderSet("te").plus("proxy-*")
    assert [name in headers for name in ("TE", "Test", "Proxy-Connection", "proxy")] == [True, False, True, False]


@pytest.mark.parametrize(
    ("source", "place"),
    [
        ({"url": "https://git.test/r", "vcs_info": {"vcs": "git"}}, "git+https://git.test/r"),
        ({"url": "file:///clone", "dir_info": {}}, "file:///clone"),
        (None, "URL"),
    ],
)
def test_the_hint_for_an_extra_names_where_this_copy_came_from(monkeypatch, source, place):
    installed = SimpleNamespace(read_text=lambda name: source and json.dumps(source))
    monkeypatch.setattr("importlib.metadata.distribution", lambda name: installed)
    error = missing_extra("`web`", "web", ModuleNotFoundError(name="aiohttp"))
    assert f"(aiohttp is missing): give 'ratatoskr[web] @ {place}' to pip install" in str(error)


def test_a_long_text_is_made_as_safe_as_a_short_one():
    padding = "prose, with a tab\tand an é.\n" * 20
    for code in (*range(0x100), 0x2028, 0x202E, 0x2066, 0xD800, 0xDFFF, 0x1F43F):
        assert safe(padding + chr(code)) == padding + safe(chr(code))
