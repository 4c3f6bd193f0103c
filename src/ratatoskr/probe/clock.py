"""Set the program's clock back to the time of the recording. It keeps ticking from there.

Only the time of day that Python code reads is changed. Timeouts go by the monotonic clock, and OpenSSL checks
certificates against the system's, so neither notices.
"""

from __future__ import annotations

import gc
import os
import sys
import time

from .patching import Plain, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

BEHIND_VARIABLE = "RATATOSKR_PROBE_CLOCK_BEHIND"  # in seconds


def set_back() -> None:
    if behind := float(os.environ.get(BEHIND_VARIABLE) or 0):
        _set_back_time(behind)
        when_imported("datetime", lambda module: _set_back_datetime(module.datetime, module.date))


def _set_back_time(behind: float) -> None:
    real = vars(time).copy()

    def now() -> float:
        return float(real["time"]() - behind)

    def defaulting_to_now(convert: Any) -> Any:
        return lambda seconds=None, /: convert(now() if seconds is None else seconds)

    replacements = {
        "time": now,
        "time_ns": lambda: real["time_ns"]() - int(behind * 1e9),
        "strftime": lambda layout, *moment: real["strftime"](layout, *(moment or [time.localtime()])),
        "asctime": lambda *moment: real["asctime"](*(moment or [time.localtime()])),
        **{name: defaulting_to_now(getattr(time, name)) for name in ("localtime", "gmtime", "ctime")},
    }
    for name, replacement in replacements.items():
        setattr(time, name, Plain(getattr(time, name), replacement))


def _set_back_datetime(datetime: Any, date: Any) -> None:
    """The classes are changed in place. With subclasses, `type(x) is datetime`, pickles and extensions would break."""
    from_timestamp, utc = vars(datetime)["fromtimestamp"], sys.modules["datetime"].timezone.utc
    read_clock = time.time  # a library that freezes time in a test may replace this later

    def now(cls: Any, tz: Any = None) -> Any:
        return from_timestamp(cls, read_clock(), tz)

    def utcnow(cls: Any) -> Any:
        return now(cls, utc).replace(tzinfo=None)

    def today(cls: Any) -> Any:
        return cls.fromtimestamp(time.time())

    for owner, method in ((datetime, now), (datetime, utcnow), (date, today)):
        (attributes,) = gc.get_referents(vars(owner))  # a class that is written in C refuses `setattr`
        attributes[method.__name__] = classmethod(method)
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
