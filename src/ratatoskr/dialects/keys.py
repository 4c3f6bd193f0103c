"""Say which key from the environment may be sent to a URL.

A vendor's key goes only where the vendor's own SDK would send it: to the vendor's host, or to the URL in the vendor's
base-URL variable. For example, `OPENAI_API_KEY` goes to https://api.openai.com and to `$OPENAI_BASE_URL`. Any other
server gets `API_KEY`.
"""

import os
from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import unquote, urlsplit

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.dialects.vendors import VENDORS, vendor_at
from ratatoskr.dialects.vendors.description import Vendor

ANY_SERVERS_KEY = "API_KEY"
_PORTS = {"http": 80, "https": 443}


def key_variables_for(url: str, provider: str = "", place: str = "") -> list[str]:
    """Return the variables whose key may be sent to `url`, the likeliest first.

    Several vendors' variables may name one gateway. Then `provider`, the vendor of the request's dialect, comes first.
    `place` is the header in which the key will go.
    """
    vendors = sorted(vendors_for(url), key=lambda vendor: vendor.name != provider)
    names = []
    for vendor in vendors:
        bearer = vendor.bearer_variables if place.lower() == "authorization" else ()
        names += [*bearer, *vendor.key_variables]
    return list(dict.fromkeys(names if vendor_running(url) else [*names, ANY_SERVERS_KEY]))


def first_set(variables: list[str]) -> str | None:
    return next((name for name in variables if key_in(name)), None)


def key_in(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key.isprintable():
        raise RatatoskrError(
            f"${variable} holds a line break or another control character; set it again, to the key alone"
        )
    return key


def vendors_for(url: str) -> list[Vendor]:
    """Return the vendors whose own SDKs would send their key to `url`."""
    owner = vendor_running(url)
    named = (vendor for vendor in VENDORS if vendor is not owner and _is_named_for(vendor, url))
    return [owner, *named] if owner else list(named)


def vendor_running(url: str) -> Vendor | None:
    """Return the vendor that takes a key and is sure to be the one who answers at `url`."""
    scheme, host, port, _ = _parts(url)
    vendor = vendor_at(host)
    if vendor is None or not vendor.key_variables or (scheme, port) != ("https", 443):
        return None
    return None if any(fnmatchcase(host, pattern) for pattern in vendor.customers_hosts) else vendor


def key_in_place_of_signature(url: str, authorization: str) -> tuple[str, str] | None:
    """If a request was signed, return the header that takes a key instead, and the words that go before the key."""
    signer = next((vendor for vendor in vendors_for(url) if vendor.signing_variables), None)
    if signer is None or authorization.lower().startswith("bearer "):
        return None
    place = signer.key_places[0]
    return place, "Bearer " if place == "authorization" else ""


def _is_named_for(vendor: Vendor, url: str) -> bool:
    return any(_is_under(url, os.environ.get(name, "").strip()) for name in vendor.base_url_variables)


def _is_under(url: str, base: str) -> bool:
    """The path counts too, because a shared gateway gives each of its customers a path."""
    *server, path = _parts(url)
    *base_server, base_path = _parts(base if "://" in base else f"http://{base}")
    if not base or server != base_server or ".." in unquote(path).split("/"):
        return False
    return f"{path}/".startswith(f"{base_path.rstrip('/')}/")


def _parts(url: str) -> tuple[str, str, int | None, str]:
    """Return the scheme, host, port and path. They are empty if the URL is not valid."""
    with suppress(ValueError):
        parts = urlsplit(url)
        return parts.scheme, parts.hostname or "", parts.port or _PORTS.get(parts.scheme), parts.path
    return "", "", None, ""
