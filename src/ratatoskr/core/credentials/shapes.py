"""Keys that can be told by their look alone."""

import re
from collections.abc import Iterator

from ratatoskr.core.credentials.found import Credential, Form, search_for
from ratatoskr.core.credentials.names import is_sample

# What must follow each of the prefixes.
_PREFIXES = {
    "sk-": r"(?=[\w-]{0,200}[\dA-Z])[\w-]{20,}",
    "AIza": r"[\w-]{35}(?![\w+/-])",
    "AKIA ASIA": r"[A-Z0-9]{16}(?![\w+])",
    "eyJ": r"[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]{8,}",
    "dapi fc-": r"[a-f0-9]{32}(?!\w)",
    "ek_ sk_": r"(?=[A-Za-z]{0,200}\d)[A-Za-z0-9]{20,}",
    "gsk_ xai- hf_ ghp_ gho_ ghu_ ghs_ ghr_ csk- npm_ r8_ ntn_ sbp_ lin_api_ whsec_": r"[A-Za-z0-9]{30,}",
    "github_pat_ glpat- xoxa- xoxb- xoxp- xoxr- xoxs- xapp- sk_live_ sk_test_ rk_live_ rk_test_ ya29. pplx- nvapi- "
    "tvly- pcsk_ lsv2_ GOCSPX- pypi-AgE": r"(?=[\w-]{0,200}\d)[\w-]{20,}",
}
# What comes before a key and is no part of it: a PEM line, a label, or the path of a webhook, bot or tool server.
_LEADS = {
    "PRIVATE KEY-----": r"(?:\s|\\[nr])++((?:[\w+/=]++(?:(?:\r?\n|\\r|\\n)++(?=[\w+/=]))?){1,400})",
    "ABSKQmVkcm9ja0FQSUtleS": r"([\w+/=]{40,})",
    "bedrock-api-key-": r"([\w+/=]{40,})",
    "auth_tokens/": r"((?=[A-Za-z]{0,200}\d)[A-Za-z0-9]{20,})",
    "/services/T": r"[A-Z\d]{8,12}/B[A-Z\d]{8,12}/(\w{24})",
    "/api/webhooks/": r"\d{17,20}/([\w-]{60,})",
    "/bot": r"\d{6,12}:([\w-]{35})",
    "/mcp/s/": r"([\w=-]{32,})",
}
_AFTER = {prefix: rest for prefixes, rest in _PREFIXES.items() for prefix in prefixes.split()} | _LEADS
SHAPE_HINTS = tuple(_AFTER)
_HINT_SEARCH = search_for(SHAPE_HINTS)

# A key begins a word, or follows an escape or a colour; in the middle of base64 it is chance.
_STARTS_A_WORD = re.compile(r"(?<![\w+-])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<=[\[;]\dm)|(?<=[\[;]\d\dm)", re.ASCII)


def shaped_keys(text: str, *, leads: bool = True) -> Iterator[Credential]:
    """The keys in `text`, without a manual's samples. Without `leads`, only those that are one word."""
    done = 0
    for number, start, end in _HINT_SEARCH.find_matches_as_indexes(text.encode("ascii", "replace"), overlapping=True):
        hint = SHAPE_HINTS[number]
        if start < done or not (leads if hint in _LEADS else _STARTS_A_WORD.match(text, start)):
            continue
        if rest := re.compile(_AFTER[hint], re.ASCII).match(text, end):
            start, done = rest.span(1) if hint in _LEADS else (start, rest.end())
            if hint in _LEADS or not is_sample(rest[0]):
                yield Credential(start, done, text[start:done], Form.KEY)
