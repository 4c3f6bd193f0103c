"""The dialects that are written in code, in the order in which detection tries them."""

from ratatoskr.dialects import generic, openai_chat
from ratatoskr.dialects.base import Dialect

GENERIC = generic.DIALECT
DIALECTS: dict[str, Dialect] = {dialect.name: dialect for dialect in (openai_chat.DIALECT, GENERIC)}
