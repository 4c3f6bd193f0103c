import json
from urllib.parse import quote, unquote

from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.core.credentials.found import PERCENT_ESCAPE
from ratatoskr.share.redact.views import Joined, Utf8Text, stand_in_for, unescaped

TEXTS = st.text(st.sampled_from('ab "\\/\n%é木🌳\u2028'), max_size=12)


def held(data):
    copy = bytearray(data)
    return Utf8Text(data, copy, 0, len(data)), copy


def overwritten(text, start, end):
    new = "".join(stand_in_for(old, "x") for old in text[start:end])
    return new, text[:start] + new + text[start + len(new) :]


@given(TEXTS, st.lists(st.booleans(), max_size=3), st.integers(0, 12), st.integers(0, 12))
def test_a_write_goes_through_any_layers_of_json_and_moves_no_byte(text, layers, start, end):
    spelled = text
    for ascii_only in layers:
        spelled = json.dumps(spelled, ensure_ascii=ascii_only)[1:-1]
    view, copy = held(spelled.encode())
    for _ in layers:
        view = unescaped(view)
    assert view.text == text
    new, expected = overwritten(text, start, end)
    view.put(min(start, len(text)), new)
    assert len(copy) == len(spelled.encode())
    result = copy.decode()
    for _ in layers:
        result = json.loads(f'"{result}"')
    assert result == expected


@given(st.lists(TEXTS, min_size=1, max_size=4), st.integers(0, 30), st.integers(0, 30))
def test_a_write_spans_percent_encoded_parts(parts, start, end):
    views = [held(quote(part).encode()) for part in parts]
    joined = Joined([unescaped(view, PERCENT_ESCAPE) for view, _ in views])
    new, expected = overwritten("".join(parts), start, end)
    joined.put(start, new)
    assert "".join(unquote(copy.decode()) for _, copy in views) == expected


def test_bytes_that_are_not_utf8_stay():
    view, copy = held(b"a\xffb\xc3")
    view.put(0, "".join(stand_in_for(old, "x") for old in view.text))
    assert copy == b"x\xffx\xc3"
