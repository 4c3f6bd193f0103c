"""What a finding says about a request: where the fault is, where that element came from, and how to put it right."""

from typing import Literal

from msgspec import Struct

from ratatoskr.jsontext import Json
from ratatoskr.timeline.context import Origin


class Versions(Struct, frozen=True):
    """An element as it was and as it is sent, around their first difference. None stands for one that is not there."""

    before: str | None
    after: str | None


class RequestEdit(Struct, frozen=True):
    """One step of a repair, as `resend` takes it."""

    action: Literal["set", "insert", "drop"]
    pointer: str
    value: Json = None


class Blame(Struct, frozen=True):
    pointer: str  # into the request of the finding's turn: the element at fault, or where a missing one belongs
    origin: Origin | None = None
    versions: Versions | None = None
    repair: tuple[RequestEdit, ...] = ()
