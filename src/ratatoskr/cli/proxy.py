"""`proxy`: record another program's traffic."""

from ratatoskr.errors import RatatoskrError


def proxy_command() -> None:
    """Record your own app's traffic through a reverse proxy."""
    raise RatatoskrError("proxy is not available yet")
