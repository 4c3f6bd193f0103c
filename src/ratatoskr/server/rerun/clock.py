"""Start an offline rerun's clock at the recording's time and in its zone, so that recorded dates still make sense.

A rerun that may go live keeps the real clock. Real servers refuse a signature or a token that is dated in the past, and
a real booking must be made for the real tomorrow.
"""

import sys
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from ratatoskr.core.zones import zone_named
from ratatoskr.probe.clock import BEHIND_VARIABLE
from ratatoskr.timeline.comparison.runs import Clock, Run

_HOUR = 3600


def set_clock_back(run: Run, recorded: Run) -> dict[str, str]:
    """Give the run that is about to start the recorded run's clock. Returns the variables that its command needs."""
    if not recorded.clocks:
        return {}
    then, real = recorded.clocks[0], run.clocks[0]
    variables = {BEHIND_VARIABLE: repr(real.start - then.start)}
    in_that_zone = real
    if zone := _zone_to_set(then):
        variables["TZ"] = zone.key
        in_that_zone = replace(real, zone=zone, zone_name=zone.key)
    set_back = replace(in_that_zone, start=then.start, behind=real.start - then.start)
    run.clocks = list(dict.fromkeys([set_back, in_that_zone, real]))  # a compiled program may not heed TZ either
    return variables


def _zone_to_set(then: Clock) -> ZoneInfo | None:
    if sys.platform == "win32":  # there, TZ does not take the name of a zone
        return None
    if isinstance(then.zone, ZoneInfo):
        return then.zone
    hours, rest = divmod(then.offset, _HOUR)  # an older recording has only an offset
    if rest or then.offset == replace(then, zone=None).offset:
        return None
    return zone_named(f"Etc/GMT{-hours:+d}")  # these names have the sign the other way round
