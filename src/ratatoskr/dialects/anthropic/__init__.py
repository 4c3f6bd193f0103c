"""Anthropic's Messages API."""

from ratatoskr.dialects.anthropic.events import detects, tokens
from ratatoskr.dialects.anthropic.reader import MessagesReader
from ratatoskr.dialects.anthropic.request import read_request, reply_messages
from ratatoskr.dialects.anthropic.speaker import MessagesSpeaker
from ratatoskr.dialects.base import Dialect, History
from ratatoskr.dialects.replies import user_message

DIALECT = Dialect(
    "anthropic",
    detects,
    MessagesReader,
    read_request,
    MessagesSpeaker,
    History(user_message, reply_messages),
    rank=3,
    most_cache_markers=4,
    provider="anthropic",
    operation="chat",
    streams_by_default=False,
    sends_in_lumps=True,
    finish_reasons=(
        *("end_turn", "tool_use", "max_tokens", "stop_sequence", "pause_turn", "compaction", "server_timeout"),
        "model_context_window_exceeded",
    ),
    tokens=tokens,
)
