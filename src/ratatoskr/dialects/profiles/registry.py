"""Find every dialect and named profile: ours in code, ours in TOML, and those that installed packages add.

Each kind is loaded only when those before it did not answer, because it costs more to load. For the same reason the
code that parses TOML is imported only when it is needed.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import convert
from msgspec.structs import asdict, replace

from ratatoskr.core.errors import RatatoskrError, crash_site
from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.builtin import DIALECTS, GENERIC
from ratatoskr.dialects.elements import Element, ParsedRequest

if TYPE_CHECKING:
    from ratatoskr.dialects.profiles.schema import Profile

_FILES = {path.stem: path for path in sorted(Path(__file__).with_name("builtin").glob("*.toml"))}
BUILTIN = tuple(_FILES)
# Tried in this order on a server whose URL does not say what it is.
PROBED = ("worldtree", "openai-chat", "ollama", "adk", "agno", "langgraph")
_NAMES_A_DIALECT = r"""(?m)^\s*["']?dialect["']?\s*="""
_T = TypeVar("_T")


def dialects() -> Iterator[Dialect]:
    """Yield every dialect, in the order in which detection tries them."""
    yield from DIALECTS.values()
    yield from _table_dialects(BUILTIN)
    yield from _installed_dialects()
    yield from _table_dialects(tuple(_installed_profiles()))


def dialect_named(name: str) -> Dialect | None:
    return next((dialect for dialect in dialects() if dialect.name == name), None)


def profile_names() -> Iterator[str]:
    yield from BUILTIN
    yield from _installed_profiles()


def profile_source(name: str) -> str:
    """Return the TOML of one of `profile_names`."""
    return _FILES[name].read_text("utf-8") if name in _FILES else _installed_profiles()[name]


def dialect_names() -> Iterator[str]:
    return (dialect.name for dialect in dialects())


@cache
def builtin_profile(name: str) -> "Profile":
    """Return one of our profiles, or an installed package's."""
    from ratatoskr.dialects.profiles.parsing import checked_profile

    location = f"{'built-in' if name in BUILTIN else 'installed'} profile {name}"
    return checked_profile(profile_source(name), name, location, dialect_names())


def valid_profiles(names: Iterable[str]) -> Iterator["Profile"]:
    """Yield the profiles of these names, less any that a package installed with a mistake in it."""
    for name in names:
        try:
            yield builtin_profile(name)
        except RatatoskrError as error:
            warn(str(error))


def dialect_of(profile: "Profile") -> Dialect:
    """Return the dialect that a profile names, or the one that its `[events]` table defines."""
    if profile.events is None:
        return dialect_named(profile.dialect) or GENERIC
    from ratatoskr.dialects.profiles.table import table_dialect

    stem = PurePath(profile.name).stem
    return table_dialect(profile.name if stem in DIALECTS else stem, profile.events, profile.turn)


@cache
def _table_dialects(names: tuple[str, ...]) -> list[Dialect]:
    """Return the dialects that these profiles define. One that names a dialect is not parsed: that would look it up."""
    tables = (name for name in names if not re.search(_NAMES_A_DIALECT, profile_source(name)))
    return list(map(dialect_of, valid_profiles(tables)))


@cache
def _installed_dialects() -> list[Dialect]:
    return [
        replace(
            dialect,
            name=name,
            detects=_guarded(name, dialect.detects),
            read_request=_guarded_requests(name, dialect),
        )
        for name, dialect in _load("ratatoskr.dialects", Dialect, taken=[*DIALECTS, *BUILTIN])
    ]


@cache
def _installed_profiles() -> dict[str, str]:
    """Return the TOML of each installed profile, by name."""
    return dict(_load("ratatoskr.profiles", str, taken=BUILTIN))


@cache
def warn(problem: str) -> None:
    """Say it once. The command goes on, since its recording may have nothing to do with the plug-in."""
    import logging

    logging.getLogger("ratatoskr").warning("ratatoskr: %s", safe_line(problem, 400))


def _load(group: str, kind: type[_T], taken: Collection[str]) -> Iterator[tuple[str, _T]]:
    """Return each entry point's name and value. A broken one is named and left out."""
    from importlib.metadata import entry_points

    seen = set(taken)
    for entry in entry_points(group=group):
        try:
            value = entry.load()
            if entry.name in seen:
                raise ValueError("its name is taken")
            if not isinstance(value, kind):
                raise TypeError(f"expected a {kind.__name__}, found a {type(value).__name__}")
        except Exception as error:
            package = entry.dist.name if entry.dist else entry.module
            warn(f"the plug-in {entry.name} of {package} ({entry.value}) is left out: {type(error).__name__}: {error}")
        else:
            seen.add(entry.name)
            yield entry.name, value


def _guarded(name: str, recognise: Callable[..., Any]) -> Callable[..., Any]:
    """A plug-in is asked about everyone's events and requests. One that it raises on is not its own."""

    def guarded(*arguments: Any) -> Any:
        try:
            return recognise(*arguments)
        except Exception as error:
            warn(f"the plug-in {name} failed on an event or a request, which is read without it: {crash_site(error)}")

    return guarded


def _guarded_requests(name: str, dialect: Dialect) -> Callable[..., Any]:
    """Guard a plug-in's `read_request`, and the functions that read its sections later, and check their types."""

    @lru_cache(64)  # what a function said of a message is reused only if it is the same function
    def guard(read: Callable[[Json], Iterable[Element]]) -> Callable[[Json], Iterable[Element]]:
        elements_in = _guarded(name, lambda value: [convert(asdict(element), Element) for element in read(value)])
        return lambda value: elements_in(value) or []

    def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
        if not (found := dialect.read_request(path, body)):
            return None
        checked = convert(asdict(found) | {"sections": []}, ParsedRequest)
        return replace(checked, sections=[replace(part, read=guard(part.read)) for part in found.sections])

    return _guarded(name, read_request)
