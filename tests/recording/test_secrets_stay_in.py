"""Secrets of many shapes are planted in every kind of reply, and split every way. No command may let one out."""

import base64
import json
import random
import re
import string
from itertools import pairwise

import httpx
import msgspec
import pytest

import ratatoskr
from ratatoskr.cli.export import Format
from ratatoskr.core.records import SOCKET, STDIO, WEBSOCKET, Chunk, Close, Header, Note, Request, Response
from ratatoskr.core.wire.eventstream import EVENT_STREAM_TYPE
from ratatoskr.recording import hiding, store
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.recording.writer import Writer
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.timeline.opening import open_reader
from tests.core.credentials.test_ways import printed, told_over_mcp
from tests.dialects.test_bedrock import converse, invoke
from tests.share.export.support import command
from tests.support import SSE, chat, chat_reply, exchange, saved, sse, wait_for

JSON, URL = "application/json", "http://127.0.0.1:8000"
KEY = "sk-proj-9fQ2xLm7Vb3NcR8tYw1ZkP5dHs4u"


def as_chat(deltas):
    return SSE, b"".join(chat_reply(*deltas))


def as_two_choices(deltas):
    events = ({"index": n, "delta": {"content": text}} for delta in deltas for n, text in enumerate([delta, "elm "]))
    return SSE, b"".join(sse({"object": "chat.completion.chunk", "choices": [choice]}) for choice in events)


def as_arguments(deltas):
    pieces = ['{"note": "', *(json.dumps(delta)[1:-1] for delta in deltas), '"}']
    start = chat(tool_calls=[{"index": 0, "id": "c", "type": "function", "function": {"name": "save"}}])
    calls = (chat(tool_calls=[{"index": 0, "function": {"arguments": piece}}]) for piece in pieces)
    return SSE, b"".join([start, *calls, chat("tool_calls"), sse("[DONE]")])


def as_anthropic(deltas):
    events = [{"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": d}} for d in deltas]
    return SSE, b"".join(sse(event, event["type"]) + sse({"type": "ping"}) for event in events).replace(b"\n", b"\r\n")


def as_lines_from_go(deltas):
    lines = (json.dumps({"model": "m", "message": {"role": "assistant", "content": d}, "done": False}) for d in deltas)
    return JSON, "\n".join([*lines, ""]).replace("&", "\\u0026").encode()


def as_an_array(deltas):
    return JSON, json.dumps(
        [{"candidates": [{"content": {"parts": [{"text": d}]}}]} for d in deltas], indent=1
    ).encode()


def as_frames(deltas, frame=converse):
    events = [{"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": delta}}} for delta in deltas]
    return EVENT_STREAM_TYPE, b"".join(frame([{"messageStart": {"role": "assistant"}}, *events]))


def as_wrapped_frames(deltas):
    return as_frames(deltas, invoke)


def as_bare_data(deltas):
    return SSE, b"".join(map(sse, deltas))


def as_unknown_json(deltas):
    return SSE, b"".join(sse({"seq": number, "piece": delta}) for number, delta in enumerate(deltas))


STREAMS = [as_chat, as_two_choices, as_arguments, as_anthropic, as_lines_from_go, as_an_array, as_frames]
STREAMS += [as_wrapped_frames, as_bare_data, as_unknown_json]


