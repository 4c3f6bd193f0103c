"""OpenAI's models are served by its own API, by ChatGPT for Codex, and by Azure."""

from ratatoskr.dialects.vendors.description import (
    CALLED_A_TOOL,
    CANCELLED,
    FAILED,
    FILTERED,
    FINISHED,
    OUT_OF_BUDGET,
    OUT_OF_TIME,
    OUTPUT_LIMIT,
    ModelFamily,
    RequestFields,
    TokenFields,
    Vendor,
)

OPENAI = Vendor(
    name="openai",
    rank=0,
    hosts=("api.openai.com", "*.api.openai.com"),
    url_variable_words=("OPENAI",),
    key_variables=("OPENAI_API_KEY",),
    key_places=("authorization",),
    account_headers=("openai-organization", "openai-project"),
    # Stainless generates the SDKs of OpenAI and of several other vendors.
    retry_headers=("x-stainless-retry-count",),
    sdk_headers=("x-stainless-*",),
    changing_header_words=("stainless",),
    tokens=TokenFields(
        cached=(
            "/prompt_tokens_details/cached_tokens",
            "/input_tokens_details/cached_tokens",
            "/input_token_details/cached_tokens",
        ),
        cache_write=("/prompt_tokens_details/cache_write_tokens", "/input_tokens_details/cache_write_tokens"),
        reasoning=("/completion_tokens_details/reasoning_tokens", "/output_tokens_details/reasoning_tokens"),
        total=("/total_tokens",),
        priced_apart={
            "input_audio_tokens": ("/prompt_tokens_details/audio_tokens", "/input_token_details/audio_tokens"),
            "input_image_tokens": ("/prompt_tokens_details/image_tokens", "/input_token_details/image_tokens"),
            "output_audio_tokens": ("/completion_tokens_details/audio_tokens", "/output_token_details/audio_tokens"),
            "output_image_tokens": ("/completion_tokens_details/image_tokens",),
            "cache_audio_read_tokens": ("/input_token_details/cached_tokens_details/audio_tokens",),
            "cache_image_read_tokens": ("/input_token_details/cached_tokens_details/image_tokens",),
            "cache_write_12h_tokens": ("/input_tokens_details/cache_write_tokens_details/ttl_12h_tokens",),
        },
    ),
    request=RequestFields(
        output_limit=("/max_completion_tokens", "/max_tokens", "/max_output_tokens"),
        stop_sequences=("/stop",),
        choice_count=("/n",),
        include_usage=("/stream_options/include_usage",),
        answer_schema=("/response_format/json_schema/schema", "/text/format/schema"),
        answer_format=("/response_format/type", "/text/format/type"),
        tool_choice=("/tool_choice", "/function_call"),
        parallel_calls=("/parallel_tool_calls",),
        output_media=("/modalities", "/output_modalities"),
        store=("/store",),
        generate=("/generate",),
        prewarm=("/prompt_cache_options/prewarm",),
        server_trimming=("/context_management", "/truncation"),
    ),
    stored_settings=("prompt",),
    user_fields=("user", "safety_identifier"),
    conversation_fields=("prompt_cache_key",),
    label_fields=("metadata",),
    finish_reasons={
        FINISHED: ("stop", "completed"),
        CANCELLED: ("cancelled", "client_cancelled", "turn_detected", "steered"),
        CALLED_A_TOOL: ("tool_calls", "function_call", "requires_action"),
        OUTPUT_LIMIT: ("length", "max_output_tokens", "incomplete"),
        OUT_OF_BUDGET: ("max_messages",),
        OUT_OF_TIME: ("reasoning_deadline_exceeded",),
        FILTERED: ("content_filter",),
        FAILED: ("failed",),
    },
    models=(
        ModelFamily(name="gpt", is_proprietary=True, control_markup=("\ue200\\w{1,12}\ue202",)),  # it starts a citation
        *(ModelFamily(name=name, is_proprietary=True) for name in ("o1", "o3", "o4-mini", "codex")),
        ModelFamily(
            name="gpt-oss",
            more_roles=("developer",),
            thinking_markup=(r"<\|channel\|>analysis",),
            call_markup=(r"<\|channel\|>commentary to=",),
            control_markup=(r"<\|channel\|>final",),
        ),
    ),
)

CODEX = Vendor(
    name="openai",
    hosts=("chatgpt.com",),
    housekeeping=(r"chatgpt\.com/(?!.*/(?:responses|realtime))",),
    echoed_headers=("x-codex-turn-state",),
    tokens=TokenFields(
        cached=("/cached_input_tokens",),
        cache_write=("/cache_write_input_tokens",),
        reasoning=("/reasoning_output_tokens",),
    ),
)

AZURE_OPENAI = Vendor(
    name="azure.ai.openai",
    hosts=("*.openai.azure.com", "*.cognitiveservices.azure.com"),
    url_variable_words=("AZURE_API",),
    key_variables=("AZURE_OPENAI_API_KEY",),
    url_variables=("AZURE_OPENAI_ENDPOINT",),
    customers_hosts=("*",),
    key_places=("api-key",),
    filter_headers={"apim-request-id": "Azure", "azureml-model-session": "Azure"},
)

AZURE_INFERENCE = Vendor(
    name="azure.ai.inference",
    hosts=("*.services.ai.azure.com", "*.inference.ai.azure.com"),
    url_variable_words=("AZURE_AI",),
)

VENDORS = (OPENAI, CODEX, AZURE_OPENAI, AZURE_INFERENCE)
