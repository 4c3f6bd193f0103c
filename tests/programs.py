"""The records of a whole program, as `run` marks them. An exchange is a list of records, which `numbered` joins."""

import json

from msgspec.structs import replace

from ratatoskr.core.records import Request
from tests.support import exchange

APP, SERVICE, GATEWAY = 1, 2, 3  # the ids of processes


def turn_of(sent, **marks):
    """One of an `Agent`'s turns."""
    return exchange(**{"process": APP, **sent, **marks})


def fetch(path, *, body=b"", reply=b"{}", host="shop.example", **options):
    """A tool's request. `body` and `reply` are JSON or bytes."""
    body, reply = (data if isinstance(data, bytes) else json.dumps(data).encode() for data in (body, reply))
    options = {"content_type": "application/json", "tool": True, "process": APP, **options}
    request, *rest = exchange([reply], url=f"http://{host}{path}", **options)
    return [replace(request, method="POST" if body else "GET", body=body), *rest]


def inbound(path, **options):
    return fetch(path, host="127.0.0.1:9000", server_process=SERVICE, **options)


def around(requests, *exchanges):
    """Send these requests, let the exchanges happen, and then answer the requests."""
    tagged = [_tagged(request) for request in requests]
    inner = [pair for records in exchanges for pair in _tagged(records)]
    return [*(pairs[0] for pairs in tagged), *inner, *(pair for pairs in tagged for pair in pairs[1:])]


def through_gateway(outer, *tries):
    return around([turn_of(outer, server_process=GATEWAY)], *(turn_of(sent, process=GATEWAY) for sent in tries))


def numbered(*exchanges, first=0):
    """Join exchanges, with their streams numbered in order and their records 10 ms apart."""
    streams, joined, count = {}, [], first
    for tag, record in (pair for records in exchanges for pair in _tagged(records)):
        if isinstance(record, Request):
            streams[tag], count = count, count + 1
        joined.append(replace(record, t=10_000 * len(joined), stream=streams[tag]))
    return joined


def _tagged(records):
    """Pair each record with a tag of its exchange, unless `around` has done so."""
    tag = object()
    return [record if isinstance(record, tuple) else (tag, record) for record in records]
