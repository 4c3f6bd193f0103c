"""What a profile's TOML may hold."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ratatoskr.dialects.pointers import Candidates
from ratatoskr.profiles.table_rules import Table
from ratatoskr.profiles.templates import PLACEHOLDER, names_in

VERSION = 1
HEADER_PREFIX = "header:"  # in `keep`, a response header instead of a JSON Pointer
VERSION_SEGMENT = r"/v\d+[a-z\d]*(?=/|$)"


class Route(Struct, kw_only=True, forbid_unknown_fields=True, frozen=True):
    route: str  # "POST /v1/sessions/{session}/turns"
    body: Any = None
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
        return names_in([self.route, self.body, self.headers])

    def pattern(self) -> re.Pattern[str]:
        """To `search` a URL's path with, under any prefix and version. Each placeholder is a named group."""
        version = re.match(VERSION_SEGMENT, self.path)
        parts = PLACEHOLDER.split(self.path[version.end() if version else 0 :].rstrip("/"))
        pattern = f"(?:{VERSION_SEGMENT})?" if version else ""
        for index, part in enumerate(parts):
            if index % 2 == 0:
                pattern += re.escape(part)
            else:
                pattern += "[^/]+" if part in parts[1:index:2] else f"(?P<{part}>[^/]+)"
        return re.compile(f"{pattern}/?$")


class Choices(Route, kw_only=True, frozen=True):
    items: Candidates = ""
    id: Candidates = "/id"
    label: Candidates = []
    strip_prefix: str = ""


class Resume(Route, kw_only=True, frozen=True):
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
    hosts: list[str] = []
    headers: dict[str, str] = {}
    choices: Choices | None = None
    session: Route | None = None
    turn: Route | None = None  # a profile without one can only read
    cancel: Route | None = None
    resume: Resume | None = None
    channels: dict[str, Channel] = {}


class Profile(ProfileSettings, kw_only=True, frozen=True):
    name: str  # a built-in's name, or a file's name with its suffix, so that the two never collide
    location: str  # what to call it in a message
    source: str

    def routes(self) -> dict[str, Route]:
        """Every route by its role: choices, session, turn, cancel, resume, then the side channels."""
        fixed = {role: route for role in FIXED_ROLES if (route := getattr(self, role))}
        return {**fixed, **self.channels}

    def line_of(self, key: str) -> int | None:
        return line_of(self.source, key)


FIXED_ROLES = ("choices", "session", "turn", "cancel", "resume")
_TABLE_OR_KEY = re.compile(r"""\s*(?:\[+([\w.\-"' ]+)\]+\s*(?:#|$)|([\w.\-"']+)\s*=)""")


def key_of(role: str) -> str:
    """The dotted key of a role's table."""
    return role if role in FIXED_ROLES else f"channels.{role}"


def line_of(source: str, key: str) -> int | None:
    """The line that sets a dotted key, or failing that the nearest table around it."""
    table = ""
    found: tuple[int, int | None] = 0, None
    for number, line in enumerate(source.split("\n"), 1):
        if match := _TABLE_OR_KEY.match(line):
            name = re.sub(r"""["' ]""", "", match[1] or match[2])
            table = f"{name}." if match[1] else table
            dotted = table if match[1] else f"{table}{name}."
            if f"{key}.".startswith(dotted) and len(dotted) > found[0]:
                found = len(dotted), number
    return found[1]
