"""Two dates or times may differ if each was the current time of its own run.

Both must be spelled alike, and be read in the same way: each in its run's own zone, or both in UTC. A date with a time
of day may also be in any other zone, as long as that is the same for both. A date alone may not, because it is always
tomorrow or yesterday somewhere.

The fullest spelling at a place decides. So the `07:43` in `2031-03-14 07:43` is never the clock, whatever time it is.
"""

import re
from collections.abc import Iterator
from datetime import date
from functools import cache
from itertools import product
from typing import NamedTuple

from ratatoskr.core.worddiff import Edit
from ratatoskr.timeline.comparison.mismatch import Mismatch, edit_of, match_around
from ratatoskr.timeline.comparison.runs import Clock, Run

_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_SLACK_SECONDS = 2  # a time is cut or rounded to its second
_MOST_DAYS = 40  # of one run, that are tried
_FIRST_DAY = date(1970, 1, 1).toordinal()
_LONGEST_SPELLING = 100
_WORLD_OFFSETS = [*range(-12 * _HOUR, 14 * _HOUR + 1, 30 * _MINUTE), 5 * _HOUR + 45 * _MINUTE]

_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]

_YEAR, _MONTH, _DAY_OF_MONTH = r"(?P<year>\d{4})", r"(?P<month>\d\d?)", r"(?P<day>\d\d?)"
_ANY_YEAR = r"(?P<year>\d{4}|\d\d)"
_ORDINAL = rf"{_DAY_OF_MONTH}(?:st|nd|rd|th)?"
_MONTH_NAME = rf"(?P<month>{'|'.join([*_MONTHS, 'Sept', *(name[:3] for name in _MONTHS)])})(?![a-z])"
_WEEKDAY = rf"(?P<weekday>{'|'.join([*_WEEKDAYS, *(name[:3] for name in _WEEKDAYS)])})(?![a-z])"
_ZONE = r"(?P<zone>Z| ?(?:GMT|UTC)?[+-]\d\d(?::?\d\d)?(?: \([A-Z][A-Za-z ]+ Time\))?| (?:UTC|[A-Z]{1,4}T)\b)?"
_SECOND = r"(?P<second>\d\d)(?:[.,]\d{1,9})?"
_HALF = r"(?:[ \u202f]?(?P<half>[AaPp])\.?[Mm]\b)?"
_TIME = rf"(?P<hour>\d\d?):(?P<minute>\d\d)(?::{_SECOND})?{_HALF}{_ZONE}"
_THEN_TIME = rf"(?P<time>(?:T|_|,? +| at ){_TIME})?"
_THEN_TIME_IN_A_NAME = rf"(?P<time>[T_-]?(?P<hour>\d\d)[-_]?(?P<minute>\d\d)(?:[-_]?{_SECOND})?(?P<zone>Z)?)"
_FIRST_WEEKDAY = rf"(?:{_WEEKDAY},? )?"

# From the fullest to the barest.
_SPELLINGS = (
    (
        rf"{_FIRST_WEEKDAY}{_YEAR}[-/.]{_MONTH}[-/.]{_DAY_OF_MONTH}{_THEN_TIME}",  # 2026-12-31T07:43:02Z
        rf"{_FIRST_WEEKDAY}{_MONTH}[-/.]{_DAY_OF_MONTH}[-/.]{_ANY_YEAR}{_THEN_TIME}",  # 12/31/2026, 7:43 AM
        rf"{_FIRST_WEEKDAY}{_DAY_OF_MONTH}[-/.]{_MONTH}[-/.]{_ANY_YEAR}{_THEN_TIME}",  # 31.12.2026
        rf"{_FIRST_WEEKDAY}{_MONTH_NAME}\.? +{_ORDINAL},? {_YEAR}{_THEN_TIME}",  # Thursday, December 31, 2026
        rf"{_FIRST_WEEKDAY}{_ORDINAL}(?: of |[ /-]){_MONTH_NAME},?[ /-]{_YEAR}{_THEN_TIME}",  # Thu, 31 Dec 2026
        rf"{_FIRST_WEEKDAY}{_MONTH_NAME} +{_DAY_OF_MONTH} {_TIME} {_YEAR}",  # Thu Dec 31 07:43:02 UTC 2026
        rf"{_YEAR}[年년] ?{_MONTH}[月월] ?{_DAY_OF_MONTH}[日일]{_THEN_TIME}",
        rf"{_YEAR}[-_]?(?P<month>\d\d)[-_]?(?P<day>\d\d){_THEN_TIME_IN_A_NAME}?",  # 20261231_074302
    ),
    (
        rf"{_FIRST_WEEKDAY}{_MONTH_NAME}\.? +{_ORDINAL}{_THEN_TIME}",  # Dec 31 07:43
        rf"{_FIRST_WEEKDAY}{_ORDINAL}(?: of)? {_MONTH_NAME}{_THEN_TIME}",
        rf"{_MONTH_NAME},? {_YEAR}",
        rf"{_YEAR}-(?P<month>\d\d)",
    ),
    (_TIME, _WEEKDAY, rf"(?<![\w.-]){_YEAR}(?![\w-]|\.\d)"),
)
_UNIX_TIME = re.compile(r"(?<![\d.])([12]\d{9})((?:\d{3}){0,3})(?:\.\d+)?(?!\d)")  # down to nanoseconds
_OFFSET = re.compile(r"([+-])(\d\d):?(\d\d)?")


