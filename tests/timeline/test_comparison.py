import json

import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.timeline.comparison import EXACT, LENIENT, REPLAY, RequestComparer


def hashes(comparer, request):
    """The hashes of a request's parts, which must be the same whether or not it is parsed whole."""
    found = comparer.part_hashes(json.dumps(request).encode())
    assert found == comparer._hashes_of_value(request)
    return found


def said(text):
    return {"messages": [{"role": "user", "content": text}]}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (said("It is 2026-03-01T10:00:00+00:00."), said("It is 2027-11-21T23:59:01+00:00.")),
        (said("cwd /srv/a/run.Ab3xYz/work"), said("cwd /srv/a/run.qwerty/work")),
        (said("Chunk ID: 0a1b2c\nWall time: 0.0312 seconds"), said("Chunk ID: ffeedd\nWall time: 1.2 seconds")),
        ({"tool_call_id": "call_8f3a9c2d1e0b"}, {"tool_call_id": "call_0123456789ab"}),
        ({"meta": {"created_at": 1790000000}, "n": 1}, {"n": 1.0, "meta": {"created_at": 1790000555}}),
    ],
)
def test_what_differs_in_every_run_is_passed_over(first, second):
    same = RequestComparer(LENIENT)
    assert list(same.changes(first, second)) and not list(same.differences(first, second))
    assert hashes(same, first) == hashes(same, second)


@pytest.mark.parametrize(
    ("first", "second", "pointer"),
    [
        (said("6 times 7"), said("6 times 8"), "/messages/0/content"),
        (said("open /srv/a/main.py"), said("open /srv/a/main.rs"), "/messages/0/content"),
        ({"order_id": "17"}, {"order_id": "18"}, "/order_id"),
        ({"a": [True]}, {"a": [1]}, "/a/0"),
        ({"max_time": 5}, {"max_time": 6}, "/max_time"),
        ({"model": "elm-2024-08-06"}, {"model": "elm-2024-11-20"}, "/model"),
        ({"tools": []}, {}, "/tools"),
    ],
)
def test_a_real_change_is_found(first, second, pointer):
    same = RequestComparer(LENIENT)
    assert [change.pointer for change in same.differences(first, second)] == [pointer]
    assert hashes(same, first) != hashes(same, second)


def test_a_mask_stands_for_any_credential():
    assert not list(RequestComparer(LENIENT).differences(said("key [masked-1] here"), said("key hunter2 here")))


def test_the_reply_that_is_continued_counts_only_at_one_server():
    first, second = ({"previous_response_id": f"resp_{digit * 12}"} for digit in "12")
    assert not list(RequestComparer(LENIENT).differences(first, second))
    assert list(RequestComparer(REPLAY).differences(first, second))


@pytest.mark.parametrize(
    ("first", "second", "same_under"),
    [
        (said("key [masked-1]"), said("key hunter2"), [EXACT, REPLAY, LENIENT]),
        (said("It is 10:00."), said("It is 11:30."), [REPLAY, LENIENT]),
        ({"previous_id": "resp_111111111111"}, {"previous_id": "resp_222222222222"}, [LENIENT]),
        ({"order_id": "17"}, {}, []),
        (said("oak"), said("elm"), []),
    ],
)
def test_each_policy_allows_what_it_says(first, second, same_under):
    policies = [EXACT, REPLAY, LENIENT]
    assert [policy for policy in policies if not RequestComparer(policy).first_difference(first, second)] == same_under


def test_ignored_places_may_differ_or_be_absent():
    same = RequestComparer(LENIENT, ["/messages/*/content", "/seed", "/nowhere"])
    first, second = said("oak") | {"seed": 1}, said("elm")
    assert hashes(same, first) == hashes(same, second) and not list(same.differences(first, second))
    assert same.unused_ignores == {"/nowhere"} and first["seed"] == 1
    with pytest.raises(RatatoskrError, match="JSON Pointer"):
        RequestComparer(LENIENT, ["seed"])
