"""Say in a few words why a connection failed.

There are two wordings. The proxy gives only the reason, after it has named the server. The live client gives a whole
sentence, with a hint where there is one.
"""

import os
import re
import socket
import ssl

CLOSED = "the connection was closed"  # for an error that has no message


def explain(error: Exception) -> str:
    """The proxy's wording, such as "connection refused"."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate was refused ({error.verify_message.rstrip('.')}); --cacert names a CA to trust"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({_tls_reason(str(error.reason or 'no reason given'))})"
    if isinstance(error, socket.gaierror):
        return f"its name was not found ({error.strerror})"
    if number := re.search(r"\[Errno (\d+)\]", str(error)):  # asyncio joins the errors of several addresses as text
        return os.strerror(int(number[1])).lower()
    return str(error) or CLOSED


def explain_to_client(error: BaseException, server: str, *, is_connecting: bool) -> str | None:
    """The live client's wording, such as "cannot connect to HOST: connection refused". None means an unknown error."""
    if isinstance(error, ssl.SSLCertVerificationError):
        hint = "" if "mismatch" in error.verify_message else "; to trust its CA, pass --cacert FILE"
        return f"TLS with {server} failed: {error.verify_message.rstrip('.')}{hint}"
    if isinstance(error, ssl.SSLError):
        if not (reason := getattr(error, "reason", None)):
            return None
        is_plain = reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE") and is_connecting
        hint = "; it may speak plain http://" if is_plain else ""
        return f"TLS with {server} failed: {_tls_reason(reason)}{hint}"
    if isinstance(error, socket.gaierror):
        return f"cannot connect to {server}: its name does not resolve"
    if isinstance(error, OSError) and error.errno:
        reason = os.strerror(error.errno).lower()
        return f"cannot connect to {server}: {reason}" if is_connecting else reason
    return None


def _tls_reason(constant: str) -> str:
    return constant.lower().replace("_", " ")
