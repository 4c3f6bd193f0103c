"""Anthropic's Messages API."""

from ratatoskr.dialects.anthropic.reader import MessagesReader, detects
from ratatoskr.dialects.anthropic.request import read_request, reply_messages
from ratatoskr.dialects.anthropic.speaker import MessagesSpeaker
from ratatoskr.dialects.base import Dialect, History
from ratatoskr.dialects.replies import user_message

DIALECT = Dialect(
    "anthropic", detects, MessagesReader, read_request, MessagesSpeaker, History(user_message, reply_messages)
)
