"""The model vendors' own hosts, and the variables that hold their keys."""

import re
from urllib.parse import urlsplit


def host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def authority_of(url: str) -> str:
    """Return a URL's host, with its port unless that is the usual one."""
    found = re.match(r"\w+://(?:[^/?#]*@)?([^/?#]*?)(?::(?:80|443))?(?:[/?#]|$)", url)
    return found[1].lower() if found else ""
