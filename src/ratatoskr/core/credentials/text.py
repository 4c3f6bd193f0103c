"""Find credentials in free text (a prompt, a reply, an error or a log line), by their shape or the name beside them."""

import re
from collections.abc import Iterator
from enum import IntEnum

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.found import PERCENT_ESCAPE, Credential, Form, decoded, search_for, shifted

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
_SHAPE_SEARCH = search_for(SHAPE_HINTS)

# A key begins a word, or follows an escape or a colour; in the middle of base64 it is chance.
_STARTS_A_WORD = re.compile(r"(?<![\w+-])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<=[\[;]\dm)|(?<=[\[;]\d\dm)", re.ASCII)

_SCHEME = r"(?i:bearer|basic|token|digest|key|api-?key|negotiate|bot) +"
_SCHEME_FIRST = re.compile(rf"\s*(?:{_SCHEME})?")
_COOKIE_VALUE = re.compile(r"=([^;]+)")
_SIGNED = re.compile(r"\S+ +Credential=([^/,\s]+)\S*\s*SignedHeaders=[\w;.-]*,\s*Signature=(\w+)\s*")
_SIGNATURE_NAME = re.compile(r"(?i)sig(?:nature)?$")
_NAME_BEFORE = re.compile(r"[\w.-]*", re.ASCII)  # matched against the text backwards
_AFTER_A_HINT = re.compile(
    r"(?P<rest>\w{0,16}+)(?P<link>(?:\\{0,3}[\"'*`\]]){0,2}(?: {0,4}[=:] {0,4}|%3[Dd]|>| is:? )|', | )"
    rf"(?P<quote>b?\\{{0,3}}[\"'*`]{{1,2}})?(?P<scheme>{_SCHEME})?+",
    re.ASCII,
)
_VALUE = re.compile(r"[^\s\"'`,;&<}\\]*[^\s\"'`,;&<}\\.*)]")
_QUERY_VALUE = re.compile(r"[^\s\"'`&#<>\\]*[^\s\"'`&#<>\\.,;)]")
_REST_OF_A_LINE = re.compile(r"[^\"'\r\n\\]{1,8192}")
_TOKEN_NEARBY = re.compile(r"(?:[ :]+[a-z]{1,12}){0,3}?[ :=]+\\?[\"'`(\[]?([\w+/=-]{20,256}+)(?![\w+/=-])", re.ASCII)
_USERINFO = re.compile(r"://([^/?#\s:@\"]*)(?::([^/?#\s\"]*))?@")
_USER_FLAG = re.compile(r"[\"']?[\w.@-]{1,100}:([^\s\"']+)")
_CODE = re.compile(r"[(\[{]|^[$%]|^[A-Za-z_]+(?:\.[A-Za-z_]\w*)+$")  # a call, a variable or an attribute
_KEY_IN_TWO_WORDS = ("api key", "secret key", "access key")
_LONGEST_USERINFO = 2048

_HINTS = (*names.NAME_HINTS, "code=", "@", " -u ", " --user ")
_HINT_SEARCH = search_for(_HINTS)


def shaped_keys(text: str, *, leads: bool = True) -> Iterator[Credential]:
    """The keys in `text`, without a manual's samples. Without `leads`, only those that are one word."""
    done = 0
    for number, start, end in _SHAPE_SEARCH.find_matches_as_indexes(text.encode("ascii", "replace"), overlapping=True):
        hint = SHAPE_HINTS[number]
        if start < done or not (leads if hint in _LEADS else _STARTS_A_WORD.match(text, start)):
            continue
        if rest := re.compile(_AFTER[hint], re.ASCII).match(text, end):
            start, done = rest.span(1) if hint in _LEADS else (start, rest.end())
            if hint in _LEADS or not names.is_sample(rest[0]):
                yield Credential(start, done, text[start:done], Form.KEY)


class Strictness(IntEnum):
    """How much a named value must look like a credential. The more a wrong guess would spoil, the higher."""

    LOG = 0  # any value
    REPLY = 1  # anything but a plain word or code
    PROMPT = 2  # only what no person would write as an example


def searchable(text: str) -> bytes:
    """`text` in lower case, with one byte for each character."""
    return text.encode("ascii", "replace").lower()


