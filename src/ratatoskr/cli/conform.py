"""`conform`: try a server against its profile."""

from ratatoskr.errors import RatatoskrError


def conform_command(url: str) -> None:
    """Try a server against its profile, and say which lines to change."""
    raise RatatoskrError("conform is not available yet")
