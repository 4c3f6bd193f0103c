"""Read a name and the value beside it in free text, and judge whether that value is a credential.

The same words mean different things in different places. `DB_PASSWORD=hunter2` on a line of its own is a password,
`password=new_password2` is source code, and `PASS: test_login_2fa` is a test report. So an `Assignment` notes how the
two were written, and the judgement asks for more evidence the less that looks like a setting.
"""

import re
from enum import Enum, auto
from functools import lru_cache

from msgspec import Struct

from ratatoskr.core.credentials import names

SCHEME = r"(?i:bearer|basic|token|digest|key|api-?key|negotiate|bot) +"
# A call, a variable or an attribute.
CODE = re.compile(r"[(\[{]|^[$%]|^(?:[A-Za-z_]+|[a-z]{2,}\d+)(?:(?:\??\.|->|::)[A-Za-z_]\w*)+$")

_QUOTE = r"""\\{0,3}["']"""
# Tools print a margin before each line: a line's number, grep's `file:12:` or `file-13-`, or a diff's sign.
_TO_THE_NEXT_LINE = r"\s{0,40}+(?:\S{0,200}?[\t→:|│+-] {0,40}+)??"
# The name and the value are two fields of one entry, as in a Kubernetes `env` list or `<add key="..." value="...">`.
_NEXT_FIELD = (
    rf"(?:{_QUOTE}|</\w{{1,12}}>)?(?:,| \{{)?[ \t]{{0,40}}+(?:\r?\n{_TO_THE_NEXT_LINE})?(?:{_QUOTE}|<)?"
    rf"(?:[A-Za-z]{{0,12}}Value|value|default(?= *=)|string(?=>))(?:{_QUOTE})? {{0,8}}+[:=>] {{0,8}}+"
)
# A command's words are the items of a list, as `docker inspect` and a Kubernetes `args` print them.
_NEXT_ITEM = rf"(?:{_QUOTE},\r?\n {{0,40}}+|(?:{_QUOTE})?\r?\n{_TO_THE_NEXT_LINE}- )(?![\"']?-)"
_IN_YAML = r": (?:[&!][\w!-]{1,40} |[|>][+-]?\r?\n {1,40}+)"  # after an anchor or a tag, or as a block
_OR_ELSE = r""" (?:\|\||\?\?|or) (?=["'])"""  # the default of a variable in code
_SIGN = (
    rf"(?:: \w{{1,12}} = |{_IN_YAML}|:\*\* "
    r"|[ \t]{0,48}+(?::=|=>|[=:|│])[ \t]{0,48}+|%3[Dd]|>| is:? )"
)
AFTER_A_HINT = re.compile(
    r"(?P<rest>\w{0,32}+(?:-\w{1,16}+){0,3}+)"
    rf"(?P<link>{_OR_ELSE}|(?:\\{{0,3}}[\"'*`\]]){{0,2}}{_SIGN}|(?P<field>{_NEXT_FIELD})|(?P<item>{_NEXT_ITEM})"
    r"|[\"'], ?|\((?=[\"'])|[ \t]{1,48}+)"
    rf"(?P<quote>b?\\{{0,3}}[\"'`]{{1,2}}|\*{{1,2}}(?=[^\s*]{{1,256}}+\*(?!\S*\w)))?(?P<scheme>{SCHEME})?+",
    re.ASCII,
)

