"""The names that a package may import to add a dialect. They are public; docs/dialects.md shows their use."""

from ratatoskr.dialects.base import Dialect, ReplyReader
from ratatoskr.dialects.facts import (
    Citation,
    End,
    Error,
    Finish,
    Model,
    Phase,
    Refusal,
    Text,
    Thinking,
    ToolArguments,
    ToolEnd,
    ToolResult,
    ToolStart,
    Usage,
)

__all__ = [
    "Citation",
    "Dialect",
    "End",
    "Error",
    "Finish",
    "Model",
    "Phase",
    "Refusal",
    "ReplyReader",
    "Text",
    "Thinking",
    "ToolArguments",
    "ToolEnd",
    "ToolResult",
    "ToolStart",
    "Usage",
]
