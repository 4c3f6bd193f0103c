"""Many paced streams at once, directly and through `ratatoskr proxy`.

Each event carries the time at which the upstream wrote it, on the monotonic clock that all processes share.
"""

import hashlib
import json
import multiprocessing
import re
import resource
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path

import ratatoskr

RATE, SECONDS = 50, 5

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
EVENT = (
    b'data: {"id":"chatcmpl-%d","object":"chat.completion.chunk","created":%d,"model":"elm",'
    b'"choices":[{"index":0,"delta":{"content":" leaf %d"},"finish_reason":null}]}\n\n'
)
_SENT_AT = re.compile(rb'"created":(\d+),[^\n]*\n\n')
_DATA = re.compile(rb"data: [^\n]*\n\n")


def _upstream(listener: socket.socket, streams: int, results: Connection) -> None:
    """Serve one round, with the streams' writes spread evenly, and send back a digest of each response."""
    with ExitStack() as stack:
        peers = [stack.enter_context(listener.accept()[0]) for _ in range(streams)]
        peers.sort(key=lambda peer: int(peer.recv(4096).split()[1][1:]))
        wires = [hashlib.sha256(HEAD) for _ in peers]
        for peer in peers:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.sendall(HEAD)
        start = time.monotonic() + 0.2
        for count in range(streams * RATE * SECONDS):
            if (early := start + count / (streams * RATE) - time.monotonic()) > 0:
                time.sleep(early)
            n, stream = divmod(count, streams)
            event = EVENT % (stream, time.monotonic_ns(), n)
            peers[stream].sendall(chunk := b"%x\r\n%b\r\n" % (len(event), event))
            wires[stream].update(chunk)
        for peer, wire in zip(peers, wires, strict=True):
            peer.sendall(b"0\r\n\r\n")
            wire.update(b"0\r\n\r\n")
    results.send([wire.digest() for wire in wires])


def _read_streams(port: int, streams: int) -> list[list[tuple[int, bytes]]]:
    """Each stream's reads, with their times."""
    reads: list[list[tuple[int, bytes]]] = [[] for _ in range(streams)]
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for stream in range(streams):
            peer = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            peer.sendall(b"GET /%d HTTP/1.1\r\nHost: localhost\r\n\r\n" % stream)
            selector.register(peer, selectors.EVENT_READ, (peer, reads[stream]))
        while selector.get_map():
            if not (ready := selector.select(30)):
                raise TimeoutError("the streams went quiet")
            for key, _ in ready:
                peer, got = key.data
                if data := peer.recv(65536):
                    got.append((time.monotonic_ns(), data))
                else:
                    selector.unregister(peer)
    return reads


def _round(listener: socket.socket, port: int, streams: int) -> tuple[list[float], list[bytes], bool]:
    """Every event's delay in ms, sorted; each response as it arrived; and whether each is what was sent."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    upstream = multiprocessing.get_context("fork").Process(
        target=_upstream, args=(listener, streams, sender), daemon=True
    )
    upstream.start()
    sender.close()
    reads = _read_streams(port, streams)
    sent = receiver.recv()
    upstream.join()
    delays = []
    for stream in reads:
        unread = b""
        for t, data in stream:
            unread += data
            delays += [(t - int(sent_at)) / 1e6 for sent_at in _SENT_AT.findall(unread)]
            unread = unread.rpartition(b"\n\n")[2]
    wires = [b"".join(data for _, data in stream) for stream in reads]
    return sorted(delays), wires, [hashlib.sha256(wire).digest() for wire in wires] == sent


def measure(streams: int = 200) -> dict[str, float]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * streams), hard))
    with socket.create_server(("127.0.0.1", 0), backlog=streams) as listener, tempfile.TemporaryDirectory() as folder:
        upstream_port, path = listener.getsockname()[1], Path(folder, "load.sse.zst")
        direct, _, _ = _round(listener, upstream_port, streams)
        command = [sys.executable, "-m", "ratatoskr", "proxy", f"http://127.0.0.1:{upstream_port}", "-o", str(path)]
        with subprocess.Popen(
            [*command, "--headless", "--port", "0"], stderr=subprocess.PIPE, env={"RATATOSKR_DIR": folder}
        ) as proxy:
            try:
                assert proxy.stderr
                proxied, wires, relayed_exactly = _round(
                    listener, int(proxy.stderr.readline().split()[1].split(b":")[2]), streams
                )
            finally:
                proxy.terminate()
                proxy.communicate()
        with ratatoskr.open_recording(path) as recording:
            stored = sorted(recording.body(stream) for stream in range(streams))
    p50, p99 = ([delays[int(len(delays) * share)] for delays in (direct, proxied)] for share in (0.5, 0.99))
    return {
        "streams": streams,
        "events": len(proxied),
        "exact": relayed_exactly and stored == sorted(b"".join(_DATA.findall(wire)) for wire in wires),
        "direct_p50_ms": round(p50[0], 3),
        "added_p50_ms": round(p50[1] - p50[0], 3),
        "direct_p99_ms": round(p99[0], 3),
        "added_p99_ms": round(p99[1] - p99[0], 3),
    }


if __name__ == "__main__":
    print(json.dumps(measure()))