_VALUE = re.compile(r"[^\s\"'`,;&<}\\]*[^\s\"'`,;&<}\\.*)]")
_QUOTED = {quote: re.compile(rf"[^{quote}\r\n\\]{{1,256}}+(?=\\*{quote})") for quote in "\"'"}
# A password may hold any sign. Where its line has nothing else, it is known to end with the line.
# Google prints a password for an app as four groups of four letters.
_TO_THE_END_OF_THE_LINE = re.compile(
    r"(?:[a-z]{4}(?: [a-z]{4}){3}|[^\s\"'`]{1,256}+)(?=[ \t]{0,80}+(?:[\r\n|│]|(?<=\s)#|\Z))"
)
_NEXT_SETTING = re.compile(r"[;&,](?:[A-Za-z][a-z_]{2,}(?:[A-Z][a-z]+)*|[A-Z_]{3,})=|</[\w:-]+>|\\[nrt]")
_ENDS_AS_CODE_DOES = re.compile(r"[;&,]\w+=|[,;\\]$|^[^(\[{]*[)\]}]+$")
_A_WORD_FOLLOWS = re.compile(r" [\w./\\-]")
_INSIDE_AN_ELEMENT = re.compile(r"[^\s<]{1,256}+(?=</)")
_STARTS_A_LINE = re.compile(r"(?:^|[\n\t→:|│]|\\n|\b(?:export|set(?:env|x| -\w+)?|ENV|ARG)|declare -x)[ +#-]*\Z")
_CALL = re.compile(r"[\w.]+[(\[].*[)\]][,;]?")
_ATTRIBUTE = re.compile(r"[A-Za-z_]+(?:\.[A-Za-z_]\w*)+")
_WORDS = re.compile(r"[A-Za-z]+(?:[-_][A-Za-z]+){2,}|[A-Za-zÀ-ӿ]{4,}")  # in other scripts, it is a form's label
_NAMES_WHERE_IT_IS_KEPT = re.compile(r"(?i)secret|cred|key|token|hash|env|conf|vault")
_VARIABLE_IN_CODE = re.compile(r"(?=.*(?i:pass|pw|secret|token|key))[a-z]+(?:_[a-z]+|[A-Z][a-z]+)+_?\d?")
_TYPE_OF_A_KEY = re.compile(r"[A-Z]\w*(?:Key|Token|Credentials?)")
_SETTER = re.compile(r"(?:^|\.)(?:set|with)(?:[A-Z]|_[a-z])\w+$")
_CONSTANT = re.compile(r"[A-Z]+(?:_[A-Z\d]+)+")
_TYPED_BY_A_PERSON = re.compile(r"[\d!@#$%^*+?]")
_STATE_OR_TYPE = re.compile(  # what follows "password:" in a report, a form's rules or a declaration
    r"[A-Z][a-z]+[A-Z]\w*|\w+(?:ed|ing|able)|(?i:ok(?:ay)?|(?:in)?(?:valid|correct)|wrong|(?:mis)?match|hidden|(?:un|re)?set"
    r"|unknown|weak|strong|good|present|absent|blank|error|fail(?:ure)?|success|done|same|none|null|nil|undefined|prompt"
    r"|str|bytes|bool(?:ean)?|int(?:eger)?|number|object|value|input|field|data|hash|mandatory|never|always)"
)
_GOES_ON_IN_CODE = re.compile(r"[,({\[]\s*\n[^\n]*\Z")  # as the line before an argument or a property does
_NEARBY = 2000  # characters in which a variable would be set or used
_JUDGED = 64  # characters of a value. Otherwise a long run of names would take time that grows with its square.


class Link(Enum):
    """What stands between a name and its value."""

    EQUALS = auto()  # with no spaces, as in a shell or a connection string
    FIELD = auto()  # the syntax of a file of settings or of source code, such as `: `, ` = ` or `>`
    WORDS = auto()  # "is"
    SPACE = auto()  # as after a flag, or between the columns of a table
    COMMA = auto()  # as between a function's arguments


class Assignment(Struct, frozen=True, kw_only=True):
    name: str
    link: Link
    value: str  # only the start of a long one
    start: int
    end: int
    has_scheme: bool  # such as `Bearer`
    is_quoted: bool
    is_whole_line: bool
    is_before_a_word: bool  # as in `PGPASSWORD=maple psql`
    is_only_text: bool  # it is quoted, or a lone word that nothing around it suggests to be a variable

    @property
    def is_flag(self) -> bool:
        return self.name.startswith("--") or bool(re.fullmatch(r"-[A-Za-z]+", self.name))

    @property
    def is_variable(self) -> bool:
        """Whether it is written as an environment variable is."""
        return self.link is Link.EQUALS and self.name.isupper()


