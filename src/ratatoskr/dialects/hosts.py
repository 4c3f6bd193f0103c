"""Say how model clients are told where their server is and whom to trust, and what else they ask of its host."""

import re
from collections.abc import Collection
from functools import lru_cache
from urllib.parse import urlsplit

from ratatoskr.dialects.vendors import VENDORS, is_telemetry, pooled, vendor_at
from ratatoskr.dialects.vendors.description import Vendor

# Most of these replace the usual roots, so the file that they name must hold those too.
TRUST_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    *("CODEX_CA_CERTIFICATE", "DENO_CERT", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
)
LOCAL_SERVERS = pooled(lambda vendor: vendor.local_servers)
EXAMPLE_VARIABLE = "OPENAI_BASE_URL"

_SERVICES = "|".join(pooled(lambda vendor: vendor.url_variable_words))
_BASE_URL = re.compile(rf"(?=(?:\w*_)?(?:{_SERVICES})(?:_|$))(?:\w+_(?:URL|BASE|ENDPOINT|HOST)|AWS_ENDPOINT_URL_\w+)")
_MUST_STAY = re.compile("|".join(pooled(lambda vendor: vendor.url_variable_words if vendor.needs_own_url else ())))
# These ask a model, though they do not say in which dialect.
_MODEL_PATH = re.compile(r"(/model/.+/(converse(-stream)?|invoke(-with-response-stream)?)|/api/(chat|generate))/?$")
_HOUSEKEEPING = re.compile("|".join(pooled(lambda vendor: vendor.housekeeping)))
_TELEMETRY_HOST = re.compile("|".join(pooled(lambda vendor: vendor.telemetry_hosts)))


def host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def authority_of(url: str) -> str:
    """Return a URL's host, with its port unless that is the usual one."""
    found = re.match(r"\w+://(?:[^/?#]*@)?([^/?#]*?)(?::(?:80|443))?(?:[/?#]|$)", url)
    return found[1].lower() if found else ""


@lru_cache(64)
def vendor_serving(url: str, dialect: str) -> Vendor | None:
    """Find the vendor by its host. A server that anyone can run is known by its usual port, or by its own API."""
    port = authority_of(url).rpartition(":")[2]
    for vendor in VENDORS:
        if any(dialect == vendor.name or server.endswith(f":{port}") for server in vendor.local_servers):
            return vendor
    return vendor_at(host_of(url))


def is_base_url_variable(name: str) -> bool:
    return bool(_BASE_URL.fullmatch(name))


def may_redirect(variable: str) -> bool:
    """Tell whether the clients that read this base URL work as well with a plain one on loopback."""
    return not _MUST_STAY.search(variable)


def asks_a_model(path: str) -> bool:
    """Tell whether a POST to this path only asks for a reply, and changes nothing in the caller's account."""
    from ratatoskr.dialects.requests import path_names_an_api  # `run` imports this module, and must start quickly

    return path_names_an_api(path) or bool(_MODEL_PATH.search(path))


def is_housekeeping(method: str, host: str, path: str) -> bool:
    """Tell whether a request is for an account, telemetry or a list of models, as coding agents make beside their
    turns.
    """
    return method == "HEAD" or (method == "GET" and path.endswith("/models")) or bool(_HOUSEKEEPING.match(host + path))


def is_telemetry_host(host: str) -> bool:
    return bool(_TELEMETRY_HOST.fullmatch(host))


def is_telemetry_request(method: str, host: str, path: str) -> bool:
    return is_telemetry_host(host) or (method == "POST" and is_telemetry(path))


def status_that_ends_retries(path: str) -> int:
    """Return the error status after which the clients of this API give up.

    SDKs retry 408, 409, 429 and 5xx, and take 404 for a missing model. Claude Code 2.1 tries other models after 400,
    402, 412 and 422. Codex 0.177, which speaks only Responses, retries the others too, but not 400.
    """
    return 400 if path.rstrip("/").endswith("/responses") else 424


def missing_key_variables(hosts: Collection[str], providers: Collection[str], present: set[str]) -> list[str]:
    """Name a variable for each of these vendors that has no key, as their clients will not start without one."""
    first_of_name = {vendor.name: vendor for vendor in reversed(VENDORS)}
    unset: list[str] = []
    for vendor in filter(None, [*map(vendor_at, hosts), *map(first_of_name.get, providers)]):
        if present.isdisjoint(vendor.key_variables + vendor.signing_variables + vendor.login_variables):
            unset += vendor.signing_variables or vendor.key_variables[:1]
    return sorted(set(unset))
