"""Find the fields that carry the answer and the thinking: those whose pieces add up to prose."""

import math
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import filterfalse, pairwise

from ratatoskr.analysis.inference.evidence import (
    Guess,
    Occurrence,
    by_place,
    conditions_to_tell_apart,
    grouped,
    is_prose,
    looks_generated,
    means,
)
from ratatoskr.core import jsontext, units
from ratatoskr.core.jsontext import JsonObject, as_object
from ratatoskr.core.safetext import safe_line

_NOT_THE_ANSWER = ("aside", "tool", "error", "cancelled")
_CLOSE_SCORES = 1.5


class TextField:
    """A field that may carry text. `occurrences` are its pieces, and `everything` is all that came at its place."""

    def __init__(self, kind: str, occurrences: list[Occurrence], everything: list[Occurrence]) -> None:
        self.kind, self.first = kind, occurrences[0]
        self._everything = everything
        self.is_cumulative = _is_cumulative(occurrences)
        self._repeats = [] if self.is_cumulative else _repeats_in(occurrences)
        repeats = set(self._repeats)
        self.occurrences = [occurrence for occurrence in occurrences if occurrence not in repeats]
        self._alternative = _first_alternative(self.occurrences)
        self.occurrences = [
            occurrence
            for occurrence in self.occurrences
            if not self._alternative or _index_of(occurrence) == self._alternative
        ]
        self.pieces: list[str] = [occurrence.value for occurrence in self.occurrences]
        self.is_named = means(self.first.key, kind) or means(self.first.key, "text")

    @cached_property
    def texts(self) -> list[str]:
        """The text that its pieces add up to in each reply."""
        replies = [
            [occurrence.value for occurrence in occurrences]
            for occurrences in grouped(self.occurrences, lambda occurrence: occurrence.event.reply)
        ]
        return [pieces[-1] if self.is_cumulative else "".join(pieces) for pieces in replies]

    @property
    def is_streamed(self) -> bool:
        """Whether it came in pieces that were cut out of running text."""
        is_cut = any(piece != piece.strip() for piece in self.pieces)
        return len(set(self.pieces)) > 1 and (self.is_cumulative or is_cut)

    @property
    def is_plausible(self) -> bool:
        if means(self.first.key, "tag"):
            return False
        if self.is_named:
            return True
        if all(map(looks_generated, self.pieces)) or not any(map(is_prose, self.pieces)):
            return False
        if len(self.pieces) == 1:
            return means(self.first.nearby_names, self.kind)
        return len(set(self.pieces)) > 1

    def score(self, whole_strings: Collection[str]) -> float:
        """Say how likely this field is to be the text. More distinct pieces and a shallower pointer both help."""
        is_in_pieces = len(self.pieces) > 1 and not self.is_cumulative
        signs = [
            (2, self.is_named),
            (1, means(self.first.event.name, self.kind)),
            (-3, _is_progress(self.first)),
            (-1, self.is_cumulative),
            (1, any(map(is_prose, self.pieces))),
            (3, self.is_streamed),
            (2, is_in_pieces and any(text in whole_strings for text in self.texts)),
        ]
        points = sum(weight for weight, holds in signs if holds)
        return points + math.log2(len(set(self.pieces))) - self.first.pointer.count("/") / 10

    def repeats(self, other: "TextField") -> bool:
        return any(ours in theirs or theirs in ours for ours in self.texts for theirs in other.texts)

    def guesses(self, kind: str, caveat: str) -> Iterator[Guess]:
        fields: JsonObject = {"event": self.first.event.name, "text": self.first.pointer}
        sample = jsontext.dumps(safe_line(self.texts[0], 50))
        how = "the text so far" if self.is_cumulative else "a piece"
        seen = f"{how} in {units.counted(len(self.pieces), 'event')}: {sample}"
        rule = fields | self._conditions()
        if self.is_cumulative:
            rule["whole"] = True
        yield Guess(f"events.{kind}", rule, seen, caveat)
        if self._repeats and (conditions := self._conditions_for(self._repeats)):
            yield Guess(f"events.{kind}", fields | conditions | {"whole": True}, "the same text again, whole")

    def _conditions(self) -> JsonObject:
        conditions = self._conditions_for(self.occurrences)
        when = dict(conditions.get("when", {}))
        if self.kind == "thinking":
            when |= {at: True for at, mark in self.first.marks.items() if mark is True and means(at, "thinking")}
        if self._alternative:
            pointer, index = self._alternative
            when[pointer] = index
        return conditions | {"when": when} if when else conditions

    def _conditions_for(self, wanted: list[Occurrence]) -> JsonObject:
        ours = set(wanted)
        return conditions_to_tell_apart(
            wanted, [occurrence for occurrence in self._everything if occurrence not in ours]
        )


