"""Anthropic makes and serves Claude."""

from ratatoskr.dialects.vendors.description import (
    CALLED_A_TOOL,
    CLASSIFIED_UNSAFE,
    CONTEXT_FULL,
    FINISHED,
    OUT_OF_TIME,
    OUTPUT_LIMIT,
    STOP_SEQUENCE,
    TO_BE_CONTINUED,
    FinishMeaning,
    ModelFamily,
    RequestFields,
    TokenFields,
    Vendor,
)

ANTHROPIC = Vendor(
    name="anthropic",
    rank=1,
    hosts=("api.anthropic.com",),
    url_variable_words=("ANTHROPIC", "CLAUDE"),
    housekeeping=(r"api\.anthropic\.com/(?!v1/(?:messages|complete|chat/))",),
    key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    bearer_variables=("ANTHROPIC_AUTH_TOKEN",),
    key_places=("x-api-key", "authorization"),
    account_headers=("anthropic-organization-id",),
    ignored_settings={
        "openai-chat": (
            *("/response_format", "/reasoning_effort", "/seed", "/logprobs", "/logit_bias"),
            *("/presence_penalty", "/frequency_penalty"),
        )
    },
    tokens=TokenFields(
        cached=("/cache_read_input_tokens",),
        cache_write=("/cache_creation_input_tokens",),
        reasoning=("/output_tokens_details/thinking_tokens",),
        priced_apart={
            "cache_write_1h_tokens": ("/cache_creation/ephemeral_1h_input_tokens",),
            "web_searches": ("/server_tool_use/web_search_requests",),
        },
        terms={"service_tier": ("/service_tier",), "speed": ("/speed",), "inference_geo": ("/inference_geo",)},
    ),
    request=RequestFields(
        output_limit=("/max_tokens",),
        stop_sequences=("/stop_sequences",),
        answer_schema=("/output_config/format/schema", "/output_format/schema"),
        tool_choice=("/tool_choice",),
        server_trimming=("/context_management",),
    ),
    stored_settings=("mcp_servers",),
    label_fields=("metadata",),
    finish_reasons={
        FINISHED: ("end_turn",),
        STOP_SEQUENCE: ("stop_sequence",),
        CALLED_A_TOOL: ("tool_use",),
        OUTPUT_LIMIT: ("max_tokens",),
        CONTEXT_FULL: ("model_context_window_exceeded",),
        OUT_OF_TIME: ("server_timeout",),
        CLASSIFIED_UNSAFE: ("refusal",),
        TO_BE_CONTINUED: ("pause_turn",),
        FinishMeaning("failure", "the output broke its schema, and must be discarded"): ("schema_enforcement_failed",),
        FinishMeaning("pause", "the history was summarised, and the caller is to go on"): ("compaction",),
    },
    models=(
        ModelFamily(
            name="claude",
            writes_thinking_tags=True,
            needs_its_reasoning=True,
            is_proprietary=True,
            smallest_cached_prompt={
                r"opus-4[-.][56]\b|haiku-4[-.]5": 4096,
                r"opus-4[-.]7\b|mythos-preview|3([-.]5)?-haiku": 2048,
                r"(fable|mythos|opus|haiku)-5|sonnet-5[-.]5\b": 512,
            },
            call_markup=('<invoke name="',),
        ),
    ),
)

ON_AWS = Vendor(
    name="anthropic",
    hosts=("aws-external-anthropic.*.api.aws",),
    url_variable_words=("ANTHROPIC_AWS",),
    needs_own_url=True,  # SigV4 signs the host
    key_variables=("ANTHROPIC_AWS_API_KEY",),
    key_places=("x-api-key",),
    signing_variables=("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    login_variables=("AWS_PROFILE",),
)

ON_GOOGLE_CLOUD = Vendor(name="anthropic", hosts=("claude.googleapis.com",))

VENDORS = (ANTHROPIC, ON_AWS, ON_GOOGLE_CLOUD)
