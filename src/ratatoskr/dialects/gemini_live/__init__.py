"""Google's Live API. A turn lasts until the model is done or calls a tool."""

from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.gemini_live.reader import LiveReader, detects
from ratatoskr.dialects.gemini_live.turns import read_request, socket_turns

DIALECT = Dialect(
    "gemini-live",
    detects,
    LiveReader,
    read_request,
    rank=-2,
    provider="gcp.gen_ai",
    operation="generate_content",
    sends_in_lumps=True,
    socket_turns=socket_turns,
)
