"""What looks like a credential: names, values and the shapes of well-known keys."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from urllib.parse import quote

MASK = re.compile(r"\[masked-\d+\]")

_SHAPES = {
    "sk-": r"(?=[\w-]{0,200}[\dA-Z])[\w-]{20,}",
    "AIza": r"[\w-]{35}(?![\w+/-])",
    "gsk_": r"[A-Za-z0-9]{30,}",
    "xai-": r"[A-Za-z0-9]{30,}",
    "hf_": r"[A-Za-z0-9]{30,}",
    "gh[pousr]_": r"[A-Za-z0-9]{30,}",
    "AKIA": r"[A-Z0-9]{16}(?![\w+])",
    "eyJ": r"[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]{8,}",
}
# A key begins a word, or follows an escape; in the middle of base64 it is chance. The literal comes before the
# look-behinds so that the regex engine can skip through a large body.
KEY_SHAPES = [
    rf"{start}(?:(?<![\w+-]{start})|(?<=\\[nrt]{start})|(?<=%[0-9A-F]{{2}}{start})){rest}"
    for start, rest in _SHAPES.items()
]
KEY_SHAPE = re.compile("|".join(KEY_SHAPES), re.ASCII)
_MADE_UP = re.compile(r"(?i)example|your|placeholder|redacted|x{6}")  # as in a model's sample code
_ENCODED = re.compile(r"(?<!\\)[\w+/-]")

_SECRET_NAME = re.compile(
    r"(?:(?:^|[-_.])(?:authorization|authentication|auth|cookie|key|pwd|credentials?|signature|sig|jwt|bearer)"
    r"|(?:api|access|secret|auth)key|token|secret|password|passwd|passphrase)$"
)
_HARMLESS_NAME = re.compile(
    r"(?:^|[-_.])(?:idempotency|websocket|public|cache|page|next|progress|continuation|thought|eos|bos|pad|stop|unk"
    r"|partition|sort|surrogate|allow|first|per)[-_.]?(?:key|token|signature|credentials)$"
)
# In a body or a log, these may as well name a map's key, a model's token or a biscuit.
_DOUBTFUL_NAME = re.compile(r"^(?:token|auth|cookie|pwd|bearer|credentials?)$")
_NAME_OF_A_REAL_KEY = re.compile(
    r"(?:api|access|secret|private|auth|license|subscription|encryption|signing|client|app|master|admin|service"
    r"|session|account|consumer|functions?)[-_.]?key$"
)
_OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{20,}", re.ASCII)
# Seeing one of these is often the answer to "why is it a 401?".
_PLACEHOLDER = re.compile(
    r"\W*(?i:redacted|filtered|scrubbed)\W*|None|null|undefined|\$\{?[A-Z_]+\}?|<[A-Z_ -]+>|\[masked-\d+\]|\s*"
)


def keys_in(text: str) -> Iterator[re.Match[str]]:
    """Each key of a well-known shape in `text`, but for samples and chance matches inside base64."""
    for key in KEY_SHAPE.finditer(text):
        if not _MADE_UP.search(key[0]) and not (key.start() and _ENCODED.match(text, key.start() - 1)):
            yield key


def without_keys(text: str) -> str:
    """`text` with `[masked]` in place of each key of a well-known shape."""
    return KEY_SHAPE.sub("[masked]", text)


def spellings(value: str) -> tuple[bytes, ...]:
    """`value` as it is written in a URL, in JSON and in plain text."""
    plain, escaped = value.encode("utf-8", "replace"), json.dumps(value)[1:-1].encode()
    return quote(plain, safe="").encode(), escaped.replace(b"/", b"\\/"), escaped, plain


def is_jwt(key: str) -> bool:
    return key.startswith("eyJ")


@lru_cache(4096)
def is_secret_name(name: str) -> bool:
    """Whether a header, query parameter or command-line flag of this name holds a credential."""
    name = _in_words(name)
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def is_secret_field(name: str, value: str) -> bool:
    """Whether a field of a body or log holds a credential. An ambiguous name also needs a likely value."""
    if not is_secret_name(name):
        return False
    name = _in_words(name)
    if name in ("key", "signature", "sig"):
        return False
    if _DOUBTFUL_NAME.match(name):
        is_prose = " " in value and "=" not in value and not value.lower().startswith(("bearer ", "basic "))
        return len(value) >= 8 and not is_prose and not value.startswith("/")
    if name.endswith("key") and not _NAME_OF_A_REAL_KEY.search(name):
        return bool(_OPAQUE.fullmatch(value))
    return True


def is_placeholder(value: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(value))


def _in_words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[-100:]).lower()
