"""Follow the messages and calls of the agent-to-UI protocols, waiting of which is started, added to and ended by id."""

from collections.abc import Iterator
from itertools import islice

from msgspec import Struct

from ratatoskr.core.jsontext import Json
from ratatoskr.dialects.facts import Fact, Finding, Into, ToolArguments, ToolEnd, ToolResult, ToolStart
from ratatoskr.dialects.grammar import ToolIds, check_tool_name, finding, quoted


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


class Speaking:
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

    def start(self, call_id: str, name: str, *, vendor: bool = False) -> list[Fact]:
        findings = [*self._ids.check(call_id, name), *check_tool_name(name, call_id)]
        return [*findings, ToolStart(self._add(call_id, name).key, call_id, name, vendor)]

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
