"""OpenAI's Responses API."""

from ratatoskr.dialects.base import Dialect, History
from ratatoskr.dialects.fields import without
from ratatoskr.dialects.openai_responses.events import detects
from ratatoskr.dialects.openai_responses.reader import ResponsesReader
from ratatoskr.dialects.openai_responses.request import read_request, reply_messages
from ratatoskr.dialects.openai_responses.socket import socket_turns, unchained
from ratatoskr.dialects.openai_responses.speaker import ResponsesSpeaker
from ratatoskr.dialects.replies import user_message

DIALECT = Dialect(
    "openai-responses",
    detects,
    ResponsesReader,
    read_request,
    ResponsesSpeaker,
    History(user_message, reply_messages),
    rank=1,
    as_post=lambda message: without(message, "type", "generate") | {"stream": True},
    wants_back=lambda key, value: key == "namespace" or (key, value) == ("phase", "commentary"),
    provider="openai",
    operation="chat",
    streams_by_default=False,
    sends_in_lumps=True,
    socket_turns=socket_turns,
    unchained=unchained,
)
