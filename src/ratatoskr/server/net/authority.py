"""A certificate authority for one run. It vouches only for the hosts that it is made for. Its key stays in memory."""

import os
import ssl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address, ip_network

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_LIFE = timedelta(days=90)
_CLOCK_SLACK = timedelta(days=1)
_EVERY_ADDRESS = ("0.0.0.0/0", "::/0")


class Authority:
    """A constraint can name only a host and all below it, so a `*` in one of `hosts` permits the domain after it."""

    def __init__(self, hosts: Iterable[str]) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _named(f"Ratatoskr run {os.urandom(4).hex()}")
        self._contexts: dict[str, ssl.SSLContext] = {}
        names = dict.fromkeys(host.rpartition("*")[2].partition(".")[2] if "*" in host else host for host in hosts)
        permitted = [x509.IPAddress(ip_network(name)) if _is_address(name) else x509.DNSName(name) for name in names]
        # A kind of name that is not mentioned would be free of constraints.
        barred = None if any(map(_is_address, names)) else [x509.IPAddress(ip_network(n)) for n in _EVERY_ADDRESS]
        certificate = (
            self._draft(self._name, self._key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage(signs_certificates=True), critical=True)
            .add_extension(x509.NameConstraints(permitted, barred), critical=True)
        )
        self.pem = certificate.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)

    def context_for(self, host: str) -> ssl.SSLContext:
        """A server's context that shows a certificate for `host`."""
        if host not in self._contexts:
            key = ec.generate_private_key(ec.SECP256R1())
            name = x509.IPAddress(ip_address(host)) if _is_address(host) else x509.DNSName(host)
            leaf = (
                self._draft(_named("Ratatoskr proxy"), key)
                .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
                .add_extension(_usage(signs_certificates=False), critical=True)
                .add_extension(x509.SubjectAlternativeName([name]), critical=False)
                .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
                .sign(self._key, hashes.SHA256())
            )
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.set_alpn_protocols(["http/1.1"])
            secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
            with _as_path(leaf.public_bytes(Encoding.PEM)) as leaf_path, _as_path(secret) as key_path:
                context.load_cert_chain(leaf_path, key_path)
            self._contexts[host] = context
        return self._contexts[host]

    def _draft(self, subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        now, public = datetime.now(UTC), key.public_key()
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            x509.CertificateBuilder(
                issuer_name=self._name,
                subject_name=subject,
                public_key=public,
                serial_number=x509.random_serial_number(),
                not_valid_before=now - _CLOCK_SLACK,
                not_valid_after=now + _LIFE,
            )
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
            .add_extension(issuer, critical=False)
        )


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        encipher_only=False,
        decipher_only=False,
    )


def _is_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


@contextmanager
def _as_path(data: bytes) -> Iterator[str]:
    """`ssl` loads a key only from a path, so this is the path of a pipe."""
    reading, writing = os.pipe()
    try:
        with open(writing, "wb") as pipe:
            pipe.write(data)
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)
