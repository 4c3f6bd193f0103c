"""Which names announce a credential, and which values can be one."""

import re
from functools import lru_cache
from itertools import pairwise

# What stands in place of a credential: a label, or in a reply a cover of the same length, such as `[masked]****`.
MASK_PATTERN = r"\[masked(?:-\d+\]|\]\**)"

# Every name that this module accepts holds one of these, so a search for them finds all candidates.
NAME_HINTS = (
    "key", "token", "secret", "pass", "pwd", "auth", "credential", "cookie", "jwt", "bearer", "signature", "sig=",
    'sig"', "verifier", "assertion", "device_code", "devicecode", "_pat", "-pat", "_pw", "psk", "bindpw",
    "rootpw",
)  # fmt: skip

_GLUED_PASSWORD_NAMES = r"(?:require|store|key|ssh|db|admin|root|user|smtp|ftp|mail)pass|masterauth|(?:bind|root)pw"
_SECRET_NAME = re.compile(
    r"(?:(?:^|_)(?:authorization|authentication|auth|cookie|key|pwd|pass|credentials?|signature|sig|jwt|bearer"
    r"|code_verifier|client_assertion|(?:device|auth|authorization)_code)"
    r"|_pat|_pw|(?:^|_)psk|(?:api|access|secret|auth|private|account|preshared)key|token|secret|password|passwd"
    rf"|passphrase|passcode|{_GLUED_PASSWORD_NAMES})"
    r"(?:_?(?:string|value|data|b64|base64|pem|json|\d{1,2}))?$"
)
_HARMLESS_NAME = re.compile(
    r"(?:^|_)(?:idempotency|web_?socket|public|cache|page|next|progress|continuation|resumption|thought|thinking|reasoning"
    r"|text|partition|sort|surrogate|allow|eos|bos|pad|stop|unk|sep|cls|mask|special|start|end|first|last|per|max|min|num"
    r"|is|has|use|no|sync|cursor|pagination|client_request|gpg)_?(?:key|token|signature|credentials|pass|auth)$"
    r"|(?:^|_)(?:no|is|has|use|show|forgot|requires?)_password$"
)
_SECRET_WORD = re.compile(
    r"(?:^|_)(?:authorization|auth|api_?key|token|secret|jwt|access_code|bypass|honeycomb_team)(?:_|$)"
)
_ABOUT_A_SECRET = re.compile(r"_(?:id|name|arn|url|uri|endpoint|host|domain|file|path|dir|sock|expir\w+|reset|at)$")
# In a body, these may as well name a map's key, a model's token or a cookie in a recipe.
_AMBIGUOUS_NAME = re.compile(
    r"^(?:token|cookie|pwd|bearer|secret)$|(?:^|_)(?:auth|authentication|pass|pw|psk|credentials?)$"
)
_NEVER_IN_A_BODY = re.compile(r"(?:key|signature|sig)(?:_?[a-z\d]+)?")
_KEY_NAME = re.compile(r"(?:key|_pat|signature|sig)(?:_?(?:string|value|data|b64|base64|pem|json|\d{1,2}))?$")
_NAME_OF_A_REAL_KEY = re.compile(
    r"(?:api|access|secret|private|auth|license|subscription|encryption|signing|client|app|master|admin|service"
    r"|session|account|preshared|consumer|functions?|webhook|virtual|role)_?key"
)
_PASSWORD_NAME = re.compile(rf"passw|passphrase|passcode|{_GLUED_PASSWORD_NAMES}")
_SHORT_PASSWORD_NAME = re.compile(r"[a-z]_(?:pass|pwd|pw)$")
# In free text, a name may go on after its telling word, as in SECRET_KEY_BASE and DB_PASSWORD_PROD.
_TELLING_WORD = re.compile(r"(?:^|_)(?:secret|password|passwd|(?:api|access|private|signing|encryption|master)_?key)_")
_TELLING_IN_A_VARIABLE = re.compile(r"(?:^|_)(?:token|pass|auth_(?:salt|key))(?:_|$)")
_SAYS_WHAT_ELSE_IT_IS = re.compile(
    r"_(?:ids?|name|arn|ur[li]|endpoint|host|domain|file|path|dir|expir\w+|at|hash|sha\d*|md5|digest|checksum|fingerprint"
    r"|version|ref|prefix|type|address|uuid|etag|count|len(?:gth)?|regex|pattern|label|field|algorithm|alg|header)(?:_|$)"
)
# Seeing one of these is often the answer to "why is it a 401?".
_PLACEHOLDER = re.compile(
    r"\W*(?i:redacted|filtered|scrubbed)\W*|None|null|undefined|\$[A-Z_][A-Z_\d]*|\$?\{\{? ?[\w.:-]+ ?\}?\}|<[\w -]+>"
    rf"|%s|\*+|\.\.\.|{MASK_PATTERN}|\s*"
)
_SETTING = re.compile(  # a switch, a version or a path
    r"(?i:true|false|yes|no|on|off|none|auto|required|optional|enabled|disabled)|[\^~<>=v]*\d{1,4}\.\d{1,4}(?:\.[\w.-]{1,12})?"
    r"|(?:~|\.{0,2})(?:/\.?[a-zA-Z][a-z\d_.-]*)+/?"
)
_NO_SECRET_VALUE = re.compile(  # an address, a reference, a time, a size or the name of a type
    r"(?:localhost|[\w-]+(?:\.[\w-]+)+|\[[\da-f:]+\]):\d{1,5}(?:[:/].*)?|[a-z][\w+.-]*://.*|(?:arn|vault|sha256):.*"
    r"|[A-Z]:[\\/].*|\d{4}-\d\d-\d\d(?:T[\d:.+Z-]*)?|[\d.]+(?:m?s|[kKMG]i?B|%)|0x[\da-fA-F]{40}"
    r"|(?i:string|text|u?int\d*|bytes\d*|varchar\d*|base64|sha\d+|AWS4-HMAC-SHA256|argon2\w*|utf-?8)[!?]?"
)
_TEMPLATE = re.compile(
    r"^[{<^,)]|\{\{|\$[{(]|^[$*!&@:][A-Za-z_]+$|^\$(?:\d|[A-Z_\d]+|env:\w+)$|^%[(s]|^%\w+%$|^[+.]\$?[\w.]{1,30}[+.]$"
    r"|\*{3}|\.\.\.|…|^\[.*\]$"
)
_STOCK_WORDS = (
    "a|abc|admin|any|anything|api|bar|change|default|demo|dev|dummy|empty|example|fake|foo|here|ignored|is|key|llm|lm"
    "|local|localhost|me|mock|model|my|needed|no|none|not|nothing|pass|passwd|password|placeholder|pwd|real|required"
    "|postgres|guest|root|sample|secret|server|sk|some|something|string|studio|test|testing|the|token|unused|used|user|whatever|your"
)
_STOCK = re.compile(rf"(?:(?:{_STOCK_WORDS}|x++|1(?:23?4?5?6?7?8?9?0?)?)[-_ .]?){{1,8}}", re.IGNORECASE)
_SAMPLE = re.compile(r"(?i:example|placeholder|redacted|x{6})|your|YOUR|Your[A-Z_-]")
_SPEAKS_OF_A_PASSWORD = re.compile(r"(?i)passw|passphrase|passcode|pwd|_pass\b")
_WORDS = re.compile(r"[A-Za-z]+(?:[-_ .][A-Za-z]+)*|\d+")
_TOKEN = re.compile(r"[\w+/=.~:|-]+", re.ASCII)
_RANDOM = re.compile(
    r"(?:[A-Za-z]\d+[A-Za-z].*){2}|\d{4}.*[A-Za-z]|[A-Za-z].*\d{4}|^[a-f\d]{16,}$|(?i:[b-df-hj-np-tv-xz]{7})"
    r"|(?:[a-z][A-Z]{2}.*){2}"
)
# The letters that commonly follow each letter. These 240 pairs are 93% of those in the words of Python's own library.
_FOLLOWERS = (
    "a:bcdgiklmnprstuvy b:aeilorsu c:acehiklortu d:adeilorsu e:acdefglmnpqrstvwxy f:aefiloru g:ehilnrsu h:aeiot "
    "i:abcdefglmnoprstvxz k:eis l:adefilostuy m:abeimopsu n:acdefgiklnostuv o:abcdfgiklmnoprstuvw p:aeiloprstuy q:u "
    "r:acdegiklmnorstuy s:acehilopstuy t:acdehiloprstuy u:abceilmnprst v:aei w:aehior x:ept y:pst z:e"
)
_COMMON_PAIRS = frozenset((row[0], second) for row in _FOLLOWERS.split() for second in row[2:])
_WORD_IN_A_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PRINTABLE = re.compile(r"[!-~]{12,}")
_PARTLY_HIDDEN = re.compile(r"\*{3}|\.{3}")


