"""The dialects that are written in code, in the order in which detection tries them."""

from ratatoskr.dialects import (
    a2a,
    ag_ui,
    anthropic,
    gemini,
    generic,
    mcp,
    ollama,
    openai_chat,
    openai_responses,
    vercel_ai,
)
from ratatoskr.dialects.base import Dialect

GENERIC = generic.DIALECT
DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (
        mcp.DIALECT,
        a2a.DIALECT,
        gemini.DIALECT,
        ag_ui.DIALECT,
        vercel_ai.DIALECT,
        openai_responses.DIALECT,
        ollama.DIALECT,
        anthropic.DIALECT,
        openai_chat.DIALECT,  # after the others that send `messages`, because it takes any request that has them
        GENERIC,
    )
}