def text_guesses(occurrences: list[Occurrence], echoes: Collection[str]) -> list[Guess]:
    """Guess the rules for thinking and text.

    `echoes` are the strings in requests and in replies that did not stream. A client sends an answer back whole, so
    a field whose pieces add up to one of them is likely to be the answer.
    """
    scores = _scored_fields(occurrences, echoes)
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    thinking = next((field for field in ranked if field.kind == "thinking"), None)
    answers = [field for field in ranked if field.kind == "text"]
    guesses: list[Guess] = []
    if thinking:
        guesses += thinking.guesses("thinking", "")
        answers = [field for field in answers if field.texts != thinking.texts]
    if not answers:
        return guesses
    text = answers[0]
    runner_up = next((field for field in answers if not field.repeats(text)), None)
    if runner_up and not thinking and (both := _as_thinking_and_text(text, runner_up)):
        return both
    caveat = "" if text.is_streamed else "it never came in pieces, so only its name speaks for it"
    if runner_up and scores[text] - scores[runner_up] < _CLOSE_SCORES:
        caveat = f"{runner_up.first.pointer} in {runner_up.first.event.name} is about as likely"
    for field in [text, *(other for other in answers[1:] if _is_variant(other, text))]:
        guesses += field.guesses("text", caveat)
    return guesses


def _scored_fields(occurrences: list[Occurrence], echoes: Collection[str]) -> dict[TextField, float]:
    strings = [occurrence for occurrence in occurrences if occurrence.value and isinstance(occurrence.value, str)]
    whole_strings = {*echoes, *(occurrence.value for occurrence in strings)}
    scores = {}
    for place in by_place(strings):
        for same in grouped(place, lambda occurrence: (_kind_of(occurrence), _is_progress(occurrence))):
            if (kind := _kind_of(same[0])) and (field := TextField(kind, same, place)).is_plausible:
                scores[field] = field.score(whole_strings)
    return scores


def _as_thinking_and_text(one: TextField, other: TextField) -> list[Guess]:
    """If two fields both stream prose, take the one that ends first for thinking. Otherwise return nothing."""
    if not all(field.is_streamed and not _is_progress(field.first) for field in (one, other)):
        return []
    early, late = sorted((one, other), key=lambda field: field.occurrences[-1].event.number)
    if early.is_named and not late.is_named:
        return []
    caveat = "two fields stream prose, and the one that ends first is taken for thinking"
    return [*early.guesses("thinking", caveat), *late.guesses("text", "")]


def _is_variant(field: TextField, text: TextField) -> bool:
    """One field may hold a string in some events and a list of parts in others."""
    if not field.is_named or field.first.event.name != text.first.event.name:
        return False
    return _is_inside(text.first, field.first) or _is_inside(field.first, text.first)


def _is_inside(inner: Occurrence, outer: Occurrence) -> bool:
    return inner.pointer.startswith(f"{outer.pointer}/*")


def _kind_of(occurrence: Occurrence) -> str:
    nearby_names = occurrence.nearby_names
    if any(means(nearby_names, meaning) for meaning in _NOT_THE_ANSWER):
        return ""
    return "thinking" if means(nearby_names, "thinking") else "text"


def _is_progress(occurrence: Occurrence) -> bool:
    return any(
        means(name, "phase") for name in (occurrence.event.name, *occurrence.marks.values()) if isinstance(name, str)
    )


def _is_cumulative(occurrences: list[Occurrence]) -> bool:
    pairs = [
        (a.value, b.value) for a, b in pairwise(occurrences) if a.event.reply == b.event.reply and a.value != b.value
    ]
    return 2 * sum(b.startswith(a) for a, b in pairs) > len(pairs)


def _repeats_in(occurrences: list[Occurrence]) -> list[Occurrence]:
    """Find the pieces that only repeat the several before them, joined together."""
    found = []
    for reply in grouped(occurrences, lambda occurrence: occurrence.event.reply):
        since, length = list[str](), 0
        for occurrence in reply:
            if len(since) > 1 and len(occurrence.value) == length and occurrence.value == "".join(since):
                found.append(occurrence)
                since, length = [], 0
            else:
                since.append(occurrence.value)
                length += len(occurrence.value)
    return (
        found
        if found and conditions_to_tell_apart(found, list(filterfalse({*found}.__contains__, occurrences)))
        else []
    )


def _index_of(occurrence: Occurrence | None) -> tuple[str, int] | None:
    """Find the pointer and value of the `index` of the nearest list item around it."""
    while occurrence and not (
        occurrence.pointer.endswith("/*") and type(as_object(occurrence.value).get("index")) is int
    ):
        occurrence = occurrence.parent
    return (f"{occurrence.pointer}/index", occurrence.value["index"]) if occurrence else None


def _first_alternative(occurrences: list[Occurrence]) -> tuple[str, int] | None:
    """Where several numbered texts take turns, they are alternatives, and the first is the answer."""
    indexes = [(occurrence.event.reply, index) for occurrence in occurrences if (index := _index_of(occurrence))]
    return min(index for _, index in indexes) if indexes != sorted(indexes) else None
