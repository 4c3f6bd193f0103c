"""Tell the proxy whether a client that is starting TLS in a tunnel will accept the run's certificate."""

from __future__ import annotations

import os
from contextvars import ContextVar

from . import reports
from .patching import never_fails, replacing, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MANY_ROOTS = 50  # a context with this many CAs has the usual roots, of which there are over a hundred


class _Tunnel:
    def __init__(self, host: str, local_port: int, *, is_pinned: bool) -> None:
        self.host, self.local_port, self.is_pinned = host, local_port, is_pinned
        self.is_reported = False


# An asynchronous client does TLS in memory, with no socket in sight, but in the task that has just connected.
_latest: ContextVar[_Tunnel | None] = ContextVar("ratatoskr_tunnel", default=None)
_next_is_pinned = ContextVar("ratatoskr_pinned", default=False)


def watch() -> None:
    when_imported("ssl", lambda ssl: _watch_contexts(ssl.SSLContext))
    when_imported("requests.sessions", lambda sessions: _keep_sessions_choice(sessions.Session))
    when_imported("aiohttp.connector", lambda connector: _watch_fingerprints(connector.TCPConnector))


def expect_handshake(host: str, local_port: int, *, is_pinned: bool) -> None:
    """Say that this thread or task has just opened a tunnel to `host`."""
    _latest.set(_Tunnel(host, local_port, is_pinned=is_pinned or _next_is_pinned.get()))
    _next_is_pinned.set(False)


def _watch_fingerprints(connector_class: Any) -> None:
    """aiohttp looks up a request's pin just before it connects, and leaves no sign of it on the TLS context."""
    original = connector_class._get_fingerprint

    @replacing(connector_class, "_get_fingerprint")
    def get_fingerprint(*args: Any, **options: Any) -> Any:
        fingerprint = original(*args, **options)
        _next_is_pinned.set(fingerprint is not None)
        return fingerprint


def _watch_contexts(context_class: Any) -> None:
    load_certificate = context_class.load_cert_chain

    @replacing(context_class, "load_cert_chain")
    def load_cert_chain(context: Any, *args: Any, **options: Any) -> Any:
        context._ratatoskr_has_certificate = True
        return load_certificate(context, *args, **options)

    def watch_handshakes(name: str) -> None:
        original = getattr(context_class, name)

        @replacing(context_class, name)
        def wrap(context: Any, *args: Any, **options: Any) -> Any:
            # anyio passes `server_hostname` by position, to `wrap_bio`.
            by_position = args[3] if name == "wrap_bio" and len(args) > 3 else None
            _report_trust(context, options.get("server_hostname", by_position))
            return original(context, *args, **options)

    watch_handshakes("wrap_socket")
    watch_handshakes("wrap_bio")


@never_fails
def _report_trust(context: Any, server_name: str | bytes | None) -> None:
    tunnel = _latest.get()
    if tunnel is None or tunnel.is_reported:
        return
    tunnel.is_reported = True
    name = server_name.decode() if isinstance(server_name, bytes) else server_name
    expects_another_name = name is not None and name.rstrip(".") != tunnel.host.rstrip(".")
    if tunnel.is_pinned or expects_another_name or hasattr(context, "_ratatoskr_has_certificate"):
        reports.report("trust", port=tunnel.local_port, trusts=False)
    elif context.verify_mode:  # a client that lets TLS verify nothing may well check the certificate by itself
        reports.report("trust", port=tunnel.local_port, trusts=_accepts_our_ca(context))


def _accepts_our_ca(context: Any) -> bool:
    """A context with the usual roots is given the run's CA too, since many load certifi whatever the variables say."""
    import ssl

    if not hasattr(context, "_ratatoskr_has_our_ca"):
        with open(os.path.join(reports.FOLDER, "ca.pem"), encoding="ascii") as file:
            ours = file.read()
        if context.cert_store_stats()["x509_ca"] >= _MANY_ROOTS:
            context.load_verify_locations(cadata=ours)
        elif ssl.PEM_cert_to_DER_cert(ours) not in context.get_ca_certs(binary_form=True):
            return False
        context._ratatoskr_has_our_ca = True
    return True


def _keep_sessions_choice(session_class: Any) -> None:
    """requests lets $REQUESTS_CA_BUNDLE overrule `session.verify`, but that variable is ours and not the user's."""
    original = session_class.merge_environment_settings

    @replacing(session_class, "merge_environment_settings")
    def merge_environment_settings(session: Any, url: Any, proxies: Any, stream: Any, verify: Any, cert: Any) -> Any:
        if verify is None and os.environ.get("REQUESTS_CA_BUNDLE") == reports.BUNDLE:
            verify = session.verify
        return original(session, url, proxies, stream, verify, cert)
