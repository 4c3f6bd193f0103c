"""Real sockets and real time: nginx in front of the stub, and scripted delays."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

from ratatoskr.server.stub.script import parse_script
from ratatoskr.server.stub.server import StubServer
from tests.support import run

pytestmark = pytest.mark.real

CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path t1; proxy_temp_path t2; fastcgi_temp_path t3; uwsgi_temp_path t4; scgi_temp_path t5;
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {upstream}; {settings} }} }}
}}
"""
GZIP = "gzip on; gzip_types text/event-stream; gzip_min_length 0;"


def script(steps, pace=0.02):
    return parse_script(f'dialect = "openai-chat"\npace = {pace}\n[[turn]]\nrepeat = true\nsteps = [{steps}]')


def words(count):
    return f'{{ text = "{" ".join(f"word{number}" for number in range(count))}" }}'


@contextmanager
def nginx(folder, upstream, settings):
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin") or pytest.skip("nginx is not installed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(CONFIG.format(port=port, upstream=upstream, settings=settings))
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            while not (folder / "nginx.pid").exists():
                assert process.poll() is None
                time.sleep(0.02)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def recorded(url, *options):
    body = json.dumps({"stream": True, "messages": [{"role": "user", "content": "Hi"}]})
    assert run("record", f"{url}/v1/chat/completions", "-d", body, *options).returncode in (0, 1)
    return "last"


def findings(file):
    return json.loads(run("check", file, "--json").stdout)["findings"]


@pytest.mark.parametrize("count", [8, 60])
@pytest.mark.parametrize(
    ("settings", "blamed"),
    [
        ("proxy_http_version 1.0; proxy_buffering on;", "buffers"),
        (f"proxy_http_version 1.1; proxy_buffering on; {GZIP}", "compressor"),
        ("proxy_http_version 1.0; proxy_buffering off;", None),
        ("proxy_http_version 1.1; proxy_buffering on; gzip off;", None),
        (f"proxy_http_version 1.1; proxy_buffering off; {GZIP}", None),
    ],
)
def test_nginx(tmp_path, settings, blamed, count):
    with (
        StubServer([script(words(count), 0.05 if count < 10 else 0.02)]) as stub,
        nginx(tmp_path, stub.url, settings) as url,
    ):
        found = findings(recorded(url, "-H", "Accept-Encoding: gzip"))
    assert [(each["code"], each["severity"]) for each in found] == ([("burst", "warning")] if blamed else [])
    assert all(blamed in each["cause"] for each in found)


def test_nginxs_read_timeout(tmp_path):
    settings = "proxy_http_version 1.1; proxy_buffering off; proxy_read_timeout 2s;"
    with StubServer([script(f"{words(3)}, {{ wait = inf }}")]) as stub, nginx(tmp_path, stub.url, settings) as url:
        assert {each["code"] for each in findings(recorded(url))} == {"connection-lost", "idle-timeout"}


def test_stats_recovers_scripted_delays_within_5_ms():
    steps = '{wait=0.3}, {thinking="a"}, {wait=0.2}, {text="b"}, {wait=0.4}, {text="c"}, {wait=0.1}, {text="d"}'
    with StubServer([script(steps, pace=0)]) as stub:
        turns = [json.loads(run("stats", recorded(stub.url), "--json").stdout)["turns"][0] for _ in range(5)]
    # The best of five, since the machine's own delays are measured faithfully too. The script starts with the
    # head, and before that there is only the time to connect.
    assert min(turn["headers"] for turn in turns) < 0.02
    for name, scripted in {"first_token": 0.3, "first_answer": 0.5, "last_token": 1.0}.items():
        assert min(abs(turn[name] - turn["headers"] - scripted) for turn in turns) < 0.005
    assert min(abs(turn["longest_gap"] - 0.4) for turn in turns) < 0.005
