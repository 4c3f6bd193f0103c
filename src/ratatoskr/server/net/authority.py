"""A certificate authority for one run.

It can vouch for any host, since nobody knows in advance which ones a program's tools will call. Three things keep that
safe: its key never leaves memory, it expires within a week, and only the run's command is told to trust it.
"""

import os
import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, Encoding, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_LIFE = timedelta(days=7)
_CLOCK_SLACK = timedelta(days=1)
_FOR_SERVERS = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])


class Authority:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _named(f"Ratatoskr run {os.urandom(4).hex()}")
        self._made = datetime.now(UTC)
        self._contexts: dict[str, ssl.SSLContext] = {}
        certificate = (
            self._draft(self._name, self._key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage(signs_certificates=True), critical=True)
        )
        self.pem = certificate.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)

    @property
    def has_expired(self) -> bool:
        return datetime.now(UTC) >= self._made + _LIFE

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
                .sign(self._key, hashes.SHA256())
            )
            self._contexts[host] = _server_context(leaf, key)
        return self._contexts[host]

    def _draft(self, subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        public = key.public_key()
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            x509.CertificateBuilder(
                issuer_name=self._name,
                subject_name=subject,
                public_key=public,
                serial_number=x509.random_serial_number(),
                not_valid_before=self._made - _CLOCK_SLACK,
                not_valid_after=self._made + _LIFE,
            )
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
            .add_extension(issuer, critical=False)
            .add_extension(_FOR_SERVERS, critical=False)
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


def _server_context(leaf: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> ssl.SSLContext:
    """`ssl` loads a key only from a file. It gets one for a moment, encrypted with a password kept in memory."""
    context, password = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), os.urandom(32).hex().encode()
    context.set_alpn_protocols(["http/1.1"])
    encrypted = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, BestAvailableEncryption(password))
    with tempfile.TemporaryDirectory(prefix="ratatoskr-") as folder:
        (file := Path(folder, "leaf.pem")).write_bytes(leaf.public_bytes(Encoding.PEM) + encrypted)
        context.load_cert_chain(file, password=password)
    return context
