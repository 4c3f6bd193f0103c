"""The dialects that are written in code, in the order in which detection tries them."""

from ratatoskr.dialects import anthropic, generic, ollama, openai_chat, openai_responses
from ratatoskr.dialects.base import Dialect

GENERIC = generic.DIALECT
DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (
        openai_responses.DIALECT,
        ollama.DIALECT,
        anthropic.DIALECT,
        openai_chat.DIALECT,  # after the others that send `messages`, because it takes any request that has them
        GENERIC,
    )
}
