"""Check the order, the ids and the required fields of events. Several dialects share these checks."""

from collections.abc import Iterable, Iterator
from itertools import islice
from zlib import crc32

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, as_object
from ratatoskr.core.pointer import lookup
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.facts import Code, Fact, Finding, Into, ToolArguments, ToolEnd, ToolResult, ToolStart

_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "": ("a string", (str,)),
    "#": ("a number", (int, float)),
    "{}": ("an object", (dict,)),
    "[]": ("a list", (list,)),
}


def quoted(value: Json) -> str:
    """Return a server's value, fit for a line of evidence."""
    return safe_line(jsontext.dumps(value[:60] if isinstance(value, str) else value), 56)


def finding(code: Code, evidence: str, *, legal: bool = False) -> Finding:
    """Return a finding of the code's usual severity, or a note if what was seen is `legal` here."""
    return Finding(code, evidence, "note" if legal else None)


def unknown_event(kind: Json) -> Finding:
    """Return a note about an event of this type. Vendors add types without notice, and tell clients to skip them."""
    evidence = f"an event of type {quoted(kind)} was skipped" if kind else "the event has no known field"
    return finding("unknown-event", evidence, legal=True)


def check_name(name: str, kind: str, *, optional: bool = False) -> list[Finding]:
    """Return a finding if the `event:` line's `name` is missing, or is not the `type` in the data."""
    if name == kind or not kind:
        return []
    if not name:
        return [finding("missing-event-name", f"no `event:` line comes with {quoted(kind)}", legal=optional)]
    evidence = f"the event is named {quoted(name)}, but its type is {quoted(kind)}"
    return [finding("event-name-mismatch", evidence, legal=optional and name == "message")]


def left_open(names: Iterable[str], end: str, *, legal: bool = False) -> list[Finding]:
    listed = safe_line(", ".join(names), 120)
    return [finding("part-left-open", f"{end} came before the end of {listed}", legal=legal)] if listed else []


def check_tool_name(name: str, call_id: str) -> list[Finding]:
    """Return a finding if a call has an id and no name. A missing id has its own finding."""
    return [] if name or not call_id else [Finding("unexpected-shape", f"the call {quoted(call_id)} names no tool")]


def no_call(reason: str) -> Finding:
    return Finding("tool-call-missing", f"the reply finishes with {quoted(reason)}, but holds no call")


class IdTracker:
    """Follows an id across events, and reports a change. A blank id is ignored."""

    def __init__(self, what: str) -> None:
        self._what = what
        self.value = ""

    def check(self, value: Json, *, legal: bool = False) -> list[Finding]:
        if not value or value == self.value or not isinstance(value, str):
            return []
        before, self.value = self.value, value
        if not before:
            return []
        evidence = f"the {self._what} id was {quoted(before)} and is now {quoted(value)}"
        return [finding("id-changed", evidence, legal=legal)]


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


class TextChecksum:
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


def require(what: str, value: Json, fields: str, *, legal: bool = False) -> list[Finding]:
    """Return a finding for the first of `fields` that is absent or of another type.

    They are written as in `id index# usage{} message.content[]`: a string, a number, an object and a list.
    """
    for field in fields.split():
        name = field.rstrip("#{}[]")
        (wanted, types), found = _TYPES[field[len(name) :]], lookup(value, "/" + name.replace(".", "/"))
        if type(found) not in types:
            is_absent = found is None and name not in as_object(value)
            fault = f"has no `{name}`" if is_absent else f"has {quoted(found)} for `{name}`, not {wanted}"
            return [finding("missing-field", f"{what} {fault}", legal=legal)]
    return []


