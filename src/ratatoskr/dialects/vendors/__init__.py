"""Describe each vendor in one place, and answer questions about all of them together.

Every module of this package but `description` has a tuple `VENDORS`, and is found without a list to edit. Gateways
serve any model behind any API and pass one vendor's fields on in another's, so most questions are asked of the pool of
all the descriptions, and not of the vendor at the request's host.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from importlib import import_module
from pkgutil import iter_modules
from urllib.parse import unquote

from ratatoskr.core.jsontext import JsonObject, as_object, as_text
from ratatoskr.core.records import Headers, header_value
from ratatoskr.dialects.vendors.description import Names, Vendor

_MODULES = [
    import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__) if found.name != "description"
]
VENDORS: list[Vendor] = sorted(
    (vendor for module in _MODULES for vendor in module.VENDORS), key=lambda vendor: vendor.rank
)


def pooled(names_of: Callable[[Vendor], Iterable[str]]) -> Names:
    """Return every vendor's names for one thing, in the order of the vendors' ranks and without repeats."""
    return tuple(dict.fromkeys(name for vendor in VENDORS for name in names_of(vendor)))


# `Vendor` says what each of these is.
KEY_PLACES = pooled(lambda vendor: vendor.key_places)
ACCOUNT_HEADERS = pooled(lambda vendor: vendor.account_headers)
LABELLING_FIELDS = pooled(lambda vendor: vendor.user_fields + vendor.conversation_fields + vendor.label_fields)
ECHOED_HEADERS = pooled(lambda vendor: vendor.echoed_headers)
SDK_HEADERS = pooled(lambda vendor: vendor.sdk_headers)
CHANGING_SDK_HEADER_WORDS = pooled(lambda vendor: vendor.changing_header_words)
ONE_TRY_HEADERS = pooled(lambda vendor: vendor.retry_headers + vendor.one_try_headers)
_RETRY_HEADERS = pooled(lambda vendor: vendor.retry_headers)
_FILTER_HEADERS = {header: server for vendor in VENDORS for header, server in vendor.filter_headers.items()}

_SIZE_OF_AN_OPEN_MODEL = re.compile(r"(?i)[-_:]\d{1,3}(?:\.\d)?b\b")  # as in claude-3-opus-distill-qwen-7b
_FAMILIES = [family for vendor in VENDORS for family in vendor.models]
THINKING_MARKUP = [pattern for family in _FAMILIES for pattern in family.thinking_markup]
CALL_MARKUP = [pattern for family in _FAMILIES for pattern in family.call_markup]
CONTROL_MARKUP = [pattern for family in _FAMILIES for pattern in family.control_markup]
# These looser patterns only highlight markup in an event's raw JSON, once it has been found.
RAW_THINKING_MARKUP = r"(?:<|\\u003c|◁)[\w/|:]*(?:>|\\u003e|▷)?|\[/?THINK\]"
RAW_CALL_MARKUP = r'(?:<|\\u003c)[^"\\>]*>?|\[TOOL_CALLS\]|```tool_code'
RAW_CONTROL_MARKUP = r'(?:<|\\u003c)[|｜][^"\\>]*>?|<(?:start|end)_of_turn>|</s>'
THINKING_OPENER = r"[<◁\[](?:seed:)?(?:think|thinking|thought|THINK)[>▷\]]"

# These members of an event have a type of their own.
TYPED_MEMBERS = ("delta", "content_block", "item", "part", "result")
# A server that complains of a request's whole history names one of these.
HISTORY_POINTERS = ("/input", "/messages")

_CONVERSATION_HEADER = re.compile(r"(?i)(session|conv|conversation|thread)[-_]?(id|affinity)$")
_TELEMETRY = re.compile(f"(?:{'|'.join(pooled(lambda vendor: vendor.telemetry))})/?$")
_RESUMING_URL = re.compile(r"/(?:responses|interactions)/([^/?]+)\?.*\b(?:starting_after|last_event_id)=")
_MODEL_IN_URL = re.compile(r"/models/([^/:?]+):|/model/([^?]+)/(?:converse|invoke)")
_LIMIT_PATHS = [pointer.split("/")[1:] for pointer in pooled(lambda vendor: vendor.request.output_limit)]
# The last that is present counts, so the oldest name comes first.
_LIMITS = tuple(dict.fromkeys(["max_tokens", *(path[-1] for path in _LIMIT_PATHS)]))
_HOLDERS = [path[0] for path in _LIMIT_PATHS if len(path) > 1]  # the objects that hold the other settings too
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
    """Return the id of the stored reply that a URL takes up in the middle."""
    return found[1] if (found := _RESUMING_URL.search(url)) else ""


@lru_cache(256)
def vendor_at(host: str) -> Vendor | None:
    """Find the vendor at a host. A `*` is one label, so a bucket named like a vendor's host is not taken for it."""
    for vendor in VENDORS:
        if any(pattern.count(".") == host.count(".") and fnmatchcase(host, pattern) for pattern in vendor.hosts):
            return vendor
    return None


