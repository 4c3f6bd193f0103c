import json
import random

import pytest

from ratatoskr.core import jsontext
from ratatoskr.core.limits import MAX_JSON_DEPTH
from ratatoskr.core.resent import ResentItems, ResentJson


def message(text):
    return {"role": "user", "content": f"{text} " + "and so on " * 50}


def body_of(messages, **rest):
    return json.dumps({"model": "m", "messages": messages, **rest}).encode()


def history(name, count):
    return [message(f"{name} {number}") for number in range(count)]


def shape(resent, body):
    """The count of each stretch of the body's last list, which is negative for a new one."""
    _, stretches = resent.compare(body)[-1]
    return [stretch.count if stretch.earlier else -stretch.count for stretch in stretches]


def test_a_clock_and_a_moving_cache_marker_leave_the_rest_resent():
    resent = ResentItems()

    def request(clock, count):
        *earlier, last = history("a", count)
        return body_of([message(clock), *earlier, last | {"cache_control": {"type": "ephemeral"}}])

    assert shape(resent, request("9:59", 20)) == [-21]
    assert shape(resent, request("10:00", 22)) == [-1, 19, -3]
    assert shape(resent, request("10:01", 24)) == [-1, 21, -3]


def test_interleaved_conversations_each_find_their_own_history():
    resent = ResentItems()
    for count in (10, 12, 14):
        shapes = [shape(resent, body_of([message("system"), *history(name, count)])) for name in "abc"]
    assert shapes == [[1, 12, -2]] * 3


def test_a_sliding_window_is_resent():
    resent, messages = ResentItems(), history("a", 60)
    shapes = [shape(resent, body_of(messages[start : start + 20])) for start in range(0, 40, 2)]
    assert shapes[1:] == [[18, -2]] * 19


def test_the_oldest_conversation_is_forgotten_when_the_memory_is_full():
    resent = ResentItems(memory=20_000)
    for name in "abc":
        resent.compare(body_of(history(name, 10)))
    assert shape(resent, body_of(history("c", 10))) == [10]
    assert shape(resent, body_of(history("a", 10))) == [-10]


def test_only_new_items_are_mapped():
    parser, seen = ResentJson(), []

    def length(item):
        seen.append(item)
        return len(item["content"])

    parser.loads(body_of(history("a", 10)))["messages"].mapped(length, "length")
    lengths = parser.loads(body_of(history("a", 12)))["messages"].mapped(length, "length")
    assert seen == history("a", 12)
    assert lengths == [len(item["content"]) for item in seen]


def outcome(loads, body):
    try:
        return json.dumps(loads(body))
    except ValueError as error:
        return type(error)


def test_items_that_move_deeper_meet_the_limit_on_nesting():
    parser, results = ResentJson(), set()
    for depth in range(MAX_JSON_DEPTH - 5, MAX_JSON_DEPTH + 1):
        messages = [*history("a", 10), {"deep": json.loads("[" * depth + "]" * depth)}]
        for body in (body_of(messages), body_of([], request={"contents": messages})):
            assert outcome(parser.loads, body) == outcome(jsontext.loads, body)
            results.add(outcome(parser.loads, body) is jsontext.TooDeep)
    assert results == {True, False}


ODD_ITEMS = [1, 12, 1.0, True, None, "],{", [], {}, {"a": 'é\\"}]'}, {"a": "\ud83d"}, {"n": float("nan")}, 10**30]
DAMAGE = [b"", b",", b"]", b"}", b'"', b"\xff", b" ", b"\n", b"\\", b'"messages":3,']


def edited_bodies(rng):
    conversations = [history(name, 10) for name in "abc"]
    style = {"indent": rng.choice([None, 1]), "separators": rng.choice([None, (",", ":")])}
    for number in range(40):
        messages = rng.choice(conversations)
        for _ in range(rng.randrange(4)):
            at = rng.choice([len(messages), rng.randrange(len(messages))])
            choices = [message(number), rng.choice(ODD_ITEMS), rng.choice(rng.choice(conversations))]
            messages[at : at + rng.randrange(2)] = rng.sample(choices, rng.randrange(3))
        value = {"tools": history("tool", 2), "messages": messages, "é": {"empty": {}}}
        value = rng.choice([value, value, {"request": value}])
        body = json.dumps(value, ensure_ascii=number % 9 > 0, **style).encode("utf-8", "surrogatepass")
        if rng.random() < 0.3:
            at = rng.choice([0, 1, len(body) - 1, len(body), rng.randrange(len(body)), body.rindex(b"]")])
            body = body[:at] + rng.choice(DAMAGE) + body[at + rng.randrange(2) :]
        yield body


@pytest.mark.parametrize("seed", range(15))
def test_any_series_of_bodies_is_parsed_as_each_is_alone(seed):
    rng = random.Random(seed)
    parser = ResentJson(memory=rng.choice([0, 30_000, 10**6]))
    for body in edited_bodies(rng):
        assert outcome(parser.loads, body) == outcome(jsontext.loads, body)


@pytest.mark.parametrize("seed", range(5))
def test_a_resent_stretch_has_the_bytes_that_it_points_at(seed):
    resent, found = ResentItems(), 0
    for body in edited_bodies(random.Random(seed)):
        for items, stretches in resent.compare(body):
            items.note = body
            assert sum(stretch.count for stretch in stretches) == len(items)
            for stretch in stretches:
                if stretch.earlier:
                    found += 1
                    assert stretch.earlier.note.startswith(body[stretch.start : stretch.end], stretch.earlier_start)
    assert found > 40