class Planted:
    """The records of a run. `streamed` has the bodies of its models' streams, and `unstored` what no file may hold."""

    def __init__(self, seed, *, with_known):
        self.rng, self.records, self.secrets = random.Random(seed), [], []
        self.streamed, self.unstored, self.count = {}, [], 0
        for write in STREAMS:
            self.a_models_stream(write, with_known)
        self.other_replies()

    def word(self, size, alphabet=string.ascii_letters + string.digits):
        return "".join(self.rng.choices(alphabet, k=size - 5)) + "7q2Z4"

    def secret(self, text=None):
        self.secrets.append(text or self.word(32))
        return self.secrets[-1]

    def shaped(self):
        jwt = f"eyJ{self.word(20)}.eyJ{self.word(300)}.{self.word(43)}"
        return self.secret(self.rng.choice([f"sk-proj-{self.word(40)}", f"ghp_{self.word(36)}", jwt]))

    def split(self, whole, longest):
        cuts = [0]
        while cuts[-1] < len(whole):
            cuts.append(cuts[-1] + self.rng.randint(1, longest))
        return [whole[start:end] for start, end in pairwise(cuts)]

    def add(self, content_type, reply, **options):
        chunks = self.split(reply, self.rng.choice([40, 700, 100_000]))
        self.records += exchange(
            chunks, stream=self.count, start=self.count * 10**9, content_type=content_type, **options
        )
        self.count += 1

    def a_models_stream(self, write, with_known):
        key, password = self.secret(), self.secret(f"Tr0u&{self.word(12)}!x")
        said = f"Oak, ø {self.shaped()} and DB_PASSWORD={self.secret()} too."
        said += f" Use {key}, or {password}" if with_known else ""
        content_type, self.streamed[self.count] = write(self.split(said, self.rng.choice([2, 5, 30])))
        asked = {"model": "m", "messages": [{"role": "user", "content": "Go"}], "password": password}
        self.add(content_type, self.streamed[self.count], body=asked, headers=[("Authorization", f"Bearer {key}")])

    def other_replies(self):
        first, key = len(self.secrets), self.secret()
        refusal = {"error": {"message": f"Oak, who is {key}? Incorrect API key provided: {self.secret()}"}}
        self.add(JSON, json.dumps(refusal).encode(), status=401, headers=[("x-api-key", key)])
        login = {"access_token": (token := self.secret()), "handle": self.secret(), "expires_in": 3600}
        self.add(JSON, json.dumps(login, indent=1).encode(), url=f"{URL}/oauth/token")
        self.add("text/html", f"<p>No {token} here</p>".encode(), status=500)
        whole = {"object": "chat.completion", "choices": [{"message": {"content": f"Oak {self.shaped()}"}}]}
        self.add(JSON, json.dumps(whole).encode())
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "env"}}
        self.add(SSE, sse(self.tools_result()), body=call, url=f"{URL}/mcp")
        self.add(SSE, sse({"state": {"client_secret": self.secret()}}), role="persona")
        t, number = self.count * 10**9, self.count
        head = f"HTTP/1.1 200 OK\r\nSet-Cookie: session={self.secret()}\r\nBad Line\r\n\r\n".encode()
        self.records += [
            Request(t, number, "POST", URL),
            *(Chunk(t, number, piece, undecoded=True) for piece in self.split(head, 9)),
            Close(t, number, "error"),
            Request(t, number + 1, STDIO, "stdio:tool", role=SOCKET),
            Request(t, number + 2, STDIO, "stdio:tool", body=json.dumps(call).encode(), socket=number + 1),
            Chunk(t, number + 2, json.dumps(self.tools_result()).encode() + b"\n"),
            Close(t, number + 2, "complete"),
            Request(t, number + 3, "GET", URL, role=SOCKET),
            Response(t, number + 3, 101),
            Chunk(t, number + 3, json.dumps({"session": {"client_secret": {"value": self.secret()}}}).encode()),
            Request(t, number + 4, WEBSOCKET, URL, socket=number + 3),
        ]
        self.unstored = self.secrets[first:]
        messages = [json.dumps({"delta": delta}).encode() for delta in self.split(f"Oak {self.shaped()}", 6)]
        self.streamed[number + 4] = b"".join(messages)
        self.records += [Chunk(t, number + 4, message) for message in messages]
        self.records += [Close(t, number + later, "complete") for later in (4, 3, 1)]

    def tools_result(self):
        text = f"HOME=/home/ann\nGROVE_TOKEN={self.secret()}\n"
        return {"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": text}]}}

    def leaked(self, text, secrets=None):
        stretches = ((secret, secret[at : at + 9]) for secret in secrets or self.secrets for at in (0, 8, -10))
        return sorted({secret for secret, stretch in stretches if len(stretch) == 9 and stretch in text})


def recorded(path, records):
    with Writer(path, Header(origin="proxy")) as writer:
        for record in records:
            writer.append(record)
    return path


def all_stored(path):
    """A file's records as text, and its bodies whole."""
    with RecordingReader.open(path) as reader:
        records = list(reader.records())
    return (msgspec.msgpack.encode(records) + b"".join(r.data for r in records if isinstance(r, Chunk))).decode(
        "latin-1"
    )


def spelled(path):
    """All that the deltas in a file spell, read with nothing hidden."""
    with RecordingReader.open(path) as reader:
        indexer, texts = Indexer(reader), {}
        indexer.on_items = lambda stream, items, _: texts.setdefault(stream.number, []).extend(i.text for i in items)
        indexer.advance()
        assert not [seen for seen in indexer.timeline.observed if seen.finding.code == "corrupt-frame"]
    deltas = []
    for text in (text for stream in texts.values() for text in stream):
        if not text.startswith('{"') and not text.startswith("{\n"):
            deltas.append(text)
        elif '"index": 1' not in text:
            deltas += deltas_in(json.loads(text))
    return "".join(deltas)


