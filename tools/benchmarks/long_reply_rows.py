"""From the command to the first screen of one very long reply, in each shape, opened at its end and at its start."""

import random

import data
from terminal import RATATOSKR, Terminal

FIRST, LAST = "firstword", "lastword"
_DELTA = 2000  # characters


def _events(shape, size):
    rng = random.Random(6)
    line = {
        "prose": lambda: f"**{rng.choice(data.WORDS).strip()}**{''.join(data.prose(60, rng))}\n\n",
        "fence": lambda: f"def{rng.choice(data.WORDS)}(x):\n    return x + {rng.randrange(999)}\n",
    }.get(shape, lambda: "".join(rng.choices(data.WORDS, k=60)))
    block = "".join(line() for _ in range(2000))
    opening = {"fence": "```python\n", "arguments": '{"text": "'}.get(shape, "")
    text = f"{opening}{FIRST} {(block * (size // len(block) + 1))[:size]} {LAST} "
    deltas = (text[at : at + _DELTA] for at in range(0, len(text), _DELTA))
    if shape != "arguments":
        return (data.delta(each, "reasoning_content" if shape == "thinking" else "content") for each in deltas)
    named = {"index": 0, "id": "call_1", "function": {"name": "write", "arguments": ""}}
    calls = [named, *({"index": 0, "function": {"arguments": each}} for each in [*deltas, '"}'])]
    return (data.delta([call], "tool_calls") for call in calls)


def _first_screens(folder, size):
    result = {}
    for shape in ("prose", "line", "fence", "thinking", "arguments"):
        path = folder / f"reply-{shape}-{size}.sse.zst"
        if not path.exists():
            data.write(path, [([{"role": "user", "content": "Go on"}], _events(shape, size))])
        with Terminal([*RATATOSKR, "replay", path]) as terminal:
            result[f"{shape}_first_s"] = terminal.wait_for(r"turn 0|streaming|done|\"choices\"") - terminal.started
            result[f"{shape}_end_s"] = terminal.wait_for(LAST) - terminal.started
            result[f"{shape}_end_cpu_s"] = terminal.cpu
        with Terminal([*RATATOSKR, "replay", path, "--at", "2"]) as terminal:
            result[f"{shape}_start_s"] = terminal.wait_for(FIRST) - terminal.started
    return result


def long_reply(folder):
    return _first_screens(folder, 20_000_000)


def long_reply_10x(folder):
    return _first_screens(folder, 200_000_000)
