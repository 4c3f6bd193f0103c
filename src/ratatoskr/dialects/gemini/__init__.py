"""Google's generateContent, on the Gemini API and on Vertex AI, as SSE or as a JSON array."""

from ratatoskr.dialects.base import Dialect, History
from ratatoskr.dialects.fields import stage_of
from ratatoskr.dialects.gemini.reader import GeminiReader, detects
from ratatoskr.dialects.gemini.request import read_request, reply_messages, user_message
from ratatoskr.dialects.gemini.speaker import GeminiSpeaker

DIALECT = Dialect(
    "gemini",
    detects,
    GeminiReader,
    read_request,
    GeminiSpeaker,
    History(user_message, reply_messages),
    provider="gcp.gen_ai",
    operation="generate_content",
    sends_in_lumps=True,
    event_stage=lambda value: stage_of(value.get("candidates"), "finishReason"),
)
