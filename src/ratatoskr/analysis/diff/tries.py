"""How a turn fared when it was sent again. `resend` prints these words, and the dashboard shows them."""

from collections import Counter
from collections.abc import Iterator

from ratatoskr.analysis.check.causes import is_among
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.core import jsontext
from ratatoskr.timeline.describe import turn_summary
from ratatoskr.timeline.sections import CallSection, TurnSections
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_NOT_OF_THE_REQUEST = "futile-retry paid-twice program/*"
_MOST_RAW_EVENTS = 200
_MOST_RAW_BYTES = 64 * 1024


def describe_try(timeline: Timeline, turn: Turn) -> str:
    """For example, "done · end_turn · 14 events · 210 ms"."""
    return " · ".join([turn.status_at(timeline.last), *turn_summary(timeline, turn, timeline.last)])


def reply_in_words(timeline: Timeline, turn: Turn) -> str:
    """Return all that a reply said as one text, with its thinking, its calls and its error."""
    last = timeline.last
    sections, paragraphs = TurnSections(timeline, turn, last), []
    for section in sections.parts():
        if isinstance(section, CallSection):
            paragraphs.append(f"calls {section.name} {section.part.arguments.at(last)}")
            if answer := sections.result_of(section):
                paragraphs.append(f"{answer.kind}: {jsontext.display(answer.result.result)}")
        else:
            label = "" if section.kind == "assistant" else f"{section.kind}: "
            paragraphs.append(label + section.part.text.at(last))
    if raw := sections.unassembled():
        positions = [*raw.first_events(_MOST_RAW_EVENTS), *([] if raw.body is None else [raw.body])]
        paragraphs += [item.text for at in positions if (item := timeline.entry(at, _MOST_RAW_BYTES).item)]
    if error := sections.error():
        paragraphs.append(error.text)
    return "\n\n".join(paragraphs)


def codes_in_turn(checker: Checker, turn: Turn) -> set[str]:
    return {code for number, code in _codes(checker) if number == turn.number}


def describe_recurrence(recorded_codes: set[str], again: Timeline) -> Iterator[str]:
    """Say of each finding whether it came back, as in "http-error did not come back"."""
    counts, tries = Counter(code for _, code in _codes(Checker(again))), len(again.turns)
    for code in sorted(recorded_codes | counts.keys()) if tries else ():
        if count := counts[code]:
            what = "came back" if code in recorded_codes else "is new"
            yield f"{code} {what}" + (f" in {count} of {tries} tries" if tries > 1 else "")
        else:
            yield f"{code} did not come back" + (f" in {tries} tries" if tries > 1 else "")


def _codes(checker: Checker) -> set[tuple[int | None, str]]:
    """The turn and code of each finding, without those that need earlier turns or the program to be there."""
    reports = (finding for finding in checker.reports_of_each_turn() if finding.severity != "note")
    alone = (
        finding
        for finding in reports
        if not (finding.blame and finding.blame.origin and finding.blame.origin.turn != finding.turn)
    )
    return {(finding.turn, finding.code) for finding in alone if not is_among(finding, _NOT_OF_THE_REQUEST)}