def read_assignment(text: str, name: str, after: re.Match[str]) -> Assignment | None:
    """`after` is a match of `AFTER_A_HINT`, which ends where the value starts."""
    start, link, quote = after.end(), _link_of(after), (after["quote"] or "")[-1:]
    if link is Link.SPACE and not _takes_a_value_after_a_space(name):
        return None
    if (after["item"] and not name.startswith("--")) or (after["link"] == "(" and not _SETTER.search(name)):
        return None
    whole = _QUOTED[quote].match(text, start) if quote in _QUOTED else None
    is_a_passphrase = link is Link.EQUALS and name.isupper() and names.is_password_name(name)
    if whole and " " in whole[0] and (not is_a_passphrase or whole[0].startswith(" ")):
        whole = None
    if after["link"] == ">" and not (whole := _INSIDE_AN_ELEMENT.match(text, start)):  # as in `user:<password>@host`
        return None
    is_quoted, is_whole_line = whole is not None, False
    if not (quote or whole) and (line := _TO_THE_END_OF_THE_LINE.match(text, start)) and _is_one_value(line[0]):
        name_start = after.end("rest") - len(name)
        is_whole_line = bool(_STARTS_A_LINE.search(text[max(name_start - 60, 0) : name_start]))
        whole = line if is_whole_line else None
    if not (value := whole or _VALUE.match(text, start, start + _JUDGED)):
        return None
    return Assignment(
        name=name,
        link=link,
        value=value[0],
        start=start,
        end=value.end(),
        has_scheme=bool(after["scheme"]),
        is_quoted=is_quoted,
        is_whole_line=is_whole_line,
        is_before_a_word=bool(_A_WORD_FOLLOWS.match(text, value.end())),
        is_only_text=is_quoted or (is_whole_line and not _may_be_a_variable(text, *value.span())),
    )


def _is_one_value(rest_of_line: str) -> bool:
    if _NEXT_SETTING.search(rest_of_line):
        return False
    if not _ENDS_AS_CODE_DOES.search(rest_of_line):
        return True
    # A random password may end in a comma or a bracket. After a key of only letters and digits, that is punctuation.
    return _is_random(rest_of_line) and not names.is_generated(rest_of_line.rstrip(",;)]}\\"))


def _is_random(value: str) -> bool:
    """Terse code such as `d[k][0].get(x)` has no words either, but it is short and in one case."""
    has_both_cases = not (value.islower() or value.isupper())
    is_code = _CALL.fullmatch(value) and len(value) < 40 and not re.search(r"[!@#$%^&~;]\w", value)
    return (has_both_cases or len(value) >= 32) and not is_code and names.looks_random(value)


def _may_be_a_variable(text: str, start: int, end: int) -> bool:
    """A variable is set or used nearby, or stands among a call's arguments or an object's properties."""
    if not _WORDS.fullmatch(text, start, end):
        return True
    before, word = text[max(start - _NEARBY, 0) : start], re.escape(text[start:end])
    uses = re.compile(rf"\b{word}(?:\s*=|[.(,)]|: )|[(,] ?{word}\b")
    return bool(_GOES_ON_IN_CODE.search(before[-200:]) or uses.search(before) or uses.search(text, end, end + _NEARBY))


def end_of_value(text: str, assignment: Assignment) -> int:
    rest = _VALUE.match(text, assignment.start)
    return max(assignment.end, rest.end() if rest else 0)


@lru_cache(4096)
def _takes_a_value_after_a_space(name: str) -> bool:
    """After a lone word such as "key" or "token", what follows is prose."""
    return "_" in name or name.startswith("-") or name.lower() == "bearer" or names.is_password_name(name)


def _link_of(after: re.Match[str]) -> Link:
    link = after["link"]
    if link == "=":
        return Link.EQUALS
    if after["field"] or link == " || ":
        return Link.FIELD
    if after["item"] or not link.strip(" \t|│"):
        return Link.SPACE
    if link.endswith((",", ", ")):
        return Link.COMMA
    return Link.WORDS if " is" in link else Link.FIELD


def is_secret_in_a_log(assignment: Assignment) -> bool:
    """In a log line, any value after a credential's name is taken for one."""
    name, link, value = assignment.name, assignment.link, assignment.value
    if is_secret(assignment, in_a_reply=True):
        return True
    if link in (Link.SPACE, Link.COMMA) and not name.startswith("--"):
        return False
    is_prose = value.isalpha() and (link in (Link.WORDS, Link.SPACE) or name.lower() == "secret")
    return not is_prose and _may_be_one(assignment) and names.is_secret_field(name, value)


