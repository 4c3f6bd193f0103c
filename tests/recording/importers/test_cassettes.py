import base64
import gzip
import json
import zlib

import pytest
import yaml
from vcr.request import Request
from vcr.serialize import serialize
from vcr.serializers import jsonserializer, yamlserializer

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.wire.sse import BOM
from tests.recording.importers.support import STREAM, Imported

URL, ASK = "https://h:8/s", b'{"ask": 1}'
TEXT, ASK64 = json.dumps(STREAM.decode(), ensure_ascii=False), base64.b64encode(ASK).decode()
ZIPPED64 = base64.b64encode(gzip.compress(STREAM)).decode()
REQUEST = {"method": "POST", "uri": URL, "body": ASK.decode(), "headers": {"x-api-key": ["abc"]}}
RESPONSE = {"status": {"code": 200, "message": "OK"}, "headers": {"a": ["1", "2"]}, "body": {"string": STREAM.decode()}}


def by_vcrpy(serializer, body=STREAM):
    request = Request("POST", URL, ASK, {"x-api-key": "abc"})
    return serialize(
        {"requests": [request], "responses": [{**RESPONSE, "body": {"string": body}}]}, serializer
    ).encode()


SHAPES = {
    "vcrpy": by_vcrpy(yamlserializer),
    "vcrpy, binary": by_vcrpy(yamlserializer, gzip.compress(STREAM)),
    "vcrpy, JSON": by_vcrpy(jsonserializer),
    "saved on Windows": BOM + b"# by hand\r\n" + by_vcrpy(yamlserializer).replace(b"\n", b"\r\n"),
    "LangChain": gzip.compress(yaml.dump({"requests": [REQUEST], "responses": [RESPONSE]}).encode()),
    "old httpx, with pickles": f"""
interactions:
- request:
    body: !!python/object/new:_io.BytesIO
      state: !!python/tuple [!!binary {ASK64}, 0, null]
    headers:
      ? !!python/object/new:multidict._multidict.istr [x-api-key]
      : [!!python/unicode abc]
    method: POST
    uri: {URL}
  response: {{content: {json.dumps(STREAM.decode())}, headers: {{a: [1, 2]}}, http_version: HTTP/1.1, status_code: 200}}
""".encode(),
    "before vcrpy 1.0": f"""
- request: !!python/object:vcr.request.Request
    body: !!python/object/apply:builtins.iter {{args: [['{{"ask"', ': 1}}']]}}
    headers: !!python/object/apply:builtins.frozenset [[!!python/tuple [x-api-key, abc]]]
    host: h
    method: POST
    path: /s
    port: 8
    protocol: https
  response: {{body: {{string: {TEXT}}}, headers: ["a: 1\\r\\n", "a: 2\\r\\n"], status: {{code: 200}}}}
""".encode(),
    "parsed bodies": f"""
interactions:
- request: {{method: POST, uri: "{URL}", parsed_body: {{ask: 1}}, headers: {{x-api-key: abc}}}}
  response: {json.dumps(RESPONSE, ensure_ascii=False)}
""".encode(),
    "Ruby, compressed": zlib.compress(
        f"""---
http_interactions:
- request: {{method: post, uri: "{URL}", body: {{base64_string: "{ASK64}\\n"}}, headers: {{x-api-key: [abc]}}}}
  response:
    status: {{code: 200, message: OK}}
    headers: {{a: ['1', '2']}}
    body: {{encoding: ASCII-8BIT, string: !binary {ZIPPED64}}}
    http_version:
  recorded_at: Fri, 25 Dec 2026 12:00:00 GMT
""".encode()
    ),
    "Ruby, JSON": json.dumps({"http_interactions": [{"request": REQUEST, "response": RESPONSE}]}).encode(),
    "Ruby VCR 1": f"""---
- !ruby/struct:VCR::HTTPInteraction
  request: !ruby/struct:VCR::Request
    method: :post
    uri: {URL}
    body: '{ASK.decode()}'
    headers: {{x-api-key: [abc]}}
  response: !ruby/struct:VCR::Response
    status: !ruby/struct:VCR::ResponseStatus {{code: 200, message: OK}}
    headers: {{a: ['1', '2']}}
    body: {TEXT}
    http_version: "1.1"
""".encode(),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_reads_the_same(shape):
    imported = Imported(SHAPES[shape])
    (request,), (response,) = imported.requests, imported.responses
    assert (request.method, request.url, request.body) == ("POST", URL, ASK)
    assert request.headers == [("x-api-key", "[masked-1]")]
    assert (response.status, response.version, response.headers) == (200, "HTTP/1.1", [("a", "1"), ("a", "2")])
    assert (imported.body, imported.warning, imported.closes[0].how) == (STREAM, "", "complete")
    assert {record.t for record in imported.records} == {None}


def with_response(text):
    return f"interactions:\n- request: {{method: GET}}\n  response:\n    status: {{code: 200}}\n    {text}\n".encode()


def test_a_parsed_body_keeps_its_values_and_says_that_it_was_parsed():
    imported = Imported(with_response("parsed_body: {a: [1, -2.5, true, null, 2026-12-25, 12:30, no, '7', é]}"))
    assert json.loads(imported.body) == {"a": [1, -2.5, True, None, "2026-12-25", "12:30", "no", "7", "é"]}
    assert "parsed" in imported.notes[0].text


def test_tags_are_never_executed(tmp_path):
    made = tmp_path / "made"
    assert Imported(with_response(f"body: !!python/object/apply:os.mkdir ['{made}']")).body == bytes(made)
    assert not made.exists()


def test_ordinary_aliases_work():
    assert Imported(with_response("x: &text hello\n    body: {<<: {string: *text}}")).body == b"hello"


LAUGHS = "".join(f"x{n + 1}: &x{n + 1} [{f'*x{n}, ' * 9}]\n    " for n in range(12))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (with_response(f"x0: &x0 ha\n    {LAUGHS}parsed_body: *x12"), "aliases that expand"),
        (with_response("parsed_body: &self [*self]"), "contains itself"),
        (with_response("parsed_body: " + "[" * 300 + "]" * 300), "nested deeper than the limit of 200"),
        (with_response("parsed_body: " + "[" * 100_000), "nest"),
        (with_response("body: 'cut sho"), "YAML breaks at line 6"),
        (b"responses:\n  ok: fine\n", "YAML with no recorded request"),
        (b'{"version": 1, "interactions": [{"request', "looks like a cassette, but its JSON"),
        (b'{"log": {"entries": ' + b"[" * 100_000, "HAR file.*nested deeper than 200"),
    ],
    ids=range(8),
)
def test_refusals(saved, message):
    with pytest.raises(RatatoskrError, match=message):
        Imported(saved)


@pytest.mark.parametrize("saved", [b'{"interactions": [{"id": 1}]}', b'{"log": {"entries": []}}\n{"log": {}}\n'])
def test_a_body_that_only_resembles_a_container_stays_a_body(saved):
    assert Imported(saved).body == saved
