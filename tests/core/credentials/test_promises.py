"""No credential that a client sent comes out of any command, and all else in a request is stored as it was sent."""

import base64
import gzip
import json
import random
import socket
import string
import threading

import httpx
import msgspec
import pytest
import zstandard

import ratatoskr
from ratatoskr.cli.export import Format
from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.records import Chunk
from ratatoskr.recording.reader import RecordingReader
from tests.core.credentials.places import IN_FIELDS, IN_HEADERS, IN_TEXT, PROSE, planted
from tests.share.export.support import asking, command, user
from tests.support import chat_reply

CODINGS = {"identity": bytes, "gzip": gzip.compress, "zstd": zstandard.compress}
VIEWS = [["show"], ["show", "--json"], ["check"], ["check", "--json"], ["stats"], ["cat", "--request"]]
VIEWS += [["export", "--format", name, *["--content"] * (name == "otlp")] for name in Format if name != "recording"]


class Run:
    """Two requests with a new credential in every place. The second is refused, in words that repeat two of them."""

    def __init__(self, seed):
        self.rng, self.secrets = random.Random(seed), []
        places = list((IN_FIELDS | IN_TEXT).values())
        self.rng.shuffle(places)
        places.sort(key=lambda place: place is not IN_TEXT["signed URL"])  # an echo of a signature is not looked for
        self.headers = {name: planted(template, self.secret()) for name, template in IN_HEADERS.items()}
        self.headers["api-key"] = self.rng.choice(["anything", "not-needed", "ollama"])
        self.query = f"?key={self.secret()}"
        messages = [user(self.prose()), user(f"{self.prose()} {self.secrets[0]} {self.prose()}")]
        tools = [{"note": self.prose(), "config": json.loads(planted(place, self.secret()))} for place in places]
        self.body = json.dumps(asking(*messages, extra=tools), ensure_ascii=self.rng.random() < 0.5).encode()
        refusal = json.dumps({"error": {"message": f"Who is {self.secrets[0]}? And {self.secrets[-1]}?"}}).encode()
        self.replies = [(200, "text/event-stream", b"".join(chat_reply("Oak"))), (401, "application/json", refusal)]

    def secret(self):
        alphabet = self.rng.choice(["0123456789abcdef", string.ascii_letters + string.digits])
        self.secrets.append(self.rng.choice(["", "", "nvapi-", "ek_"]) + "".join(self.rng.choices(alphabet, k=32)))
        return self.secrets[-1]

    def prose(self):
        return "\n".join(self.rng.choices(PROSE, k=self.rng.choice([1, 2, 30])))

    def through_the_proxy(self, path, coding):
        sent = CODINGS[coding](self.body)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            threading.Thread(target=self._answer, args=[listener, sent], daemon=True).start()
            with ratatoskr.start_proxy(f"http://127.0.0.1:{listener.getsockname()[1]}", path) as proxy:
                url, headers = (
                    f"{proxy.url}/v1/chat/completions{self.query}",
                    {**self.headers, "Content-Encoding": coding},
                )
                with httpx.Client(trust_env=False, verify=False) as client:
                    for status, _, _ in self.replies:
                        assert client.post(url, headers=headers, content=sent).status_code == status

    def as_a_cassette(self, path, coding):
        request = {
            "method": "POST",
            "uri": f"http://127.0.0.1/v1/chat/completions{self.query}",
            "headers": {name: [value] for name, value in {**self.headers, "Content-Encoding": coding}.items()},
            "body": {"base64_string": base64.b64encode(CODINGS[coding](self.body)).decode()},
        }
        responses = [
            {"status": {"code": status}, "headers": {"Content-Type": [kind]}, "body": {"string": body.decode()}}
            for status, kind, body in self.replies
        ]
        source = path.with_name("cassette.json")
        source.write_text(json.dumps({"interactions": [{"request": request, "response": each} for each in responses]}))
        command("export", source, "-o", path)

    def _answer(self, listener, sent):
        with listener.accept()[0] as connection:
            for status, kind, body in self.replies:
                got = b""
                while not got.endswith(sent):  # so the proxy changed nothing on the way
                    got += connection.recv(1 << 20)
                head = f"HTTP/1.1 {status} X\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
                connection.sendall(head.encode() + body)

    def leaked(self, text):
        return [secret for secret in self.secrets if secret[-32:-20] in text or secret[-12:] in text]


def stored(path, *, responses):
    with RecordingReader.open(path) as reader:
        records = [record for record in reader.records() if responses or not isinstance(record, Chunk)]
        return msgspec.msgpack.encode([reader.header, records]).decode("latin-1")


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("record", [Run.through_the_proxy, Run.as_a_cassette])
def test_both_promises(tmp_path, record, coding):
    run, path, copy = Run(f"{record.__name__} {coding}"), tmp_path / "run.sse.zst", tmp_path / "copy.sse.zst"
    record(run, path, coding)
    assert run.leaked(stored(path, responses=True)) == []

    expected = run.body.decode()
    for secret in run.secrets:
        expected = expected.replace(secret, "\0")
    assert MASK.sub("\0", command("cat", path, "--request", "--stream", 0).stdout) == expected
    refusal = command("cat", path, "--stream", 1).stdout
    assert (MASK.sub("X", refusal), len(refusal)) == (
        '{"error": {"message": "Who is X? And X?"}}',
        len(run.replies[1][2]),
    )

    for name, *flags in VIEWS:
        if "otlp" in flags and record is Run.as_a_cassette:  # a span needs times
            continue
        printed = command(name, path, *flags)
        assert printed.stdout
        assert run.leaked(printed.output) == [], (name, flags)
    assert "key-echoed" in command("check", path).stdout
    curl, *others = (command("export", path, "--format", name).stdout for name in ("curl", "har", "vcr"))
    assert coding == "identity" or not any("content-encoding" in each.lower() for each in (curl, *others))
    assert curl.count("Ask me anything; an API key is not-needed with ollama") == 2 * run.body.count(b"Ask me anything")

    assert run.leaked(command("redact", path, "-o", copy).output + stored(copy, responses=True)) == []
    assert run.leaked(command("diff", path, copy).output + command("events", copy).output) == []
    assert "Ask me anything" in command("cat", copy, "--request").stdout
