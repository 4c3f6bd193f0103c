from typing import get_args

import pytest
from anthropic.types.beta import BetaStopReason
from openai.types.chat.chat_completion_chunk import Choice
from openai.types.responses.response import IncompleteDetails

from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.finishes import finish_meaning
from tests.analysis.check.support import check
from tests.dialects.samples import DONE, block, candidate, chunk, event, framed, message
from tests.support import exchange


def words_of(model, field):
    return get_args(get_args(model.model_fields[field].annotation)[0])


SDK_WORDS = {
    "anthropic": get_args(BetaStopReason),
    "openai-chat": words_of(Choice, "finish_reason"),
    "openai-responses": words_of(IncompleteDetails, "reason"),
}


@pytest.mark.parametrize("dialect", SDK_WORDS)
def test_every_reason_in_a_vendors_sdk_is_known(dialect):
    own = DIALECTS[dialect].finish_reasons
    for word in SDK_WORDS[dialect]:
        assert finish_meaning(word).kind != "unknown"
        assert not own or word in own or finish_meaning(word).kind in ("filter", "failure")


def finishing(dialect, reason):
    return {
        "openai-chat": [chunk(role="assistant", content="Oak"), chunk(reason), DONE],
        "anthropic": message(block(0, event("text", text="Oak")), reason=reason),
        "gemini": [candidate({"text": "Oak"}, finishReason=reason)],
    }[dialect]


@pytest.mark.parametrize(
    ("dialect", "reason", "found"),
    [
        ("openai-chat", "content_filter", ["warning reply-filtered"]),
        ("openai-chat", "abort", ["warning generation-failed"]),
        ("openai-chat", "error", ["error error-in-stream"]),
        ("openai-chat", "end_turn", ["warning foreign-finish-reason"]),
        ("openai-chat", "eos", ["note foreign-finish-reason"]),
        ("anthropic", "refusal", ["warning reply-filtered"]),
        ("anthropic", "schema_enforcement_failed", ["warning generation-failed"]),
        ("anthropic", "stop", ["warning foreign-finish-reason"]),
        ("anthropic", "stop_sequence", []),
        ("gemini", "RECITATION", ["warning reply-filtered"]),
        ("gemini", "MALFORMED_RESPONSE", ["warning generation-failed"]),
        ("gemini", "MALFORMED_FUNCTION_CALL", ["error error-in-stream", "warning generation-failed"]),
    ],
)
def test_a_filter_a_failure_and_another_apis_word_are_findings(dialect, reason, found):
    reports = check(exchange(framed(dialect, finishing(dialect, reason))))
    assert [f"{each.severity} {each.code}" for each in reports] == found
