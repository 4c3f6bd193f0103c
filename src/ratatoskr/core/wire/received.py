"""A whole request, as a server got it."""

from typing import Any

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.wire.headers import Headers, header_value


class ReceivedRequest(Struct, frozen=True):
    """A request as a client sent it, with nothing masked. `headers` are name and value pairs in wire order."""

    method: str
    path: str
    query: str = ""
    headers: Headers = []
    body: bytes = b""

    def header(self, name: str) -> str:
        """The first value of a header, or an empty string."""
        return header_value(self.headers, name.lower())

    @property
    def json(self) -> Any:
        """The parsed body, or None if it is not JSON."""
        return jsontext.loads_or(self.body)
