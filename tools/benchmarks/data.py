"""Seeded recordings for the benchmarks."""

import json
import random

from ratatoskr.core.records import Chunk, Close, Header, Request, Response
from ratatoskr.recording.packing import save
from ratatoskr.recording.reader import RecordingReader

_EVENT = (
    'data: {"id":"chatcmpl-9Zx8Wv7Ut6Sr5Qp4On3Ml2Kj1Ih","object":"chat.completion.chunk","created":1798198822,'
    '"model":"bench-large-2026-12","system_fingerprint":"fp_0a1b2c3d4e","choices":[{"index":0,"delta":%s,'
    '"logprobs":null,"finish_reason":%s}]}\n\n'
)
OPENING = (_EVENT % ('{"role":"assistant"}', "null")).encode()
ENDING = [(_EVENT % ("{}", '"stop"')).encode(), b"data: [DONE]\n\n"]
NEEDLE = "yggdrasil"

_letters = random.Random(0)
WORDS = [" " + "".join(_letters.choices("etaoinshrdlu", k=_letters.randint(2, 8))) for _ in range(3000)]


def delta(text, field="content"):
    return (_EVENT % (f'{{"{field}":{json.dumps(text)}}}', "null")).encode()


def prose(count, rng):
    return [word + ".\n\n" if rng.random() < 0.015 else word for word in rng.choices(WORDS, k=count)]


def records(turns):
    """`turns` are pairs of a request's messages and its reply's events. Each event is a read of its own."""
    t, jitter = 0, random.Random(1)
    for stream, (messages, events) in enumerate(turns):
        body = json.dumps({"model": "bench", "stream": True, "messages": messages}).encode()
        yield Request(t, stream, "POST", "http://127.0.0.1:8000/v1/chat/completions", [], body)
        yield Response(t, stream, 200, "OK", [("content-type", "text/event-stream")])
        for event in [OPENING, *events, *ENDING]:
            t += 10_000 + jitter.randrange(5000)
            yield Chunk(t, stream, event)
        yield Close(t, stream, "complete")


def write(path, turns):
    if not path.exists():
        save(path, Header(origin="synthetic", started="2026-01-01T00:00:00+00:00", secrets_noted=True), records(turns))
    return path


def chat(folder, turns, events_each):
    """Its last turn holds NEEDLE, split across two deltas."""
    rng = random.Random(2)

    def turn(number):
        words = prose(events_each - 3, rng)
        if number == turns - 1:
            words[-2:] = NEEDLE[:4], NEEDLE[4:]
        return [{"role": "user", "content": f"Question {number}"}], map(delta, words)

    return write(folder / f"chat-{turns}x{events_each}.sse.zst", map(turn, range(turns)))


def million(folder):
    return chat(folder, 100, 10_000)


def bodies(path):
    with RecordingReader.open(path) as reader:
        yield from (record.data for record in reader.records() if isinstance(record, Chunk))


def resent(folder, turns=300, size=2_000_000):
    """`turns` requests that each resend a history of `size` bytes, and add a little to it."""
    rng = random.Random(5)
    history = [{"role": "user", "content": "".join(prose(size // 600, rng))} for _ in range(100)]

    def turn(number):
        reply = prose(20, rng)
        history.append({"role": "user", "content": f"Question {number}"})
        messages = list(history)
        history.append({"role": "assistant", "content": "".join(reply)})
        return messages, map(delta, reply)

    return write(folder / f"resent-{turns}x{size}.sse.zst", map(turn, range(turns)))


def agent(folder, turns=500, size=500_000):
    """A history that grows to `size` bytes and is resent whole. Returns the path and the bytes on the wire."""
    rng, messages, conversation = random.Random(3), [], []
    words = size // turns // 2 // 7
    for _ in range(turns):
        reply = prose(words, rng)
        messages.append({"role": "user", "content": "".join(prose(words + 12, rng))})
        conversation.append((list(messages), [delta(word) for word in reply]))
        messages.append({"role": "assistant", "content": "".join(reply)})
    wire = sum(len(getattr(record, "body", b"") or getattr(record, "data", b"")) for record in records(conversation))
    return write(folder / "agent.sse.zst", conversation), wire


def long_message(folder, shape, size=200_000):
    """One reply of `size` characters. Returns the path and its deltas."""
    rng = random.Random(4)
    lines = {
        "prose": lambda: "".join(prose(60, rng)) + "\n\n",
        "code": lambda: f"def{rng.choice(WORDS)}(x):\n    return x + {rng.randrange(999)}  #{rng.choice(WORDS)}\n",
        "list": lambda: f"- **{rng.choice(WORDS).strip()}**{''.join(rng.choices(WORDS, k=8))}\n",
        "thinking": lambda: rng.choice(WORDS),
    }[shape]
    text = "```python\n" if shape == "code" else ""
    while len(text) < size:
        text += lines()
    deltas = [text[at : at + 4] for at in range(0, size, 4)]
    field = "reasoning_content" if shape == "thinking" else "content"
    events = [delta(each, field) for each in deltas]
    return write(folder / f"long-{shape}.sse.zst", [([{"role": "user", "content": "Go on"}], events)]), deltas