@lru_cache(4096)
def snake_case(name: str) -> str:
    """`apiKey`, `API-KEY` and `config[api.key]` all end in `api_key`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-.\[ ]+", "_", name[-100:].replace("]", "")).lower().strip("_")


@lru_cache(4096)
def is_secret_name(name: str) -> bool:
    """Whether a header, query parameter, flag or environment variable of this name holds a credential."""
    return bool(_SECRET_NAME.search(name := snake_case(name))) and not _HARMLESS_NAME.search(name)


def is_secret_header(name: str, value: str) -> bool:
    """With a random value, a telling word is enough anywhere in the name, as in `X-Api-Key-Backup`."""
    words = snake_case(name)
    is_telling = _SECRET_WORD.search(words) and not (_HARMLESS_NAME.search(words) or _ABOUT_A_SECRET.search(words))
    return is_secret_name(name) or bool(is_telling and is_generated(value) and "://" not in value)


def is_password_name(name: str) -> bool:
    return is_secret_name(name) and bool(_PASSWORD_NAME.search(snake_case(name)))


def may_name_a_password(name: str) -> bool:
    """`DB_PASS` and `MYSQL_PWD` do too, though `RENDER_PASS` does not."""
    return is_password_name(name) or (is_secret_name(name) and bool(_SHORT_PASSWORD_NAME.search(snake_case(name))))


@lru_cache(4096)
def is_telling_name(name: str) -> bool:
    """Whether a random value after this name is a credential, though the name does not end like a credential's."""
    words = snake_case(name)
    has_the_word = _TELLING_WORD.search(words) or (
        name.isupper() and "_" in name and _TELLING_IN_A_VARIABLE.search(words)
    )
    return bool(has_the_word) and not (_SAYS_WHAT_ELSE_IT_IS.search(words) or _HARMLESS_NAME.search(words))


