"""The dialects and profiles that other packages add through entry points. A broken one is named and left out."""

from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from typing import Any, TypeVar

from msgspec.structs import replace

from ratatoskr.crash import crash_site
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.profiles.registry import BUILTIN
from ratatoskr.safetext import safe_line

_T = TypeVar("_T")


@cache
def installed_dialects() -> list[Dialect]:
    return [
        replace(
            dialect,
            name=name,
            detects=partial(_guarded, name, dialect.detects),
            read_request=partial(_guarded, name, dialect.read_request),
        )
        for name, dialect in _load("ratatoskr.dialects", Dialect, taken=[*DIALECTS, *BUILTIN])
    ]


@cache
def installed_profiles() -> dict[str, str]:
    """The TOML of each, by name."""
    return dict(_load("ratatoskr.profiles", str, taken=BUILTIN))


@cache
def warn(problem: str) -> None:
    """Say it once. The command goes on, since its recording may have nothing to do with the plug-in."""
    import logging

    logging.getLogger("ratatoskr").warning("ratatoskr: %s", safe_line(problem, 400))


def _load(group: str, kind: type[_T], taken: Collection[str]) -> Iterator[tuple[str, _T]]:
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


def _guarded(name: str, recognise: Callable[..., Any], *arguments: Any) -> Any:
    """A plug-in is asked about everyone's events and requests. One that it raises on is not its own."""
    try:
        return recognise(*arguments)
    except Exception as error:
        warn(f"the plug-in {name} failed on an event or a request, which is read without it: {crash_site(error)}")
        return None
