"""OpenAI Chat Completions and legacy Completions, as OpenAI and the many servers that copy it send them."""

from ratatoskr.dialects.base import Dialect, History
from ratatoskr.dialects.fields import stage_of
from ratatoskr.dialects.openai_chat.reader import ChatReader, detects
from ratatoskr.dialects.openai_chat.request import read_request, reply_messages
from ratatoskr.dialects.openai_chat.speaker import ChatSpeaker
from ratatoskr.dialects.replies import user_message

DIALECT = Dialect(
    "openai-chat",
    detects,
    ChatReader,
    read_request,
    ChatSpeaker,
    History(user_message, reply_messages),
    rank=4,  # it takes any request that has `messages`
    provider="openai",
    operation="chat",
    streams_by_default=False,
    finish_reasons=("stop", "length", "tool_calls", "content_filter", "function_call", "model_length"),
    event_stage=lambda value: stage_of(value.get("choices"), "finish_reason"),
)
