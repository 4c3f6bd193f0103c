"""`run` and `rerun`. For the baseline, put `mitmdump` on PATH or in `MITMDUMP`. Linux only."""

import multiprocessing
import os
import shutil
import ssl
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from http.server import HTTPServer
from pathlib import Path

import data
import proxy_beside
import trustme
from terminal import RATATOSKR

_PRINT_VARIABLES = ["sh", "-c", 'echo "$HTTPS_PROXY" "$SSL_CERT_FILE"; exec cat']
_AGENT = """
import http.client, json, os, sys, time
_, _, host, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
server, messages = http.client.HTTPConnection(host), [{"role": "system", "content": "Be brief. " * 200}]
for turn in range(int(sys.argv[1])):
    messages.append({"role": "user", "content": f"Question {turn}: which tree has acorns?"})
    body = json.dumps({"model": "m", "stream": True, "messages": messages})
    server.request("POST", f"/{path}/chat/completions", body)
    assert (reply := server.getresponse()).read() and reply.status == 200
    messages.append({"role": "assistant", "content": "oak"})
print(time.process_time())
"""


@contextmanager
def _tls_upstream(folder):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with HTTPServer(("127.0.0.1", 0), proxy_beside.Upstream) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        (process := multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)).start()
        try:
            yield server.server_port, folder / "ca.pem"
        finally:
            process.terminate()


def _through(port, proxy, trusted, group):
    """The median delay of the paced stream, and the CPU for that and the flood."""
    before, _ = proxy_beside.usage(group)
    delays, _ = proxy_beside.stream(port, proxy_beside.PACED, trusted, proxy)
    proxy_beside.stream(port, proxy_beside.FLOOD, trusted, proxy)
    time.sleep(1)
    return statistics.median(delays), proxy_beside.usage(group)[0] - before


def forward(folder):
    """The streams of `beside`, with TLS on both sides."""
    with _tls_upstream(folder) as (port, ca):
        direct = statistics.median(proxy_beside.stream(port, proxy_beside.PACED, ca)[0])
        command = [*RATATOSKR, "run", "--host", "127.0.0.1", "--cacert", ca, "--", *_PRINT_VARIABLES]
        with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=subprocess.DEVNULL, start_new_session=True) as ours:
            delay, cpu = _through(port, *ours.stdout.readline().decode().split(), ours.pid)
        figures = {"cpu_s": cpu, "added_p50_ms": delay - direct}
        if mitmdump := os.environ.get("MITMDUMP") or shutil.which("mitmdump"):
            settings = ["confdir={out}", f"ssl_verify_upstream_trusted_ca={ca}", "stream_large_bodies=1"]
            command = [mitmdump, "--listen-host", "127.0.0.1", "-p", "{port}", "-w", "{out}/flows"]
            command += [word for each in (*settings, "store_streamed_bodies=true") for word in ("--set", each)]
            with proxy_beside.running(command, "", str(folder)) as (own, group):
                delay, cpu = _through(port, f"http://127.0.0.1:{own}", folder / "mitmproxy-ca-cert.pem", group)
            figures |= {"mitmdump_cpu_s": cpu, "mitmdump_added_p50_ms": delay - direct}
    return figures


def run_start(folder):
    """From starting `run` to its command's first output, and the CPU spent by then. Each is the median of 9."""

    def seconds():
        start, command = time.monotonic(), [*RATATOSKR, "run", "sh", "-c", "cat /proc/$PPID/schedstat"]
        with subprocess.Popen(command, stdout=-1, stderr=subprocess.DEVNULL) as run:
            cpu = int(run.stdout.readline().split()[0]) / 1e9
            return time.monotonic() - start, cpu

    wall, cpu = map(statistics.median, zip(*(seconds() for _ in range(9)), strict=True))
    return {"added_s": wall, "cpu_s": cpu}


def rerunning(folder):
    """500 turns that resend their history, less a rerun of one: the time with the client's, and the CPU without."""

    def seconds(turns):
        messages, conversation = [{"role": "system", "content": "Be brief. " * 200}], []
        for turn in range(turns):
            messages.append({"role": "user", "content": f"Question {turn}: which tree has acorns?"})
            conversation.append((list(messages), [data.delta("oak")]))
            messages.append({"role": "assistant", "content": "oak"})
        path = data.write(Path(folder, f"rerun-{turns}.sse.zst"), conversation)
        command = [*RATATOSKR, "rerun", path, "--ignore", "/model", "--", sys.executable, "-c", _AGENT, str(turns)]
        start, before, variables = time.monotonic(), os.times(), {"OPENAI_BASE_URL": "http://127.0.0.1:1/v1"}
        client = float(subprocess.run(command, env=os.environ | variables, check=True, capture_output=True).stdout)
        return time.monotonic() - start, sum(os.times()[2:4]) - sum(before[2:4]) - client

    (wall_of_one, cpu_of_one), (wall, cpu) = seconds(1), seconds(500)
    return {"ms_a_turn": (wall - wall_of_one) / 0.499, "cpu_ms_a_turn": (cpu - cpu_of_one) / 0.499}
