"""Which certificates an upstream may show."""

import ssl
from pathlib import Path

from ratatoskr.core.errors import RatatoskrError


def trusting(cacert: Path | None) -> ssl.SSLContext:
    """A client's context that verifies against the CAs in this PEM file, or else against the system's."""
    try:
        return ssl.create_default_context(cafile=cacert)
    except ssl.SSLError:
        raise RatatoskrError(f"--cacert {cacert} holds no certificate in PEM form") from None
    except OSError as error:
        raise RatatoskrError(f"cannot read --cacert {cacert}: {error.strerror}") from None
