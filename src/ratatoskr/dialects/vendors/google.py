"""Google serves Gemini through the Gemini API, Code Assist and Vertex AI."""

from ratatoskr.dialects.vendors.description import (
    CLASSIFIED_UNSAFE,
    FAILED,
    FILTERED,
    FINISHED,
    GAVE_UP,
    GUARDRAIL,
    MALFORMED_CALL,
    MALFORMED_OUTPUT,
    OUT_OF_BUDGET,
    OUTPUT_LIMIT,
    WAITS_FOR_USER,
    FinishMeaning,
    ModelFamily,
    RequestFields,
    TokenFields,
    Vendor,
)

GEMINI = Vendor(
    name="gcp.gemini",
    hosts=("generativelanguage.googleapis.com",),
    url_variable_words=("GEMINI",),
    needs_own_url=True,  # the client of the Live API insists on TLS
    key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    url_variables=("GOOGLE_GEMINI_BASE_URL",),
    key_places=("x-goog-api-key", "key"),
    tokens=TokenFields(
        cached=("/cachedContentTokenCount", "/total_cached_tokens"),
        reasoning=("/thoughtsTokenCount", "/total_thought_tokens"),
        tool_input=("/toolUsePromptTokenCount", "/total_tool_use_tokens"),
        by_modality={
            "input_{}_tokens": ("/promptTokensDetails", "/input_tokens_by_modality"),
            "output_{}_tokens": ("/candidatesTokensDetails", "/responseTokensDetails", "/output_tokens_by_modality"),
            "cache_{}_read_tokens": ("/cacheTokensDetails", "/cached_tokens_by_modality"),
        },
        terms={"service_tier": ("/serviceTier", "/trafficType")},
    ),
    request=RequestFields(
        output_limit=("/generationConfig/maxOutputTokens", "/generation_config/max_output_tokens"),
        stop_sequences=("/generationConfig/stopSequences",),
        choice_count=("/generationConfig/candidateCount",),
        answer_schema=("/generationConfig/responseJsonSchema", "/generationConfig/responseSchema"),
        answer_format=("/generationConfig/responseMimeType",),
        tool_choice=("/toolConfig/functionCallingConfig",),
        output_media=("/generationConfig/responseModalities",),
    ),
    stored_settings=("cachedContent", "cached_content", "agent"),
    finish_reasons={
        FINISHED: ("stop", "completed"),
        OUTPUT_LIMIT: ("max_tokens",),
        OUT_OF_BUDGET: ("budget_exceeded", "too_many_tool_calls"),
        FILTERED: ("safety", "image_safety"),
        CLASSIFIED_UNSAFE: ("escalation", "jailbreak"),
        GUARDRAIL: ("model_armor", "blocklist"),
        MALFORMED_CALL: ("malformed_function_call",),
        MALFORMED_OUTPUT: ("malformed_response",),
        FAILED: ("other",),
        FinishMeaning("filter", "the content is prohibited"): ("prohibited_content", "image_prohibited_content"),
        FinishMeaning("filter", "it resembled a published source"): ("recitation", "image_recitation"),
        FinishMeaning("filter", "it seemed to hold personal data"): ("spii",),
        FinishMeaning("filter", "its language is not supported"): ("language",),
        FinishMeaning("failure", "the model called a tool that the request does not offer"): ("unexpected_tool_call",),
        FinishMeaning("failure", "the request lacks a thought signature"): ("missing_thought_signature",),
        FinishMeaning("failure", "no image was made"): ("no_image", "image_other"),
        FinishMeaning("failure", "the account is restricted"): ("pup_limited_disabled",),
        # The rest are the Live API's.
        WAITS_FOR_USER: ("need_more_input",),
        FinishMeaning("filter", "the user's input was blocked"): (
            *("prohibited_input_content", "image_prohibited_input_content", "input_other", "input_ip_prohibited"),
            *("input_text_contain_prominent_person_prohibited", "input_text_ncii_prohibited", "input_image_celebrity"),
            *("input_image_photo_realistic_child_prohibited", "unsafe_prompt_for_image_generation"),
        ),
        FinishMeaning("filter", "what the model made was blocked"): (
            *("generated_content_safety", "generated_content_prohibited", "generated_content_blocklist"),
            *("generated_audio_safety", "generated_video_safety", "generated_image_safety", "generated_other"),
            *("generated_image_prohibited", "generated_image_celebrity", "generated_image_identifiable_people"),
            *("generated_image_prominent_people_detected_by_rewriter", "generated_image_minors"),
            "output_image_ip_prohibited",
        ),
        FinishMeaning("stopped", "the model chose not to answer"): ("response_rejected",),
        GAVE_UP: ("max_regeneration_reached",),
    },
    models=(
        ModelFamily(name="gemini", is_proprietary=True, call_markup=("```tool_code",)),
        ModelFamily(
            name="gemma",
            control_markup=(
                r"<\|(?:turn|channel)>",
                r"<(?:turn|channel)\|>",
                "<(?:start|end)_of_turn>",
                r"<(?:eos|bos|pad|unk|ctrl\d{1,3}|unused\d{1,4}|0x[0-9A-F]{2})>",
            ),
        ),
    ),
)

CODE_ASSIST = Vendor(
    name="gcp.gemini",
    hosts=("cloudcode-pa.googleapis.com",),
    url_variable_words=("CODE_ASSIST",),
    housekeeping=(r"cloudcode-pa\.googleapis\.com/(?!.*[gG]enerateContent)",),
)

VERTEX_AI = Vendor(
    name="gcp.vertex_ai",
    label_fields=("labels",),
    hosts=("aiplatform.googleapis.com", "*-aiplatform.googleapis.com", "aiplatform.*.rep.googleapis.com"),
    url_variable_words=("VERTEX",),
    needs_own_url=True,
)

VENDORS = (GEMINI, CODE_ASSIST, VERTEX_AI)
