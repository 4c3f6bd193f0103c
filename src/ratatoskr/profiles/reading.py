"""The dialects that profiles define. Nothing here expands a variable or sends a request."""

import re
from pathlib import PurePath
from urllib.parse import parse_qsl

from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.registry import DIALECTS
from ratatoskr.dialects.table import table_dialect
from ratatoskr.errors import RatatoskrError
from ratatoskr.profiles.loading import BUILTIN, TABLES, builtin_profile, load_profile, parse_profile
from ratatoskr.profiles.schema import Profile
from ratatoskr.recording.records import Header

_NO_PATH = re.compile(r"(?!)")


def dialect_of(profile: Profile) -> Dialect:
    if profile.events is None:
        return DIALECTS.get(profile.dialect) or dialect_of(builtin_profile(profile.dialect))
    stem, turn = PurePath(profile.name).stem, profile.turn
    name = profile.name if stem in DIALECTS else stem
    if turn is None:
        return table_dialect(name, profile.events, _NO_PATH, None)
    query = dict(parse_qsl(turn.target.partition("?")[2]))
    return table_dialect(name, profile.events, turn.pattern(), query if turn.body is None else turn.body)


def builtin_dialects() -> list[Dialect]:
    """The built-in profiles' own dialects, for detection."""
    return [dialect_of(builtin_profile(name)) for name in TABLES]


def recorded_profile(header: Header) -> Profile | None:
    """The built-in of the recorded name, or else the embedded copy. The name is never opened as a path."""
    try:
        if header.profile in BUILTIN:
            return builtin_profile(header.profile)
        return parse_profile(header.profile_source, header.profile, "the embedded profile")
    except RatatoskrError:  # absent, or from a newer version: the content can still be detected
        return None


def chosen_dialect(header: Header, dialect: str | None, profile: str | None) -> Dialect | None:
    """The dialect named by `--dialect` (one not written in code), by `--profile`, or by the recording's profile."""
    if dialect in TABLES:
        return dialect_of(builtin_profile(dialect))
    chosen = load_profile(profile) if profile else recorded_profile(header)
    found = dialect_of(chosen) if chosen else None
    if dialect and not (found and found.name == dialect):
        raise RatatoskrError(f"there is no dialect {dialect}; there are {', '.join([*TABLES, *DIALECTS])}")
    return found


def header_for(profile: Profile, origin: str, command: list[str]) -> Header:
    """The header of a recording made with `profile`, which lets it be read without the profile's file."""
    return Header(
        origin=origin, command=command, profile=profile.name, profile_source=profile.source, spec_pin=profile.spec_pin
    )
