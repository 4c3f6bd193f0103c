"""How model clients are told where their server is and whom to trust, and what else they ask of a vendor's host."""

import os
import re
from collections.abc import Collection

from ratatoskr.dialects.hosts import VENDORS, vendor_at

# Most of these replace the usual roots, so the file that they name must hold those too.
TRUST_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    *("CODEX_CA_CERTIFICATE", "DENO_CERT", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
)
LOCAL_SERVERS = ("localhost:11434", "127.0.0.1:11434")  # where Ollama's clients go unless they are told otherwise
EXAMPLE_VARIABLE = "OPENAI_BASE_URL"

_AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_SERVICES = (
    "OPENAI|ANTHROPIC|CLAUDE|GEMINI|VERTEX|CODE_ASSIST|BEDROCK|AZURE_AI|AZURE_API|OLLAMA|MISTRAL|COHERE|CO_API|DEEPSEEK|"
    "GROQ|XAI|OPENROUTER|TOGETHER|FIREWORKS|CEREBRAS|MOONSHOT|DASHSCOPE|LM_?STUDIO|LLAMA|\\w*LLM|"
    "MODEL_BASE|MODEL_API|AI_GATEWAY"
)
_BASE_URL = re.compile(rf"(?=(?:\w*_)?(?:{_SERVICES})(?:_|$))(?:\w+_(?:URL|BASE|ENDPOINT|HOST)|AWS_ENDPOINT_URL_\w+)")
# SigV4 signs the host, and Gemini Live's client insists on TLS.
_MUST_STAY = re.compile("BEDROCK|GEMINI|VERTEX")
_HOUSEKEEPING = re.compile(
    r"api\.anthropic\.com/(?!v1/(?:messages|complete|chat/))"
    r"|chatgpt\.com/(?!.*/(?:responses|realtime))"
    r"|cloudcode-pa\.googleapis\.com/(?!.*[gG]enerateContent)"
)


def is_base_url_variable(name: str) -> bool:
    return bool(_BASE_URL.fullmatch(name))


def may_redirect(variable: str) -> bool:
    """Whether the clients that read this base URL work as well with a plain one on loopback."""
    return not _MUST_STAY.search(variable)


def is_housekeeping(method: str, host: str, path: str) -> bool:
    """Whether a request is for an account, telemetry or a list of models, as coding agents make beside their turns."""
    return method == "HEAD" or (method == "GET" and path.endswith("/models")) or bool(_HOUSEKEEPING.match(host + path))


def stand_in_keys(hosts: Collection[str], providers: Collection[str]) -> dict[str, str]:
    """Made-up keys for those of these vendors that have none, as their clients will not start without one."""
    vendors = {*map(vendor_at, hosts), *(vendor for vendor in VENDORS if vendor.name in providers)}
    unset = [
        v.key_variables[0] for v in vendors if v and v.key_variables and os.environ.keys().isdisjoint(v.key_variables)
    ]
    if any(v and v.name == "aws.bedrock" for v in vendors) and os.environ.keys().isdisjoint(
        ("AWS_PROFILE", *_AWS_KEYS)
    ):
        unset += _AWS_KEYS
    return dict.fromkeys(unset, "not-a-real-key")
