"""Read any other stream. Its events are shown, and nothing is assembled."""

import re
from collections.abc import Iterable

from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.wire.items import Item
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Error, Fact, Finding
from ratatoskr.dialects.fields import error_in, error_message
from ratatoskr.dialects.reader import LastRead, ReplyReader, diagnose_encoding

_WRONG_IN_ANY_STREAM = ("double-data-prefix", "json-too-deep")


class GenericReader(ReplyReader):
    varying = re.compile("(?!/error).*")

    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._carries_json = False

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        self._carries_json = True
        if name == "error":
            return [Error(error_message(value), value)]
        # Beside other keys, `error` may be what the stream is about, as in a feed of job results.
        error = error_in(value) if value.keys() <= {"error", "type", "message", "code", "status"} else None
        return [error] if error else []

    def not_an_object(self, item: Item, findings: list[Fact]) -> Iterable[Fact]:
        """Plain text is a fine payload here, so only what is plainly broken is reported."""
        meant_as_json = item.data.startswith(b'{"') or (self._carries_json and item.data.startswith((b": ", b"{'")))
        kept: list[Fact] = [
            finding
            for finding in findings
            if isinstance(finding, Finding) and (meant_as_json or finding.code in _WRONG_IN_ANY_STREAM)
        ]
        return super().not_an_object(item, [*diagnose_encoding(item), *kept])

    def starts_run(self, last: LastRead) -> bool:
        return not last.facts


DIALECT = Dialect("generic", lambda name, value: False, GenericReader, is_generic=True, shows_events=True)
