"""Working only on what is new in a request must give what working on all of it gives."""

import json
import random
import string

import pytest

from ratatoskr.core import resent
from ratatoskr.core.records import Request
from ratatoskr.recording import masking
from ratatoskr.recording.masking import Masker
from tests.share.redact.test_redact import redacted


def token(rng):
    return "".join(rng.choices(string.ascii_letters + string.digits, k=20)) + "7q2Z4"


def message(rng, later, oddities):
    """`later` collects values that nothing shows to be secret yet."""
    prose = " ".join(rng.choices(["oak", "ø", "the key", 'say "elm"', "a\\b", "\n"], k=rng.randint(1, 120)))
    later.append(unknown := token(rng))
    contents = [
        prose,
        f"{prose} sk-proj-{token(rng)}",
        f"DB_PASSWORD={token(rng)}\n{prose}",
        f"{prose} ann{rng.randrange(9)}@skog.example {unknown}",
        json.dumps({"api_key": token(rng), "note": prose}),
        [{"name": "Authorization", "value": token(rng)}, {"password": rng.randrange(10**9)}],
    ]
    if rng.random() < oddities:
        contents = ["kind: Secret", float("nan"), {"data": {"plain": token(rng)}}]
    return {"role": "user", "content": rng.choice(contents), "id": token(rng)}


def agents(seed, turns=40):
    """The requests of three threads that take turns, with a clock, a moving cache marker and edits."""
    rng, later = random.Random(seed), []
    oddities = 0.08 if seed % 2 else 0
    tools = [{"name": f"tool{number}", "description": "Fell a tree. " * 30} for number in range(3)]
    threads = [[message(rng, later, 0) for _ in range(12)] for _ in range(3)]
    for number in range(turns):
        history = rng.choice(threads)
        history += [message(rng, later, oddities), rng.choice([*threads[0], message(rng, later, 0)])]
        if rng.random() < 0.2:
            del history[rng.randrange(len(history))]
        system = {"role": "system", "content": f"{'Be brief. ' * 60}It is 10:{number:02}."}
        body = {"type": "auth"} if rng.random() < oddities else {}
        field = "credentials" if rng.random() < oddities else "messages"
        body |= {"tools": tools, field: [system, *history[:-1], history[-1] | {"cache_control": {"type": "ephemeral"}}]}
        headers = [(rng.choice(["x-api-key", "cookie"]), rng.choice(later))] if rng.random() < 0.3 else []
        data = json.dumps(body, ensure_ascii=seed % 3 == 0).encode()
        yield Request(number, number, "POST", "http://h/v1/chat/completions", headers, data)


@pytest.mark.parametrize("seed", range(8))
def test_masking_what_is_new_equals_masking_it_all(monkeypatch, seed):
    requests, searched = list(agents(seed)), []
    search = masking.in_body
    monkeypatch.setattr(masking, "in_body", lambda text: searched.append(len(text)) or search(text))
    quick = list(map(Masker().records, requests))
    assert seed % 2 or sum(searched) < sum(len(request.body) for request in requests) / 4
    monkeypatch.setattr(resent, "SMALLEST_BODY", 10**9)
    assert quick == list(map(Masker().records, requests))


@pytest.mark.parametrize(
    ("seed", "patterns", "prose"),
    [(0, [], False), (1, [], False), (2, [], True), (4, ["oak ø"], False), (6, [r'It is 10:07\..*?"id"'], False)],
)
def test_redacting_what_is_new_equals_redacting_it_all(monkeypatch, seed, patterns, prose):
    requests = list(agents(seed, turns=12))
    quick = redacted(requests, *patterns, prose=prose, same_shape=False)
    assert not any(b"@skog" in record.body for record in quick.records if isinstance(record, Request))
    monkeypatch.setattr(resent, "SMALLEST_BODY", 10**9)
    assert quick == redacted(requests, *patterns, prose=prose, same_shape=False)


def test_redact_goes_back_to_a_request_in_which_it_replaced_only_part_of_a_secret():
    bodies = [{"prompt": "It is Tr0ub!ann@skog.example"}, {"password": "Tr0ub!ann@skog.example"}]
    copy = redacted([Request(n, n, body=json.dumps(body).encode()) for n, body in enumerate(bodies)])
    assert b"Tr0ub" not in copy.records[0].body


@pytest.mark.parametrize("secret", ["Zq7Lm2Vb9Xc4Nr8Tt1Yw6Kd3", '4"}, {"content": "Go on 77'])
def test_a_secret_that_is_learnt_later_is_masked_in_the_resent_history(secret):
    history = [{"content": "oak " * 2000}, {"content": "It is Zq7Lm2Vb9Xc4Nr8Tt1Yw6Kd3 or 4"}]
    masker = Masker()
    masker.body(json.dumps({"messages": history}).encode())
    masker.learn(secret)
    masker.body(json.dumps({"messages": history}).encode())
    body = json.dumps({"messages": [*history, {"content": "Go on 77"}]})
    assert masker.body(body.encode()).decode() == body.replace(secret, "[masked-1]")
