import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.pointer import JsonEdit, child_pointer, edited, lookup, steps_of, without_matches


@pytest.mark.parametrize("key", ["a/b", "~1", "~01", "/~", ""])
def test_a_key_is_unescaped_exactly_once(key):
    pointer = child_pointer("", key)
    assert (steps_of(pointer), lookup({key: 1}, pointer)) == ([key], 1)
    assert edited({key: 1}, [JsonEdit("set", pointer, 2)]) == {key: 2}


@pytest.mark.parametrize(
    ("action", "step", "expected"),
    [("set", "0", "xb"), ("set", "2", "abx"), ("insert", "0", "xab"), ("insert", "-", "abx"), ("drop", "1", "a")],
)
def test_a_list_is_edited_in_a_copy(action, step, expected):
    value = {"items": ["a", "b"]}
    assert edited(value, [JsonEdit(action, f"/items/{step}", "x")]) == {"items": list(expected)}
    assert value == {"items": ["a", "b"]}


@pytest.mark.parametrize(
    ("pointer", "why"),
    [("/x", "it has a/b"), ("/a~1b/-", "/a~1b has items 0 to 0"), ("/a~1b/0/x", "/a~1b/0 has no keys or items")],
)
def test_an_edit_of_what_is_not_there_says_what_is(pointer, why):
    with pytest.raises(RatatoskrError, match=why):
        edited({"a/b": [1]}, [JsonEdit("drop", pointer)])


def test_a_star_drops_every_match_and_a_list_keeps_its_length():
    value = {"items": [{"id": 1, "x": 2}, {"x": 3}]}
    assert without_matches(value, steps_of("/items/*/id")) == {"items": [{"x": 2}, {"x": 3}]}
    assert without_matches(value, steps_of("/items/0")) == {"items": [None, {"x": 3}]}
    assert without_matches(value, steps_of("/items/*/other")) is value
