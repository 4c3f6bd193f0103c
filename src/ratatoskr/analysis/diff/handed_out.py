"""Match up the ids and signatures that the servers of two runs handed out.

In a rerun, the application gets these from the recording and must send the same ones back. Two real runs get different
ones. So `diff` lets a request have `call_b` where the other has `call_a` only if both came from the same place.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from ratatoskr.analysis.diff.turns import ComparedTurn
from ratatoskr.core.jsontext import Json, as_text
from ratatoskr.dialects.normalise import TOOL_DATA, is_generated_key

_LONGEST_TIME = 64  # characters, in any spelling


class HandedOut:
    """The replies are read only when a request has a value that differs."""

    def __init__(self, pairs: Sequence[tuple[ComparedTurn, ComparedTurn]]) -> None:
        self._pairs = pairs

    def are_counterparts(self, before: Json, after: Json) -> bool | None:
        """Whether B sent back its own counterpart of what A sent back. It is None if A's value was not handed out."""
        if not _is_a_value(before) or before not in self._counterparts:
            return None
        return _is_a_value(after) and after in self._counterparts[before]

    @cached_property
    def _counterparts(self) -> dict[Json, set[Json]]:
        """A value may have several, because some servers start at `call_0` in every reply."""
        found: dict[Json, set[Json]] = defaultdict(set)
        for a, b in self._pairs:
            theirs = _values_by_place(b)
            for place, values in _values_by_place(a).items():
                for one, other in zip(values, theirs.get(place, ()), strict=False):
                    found[one].add(other)
        return found


def _values_by_place(side: ComparedTurn) -> dict[str, dict[Json, None]]:
    """The distinct values at each place in a reply, in order."""
    found: dict[str, dict[Json, None]] = defaultdict(dict)
    for _, _, payload in side.payloads():
        for place, value in _generated(payload, ""):
            found[place][value] = None
    # These two are the same whether or not the reply was streamed, and a signature may come in pieces.
    found["calls"] = dict.fromkeys(filter(None, (call.id.at(side.timeline.last) for call in side.turn.calls())))
    found["signatures"] = dict.fromkeys(signature.text for _, signature in side.turn.signatures if signature.text)
    return found


def _generated(value: Json, place: str) -> Iterator[tuple[str, Json]]:
    if isinstance(value, list):
        for item in value:
            yield from _generated(item, place)
    elif isinstance(value, dict):
        place = f"{place}/{as_text(value.get('type'))}"
        for key, inner in value.items():
            if isinstance(inner, dict | list) and key not in TOOL_DATA:
                yield from _generated(inner, f"{place}/{key}")
            elif is_generated_key(key) and _is_a_value(inner):
                yield f"{place}/{key}", inner


def _is_a_value(value: Json) -> bool:
    """A small number is a count, and an empty string is the lack of a value. Prose is no id, time or signature."""
    if isinstance(value, str):
        is_prose = len(value) > _LONGEST_TIME and " " in value
        return bool(value) and not is_prose
    return type(value) in (int, float) and value > 1000
