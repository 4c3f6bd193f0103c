"""Find credentials in a reply by their shape."""

import re
from collections.abc import Iterator

from ratatoskr.check.findings import Findings
from ratatoskr.credentials.detector import KEY_SHAPE

_MADE_UP = re.compile(r"(?i)example|your|placeholder|redacted|x{6}")  # as in a model's sample code
_ENCODED = re.compile(r"(?<!\\)[\w+/-]")


def keys_in(text: str) -> Iterator[re.Match[str]]:
    """A long run of base64 holds any short prefix by chance, so a key must start a word."""
    for key in KEY_SHAPE.finditer(text):
        if not _MADE_UP.search(key[0]) and not (key.start() and _ENCODED.match(text, key.start() - 1)):
            yield key


def report_key(findings: Findings, key: re.Match[str], where: str, position: int, known: int | None = None) -> None:
    evidence = f"{where} holds something shaped like a key, which starts with {key[0][:4]}"
    is_a_jwt = key[0].startswith("eyJ")  # signed URLs carry them as a matter of course
    findings.add("key-echoed", evidence, position, known=known, severity="note" if is_a_jwt else None)


def check_for_keys(findings: Findings, text: str, position: int, where: str) -> None:
    if key := next(keys_in(text), None):
        report_key(findings, key, where, position)
