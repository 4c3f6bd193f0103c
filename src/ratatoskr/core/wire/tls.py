"""Read what a TLS client asks for in its first message, the ClientHello (RFC 8446, section 4.1.2). No I/O."""

from io import BytesIO

from msgspec import Struct

TLS_HANDSHAKE = b"\x16\x03"  # how a record of the handshake starts, in every version

_RECORD_HEAD_BYTES = 5
_BEFORE_SESSION_ID = 1 + 3 + 2 + 32  # the message's type and size, a version, and a random number
_SERVER_NAME, _ALPN = b"\x00\x00", b"\x00\x10"


class ClientHello(Struct, frozen=True):
    server_name: str = ""  # empty if it gave none, as for an IP address
    protocols: tuple[str, ...] = ()  # what it can speak inside TLS, such as "h2" and "http/1.1"


def read_client_hello(data: bytes) -> ClientHello | None:
    """None means that the first record in `data` does not hold a whole ClientHello, or not yet."""
    record_size = int.from_bytes(data[3:_RECORD_HEAD_BYTES])
    message = BytesIO(data[_RECORD_HEAD_BYTES:][:record_size])
    message.seek(_BEFORE_SESSION_ID)
    try:
        for size_bytes in (1, 2, 1):  # the session id, the ciphers and the compression methods
            _sized(message, size_bytes)
        listed = BytesIO(_sized(message, 2))
        extensions = {kind: _sized(listed, 2) for kind in iter(lambda: listed.read(2), b"")}
        # Both extensions are lists, which start with their size. A server's name also has a type before its own size.
        name = extensions.get(_SERVER_NAME, b"")[5:]
        offered, protocols = extensions.get(_ALPN, b"")[2:], []
        while offered:
            protocols.append(protocol := _sized(BytesIO(offered), 1))
            offered = offered[1 + len(protocol) :]
    except EOFError:
        return None
    return ClientHello(name.decode("latin-1").lower(), tuple(protocol.decode("latin-1") for protocol in protocols))


def _sized(source: BytesIO, size_bytes: int) -> bytes:
    """Read a field that starts with its own size."""
    prefix = source.read(size_bytes)
    field = source.read(size := int.from_bytes(prefix))
    if len(prefix) < size_bytes or len(field) < size:
        raise EOFError
    return field
