"""Find the fields that carry the answer and the thinking: those whose pieces add up to prose."""

import math
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import filterfalse, pairwise

from ratatoskr.analysis.inference.evidence import Guess, Spot, by_place, grouped, telling_apart
from ratatoskr.analysis.inference.likeness import is_made_up, is_prose, means
from ratatoskr.core import jsontext, units
from ratatoskr.core.jsontext import JsonObject, as_object
from ratatoskr.core.safetext import safe_line

_NOT_THE_ANSWER = ("aside", "tool", "error", "cancelled")
_CLOSE_SCORES = 1.5


class TextField:
    """The pieces of one kind at one place, of `everything` that came there."""

    def __init__(self, kind: str, spots: list[Spot], everything: list[Spot]) -> None:
        self.kind, self.first = kind, spots[0]
        self._everything = everything
        self.is_cumulative = _grows(spots)
        self._repeats = [] if self.is_cumulative else _repeats_in(spots)
        repeats = set(self._repeats)
        self.spots = [spot for spot in spots if spot not in repeats]
        self._strand = _first_strand(self.spots)
        self.spots = [spot for spot in self.spots if not self._strand or _index_of(spot) == self._strand]
        self.pieces: list[str] = [spot.value for spot in self.spots]
        self.is_named = means(self.first.key, kind) or means(self.first.key, "text")

    @cached_property
    def texts(self) -> list[str]:
        """What it adds up to in each reply."""
        replies = [[spot.value for spot in spots] for spots in grouped(self.spots, lambda spot: spot.event.reply)]
        return [pieces[-1] if self.is_cumulative else "".join(pieces) for pieces in replies]

    @property
    def flows(self) -> bool:
        """Whether it came in pieces that were cut out of running text."""
        is_cut = any(piece != piece.strip() for piece in self.pieces)
        return len(set(self.pieces)) > 1 and (self.is_cumulative or is_cut)

    @property
    def is_plausible(self) -> bool:
        if self.is_named:
            return not means(self.first.key, "tag")
        if means(self.first.key, "tag") or all(map(is_made_up, self.pieces)) or not any(map(is_prose, self.pieces)):
            return False
        is_constant = len(self.pieces) > 1 and len(set(self.pieces)) == 1
        return not is_constant and (len(self.pieces) > 1 or means(self.first.setting, self.kind))

    def score(self, whole_strings: Collection[str]) -> float:
        name = self.first.event.name
        is_echoed = len(self.pieces) > 1 and not self.is_cumulative and any(map(whole_strings.__contains__, self.texts))
        hints = 2 * self.is_named + means(name, self.kind) - 3 * _is_progress(self.first) - self.is_cumulative
        prose = any(map(is_prose, self.pieces)) + 3 * self.flows + 2 * is_echoed
        return hints + prose + math.log2(len(set(self.pieces))) - self.first.pointer.count("/") / 10

    def repeats(self, other: "TextField") -> bool:
        return any(ours in theirs or theirs in ours for ours in self.texts for theirs in other.texts)

    def guesses(self, kind: str, doubt: str) -> Iterator[Guess]:
        fields: JsonObject = {"event": self.first.event.name, "text": self.first.pointer}
        sample = jsontext.dumps(safe_line(self.texts[0], 50))
        how = "the text so far" if self.is_cumulative else "a piece"
        seen = f"{how} in {units.counted(len(self.pieces), 'event')}: {sample}"
        yield Guess(
            f"events.{kind}", fields | self._conditions() | ({"whole": True} if self.is_cumulative else {}), seen, doubt
        )
        if self._repeats and (conditions := self._apart(self._repeats)):
            yield Guess(f"events.{kind}", fields | conditions | {"whole": True}, "the same text again, whole")

    def _conditions(self) -> JsonObject:
        conditions = self._apart(self.spots)
        flags = {at: True for at, mark in self.first.marks.items() if mark is True and means(at, self.kind)}
        when = (
            conditions.get("when", {})
            | (flags if self.kind == "thinking" else {})
            | dict([self._strand] if self._strand else [])
        )
        return conditions | ({"when": when} if when else {})

    def _apart(self, wanted: list[Spot]) -> JsonObject:
        ours = set(wanted)
        return telling_apart(wanted, [spot for spot in self._everything if spot not in ours])


