import base64
import gzip
import json
import random
import zlib

import brotli
import msgspec
import pytest
import zstandard

from ratatoskr.core.records import Chunk, Close, Header, Log, Note, Output, Request, RequestChunk, Response
from ratatoskr.recording.masking import Masker
from ratatoskr.recording.writer import Writer
from tests.recording.support import LIVE, body, read

KEY = "hazel9nut7under3root"
SHAPED = "sk-" + "Ab1" * 9


@pytest.mark.parametrize(
    ("name", "value", "masked"),
    [
        ("Authorization", f"Bearer {KEY}", "Bearer [masked-1]"),
        ("authorization", "abc", "[masked-1]"),
        ("Proxy-Authorization", "Basic dTpw", "Basic [masked-1]"),
        ("x-goog-api-key", KEY, "[masked-1]"),
        ("Ocp-Apim-Subscription-Key", KEY, "[masked-1]"),
        ("X-Nextcloud-Token", KEY, "[masked-1]"),
        ("authtoken", KEY, "[masked-1]"),
        ("Cookie", f"a={KEY}; b=2", "a=[masked-1]; b=[masked-2]"),
        ("Cookie", KEY, "[masked-1]"),
        ("Set-Cookie", f"a={KEY}; Path=/", "a=[masked-1]; Path=/"),
        ("Location", f"https://h/?access_token={KEY}&x=1", "https://h/?access_token=[masked-1]&x=1"),
        ("Sec-WebSocket-Protocol", f"realtime, insecure-api-key.{SHAPED}", "realtime, insecure-api-key.[masked-1]"),
        ("Authorization", "Bearer $OPENAI_API_KEY", None),
        ("Authorization", "Bearer undefined", None),
        ("Authorization", "**REDACTED**", None),
        ("Access-Control-Allow-Credentials", "true", None),
        ("Idempotency-Key", KEY, None),
        ("Mcp-Session-Id", KEY, None),
        ("x-ratelimit-remaining-tokens", "149999", None),
    ],
)
def test_headers(name, value, masked):
    assert Masker().headers([(name, value)]) == [(name, masked or value)]


@pytest.mark.parametrize(
    ("url", "masked"),
    [
        (f"https://h/v1?alt=sse&key={KEY}", "https://h/v1?alt=sse&key=[masked-1]"),
        ("https://me:p@ss@h/", "https://me:[masked-1]@h/"),
        (f"https://{KEY}@h/", "https://[masked-1]@h/"),
        (f"https://h/{SHAPED}/sse#apiKey=abc", "https://h/[masked-2]/sse#apiKey=[masked-1]"),
        (f"https://h/api?code={KEY}", "https://h/api?code=[masked-1]"),
        ("https://h/@me?pageToken=abc&max_tokens=5&code=404&monkey=1", None),
    ],
)
def test_urls(url, masked):
    assert Masker().url(url) == (masked or url)


@pytest.mark.parametrize(
    "text",
    [
        f"> Authorization: Token {KEY}",
        f"error: api_key: {KEY}",
        f"Client(api_key='{KEY}')",
        f'{{\\"x-api-key\\": \\"{KEY}\\"}}',
        f"Headers([(b'x-api-key', b'{KEY}')])",
        f"Illegal header value b'Bearer {KEY}\\n'",
        f"cookie: theme=dark; sid={KEY}",
        f'"GET /s?token={KEY} HTTP/1.1" 200',
        f"export DB_PASSWORD={KEY}",
    ],
)
def test_free_text(text):
    assert Masker().text(text).replace("[masked-2]", "[masked-1]").replace("=[masked-1];", "=dark;") == text.replace(
        KEY, "[masked-1]"
    )


@pytest.mark.parametrize(
    "text",
    ["Invalid token: expired", "next token: 1234, n_tokens = 5", "missing key: messages", "Bearer tokens expire"],
)
def test_ordinary_log_lines_are_left_alone(text):
    assert Masker().text(text) == text


@pytest.mark.parametrize(
    "template",
    [
        '{"api_key": "@", "n": 1}',
        '{"mcp_servers":[{"authorization_token":"@"}]}',
        '{"tools":[{"headers":{"Authorization":"Bearer @"}}]}',
        '{"say":"mine is @","clientSecret"\n:\n"@"}',
        '{"pinecone_key":"@","token":"@"}',
        "grant_type=password&client_secret=@",
        '--b\r\nContent-Disposition: form-data; name="api_key"\r\n\r\n@\r\n--b--',
    ],
)
def test_bodies_change_only_where_the_credential_was(template):
    assert Masker().body(template.replace("@", KEY).encode()) == template.replace("@", "[masked-1]").encode()


@pytest.mark.parametrize("before", ["", " ", "\\n", "%3D", "="])
def test_a_key_in_a_prompt_is_known_by_its_shape(before):
    assert Masker().body(f'["{before}{SHAPED}"]'.encode()) == f'["{before}[masked-1]"]'.encode()