def filtering_server(headers: Headers) -> str:
    """Return the server's name, if response headers show one that holds a reply back to filter it."""
    return next((server for header, server in _FILTER_HEADERS.items() if header_value(headers, header)), "")


def session_of(headers: Headers) -> str:
    """Return the session that headers name, within which event ids are unique."""
    return header_value(headers, "mcp-session-id")


def conversation_headers(headers: Headers) -> dict[str, str]:
    """Return the headers by which servers and gateways keep a conversation on one machine or cache."""
    return {name.lower(): value for name, value in headers if _names_a_conversation(name)}


@lru_cache(256)
def _names_a_conversation(header: str) -> bool:
    return bool(_CONVERSATION_HEADER.search(header))


def is_telemetry(path: str) -> bool:
    """Tell whether a library reports to this path in the background, whatever the program is doing at the time."""
    return bool(_TELEMETRY.search(path))


def is_a_retry(headers: Headers) -> bool:
    """Tell whether an SDK says that it is sending a request again."""
    return any(header_value(headers, name) not in ("", "0") for name in _RETRY_HEADERS)


def writes_thinking_tags(model: str) -> bool:
    """Tell whether a model writes `<thinking>` in its answer of its own accord, as Claude does when it has tools."""
    return any(family.writes_thinking_tags and family.name in model for family in _FAMILIES)


def needs_its_reasoning(model: str) -> bool:
    """Tell whether a model's maker says that its thinking must be sent back while it is using tools."""
    return any(family.needs_its_reasoning and family.name in model.lower() for family in _FAMILIES)


def reads_role(model: str, role: str) -> bool:
    """Tell whether a model's chat template knows an unusual role."""
    return any(role in family.more_roles and family.name in model.lower() for family in _FAMILIES)


def is_proprietary(model: str) -> bool:
    """Tell whether only its maker can run a model. The longest name counts, so `gpt-oss` is not taken for `gpt`."""
    if _SIZE_OF_AN_OPEN_MODEL.search(model):  # it may be named after the model that taught it
        return False
    families = [family for family in _FAMILIES if family.name in model.lower()]
    return max(families, key=lambda family: len(family.name)).is_proprietary


def smallest_cached_prompt(model: str) -> int:
    """Return the number of tokens under which a model's server caches nothing."""
    sizes = (
        size
        for family in _FAMILIES
        if family.name in model
        for pattern, size in family.smallest_cached_prompt.items()
        if re.search(pattern, model)
    )
    return next(sizes, 1024)


def model_asked_for(url: str, parameters: JsonObject) -> str | None:
    in_url = _MODEL_IN_URL.search(url)
    return as_text(parameters.get("model")) or (unquote(in_url[1] or in_url[2]) if in_url else None)


def sampling_settings(parameters: JsonObject) -> dict[str, float]:
    """Return a request's limit, temperature and so on, under OpenTelemetry's names for them."""
    given = dict(parameters)
    for holder in _HOLDERS:
        given |= as_object(parameters.get(holder))
    found = {}
    for setting, (kind, names) in _SETTINGS.items():
        for value in (given[name] for name in names if type(given.get(name)) in (int, kind)):
            with suppress(OverflowError):
                found[setting] = kind(value)
    return found