def in_text(text: str, strictness: Strictness) -> Iterator[Credential]:
    """Keys of well-known shapes, credentials in URLs, bearer tokens and named values."""
    yield from shaped_keys(text)
    done = 0
    for number, start, end in _HINT_SEARCH.find_matches_as_indexes(searchable(text), overlapping=True):
        if end <= done:
            continue
        for found in _at_hint(text, _HINTS[number], start, strictness):
            done = max(done, found.end)
            yield found


def in_value(name: str, value: str) -> Iterator[Credential]:
    """The secret parts of a value whose `name` says that it is a credential. A scheme and cookies' names stay."""
    if name.lower().endswith("cookie") and "=" in value:
        cookies = list(_COOKIE_VALUE.finditer(value))[: 1 if name.lower() == "set-cookie" else None]
        parts = [(*cookie.span(1), Form.COOKIE) for cookie in cookies]
    elif signed := _SIGNED.fullmatch(value):
        parts = [(*signed.span(1), Form.KEY), (*signed.span(2), Form.SIGNATURE)]
    else:
        scheme = "" if names.is_password_name(name) else next(_SCHEME_FIRST.finditer(value))[0]
        parts = [(len(scheme), len(value.rstrip()), _form(name, scheme))]
    for start, end, form in parts:
        if not names.is_placeholder(value[start:end]):
            yield Credential(start, end, value[start:end], form)


def in_userinfo(text: str, start: int, *, any_user: bool) -> Iterator[Credential]:
    """The password of the URL whose `://` is at `start`, or its user where that is a token."""
    if match := _USERINFO.match(text, start, start + _LONGEST_USERINFO):
        user, password = (decoded(part or "", PERCENT_ESCAPE) for part in match.groups())
        is_random = names.is_generated(user)
        user_is_a_token = (is_random and len(user) >= 20) if password else (is_random or any_user)
        if user_is_a_token:
            yield Credential(*match.span(1), user)
        if not names.is_placeholder(password):
            yield Credential(*match.span(2), password)


def is_secret_parameter(name: str, value: str) -> bool:
    """Whether a parameter in a request's own URL is a credential. There, `code` may be OAuth's."""
    return (names.is_secret_name(name) or (name == "code" and len(value) >= 20)) and not names.is_placeholder(value)


def _form(name: str, scheme: str) -> Form:
    if scheme.lower().startswith("basic"):
        return Form.BASIC
    return Form.SIGNATURE if _SIGNATURE_NAME.search(name) else Form.NAMED


def _at_hint(text: str, hint: str, start: int, strictness: Strictness) -> Iterator[Credential]:
    end = start + len(hint)
    if hint == "@":
        if (url := text.rfind("://", max(start - _LONGEST_USERINFO, 0), start)) >= 0:
            found = in_userinfo(text, url, any_user=False)
            is_sure = strictness == Strictness.LOG or _is_one_url(text)
            yield from (credential for credential in found if is_sure or not _is_an_example_password(credential.value))
    elif hint.startswith(" -"):
        if (login := _USER_FLAG.match(text, end)) and names.is_distinctive(login[1]) and not _CODE.search(login[1]):
            yield Credential(*login.span(1), login[1])
    elif after := _AFTER_A_HINT.match(text, end - hint.endswith("=")):
        yield from _named(text, after, strictness)


def _named(text: str, after: re.Match[str], strictness: Strictness) -> Iterator[Credential]:
    """The value that follows a name. `after` matched from the name's last letters to the value's start."""
    name_end = after.end("rest")
    name = next(_NAME_BEFORE.finditer(text[max(name_end - 100, 0) : name_end][::-1]))[0][::-1]
    before = text[max(name_end - len(name) - 1, 0) : name_end - len(name)]
    if name.lower() == "key" and text[max(name_end - 10, 0) : name_end].lower().endswith(_KEY_IN_TWO_WORDS):
        name = "api_key"
    if after["link"] == "=" and before in ("?", "&", "#"):
        yield from _in_query(text, name, name_end + 1, strictness)
    elif names.is_secret_name(name):
        find = _in_cookies if name.lower().endswith("cookie") else _after_secret_name
        yield from find(text, name, after, strictness)


