"""Find passwords by their place in a well-known command or file, where no name stands beside them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.found import Credential, Form, ignoring, shifted

_OTHER_WORDS = r"(?:[^|;&\n]|(?<=\\)\n){0,200}?"  # of the same command, which may go on in the next line
_WORD = r"""(?:\\?["'](?P<quoted>[^"'\r\n\\]{1,200})\\?["']|(?P<bare>[^\s"'`;|&\\-][^\s"'`;|&\\]{0,200}+))"""
_USER_IN_CODE = r"""(?:["'][^\n"']{1,100}["']|[\w.]{0,40}(?i:user(?:name)?|e?mail|login))"""
_LOGIN_IN_CODE = rf"""(?i:auth=?|\.login)\({_USER_IN_CODE}, ?["'](?P<quoted>[^\s"'\\]{{6,200}})["']\)"""
_NETRC_LOGIN = rf"\s+login \S{{1,255}}\s+(?:account \S{{1,255}}\s+)?password {_WORD}"


def _flag(programs: str, flag: str) -> str:
    return rf"\b(?:{programs})(?= ){_OTHER_WORDS}(?<=\s){flag}{_WORD}"


# Each hint, with the pattern that is tried where it starts. The password is the group `quoted` or `bare`.
_PATTERNS = {
    **dict.fromkeys(("mysql", "mariadb"), _flag(r"mysql\w*|mariadb[\w-]*", r"-p(?!(?:rint0?|erm|ath|rune)\b)")),
    "mongo": _flag("mongo(?:sh|dump|restore|import|export)?", "-p ?"),
    "redis-cli": _flag("redis-cli", "-a "),
    "sshpass": rf"sshpass +-p ?{_WORD}",
    "sqlcmd": _flag("sqlcmd", "-P ?"),
    "ldap": _flag("ldap(?:search|add|modify|delete|whoami)", "-w "),
    "mosquitto_": _flag("mosquitto_[ps]ub", "-P "),
    "twine upload ": _flag("twine upload", "-p "),
    "smbclient ": _flag("smbclient", r"-U ?[^\s%]{1,100}%"),
    "gh secret set ": _flag("gh secret set", "(?:--body|-b) "),
    **dict.fromkeys(("http -a ", "https -a "), rf"https? -a [\w.@-]{{1,100}}:{_WORD}"),
    "sqlplus ": r"sqlplus (?:-\w+ )*\w+/(?P<bare>[^\s\"'@]{1,200})",
    "curl ": _flag("curl", r"""(?:-b|--cookie) ["']?[\w.-]{1,100}=(?=[\w%.+/=-]{16})"""),
    **dict.fromkeys(("auth=(", "auth(", ".login("), _LOGIN_IN_CODE),
    "_headers=": r"""_HEADERS=["']?[\w-]{1,100}=(?P<bare>[\w+/=-]{20,200}+)(?![%:.])""",  # OpenTelemetry's exporter
    "zip -": rf"zip(?: -\w+){{0,4}} -P {_WORD}",
    "htpasswd -": rf"htpasswd -(?=\w*b)(?:\w*n\w*|\w+ \S+) \S+ {_WORD}",
    " login -": rf" login(?= -){_OTHER_WORDS}(?<=\s)-p {_WORD}",  # docker, podman, az, oc and the like
    "docker login ": _flag("docker login", "-p "),
    " pass:": rf"(?:(?<=-passin)|(?<=-passout)|(?<=-pass)|(?<=-password)) pass:{_WORD}",  # openssl
    "--password-stdin": rf"echo (?:-n )?{_WORD} *\|{_OTHER_WORDS}--password-stdin$",
    "sudo -s": rf"echo {_WORD} *\| *sudo -S$",
    "chpasswd": r"""echo ["']?[\w.-]+:(?P<bare>[^\s"']+)["']? *\| *(?:sudo )?chpasswd$""",
    "identified ": rf"(?i:identified (?:with \w+ )?by) (?=\\?[\"']){_WORD}",  # SQL
    "machine ": rf"machine \S{{1,255}}{_NETRC_LOGIN}",
    "default login ": rf"default{_NETRC_LOGIN}",
    ":5432:": r":5432:[\w*-]{1,63}:[\w*.@-]{1,63}:(?P<bare>[^\s\"']{1,200})(?![^\r\n])",  # .pgpass
    "@tcp(": r"(?<![\w.-])[\w.-]+:(?P<bare>[^\s\"':]+)@tcp\($",  # Go's MySQL driver
    ":oracle:": r":oracle:\w+:\w+/(?P<bare>[^\s\"'@]{1,200})@",
}
# These patterns end with their hint instead, and start up to so many characters before it.
_REACH_BACK = {"--password-stdin": 400, "sudo -s": 200, "chpasswd": 200, "@tcp(": 200}
_SECRET_KINDS = ("kind: secret", 'kind": "secret"', 'kind":"secret"')
FORMAT_HINTS = (*_PATTERNS, *_SECRET_KINDS)

_PORTS = re.compile(r"[\d.:]+:\d+(?:/\w+)?")  # as in `docker run --name mysql -p3306:3306`
# What a tool prints before each line of a file: its number, or a sign if the text is a diff.
_LINE_NUMBER = re.compile(r"(?m)^ *\d{1,6}[\t→:|-]")
_SIGN_IN_A_DIFF = re.compile(r"(?m)^[ +-]")
_IS_A_SECRET = re.compile(r"""\bkind"?: ?"?Secret\b""")
_DATA = re.compile(
    r"(?m)^(?P<indent>[ ]*+)(?:data|stringData):[ \r]*\n(?P<lines>(?:(?P=indent) [^\n]*+\n?)++)"
    r'|"(?:data|stringData)": ?\{(?P<members>[^{}]*+)\}'
)
_ENTRY = re.compile(r"""(?m)(?:^[ ]*+[\w.-]++: ++["']?|"[\w.-]++": ?")([^\s"']{6,}+)["']?(?=,|\s*?$)""")


def in_formats(text: str, hints: Iterable[tuple[str, int]]) -> Iterator[Credential]:
    """`hints` are those of `FORMAT_HINTS` that `text` holds in any case, each with its start."""
    has_a_secret_object = False
    for hint, start in hints:
        if hint in _SECRET_KINDS:
            has_a_secret_object = True
        elif (match := _match(text, hint, start)) and match.lastgroup and _is_a_password(match[match.lastgroup]):
            yield Credential(*match.span(match.lastgroup), match[match.lastgroup], Form.PASSWORD)
    if has_a_secret_object:
        yield from in_kubernetes_secrets(text)


def in_words(arguments: Sequence[str]) -> Iterator[list[Credential]]:
    """The same for a command that is split into words, as one list for each word."""
    line = " ".join(re.sub(r"""[\s"'`;|&\\]""", "_", word) for word in arguments)  # no shell will read these
    hints = [
        (hint, place.start()) for hint in FORMAT_HINTS if hint in line for place in re.finditer(re.escape(hint), line)
    ]
    found, at = list(in_formats(line, hints)), 0
    for word in arguments:
        starts = [credential.start - at for credential in found if at <= credential.start < at + len(word)]
        yield [Credential(start, len(word), word[start:]) for start in starts]
        at += len(word) + 1


def has_a_kubernetes_secret(text: str) -> bool:
    return "Secret" in text and bool(_IS_A_SECRET.search(text))


def in_kubernetes_secrets(text: str) -> Iterator[Credential]:
    """Every value of each `kind: Secret`, in YAML or JSON, whatever its name. An object starts at its `apiVersion`."""
    if has_a_kubernetes_secret(text):
        is_a_diff = text.startswith(("@@ -", "+")) or "\n@@ -" in text
        yield from ignoring(text, _SIGN_IN_A_DIFF if is_a_diff else _LINE_NUMBER, _in_objects)


def _in_objects(text: str) -> Iterator[Credential]:
    at = 0
    for part in text.split("apiVersion"):
        if _IS_A_SECRET.search(part):
            yield from shifted(_data_of(part), at)
        at += len(part) + len("apiVersion")


def _data_of(secret: str) -> Iterator[Credential]:
    for data in _DATA.finditer(secret):
        start, end = data.span("lines" if data["lines"] else "members")
        for entry in _ENTRY.finditer(secret, start, end):
            if _is_a_password(entry[1]):
                yield Credential(*entry.span(1), entry[1])


def _match(text: str, hint: str, start: int) -> re.Match[str] | None:
    pattern = _compiled(hint)
    if hint not in _REACH_BACK:
        return pattern.match(text, start)
    return pattern.search(text, max(start - _REACH_BACK[hint], 0), start + len(hint))


@cache
def _compiled(hint: str) -> re.Pattern[str]:
    """Most texts hold no hint, so no command waits for these to compile."""
    return re.compile(_PATTERNS[hint])


def _is_a_password(value: str) -> bool:
    is_made_up = names.is_stock(value) or names.is_sample(value) or names.is_template(value)
    return not (is_made_up or names.is_placeholder(value) or names.is_something_else(value) or _PORTS.fullmatch(value))
