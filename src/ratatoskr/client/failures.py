"""Say in one line why a request failed. httpx's own messages are often empty or beside the point."""

import os
import socket
import ssl
from collections.abc import Iterator

import httpx

from ratatoskr.core import jsontext
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.base import error_message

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
        if isinstance(cause, ssl.SSLCertVerificationError):
            hint = "" if "mismatch" in cause.verify_message else "; to trust its CA, pass --cacert FILE"
            return f"TLS with {where} failed: {cause.verify_message.rstrip('.')}{hint}"
        if isinstance(cause, ssl.SSLError) and (reason := getattr(cause, "reason", None)):
            is_plain = reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE") and is_connecting
            hint = "; it may speak plain http://" if is_plain else ""
            return f"TLS with {where} failed: {reason.lower().replace('_', ' ')}{hint}"
        if isinstance(cause, socket.gaierror):
            return f"cannot connect to {where}: its name does not resolve"
        if isinstance(cause, OSError) and not isinstance(cause, ssl.SSLError) and cause.errno:
            reason = os.strerror(cause.errno).lower()
            return f"cannot connect to {where}: {reason}" if is_connecting else reason
    if "without sending complete message body" in str(error):
        return "the server closed the connection before the end of the body"
    if isinstance(error, httpx.LocalProtocolError):  # its message would quote the header, which may be a key
        return "the request is not valid HTTP"
    reason = str(error).rstrip(".") or "the connection was closed"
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
