"""Find the event on which the program's code failed, when that event is legal and only unlike the others.

Many streams have such an event, so one alone proves nothing. The line that raised must also name the field:

    chunk.choices[0]             IndexError      the last event has `"choices": []`
    text += delta.content        TypeError       one event has `"content": null`
"""

import re
from collections.abc import Callable, Iterator

from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.core.records import Raised
from ratatoskr.timeline.outcome import headline, turn_in_hand
from ratatoskr.timeline.program import own_frame
from ratatoskr.timeline.turn import Turn

EVENT_NOT_HANDLED = FindingKind(
    code="event-not-handled",
    group="program",
    severity="warning",
    title="the program fails on an event that is unlike the others",
    cause="The code expects this field in every event. Some events, such as the one with the usage, leave it empty.",
    advice="Skip the events in which the field is empty.",
    explanation="""
        The program raised an exception, caught or not, on a line that names a field. Most events of the stream that it
        was reading fill that field, and this one does not. The stream is legal, so the fix belongs in the program.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "Noon."}, "finish_reason": "stop"}]}
        data: {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}    <-- it has no choices
        data: [DONE]
        (the line `chunk.choices[0]` raises IndexError: list index out of range, and the program catches it)
    """,
    persists=True,
)

# The words of an exception, and the values that can raise it.
_FAILURES: tuple[tuple[re.Pattern[str], Callable[[Json], bool]], ...] = (
    (re.compile(r"IndexError|properties of undefined"), lambda value: value == []),
    (re.compile(r"NoneType|properties of null"), lambda value: value is None),
)
_MOST_EXCEPTIONS = 20
_EVENTS_AT_EACH_END = 50
_DEEPEST = 5


class UnhandledEvents(RunRule):
    def end(self) -> None:
        last = self.timeline.last
        raised = self.timeline.program.exceptions.upto(last)
        suspects = [pair for pair in raised if any(words.search(headline(pair[1])) for words, _ in _FAILURES)]
        for position, exception in suspects[-_MOST_EXCEPTIONS:]:
            if exception.frames and (turn := turn_in_hand(self.timeline, position, exception)):
                self._check(exception, turn, position)

    def _check(self, exception: Raised, turn: Turn, position: int) -> None:
        is_odd = next(test for words, test in _FAILURES if words.search(headline(exception)))
        line, events = exception.frames[0].text, turn.events[: turn.event_count(position)]
        named = set(re.findall(r"\w+", line))
        odd: dict[str, tuple[int, Json]] = {}
        filled = set()
        for at in dict.fromkeys([*events[:_EVENTS_AT_EACH_END], *events[-_EVENTS_AT_EACH_END:]]):
            item = self.timeline.entry(at).item
            for name, value in _fields(jsontext.loads_or(item.data) if item else None, _DEEPEST):
                if name in named and is_odd(value):
                    odd.setdefault(name, (at, value))
                elif value:
                    filled.add(name)
        if field := next((name for name in odd if name in filled), None):
            at, value = odd[field]
            evidence = f'this event has "{field}": {jsontext.dumps(value)}, and `{line}` raised {headline(exception)}'
            self.findings.add(
                EVENT_NOT_HANDLED, evidence, at, known=self.timeline.last, source=own_frame(exception.frames)
            )


def _fields(data: Json, depth: int) -> Iterator[tuple[str, Json]]:
    if isinstance(data, dict):
        yield from data.items()
    children = data.values() if isinstance(data, dict) else jsontext.as_list(data)
    for child in children if depth else ():
        yield from _fields(child, depth - 1)
