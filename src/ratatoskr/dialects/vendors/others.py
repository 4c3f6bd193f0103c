"""These services, servers and SDKs mostly copy OpenAI's API, so each is described only by what it adds."""

from ratatoskr.dialects.vendors.description import (
    CALLED_A_TOOL,
    CANCELLED,
    CLASSIFIED_UNSAFE,
    CONTEXT_FULL,
    FAILED,
    FILTERED,
    FINISHED,
    GAVE_UP,
    OUT_OF_TIME,
    TO_BE_CONTINUED,
    WAITS_FOR_USER,
    ModelFamily,
    RequestFields,
    TokenFields,
    Vendor,
)

HOSTED = (
    Vendor(
        name="deepseek",
        hosts=("api.deepseek.com",),
        url_variable_words=("DEEPSEEK",),
        key_variables=("DEEPSEEK_API_KEY",),
        tokens=TokenFields(cached=("/prompt_cache_hit_tokens",)),
        finish_reasons={GAVE_UP: ("insufficient_system_resource",)},
        models=(ModelFamily(name="deepseek", needs_its_reasoning=True, call_markup=("<｜tool▁call", "<｜｜?DSML｜")),),
    ),
    Vendor(
        name="moonshot_ai",
        hosts=("api.moonshot.ai", "api.moonshot.cn"),
        url_variable_words=("MOONSHOT",),
        key_variables=("MOONSHOT_API_KEY",),
        tokens=TokenFields(cached=("/cached_tokens",)),
        models=(
            ModelFamily(
                name="kimi", needs_its_reasoning=True, thinking_markup=("◁/?think▷",), call_markup=(r"<\|tool_call",)
            ),
        ),
    ),
    Vendor(
        name="mistral_ai",
        hosts=("api.mistral.ai", "codestral.mistral.ai"),
        url_variable_words=("MISTRAL",),
        key_variables=("MISTRAL_API_KEY",),
        tokens=TokenFields(cached=("/num_cached_tokens",)),
        finish_reasons={CONTEXT_FULL: ("model_length",), FAILED: ("error",)},
        models=(
            ModelFamily(
                name="mistral",
                thinking_markup=(r"\[/?THINK\]",),
                call_markup=(r"\[TOOL_CALLS\] ?[\[{]", r"\[TOOL_CALLS\]\w"),
                control_markup=(r"\[/?INST\]",),
            ),
        ),
    ),
    Vendor(
        name="cohere",
        hosts=("api.cohere.com", "api.cohere.ai"),
        url_variable_words=("COHERE", "CO_API"),
        key_variables=("CO_API_KEY", "COHERE_API_KEY"),
        url_variables=("CO_API_URL",),
        finish_reasons={
            FINISHED: ("complete",),
            CALLED_A_TOOL: ("tool_call",),
            CONTEXT_FULL: ("error_limit",),
            OUT_OF_TIME: ("timeout",),
            CLASSIFIED_UNSAFE: ("error_toxic",),
        },
    ),
    Vendor(name="groq", hosts=("api.groq.com",), url_variable_words=("GROQ",), key_variables=("GROQ_API_KEY",)),
    Vendor(
        name="x_ai",
        hosts=("api.x.ai",),
        url_variable_words=("XAI",),
        key_variables=("XAI_API_KEY",),
        tokens=TokenFields(cost={"/cost_in_usd_ticks": 1e-10}),
        models=(ModelFamily(name="grok", is_proprietary=True),),
    ),
    Vendor(
        name="perplexity",
        hosts=("api.perplexity.ai",),
        key_variables=("PERPLEXITY_API_KEY",),
        tokens=TokenFields(cost={"/cost/total_cost": 1}),
    ),
    Vendor(
        name="openrouter",
        hosts=("openrouter.ai",),
        url_variable_words=("OPENROUTER",),
        key_variables=("OPENROUTER_API_KEY",),
        tokens=TokenFields(cost={"/cost": 1}),
        request=RequestFields(server_trimming=("/transforms",)),
        conversation_fields=("session_id",),
    ),
    Vendor(
        name="together",
        hosts=("api.together.xyz", "api.together.ai"),
        url_variable_words=("TOGETHER",),
        key_variables=("TOGETHER_API_KEY",),
        finish_reasons={FINISHED: ("eos",)},
    ),
    Vendor(
        name="fireworks",
        hosts=("api.fireworks.ai",),
        url_variable_words=("FIREWORKS",),
        key_variables=("FIREWORKS_API_KEY",),
    ),
    Vendor(
        name="cerebras",
        hosts=("api.cerebras.ai",),
        url_variable_words=("CEREBRAS",),
        key_variables=("CEREBRAS_API_KEY",),
    ),
    Vendor(
        name="z_ai",
        hosts=("api.z.ai", "open.bigmodel.cn"),
        key_variables=("ZAI_API_KEY",),
        finish_reasons={FILTERED: ("sensitive",), GAVE_UP: ("network_error",)},
        models=(ModelFamily(name="glm", needs_its_reasoning=True),),
    ),
    Vendor(
        name="alibaba",
        hosts=("dashscope.aliyuncs.com", "dashscope-intl.aliyuncs.com"),
        url_variable_words=("DASHSCOPE",),
        key_variables=("DASHSCOPE_API_KEY",),
    ),
    Vendor(name="nvidia", hosts=("integrate.api.nvidia.com",), key_variables=("NVIDIA_API_KEY",)),
    Vendor(
        name="hugging_face",
        hosts=("router.huggingface.co",),
        key_variables=("HF_TOKEN",),
        finish_reasons={FINISHED: ("eos_token",)},
    ),
    Vendor(name="github", hosts=("api.githubcopilot.com", "api.*.githubcopilot.com", "models.github.ai")),
    Vendor(
        name="vercel",
        hosts=("ai-gateway.vercel.sh",),
        url_variable_words=("AI_GATEWAY",),
        key_variables=("AI_GATEWAY_API_KEY",),
        tokens=TokenFields(
            cached=("/cachedInputTokens", "/inputTokenDetails/cacheReadTokens"),
            cache_write=("/inputTokenDetails/cacheWriteTokens",),
            reasoning=("/reasoningTokens",),
            total=("/totalTokens",),
        ),
    ),
)

