"""Measure any recording reverse proxy on a paced stream and a flood. Linux only.

    python tools/benchmarks/proxy_beside.py -- COMMAND...

In COMMAND, {port} is the port to listen on, {upstream} the URL to forward to, and {out} a folder to record in.
CPU is that of the command's process group while the two streams pass, so its start is left out.
"""

import argparse
import http.client
import json
import multiprocessing
import os
import re
import signal
import socket
import ssl
import statistics
import subprocess
import tempfile
import time
from base64 import b64encode
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from proxy_load import EVENT, HEAD

PACED = {"events": 600, "rate": 200}
FLOOD = {"events": 50_000, "rate": 0}
_START_SECONDS = 60


class Upstream(BaseHTTPRequestHandler):
    """Streams what the prompt asks for. Each event carries the time at which it was written."""

    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        load, start = json.loads(request["messages"][0]["content"]), time.monotonic()
        self.wfile.write(HEAD.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
        for number in range(load["events"]):
            if load["rate"]:
                time.sleep(max(start + number / load["rate"] - time.monotonic(), 0))
            event = EVENT % (0, time.monotonic_ns(), number)
            self.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))
        self.wfile.write(b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")


def _connection(port, trusted, proxy):
    """With `trusted`, a file of CAs, it speaks TLS: directly, or through the forward proxy at the URL `proxy`."""
    if not trusted:
        return http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    via, context = urlsplit(proxy or f"//127.0.0.1:{port}"), ssl.create_default_context(cafile=trusted)
    connection = http.client.HTTPSConnection("127.0.0.1", via.port, timeout=120, context=context)
    if proxy:
        login = b64encode(f"{via.username}:{via.password}".encode()).decode()
        connection.set_tunnel("127.0.0.1", port, {"Proxy-Authorization": f"Basic {login}"})
    return connection


def stream(port, load, trusted=None, proxy=None):
    """Each event's delay in ms, and the size of the body."""
    request = {"model": "elm", "stream": True, "messages": [{"role": "user", "content": json.dumps(load)}]}
    delays, size = [], 0
    with closing(_connection(port, trusted, proxy)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(request), {"Content-Type": "application/json"})
        for line in connection.getresponse():
            size += len(line)
            if sent := re.search(rb'"created":(\d+)', line):
                delays.append((time.monotonic_ns() - int(sent[1])) / 1e6)
    if len(delays) != load["events"]:
        raise SystemExit(f"{len(delays)} of {load['events']} events arrived")
    return delays, size


def usage(group):
    """The CPU seconds and the summed peak memory, in MB, of a process group."""
    ticks = peak = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.getpgid(int(process.name)) == group:
                ticks += sum(map(int, (process / "stat").read_text().rpartition(")")[2].split()[11:15]))
                peak += sum(map(int, re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())))
    return ticks / os.sysconf("SC_CLK_TCK"), peak / 1024


@contextmanager
def running(command, upstream, out):
    """Start the proxy, and yield its port and its process group once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    values = {"port": str(port), "upstream": upstream, "out": out}
    arguments = [re.sub(r"\{(port|upstream|out)\}", lambda name: values[name[1]], word) for word in command]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, start_new_session=True) as proxy:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_listening(port):
                if proxy.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"the command did not listen on port {port}")
                time.sleep(0.1)
            yield port, proxy.pid
        finally:
            with suppress(ProcessLookupError):
                os.killpg(proxy.pid, signal.SIGTERM)


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def measure(command):
    with HTTPServer(("127.0.0.1", 0), Upstream) as server, tempfile.TemporaryDirectory() as out:
        upstream = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        upstream.start()
        try:
            direct, _ = stream(server.server_port, PACED)
            with running(command, f"http://127.0.0.1:{server.server_port}", out) as (port, group):
                cpu_before, _ = usage(group)
                proxied, paced_size = stream(port, PACED)
                _, flood_size = stream(port, FLOOD)
                time.sleep(1)  # some proxies save a stream only after it has ended
                cpu, peak = usage(group)
        finally:
            upstream.terminate()
        saved = sum(path.stat().st_size for path in Path(out).rglob("*") if path.is_file())
    return {
        "cpu_s": round(cpu - cpu_before, 2),
        "added_p50_ms": round(statistics.median(proxied) - statistics.median(direct), 3),
        "peak_mb": round(peak),
        "wire_mb": round((paced_size + flood_size) / 1e6, 1),
        "saved_percent": round(100 * saved / (paced_size + flood_size), 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", nargs="+", metavar="COMMAND")
    print(json.dumps(measure(parser.parse_args().command)))
