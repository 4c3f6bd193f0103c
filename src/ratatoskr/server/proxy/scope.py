"""What a run knows of each host, and the variables that lead its command to the proxy."""

import copy
import os
import re
import secrets
import ssl
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import urlsplit

import certifi

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.dialects.hosts import LOCAL_SERVERS, TRUST_VARIABLES, is_base_url_variable, may_redirect
from ratatoskr.dialects.vendors import vendor_at
from ratatoskr.server.net.dialing import Address, basic_login, split_url, trusting
from ratatoskr.server.net.loopback import is_on_this_machine

_USER = "ratatoskr"
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy")
LEADING_TO_THE_PROXY = (*_PROXY_VARIABLES, *TRUST_VARIABLES)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_HOST_NAME = re.compile(r"\*|(?:\*\.)?[\w.:-]+", re.ASCII)


class Hosts:
    """The hosts that an option names. This machine is one host, by whichever of its names."""

    def __init__(self, given: Iterable[str] = (), option: str = "") -> None:
        self._hosts = [_host_and_port(host, option) for host in given]

    @classmethod
    def of_those_valid(cls, given: Iterable[str]) -> "Hosts":
        hosts = cls()
        for host in given:
            with suppress(RatatoskrError):
                hosts._hosts.append(_host_and_port(host))
        return hosts

    def __bool__(self) -> bool:
        return bool(self._hosts)

    def __contains__(self, address: Address) -> bool:
        names = ("localhost", "127.0.0.1", "::1") if is_on_this_machine(address.host) else ()
        return any(_is_among(Address(name, address.port), self._hosts) for name in (address.host, *names))


