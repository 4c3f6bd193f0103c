"""Masking and `redact`, each at a size and at ten times it."""

import json
import random
import socket
import statistics
import threading
import time

import data
from cost import command_cost

import ratatoskr
from ratatoskr.core.records import Request
from ratatoskr.recording.masking import Masker

_ASKED = [{"role": "user", "content": "Go on"}]


def _redact(label, source):
    return command_cost(label, "redact", source, "-o", source.with_name("redacted.sse.zst"), "--force")


def redact_addresses(folder):
    """Each address is in one reply, cut in two by a delta's end."""
    figures = {}
    for count in (20_000, 200_000):
        halves = (half for n in range(count) for half in (f" user{n}@ho", f"st{n % 97}.example,"))
        source = data.write(folder / f"addresses-{count}.sse.zst", [(_ASKED, map(data.delta, halves))])
        figures |= _redact(f"addresses_{count}", source)
    return figures


def redact_events(folder, sizes=(10, 100)):
    """Turns of 10,000 events. Every 500th holds an address, so that no part of the file can be passed over."""
    figures, rng = {}, random.Random(6)

    def turn(number):
        words = data.prose(10_000 - 3, rng)
        words[::500] = [f" ann{number}.{at}@skog.example " for at in range(len(words[::500]))]
        return _ASKED, map(data.delta, words)

    for turns in sizes:
        label = f"events_{turns * 10_000}"
        figures |= _redact(label, data.write(folder / f"addressed-{turns}.sse.zst", map(turn, range(turns))))
        figures[f"{label}_per_cpu_s"] = round(turns * 10_000 / figures[f"{label}_cpu_s"])
    return figures


def redact_events_10x(folder):
    return redact_events(folder, [1000])


def masking(folder):
    """Milliseconds of CPU to mask a history of 2 kB messages: when it is new, and when it is sent again."""
    figures, rng = {}, random.Random(7)
    code = '\nheaders = {"Authorization": f"Bearer {token}"}\nfor key in sorted(table, key=len):\n'
    for shape, extra in (("prose", ""), ("code", code)):
        for megabytes in (2, 20):
            texts = ["".join(data.prose(330, rng)) + extra for _ in range(500 * megabytes)]
            body = json.dumps({"messages": [{"role": "user", "content": text} for text in texts]}).encode()
            masker = Masker()
            for when in ("new", "resent"):
                start = time.process_time()
                masker.records(Request(0, 0, "POST", "http://h/", [("x-api-key", "hazel9nut7under3root")], body))
                figures[f"{shape}_{megabytes}mb_{when}_ms"] = (time.process_time() - start) * 1000
    return figures


def signed_requests(folder, count=20_000):
    """A request's median time and mean CPU through the proxy, over 2,000 at a time, with a new signature on each."""
    rng, times, cpu = random.Random(8), [], []
    with socket.create_server(("127.0.0.1", 0)) as upstream:
        threading.Thread(target=_answer_all, args=[upstream], daemon=True).start()
        url = f"http://127.0.0.1:{upstream.getsockname()[1]}"
        (output := folder / "signed.sse.zst").unlink(missing_ok=True)
        with (
            ratatoskr.start_proxy(url, output=output) as proxy,
            socket.create_connection(("127.0.0.1", int(proxy.url.rpartition(":")[2]))) as client,
        ):
            for _ in range(count):
                cpu.append(time.process_time())
                start = time.perf_counter()
                client.sendall(_signed(rng))
                assert client.recv(4096).endswith(b"ok")
                times.append(time.perf_counter() - start)
    figures = {}
    for end in (2000, count // 2, count):
        figures[f"to_{end}_us"] = round(statistics.median(times[end - 2000 : end]) * 1e6)
        figures[f"to_{end}_cpu_us"] = round((cpu[end - 1] - cpu[end - 2000]) / 1999 * 1e6)
    return figures


def signed_requests_10x(folder):
    return signed_requests(folder, 200_000)


def _signed(rng):
    return (
        "GET /model/m/converse HTTP/1.1\r\nHost: localhost\r\nAuthorization: AWS4-HMAC-SHA256 Credential=ASIA"
        f"{'Q7' * 8}/20261226/us-east-1/bedrock/aws4_request, SignedHeaders=host;x-amz-date, "
        f"Signature={rng.randbytes(32).hex()}\r\nX-Amz-Security-Token: {'IQoJb3JpZ2lu' * 60}\r\n\r\n"
    ).encode()


def _answer_all(listener):
    with listener.accept()[0] as connection:
        while connection.recv(65536):
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
