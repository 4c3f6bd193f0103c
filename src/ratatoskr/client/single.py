"""One request, given as it would be to curl."""

from collections.abc import Iterable
from contextlib import aclosing

import httpx

from ratatoskr.client.transport import CANNOT_CONNECT, HANDLE, StreamHandle
from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import HTTP_TOKEN, Headers


def parse_headers(lines: Iterable[str]) -> Headers:
    """`Name: value`, as curl takes it. An error never quotes the value, which may be a key."""
    headers = []
    for number, line in enumerate(lines, 1):
        name, colon, value = line.partition(":")
        if not colon or not HTTP_TOKEN.fullmatch(name):
            raise RatatoskrError(f"-H number {number} is not of the form 'Name: value'")
        if any(character in value.strip() for character in "\r\n\0"):
            raise RatatoskrError(f"the value of -H {name} holds a line break")
        headers.append((name, value.strip()))
    return headers


def build_request(
    client: httpx.AsyncClient, method: str, url: httpx.URL, headers: Headers, body: bytes | None
) -> httpx.Request:
    """A request with a content type guessed from its body. As in curl, an empty header removes the default one."""
    raw = [(name.encode(), value.encode("utf-8", "surrogateescape")) for name, value in headers if value]
    request = client.build_request(method, url, headers=raw, content=body)
    if body is not None and "content-type" not in request.headers:
        # JSON with a typo is still meant as JSON, and the server's complaint about it is the useful one.
        is_json = body.lstrip()[:1] in (b"{", b"[") or jsontext.loads_or(body) is not None
        request.headers["Content-Type"] = "application/json" if is_json else "application/x-www-form-urlencoded"
    for name in {name.lower() for name, value in headers if not value} - {"host", "content-length"}:
        request.headers.pop(name, None)
    return request


async def send_and_drain(client: httpx.AsyncClient, request: httpx.Request) -> None:
    """Read the whole reply. Raises RatatoskrError if it cannot connect; any later failure is in the recording."""
    request.extensions[HANDLE] = StreamHandle(closing="interrupted")
    try:
        async with client, aclosing(await client.send(request, stream=True)) as response:
            async for _ in response.aiter_raw():
                pass
    except CANNOT_CONNECT as error:
        raise RatatoskrError(str(error)) from None
    except httpx.TransportError:
        pass
