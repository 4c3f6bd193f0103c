"""The dialects that profiles define. Nothing here expands a variable or sends a request."""

import re
from pathlib import PurePath

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Header
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.builtin import DIALECTS, GENERIC
from ratatoskr.dialects.profiles.loading import builtin_profile, parse_profile, sound_profiles
from ratatoskr.dialects.profiles.registry import BUILTIN, dialect_named, dialects, profile_source
from ratatoskr.dialects.profiles.schema import Profile
from ratatoskr.dialects.profiles.table import table_dialect

_NAMES_A_DIALECT = re.compile(r"""^\s*["']?dialect["']?\s*=""", re.MULTILINE)


def dialect_of(profile: Profile) -> Dialect:
    if profile.events is None:
        return dialect_named(profile.dialect) or GENERIC
    stem = PurePath(profile.name).stem
    return table_dialect(profile.name if stem in DIALECTS else stem, profile.events, profile.turn)


def table_dialects(names: tuple[str, ...]) -> list[Dialect]:
    """Return the dialects that these profiles define. One that names a dialect is not parsed: that would look it up."""
    tables = (name for name in names if not _NAMES_A_DIALECT.search(profile_source(name)))
    return list(map(dialect_of, sound_profiles(tables)))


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
