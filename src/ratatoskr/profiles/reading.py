"""The dialects that profiles define."""

from ratatoskr.dialects.base import Dialect
from ratatoskr.errors import RatatoskrError
from ratatoskr.recording.records import Header


def builtin_dialects() -> list[Dialect]:
    """The built-in profiles' own dialects, for detection."""
    return []


def chosen_dialect(header: Header, dialect: str | None, profile: str | None) -> Dialect | None:
    """The dialect named by `--dialect` (one not written in code), by `--profile`, or by the recording's profile."""
    if dialect or profile:
        raise RatatoskrError(f"there is no dialect or profile named {dialect or profile}")
    return None
