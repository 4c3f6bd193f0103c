"""Say in one line why a request failed. httpx's own messages are often empty or beside the point."""

from collections.abc import Iterator

import httpx

from ratatoskr.core import jsontext
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.base import error_message
from ratatoskr.server.net.failures import CLOSED, explain_to_client

_QUOTED = 300

CANNOT_CONNECT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)


def describe_failure(error: BaseException, request: httpx.Request) -> str:
    where = request.url.netloc.decode()
    is_connecting = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
    if isinstance(error, httpx.TimeoutException):
        seconds = request.extensions["timeout"]["connect" if is_connecting else "read"]
        answer = "no answer over TLS" if request.url.scheme == "https" else "no answer"
        what = f"cannot connect to {where}: {answer}" if is_connecting else "nothing came"
        return f"{what} for {seconds:g} s"
    for cause in _causes(error):
        if explanation := explain_to_client(cause, where, is_connecting=is_connecting):
            return explanation
    if "without sending complete message body" in str(error):
        return "the server closed the connection before the end of the body"
    if isinstance(error, httpx.LocalProtocolError):  # its message would quote the header, which may be a key
        return "the request is not valid HTTP"
    reason = str(error).rstrip(".") or CLOSED
    return f"cannot connect to {where}: {reason}" if is_connecting else reason


def describe_refusal(response: httpx.Response, body: bytes = b"") -> str:
    """One line for a response that is not 2xx: its status, and the server's own words."""
    status = f"HTTP {response.status_code} {response.reason_phrase}".rstrip()
    if response.has_redirect_location:
        return f"{status}: it points to {response.headers['location']}, and redirects are not followed"
    said = error_message(jsontext.value_or_text(body)).strip()
    return status if said in ("", response.reason_phrase) else f"{status}: {safe_line(said, _QUOTED)}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
