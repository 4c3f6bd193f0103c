import os
import shutil
import subprocess
from urllib.parse import unquote

import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Close, Request
from ratatoskr.core.safetext import safe
from ratatoskr.server.stub.server import StubServer
from tests.share.export.support import HOSTILE, JSON, asking, command, user
from tests.support import exchange, saved, sse

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
KEY = "a 'key' $(touch pwned) %s"


def exported(tmp_path, *requests):
    records = [*requests, *(Close(1, request.stream, "complete") for request in requests)]
    return command("export", saved(tmp_path / "in.sse.zst", records), "--format", "curl")


def run_in_shell(shell, script, tmp_path, **variables):
    assert safe(script) == script
    environment = {"PATH": os.environ["PATH"], **variables}
    done = subprocess.run([shell], input=script.encode(), cwd=tmp_path, env=environment, capture_output=True)
    assert not (tmp_path / "pwned").exists()
    return done


@pytest.fixture
def stub(tmp_path):
    with StubServer([saved(tmp_path / "reply.sse.zst", exchange([sse("oak")]))], speed=0) as running:
        yield running


def test_an_ordinary_request_reads_well(tmp_path):
    url, headers = "https://api.openai.com/v1/chat/completions", [("Host", "api.openai.com"), ("Content-Length", "9")]
    request, *_ = exchange([], url=url, body=asking(user("Hi")), headers=[*headers, JSON])
    request.headers.append(("Authorization", "Bearer [masked-1]"))
    assert exported(tmp_path, request).stdout == (
        "curl -sSiN https://api.openai.com/v1/chat/completions \\\n"
        "  -H 'Content-Type: application/json' \\\n"
        "  -H 'Authorization: Bearer '\"${OPENAI_API_KEY:?}\" \\\n"
        """  --data-raw '{"model": "elm", "stream": true, "messages": [{"role": "user", "content": "Hi"}]}'\n"""
    )


@needs_curl
@pytest.mark.parametrize("shell", list(filter(shutil.which, ["sh", "bash"])))
@pytest.mark.parametrize(
    "body",
    [b"@in.sse.zst '$(touch pwned)'\n", f"-{HOSTILE}\r\n\n".encode() + b"\0\xff1", b"%s\\" * 70_000],
    ids=["printable", "binary", "long"],
)
def test_a_shell_repeats_the_request_whatever_is_in_it(tmp_path, stub, shell, body):
    in_header = HOSTILE.replace("\x1b", "\t").encode().decode("latin-1")
    headers = [("X-Text", in_header), ("X-Empty", ""), ("x-api-key", "[masked-1]"), ("X-`touch`", "$HOME")]
    unsendable = [("@in.sse.zst", "a"), ("X-Split", "a\r\nX-Injected: b")]
    url = f"{stub.url}/a/../b[1-2]{{c,d}}?q='$(touch pwned)'&key=[masked-2]"
    request = Request(0, 0, "PUT", url, headers + unsendable, body + b"[masked-1]")
    result = exported(tmp_path, request)
    run_in_shell(shell, result.stdout, tmp_path, API_KEY=KEY, API_KEY_2="two")
    (got,) = stub.requests
    assert (got.method, got.path, got.body) == ("PUT", "/a/../b[1-2]{c,d}", body + KEY.encode())
    assert unquote(got.query) == "q='$(touch pwned)'&key=two"
    sent = [pair for pair in got.headers if pair[0].lower().startswith(("x-", "content-type"))]
    assert sent == [(name, KEY if value == "[masked-1]" else value) for name, value in headers]
    assert result.stderr.count("left out") == 2


@needs_curl
def test_without_the_key_nothing_is_sent(tmp_path, stub):
    script = exported(tmp_path, Request(0, 0, "GET", stub.url, [("Authorization", "[masked-1]")])).stdout
    assert b"API_KEY" in run_in_shell("sh", script, tmp_path).stderr
    assert stub.requests == []


@pytest.mark.parametrize(("method", "url"), [("", ""), ("GET", "file:///notes"), ("GET", "-o x"), ("A B", "http://a")])
def test_what_is_not_an_http_request_is_refused(tmp_path, method, url):
    with pytest.raises(RatatoskrError, match="no request to repeat"):
        exported(tmp_path, Request(0, 0, method, url))


def test_a_vendors_variable_is_only_the_key_to_its_own_host(tmp_path):
    key = [("Authorization", "Bearer [masked-1]")]
    urls = [
        "https://api.openai.com/v1/responses",
        "https://far.test/v1/responses",
        "http://api.openai.com/v1/responses",
    ]
    requests = [Request(0, number, "POST", url, key, b"password=[masked-2]") for number, url in enumerate(urls)]
    commands = exported(tmp_path, *requests).stdout.split("# turn")[1:]
    assert [text.count("OPENAI_API_KEY") for text in commands] == [1, 0, 0]