def is_secret(assignment: Assignment, *, in_a_reply: bool) -> bool:
    """A prompt is replayed and sent again, so a false alarm costs most there. A reply is only shown."""
    name, value = assignment.name, assignment.value
    if assignment.link is Link.SPACE and name.lower() == "bearer":
        return names.is_generated(value) or (in_a_reply and len(value) >= 8 and not value.isalpha())
    if not _is_a_setting(assignment):
        return False
    if (assignment.is_quoted or assignment.is_whole_line) and _is_random(value) and _may_be_a_random_secret(assignment):
        return True  # whatever its signs would mean in code or in a template
    if not _may_be_one(assignment) or _is_an_example(assignment):
        return False
    if _is_a_typed_password(assignment):
        return True
    if not names.is_secret_field(name, value):
        return False
    if names.is_generated(value):
        return True
    if assignment.has_scheme and names.is_distinctive(value) and not value.isalpha():
        return True
    if not _TYPED_BY_A_PERSON.search(value) or assignment.link is Link.COMMA:
        return False
    if in_a_reply:
        return len(value) >= (4 if names.is_password_name(name) else 8)
    return names.is_distinctive(value) and _is_given_as_a_secret(assignment)


def _may_be_a_random_secret(assignment: Assignment) -> bool:
    name, value = assignment.name, assignment.value
    is_other_text = names.is_something_else(value) or names.is_sample(value) or _CONSTANT.fullmatch(value)
    return name.strip("-") not in ("PASS", "PWD", "OLDPWD") and not is_other_text and names.is_secret_field(name, value)


def _may_be_one(assignment: Assignment) -> bool:
    name, value = assignment.name, assignment.value
    is_a_test_report = name.strip("-") == "PASS" and assignment.link is not Link.EQUALS
    is_a_folder = name.endswith("PWD") and value.startswith("/")
    is_an_operator = value.startswith(("=", ":"))  # as in `token == x` and `test_token::test_expiry`
    return not (is_a_test_report or is_a_folder or is_an_operator or names.is_something_else(value))


def _is_a_setting(assignment: Assignment) -> bool:
    """Two words side by side are usually prose. They count after a flag, in a table, and in a few kinds of file."""
    name = assignment.name
    if assignment.link is not Link.SPACE or name.startswith("--"):
        return True
    if names.may_name_a_password(name):
        return assignment.is_whole_line or assignment.is_flag or (assignment.is_quoted and name.isupper())
    return assignment.is_whole_line


def _is_an_example(assignment: Assignment) -> bool:
    """Whether the value is made up, is still to be filled in, or is source code that gives the real one."""
    value = assignment.value
    if names.is_stock(value) or names.is_sample(value) or names.is_template(value) or names.is_placeholder(value):
        return True
    name, words = names.snake_case(assignment.name), names.snake_case(value)
    if words in name or words.endswith(f"/{name}") or _CONSTANT.fullmatch(value):  # or an action's "auth/SET_TOKEN"
        return True
    if assignment.is_quoted:
        return False
    if assignment.is_whole_line and assignment.name.isupper():
        is_an_attribute = _ATTRIBUTE.fullmatch(value) and (not assignment.is_variable or names.is_secret_name(value))
        return bool(_CALL.fullmatch(value) or is_an_attribute)
    return bool(CODE.search(value) or _VARIABLE_IN_CODE.fullmatch(value) or _TYPE_OF_A_KEY.fullmatch(value))


def _is_a_typed_password(assignment: Assignment) -> bool:
    """A person's password need not look random, so it is known by where it stands."""
    name, link, value = assignment.name, assignment.link, assignment.value
    if not names.may_name_a_password(name):
        return False
    is_literal = assignment.is_quoted or assignment.is_whole_line
    if assignment.is_variable and (is_literal or assignment.is_before_a_word) and names.is_password_name(name):
        return len(value) >= 4
    if link is Link.COMMA and not name.isupper():  # it is a list of names, and not `define("DB_PASSWORD", "...")`
        return False
    if _WORDS.fullmatch(value) and link in (Link.EQUALS, Link.FIELD) and names.is_password_name(name):
        is_about_one = names.speaks_of_a_password(value) or (
            not value.isalpha() and _NAMES_WHERE_IT_IS_KEPT.search(value)
        )
        if assignment.is_only_text and not (is_about_one or _STATE_OR_TYPE.fullmatch(value)):
            return True
    is_passphrase = is_literal and link is not Link.SPACE and name.isupper() and names.is_distinctive(value)
    return is_passphrase or (len(value) >= 6 and bool(_TYPED_BY_A_PERSON.search(value)))


def _is_given_as_a_secret(assignment: Assignment) -> bool:
    name = assignment.name
    if name.startswith("--") or (assignment.link is Link.EQUALS and name[0].isupper()):
        return True
    is_literal = assignment.is_quoted or assignment.is_whole_line
    return is_literal and (name.isupper() or names.snake_case(name).endswith("_secret"))
