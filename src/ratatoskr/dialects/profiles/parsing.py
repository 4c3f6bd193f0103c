"""Parse and check a profile. A mistake is reported with its file, line, key and reason."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.pointer import candidates_in, leaves
from ratatoskr.core.records import HTTP_TOKEN
from ratatoskr.core.settings import Mistake, hint, parse_toml, typed
from ratatoskr.dialects.profiles.schema import (
    FIXED_ROLES,
    HEADER_PREFIX,
    VERSION,
    Channel,
    Profile,
    ProfileSettings,
    Route,
    line_of,
)
from ratatoskr.dialects.profiles.table_rules import selectors_in
from ratatoskr.dialects.profiles.templates import names_in

_ALWAYS_KNOWN = {"key", "choice", "session", "uuid"}

_KNOWN_IN_A_TURN = {"prompt", "messages"}

_ROUTE = re.compile(r"[A-Z]+ +/(?!/)[^\s#]*")

_KNOWN_ONLY_IN = {"turn": _KNOWN_IN_A_TURN, "resume": {"cursor"}}


def checked_profile(source: str, name: str, location: str, dialect_names: Iterable[str]) -> Profile:
    """Parse a profile. `dialect_names` is read only as far as the dialect that the profile names, if it names one."""
    try:
        settings = _convert(parse_toml(source, location))
        profile = Profile(**msgspec.structs.asdict(settings), name=name, location=location, source=source)
        _check(profile, dialect_names)
    except Mistake as mistake:
        line = line_of(source, mistake.key)
        raise RatatoskrError(f"{location}{f':{line}' if line else ''}: {mistake}") from None
    return profile


def _convert(document: dict[str, Any]) -> ProfileSettings:
    version = document.get("version")
    if version != VERSION:
        newer = isinstance(version, int) and version > VERSION
        raise Mistake("version", f"{version} needs a newer Ratatoskr" if newer else f"must be {VERSION}")
    channels = document.get("channels")
    for role, channel in channels.items() if isinstance(channels, dict) else ():
        try:
            typed(channel, Channel, f"channels.{role}")  # msgspec would not say which channel
        except Mistake as mistake:
            if mistake.key != f"channels.{role}.refresh":
                raise
            raise Mistake(mistake.key, 'expected "once", "turn", "stream" or a number of seconds from 0.1') from None
    return typed(document, ProfileSettings)


def _check(profile: Profile, dialect_names: Iterable[str]) -> None:
    _check_dialect(profile, dialect_names)
    _check_variable("key_env", profile.key_env)
    # A channel could be called history before there was such a route.
    for role in profile.channels.keys() & {*FIXED_ROLES, "log", ""} - (set() if profile.history else {"history"}):
        raise Mistake(f"channels.{role}", "this name is reserved")
    known_values = _ALWAYS_KNOWN.union(*(route.keep for route in profile.routes().values()))
    _check_headers("headers", profile.headers, known_values)
    for role, route in profile.routes().items():
        _check_route(profile.key_of(role), route, known_values | _KNOWN_ONLY_IN.get(role, set()))
    _check_routes_are_complete(profile, known_values)
    for key, pointer in chain(_field_pointers(profile), _rule_pointers(profile)):
        if pointer and not pointer.startswith("/"):
            raise Mistake(key, f'a JSON Pointer starts with a slash, as in "/{pointer.replace(".", "/")}"')


def _check_dialect(profile: Profile, dialect_names: Iterable[str]) -> None:
    if bool(profile.dialect) == bool(profile.events):
        raise Mistake("dialect", "give either a dialect's name or an [events] table")
    if not profile.dialect:
        return
    known = []
    for name in dialect_names:
        if name == profile.dialect:
            return
        known.append(name)
    raise Mistake("dialect", f"there is no dialect {profile.dialect}{hint(profile.dialect, known)}")


def _check_routes_are_complete(profile: Profile, known_values: set[str]) -> None:
    if profile.resume and profile.resume.cursor == [] and "cursor" in profile.resume.placeholders - known_values:
        raise Mistake("resume.cursor", 'must say where events hold {cursor}, as in cursor = "/index"')
    if profile.history and not any(selectors_in(profile.history)):
        raise Mistake("history", 'must say where the messages are, as in user = { text = "/turns/*/prompt" }')
    if profile.turn and not profile.turn.placeholders & _KNOWN_IN_A_TURN:
        raise Mistake("turn.body", "needs {prompt} or {messages}, or what you type would not be sent")
    if profile.session and "session" not in profile.session.keep:
        raise Mistake("session.keep", 'must say where the id is, as in keep = { session = "/id" }')


def _check_variable(key: str, name: str) -> None:
    if name and not name.isidentifier():
        raise Mistake(key, "must be the name of an environment variable, not the key itself")


def _check_route(key: str, route: Route, known: set[str]) -> None:
    if not _ROUTE.fullmatch(route.route):
        raise Mistake(f"{key}.route", f'expected a method and a path, as in "POST /v1/chat"; found "{route.route}"')
    _check_placeholders(f"{key}.route", route.route, known)
    _check_headers(f"{key}.headers", route.headers, known)
    _check_variable(f"{key}.key_env", route.key_env)
    if route.form is not None and route.body is not None:
        raise Mistake(f"{key}.form", "give either a body or a form")
    field, content = ("body", route.body) if route.form is None else ("form", route.form)
    _check_placeholders(f"{key}.{field}", content, known)
    for pointer, value in leaves(content):
        if not isinstance(value, str | int | None) and not (isinstance(value, float) and math.isfinite(value)):
            raise Mistake(f"{key}.{field}{pointer.replace('/', '.')}", f"JSON cannot hold {value}; put it in quotes")
    for name in route.keep.keys() & {"key", "uuid", *_KNOWN_IN_A_TURN}:
        raise Mistake(f"{key}.keep.{name}", "this name is reserved")


def _check_headers(key: str, headers: dict[str, str], known: set[str]) -> None:
    for name, value in headers.items():
        if not HTTP_TOKEN.fullmatch(name) or not value.isprintable():
            raise Mistake(f"{key}.{name}", "not a valid HTTP header")
        _check_placeholders(f"{key}.{name}", value, known)


def _check_placeholders(key: str, template: Any, known: set[str]) -> None:
    for name in sorted(names_in(template) - known):
        raise Mistake(key, f"nothing gives {{{name}}} a value{hint(name, known)}")


def _field_pointers(profile: Profile) -> Iterator[tuple[str, str]]:
    """Yield each pointer that is not in a rule, after its key."""
    for role, route in profile.routes().items():
        for name, candidates in route.keep.items():
            for pointer in candidates_in(candidates):
                if not pointer.startswith(HEADER_PREFIX):
                    yield f"{profile.key_of(role)}.keep.{name}", pointer
    fields = {"choices": ("items", "id", "label"), "events": ("name_at", "folded_at"), "resume": ("cursor",)}
    for section, names in fields.items():
        if settings := getattr(profile, section):
            for name in names:
                yield from ((f"{section}.{name}", pointer) for pointer in candidates_in(getattr(settings, name)))


def _rule_pointers(profile: Profile) -> Iterator[tuple[str, str]]:
    """Yield each pointer in a rule, after its key. A rule with an empty `event` or `text` is a mistake."""
    for section, settings in (("events", profile.events), ("history", profile.history)):
        if settings is None:
            continue
        for key, rule in selectors_in(settings):
            for field in ("event", rule.needs):
                if getattr(rule, field, None) == [] and field in ("event", "text"):
                    raise Mistake(f"{section}.{key}.{field}", "is empty")
            for field, pointers in (rule.fields() | rule.conditions()).items():
                yield from ((f"{section}.{key}.{field}", pointer) for pointer in pointers)