def deltas_in(value, key=""):
    if isinstance(value, dict):
        return [delta for name, inner in value.items() for delta in deltas_in(inner, name)]
    if isinstance(value, list):
        return [delta for inner in value for delta in deltas_in(inner)]
    return [value] if isinstance(value, str) and key in ("content", "text", "arguments", "piece", "delta") else []


@pytest.mark.parametrize("seed", range(4))
def test_the_file_holds_only_a_models_secrets_and_its_copy_none(tmp_path, seed):
    run = Planted(seed, with_known=True)
    path = recorded(tmp_path / "run.sse.zst", run.records)
    assert run.leaked(all_stored(path), run.unstored) == []
    with ratatoskr.open_recording(path) as recording:
        assert {number: recording.body(number) for number in run.streamed} == run.streamed
        assert json.loads(recording.body(len(STREAMS) + 1))["expires_in"] == 3600
    assert set(run.leaked(spelled(path))) == set(run.secrets) - set(run.unstored)
    command("export", path, "-o", copy := tmp_path / "copy.sse.zst")
    assert run.leaked(all_stored(copy) + spelled(copy)) == []
    assert spelled(copy).count("Oak, ø [masked]*") == len(STREAMS) - 1  # in arguments, the ø is escaped


@pytest.mark.parametrize("writer", ["today's", "an older one"])
def test_no_command_lets_a_secret_out(tmp_path, writer):
    # An older file cannot show what a stream repeats of its masked requests, so there no stream does.
    run, path = Planted(writer, with_known=writer == "today's"), tmp_path / "run.sse.zst"
    (recorded if writer == "today's" else saved)(path, run.records)
    store.remember_as_last(path)
    views = [["show"], ["show", "--json"], ["check"], ["check", "--json"], ["replay"], ["events"], ["stats"]]
    views += [["context", "--turn", 0, "--json"], ["diff", path], ["export", "--format", "otlp", "--content"]]
    views += [["export", "--format", name] for name in Format if name not in ("recording", "parquet")]
    for name, *flags in views:
        assert run.leaked(printed(name, path, *flags)) == [], (name, flags)
    assert "Oak, ø [masked]" in (found := printed("find", "Oak")) and run.leaked(found + told_over_mcp(path)) == []
    assert run.leaked("".join(index.read_text("latin-1") for index in store.directory().glob("*.sqlite*"))) == []
    with ratatoskr.open_recording(path) as recording:
        assert run.leaked(repr([recording.turns(), recording.findings(), list(recording.events())])) == []
    command("make-test", path, "-o", test := tmp_path / "test_it.py")
    command("export", path, "-o", har := tmp_path / "run.har")
    command("export", har, "--exact", "-o", tmp_path / "from-har.sse.zst")
    copies = [tmp_path / "recordings/test_it.sse.zst", tmp_path / "from-har.sse.zst"]
    assert run.leaked(test.read_text() + "".join(all_stored(copy) + spelled(copy) for copy in copies)) == []
    command("export", path, "--exact", "-o", exact := tmp_path / "exact.sse.zst")
    assert run.leaked(spelled(exact)) and run.leaked(printed("show", exact)) == []


def test_a_follower_waits_for_the_rest_of_a_key_but_not_for_ever(tmp_path, monkeypatch):
    password = "Tr0ub4dor-h0rse-77"
    deltas = ["Use ", password[:4], password[4:9], password[9:], " or ", "sk-", "learn"]
    *head, close = exchange(chat_reply(*deltas)[:-2], body={"password": password})
    monkeypatch.setattr(hiding, "_LONGEST_WAIT_SECONDS", 1000)
    with Writer(tmp_path / "f", Header(origin="live")) as writer, open_reader(writer.path) as reader:
        indexer, seen = Indexer(reader), []
        for record in head:
            writer.append(record)
            indexer.advance()
            seen.append(indexer.timeline.view()[0].text)
        assert sorted(set(seen)) == ["", "Use ", "Use [masked]**********", "Use [masked]********** or "]
        monkeypatch.setattr(hiding, "_LONGEST_WAIT_SECONDS", 0)
        indexer.advance()
        assert indexer.timeline.view()[0].text.endswith(" or sk-learn")
        writer.append(close)


