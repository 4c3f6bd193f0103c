import json

import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.timeline.sameness import Sameness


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
    same = Sameness()
    assert list(same.changes(first, second)) and not list(same.differences(first, second))
    assert same.parts(first) == same.parts(second) == same.parts_in(json.dumps(second).encode())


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
    same = Sameness()
    assert [change.pointer for change in same.differences(first, second)] == [pointer]
    assert same.parts_in(json.dumps(first).encode()) == same.parts(first) != same.parts(second)


def test_a_mask_stands_for_any_credential():
    assert not list(Sameness().differences(said("key [masked-1] here"), said("key hunter2 here")))


def test_the_reply_that_is_continued_counts_only_at_one_server():
    first, second = ({"previous_response_id": f"resp_{digit * 12}"} for digit in "12")
    assert not list(Sameness().differences(first, second))
    assert list(Sameness(same_server=True).differences(first, second))


def test_ignored_places_may_differ_or_be_absent():
    same = Sameness(["/messages/*/content", "/seed", "/nowhere"])
    first, second = said("oak") | {"seed": 1}, said("elm")
    assert same.parts(first) == same.parts(second) and not list(same.differences(first, second))
    assert same.unused_ignores == {"/nowhere"} and first["seed"] == 1
    with pytest.raises(RatatoskrError, match="JSON Pointer"):
        Sameness(["seed"])
