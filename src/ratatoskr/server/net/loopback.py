"""Every server of ours answers only its own machine, so a web page cannot reach it by DNS rebinding."""

from collections.abc import Collection
from ipaddress import ip_address
from urllib.parse import urlsplit

HOST = "127.0.0.1"


def is_loopback(hostname: str) -> bool:
    try:
        return ip_address(hostname).is_loopback
    except ValueError:
        return hostname.rstrip(".").lower() == "localhost"


def is_on_this_machine(hostname: str) -> bool:
    return is_loopback(hostname) or hostname in ("0.0.0.0", "::")


def refusal(host: str, origin: str, allowed: Collection[str] = ()) -> str | None:
    """Why a request with these `Host` and `Origin` headers is refused, or None. An absent header is empty."""
    for header, value, url in (("Host", host, f"//{host}"), ("Origin", origin, origin)):
        try:
            hostname = urlsplit(url).hostname or value
        except ValueError:
            hostname = value
        if value and not is_loopback(hostname) and hostname not in map(str.lower, allowed) and "*" not in allowed:
            return f"{header} {value} is not loopback; to allow it, pass --allow-host {hostname}"
    return None


def reachable(bind: str) -> str:
    """The address at which this machine reaches a server bound to `bind`."""
    return {"0.0.0.0": HOST, "::": "::1"}.get(bind, bind)


def http_url(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"
