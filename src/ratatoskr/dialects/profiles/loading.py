"""Find, parse and check a profile. A mistake is reported with its file, line, key and reason."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.pointer import candidates_in, leaves
from ratatoskr.core.records import HTTP_TOKEN
from ratatoskr.core.settings import Mistake, hint, parse_toml, typed
from ratatoskr.core.textfile import read_text
from ratatoskr.dialects.profiles.registry import BUILTIN, dialect_named, dialects, profile_names, profile_source, warn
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
from ratatoskr.dialects.profiles.table_rules import Table, selectors_in
from ratatoskr.dialects.profiles.templates import names_in

_ALWAYS_KNOWN = {"key", "choice", "session", "uuid"}
_KNOWN_IN_A_TURN = {"prompt", "messages"}
_ROUTE = re.compile(r"[A-Z]+ +/(?!/)[^\s#]*")
_KNOWN_ONLY_IN = {"turn": _KNOWN_IN_A_TURN, "resume": {"cursor"}}


def load_profile(name_or_path: str) -> Profile:
    """Return a built-in profile, or else a file, or else an installed package's profile."""
    path = Path(name_or_path).expanduser()
    if name_or_path not in BUILTIN and os.path.exists(path):
        return parse_profile(read_text(path), path.name if path.suffix else f"{path.name}.toml", str(path))
    if name_or_path not in profile_names():
        names = ", ".join(profile_names())
        raise RatatoskrError(f"there is no profile {name_or_path}: it is not a file, and the built-in ones are {names}")
    return builtin_profile(name_or_path)


@cache
def builtin_profile(name: str) -> Profile:
    """Ours, or an installed package's."""
    return parse_profile(profile_source(name), name, f"{'built-in' if name in BUILTIN else 'installed'} profile {name}")


def sound_profiles(names: Iterable[str]) -> Iterator[Profile]:
    """Return the profiles of these names, less any that a package installed with a mistake in it."""
    for name in names:
        try:
            yield builtin_profile(name)
        except RatatoskrError as error:
            warn(str(error))


def key_variable(host: str) -> str | None:
    """Return the environment variable that usually holds the key for a vendor's host."""
    return next((profile.key_env for profile in map(builtin_profile, BUILTIN) if host in profile.hosts), None)


def key_variables(profile: Profile) -> list[str]:
    names = [profile.key_env, *(route.key_env for route in profile.routes().values())]
    return list(dict.fromkeys(filter(None, names)))


def keys_of(profile: Profile) -> dict[str, str]:
    """Return the value of each of the profile's key variables that is set."""
    keys = {name: key for name in key_variables(profile) if (key := os.environ.get(name, "").strip())}
    for name in (name for name, key in keys.items() if not key.isprintable()):
        raise RatatoskrError(f"${name} holds a line break or another control character")
    return keys


def parse_profile(source: str, name: str, location: str) -> Profile:
    try:
        settings = _convert(parse_toml(source, location))
        profile = Profile(**msgspec.structs.asdict(settings), name=name, location=location, source=source)
        _check(profile)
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


def _check(profile: Profile) -> None:
    if bool(profile.dialect) == bool(profile.events):
        raise Mistake("dialect", "give either a dialect's name or an [events] table")
    if profile.dialect and not dialect_named(profile.dialect):
        known = [dialect.name for dialect in dialects()]
        raise Mistake("dialect", f"there is no dialect {profile.dialect}{hint(profile.dialect, known)}")
    _check_variable("key_env", profile.key_env)
    # A channel could be called history before there was such a route.
    for role in profile.channels.keys() & {*FIXED_ROLES, "log", ""} - (set() if profile.history else {"history"}):
        raise Mistake(f"channels.{role}", "this name is reserved")
    known_values = _ALWAYS_KNOWN.union(*(route.keep for route in profile.routes().values()))
    _check_headers("headers", profile.headers, known_values)
    for role, route in profile.routes().items():
        _check_route(profile.key_of(role), route, known_values | _KNOWN_ONLY_IN.get(role, set()))
    if profile.resume and profile.resume.cursor == [] and "cursor" in profile.resume.placeholders - known_values:
        raise Mistake("resume.cursor", 'must say where events hold {cursor}, as in cursor = "/index"')
    if profile.history and not any(selectors_in(profile.history)):
        raise Mistake("history", 'must say where the messages are, as in user = { text = "/turns/*/prompt" }')
    if profile.turn and not profile.turn.placeholders & _KNOWN_IN_A_TURN:
        raise Mistake("turn.body", "needs {prompt} or {messages}, or what you type would not be sent")
    if profile.session and "session" not in profile.session.keep:
        raise Mistake("session.keep", 'must say where the id is, as in keep = { session = "/id" }')
    for key, pointer in _pointers(profile):
        if pointer and not pointer.startswith("/"):
            raise Mistake(key, f'a JSON Pointer starts with a slash, as in "/{pointer.replace(".", "/")}"')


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
        if not isinstance(value, str | int | None) and not (isinstance(value, float) and value - value == 0):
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


def _pointers(profile: Profile) -> Iterator[tuple[str, str]]:
    for role, route in profile.routes().items():
        for name, candidates in route.keep.items():
            key = f"{profile.key_of(role)}.keep.{name}"
            yield from (
                (key, pointer) for pointer in candidates_in(candidates) if not pointer.startswith(HEADER_PREFIX)
            )
    for field in ("items", "id", "label") if profile.choices else ():
        yield from ((f"choices.{field}", pointer) for pointer in candidates_in(getattr(profile.choices, field)))
    table = profile.events or Table()
    for field in ("name_at", "folded_at"):
        yield from ((f"events.{field}", pointer) for pointer in candidates_in(getattr(table, field)))
    yield from (
        ("resume.cursor", pointer) for pointer in candidates_in(profile.resume.cursor if profile.resume else [])
    )
    for section, settings in (("events", table), ("history", profile.history)):
        for key, rule in selectors_in(settings) if settings else ():
            for field in ("event", rule.needs):
                if getattr(rule, field, None) == [] and field in ("event", "text"):
                    raise Mistake(f"{section}.{key}.{field}", "is empty")
            for field, pointers in (rule.fields() | rule.conditions()).items():
                yield from ((f"{section}.{key}.{field}", pointer) for pointer in pointers)
