"""The checks on the order and identity of events that several dialects share."""

from collections.abc import Iterable
from zlib import crc32

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.facts import Code, Finding


def quoted(value: Json) -> str:
    """A server's value, fit for a line of evidence."""
    return safe_line(jsontext.dumps(value[:60] if isinstance(value, str) else value), 56)


def finding(code: Code, evidence: str, *, legal: bool = False) -> Finding:
    """A finding of the code's usual severity, or a note if what was seen is `legal` here."""
    return Finding(code, evidence, "note" if legal else None)


def unknown_event(kind: Json) -> Finding:
    """A note about an event of this type. Vendors add types without notice, and tell clients to skip them."""
    evidence = f"nothing is read from an event of type {quoted(kind)}" if kind else "the event has no known field"
    return finding("unknown-event", evidence, legal=True)


def check_name(name: str, kind: str, *, optional: bool = False) -> list[Finding]:
    """A finding if the `event:` line's `name` is missing, or is not the `type` in the data."""
    if name == kind or not kind:
        return []
    if not name:
        return [finding("missing-event-name", f"no `event:` line comes with {quoted(kind)}", legal=optional)]
    evidence = f"the event is named {quoted(name)}, but its type is {quoted(kind)}"
    return [finding("event-name-mismatch", evidence, legal=optional and name == "message")]


def left_open(names: Iterable[str], end: str, *, legal: bool = False) -> list[Finding]:
    listed = safe_line(", ".join(names), 120)
    return [finding("part-left-open", f"{end} came with no end to {listed}", legal=legal)] if listed else []


def check_tool_name(name: str, call_id: str) -> list[Finding]:
    """A finding if a call has an id and no name. A missing id has its own finding."""
    return [] if name or not call_id else [Finding("unexpected-shape", f"the call {quoted(call_id)} names no tool")]


def no_call(reason: str) -> Finding:
    return Finding("tool-call-missing", f"the reply finishes with {quoted(reason)}, but holds no call")


class Identity:
    """Follows an id across events, and reports a change. A blank id is ignored."""

    def __init__(self, what: str) -> None:
        self._what = what
        self.value = ""

    def check(self, value: Json, *, legal: bool = False) -> list[Finding]:
        if not value or value == self.value or not isinstance(value, str):
            return []
        before, self.value = self.value, value
        evidence = f"the {self._what} id was {quoted(before)} and is now {quoted(value)}"
        return [finding("id-changed", evidence, legal=legal)] if before else []


class ToolIds:
    """Reports a call whose id is missing, or was used before in the same reply."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def check(self, call_id: str, name: str, *, optional: bool = False) -> list[Finding]:
        if not call_id:
            return [] if optional else [Finding("tool-id-missing", f"the call to {quoted(name)} has no id")]
        if call_id in self._seen:
            return [
                Finding("tool-id-reused", f"the call to {quoted(name)} has an earlier call's id, {quoted(call_id)}")
            ]
        self._seen.add(call_id)
        return []


class Tally:
    """The length and checksum of streamed text, to compare it with a snapshot without keeping it."""

    def __init__(self, *, ignores_spacing: bool = False) -> None:
        self.length = 0
        self._checksum = 0
        self._part = (0, 0)  # the length and checksum when the latest part began
        self._ignores_spacing = ignores_spacing  # for JSON, which a snapshot may lay out anew

    def add(self, text: str) -> None:
        self.length += len(text)
        self._checksum = self._continued(self._checksum, text)

    def begin_part(self) -> None:
        self._part = (self.length, self._checksum)

    @property
    def part_length(self) -> int:
        return self.length - self._part[0]

    def matches(self, text: str) -> bool:
        return self._continued(0, text) == self._checksum

    def part_matches(self, text: str) -> bool:
        return self._continued(self._part[1], text) == self._checksum

    def _continued(self, checksum: int, text: str) -> int:
        if self._ignores_spacing:
            text = "".join(text.split())
        return crc32(text.encode("utf-16", "surrogatepass")[2:], checksum)  # so a split pair sums as a whole one


def mismatch(what: str, snapshot: str, streamed: int, *, legal: bool = False) -> Finding:
    evidence = (
        f"{what} is not what the deltas said: {len(snapshot):,} characters against {streamed:,}, {quoted(snapshot)}"
    )
    return finding("snapshot-mismatch", evidence, legal=legal)
