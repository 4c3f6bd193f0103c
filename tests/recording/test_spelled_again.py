"""A secret may be spelled a second time: as tokens, in base64 or in hex. None of those may let it out."""

import base64
import json
import textwrap

import httpx
import pytest

import ratatoskr
from tests.recording.test_secrets_stay_in import JSON, KEY, URL, all_stored, recorded
from tests.share.export.support import command
from tests.support import SSE, chat_reply, exchange, run, sse

NDJSON = "application/x-ndjson"
DELTAS = ["Oak ", *(KEY[at : at + 6] for at in range(0, len(KEY), 6)), " elm"]


def exported(tmp_path, records):
    command("export", recorded(tmp_path / "f", records), "-o", copy := tmp_path / "copy.sse.zst")
    return copy


def in_reads(reply, size):
    return [reply[at : at + size] for at in range(0, len(reply), size)]


def with_logprobs(*deltas):
    tokens = [{"token": delta, "logprob": -0.25, "bytes": list(delta.encode())} for delta in deltas]
    return {"logprobs": {"content": [token | {"top_logprobs": [token] * 3} for token in tokens]}}


def legacy_logprobs(*deltas):
    return {"logprobs": {"tokens": list(deltas), "top_logprobs": [{delta: -0.25} for delta in deltas]}}


def token_ids(*deltas):
    return {"token_ids": [byte for delta in deltas for byte in delta.encode()]}


def events(tokens):
    return [{"choices": [{"delta": {"content": delta}} | tokens(delta)]} for delta in DELTAS]


def on_one_line(tokens):
    return SSE, b"".join(map(sse, events(tokens)))


def on_many_lines(tokens):
    return SSE, b"".join(sse(json.dumps(event, indent=1)) for event in events(tokens))


def as_an_array(tokens):
    return JSON, ("[" + "\n,\r\n".join(json.dumps(event, indent=2) for event in events(tokens)) + "\n]").encode()


def not_streamed(tokens):
    return JSON, json.dumps({"choices": [{"message": {"content": "".join(DELTAS)}} | tokens(*DELTAS)]}).encode()


def assert_no_token_of_the_key(shown):
    bare = "".join(shown.replace("data:", "").split())
    for delta in DELTAS[1:-1]:
        assert delta not in shown and ",".join(map(str, delta.encode())) not in bare


@pytest.mark.parametrize("tokens", [with_logprobs, legacy_logprobs, token_ids])
@pytest.mark.parametrize("write", [on_one_line, on_many_lines, as_an_array, not_streamed])
@pytest.mark.parametrize("read_size", [30, 100_000])
def test_logprobs_do_not_spell_a_secret_again(tmp_path, tokens, write, read_size):
    content_type, reply = write(tokens)
    copy = exported(tmp_path, exchange(in_reads(reply, read_size), content_type=content_type))
    assert_no_token_of_the_key(shown := command("cat", copy).stdout)
    assert shown.count("-0.25") == reply.count(b"-0.25")
    with ratatoskr.open_recording(copy) as recording:
        values = [json.loads(event.data) for event in recording.events()] or [json.loads(shown)]
    assert write is not_streamed or values[0] == events(tokens)[0]


@pytest.mark.parametrize("sort_keys", [False, True], ids=["text first", "tokens first"])
def test_logprobs_are_covered_however_far_they_are_from_the_text(tmp_path, sort_keys):
    deltas = [*DELTAS, *[" ash"] * 5000, *DELTAS]
    reply = {"choices": [{"message": {"content": "".join(deltas)}} | with_logprobs(*deltas)]}
    reads = in_reads(json.dumps(reply, sort_keys=sort_keys).encode(), 60_000)
    assert len(reads) > 20
    assert_no_token_of_the_key(all_stored(recorded(tmp_path / "f", exchange(reads, content_type=JSON))))


def generate(stream, prompt, context, new_context, *, streams=True):
    """One turn of Ollama's /api/generate."""
    last = {"model": "m", "response": "Fine.", "done": True, "context": new_context}
    lines = [{"model": "m", "response": "", "done": False}, last] if streams else [last]
    return exchange(
        [json.dumps(line, separators=(",", ":")).encode() + b"\n" for line in lines],
        stream=stream,
        start=stream * 10**6,
        url=f"{URL}/api/generate",
        body={"model": "m", "prompt": prompt} | ({"context": context} if context else {}),
        content_type=NDJSON if streams else JSON,
    )


HELLO = list(range(300, 340))
SECRET = HELLO + list(range(70_200, 70_240))
LATER = SECRET + list(range(4200, 4240))
CHAT = [("Hello", [], HELLO), ("DB_PASSWORD=Tr0ub4dor-77", HELLO, SECRET), ("Thanks", SECRET, LATER)]


@pytest.mark.parametrize("streams", [True, False])
def test_a_context_does_not_spell_a_secret_again_and_still_links_its_turns(tmp_path, streams):
    records = [record for stream, turn in enumerate(CHAT) for record in generate(stream, *turn, streams=streams)]
    records += generate(3, "More", LATER[60:], [*LATER[60:], 7], streams=streams)
    stored = all_stored(copy := exported(tmp_path, records))
    assert "70210" not in stored and "70230" not in stored and "337,338" in stored and "337, 338" in stored
    with ratatoskr.open_recording(copy) as recording:
        assert [turn.parent for turn in recording.turns()][:3] == [None, 0, 1]


