"""Amazon serves its own and other makers' models through Bedrock."""

from ratatoskr.dialects.vendors.description import (
    FILTERED,
    FINISHED,
    GUARDRAIL,
    MALFORMED_CALL,
    MALFORMED_OUTPUT,
    STOP_SEQUENCE,
    RequestFields,
    TokenFields,
    Vendor,
)

BEDROCK = Vendor(
    name="aws.bedrock",
    hosts=("bedrock-runtime.*.amazonaws.com", "bedrock-runtime-fips.*.amazonaws.com", "bedrock-mantle.*.api.aws"),
    url_variable_words=("BEDROCK",),
    needs_own_url=True,  # SigV4 signs the host
    key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
    key_places=("authorization",),
    url_variables=(
        "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
        "ANTHROPIC_BEDROCK_BASE_URL",
        "ANTHROPIC_BEDROCK_MANTLE_BASE_URL",
    ),
    customers_hosts=("*.s3*.amazonaws.com",),  # a bucket can have any name
    signing_variables=("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    login_variables=("AWS_PROFILE",),
    one_try_headers=("x-amz-date", "x-amz-content-sha256", "x-amz-security-token"),
    changing_header_words=("amz",),
    label_fields=("requestMetadata",),
    tokens=TokenFields(
        cached=("/cacheReadInputTokens", "/cacheReadInputTokenCount"),
        cache_write=("/cacheWriteInputTokens", "/cacheWriteInputTokenCount"),
        total=("/totalTokens",),
    ),
    request=RequestFields(
        output_limit=("/inferenceConfig/maxTokens",),
        stop_sequences=("/inferenceConfig/stopSequences",),
        tool_choice=("/toolConfig/toolChoice",),
    ),
    finish_reasons={
        FINISHED: ("end_turn", "finish"),
        STOP_SEQUENCE: ("stop_sequence", "stop_criteria_met"),
        FILTERED: ("content_filtered",),
        GUARDRAIL: ("guardrail_intervened",),
        MALFORMED_CALL: ("malformed_tool_use",),
        MALFORMED_OUTPUT: ("malformed_model_output",),
    },
)

VENDORS = (BEDROCK,)
