"""Every dialect and named profile: ours in code, ours in TOML, and those that installed packages add.

Each kind is loaded only when those before it did not answer, because it costs more to load.
"""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.builtin import DIALECTS

_FILES = {path.stem: path for path in sorted(Path(__file__).with_name("builtin").glob("*.toml"))}
BUILTIN = tuple(_FILES)
PROBED = ("worldtree", "openai-chat", "ollama")  # tried in this order on a server whose URL does not say what it is


def dialects() -> Iterator[Dialect]:
    """In the order in which detection tries them."""
    yield from DIALECTS.values()
    yield from _table_dialects(BUILTIN)
    from ratatoskr.profiles.installed import installed_dialects, installed_profiles

    yield from installed_dialects()
    yield from _table_dialects(tuple(installed_profiles()))


def dialect_named(name: str) -> Dialect | None:
    return next((dialect for dialect in dialects() if dialect.name == name), None)


def profile_names() -> Iterator[str]:
    yield from BUILTIN
    from ratatoskr.profiles.installed import installed_profiles

    yield from installed_profiles()


def profile_source(name: str) -> str:
    """The TOML of one of `profile_names`."""
    from ratatoskr.profiles.installed import installed_profiles

    return _FILES[name].read_text("utf-8") if name in _FILES else installed_profiles()[name]


@cache
def _table_dialects(names: tuple[str, ...]) -> list[Dialect]:
    from ratatoskr.profiles.reading import table_dialects

    return table_dialects(names)
