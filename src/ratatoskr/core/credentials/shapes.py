"""Find keys by their shape, wherever they stand. To add a vendor's shape, add its prefix to `_PREFIXES`."""

import re
from collections.abc import Iterator

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.found import Credential, Form, search_for

# What must follow each of the prefixes.
_PREFIXES = {
    "sk-": r"(?=[\w-]{0,200}[\dA-Z])[\w-]{20,}",
    "AIza": r"[\w-]{35}(?![\w+/-])",
    "AKIA ASIA": r"[A-Z0-9]{16}(?![\w+])",
    "eyJ": r"[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]{8,}",
    "SG.": r"[\w-]{22}\.[\w-]{43}",
    "dapi fc- shpat_ shpca_ shpss_": r"[a-f0-9]{32}(?!\w)",
    "ek_ sk_": r"(?=[A-Za-z]{0,200}\d)[A-Za-z0-9]{20,}",
    "gsk_ xai- hf_ ghp_ gho_ ghu_ ghs_ ghr_ csk- npm_ r8_ ntn_ sbp_ lin_api_ whsec_ dop_v1_ doo_v1_ "
    "rubygems_ AGE-SECRET-KEY-1 dp.pt. pul-": r"[A-Za-z0-9]{30,}",
    "github_pat_ glpat- xoxa- xoxb- xoxp- xoxr- xoxs- xapp- sk_live_ sk_test_ rk_live_ rk_test_ ya29. pplx- nvapi- "
    "tvly- pcsk_ lsv2_ GOCSPX- pypi-AgE hvs. hvb. glrt- gldt- glsa_ glc_ dckr_pat_ sntrys_ sntryu_ ATATT3 PMAK- tskey- "
    "sb_secret_ figd_ xoxe- 1//0": r"(?=[\w-]{0,200}\d)[\w-]{20,}",
}
# A PEM block's lines may be escaped, indented in YAML, numbered by a tool, or joined with spaces in a variable.
_PEM_BREAK = r"(?:(?:\r?\n|\\r|\\n)++[ \t]*+(?:\d{1,6}[\t→:|][ \t]*+)?| (?=[\w+/=]{20}|[\w+/=]{1,20} -----))"
_PEM_HEADERS = rf"(?:(?:Proc-Type|DEK-Info|Version|Comment): [^\r\n\\]{{1,200}}{_PEM_BREAK}){{0,4}}"
_PEM_BODY = rf"(?:{_PEM_BREAK}|\s)++{_PEM_HEADERS}((?:[\w+/=]++(?:{_PEM_BREAK}++(?=[\w+/=]))?){{1,400}})"
_PEM_END = re.compile(r"END (?:[A-Z]+ )?$")
# What comes before a key and is no part of it: a PEM line, a label, or the path of a webhook, bot or tool server.
_LEADS = {
    "PRIVATE KEY-----": _PEM_BODY,
    "PRIVATE KEY BLOCK-----": _PEM_BODY,
    "ABSKQmVkcm9ja0FQSUtleS": r"([\w+/=]{40,})",
    "bedrock-api-key-": r"([\w+/=]{40,})",
    "auth_tokens/": r"((?=[A-Za-z]{0,200}\d)[A-Za-z0-9]{20,})",
    "/services/T": r"[A-Z\d]{8,12}/B[A-Z\d]{8,12}/(\w{24})",
    "/api/webhooks/": r"\d{17,20}/([\w-]{60,})",
    ".atlasv1.": r"([\w=-]{60,})",
    "/bot": r"\d{6,12}:([\w-]{35})",
    "/mcp/s/": r"([\w=-]{32,})",
}
_AFTER = {prefix: rest for prefixes, rest in _PREFIXES.items() for prefix in prefixes.split()} | _LEADS
SHAPE_HINTS = tuple(_AFTER)
_SHAPE_SEARCH = search_for(SHAPE_HINTS)

# A key begins a word, or follows an escape or a colour; in the middle of base64 it is chance.
_STARTS_A_WORD = re.compile(r"(?<![\w+-])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<=[\[;]\dm)|(?<=[\[;]\d\dm)", re.ASCII)


def has_a_shape_hint(data: bytes) -> bool:
    return bool(_SHAPE_SEARCH.find_matches_as_indexes(data))


def shaped_keys(text: str, *, leads: bool = True) -> Iterator[Credential]:
    """The keys in `text`, without a manual's samples. Without `leads`, only those that are one word."""
    done = 0
    for number, start, end in _SHAPE_SEARCH.find_matches_as_indexes(text.encode("ascii", "replace"), overlapping=True):
        hint = SHAPE_HINTS[number]
        if start < done or not (leads if hint in _LEADS else _STARTS_A_WORD.match(text, start)):
            continue
        if hint.startswith("PRIVATE") and _PEM_END.search(text, max(start - 16, 0), start):
            continue
        if rest := re.compile(_AFTER[hint], re.ASCII).match(text, end):
            start, done = rest.span(1) if hint in _LEADS else (start, rest.end())
            if hint in _LEADS or not names.is_sample(rest[0]):
                yield Credential(start, done, text[start:done], Form.KEY)
