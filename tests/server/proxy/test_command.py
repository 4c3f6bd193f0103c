import json
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

import ratatoskr
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Trailer
from ratatoskr.recording import store
from ratatoskr.server.proxy.child import Child
from tests.server.proxy.rig import GET, OK, STREAM_HEAD, body, ending, relay, stored
from tests.support import COMMAND, PATIENCE, run, wait_for


@contextmanager
def running(*arguments):
    """The process and the proxy's URL."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "proxy", *arguments], text=True, start_new_session=True, **pipes) as process:
        try:
            yield process, process.stderr.readline().split()[1]
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_headless_logs_each_exchange_and_ends_cleanly(sockets, number):
    with running(sockets.url, "--headless", "--port", "0") as (process, url):
        client, upstream = sockets.open(url)
        relay(upstream, client, OK)
        assert "Ctrl-C stops" in process.stderr.readline()
        assert process.stderr.readline().startswith("stream 0 · GET /s · 200 · 3 B · ")
        client, upstream = sockets.open(url)
        relay(upstream, client, STREAM_HEAD)
        wait_for(lambda: process.send_signal(number) or process.poll() is not None)  # a repeat may come at any time
        assert process.returncode == 0
        assert "recorded 2 requests (1 closed early)" in process.stderr.read()
    assert (ending(store.last(), 1).reason, len(stored(store.last(), Trailer))) == ("the proxy was stopped", 1)


def test_after_kill_9_the_file_holds_every_byte_the_client_got(sockets):
    def flood():
        with suppress(OSError):
            for n in range(10**9):
                upstream.send(b"data: %d\n\n" % n)

    with running(sockets.url, "--headless", "--port", "0") as (process, url):
        client, upstream = sockets.open(url)
        relay(upstream, client, b"HTTP/1.0 200 OK\r\n\r\n")
        sender = threading.Thread(target=flood)
        sender.start()
        got = client.read(50_000)
        process.kill()
        got += client.rest()
        sender.join()
    with ratatoskr.open_recording(store.last()) as recording:
        assert recording.body(0).startswith(got)
        assert recording.losses


def test_a_command_gets_the_url_and_the_terminal_and_gives_its_status(sockets, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", sockets.url)
    script = (
        "import json, os, sys, urllib.request;"
        "got = urllib.request.urlopen(sys.argv[1]).read().decode();"
        "print(json.dumps([got, input(), *map(os.environ.get, ['RATATOSKR_URL', 'BASE', 'LONGER'])])); sys.exit(7)"
    )
    options = ["--env", "BASE", "--env", "LONGER={url}/v1"]
    with running(sockets.url, *options, "--", sys.executable, "-c", script, "{url}/s") as (process, url):
        upstream = sockets.accept()
        assert upstream.head().startswith(b"GET /s ")
        upstream.send(OK)
        out, err = process.communicate("typed\n", PATIENCE)
    assert (process.returncode, json.loads(out)) == (7, ["oak", "typed", url, url, f"{url}/v1"])
    assert err == f"ratatoskr: recorded 1 request\n  ratatoskr replay {store.last()}\n"
    assert body(store.last()) == b"oak"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_goes_on_to_the_command(sockets, number):
    with running(sockets.url, "--", "sleep", "60") as (process, url):
        process.send_signal(number)
        assert process.wait(PATIENCE) == 128 + number
        assert f"warning: no request came to {url}" in process.stderr.read()
    assert stored(store.last(), Trailer)


def test_a_command_that_cannot_run_is_refused_before_anything_is_recorded(sockets, tmp_path):
    result = run("proxy", sockets.url, "--", "no-such-squirrel")
    assert (result.returncode, list(tmp_path.rglob("*.zst"))) == (2, [])
    assert b"cannot run no-such-squirrel" in result.stderr
    with pytest.raises(RatatoskrError, match="--env takes a name"):
        Child([sys.executable], ["={url}"])


@pytest.mark.skipif(sys.platform != "linux", reason="only there is 127.0.0.2 always an address of loopback")
def test_bind_chooses_the_address_to_listen_on(sockets):
    with running(sockets.url, "--headless", "--bind", "127.0.0.2", "--port", "0") as (_, url):
        host, _, port = url.removeprefix("http://").partition(":")
        assert host == "127.0.0.2"
        client = sockets.keep(socket.create_connection((host, int(port)))).send(GET)
        upstream = sockets.accept()
        assert upstream.head().startswith(b"GET /s ")
        relay(upstream, client, OK)
