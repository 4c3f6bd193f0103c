"""Amazon Bedrock: Converse, and InvokeModel for the models that do not speak another dialect through it."""

from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.bedrock.reader import ConverseReader, detects
from ratatoskr.dialects.bedrock.request import read_request
from ratatoskr.dialects.tokens import tokens_beside_cache

DIALECT = Dialect(
    "bedrock",
    detects,
    ConverseReader,
    read_request,
    most_cache_markers=4,
    provider="aws.bedrock",
    operation="chat",
    streams_by_default=False,
    sends_in_lumps=True,
    tokens=tokens_beside_cache,
)
