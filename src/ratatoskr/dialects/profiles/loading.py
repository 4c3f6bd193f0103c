"""Load the profile that a user or a recording names, and the keys that it needs."""

import os
from pathlib import Path

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Header
from ratatoskr.core.textfile import read_text
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.keys import key_in
from ratatoskr.dialects.profiles.parsing import checked_profile
from ratatoskr.dialects.profiles.registry import (
    BUILTIN,
    builtin_profile,
    dialect_named,
    dialect_names,
    dialect_of,
    dialects,
    profile_names,
)
from ratatoskr.dialects.profiles.schema import Profile


def load_profile(name_or_path: str) -> Profile:
    """Return a built-in profile, or else a file, or else an installed package's profile."""
    path = Path(name_or_path).expanduser()
    if name_or_path not in BUILTIN and os.path.exists(path):
        return parse_profile(read_text(path), path.name if path.suffix else f"{path.name}.toml", str(path))
    if name_or_path not in profile_names():
        names = ", ".join(profile_names())
        raise RatatoskrError(f"there is no profile {name_or_path}: it is not a file, and the built-in ones are {names}")
    return builtin_profile(name_or_path)


def key_variables(profile: Profile) -> list[str]:
    names = [profile.key_env, *(route.key_env for route in profile.routes().values())]
    return list(dict.fromkeys(filter(None, names)))


def keys_of(profile: Profile) -> dict[str, str]:
    """Return the value of each of the profile's key variables that is set."""
    return {name: key for name in key_variables(profile) if (key := key_in(name))}


def parse_profile(source: str, name: str, location: str) -> Profile:
    return checked_profile(source, name, location, dialect_names())


def recorded_profile(header: Header) -> Profile | None:
    """Return the built-in of the recorded name, or else the embedded copy. The name is never opened as a path."""
    try:
        if header.profile in BUILTIN:
            return builtin_profile(header.profile)
        return parse_profile(header.profile_source, header.profile, "the embedded profile")
    except RatatoskrError:  # absent, or from a newer version: the content can still be detected
        return None


def chosen_dialect(chosen: Profile | None, dialect: str | None) -> Dialect | None:
    """Return the dialect named by `--dialect`, or else the profile's."""
    if dialect and (named := dialect_named(dialect)):
        return named
    found = dialect_of(chosen) if chosen else None
    if dialect and not (found and found.name == dialect):
        raise RatatoskrError(
            f"there is no dialect {dialect}; there are {', '.join(known.name for known in dialects())}"
        )
    return found


def header_for(profile: Profile, origin: str, command: list[str]) -> Header:
    """Return the header of a recording made with `profile`, which lets it be read without the profile's file."""
    return Header(
        origin=origin, command=command, profile=profile.name, profile_source=profile.source, spec_pin=profile.spec_pin
    )
