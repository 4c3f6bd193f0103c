"""The names that a package may import to add a dialect. docs/dialects.md shows their use, and lists the facts."""

from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Dialect, ReplyReader

__all__ = ["Dialect", "ReplyReader", "facts"]
