"""The name of a time zone, and the zone of a name."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from zoneinfo import ZoneInfo


def local_zone_name(environment: Mapping[str, str]) -> str:
    """Such as Europe/Oslo, or an abbreviation where the system does not give the name."""
    named = environment.get("TZ", "").removeprefix(":") or os.path.realpath("/etc/localtime").partition("zoneinfo/")[2]
    return named or time.strftime("%Z")


def zone_named(name: str) -> ZoneInfo | None:
    with suppress(KeyError, ValueError, OSError):
        return ZoneInfo(name)
    return None
