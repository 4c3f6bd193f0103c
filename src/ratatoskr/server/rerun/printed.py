"""Compare what two runs of a program printed, and learn what varies from run to run.

Theory of operation

Output is compared line by line, and stdout apart from stderr. Two lines are the same if they are equal, if they differ
only for a reason that a request may differ for, or if one of the test's patterns fits both. A pattern is a line with
`{number}`, `{word}` or `{text}` in place of what varied, such as `6 passed in {number}s`.

Patterns come from comparing runs of the unchanged command. A few runs can miss two kinds of noise, so those are taken
from other evidence. A duration such as `0.52s` varies if the program could have measured it: it is no longer than the
run, and is in no reply. Lines may come in any order if the program had two requests under way at once.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from difflib import unified_diff
from functools import cache, partial
from itertools import islice, pairwise, takewhile
from typing import TypeAlias

from msgspec import Struct

from ratatoskr.core.records import STDIO
from ratatoskr.timeline.outcome import outputs
from ratatoskr.timeline.timeline import Timeline

STREAMS = ("stdout", "stderr")

_WORD = r"[\w-]+(?:(?:\.|(?<=\d):(?=\d))[\w-]+)*"  # a UUID, a decimal or a time of day is one word
_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_WILDCARDS = {"{number}": _NUMBER, "{word}": _WORD, "{text}": ".*"}
_WILDCARD = re.compile(r"(\{(?:number|word|text)\})")
_TOKEN = re.compile(rf"{_WORD}|.")
_AMOUNT = re.compile(rf"({_NUMBER})([a-zA-Zµ]{{0,3}})")
_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "secs": 1, "seconds": 1}
_DURATION = re.compile(rf"(?<![\w.])(\d+(?:\.\d+)?)( ?)({'|'.join(_SECONDS_IN)})\b")
_LIBRARY_FOLDER = re.compile(
    r"(?<![^\s\"'(])[^\s\"'(]*[/\\](?:(?:site|dist)-packages|node_modules|python3\.\d+)(?=[/\\])"
)
_MOST_CANDIDATES = 200  # lines that one line is tried against
_SHOWN_LINES = 24

# Whether a recorded line and a new one differ only in the clock, the place or an id.
Excuse: TypeAlias = Callable[[str, str], bool]


class OutputNoise(Struct, kw_only=True):
    varying_lines: list[str] = []  # patterns
    exact_lines: list[str] = []  # lines that a pattern fits, but that never varied
    optional_lines: list[str] = []  # patterns of lines that only some runs print
    any_order: bool = False


def without_library_folders(text: str) -> str:
    """A warning names a file of the interpreter or of a package, and those are elsewhere on each machine."""
    return _LIBRARY_FOLDER.sub("…", text)


def lines_of(timeline: Timeline, stream: str) -> list[str]:
    text = "".join(output.text for _, output in outputs(timeline, timeline.last) if output.to == stream)
    return without_library_folders(text).removesuffix("\n").split("\n") if text else []


class LineComparer:
    def __init__(self, noise: OutputNoise, excuse: Excuse) -> None:
        self._noise, self._excuse = noise, excuse
        self._patterns_of = cache(self._fitting_patterns)

    def differences(self, recorded: list[str], got: list[str]) -> list[str]:
        """Return a diff for a person, which is empty if the output is the same."""
        recorded, got = self.required(recorded), self.required(got)
        if self._noise.any_order:
            missing, extra = self.unmatched(recorded, got)
            return _cut([*(f"- {line}" for line in missing), *(f"+ {line}" for line in extra)])
        start = self.same_at_start(recorded, got)
        if start == len(recorded) == len(got):
            return []
        recorded, got = (lines[max(start - 1, 0) : start + _MOST_CANDIDATES] for lines in (recorded, got))
        new_lines = set(self.unmatched(recorded, got)[1])
        got = [line if line in new_lines else self._partner(line, recorded) for line in got]
        diff = [f"{line[0]} {line[1:]}" for line in islice(unified_diff(recorded, got, n=1), 2, None)]
        return _cut([line for line in diff if not line.startswith("@")] or ["  the lines come in another order"])

    def required(self, lines: list[str]) -> list[str]:
        return [line for line in lines if not any(fits(pattern, line) for pattern in self._noise.optional_lines)]

    def same_at_start(self, recorded: list[str], got: list[str]) -> int:
        return sum(takewhile(bool, map(self._are_same, recorded, got)))

    def unmatched(self, recorded: list[str], got: list[str]) -> tuple[list[str], list[str]]:
        """Return the lines of each side that have no partner on the other, in whatever order they came."""
        missing, extra = [], _without(got, recorded)
        for line in _without(recorded, got):
            partners = (at for at, other in enumerate(extra[:_MOST_CANDIDATES]) if self._are_same(line, other))
            if (at := next(partners, None)) is None:
                missing.append(line)
            else:
                del extra[at]
        return missing, extra

    def _partner(self, line: str, recorded: list[str]) -> str:
        return line if line in recorded else next((old for old in recorded if self._are_same(old, line)), line)

    def _are_same(self, recorded: str, got: str) -> bool:
        if recorded == got or not self._patterns_of(recorded).isdisjoint(self._patterns_of(got)):
            return True
        return self._excuse(recorded, got)

    def _fitting_patterns(self, line: str) -> set[str]:
        if line in self._noise.exact_lines:
            return set()
        return {pattern for pattern in self._noise.varying_lines if fits(pattern, line)}


def fits(pattern: str, line: str) -> bool:
    return bool(_compiled(pattern).fullmatch(_without_padding(line)))


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    parts = _WILDCARD.split(_without_padding(pattern))
    return re.compile("".join(_WILDCARDS.get(part) or re.escape(part) for part in parts))


def _without_padding(line: str) -> str:
    """A wider number leaves less room for the spaces or the `=====` around it."""
    return re.sub(r"(\W)\1{3,}", r"\1\1\1", re.sub(" +", " ", line))


def _without(lines: list[str], others: list[str]) -> list[str]:
    """Return `lines` in their order, less one for each equal line in `others`."""
    left, kept = Counter(others), []
    for line in lines:
        left[line] -= 1
        if left[line] < 0:
            kept.append(line)
    return kept


def _cut(lines: list[str]) -> list[str]:
    more = len(lines) - _SHOWN_LINES
    return [*lines[:_SHOWN_LINES], f"  and {more:,} more lines"] if more > 0 else lines


def learn_output_noise(
    noise: OutputNoise, runs: tuple[Timeline, Timeline], streams: Iterable[str], excuse: Excuse
) -> None:
    """Add to `noise` what differs between two runs of the unchanged command, and what may well differ in a third."""
    patterns = _PatternMaker(runs[0])
    for stream in streams:
        one, other = (lines_of(run, stream) for run in runs)
        timed = {line: pattern for line in one if (pattern := patterns.with_durations(line)) != line}
        _add(noise.varying_lines, map(patterns.portable, timed.values()))
        noise.exact_lines[:] = [line for line in noise.exact_lines if line not in {*one}.symmetric_difference(other)]
        known = len(noise.varying_lines)
        comparer = LineComparer(noise, excuse)
        missing, extra = comparer.unmatched(comparer.required(one), comparer.required(other))
        for line in missing:
            if shared := _take_likest(line, extra):
                _add(noise.varying_lines, [patterns.portable(patterns.with_durations(shared))])
            else:
                _add(noise.optional_lines, [patterns.portable(patterns.with_durations(line))])
        _add(noise.optional_lines, (patterns.portable(patterns.with_durations(line)) for line in extra))
        varied = {*_without(one, other), *_without(other, one), *timed}
        steady = [line for line in dict.fromkeys(one) if line not in varied and patterns.is_portable(line)]
        _add(noise.exact_lines, (line for line in steady for new in noise.varying_lines[known:] if fits(new, line)))
        noise.any_order |= bool(LineComparer(noise, excuse).differences(one, other))


def _add(known: list[str], more: Iterable[str]) -> None:
    known[:] = dict.fromkeys([*known, *more])


def _take_likest(line: str, others: list[str]) -> str | None:
    """Take the line that is most like `line` out of `others`, and return a pattern that fits both."""
    candidates = {other: _pattern_of_pair(line, other) for other in others[:_MOST_CANDIDATES]}
    patterns = {other: pattern for other, pattern in candidates.items() if pattern}
    if not patterns:
        return None
    best = max(patterns, key=lambda other: len(_WILDCARD.sub("", patterns[other])))
    others.remove(best)
    return patterns[best]


def _pattern_of_pair(line: str, other: str) -> str | None:
    ours, theirs = (_TOKEN.findall(_without_padding(text)) for text in (line, other))
    if len(ours) == len(theirs):
        parts = list(map(_part_for, ours, theirs))
        if all(parts):
            return "".join(parts)
    start = _equal_at_start(ours, theirs)
    end = _equal_at_start(ours[start:][::-1], theirs[start:][::-1])
    before, after = "".join(ours[:start]), "".join(ours[len(ours) - end :])
    return f"{before}{{text}}{after}" if re.search(r"\w", before + after) else None


def _part_for(token: str, other: str) -> str:
    """Return what stands for both tokens in a pattern, or nothing if they differ and are not both words."""
    if token == other:
        return token
    amount, other_amount = _AMOUNT.fullmatch(token), _AMOUNT.fullmatch(other)
    if amount and other_amount and amount[2] == other_amount[2]:
        return f"{{number}}{amount[2]}"
    return "{word}" if re.fullmatch(_WORD, token) and re.fullmatch(_WORD, other) else ""


def _equal_at_start(one: list[str], other: list[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, one, other)))


class Durations:
    """Finds the durations that a program could have measured. One that a reply holds was not measured."""

    def __init__(self, run: Timeline) -> None:
        ending = run.program.exit.at(run.last)
        self._seconds = (ending.t or 0) / 1e6 if ending else 0
        self._was_given = cache(partial(is_in_replies, run))

    def measured_in(self, text: str) -> list[re.Match[str]]:
        """The first group of each match is its number."""
        return list(filter(self._is_measured, _DURATION.finditer(text)))

    def _is_measured(self, duration: re.Match[str]) -> bool:
        amount, space, unit = duration.groups()
        if space and amount.isdigit() and int(amount) and _SECONDS_IN[unit] == 1:  # prose, as in "wait 2 seconds"
            return False
        return float(amount) * _SECONDS_IN[unit] <= self._seconds and not self._was_given(duration[0])


class _PatternMaker:
    """Takes out of a run's lines what is particular to that run."""

    def __init__(self, run: Timeline) -> None:
        self._durations = Durations(run)
        start = run.program.start
        self._places = [start.folder, start.home, start.temporary_folder] if start else []

    def with_durations(self, line: str) -> str:
        for found in reversed(self._durations.measured_in(line)):
            line = f"{line[: found.start(1)]}{{number}}{line[found.end(1) :]}"
        return line

    def portable(self, pattern: str) -> str:
        return _without_padding(with_folders_replaced(pattern, dict.fromkeys(self._places, "{text}")))

    def is_portable(self, line: str) -> bool:
        return self.portable(line) == _without_padding(line)


def with_folders_replaced(text: str, replacements: dict[str, str]) -> str:
    for folder in sorted(replacements, key=len, reverse=True):
        if len(folder) > 1 and folder in text:
            text = re.sub(rf"(?<![\w.-]){re.escape(folder)}(?![\w-])", replacements[folder], text)
    return text


def is_in_replies(run: Timeline, text: str) -> bool:
    for turn in run.turns:  # a model's words are spread over its deltas
        view = turn.view(run.last)
        if text in view.text or any(text in str(call.arguments) for call in view.tool_calls):
            return True
    return any(text.encode(errors="replace") in stream.body() for stream in run.streams.values())


def works_in_parallel(run: Timeline) -> bool:
    """Tell whether the program sent a request while it was waiting for the reply to another."""
    turns = [
        turn for turn in run.turns if turn.request.method != STDIO and not turn.first_stream.request.server_process
    ]
    spans = [(turn.position, turn.events[-1] if turn.events else turn.first_stream.response_position) for turn in turns]
    return any(start < (end or 0) for (_, end), (start, _) in pairwise(spans))
