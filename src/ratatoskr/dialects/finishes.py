"""What each finish reason means, in any API. Gateways pass one vendor's words on in another's: one table."""

from typing import Literal, TypeAlias

from msgspec import Struct

# After a `pause` the caller is expected to carry the reply on.
FinishKind: TypeAlias = Literal["stopped", "calls", "limit", "filter", "failure", "pause", "unknown"]


class FinishMeaning(Struct, frozen=True):
    kind: FinishKind
    gloss: str

    @property
    def is_short(self) -> bool:
        """Whether the model was stopped before it had finished."""
        return self.kind in ("limit", "filter", "failure")


_TABLE: list[tuple[FinishKind, str, str]] = [
    ("stopped", "the model finished", "stop end_turn eos eos_token complete completed finish finished success"),
    ("stopped", "the model wrote a stop sequence", "stop_sequence stop_criteria_met"),
    ("stopped", "the caller stopped it", "cancelled canceled client_cancelled turn_detected steered"),
    ("calls", "the model called a tool", "tool_calls tool_call tool_use function_call requires_action"),
    ("limit", "the output limit was reached", "length max_tokens max_output_tokens incomplete"),
    ("limit", "the context window is full", "model_length model_context_window_exceeded error_limit"),
    ("limit", "the server's budget ran out", "max_messages budget_exceeded too_many_tool_calls"),
    ("limit", "the server's time ran out", "server_timeout reasoning_deadline_exceeded timeout"),
    ("filter", "a content filter stopped it", "content_filter content_filtered safety image_safety sensitive"),
    ("filter", "a safety classifier stopped it", "refusal error_toxic escalation jailbreak"),
    ("filter", "the content is prohibited", "prohibited_content image_prohibited_content"),
    ("filter", "the account's own guardrail stopped it", "guardrail_intervened model_armor blocklist"),
    ("filter", "it resembled a published source", "recitation image_recitation"),
    ("filter", "it seemed to hold personal data", "spii"),
    ("filter", "its language is not supported", "language"),
    ("failure", "the server could not parse the model's tool call", "malformed_function_call malformed_tool_use"),
    ("failure", "the server could not parse the model's output", "malformed_response malformed_model_output"),
    ("failure", "the model called a tool that the request does not offer", "unexpected_tool_call"),
    ("failure", "the output broke its schema, and must be discarded", "schema_enforcement_failed"),
    ("failure", "the request lacks a thought signature", "missing_thought_signature"),
    ("failure", "no image was made", "no_image image_other"),
    ("failure", "the account is restricted", "pup_limited_disabled"),
    ("failure", "the server gave the request up", "abort insufficient_system_resource network_error"),
    ("failure", "the server says no more", "error failed rejected other"),
    ("pause", "the reply is to be sent back to go on", "pause_turn continuation requires_continuation"),
    ("pause", "the history was summarised, and the caller is to go on", "compaction"),
    ("pause", "it waits for the user", "input_required auth_required interrupt idle"),
]
_MEANINGS = {word: FinishMeaning(kind, gloss) for kind, gloss, words in _TABLE for word in words.split()}
_UNKNOWN = FinishMeaning("unknown", "no API that is known here has this reason")


def finish_meaning(reason: str | None) -> FinishMeaning:
    return _MEANINGS.get((reason or "").lower().replace("-", "_").removeprefix("task_state_"), _UNKNOWN)
