"""Put a comparison into lines for a person. They are safe for a terminal."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from ratatoskr.core.credentials.detector import MASK, keys_in_environment, without_keys
from ratatoskr.core.credentials.names import is_secret_name
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.units import counted
from ratatoskr.core.worddiff import Segment, excerpts, marked
from ratatoskr.timeline.comparison.comparer import CREDENTIAL, Difference
from ratatoskr.timeline.comparison.noise import Allowed

_MOST_PLACES, _MOST_ALLOWED = 30, 20
_LONGEST_VALUE, _LONGEST_POINTER, _LONGEST_EXCERPT = 72, 100, 1000
_SEARCHED_FOR_KEYS = 4096


def first_change(segments: Sequence[Segment]) -> int:
    """The offset in the new text of the first change."""
    return next((segment.offset for segment in segments if segment.kind != "same"), 0)


def describe_differences(differences: Sequence[Difference]) -> str:
    """One line, such as: /messages/0/content differs: Refunds take [-48 hours-]{+5 minutes+}."""
    places = list(_places(differences))
    where, excerpt = places[0]
    more = f" (and {counted(len(places) - 1, 'more place')})" if len(places) > 1 else ""
    return f"{safe_line(where, _LONGEST_POINTER)} differs: {safe_line(marked(excerpt), _LONGEST_EXCERPT)}{more}"


def difference_lines(
    differences: Sequence[Difference], source_of: Callable[[str, int], str] = lambda where, offset: ""
) -> Iterator[str]:
    """A word diff of every place. `source_of` gives the file and line of an offset in the new text, if it can."""
    places, heading = list(_places(differences)), None
    for where, excerpt in places[:_MOST_PLACES]:
        source = source_of(where, first_change(excerpt))
        if heading != (where, source):
            heading = where, source
            yield safe_line(where, _LONGEST_POINTER) + (f", from {safe_line(source)}" if source else "")
        yield f"  {safe_line(marked(excerpt), _LONGEST_EXCERPT)}"
    if len(places) > _MOST_PLACES:
        yield f"and {counted(len(places) - _MOST_PLACES, 'more place')}"


def _places(differences: Sequence[Difference]) -> Iterator[tuple[str, list[Segment]]]:
    return ((difference.where, excerpt) for difference in differences for excerpt in excerpts(difference.segments))


def allowed_lines(allowed: Iterable[Allowed]) -> Iterator[str]:
    """Each value that was allowed to differ, with its reason. In a long list, every reason still gets its turn."""
    distinct: dict[tuple[str, str, str], tuple[int, Allowed]] = {}
    turns = Counter[str]()
    for value in allowed:
        if (key := (value.before, value.after, value.reason)) not in distinct:
            distinct[key] = turns[value.reason], value
            turns[value.reason] += 1
    ranked = [value for _, value in sorted(distinct.values(), key=lambda pair: pair[0])]
    for value in sorted(ranked[:_MOST_ALLOWED], key=lambda value: value.reason):
        yield f"{value.reason}: {_both_values(value)}, at {safe_line(value.where, _LONGEST_POINTER)}"
    if rest := Counter(value.reason for value in ranked[_MOST_ALLOWED:]):
        yield "and " + ", ".join(f"{number:,} more ({reason})" for reason, number in rest.items())


def _both_values(value: Allowed) -> str:
    is_secret = (
        value.reason == CREDENTIAL or MASK.search(value.before) or is_secret_name(value.where.rpartition("/")[2])
    )
    return f"{_shown(value.before)} → {'[masked]' if is_secret else _shown(value.after)}"


def _shown(text: str) -> str:
    return safe_line(without_keys(text[:_SEARCHED_FOR_KEYS], keys_in_environment()), _LONGEST_VALUE)