def is_secret_field(name: str, value: str) -> bool:
    """Whether a field of a body or log holds a credential. An ambiguous name also needs a likely value."""
    if not is_secret_name(name):
        return is_telling_name(name) and (is_generated(value) or looks_random(value)) and not is_something_else(value)
    if is_placeholder(value):
        return False
    if is_setting(value) and not is_password_name(name):
        return False
    name = snake_case(name)
    if _NEVER_IN_A_BODY.fullmatch(name):
        return False
    if _AMBIGUOUS_NAME.search(name):
        return _settles_an_ambiguous_name(name, value)
    if _KEY_NAME.search(name) and not _NAME_OF_A_REAL_KEY.search(name):  # it may be a storage key, which is a path
        return 20 <= len(value) <= 200 and is_generated(value) and not re.search(r"[:.]|/.*[_-]", value)
    return True


def _settles_an_ambiguous_name(name: str, value: str) -> bool:
    is_prose = " " in value and "=" not in value and not value.lower().startswith(("bearer ", "basic ", "token "))
    if is_prose:
        return False
    is_more_than_a_word = len(value) >= 8 and not value.isalpha()
    return name == "secret" or is_more_than_a_word or is_generated(value)


def is_placeholder(value: str) -> bool:
    """Whether `value` only stands where a credential would, as `$API_KEY`, `{key}` and `undefined` do."""
    return bool(_PLACEHOLDER.fullmatch(value))


def is_setting(value: str) -> bool:
    return bool(_SETTING.fullmatch(value))


def is_something_else(value: str) -> bool:
    """Whether `value` is plainly no secret, as `localhost:8000`, `/run/secrets/db` and `120ms` are."""
    return is_setting(value) or bool(_NO_SECRET_VALUE.fullmatch(value))


def is_template(value: str) -> bool:
    """Whether `value` will be filled in, or has been hidden already, as in `${DB_PASSWORD}` and `sk-...4f2a`."""
    return bool(_TEMPLATE.search(value))


def is_stock(value: str) -> bool:
    """Whether `value` is what people type when any key will do: `anything`, `not-needed`, `sk-1234`."""
    return len(value) <= 64 and bool(_STOCK.fullmatch(value))


def is_sample(value: str) -> bool:
    """Whether `value` is made up, as in a manual or a model's sample code."""
    return bool(_SAMPLE.search(value))


def is_generated(value: str) -> bool:
    """Whether `value` looks like a machine's random token, and not like a word or an identifier."""
    is_a_token = len(value) >= 12 and bool(_TOKEN.fullmatch(value))
    return is_a_token and bool(_RANDOM.search(value[:64]) or looks_random(value)) and not is_stock(value)


def looks_random(value: str) -> bool:
    """Whether `value` was drawn at random, from any alphabet. A password manager's `gfI)$_gG7&X(hmlk` was.

    In names and in code, most letters are followed by a letter that is common after them. In random text few are.
    """
    value = value[:64]
    if not _PRINTABLE.fullmatch(value) or _PARTLY_HIDDEN.search(value):
        return False
    words = _WORD_IN_A_NAME.findall(value)
    letters, digits = sum(map(len, words)), sum(map(str.isdigit, value))
    has_many_parts = sum(map(value.count, "-_.")) > len(value) / 5  # as `qwen3-vl-30b-a3b` has
    if has_many_parts or letters < len(value) / 3 or letters + digits < len(value) / 2:
        return False
    common = sum(pair in _COMMON_PAIRS for word in words for pair in pairwise(word.lower()))
    return common < 0.4 * (letters + digits)


def speaks_of_a_password(text: str) -> bool:
    return bool(_SPEAKS_OF_A_PASSWORD.search(text))


def is_distinctive(value: str) -> bool:
    """Whether a text that holds `value` must be quoting it. A word or two could be there by chance."""
    if len(value) < 8 or is_stock(value):
        return False
    return not _WORDS.fullmatch(value) or len(value) > (20 if value.isalpha() else 15) or is_generated(value)
