"""Find, parse and check a profile. A fault is reported with its file, line, key and reason."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ratatoskr.dialects.pointers import each, leaves
from ratatoskr.dialects.registry import DIALECTS
from ratatoskr.dialects.table_rules import Table
from ratatoskr.errors import RatatoskrError
from ratatoskr.profiles.schema import (
    FIXED_ROLES,
    HEADER_PREFIX,
    VERSION,
    Channel,
    Profile,
    Route,
    Settings,
    line_of,
)
from ratatoskr.profiles.templates import names_in

BUILTIN = ("worldtree", "openai-chat", "openai-responses", "anthropic", "gemini", "ollama")
_ALWAYS_KNOWN = {"key", "choice", "session", "uuid"}
_KNOWN_IN_A_TURN = {"prompt", "messages"}
_ROUTE = re.compile(r"[A-Z]+ +/(?!/)[^\s#]*")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_NOT_POINTERS = ("event", "when", "order")
_TOML_WORDS = {"`str`": "a string", "`int`": "an integer", "`object`": "a table", "`array`": "a list"}
_T = TypeVar("_T")


class _Fault(Exception):
    def __init__(self, key: str, reason: str) -> None:
        self.key, self.reason = key, reason


def load_profile(name_or_path: str) -> Profile:
    if name_or_path in BUILTIN:
        return builtin_profile(name_or_path)
    path = Path(name_or_path).expanduser()
    try:
        source = path.read_text("utf-8-sig")
    except FileNotFoundError:
        raise RatatoskrError(
            f"there is no profile {name_or_path}: it is not a file, and the built-in ones are {', '.join(BUILTIN)}"
        ) from None
    except OSError as error:
        raise RatatoskrError(f"cannot read the profile {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise RatatoskrError(f"{path}: a profile is TOML in UTF-8, and this file is not UTF-8") from None
    return parse_profile(source, path.name if path.suffix else f"{path.name}.toml", str(path))


@cache
def builtin_profile(name: str) -> Profile:
    source = files(__package__).joinpath("builtin", f"{name}.toml").read_text("utf-8")
    return parse_profile(source, name, f"built-in profile {name}")


def parse_profile(source: str, name: str, location: str) -> Profile:
    try:
        settings = _convert(tomllib.loads(source))
        profile = Profile(**msgspec.structs.asdict(settings), name=name, location=location, source=source)
        _check(profile)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise RatatoskrError(f"{location}: not valid TOML: {error}") from None
    except _Fault as fault:
        line = line_of(source, fault.key)
        raise RatatoskrError(f"{location}{f':{line}' if line else ''}: {fault.key}: {fault.reason}") from None
    return profile


def _convert(document: dict[str, Any]) -> Settings:
    version = document.get("version")
    if version != VERSION:
        newer = isinstance(version, int) and version > VERSION
        raise _Fault("version", f"{version} needs a newer Ratatoskr" if newer else f"must be {VERSION}")
    channels = document.get("channels")
    for role, channel in channels.items() if isinstance(channels, dict) else ():
        _typed(channel, Channel, f"channels.{role}")  # msgspec would not say which channel
    return _typed(document, Settings, "")


def _typed(value: object, kind: type[_T], prefix: str) -> _T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        reason, _, where = str(error).partition(" - at `$")
    inner = re.sub(r"\[.*?\]", "", where).strip(".`")
    key = ".".join(filter(None, [prefix, inner]))
    if field := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", reason):
        key = f"{key}.{field[2]}".lstrip(".")
        if field[1] == "missing required":
            raise _Fault(key, "is missing")
        raise _Fault(key, f"unknown key{_hint(field[2], _keys_at(kind, inner))}")
    if key.endswith(".refresh"):
        raise _Fault(key, 'expected "once", "turn", "stream" or a number of seconds from 0.1')
    reason = reason.replace(" | null", "").replace(" | ", "` or `")
    raise _Fault(key, re.sub(r"`\w+`", lambda word: _TOML_WORDS.get(word[0], word[0]), reason[0].lower() + reason[1:]))


def _keys_at(kind: Any, key: str) -> tuple[str, ...]:
    for step in filter(None, key.split(".")):
        kind = next(field.type for field in msgspec.structs.fields(kind) if field.name == step)
        kind = getattr(kind, "__args__", [kind])[0]  # of `Route | None`
    return tuple(kind.__struct_fields__)


def _hint(word: str, known: Iterable[str]) -> str:
    known = sorted(known)
    close = get_close_matches(word, known, 1)
    return f"; did you mean {close[0]}?" if close else f"; expected one of {', '.join(known)}"


def _check(profile: Profile) -> None:
    if bool(profile.dialect) == bool(profile.events):
        raise _Fault("dialect", "give either a dialect's name or an [events] table")
    if profile.dialect and profile.dialect not in (known := [*DIALECTS, "worldtree"]):
        raise _Fault("dialect", f"there is no dialect {profile.dialect}{_hint(profile.dialect, known)}")
    if profile.key_env and not profile.key_env.isidentifier():
        raise _Fault("key_env", "must be the name of an environment variable, not the key itself")
    for role in profile.channels.keys() & {*FIXED_ROLES, "log", ""}:
        raise _Fault(f"channels.{role}", "this name is reserved")
    known_values = _ALWAYS_KNOWN.union(*(route.keep for route in profile.routes().values()))
    _check_headers("headers", profile.headers, known_values)
    for role, route in profile.routes().items():
        known_here = known_values | _KNOWN_IN_A_TURN if role == "turn" else known_values
        _check_route(role if role in FIXED_ROLES else f"channels.{role}", route, known_here)
    if profile.turn and not profile.turn.placeholders & _KNOWN_IN_A_TURN:
        raise _Fault("turn.body", "needs {prompt} or {messages}, or what you type would not be sent")
    if profile.session and "session" not in profile.session.keep:
        raise _Fault("session.keep", 'must say where the id is, as in keep = { session = "/id" }')
    for key, pointer in _pointers(profile):
        if pointer and not pointer.startswith("/"):
            raise _Fault(key, f'a JSON Pointer starts with a slash, as in "/{pointer.replace(".", "/")}"')


def _check_route(key: str, route: Route, known: set[str]) -> None:
    if not _ROUTE.fullmatch(route.route):
        raise _Fault(f"{key}.route", f'expected a method and a path, as in "POST /v1/chat"; found "{route.route}"')
    _check_placeholders(f"{key}.route", route.route, known)
    _check_headers(f"{key}.headers", route.headers, known)
    _check_placeholders(f"{key}.body", route.body, known)
    for pointer, value in leaves(route.body):
        if not isinstance(value, str | int | None) and not (isinstance(value, float) and value - value == 0):
            raise _Fault(f"{key}.body{pointer.replace('/', '.')}", f"JSON cannot hold {value}; put it in quotes")
    for name in route.keep.keys() & {"key", "uuid", *_KNOWN_IN_A_TURN}:
        raise _Fault(f"{key}.keep.{name}", "this name is reserved")


def _check_headers(key: str, headers: dict[str, str], known: set[str]) -> None:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name) or not value.isprintable():
            raise _Fault(f"{key}.{name}", "not a valid HTTP header")
        _check_placeholders(f"{key}.{name}", value, known)


def _check_placeholders(key: str, template: Any, known: set[str]) -> None:
    for name in sorted(names_in(template) - known):
        raise _Fault(key, f"nothing gives {{{name}}} a value{_hint(name, known)}")


def _pointers(profile: Profile) -> Iterator[tuple[str, str]]:
    for role, route in profile.routes().items():
        for name, candidates in route.keep.items():
            key = f"{'' if role in FIXED_ROLES else 'channels.'}{role}.keep.{name}"
            yield from ((key, pointer) for pointer in each(candidates) if not pointer.startswith(HEADER_PREFIX))
    for field in ("items", "id", "label") if profile.choices else ():
        yield from ((f"choices.{field}", pointer) for pointer in each(getattr(profile.choices, field)))
    table = profile.events or Table()
    for field in ("name_at", "folded_at"):
        yield from ((f"events.{field}", pointer) for pointer in each(getattr(table, field)))
    for key, rule in table.rules().items():
        yield from ((f"events.{key}.when", pointer) for pointer in rule.when)
        for field in rule.__struct_fields__:
            if getattr(rule, field) == [] and field in ("event", "text"):
                raise _Fault(f"events.{key}.{field}", "is empty")
            if field not in _NOT_POINTERS:
                yield from ((f"events.{key}.{field}", pointer) for pointer in each(getattr(rule, field)))
