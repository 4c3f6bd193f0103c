"""Gemini's Interactions API, in its present form of steps and its earlier one of contents."""

from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.gemini_interactions.reader import InteractionReader, detects
from ratatoskr.dialects.gemini_interactions.request import read_request

DIALECT = Dialect(
    "gemini-interactions",
    detects,
    InteractionReader,
    read_request,
    provider="gcp.gen_ai",
    operation="generate_content",
    streams_by_default=False,
    sends_in_lumps=True,
)