def text_guesses(spots: list[Spot], echoes: Collection[str]) -> list[Guess]:
    """`echoes` are the strings that later requests and other replies held, as they would hold an answer."""
    strings = [spot for spot in spots if spot.value and isinstance(spot.value, str)]
    whole_strings = {*echoes, *(spot.value for spot in strings)}
    fields = [
        field
        for place in by_place(strings)
        for same in grouped(place, lambda spot: (_kind_of(spot), _is_progress(spot)))
        if (kind := _kind_of(same[0])) and (field := TextField(kind, same, place)).is_plausible
    ]
    scores = {field: field.score(whole_strings) for field in fields}
    ranked = sorted(fields, key=scores.__getitem__, reverse=True)
    thinking = next((field for field in ranked if field.kind == "thinking"), None)
    answers = [field for field in ranked if field.kind == "text" and not (thinking and field.texts == thinking.texts)]
    guesses = list(thinking.guesses("thinking", "")) if thinking else []
    if not answers:
        return guesses
    text = answers[0]
    rival = next((field for field in answers if not field.repeats(text)), None)
    if rival and not thinking and rival.flows and text.flows:
        early, late = sorted((text, rival), key=lambda field: field.spots[-1].event.number)
        if late.is_named >= early.is_named and not (_is_progress(early.first) or _is_progress(late.first)):
            doubt = "two fields stream prose, and the one that ends first is taken for thinking"
            return [*early.guesses("thinking", doubt), *late.guesses("text", "")]
    doubt = "" if text.flows else "it never came in pieces, so only its name speaks for it"
    if rival and scores[text] - scores[rival] < _CLOSE_SCORES:
        doubt = f"{rival.first.pointer} in {rival.first.event.name} is about as likely"
    # One field may hold a string in some events and a list of parts in others.
    twins = [field for field in answers[1:] if field.is_named and field.first.event.name == text.first.event.name]
    twins = [field for field in twins if _holds(text.first, field.first) or _holds(field.first, text.first)]
    return [*guesses, *(guess for field in (text, *twins) for guess in field.guesses("text", doubt))]


def _holds(outer: Spot, inner: Spot) -> bool:
    return inner.pointer.startswith(f"{outer.pointer}/*")


def _kind_of(spot: Spot) -> str:
    setting = spot.setting
    if any(means(setting, meaning) for meaning in _NOT_THE_ANSWER):
        return ""
    return "thinking" if means(setting, "thinking") else "text"


def _is_progress(spot: Spot) -> bool:
    return any(means(name, "phase") for name in (spot.event.name, *spot.marks.values()) if isinstance(name, str))


def _grows(spots: list[Spot]) -> bool:
    pairs = [(a.value, b.value) for a, b in pairwise(spots) if a.event.reply == b.event.reply and a.value != b.value]
    return 2 * sum(b.startswith(a) for a, b in pairs) > len(pairs)


def _repeats_in(spots: list[Spot]) -> list[Spot]:
    """The pieces that hold all of the several before them."""
    found = []
    for reply in grouped(spots, lambda spot: spot.event.reply):
        since, length = list[str](), 0
        for spot in reply:
            if len(since) > 1 and len(spot.value) == length and spot.value == "".join(since):
                found.append(spot)
                since, length = [], 0
            else:
                since.append(spot.value)
                length += len(spot.value)
    return found if found and telling_apart(found, list(filterfalse({*found}.__contains__, spots))) else []


def _index_of(spot: Spot | None) -> tuple[str, int] | None:
    """The pointer and value of the `index` of the nearest list item around it."""
    while spot and not (spot.pointer.endswith("/*") and type(as_object(spot.value).get("index")) is int):
        spot = spot.parent
    return (f"{spot.pointer}/index", spot.value["index"]) if spot else None


def _first_strand(spots: list[Spot]) -> tuple[str, int] | None:
    """Where several numbered texts take turns, they are alternatives, and the first is the answer."""
    indexes = [(spot.event.reply, index) for spot in spots if (index := _index_of(spot))]
    return min(index for _, index in indexes) if indexes != sorted(indexes) else None