def test_ordinary_requests_are_not_mangled():
    noise = random.Random(1).randbytes(1_500_000)
    request = {
        "max_tokens": 5,
        "prompt_cache_key": "conversation-0123456789abcdef",
        "messages": [
            {"content": 'My password: hunter. Set "api_key": "yours". A risk-assessment-framework-for-2025. dark-mode'},
            {"signature": "EuYBCkQYAiJA0123456789", "thoughtSignature": "CiQB0e2Kb0123456789abcdef"},
            {"input": {"key": "colour", "foreign_key": "owner_id", "token": "USDC", "cookie": "chocolate chip"}},
            {"image": base64.b64encode(noise).decode(), "encrypted": base64.urlsafe_b64encode(noise).decode()},
        ],
        "tools": [{"properties": {"password": {"type": "string"}}, "required": ["password", "token"]}],
    }
    encoded = json.dumps(request).encode()
    assert Masker().records(Request(0, 0, headers=[("Cookie", "theme=dark-mode")], body=encoded))[0].body == encoded


@pytest.mark.parametrize("padding", [0, 40_000])
def test_a_credential_split_across_request_chunks(padding):
    template = '{"n": 1, "password": "%s", "say": "%s' + " pad" * (padding // 4) + '"}'
    whole = (template % ("salt,pepper", SHAPED)).encode()
    for cut in [*range(80), *range(16 * 1024 + 30, 16 * 1024 + 80, 5)]:
        masker = Masker()
        (first,) = masker.records(Request(0, 0, body=whole[:cut], more=True))
        (rest,) = masker.records(RequestChunk(1, 0, whole[cut:]))
        assert first.body + rest.data == (template % ("[masked-1]", "[masked-2]")).encode()


@pytest.mark.parametrize("unit", ["key=", "://a:", "eyJ", "sk-", '"key":"'])
def test_repetitive_text_does_not_hang(unit):
    assert Masker().text(unit * 60_000 + f" api_key={KEY}").endswith("]")


def test_many_cookies_do_not_push_a_key_out_of_mind():
    masker = Masker()
    masker.learn(KEY)
    masker.headers([("Set-Cookie", f"visit={number:020}") for number in range(500)])
    assert masker.text(f"refused {KEY}") == "refused [masked-1]"


@pytest.mark.parametrize(
    "arguments",
    [
        ["-H", f"Authorization: Bearer {KEY}"],
        [f"-Hx-api-key:{KEY}"],
        [f"--header=api-key: {KEY}"],
        ["--api-key", KEY],
        [f"--token={KEY}"],
        ["-u", f"me:{KEY}"],
        ["-d", json.dumps({"api_key": KEY})],
        [KEY, "--", "env", f"MY_API_KEY={KEY}", "app"],
    ],
)
def test_the_command_line(arguments):
    masked = Masker().command(["record", *arguments, "--model", "elm"])
    assert KEY not in " ".join(masked)
    assert (masked[0], masked[-2:], len(masked)) == ("record", ["--model", "elm"], len(arguments) + 3)


def test_nothing_but_a_response_body_reaches_the_disk(tmp_path):
    odd = 'pa/ss "wörd" 1'
    basic = base64.b64encode(f"me:{odd}".encode()).decode()
    header = Header(origin="live", command=["record", KEY], profile_source=f'# was {KEY}\nkey = "{{key}}"')
    with Writer(tmp_path / "f", header, secrets=[KEY]) as writer:
        url, headers = f"http://h/{KEY}?q=pa%2Fss%20%22w%C3%B6rd%22%201", [("Authorization", f"Basic {basic}")]
        writer.append(Request(0, 0, "POST", url, headers, json.dumps([odd, KEY]).encode(), more=True))
        writer.append(Response(1, 0, 401, f"Bad {KEY}", [("x-echo", KEY)]))
        writer.append(Log(2, KEY), Note(3, "n", odd, data={KEY: [KEY]}), Close(4, 0, "error", KEY))
        writer.close(KEY)
    records, reader = read(writer.path)
    stored = msgspec.msgpack.encode([reader.header, records])
    assert [part for part in (b"hazel", b"pa/ss", b"pa%2F", basic.encode()) if part in stored] == []
    assert reader.header.profile_source == '# was [masked-1]\nkey = "{key}"'


def test_a_response_that_echoes_a_key_is_kept_exact_and_flagged(tmp_path):
    with Writer(tmp_path / "f", LIVE) as writer:
        writer.append(Request(0, 0, headers=[("x-api-key", KEY)]))
        for piece in (KEY[:7], KEY[7:], KEY):
            writer.append(Chunk(1, 0, piece.encode()))
    records, _ = read(writer.path)
    assert body(records) == KEY.encode() * 2
    assert [record.kind for record in records if isinstance(record, Note)] == ["key-echoed", "secret"]


@pytest.mark.parametrize(
    "ending",
    [
        *("authorization", "authentication", "auth", "cookie", "key", "pwd", "credential", "credentials", "signature"),
        *("sig", "jwt", "bearer", "apikey", "token", "secret", "password", "passwd", "passphrase"),
    ],
)
def test_a_name_that_is_secret_in_a_form_is_secret_in_json(ending):
    name, value = f"db_{ending}", "a1b2c3d4e5f6g7h8i9j0k1"
    for sent in (f"{name}={value}", json.dumps({name: value})):
        assert Masker().body(sent.encode()).decode() == sent.replace(value, "[masked-1]")


def stored_body(masker, body, *headers, size=65_536):
    pieces = [body[at : at + size] for at in range(0, len(body), size)]
    records = [Request(0, 0, headers=list(headers), more=True), *(RequestChunk(1, 0, p, more=True) for p in pieces)]
    stored = [each for record in [*records, RequestChunk(2, 0)] for each in masker.records(record)]
    return b"".join(each.data for each in stored if isinstance(each, RequestChunk)), stored


@pytest.mark.parametrize("first", ["password", "client_secret", "x9y8z7w6v5u4"])
def test_one_password_does_not_hide_the_next(first):
    masker = Masker()
    assert masker.body(b'{"password": "%s"}' % first.encode()) == b'{"password": "[masked-1]"}'
    template = b'{"say": "%s", "pad": "' + b"pad " * 125_000 + b'", "password": "%s"}'
    assert stored_body(masker, template % (KEY.encode(), KEY.encode()))[0] == template % (b"[masked-2]", b"[masked-2]")


@pytest.mark.parametrize(
    "dummy", ["anything", "not-needed", "sk-no-key-required", "token-abc123", "sunshine", "12345678"]
)
def test_a_dummy_key_is_masked_only_where_it_is_the_key(dummy):
    masker, sent = Masker(), json.dumps({"content": f"Say {dummy}", "more": dummy}).encode()
    (stored,) = masker.records(Request(0, 0, "POST", f"http://h/{dummy}", [("Authorization", f"Bearer {dummy}")], sent))
    assert (stored.headers[0][1], stored.url, stored.body) == ("Bearer [masked-1]", f"http://h/{dummy}", sent)
    assert [*masker.records(Chunk(1, 0, sent)), *masker.held_back()] == [Chunk(1, 0, sent)]


def test_a_plain_word_that_the_user_gave_as_the_key_is_masked_under_any_name():
    masker = Masker()
    masker.learn("sunshine")
    (stored,) = masker.records(
        Request(0, 0, headers=[("X-Tree", "sunshine")], body=b'{"t": "sunshine", "q": "a sunshine"}')
    )
    assert (stored.headers[0][1], stored.body) == ("[masked-1]", b'{"t": "[masked-1]", "q": "a sunshine"}')


@pytest.mark.parametrize(
    ("coding", "compress"),
    [("gzip", gzip.compress), ("zstd", zstandard.compress), ("br", brotli.compress), ("deflate", zlib.compress)],
)
def test_a_compressed_body_is_stored_plain_and_masked(coding, compress):
    sent = json.dumps({"api_key": KEY, "say": "oak"}).encode()
    for body_as_given in (compress(sent), sent):  # the proxy has decoded it already
        stored, _ = stored_body(Masker(), body_as_given, ("Content-Encoding", coding), size=9)
        assert stored == b'{"api_key": "[masked-1]", "say": "oak"}'


def test_of_a_damaged_compressed_body_only_what_can_be_masked_is_stored():
    sent = json.dumps({"api_key": KEY, "pad": random.Random(0).randbytes(500).hex()}).encode()
    stored, records = stored_body(Masker(), gzip.compress(sent)[:-8] + b"bad sum!", ("Content-Encoding", "gzip"))
    assert stored.startswith(b'{"api_key": "[masked-1]", "pad": "')
    assert records[-1].kind == "undecoded"


def test_a_body_too_large_to_hold_is_masked_in_parts(monkeypatch):
    monkeypatch.setattr("ratatoskr.recording.masking.MAX_EVENT_BYTES", 50_000)
    template = json.dumps([{"say": "pad " * 200, "password": "@"}] * 300)
    stored, records = stored_body(Masker(), template.replace("@", "rowan").encode(), size=7001)
    assert stored == template.replace("@", "[masked-1]").encode()
    assert max(len(record.data) for record in records[1:]) < 60_000


def test_signatures_do_not_push_a_key_out_of_mind():
    masker, scope = Masker(), "/20261226/eu/bedrock/aws4_request, SignedHeaders=host;x-amz-date, Signature="
    masker.learn(KEY)
    for number in range(300):
        ((_, masked),) = masker.headers([("Authorization", f"AWS4-HMAC-SHA256 Credential=AKID7{scope}{number:064x}")])
    assert masked == f"AWS4-HMAC-SHA256 Credential=[masked-2]{scope}[masked-302]"
    assert masker.text(f"refused {KEY}") == "refused [masked-1]"


def test_a_line_of_output_is_masked_by_what_came_before():
    lines = ["Oak ø\n", "-----BEGIN PRIVATE KEY-----\n", "MIIEvQIBADANBgkqhkiG9w0BAQEFAASC\n"]
    lines += ["BKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj\n", "-----END PRIVATE KEY-----\n", "Elm\n"]
    masker = Masker()
    stored = [masker.records(Output(0, line, "stdout"))[0].text for line in lines]
    assert stored == [*lines[:2], "[masked-1]\n", "[masked-2]\n", *lines[4:]]
