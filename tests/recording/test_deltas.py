import json
import random

import pytest

from ratatoskr.recording.deltas import DeltaJoiner


@pytest.mark.parametrize("seed", range(6))
def test_each_text_is_joined_and_placed_however_the_lines_vary_and_are_batched(seed):
    rng, lines, said = random.Random(seed), [], {0: "", 1: ""}
    for number in range(600):
        index = int(rng.random() < 0.1 * (seed % 3))
        delta = rng.choice(["oak", ' "elm"', "\\", "", "ø\n", '"}}'])
        said[index] += json.dumps(delta)[1:-1]
        event = {"id": f"c{number // 200}", "index": index, "delta": {"text": delta}, "seq": number * (seed % 2)}
        lines.append(f"event: delta\r\ndata: {json.dumps(event)}\n\n".encode())
        if rng.random() < 0.02:
            lines.append(rng.choice([b'data: {"type": "ping"}\n\n', b': say "when\n', b'data: {"id": "c\\"}\n']))
    body, joiner, at, offset = b"".join(lines), DeltaJoiner(), 0, 0
    while at < len(lines):
        data = b"".join(lines[at : (at := at + rng.choice([1, 5, 300]))])
        sample = joiner.read(data, offset).sample
        assert all(word in sample for word in (b"oak", b"elm", b"ping", b"c1", b"c2") if word in data)
        offset += len(data)
    for index, expected in said.items():
        if expected:
            text = joiner.texts["text", 1, str(index).encode()]
            placed = b"".join(body[start : start + size] for start, size in text.spans(0, len(text.data)))
            assert text.data == placed == expected.encode()


def test_lines_whose_quotes_are_all_escaped_are_plain_data():
    batch = DeltaJoiner().read(b'data: say \\"oak\n\ndata: \\" and \\"\n\ndata: ash\\"\n\n', 0)
    assert [bytes(text.data) for text in batch.grown] == [b'say \\"oak\\" and \\"ash\\"']