class OpenParts:
    def __init__(self) -> None:
        self._is_open: dict[tuple[str, str], bool] = {}  # by kind and id

    def is_open(self, kind: str, part_id: str) -> bool:
        return self._is_open.get((kind, part_id), False)

    def start(self, kind: str, part_id: str) -> list[Finding]:
        """Open a part; a finding if it is open already. An id may be used again after its part has ended."""
        was_open, self._is_open[kind, part_id] = self.is_open(kind, part_id), True
        return [Finding("doubled-start", f"{kind} {quoted(part_id)} was started twice")] if was_open else []

    def add(self, kind: str, part_id: str, event: str) -> list[Finding]:
        is_open = self._is_open.get((kind, part_id))
        if is_open:
            return []
        if is_open is False:
            return [Finding("content-after-finish", f"{event} came after {kind} {quoted(part_id)} had ended")]
        for other in ("text", "reasoning", "call"):
            if self.is_open(other, part_id):
                return [
                    Finding("delta-wrong-type", f"{event} came for {quoted(part_id)}, which was started as {other}")
                ]
        self._is_open[kind, part_id] = True  # so that it is reported once
        return [Finding("delta-before-start", f"{event} came for {quoted(part_id)}, which never started")]

    def end(self, kind: str, part_id: str, event: str) -> list[Finding]:
        findings = self.add(kind, part_id, event)
        self._is_open[kind, part_id] = False
        return findings

    def forget(self, count: int) -> None:
        """Forget all but the first `count` parts."""
        self._is_open = dict(islice(self._is_open.items(), count))

    def __len__(self) -> int:
        return len(self._is_open)

    def end_all(self) -> list[str]:
        """End every part, and return the names of those that were still open."""
        names = [f"{kind} {quoted(part_id)}" for (kind, part_id), is_open in self._is_open.items() if is_open]
        self._is_open = dict.fromkeys(self._is_open, False)
        return names


class CurrentMessage:
    """Says which message the text goes into, when that changes."""

    def __init__(self) -> None:
        self._into = Into("")

    def to(self, key: str, voice: str = "") -> list[Fact]:
        before, self._into = self._into, Into(key, voice)
        return [] if before == self._into else [self._into]


class AgentCall(Struct):
    number: int
    name: str = ""
    arguments: list[str] = []
    has_ended: bool = False
    is_answered: bool = False

    @property
    def key(self) -> str:
        return f"#{self.number}"


class AgentCalls:
    def __init__(self) -> None:
        self.by_id: dict[str, AgentCall] = {}
        self._waiting: list[AgentCall] = []
        self._ids = ToolIds()
        self._count = self._passed = 0

    def start(self, call_id: str, name: str, *, vendor: bool = False, freeform: bool = False) -> list[Fact]:
        findings = [*self._ids.check(call_id, name), *check_tool_name(name, call_id)]
        return [*findings, ToolStart(self._add(call_id, name).key, call_id, name, vendor, freeform=freeform)]

    def extend(self, call_id: str, text: str) -> Iterator[Fact]:
        call = self.by_id.get(call_id)
        if call is None:
            call = self._add(call_id, "")
            yield ToolStart(call.key, call_id)
        call.arguments += [text] if text else []
        yield ToolArguments(call.key, text)

    def end(self, call_id: str) -> list[Fact]:
        call = self.by_id.get(call_id)
        if call is None:
            return []
        call.has_ended = True
        return [ToolEnd(call.key)]

    def answer(self, call_id: str, result: Json, *, failed: bool = False) -> Iterator[Fact]:
        if call := self.by_id.get(call_id):
            call.is_answered = True
        else:  # a run that carries on after an approval begins with the result of the last run's call
            evidence = f"a result came for {quoted(call_id)}, which this reply did not call"
            yield finding("delta-before-start", evidence, legal=all(waiting.is_answered for waiting in self._waiting))
        yield ToolResult(call.key if call else call_id, result, failed)

    def go_on(self) -> None:
        """Note that the agent went on after the calls so far, so they were not the client's to run."""
        self._passed = self._count

    def forget_step(self) -> None:
        """Forget the calls since the agent last went on."""
        self._waiting = [call for call in self._waiting if self.was_passed(call)]
        self.by_id = {call_id: call for call_id, call in self.by_id.items() if self.was_passed(call)}
        self._ids = ToolIds()

    def was_passed(self, call: AgentCall) -> bool:
        return call.number <= self._passed

    def take_unanswered(self) -> list[AgentCall]:
        waiting, self._waiting = self._waiting, []
        return [call for call in waiting if not call.is_answered]

    def _add(self, call_id: str, name: str) -> AgentCall:
        self._count += 1
        call = self.by_id[call_id] = AgentCall(self._count, name)
        self._waiting.append(call)
        return call