def _in_cookies(text: str, name: str, after: re.Match[str], strictness: Strictness) -> Iterator[Credential]:
    line = _REST_OF_A_LINE.match(text, after.end()) if ":" in after["link"] else None
    if line and "=" in line[0]:
        for cookie in shifted(in_value(name, line[0]), after.end()):
            if strictness < Strictness.PROMPT or names.is_generated(cookie.value):
                yield cookie


def _after_secret_name(text: str, name: str, after: re.Match[str], strictness: Strictness) -> Iterator[Credential]:
    start, scheme = after.end(), after["scheme"] or ""
    # Only the value's start is judged. Otherwise a long run of names would take time that grows with its square.
    beginning = _VALUE.match(text, start, start + 64)
    if beginning and _is_secret(name, after, beginning[0], strictness):
        value = _VALUE.match(text, start) or beginning
        is_token = name.lower() == "bearer" or scheme.lower().startswith("bearer")
        yield Credential(*value.span(), value[0], Form.KEY if is_token else _form(name, scheme))
    elif strictness < Strictness.PROMPT:
        token = _TOKEN_NEARBY.match(text, after.end("rest"))  # as in "Incorrect API key provided: ..."
        if token and names.is_generated(token[1]):
            yield Credential(*token.span(1), token[1])


def _in_query(text: str, name: str, start: int, strictness: Strictness) -> Iterator[Credential]:
    glance = _QUERY_VALUE.match(text, start, start + 64)
    if not glance or not is_secret_parameter(name, value := decoded(glance[0], PERCENT_ESCAPE)):
        return
    is_likely = names.is_generated(value) or (
        names.is_secret_field(name, value) and (_is_one_url(text) or not _is_example(value))
    )
    if strictness == Strictness.LOG or is_likely:
        whole = _QUERY_VALUE.match(text, start) or glance
        yield Credential(*whole.span(), decoded(whole[0], PERCENT_ESCAPE), _form(name, ""))


def _is_example(value: str) -> bool:
    return names.is_stock(value) or names.is_sample(value) or bool(_CODE.search(value))


def _is_an_example_password(value: str) -> bool:
    return (names.is_stock(value) and not value[-1].isdigit()) or bool(re.match(r"\$[a-z_{(]|%\(|\{", value))


def _is_one_url(text: str) -> bool:
    """Whether `text` is a setting, and not prose that mentions a URL."""
    return len(text) <= _LONGEST_USERINFO and bool(re.fullmatch(r"[\w+.:-]+://\S+", text))


def _is_secret(name: str, after: re.Match[str], value: str, strictness: Strictness) -> bool:
    """Whether the value after a credential's name is one. The link is what stands between them, such as `=`."""
    link = after["link"]
    if link == " " and name.lower() == "bearer":
        return _is_bearer_token(value, strictness)
    if link == " " and not name.startswith("--"):  # only a flag takes its value after a space
        return False
    if not names.is_secret_field(name, value):
        return False
    if strictness == Strictness.LOG:
        return not _reads_as_prose(name, link, value)
    if _is_example(value):
        return False
    if names.is_generated(value):
        return True
    if after["scheme"] and names.is_distinctive(value) and not value.isalpha():
        return True
    return _may_be_a_typed_password(name, link, value, strictness)


def _is_bearer_token(value: str, strictness: Strictness) -> bool:
    if names.is_generated(value):
        return True
    return strictness < Strictness.PROMPT and len(value) >= 8 and not value.isalpha()


def _reads_as_prose(name: str, link: str, value: str) -> bool:
    """An example is "the password is wrong"."""
    return value.isalpha() and (" is" in link or link == " " or name.lower() == "secret")


def _may_be_a_typed_password(name: str, link: str, value: str, strictness: Strictness) -> bool:
    """Whether this may be a secret that a person chose, such as `hunter2`. It needs a digit or a sign."""
    if not re.search(r"[\d!@#$%^*+?]", value):
        return False
    if strictness == Strictness.REPLY:
        return len(value) >= (4 if names.is_password_name(name) else 8)
    is_assigned = name.startswith("--") or (link == "=" and name[0].isupper())  # as in a shell or a connection string
    return is_assigned and names.is_distinctive(value)
