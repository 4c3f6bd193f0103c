"""What a finding says about a request: where the fault is, where that element came from, and how to put it right."""

import shlex

from msgspec import Struct

from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.jsondiff import around_difference, common_prefix_length
from ratatoskr.core.jsontext import dumps
from ratatoskr.core.pointer import JsonEdit
from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.request import Origin

_MASKED_AROUND = 2000
_LONGEST_FLAGS = 240


class Versions(Struct, frozen=True):
    """An element as it was and as it is sent, around their first difference. None stands for one that is not there."""

    before: str | None
    after: str | None


class Blame(Struct, frozen=True):
    pointer: str  # into the request of the finding's turn: the element at fault, or where a missing one belongs
    origin: Origin | None = None
    versions: Versions | None = None
    repair: tuple[JsonEdit, ...] = ()


def both(before: str | None, after: str | None) -> Versions:
    """The part of two whole texts that is worth showing, with any key masked."""
    start = max(common_prefix_length(before, after) - _MASKED_AROUND, 0) if before and after else 0
    before, after = (text and without_keys(text[start : start + 2 * _MASKED_AROUND]) for text in (before, after))
    return Versions(*around_difference(before, after))


def resend_line(file: str, turn: int, repair: tuple[JsonEdit, ...]) -> str:
    """The command that tests a repair. A long one is left for `resend` to work out again."""
    flags = [
        word
        for edit in repair
        for word in (f"--{edit.action}", edit.pointer + f"={dumps(edit.value, compact=True)}" * (edit.action != "drop"))
    ]
    spelled = shlex.join(flags)
    is_fit = len(spelled) <= _LONGEST_FLAGS and safe_line(without_keys(spelled)) == spelled
    return f"ratatoskr resend {shlex.quote(safe_line(file))} --turn {turn} {spelled if is_fit else '--repair'}"
