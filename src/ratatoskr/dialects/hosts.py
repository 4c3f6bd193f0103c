"""The model vendors' own hosts, and the variables that hold their keys."""

import re
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from msgspec import Struct


class Vendor(Struct, frozen=True):
    name: str  # OpenTelemetry's `gen_ai.provider.name`, where it lists one
    hosts: tuple[str, ...]  # each may hold `*`
    key_variables: tuple[str, ...] = ()


# A key goes only to a host that the vendor alone runs, so Azure's, which its customers name, have no variable.
VENDORS = (
    Vendor("openai", ("api.openai.com", "*.api.openai.com"), ("OPENAI_API_KEY",)),
    Vendor("openai", ("chatgpt.com",)),
    Vendor("anthropic", ("api.anthropic.com",), ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")),
    Vendor("gcp.gemini", ("generativelanguage.googleapis.com",), ("GEMINI_API_KEY", "GOOGLE_API_KEY")),
    Vendor("gcp.gemini", ("cloudcode-pa.googleapis.com",)),
    Vendor("gcp.vertex_ai", ("aiplatform.googleapis.com", "*-aiplatform.googleapis.com")),
    Vendor("azure.ai.openai", ("*.openai.azure.com", "*.cognitiveservices.azure.com")),
    Vendor("azure.ai.inference", ("*.services.ai.azure.com", "*.inference.ai.azure.com")),
    Vendor("aws.bedrock", ("bedrock-runtime.*.amazonaws.com", "bedrock-runtime-fips.*.amazonaws.com")),
    Vendor("aws.bedrock", ("bedrock-mantle.*.api.aws",)),
    Vendor("mistral_ai", ("api.mistral.ai", "codestral.mistral.ai"), ("MISTRAL_API_KEY",)),
    Vendor("cohere", ("api.cohere.com", "api.cohere.ai"), ("CO_API_KEY", "COHERE_API_KEY")),
    Vendor("deepseek", ("api.deepseek.com",), ("DEEPSEEK_API_KEY",)),
    Vendor("groq", ("api.groq.com",), ("GROQ_API_KEY",)),
    Vendor("x_ai", ("api.x.ai",), ("XAI_API_KEY",)),
    Vendor("perplexity", ("api.perplexity.ai",), ("PERPLEXITY_API_KEY",)),
    Vendor("openrouter", ("openrouter.ai",), ("OPENROUTER_API_KEY",)),
    Vendor("together", ("api.together.xyz", "api.together.ai"), ("TOGETHER_API_KEY",)),
    Vendor("fireworks", ("api.fireworks.ai",), ("FIREWORKS_API_KEY",)),
    Vendor("cerebras", ("api.cerebras.ai",), ("CEREBRAS_API_KEY",)),
    Vendor("moonshot_ai", ("api.moonshot.ai", "api.moonshot.cn"), ("MOONSHOT_API_KEY",)),
    Vendor("z_ai", ("api.z.ai", "open.bigmodel.cn"), ("ZAI_API_KEY",)),
    Vendor("alibaba", ("dashscope.aliyuncs.com", "dashscope-intl.aliyuncs.com"), ("DASHSCOPE_API_KEY",)),
    Vendor("nvidia", ("integrate.api.nvidia.com",), ("NVIDIA_API_KEY",)),
    Vendor("hugging_face", ("router.huggingface.co",), ("HF_TOKEN",)),
    Vendor("github", ("api.githubcopilot.com", "api.*.githubcopilot.com", "models.github.ai")),
    Vendor("vercel", ("ai-gateway.vercel.sh",), ("AI_GATEWAY_API_KEY",)),
    Vendor("ollama", ("ollama.com",), ("OLLAMA_API_KEY",)),
)
KEY_PLACES = ("authorization", "x-api-key", "api-key", "x-goog-api-key", "key")  # headers, and a query parameter


def host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def authority_of(url: str) -> str:
    """A URL's host, with its port unless that is the usual one."""
    found = re.match(r"\w+://(?:[^/?#]*@)?([^/?#]*?)(?::(?:80|443))?(?:[/?#]|$)", url)
    return found[1].lower() if found else ""


def vendor_at(host: str) -> Vendor | None:
    """A `*` stands for one label, so that a bucket named like a vendor's host is not taken for it."""
    for vendor in VENDORS:
        if any(each.count(".") == host.count(".") and fnmatchcase(host, each) for each in vendor.hosts):
            return vendor
    return None
