import pytest

from ratatoskr.core.jsondiff import ABSENT, changes


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"a": 1, "b": [2]}, {"b": [2.0], "a": 1}, []),
        ({"a": [True]}, {"a": [1]}, [("/a/0", True, 1)]),
        ({"a/b~": None}, {}, [("/a~1b~0", None, ABSENT)]),
        ([1], [2, 3], [("/0", 1, 2), ("/1", ABSENT, 3)]),
        ({}, [], [("", {}, [])]),
    ],
)
def test_each_innermost_difference_comes_with_its_pointer(before, after, expected):
    assert list(changes(before, after)) == expected


def test_an_ignored_pointer_hides_all_below_it_and_nothing_beside_it():
    before = {"meta": {"at": 1}, "messages": [{"id": "a", "text": "x"}], "metadata": 1}
    after = {"messages": [{"id": "b", "text": "y"}], "metadata": 2}
    found = changes(before, after, lambda pointer, *_: pointer in ("/meta", "/messages/0/id"))
    assert [change.pointer for change in found] == ["/messages/0/text", "/metadata"]


def test_a_rule_can_judge_by_the_values():
    assert list(changes(["A", "b"], ["a", "c"], lambda _, a, b: str(a).lower() == b)) == [("/1", "b", "c")]
