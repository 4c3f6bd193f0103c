"""The names that a package may import to add a dialect. docs/dialects.md shows their use, and lists the facts."""

from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import Element, ParsedRequest, section
from ratatoskr.dialects.reader import ReplyReader

__all__ = ["Dialect", "Element", "ParsedRequest", "ReplyReader", "facts", "section"]
