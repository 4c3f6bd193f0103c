"""Gather a reply's deltas into passages and calls, and take back what the server withdraws."""

from ratatoskr.dialects.facts import Into, OtherChoice, ToolArguments, ToolEnd, ToolResult, ToolStart, Withdraw
from ratatoskr.timeline.threads import ThreadBuilder
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Passage, PassageKind, ToolCall, Turn


class PartBuilder:
    """Builds `turn.parts`. `current` is the passage to which the next text of its kind is added."""

    def __init__(self, timeline: Timeline, turn: Turn, threads: ThreadBuilder) -> None:
        self.calls: dict[str, ToolCall] = {}
        self.current: Passage | None = None
        self._timeline, self._turn, self._threads, self._parts = timeline, turn, threads, turn.parts
        self._into = Into("")
        self._by_key: dict[str, list[Passage]] = {}
        self._choices: dict[int, Passage] = {}
        self._mark: tuple[int, Passage | None, int] = (0, None, 0)  # how many parts there were, and the open passage

    def extend(self, kind: PassageKind, text: str, position: int) -> None:
        if not text:
            return
        voice = self._into.voice if kind == "text" else ""
        kind = kind if voice in ("", "commentary") else "aside"
        if self.current is None or self.current.kind != kind:
            self.current = Passage(kind, position, voice=voice)
            self._parts.append(self.current)
            if self._into.key:
                self._by_key.setdefault(self._into.key, []).append(self.current)
        self.current.text.add(position, text)

    def extend_choice(self, fact: OtherChoice, position: int) -> None:
        if fact.index not in self._choices:
            self._choices[fact.index] = Passage("choice", position, fact.index)
            self._parts.append(self._choices[fact.index])
        self._choices[fact.index].text.add(position, fact.text)

    def enter(self, into: Into) -> None:
        """Send the next text into the named message. If only other messages came between, its passage goes on."""
        earlier = self._by_key.get(into.key, [])
        goes_on = earlier and earlier[-1].withdrawn is None and isinstance(self._parts[-1], Passage)
        self._into, self.current = into, earlier[-1] if goes_on else None

    def mark(self) -> None:
        """Remember this point, to which a later `withdraw` may go back."""
        self._mark = (len(self._parts), self.current, self.current.text.length if self.current else 0)

    def withdraw(self, fact: Withdraw, position: int) -> None:
        """Take back the named message or call, or else everything since the mark."""
        if fact.key and (call := self.calls.get(fact.key)):
            call.withdrawn = call.withdrawn or position
            return
        count, shared, kept = self._mark
        self.current = None
        for part in self._by_key.pop(fact.key, []) if fact.key else self._parts[count:]:
            part.withdrawn = part.withdrawn or position
        if not fact.key and shared and shared.text.length > kept:  # what it held at the mark still stands
            shared.withdrawn = position
            self.extend(shared.kind, shared.text.slice(0, kept), position)
        self.mark()

    def withdraw_thinking(self, position: int) -> None:
        self.current = None
        for passage in self._turn.passages("thinking"):
            passage.withdrawn = position
        self._turn.withdrawn_signatures.set(position, len(self._turn.signatures))

    def extend_call(self, fact: ToolStart | ToolArguments | ToolEnd, position: int) -> None:
        call = self.calls.get(fact.key) or self._start_call(fact.key, position, getattr(fact, "vendor", False))
        if isinstance(fact, ToolStart):
            call.freeform |= fact.freeform
            call.is_async |= fact.is_async
            if fact.id:
                call.id.set(position, fact.id)
                self._threads.add_call_id(self._turn, call, fact.id)
            if fact.name:
                call.name.set(position, fact.name)
        elif isinstance(fact, ToolArguments):
            if fact.text:
                call.arguments.add(position, fact.text)
        elif call.ended is None:
            call.ended = position

    def _start_call(self, key: str, position: int, vendor: bool) -> ToolCall:
        call = self.calls[key] = ToolCall(self._turn.number, position, vendor)
        self._timeline.calls.append((position, call))
        self._turn.parts.append(call)
        self._threads.add_call(self._turn, call)
        self.current = None
        return call

    def finish_call(self, result: ToolResult, position: int) -> None:
        call = self.calls.get(result.key) or self._threads.call_for(self._turn, result)
        if call is None:  # still shown: nothing is dropped
            call = self._start_call(result.key, position, vendor=True)
            call.id.set(position, result.key)
            call.name.set(position, result.name)
        if call.ended is None:
            call.ended = position
        call.result.append((position, result))
