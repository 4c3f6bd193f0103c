"""A search skips what cannot hold a secret. It must find the same as if it had read everything."""

import json
import random

from ratatoskr.core.credentials import encoded
from ratatoskr.core.credentials.documents import JsonSearch
from ratatoskr.core.credentials.requests import in_body


def test_encoded_text_is_found_wherever_the_pattern_matches():
    rng, count = random.Random(1), 0
    pieces = ["Qm9v" * 16, "Qm9v" * 6, "n" + "a" * 23, "oak", "\\", "\\n", "\\r", "\n", "=", " ", "ø", "😀", "\udc80"]
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=8))
        spans = [match.span() for match in encoded._runs(text)]
        assert spans == [match.span() for match in encoded._RUN.finditer(text)], text
        count += len(spans)
    assert count > 1000


def test_json_whose_hints_are_all_in_long_texts_is_searched_as_any_other(monkeypatch):
    rng, prose = random.Random(2), "The oak stands by the gate. " * 8
    names = ["content", "password", "key", "value", "name", "env", "auth", "api_key"]
    texts = ["oak", "API_KEY", "--token", "Zq7Lm2Vb9Xc4Nr8Tt1Yw6Kd3", prose, f"{prose}password=hunter2x9 {prose}"]

    def value(depth):
        if depth and rng.random() < 0.5:
            inner = {rng.choice(names): value(depth - 1) for _ in range(2)}
            return inner if rng.random() < 0.7 else list(inner.values())
        return rng.choice(texts)

    bodies = [json.dumps({"content": value(2), rng.choice(names): value(1)}) for _ in range(1500)]
    with_the_shortcut = [list(in_body(body)) for body in bodies]
    monkeypatch.setattr(JsonSearch, "_texts_with_every_hint", lambda *given: None)
    assert [list(in_body(body)) for body in bodies] == with_the_shortcut
    assert sum(map(bool, with_the_shortcut)) > 300