@cache
def _patterns() -> list[list[re.Pattern[str]]]:
    return [[re.compile(rf"(?<!\d){spelling}(?!\d)") for spelling in rank] for rank in _SPELLINGS]


class _Moment(NamedTuple):
    """What a text says of a moment. Each field that it does not give is None."""

    year: int | None  # it may lack its century
    month: int | None
    day: int | None
    weekday: int | None
    seconds: int | None = None  # since midnight
    precision: int = 1
    zone: str = ""

    def was_shown_by(self, clock: Clock, offset: int) -> bool:
        first = clock.start - clock.head_start - _SLACK_SECONDS + offset
        last = clock.end + _SLACK_SECONDS + offset
        for number in range(int(first // _DAY), int(last // _DAY) + 1)[:_MOST_DAYS]:
            is_in_time = self.seconds is None or first - self.precision < number * _DAY + self.seconds <= last
            if is_in_time and self._is_on(date.fromordinal(_FIRST_DAY + number)):
                return True
        return False

    def _is_on(self, day: date) -> bool:
        is_in_the_year = self.year in (None, day.year, day.year % 100)
        fields = zip((self.month, self.day, self.weekday), (day.month, day.day, day.weekday()), strict=True)
        return is_in_the_year and all(said in (None, real) for said, real in fields)


def clock_at(mismatch: Mismatch, recorded: Run, new: Run) -> Edit | None:
    if not (recorded.clocks and new.clocks):
        return None
    for patterns in _patterns():
        is_spelled_so = False
        for pattern in patterns:
            if old := match_around(pattern, mismatch.before, mismatch.at, _LONGEST_SPELLING):
                is_spelled_so |= old.end() > mismatch.at
                other = match_around(pattern, mismatch.after, mismatch.new_at, _LONGEST_SPELLING)
                if other and (edit := _current_part(mismatch, (old, other), recorded, new)):
                    return edit
        if is_spelled_so:
            break
    return _unix_time_at(mismatch, recorded, new) or _zone_name_at(mismatch, recorded, new)


def _current_part(
    mismatch: Mismatch, matches: tuple[re.Match[str], re.Match[str]], recorded: Run, new: Run
) -> Edit | None:
    """The whole of two spellings if they are the clock. Else it may be their dates, as in today's 09:00."""
    old, other = matches
    if (old.end(), other.end()) == (mismatch.at, mismatch.new_at) or not _are_spelled_alike(old, other):
        return None
    moments = _moment_of(old), _moment_of(other)
    if _are_current(moments, recorded, new):
        return edit_of(old, other)
    if old.groupdict().get("time") and mismatch.at < old.start("time"):
        dates = _Moment(*moments[0][:4]), _Moment(*moments[1][:4])
        if _are_current(dates, recorded, new):
            return Edit(old.start(), old.start("time"), other.start(), other.start("time"))
    return None


def _are_spelled_alike(old: re.Match[str], new: re.Match[str]) -> bool:
    """A program that now writes the time in another way has changed."""
    fields, new_fields = old.groupdict(""), new.groupdict("")
    if any(bool(fields[name]) != bool(new_fields[name]) for name in fields):
        return False
    for name in ("month", "weekday"):
        words = fields.get(name, ""), new_fields.get(name, "")
        if "May" not in words and (words[0] in _MONTHS + _WEEKDAYS) != (words[1] in _MONTHS + _WEEKDAYS):
            return False
    return _punctuation(old[0], fields.get("zone", "")) == _punctuation(new[0], new_fields.get("zone", ""))


def _punctuation(text: str, zone: str) -> str:
    return re.sub(r"[\w\s]+", "", text.replace(zone, ""))


def _moment_of(match: re.Match[str]) -> _Moment:
    fields = {name: value for name, value in match.groupdict().items() if value}
    moment = _Moment(
        year=_number(fields.get("year")),
        month=_number(fields.get("month"), ["", *_MONTHS]),
        day=_number(fields.get("day")),
        weekday=_number(fields.get("weekday"), _WEEKDAYS),
    )
    if "hour" not in fields:
        return moment
    hour = int(fields["hour"])
    if half := fields.get("half"):
        hour = hour % 12 + (12 if half in "Pp" else 0)
    return moment._replace(
        seconds=hour * _HOUR + int(fields["minute"]) * _MINUTE + int(fields.get("second", 0)),
        precision=1 if "second" in fields else _MINUTE,
        zone=fields.get("zone", "").strip(),
    )


def _number(text: str | None, names: list[str] | None = None) -> int | None:
    if text is None:
        return None
    return int(text) if text.isdecimal() else [name[:3] for name in names or ()].index(text[:3])


def _are_current(moments: tuple[_Moment, _Moment], recorded: Run, new: Run) -> bool:
    before, after = moments
    has_time = before.seconds is not None
    for clock, new_clock in product(_clocks_of(recorded, has_time), _clocks_of(new, has_time)):
        for offset, new_offset in _possible_offsets(moments, clock, new_clock):
            if before.zone != after.zone and offset == new_offset:  # then the word after the time is not its zone
                continue
            if before.was_shown_by(clock, offset) and after.was_shown_by(new_clock, new_offset):
                return True
    return False


def _clocks_of(run: Run, has_time: bool) -> list[Clock]:
    """The real time may reach a program whose clock is set back, from `date` or a file's times.

    A date alone is too little to show that. A day after the recording, the real date is also what a wrong `+ 1` gives.
    """
    has_only_its_own = not has_time and len(run.clocks) > 1 and run.generated_ids() is not None
    return list(run.clocks[:1] if has_only_its_own else run.clocks)


def _possible_offsets(moments: tuple[_Moment, _Moment], clock: Clock, new_clock: Clock) -> Iterator[tuple[int, int]]:
    """The zones in which the two moments may be meant, as seconds east of UTC."""
    before, after = moments
    own = clock.offset, new_clock.offset
    shifts = (0, _HOUR, -_HOUR) if abs(clock.start - new_clock.start) > _DAY else (0,)  # for summer time
    stated, new_stated = _stated_offset(before.zone), _stated_offset(after.zone)
    if stated is not None and new_stated is not None:
        if (stated, new_stated) == own or new_stated - stated in shifts:
            yield stated, new_stated
        return
    yield own
    yield 0, 0
    if before.seconds is not None and before.day is not None:
        for offset in _WORLD_OFFSETS:
            if offset not in (0, own[0]) and before.was_shown_by(clock, offset):
                yield from ((offset, offset + shift) for shift in shifts)


def _stated_offset(zone: str) -> int | None:
    if match := _OFFSET.search(zone):
        seconds = int(match[2]) * _HOUR + int(match[3] or 0) * _MINUTE
        return -seconds if match[1] == "-" else seconds
    return 0 if zone in ("Z", "UTC", "GMT") else None


def _unix_time_at(mismatch: Mismatch, recorded: Run, new: Run) -> Edit | None:
    matches = mismatch.matches(_UNIX_TIME)
    if matches is None or len(matches[0][2]) != len(matches[1][2]):
        return None
    for match, run in zip(matches, (recorded, new), strict=True):
        ranges = ((clock.start - clock.head_start, clock.end) for clock in run.clocks)
        if not any(start - _SLACK_SECONDS <= int(match[1]) <= end + _SLACK_SECONDS for start, end in ranges):
            return None
    return edit_of(*matches)


def _zone_name_at(mismatch: Mismatch, recorded: Run, new: Run) -> Edit | None:
    """The zone's name is part of the clock, as in "Time zone: Europe/Oslo"."""
    name = recorded.clocks[0].zone_name
    edits = (mismatch.holds(name, clock.zone_name) for clock in new.clocks if name and clock.zone_name)
    return next(filter(None, edits), None)
