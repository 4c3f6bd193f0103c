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
OF_ONE_CONNECTION = HeaderSet("connection", "keep-alive")
# An exported curl command leaves these out, because curl sets them itself.
SET_BY_CURL = BODY_FRAMING.plus("connection", "keep-alive", "accept-encoding", "expect")
# `resend` leaves these out. They belong to one connection or one try, or describe the body as it first went.
NOT_RESENT = BODY_FRAMING_AND_CODING.plus(
    "host", "cookie", "connection", "keep-alive", "upgrade", "te", "expect", "idempotency-key", "sec-websocket-*",
    "proxy-*", "accept-encoding", "content-md5",
)  # fmt: skip
# Any client or browser sends these of its own accord, so an inferred profile leaves them out.
SENT_BY_ANY_CLIENT = HeaderSet(
    "host", "accept*", "content-*", "connection", "user-agent", "origin", "referer", "cache-control", "pragma",
    "priority", "te", "dnt", "keep-alive", "transfer-encoding", "last-event-id", "expect", "if-*", "sec-*", "proxy-*",
    "trace*", "baggage", "x-forwarded-*", ":*",
)  # fmt: skip
# A header whose name holds one of these words differs from one request to the next, so its change is no clue.
CHANGING_HEADER_WORDS = ("content-length", "transfer", "date", "cookie", "trace", "baggage", "idempot", "request-id")


def header_value(headers: Iterable[tuple[str, str]], name: str) -> str:
    """The first value of the header `name`, given in lower case, or an empty string."""
    return next((value for key, value in headers if key.lower() == name), "")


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
