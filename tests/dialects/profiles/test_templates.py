from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.dialects.profiles.templates import Unfilled, fill_headers, fill_json, fill_target


@given(st.text(min_size=1) | st.sampled_from(["{key}", '"}', "../..", "a&b=c#d"]))
def test_a_value_stays_a_value(text):
    values = {"prompt": text, "key": "private"}
    assert fill_json({"a": ["{prompt}", "<{prompt}>"]}, values) == {"a": [text, f"<{text}>"]}
    url = urlsplit(fill_target("/a/{prompt}/b?q={prompt}", values))
    assert [unquote(segment) for segment in url.path.split("/")] == ["", "a", text, "b"]
    assert parse_qs(url.query) == {"q": [text]}


def test_a_lone_placeholder_keeps_its_type():
    assert fill_json({"n": "{n}", "m": "{m}", "on": False}, {"n": 0, "m": []}) == {"n": 0, "m": [], "on": False}


def test_what_has_no_value_is_left_out_where_it_can_be():
    assert fill_json({"model": "{choice}", "a": 1}, {}) == {"a": 1}
    assert fill_headers({"Authorization": "Bearer {key}", "A": "b"}, {}) == [("A", "b")]
    assert fill_target("/a?key={key}&alt=sse", {}) == "/a?alt=sse"
    with pytest.raises(Unfilled, match="session"):
        fill_target("/s/{session}", {})


def test_other_braces_are_text():
    assert fill_json('{"a": {"b": 1}} {{name}} {name}', {"name": "x"}) == '{"a": {"b": 1}} {name} x'
