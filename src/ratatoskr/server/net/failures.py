"""Say in a few words why a connection failed. The caller names the server."""

import os
import re
import socket
import ssl

CLOSED = "the connection was closed"  # for an error that has no message
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")


def explain(error: Exception) -> str:
    """The reason, such as "connection refused"."""
    return known_reason(error) or str(error) or CLOSED


def known_reason(error: BaseException) -> str | None:
    """The reason for an error from TLS or from the system. It is None for any other error."""
    if isinstance(error, ssl.SSLCertVerificationError):
        hint = "" if "mismatch" in error.verify_message else "; to trust its CA, pass --cacert FILE"
        return f"its certificate was refused ({error.verify_message.rstrip('.')}){hint}"
    if isinstance(error, ssl.SSLError):
        reason = getattr(error, "reason", None)
        hint = "; it may speak plain http://" if reason in _NOT_TLS else ""
        return f"TLS failed ({reason.lower().replace('_', ' ')}){hint}" if reason else None
    if isinstance(error, socket.gaierror):
        return f"its name was not found ({error.strerror})"
    if isinstance(error, OSError) and (number := re.search(r"\[Errno (\d+)\]", str(error))):
        return os.strerror(int(number[1])).lower()  # asyncio joins the errors of several addresses as text
    return None