def test_a_client_that_sends_its_context_back_matches_the_recording_and_its_copy(tmp_path):
    copy = exported(tmp_path, [record for stream, turn in enumerate(CHAT) for record in generate(stream, *turn)])
    for path in (tmp_path / "f", copy):
        with ratatoskr.start_stub(path, match="content", strict=True, speed=0) as stub:
            context = {}
            for prompt, _, _ in CHAT:
                body = {"model": "m", "prompt": prompt} | context
                reply = httpx.post(f"{stub.url}/api/generate", json=body, trust_env=False, verify=False)
                context = {"context": json.loads(reply.raise_for_status().text.splitlines()[-1])["context"]}
    assert b"/context spelled a credential" in run("resend", copy, "--turn", 2, "--to", URL).stderr


@pytest.mark.parametrize(
    ("path", "reply"),
    [
        ("/tokenize", {"tokens": SECRET}),
        ("/v1/completions", {"choices": [{"text": "Fine.", "prompt_token_ids": SECRET}]}),
        ("/v1/completions", {"prompt_logprobs": [None, {"70210": {"logprob": -1.5, "decoded_token": "Tr0u"}}]}),
    ],
)
@pytest.mark.parametrize("prompt", ["DB_PASSWORD=Tr0ub4dor-77", "Hello"])
def test_a_prompts_tokens_are_covered_if_it_held_a_secret(tmp_path, path, reply, prompt):
    records = exchange([json.dumps(reply).encode()], url=URL + path, body={"prompt": prompt}, content_type=JSON)
    assert ("70210" in all_stored(recorded(tmp_path / "f", records))) == (prompt == "Hello")


def wrapped(encode, width):
    return lambda data: "\n".join(textwrap.wrap(encode(data), width, break_on_hyphens=False))


def in_base64(data):
    return base64.b64encode(data).decode()


def in_url_base64(data):
    return base64.urlsafe_b64encode(data).decode()


ENCODINGS = {
    "base64": (in_base64, base64.b64decode),
    "base64 for URLs": (in_url_base64, base64.urlsafe_b64decode),
    "base64 in lines": (wrapped(in_base64, 76), base64.b64decode),
    "hex": (bytes.hex, bytes.fromhex),
    "hex in lines": (wrapped(bytes.hex, 60), bytes.fromhex),
}
OWN_KEY = "Zq7Lm2Vb9Xc4???~~~Nr8Tt1Yw6Kd3"


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("line", ["Use {} here", "DB_PASSWORD={}"], ids=["known", "named"])
def test_a_secret_in_an_encoded_file_is_covered_and_the_file_still_decodes(tmp_path, encoding, line):
    encode, decode = ENCODINGS[encoding]
    headers = [("x-api-key", OWN_KEY)] if line.startswith("Use") else []
    files = [f"# {'~' * length}\n{line}\nPORT=80\n" for length in range(20, 60, 2)]
    records = []
    for stream, file in enumerate(files):
        reply = {"content": encode(file.format(OWN_KEY).encode())}
        records += exchange([json.dumps(reply).encode()], stream=stream, body=reply, headers=headers, content_type=JSON)
    path = recorded(tmp_path / "f", records)
    with ratatoskr.open_recording(path) as recording:
        for stream, file in enumerate(files):
            assert decode(json.loads(recording.body(stream))["content"]).decode() == file.format("*" * len(OWN_KEY))
    stored = all_stored(path)
    assert stored.count("[masked-") >= len(files)
    assert not any(encode(OWN_KEY[start : start + 9].encode()) in stored for start in range(len(OWN_KEY) - 8))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("before", ["", "a", "ab", "." * 45])
def test_a_known_secret_that_a_model_encodes_is_hidden(tmp_path, encoding, before):
    encode, _ = ENCODINGS[encoding]
    text = encode(f"{before}{OWN_KEY} oak".encode())
    path = recorded(tmp_path / "f", exchange(chat_reply(*in_reads(text, 5)), headers=[("x-api-key", OWN_KEY)]))
    with ratatoskr.open_recording(path) as recording:
        shown = "".join(recording.turns()[0].text.split())
    assert len(shown) == len("".join(text.split()))
    assert not any(encode(OWN_KEY[start : start + 6].encode()) in shown for start in range(len(OWN_KEY) - 5))


def test_redact_removes_an_address_from_base64(tmp_path):
    file = in_base64(b"Write to ann.lindqvist@example.org about the oak.")
    path = recorded(tmp_path / "f", exchange(chat_reply("Fine."), body={"messages": [{"content": file}]}))
    command("redact", path, "-o", copy := tmp_path / "copy.sse.zst")
    assert file[:12] in all_stored(copy) and file[16:28] not in all_stored(copy)


def test_a_secret_that_came_in_base64_is_known_when_it_is_decoded(tmp_path):
    password = "Hq72LmZx91PwKd45"
    secret = f"kind: Secret\ndata:\n  db: {base64.b64encode(password.encode()).decode()}"
    asked = {"messages": [{"role": "tool", "content": secret}, {"role": "tool", "content": password}]}
    assert password not in all_stored(exported(tmp_path, exchange(chat_reply(f"It is {password}."), body=asked)))
