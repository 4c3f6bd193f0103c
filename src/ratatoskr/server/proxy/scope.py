"""Which hosts a run records, and the variables that lead its command to the proxy."""

import os
import re
import secrets
import ssl
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import urlsplit

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.dialects.hosts import LOCAL_SERVERS, TRUST_VARIABLES, is_base_url_variable, may_redirect
from ratatoskr.dialects.vendors import VENDORS, vendor_at
from ratatoskr.server.net.dialing import Address, basic_login, split_url, trusting

_USER = "ratatoskr"
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_HOST_NAME = re.compile(r"(?:\*\.(?=.+\.))?[\w.:-]+", re.ASCII)


class Scope:
    """The hosts that a run records: the vendors', those in base-URL variables, and `hosts`, the values of `--host`.

    Without `redirects`, base-URL variables keep their values.
    """

    def __init__(self, hosts: Iterable[str] = (), cacert: Path | None = None, *, redirects: bool = True) -> None:
        self.secret = secrets.token_hex(16)  # only the command and its children know it
        self.login = basic_login(_USER, self.secret)
        self.origins: list[str] = []  # to which the redirected variables pointed
        self._redirected: dict[str, str] = {}
        self._hosts = [_host_and_port(host) for host in (*hosts, *LOCAL_SERVERS)]
        self._cacert = cacert
        if cacert:
            trusting(cacert)  # a bad file must fail before anything runs
        for name, value in sorted(os.environ.items()):
            if is_base_url_variable(name):
                with suppress(RatatoskrError):
                    self._add_base_url(name, value.strip(), redirects)

    @property
    def names(self) -> list[str]:
        return [*(host for vendor in VENDORS for host in vendor.hosts), *(host for host, _ in self._hosts)]

    def add_url(self, url: str) -> None:
        """Record this URL's host too, if it has one."""
        with suppress(RatatoskrError):
            if (address := split_url(re.sub("^ws", "http", url), "the URL")[1]) not in self._hosts:
                self._hosts.append(address)

    def records(self, address: Address) -> bool:
        host, port = address
        return bool(vendor_at(host)) or any(fnmatchcase(host, name) and at in (None, port) for name, at in self._hosts)

    def roots(self) -> bytes:
        """The certificates that the command would have trusted, and those of `--cacert`. Never a key beside them."""
        files = [os.environ.get(name) for name in TRUST_VARIABLES]
        found: list[bytes] = []
        usual = ssl.get_default_verify_paths().cafile or _bundled()
        for file in dict.fromkeys(filter(None, [usual, *files, self._cacert])):
            with suppress(OSError):
                found += _CERTIFICATE.findall(Path(file).read_bytes())
        return b"".join(certificate + b"\n" for certificate in dict.fromkeys(found))

    def variables(self, proxy: Address, bundle: Path) -> dict[str, str | None]:
        """What to set for the command, and with None to unset. The proxy itself keeps to `NO_PROXY`."""
        url = f"http://{_USER}:{self.secret}@{proxy}"
        return {
            **{spelling: url for name in _PROXY_VARIABLES for spelling in (name, name.lower())},
            **dict.fromkeys(("NO_PROXY", "no_proxy")),
            "NODE_USE_ENV_PROXY": "1",
            **dict.fromkeys(TRUST_VARIABLES, str(bundle)),
            **{name: value.replace("PROXY", str(proxy), 1) for name, value in self._redirected.items()},
        }

    def _add_base_url(self, name: str, value: str, redirects: bool) -> None:
        if "://" not in value:
            self._hosts.append(_host_and_port(value))
        else:
            parts, address = split_url(re.sub("^ws", "http", value), name)
            self._hosts.append(address)
            if redirects and may_redirect(name) and "@" not in parts.netloc:
                scheme, rest = "ws" if value.startswith("ws") else "http", value.partition(parts.netloc)[2]
                self._redirected[name] = f"{scheme}://PROXY/{self.secret}/{len(self.origins)}{rest}"
                self.origins.append(f"{parts.scheme}://{address}")


def _host_and_port(given: str) -> tuple[str, int | None]:
    with suppress(ValueError):
        parts = urlsplit(given if "://" in given else f"//{given}")
        if _HOST_NAME.fullmatch(host := (parts.hostname or "").encode("idna").decode()):
            return host, parts.port
    raise RatatoskrError(
        "--host takes a host with or without a port, such as llm.example.com, *.example.com or [::1]:80"
    )


def _bundled() -> str:
    import certifi

    return certifi.where()
