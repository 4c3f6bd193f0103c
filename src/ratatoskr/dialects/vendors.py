"""What is known of vendors whichever dialect they are reached in, since gateways serve any model behind any API."""

import re
from contextlib import suppress
from urllib.parse import unquote

from ratatoskr.core.jsontext import JsonObject, as_object, as_text
from ratatoskr.core.records import Headers, header_value

# The members of an event that have a type of their own.
TYPED_MEMBERS = ("delta", "content_block", "item", "part", "result")
# The response headers that name the caller's account.
ACCOUNT_HEADERS = ("openai-organization", "openai-project", "anthropic-organization-id")
# The response headers that a client must send back while the model uses tools.
ECHOED_HEADERS = ("x-codex-turn-state",)

_CONVERSATION_HEADER = re.compile(r"(?i)(session|conv|conversation|thread)[-_]?(id|affinity)$")
_RESUMING_URL = re.compile(r"/(?:responses|interactions)/([^/?]+)\?.*\b(?:starting_after|last_event_id)=")
_MODEL_IN_URL = re.compile(r"/models/([^/:?]+):|/model/([^?]+)/(?:converse|invoke)")
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens", "num_predict")
_HOLDERS = ("options", "generationConfig", "generation_config", "inferenceConfig")
# Each setting's type, and its names in requests.
_SETTINGS: dict[str, tuple[type, tuple[str, ...]]] = {
    "max_tokens": (int, _LIMITS),
    "temperature": (float, ("temperature",)),
    "top_p": (float, ("top_p", "topP")),
    "top_k": (int, ("top_k", "topK")),
    "seed": (int, ("seed",)),
    "frequency_penalty": (float, ("frequency_penalty", "frequencyPenalty")),
    "presence_penalty": (float, ("presence_penalty", "presencePenalty")),
}


def resumed_reply(url: str) -> str:
    """The id of the stored reply that a URL takes up in the middle."""
    return found[1] if (found := _RESUMING_URL.search(url)) else ""


def filtering_server(headers: Headers) -> str:
    """The server's name, if response headers show one that holds a reply back to filter it."""
    return "Azure" if header_value(headers, "apim-request-id") or header_value(headers, "azureml-model-session") else ""


def session_of(headers: Headers) -> str:
    """The session that headers name, within which event ids are unique."""
    return header_value(headers, "mcp-session-id")


def conversation_headers(headers: Headers) -> dict[str, str]:
    """Those by which servers and gateways keep a conversation on one machine or cache."""
    return {name.lower(): value for name, value in headers if _CONVERSATION_HEADER.search(name)}


def is_a_retry(headers: Headers) -> bool:
    """Whether an SDK says that it is sending a request again."""
    return header_value(headers, "x-stainless-retry-count") not in ("", "0")


def writes_thinking_tags(model: str) -> bool:
    """Whether a model writes `<thinking>` in its answer of its own accord, as Claude does when it has tools."""
    return "claude" in model


def needs_its_reasoning(model: str) -> bool:
    """Whether a model's maker says that its thinking must be sent back while it is using tools."""
    return bool(re.search(r"claude|deepseek|kimi|minimax|glm", model, re.IGNORECASE))


def model_asked_for(url: str, parameters: JsonObject) -> str | None:
    in_url = _MODEL_IN_URL.search(url)
    return as_text(parameters.get("model")) or (unquote(in_url[1] or in_url[2]) if in_url else None)


def sampling_settings(parameters: JsonObject) -> dict[str, float]:
    """A request's limit, temperature and so on, under OpenTelemetry's names for them."""
    given = parameters | {key: value for each in _HOLDERS for key, value in as_object(parameters.get(each)).items()}
    found = {}
    for setting, (kind, names) in _SETTINGS.items():
        for value in (given[name] for name in names if type(given.get(name)) in (int, kind)):
            with suppress(OverflowError):
                found[setting] = kind(value)
    return found
