"""Reading runs of like events in bulk gives the timeline that reading each event gives."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.timeline import bulk
from ratatoskr.timeline.assembly import Assembler
from ratatoskr.timeline.turn import text_of
from tests.dialects.samples import NAMED, ODD_VALUES, STREAMS, artifact, places, replaced, rpc
from tests.support import exchange, timeline_of

TEXTS = ["a", " word", "é\n", '"', "\\", "}", " ", '","x":"', '"}}]}', "😀", "\0", ",\n"]
ODD_TEXTS = ["", "\ud83d", "\ude00", "error"]
ODD_BYTES = [b"", b'"', b"\\", b"\0", b"\n", b"\r", b" ", b",", b"}", b"\xff", b"1", b'","a":"b', b'"a":1,', b"\n\n:\n"]
PROGRESS = {"progressToken": 1, "progress": 0, "message": " cold."}
REPLIES = STREAMS | {
    "mcp": [{"jsonrpc": "2.0", "method": "notifications/progress", "params": PROGRESS}, rpc({"content": []})],
    "a2a": [*STREAMS["a2a"][:2], artifact("So"), artifact("It is", append=True), *STREAMS["a2a"][3:]],
    "worldtree": [{"type": "text", "content": "It is"}, {"type": "text", "content": " cold."}, {"type": "done"}],
    "generic": [{"line": " cold.", "error": 0}],
}
COUNTERS = {
    "openai-chat": lambda n: {"created": n // 50, "obfuscation": "x" * (n % 3)},
    "openai-responses": lambda n: {"sequence_number": n},
    "gemini": lambda n: {"usageMetadata": {"promptTokenCount": 7, "candidatesTokenCount": n // 2}},
    "ollama": lambda n: {"created_at": f"10:{n}"},
    "ag-ui": lambda n: {"timestamp": n},
    "worldtree": lambda n: {"seq": n},
    "generic": lambda n: {"share": n / 7},
}


def lengthened(dialect, texts, pick=lambda text: text in ("It is", " cold.")):
    """The reply, in which each event that holds a picked string comes first with each of `texts` in its place."""
    events = []
    for each in REPLIES[dialect]:
        for path in places(each):
            value = each
            for step in path:
                value = value[step]
            if isinstance(value, str) and path and pick(value):
                events += [replaced(each, path, text) for text in texts]
        events.append(each)
    counters = COUNTERS.get(dialect, lambda n: {})
    return [each | counters(n) if isinstance(each, dict) else each for n, each in enumerate(events)]


def frames(dialect, events, end="\n", id_prefix=None, padded=False):
    for n, each in enumerate(events):
        data = each if isinstance(each, str) else json.dumps(each, ensure_ascii=n % 2 == 0)
        data = data[:-1] + " " * (n % 5) + "}" if padded and data.endswith("}") else data
        name = each.get("type") if dialect in (*NAMED, "worldtree") and isinstance(each, dict) else None
        lines = [
            *[f"id: {id_prefix}{n}"] * (id_prefix is not None),
            *[f"event: {name}"] * bool(name),
            f"data: {data}",
            "",
        ]
        yield "".join(line + end for line in ([data] if dialect == "ollama" else lines)).encode(
            "utf-8", "backslashreplace"
        )


def everything(dialect, chunks):
    content_type = "application/x-ndjson" if dialect == "ollama" else "text/event-stream"
    with timeline_of(exchange(chunks, content_type=content_type, url="http://127.0.0.1/")) as timeline:
        (turn,) = timeline.turns
        entries = timeline.kinds, timeline.starts, timeline.ends, timeline.times, timeline.events, timeline.longest_id
        found = [(each.finding, each.position, each.stamps) for each in timeline.observed]
        stamps = turn.events, turn.repeated_events, turn.usage, turn.phases, turn.status
        return (
            entries,
            stamps,
            [text_of(part).deltas() for part in turn.parts],
            timeline.view(),
            found,
        )


def compare(dialect, chunks):
    """Returns how many events were read in bulk."""
    with patch.object(bulk, "template_of", return_value=None):
        expected = everything(dialect, chunks)
    with patch.object(Assembler, "take_run", autospec=True, side_effect=Assembler.take_run) as take_run:
        assert everything(dialect, chunks) == expected
    return sum(len(call.args[1].starts) for call in take_run.call_args_list)


@pytest.fixture
def eager(monkeypatch):
    """Every event is tried as a template."""
    monkeypatch.setattr(bulk, "_FIRST_WAIT", 0)
    monkeypatch.setattr(bulk, "_TOO_LITTLE_FOR_A_RUN", 0)


@pytest.mark.parametrize("dialect", REPLIES)
@pytest.mark.parametrize("style", [{}, {"end": "\r\n"}, {"id_prefix": ""}, {"id_prefix": "turn:"}])
def test_like_events_are_read_in_bulk(dialect, style):
    sent = list(frames(dialect, lengthened(dialect, TEXTS * 25), **style))
    assert compare(dialect, [b"".join(sent)]) > 200


@pytest.mark.parametrize("dialect", REPLIES)
def test_so_are_events_that_come_one_by_one(dialect):
    assert compare(dialect, list(frames(dialect, lengthened(dialect, TEXTS * 12)))) > 40


@pytest.mark.parametrize("dialect", ["openai-chat", "anthropic"])
def test_so_are_a_calls_arguments(dialect):
    events = lengthened(dialect, [" "] * 100, lambda text: text == '"Oslo"}')
    assert compare(dialect, [b"".join(frames(dialect, events))]) > 50


def test_padding_does_not_end_a_run():
    sent = frames("anthropic", lengthened("anthropic", TEXTS * 10), padded=True)
    assert compare("anthropic", [b"".join(sent)]) > 80


def test_a_repeated_key_is_not_taken_for_the_text(eager):
    line = b'{"x":{},"model":"elm","done":false,"response":"%b","x":"%b"}\n'
    assert compare("ollama", [line % pair for pair in [(b"a", b"b"), (b"a", b"b"), (b"a", b"c"), (b"d", b"b")]]) == 0


@pytest.mark.parametrize("cell", [b'"a","b"', b'"a"\r', b'"a', b"", b"1", b'""', b'"\xff"', b'"\\ud83d"'])
def test_only_one_sound_string_fills_the_hole_for_text(eager, cell):
    line = b'data: {"type":"text-delta","id":"t","delta":%b}\n\n'
    assert compare("vercel-ai", [b"".join(line % each for each in [b'"a"'] * 3 + [cell, b'b"', b'"c"'])]) == 1


def damaged(frame, random):
    at = random.randrange(len(frame) + 1)
    return frame[:at] + random.choice(ODD_BYTES) + frame[at + random.randrange(3) :]


def reshaped(event, random):
    return replaced(event, random.choice(list(places(event))), random.choice(ODD_VALUES))


@given(st.randoms(use_true_random=True))
def test_damaged_runs_read_as_their_events_do(random):
    for dialect in random.sample(sorted(REPLIES), 5):
        texts = random.choices(TEXTS * 5 + ODD_TEXTS, k=6)
        with patch.dict(
            REPLIES, {dialect: [reshaped(e, random) if random.random() < 0.1 else e for e in REPLIES[dialect]]}
        ):
            events = lengthened(dialect, texts, lambda text: text in ("It is", '"Oslo"}') or random.random() < 0.1)
        events = [reshaped(each, random) if random.random() < 0.04 else each for each in events]
        style = random.choice(["\n", "\n", "\r\n", "\r"]), random.choice([None, None, "", "a_"]), random.random() < 0.2
        sent = [damaged(each, random) if random.random() < 0.04 else each for each in frames(dialect, events, *style)]
        at = random.randrange(len(sent))
        sent[at : at + random.randrange(2)] = random.choices(sent, k=random.randrange(3))
        body, size = b"".join(sent), random.choice([0, 300, 10**6])
        with patch.multiple(bulk, _FIRST_WAIT=0, _TOO_LITTLE_FOR_A_RUN=0):
            compare(dialect, [body[at : at + size] for at in range(0, len(body), size)] if size else sent)