def test_a_stream_that_is_cut_in_a_known_key_shows_none_of_it(tmp_path):
    key = "Zq7Lm2Vb9Xc4Nr8Tt1Yw6Kd3"
    chunks = [chat(content=delta) for delta in ("It is ", key[:7], key[7:20])]
    path = recorded(tmp_path / "f", exchange(chunks, headers=[("x-api-key", key)], how="cut"))
    with ratatoskr.open_recording(path) as recording:
        assert recording.turns()[0].text == "It is [masked]************"


def test_a_stream_that_stalls_in_a_key_shows_none_of_it(tmp_path, monkeypatch):
    key = "Zq7Lm2Vb9Xc4Nr8Tt1Yw6Kd3"
    monkeypatch.setattr(hiding, "_LONGEST_WAIT_SECONDS", 0)
    chunks = [chat(content=delta) for delta in ("It is ", key[:7], key[7:20])]
    with Writer(tmp_path / "f", Header(origin="live")) as writer:
        writer.append(*exchange(chunks, headers=[("x-api-key", key)], how=None, step=0))
        wait_for(lambda: "spans" in all_stored(writer.path))
        with ratatoskr.open_recording(writer.path) as recording:
            assert recording.turns()[0].text == "It is [masked]************"


@pytest.mark.parametrize("key", ["Zq7Lm2Vb9Xc4Nr8Tt1Yw6Kd3", KEY], ids=["known", "shaped"])
@pytest.mark.parametrize("repeated", [0, 1, 2])
def test_a_key_is_hidden_across_a_resume(tmp_path, key, repeated):
    for cut in range(1, len(key), 2):
        deltas = ["It is ", key[: cut // 2], key[cut // 2 : cut], key[cut : cut + 3], key[cut + 3 :], " now."]
        events = [sse({"piece": delta}, id=number) for number, delta in enumerate(deltas)]
        headers = [] if key == KEY else [("x-api-key", key)]
        records = exchange(events[:3], headers=headers, how="cut")
        records += exchange([sse({"piece": "Another reply"})], stream=1)
        records += exchange(events[3 - repeated :], stream=2, headers=[*headers, ("Last-Event-ID", "2")])
        with ratatoskr.open_recording(recorded(tmp_path / f"{cut}", records)) as recording:
            pieces = {event.id: json.loads(event.data)["piece"] for event in recording.events() if event.stream != 1}
        assert re.fullmatch(r"[\[\]masked*]*", pieces["3"] + pieces["4"]) and pieces["5"] == " now."
        assert key[:19] not in pieces["1"] + pieces["2"]


@pytest.mark.parametrize("password", ["maple", "hunter2", "sunflower"])
def test_a_short_or_plain_password_is_hidden_where_it_is_called_one(tmp_path, password):
    said, harmless = f"The password for the database is **{password}**.", f"A {password} grows there."
    messages = [{"role": "user", "content": f"user: ann\npassword: {password}\n"}]
    later = [*messages, {"role": "assistant", "content": said}, {"role": "user", "content": "And outside? " * 6}]
    records = exchange(chat_reply(*re.findall("..?.?", said)), body={"messages": messages})
    records += exchange(chat_reply(harmless), stream=1, start=10**6, body={"messages": later})
    command("export", recorded(tmp_path / "f", records), "-o", copy := tmp_path / "copy.sse.zst")
    assert harmless in spelled(copy) and password not in (spelled(copy) + all_stored(copy)).replace(harmless, "")
    assert "history" not in command("check", copy).stdout


@pytest.mark.parametrize("ending", ["", "\nPORT=80"])
def test_a_short_password_that_a_stream_is_the_first_to_show_is_hidden(tmp_path, ending):
    path = recorded(tmp_path / "f", exchange(chat_reply("DB_PASS", "WORD=hun", "ter2", ending)))
    with ratatoskr.open_recording(path) as recording:
        assert recording.turns()[0].text == f"DB_PASSWORD=*******{ending}"


def test_an_older_files_mask_shows_what_the_reply_before_it_spelled(tmp_path):
    messages = [{"role": "user", "content": "Log in"}, {"role": "assistant", "content": "I will use [masked-2] now."}]
    records = exchange(chat_reply("I will use Tr0u", "b4dor-h0r", "se-77 now."), body={"messages": messages[:1]})
    records += exchange(chat_reply("Done"), stream=1, start=10**6, body={"messages": messages})
    with ratatoskr.open_recording(saved(tmp_path / "f", records)) as recording:
        assert recording.turns()[0].text == "I will use [masked]********** now."


def test_the_finding_names_the_event_in_which_the_key_starts(tmp_path):
    path = recorded(tmp_path / "f", exchange(chat_reply("It is ", KEY[:9], KEY[9:], ".")))
    assert [(f["code"], f["event"]) for f in json.loads(command("check", path, "--json").stdout)["findings"]] == [
        ("key-echoed", 2)
    ]


def test_an_older_files_note_hides_its_key_everywhere(tmp_path):
    key = "Zq7Lm2Vb9Xc4Nr8Tt1Yw6Kd3"
    refusal = exchange([f"Who is {key}?".encode()], stream=1, status=400, content_type="text/plain")
    refusal.insert(-1, Note(0, "key-echoed", "it came back", "warning", 1, data={"offset": 7, "size": len(key)}))
    path = saved(tmp_path / "f", [*exchange(chat_reply("It is ", key[:5], key[5:])), *refusal])
    assert printed("show", path).count("[masked]****************") >= 2 and key[5:] not in printed("events", path)


def test_bytes_that_cannot_be_inflated_or_searched_are_not_stored(tmp_path):
    packed = base64.b64decode("H4sIAAAAAAAA")
    records = [Request(0, 0, "GET", URL), Response(0, 0, 401, headers=[("Content-Encoding", "gzip")])]
    path = recorded(tmp_path / "f", [*records, Chunk(0, 0, packed, undecoded=True)])
    assert command("cat", path).stdout == "[masked]*"


@pytest.mark.parametrize(
    "reply",
    [
        {"choices": [{"logprobs": {"content": [{"token": "_function", "logprob": -0.1}]}}]},
        {"text": 'Set {"api_key": "your-api-key"} and OPENAI_API_KEY=sk-your-key-here-0000000000'},
        {"nextPageToken": "Zq7Lm2Vb9Xc4Nr8Tt1Yw6Kd3", "id": "msg_01Zq7Lm2Vb9Xc4Nr8Tt1Yw"},
    ],
)
def test_what_is_no_secret_is_stored_as_it_came(tmp_path, reply):
    path = recorded(tmp_path / "f", exchange([body := json.dumps(reply).encode()], content_type=JSON))
    assert command("cat", path).stdout_bytes == body


def test_a_masked_number_leaves_valid_json(tmp_path):
    path = recorded(tmp_path / "f", exchange([b'{"password": 4711', b"0815}"], content_type=JSON))
    assert json.loads(command("cat", path).stdout) == {"password": 99999999}


def test_redact_removes_a_quoted_password_and_a_cut_address(tmp_path):
    password = "Tr0ub4dor-h0rse-77"
    deltas = ["Use ", password[:4], password[4:], " as ann.", "lindqvist", "@exam"]
    asked = {"messages": [{"role": "user", "content": f"DB_PASSWORD={password}"}]}
    path = recorded(tmp_path / "f", exchange([chat(content=delta) for delta in deltas], body=asked, how="cut"))
    command("redact", path, "-o", copy := tmp_path / "copy.sse.zst")
    assert spelled(copy) == "Use redacted1xxxxxxxxx as redacted2xxxxxxxxx"


def test_a_tests_recording_plays_to_a_client_that_sends_the_hidden_key_back(tmp_path):
    def history(*said):
        roles = ("user", "assistant", "user")
        return {"messages": [{"role": role, "content": text} for role, text in zip(roles, said, strict=False)]}

    first = exchange(chat_reply("It is ", KEY[:9], KEY[9:]), body=history("Key?"))
    second = exchange(chat_reply("Elm"), stream=1, start=10**6, body=history("Key?", f"It is {KEY}", "Go on"))
    command("make-test", recorded(tmp_path / "f", [*first, *second]), "-o", tmp_path / "test_it.py")
    with ratatoskr.start_stub(tmp_path / "recordings/test_it.sse.zst", match="content", strict=True, speed=0) as stub:
        url = f"{stub.url}/v1/chat/completions"
        reply = httpx.post(url, json=history("Key?"), trust_env=False, verify=False).text
        said = "".join(re.findall(r'"content": "(.*?)"', reply))
        assert said == "It is " + "[masked]".ljust(len(KEY), "*")
        assert "Elm" in httpx.post(url, json=history("Key?", said, "Go on"), trust_env=False, verify=False).text
