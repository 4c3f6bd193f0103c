"""HTTP headers: name and value pairs, in the order and spelling in which they were sent."""

import re
from collections.abc import Iterable
from typing import TypeAlias

Headers: TypeAlias = list[tuple[str, str]]

HTTP_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)  # a method, or a header's name
STUB_HEADER = "x-ratatoskr-stub"  # on each reply that `serve` makes up


class HeaderSet:
    """Header names, to be asked with `in`, in any case. A name that ends in `*` stands for all that begin that way."""

    def __init__(self, *names: str) -> None:
        self._names = names
        self._prefixes = tuple(name.removesuffix("*") for name in names if name.endswith("*"))

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._names or name.lower().startswith(self._prefixes)

    def plus(self, *names: str) -> "HeaderSet":
        return HeaderSet(*self._names, *names)


# These are untrue once a body has been de-chunked, or also decompressed.
BODY_FRAMING = HeaderSet("content-length", "transfer-encoding")
BODY_FRAMING_AND_CODING = BODY_FRAMING.plus("content-encoding")
OF_ONE_CONNECTION = HeaderSet("connection", "keep-alive", "proxy-connection")
# An HTTP client sets these for its own connection, so they are left out when curl or `resend` repeats a request.
SET_BY_THE_CLIENT = BODY_FRAMING.plus(
    "connection", "keep-alive", "proxy-*", "upgrade", "http2-settings", "te", "expect", "accept-encoding", ":*"
)
# `resend` also leaves out those that belong to one try, or that describe the body as it first went.
NOT_RESENT = SET_BY_THE_CLIENT.plus(
    "host", "cookie", "idempotency-key", "sec-websocket-*", "content-encoding", "content-md5"
)
# These depend on a library, its version or its cache, and not on what the program asks for. A rerun lets them change.
SET_BY_A_LIBRARY = NOT_RESENT.plus(
    "user-agent", "accept", "content-type", "sec-*", "if-none-match", "if-modified-since", "last-event-id",
    "x-b3-*", "b3", "x-datadog-*", "newrelic",
)  # fmt: skip
# Any client or browser sends these of its own accord, so an inferred profile leaves them out.
SENT_BY_ANY_CLIENT = SET_BY_THE_CLIENT.plus(
    "host", "accept*", "content-*", "user-agent", "origin", "referer", "cache-control", "pragma", "priority", "dnt",
    "last-event-id", "if-*", "sec-*", "trace*", "baggage", "x-forwarded-*",
)  # fmt: skip
# A header whose name holds one of these words differs from one request to the next, so its change is no clue.
CHANGING_HEADER_WORDS = ("content-length", "transfer", "date", "cookie", "trace", "baggage", "idempot", "request-id")


def header_value(headers: Iterable[tuple[str, str]], name: str) -> str:
    """The first value of the header `name`, given in lower case, or an empty string."""
    for key, value in headers:
        if key.lower() == name:
            return value
    return ""


def header_list(headers: Headers, name: str) -> list[str]:
    """The comma-separated items of every header called `name`, in lower case."""
    items = (item.strip().lower() for key, value in headers if key.lower() == name for item in value.split(","))
    return list(filter(None, items))


def is_websocket(headers: Headers) -> bool:
    return "websocket" in header_list(headers, "upgrade")


def with_header(headers: Headers, name: str, value: str | None) -> Headers:
    """A copy in which `name` has this value, or is absent for None. An existing header keeps its place and spelling."""
    at = next((at for at, header in enumerate(headers) if header[0].lower() == name.lower()), len(headers))
    changed = [] if value is None else [(headers[at][0] if at < len(headers) else name, value)]
    return headers[:at] + changed + [header for header in headers[at:] if header[0].lower() != name.lower()]
