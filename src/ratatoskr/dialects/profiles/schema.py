"""These types say what a profile's TOML may hold."""

import re
from collections import Counter
from functools import lru_cache
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import Candidates
from ratatoskr.dialects.profiles.table_rules import Selection, Selector, Table, selectors_in
from ratatoskr.dialects.profiles.templates import PLACEHOLDER, names_in

VERSION = 1
HEADER_PREFIX = "header:"  # in `keep`, a response header instead of a JSON Pointer
VERSION_SEGMENT = r"/v\d+[a-z\d]*(?=/|$)"

FIXED_ROLES = ("choices", "session", "turn", "cancel", "resume", "history")
_TABLE_OR_KEY = re.compile(r"""\s*(?:\[+([\w.\-"' ]+)\]+\s*(?:#|$)|([\w.\-"']+)\s*=)""")


class Route(Struct, kw_only=True, forbid_unknown_fields=True, frozen=True):
    route: str  # "POST /v1/sessions/{session}/turns"
    body: Any = None
    form: dict[str, Any] | None = None
    key_env: str = ""  # for a route that takes another key than the profile's
    headers: dict[str, str] = {}
    keep: dict[str, Candidates] = {}

    @property
    def method(self) -> str:
        return self.route.split()[0]

    @property
    def target(self) -> str:
        return self.route.split()[1]

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def placeholders(self) -> set[str]:
        return names_in([self.route, self.body, self.form, self.headers])

    def pattern(self) -> re.Pattern[str]:
        return path_pattern(self.path)


class Choices(Route, kw_only=True, frozen=True):
    items: Candidates = ""
    id: Candidates = "/id"
    label: Candidates = []
    strip_prefix: str = ""


class TurnRoute(Route, kw_only=True, frozen=True):
    also: list[str] = []  # other paths at which a recorded request is a turn
    makes_session: bool = False  # the client makes up the session's id

    def serves(self, path: str) -> re.Match[str] | None:
        return next(filter(None, (path_pattern(known).search(path) for known in (self.path, *self.also))), None)


class MessageRule(Selector, kw_only=True, frozen=True):
    needs = "text"
    text: Candidates
    name: Candidates = []


class HistoryRoute(Route, kw_only=True, frozen=True):
    """One item of the reply that several rules select gives its messages in the order of these fields."""

    user: MessageRule | list[MessageRule] = []
    call: MessageRule | list[MessageRule] = []
    result: MessageRule | list[MessageRule] = []
    assistant: MessageRule | list[MessageRule] = []


class Resume(Route, kw_only=True, frozen=True):
    cursor: Candidates = []  # where events hold their position, for a server that sends no `id:`
    attempts: Annotated[int, Meta(ge=1, le=100)] = 5


class Channel(Route, kw_only=True, frozen=True):
    refresh: Literal["once", "turn", "stream"] | Annotated[float, Meta(ge=0.1, le=86400)] = "turn"


class ProfileSettings(Struct, kw_only=True, forbid_unknown_fields=True, frozen=True):
    version: int
    description: str = ""
    spec_pin: str = ""
    dialect: str = ""
    events: Table | None = None
    key_env: str = ""
    conform_prompt: str = "Count from 1 to 20."
    hosts: list[str] = []
    headers: dict[str, str] = {}
    choices: Choices | None = None
    session: Route | None = None
    turn: TurnRoute | None = None  # a profile without one can only read
    cancel: Route | None = None
    resume: Resume | None = None
    history: HistoryRoute | None = None
    channels: dict[str, Channel] = {}


class Profile(ProfileSettings, kw_only=True, frozen=True):
    name: str  # a built-in's name, or a file's name with its suffix, so that the two never collide
    location: str  # what to call it in a message
    source: str

    def routes(self) -> dict[str, Route]:
        """Return every route by its role: choices, session, turn, cancel, resume, history, then the side channels."""
        fixed = {role: route for role in FIXED_ROLES if (route := getattr(self, role))}
        return {**fixed, **self.channels}

    def role_of(self, method: str, path: str) -> str | None:
        """Return the role of a request that another client made: that of the route which spells out most of its
        path.
        """
        if self.turn and self.turn.method == method and self.turn.serves(path):
            return "turn"
        routes = {role: route for role, route in self.routes().items() if route.method == method and route.path != "/"}
        fitting = [role for role, route in routes.items() if route.pattern().search(path)]
        return max(fitting, key=lambda role: len(PLACEHOLDER.sub("", routes[role].path)), default=None)

    def key_of(self, role: str) -> str:
        """Return the dotted key of a role's table."""
        return f"channels.{role}" if role in self.channels else role

    def line_of(self, key: str) -> int | None:
        return line_of(self.source, key)


@lru_cache(256)
def path_pattern(path: str) -> re.Pattern[str]:
    """To `search` a URL's path with, under any prefix and version. Each placeholder is a named group."""
    version = re.match(VERSION_SEGMENT, path)
    parts = PLACEHOLDER.split(path[version.end() if version else 0 :].rstrip("/"))
    pattern = f"(?:{VERSION_SEGMENT})?" if version else ""
    for index, part in enumerate(parts):
        if index % 2 == 0:
            pattern += re.escape(part)
        else:
            pattern += "[^/]+" if part in parts[1:index:2] else f"(?P<{part}>[^/]+)"
    return re.compile(f"{pattern}/?$")


def line_of(source: str, key: str) -> int | None:
    """Return the line that sets a dotted key, or failing that the nearest table around it."""
    table, repeats = "", Counter[str]()
    wanted = re.sub(r"\[(\d+)\]", r".\1", key) + "."
    found: tuple[int, int | None] = 0, None
    for number, line in enumerate(source.split("\n"), 1):
        if match := _TABLE_OR_KEY.match(line):
            name = re.sub(r"""["' ]""", "", match[1] or match[2])
            if line.lstrip().startswith("[["):
                repeats[name] += 1
                name += f".{repeats[name] - 1}"
            table = f"{name}." if match[1] else table
            dotted = table if match[1] else f"{table}{name}."
            if wanted.startswith(dotted) and len(dotted) > found[0]:
                found = len(dotted), number
    return found[1]


def messages_in(route: HistoryRoute, reply: Json) -> list[dict[str, str]]:
    """Each message has a `role` (user, call, result or assistant) and a `text`. The outermost `*` gives their order."""
    found = []
    for key, rule in selectors_in(route):
        assert isinstance(rule, MessageRule)
        role = key.partition("[")[0]
        for item in Selection(key, rule)(reply):
            value = item.pick(rule.text, str if role in ("user", "assistant") else object)
            if text := f"{item.text(rule.name)} {'' if value is None else jsontext.display(value)}".strip():
                found.append((item.place[:1], {"role": role, "text": text}))
    return [message for _, message in sorted(found, key=lambda pair: pair[0])]
