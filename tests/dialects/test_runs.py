"""Reading a run of deltas in bulk gives what reading each event gives."""

import json
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from ratatoskr.dialects.runs import RunReader
from ratatoskr.profiles.registry import dialect_named
from ratatoskr.wire.items import COMMENT, EVENT
from tests.dialects.samples import ODD_VALUES, STREAMS, item_of, places, read, replaced

IN_BULK = ["openai-chat", "anthropic", "openai-responses", "ollama"]
TEXTS = ["a", " word", "é\n", '"', "\\", "}", " ", '","x":"', '"}}]}', "😀", "\0"]
ODD_TEXTS = ["", "\ud83d", "\ude00", "error"]
ODD_BYTES = [b"", b'"', b"\\", b"\0", b"\n", b" ", b",", b"}", b"\xff", b"1", b'","a":"b', b"\\ud83d", b'"a":1,']


def compare(dialect, items, batch=1000):
    """Returns how many events were read in bulk."""
    slow, fast = dialect_named(dialect).reader(None), RunReader(dialect_named(dialect).reader(None))
    at = in_bulk = 0
    while at < len(items):
        if items[at].kind != EVENT:
            at += 1
            continue
        run = fast.run(items[: at - at % batch + batch], at)
        got = [[replace(run.delta, text=text)] for text in run.texts] if run else [fast.read(items[at])]
        assert [item.kind for item in items[at : at + len(got)]] == [EVENT] * len(got)
        assert got == [slow.read(item) for item in items[at : at + len(got)]]
        at, in_bulk = at + len(got), in_bulk + (len(got) if run else 0)
    assert fast.reader.close(True) == slow.close(True)
    return in_bulk


def lengthened(dialect, texts, pick=lambda text: text == " cold."):
    """The sample, with each event that holds a picked string followed by one like it for each of `texts`."""
    events, numbers = [], count()
    for each in STREAMS[dialect]:
        events.append(each)
        for path in places(each):
            value = each
            for step in path:
                value = value[step]
            if isinstance(value, str) and path and pick(value):
                events += [replaced(each, path, text) for text in texts]
    for each in events:
        number = next(numbers)
        if isinstance(each, dict):
            counters = {"sequence_number": number} if dialect == "openai-responses" else {}
            varying = {"openai-chat": "obfuscation", "ollama": "created_at"}.get(dialect)
            each = each | counters | ({varying: "x" * (number % 3)} if varying else {})
        yield each


@pytest.mark.parametrize("dialect", IN_BULK)
@pytest.mark.parametrize("batch", [1, 7, 1000])
def test_like_deltas_are_read_in_bulk(dialect, batch):
    items = [item_of(dialect, each) for each in lengthened(dialect, TEXTS * 30)]
    assert compare(dialect, items, batch) >= len(TEXTS) * 30


@pytest.mark.parametrize("dialect", ["openai-chat", "anthropic"])
def test_a_calls_arguments_are_read_in_bulk(dialect):
    events = list(lengthened(dialect, [" "] * 50, lambda text: text == '"Oslo"}'))
    assert compare(dialect, [item_of(dialect, each) for each in events]) >= 50
    (call,) = read(dialect, events)[0].tool_calls
    assert call.arguments_raw == '{"city":"Oslo"}' + " " * 50


def test_padding_does_not_end_a_run():
    items = [item_of("anthropic", each) for each in lengthened("anthropic", TEXTS)]
    padded = [replace(item, data=item.data[:-1] + b" " * (at % 5) + b"}") for at, item in enumerate(items)]
    assert compare("anthropic", padded) >= len(TEXTS)


def test_a_repeated_key_is_not_taken_for_the_text():
    line = '{"x":{},"done":false,"response":"%s","x":"%s"}'
    datas = [line % ("a", "b"), line % ("a", "c"), line % ("d", "b")]
    assert compare("ollama", [replace(item_of("ollama", {}), data=data.encode()) for data in datas]) == 0


def test_an_event_that_holds_two_is_not_read_as_two():
    items = [item_of("ollama", {"done": False, "response": text}) for text in "abcd"]
    items[1].data += b"\0" + items[1].data
    items[2].data = b"{}"
    assert compare("ollama", items) == 0


def damaged(item, random):
    at = random.randrange(len(item.data) + 1)
    spliced = item.data[:at] + random.choice(ODD_BYTES) + item.data[at + random.randrange(3) :]
    value = json.loads(item.data) if item.data.startswith(b"{") else {}
    changed = json.dumps(replaced(value, random.choice(list(places(value))), random.choice(ODD_VALUES))).encode()
    change = random.choice([{"data": spliced}, {"data": changed}] * 3 + [{"name": "error"}, {"kind": COMMENT}])
    return replace(item, **change)


@given(st.randoms(use_true_random=True))
def test_damaged_runs_read_as_their_events_do(random):
    for dialect in STREAMS:
        texts = random.choices(TEXTS * 5 + ODD_TEXTS, k=8)
        events = lengthened(
            dialect, texts, lambda text: text in (" cold.", "Check it.", '"Oslo"}') or random.random() < 0.1
        )
        items = [item_of(dialect, each) for each in events]
        items = [damaged(item, random) if random.random() < 0.08 else item for item in items]
        at = random.randrange(len(items))
        items[at:at] = random.choices(items, k=random.randrange(3))
        compare(dialect, items, random.choice([1, 5, 1000]))