class Scope:
    """Models' hosts are the vendors', those in base-URL variables, and `hosts`. Any other host is a tool's.

    `hosts`, `opened` and `passed` are the values of `--host`, `--open` and `--pass`. Without `redirects`, base-URL
    variables keep their values. Without `probes`, the command's Python or Node is left alone.
    """

    def __init__(
        self,
        hosts: Iterable[str] = (),
        cacert: Path | None = None,
        *,
        redirects: bool = True,
        probes: bool = True,
        opened: Iterable[str] = (),
        passed: Iterable[str] = (),
    ) -> None:
        self.secret = secrets.token_hex(16)  # only the command and its children know it
        self.login = basic_login(_USER, self.secret)
        self.probes = probes
        self.is_sealed = False  # in a rerun, the probe brings every connection to the proxy
        self._redirects = redirects
        self._hosts = [_host_and_port(host) for host in (*hosts, *LOCAL_SERVERS)]
        self._opened = [_host_and_port(host, "--open") for host in opened]
        self._passed = [_host_and_port(host, "--pass") for host in passed]
        self._cacert = cacert
        if cacert:
            trusting(cacert)  # a bad file must fail before anything runs
        self._use_environment({})

    def for_a_rerun(self, changes: Mapping[str, str | None]) -> "Scope":
        """A copy in which the command has these variables too. Those that are None are unset."""
        scope = copy.copy(self)
        scope.is_sealed = True
        scope._use_environment(changes)
        return scope

    def _use_environment(self, changes: Mapping[str, str | None]) -> None:
        self._changes = changes
        # This is the command's environment, before the run adds its own variables.
        self.environment = {name: value for name, value in {**os.environ, **changes}.items() if value is not None}
        self.origins: list[str] = []  # to which the redirected variables pointed
        self._redirected: dict[str, str] = {}
        self._base_url_hosts: list[tuple[str, int | None]] = []
        for name, value in sorted(self.environment.items()):
            if is_base_url_variable(name):
                with suppress(RatatoskrError):
                    self._add_base_url(name, value.strip())

    def add_model(self, address: Address) -> None:
        if address not in self._hosts:
            self._hosts.append(address)

    def add_passed(self, host: str) -> None:
        with suppress(RatatoskrError):
            self._passed.append(_host_and_port(host))

    def is_model(self, address: Address) -> bool:
        return bool(vendor_at(address.host)) or _is_among(address, self._hosts + self._base_url_hosts)

    def is_named(self, address: Address) -> bool:
        """Whether the user expects this host's traffic to be read, whoever the client is."""
        return self.is_model(address) or _is_among(address, self._opened)

    def is_passed(self, address: Address) -> bool:
        return _is_among(address, self._passed)

    def roots(self) -> bytes:
        """The certificates that the command might have trusted, and those of `--cacert`. Never a key beside them.

        Our variables take the place of the system's list, of certifi's and of the user's own, so this has them all.
        """
        usual = [ssl.get_default_verify_paths().cafile, certifi.where()]
        return b"".join(_certificates_in([*usual, *_users_roots(), self._cacert]))

    def trust(self) -> ssl.SSLContext:
        """The context with which the proxy verifies servers: the usual roots, the user's own and `--cacert`."""
        context, loaded = trusting(self._cacert), ssl.get_default_verify_paths().cafile
        for certificate in _certificates_in(path for path in _users_roots() if path != loaded):
            with suppress(ssl.SSLError):
                context.load_verify_locations(cadata=certificate.decode("ascii", "ignore"))
        return context

    def variables(self, proxy: Address, bundle: Path) -> dict[str, str | None]:
        """What to set for the command, and with None to unset. The proxy itself keeps to `NO_PROXY`."""
        url = f"http://{_USER}:{self.secret}@{proxy}"
        return {
            **self._changes,
            **dict.fromkeys(_PROXY_VARIABLES, url),
            **dict.fromkeys(("NO_PROXY", "no_proxy")),
            "NODE_USE_ENV_PROXY": "1",
            **dict.fromkeys(TRUST_VARIABLES, str(bundle)),
            **{name: value.replace("PROXY", str(proxy), 1) for name, value in self._redirected.items()},
        }

    def _add_base_url(self, name: str, value: str) -> None:
        if "://" not in value:
            self._base_url_hosts.append(_host_and_port(value))
        else:
            parts, address = split_url(re.sub("^ws", "http", value), name)
            self._base_url_hosts.append(address)
            can_be_redirected = may_redirect(name) and "@" not in parts.netloc
            if self._redirects and can_be_redirected and not self.is_passed(address):
                scheme, rest = "ws" if value.startswith("ws") else "http", value.partition(parts.netloc)[2]
                self._redirected[name] = f"{scheme}://PROXY/{self.secret}/{len(self.origins)}{rest}"
                self.origins.append(f"{parts.scheme}://{address}")


def _is_among(address: Address, hosts: Iterable[tuple[str, int | None]]) -> bool:
    return any(fnmatchcase(address.host, name) and port in (None, address.port) for name, port in hosts)


def _host_and_port(given: str, option: str = "--host") -> tuple[str, int | None]:
    with suppress(ValueError):
        parts = urlsplit(given if "://" in given else f"//{given}")
        if _HOST_NAME.fullmatch(host := (parts.hostname or "").encode("idna").decode()):
            return host, parts.port
    raise RatatoskrError(
        f"{option} takes a host with or without a port, such as llm.example.com, *.example.com or [::1]:80"
    )


def _users_roots() -> list[str]:
    """The files and folders of CAs that the user's environment names."""
    named = [os.environ.get(name, "") for name in TRUST_VARIABLES]
    return list(filter(None, [*named, *os.environ.get("SSL_CERT_DIR", "").split(os.pathsep)]))


def _certificates_in(paths: Iterable[str | Path | None]) -> list[bytes]:
    found: list[bytes] = []
    for path in map(Path, dict.fromkeys(filter(None, paths))):
        for file in path.glob("*") if os.path.isdir(path) else [path]:
            with suppress(OSError):
                found += _CERTIFICATE.findall(file.read_bytes())
    return [certificate + b"\n" for certificate in dict.fromkeys(found)]