LOCAL_SERVERS = (
    Vendor(
        name="ollama",
        hosts=("ollama.com",),
        local_servers=("localhost:11434", "127.0.0.1:11434"),
        url_variable_words=("OLLAMA",),
        key_variables=("OLLAMA_API_KEY",),
        url_variables=("OLLAMA_HOST",),
        ignored_settings={
            "openai-chat": ("/options/num_ctx", "/num_ctx", "/options/temperature", "/options/num_predict"),
            "ollama": (
                *("/num_ctx", "/num_predict", "/temperature", "/top_p", "/seed", "/stop"),  # these belong in `options`
                *("/max_tokens", "/options/max_tokens", "/response_format", "/tool_choice"),
            ),
        },
        drops_other_roles=True,
        tokens=TokenFields(cached=("/prompt_eval_cached_count",)),
        request=RequestFields(
            output_limit=("/options/num_predict",),
            context_limit=("/options/num_ctx",),
            stop_sequences=("/options/stop",),
            answer_schema=("/format",),
            answer_format=("/format",),
        ),
    ),
    Vendor(name="llama.cpp", url_variable_words=("LLAMA",), tokens=TokenFields(cached=("/cache_n",))),
    Vendor(name="litellm", cost_headers=("x-litellm-response-cost",)),
    Vendor(name="lm_studio", url_variable_words=("LM_?STUDIO",)),
    Vendor(name="vllm", request=RequestFields(answer_schema=("/guided_json",)), finish_reasons={GAVE_UP: ("abort",)}),
    Vendor(name="sglang", tokens=TokenFields(reasoning=("/reasoning_tokens",))),
)

MODEL_MAKERS = (
    Vendor(
        name="meta", models=(ModelFamily(name="llama", call_markup=(r"<function=[\w.-]{1,64}>", r"<\|python_tag\|>")),)
    ),
    Vendor(name="minimax", models=(ModelFamily(name="minimax", needs_its_reasoning=True),)),
)

AGENT_LIBRARIES = (
    Vendor(
        name="langchain",
        tokens=TokenFields(
            cached=("/input_token_details/cache_read",),
            cache_write=("/input_token_details/cache_creation",),
            reasoning=("/output_token_details/reasoning",),
        ),
    ),
    Vendor(
        name="a2a",
        finish_reasons={
            CANCELLED: ("canceled",),
            FAILED: ("rejected",),
            WAITS_FOR_USER: ("input_required", "auth_required"),
        },
    ),
    Vendor(name="ag-ui", finish_reasons={FINISHED: ("success",), WAITS_FOR_USER: ("interrupt",)}),
)

OBSERVERS = (
    Vendor(name="opentelemetry", telemetry=("/v1/(?:traces|metrics|logs)",)),
    Vendor(name="openai_agents", telemetry=("/v1/traces/ingest",)),
    Vendor(
        name="langsmith",
        telemetry=("/runs/(?:batch|multipart)",),
        housekeeping=(r"(?:\w+\.)?api\.smith\.langchain\.com/info$",),
    ),
    Vendor(name="langfuse", telemetry=("/api/public/ingestion",)),
    Vendor(name="sentry", telemetry=(r"/api/\d+/envelope",), telemetry_hosts=(r".+\.ingest\.(?:\w+\.)?sentry\.io",)),
    Vendor(name="posthog", telemetry_hosts=(r"(?:us|eu)\.i\.posthog\.com",)),
    Vendor(name="datadog", telemetry_hosts=(r"http-intake\.logs\.(?:\w+\.)?datadoghq\.(?:com|eu)",)),
    Vendor(name="statsig", telemetry_hosts=(r"statsig\.anthropic\.com", r"ab\.chatgpt\.com")),
    Vendor(name="crewai", telemetry_hosts=(r"telemetry\.crewai\.com",)),
    Vendor(name="clearcut", telemetry_hosts=(r"play\.googleapis\.com",)),  # Gemini CLI reports there
)

# These words and this markup belong to no one vendor.
COMMON = Vendor(
    name="common",
    url_variable_words=(r"\w*LLM", "MODEL_BASE", "MODEL_API"),
    finish_reasons={
        FINISHED: ("finished",),
        TO_BE_CONTINUED: ("continuation", "requires_continuation"),
        WAITS_FOR_USER: ("idle",),
    },
    models=(
        ModelFamily(
            name="",
            thinking_markup=("</?(?:seed:)?(?:think|thinking|thought)>", r"<\|begin_of_thought\|>"),
            call_markup=(
                r"<(?:\w{1,12}:)?(?:tool_calls?|function_calls?|tool_use|tool_code|TOOLCALL)>(?:\s{0,16}[{<\[]|\n?\w)",
            ),
            control_markup=(
                r"<[|｜](?!channel\||tool_call|tool▁call|DSML)[\w▁]{2,32}[|｜]>",
                "Ġ[a-z]{1,16}Ġ[a-z]{1,16}Ġ",  # a tokeniser's sign for a space
                "▁[a-z]{1,16}▁[a-z]{1,16}▁",
            ),
        ),
    ),
)

VENDORS = (*HOSTED, *LOCAL_SERVERS, *MODEL_MAKERS, *AGENT_LIBRARIES, *OBSERVERS, COMMON)
