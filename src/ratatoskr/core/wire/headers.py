"""HTTP headers: name and value pairs, in the order and spelling in which they were sent."""

import re
from collections.abc import Iterable
from typing import TypeAlias

Headers: TypeAlias = list[tuple[str, str]]

HTTP_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)  # a method, or a header's name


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


STUB_HEADER = "x-ratatoskr-stub"  # on each reply that `serve` makes up
