"""OpenAI's Realtime API, in its current events and those of its beta. A response is a turn."""

from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.openai_realtime.reader import RealtimeReader, detects
from ratatoskr.dialects.openai_realtime.turns import read_request, socket_turns

DIALECT = Dialect(
    "openai-realtime",
    detects,
    RealtimeReader,
    read_request,
    rank=-2,
    provider="openai",
    operation="chat",
    sends_in_lumps=True,
    socket_turns=socket_turns,
)
