"""The settings that `run` gives the probe, and the file through which the probe reports to it."""

from __future__ import annotations

import os
from os import urandom
from time import time_ns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = os.environ.get("RATATOSKR_PROBE_FOLDER", "")
PROXY = ("127.0.0.1", int(os.environ.get("RATATOSKR_PROBE_PORT", "0")))
LOGIN = os.environ.get("RATATOSKR_PROBE_LOGIN", "")
BUNDLE = os.environ.get("RATATOSKR_PROBE_BUNDLE", "")  # the file that $SSL_CERT_FILE and its like were set to
IS_SEALED = bool(os.environ.get("RATATOSKR_PROBE_SEALED"))  # this is a rerun

_APPEND = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)


def report(kind: str, **fields: Any) -> None:
    # The file is opened for each line, because a program may close every descriptor that it does not know.
    descriptor = os.open(os.path.join(FOLDER, "reports"), _APPEND)
    try:
        os.write(descriptor, _encoded(kind, fields) + b"\n")
    finally:
        os.close(descriptor)


def report_encrypted(kind: str, **fields: Any) -> None:
    """Report text that may hold a credential. It has not been masked yet, so it must not be readable on the disk."""
    nonce = urandom(16).hex()
    report("encrypted", nonce=nonce, data=apply_cipher(_encoded(kind, fields), LOGIN + nonce).hex())


def apply_cipher(data: bytes, key: str) -> bytes:
    """Encrypt or decrypt, with SHAKE-256 as the key stream. Python's standard library has no other cipher."""
    from hashlib import shake_256

    stream = shake_256(key.encode()).digest(len(data))
    return (int.from_bytes(data, "big") ^ int.from_bytes(stream, "big")).to_bytes(len(data), "big")


def circumstances() -> dict[str, Any]:
    """The process, the time, and the pytest test that is running."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]  # it ends with the phase, as in " (call)"
    return {"process": os.getpid(), "time": time_ns() // 1000, "test": test}


def _encoded(kind: str, fields: dict[str, Any]) -> bytes:
    import json

    return json.dumps({"k": kind, **fields}, ensure_ascii=False).encode(errors="replace")
