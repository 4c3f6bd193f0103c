"""Walk two requests, values or texts side by side, and find what differs and what was allowed to."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import compress, count, zip_longest
from operator import ne
from typing import NamedTuple, TypeAlias
from urllib.parse import parse_qs, unquote

from msgspec import Struct, field

from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsondiff import ABSENT, common_prefix_length
from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.core.pointer import child_pointer, steps_of, without_matches
from ratatoskr.core.resent import ResentJson, ResentList
from ratatoskr.core.worddiff import WORD, Edit, Segment, item_edits, segments_of, word_edits
from ratatoskr.dialects import jsonrpc
from ratatoskr.recording import tokens
from ratatoskr.timeline.comparison import ids
from ratatoskr.timeline.comparison.clock import clock_at
from ratatoskr.timeline.comparison.masks import credential_at
from ratatoskr.timeline.comparison.mismatch import Mismatch, match_around
from ratatoskr.timeline.comparison.noise import Allowed, noise_line, number_at, word_at
from ratatoskr.timeline.comparison.places import Places
from ratatoskr.timeline.comparison.runs import Run
from ratatoskr.timeline.digests import hash_of

# The reasons, as a summary gives them.
CREDENTIAL, CLOCK, PLACE = "a masked credential", "the clock", "the place"
FRESH_ID, VARIES, IGNORED = "a fresh random id", "seen to vary", "--ignore"

_FORM_BOUNDARY = re.compile(rb"--([^\r\n]{1,70})\r\n")
_FORM = re.compile(rb"[\w.%\[\]+-]+=[^\s&]*(?:&[\w.%\[\]+-]+=[^\s&]*)*")
_KEY_THAT_IS_DATA = re.compile(r"[/\\]|\d.*\d")  # such as a path or an id
_ITEMS_AT_ONCE = 128
_STRIDE = 512  # characters that are compared at once

# For `diff`: whether two servers handed out these two values for the same thing. It is None for any other values.
Counterparts: TypeAlias = Callable[[Json, Json], bool | None]


class Rules(Struct, frozen=True, kw_only=True):
    """What may differ, besides what the two runs give evidence for."""

    ignore: Sequence[str] = ()  # JSON Pointers, in which `*` stands for any key or index
    noise: Sequence[str] | None = None  # from `noise_between`. Even an empty list takes the place of fresh ids
    is_learning: bool = False  # any one word may stand for another, and is noted as possible noise
    is_exact: bool = False  # only a masked credential may differ

    def __post_init__(self) -> None:
        for pointer in self.ignore:
            if not pointer.startswith("/"):
                raise RatatoskrError(
                    f"--ignore takes a JSON Pointer, such as /metadata or /messages/*/name, not {pointer!r}"
                )


class Asked(NamedTuple):
    """The parts of a request that are compared."""

    path: str = ""
    query: str = ""
    body: bytes = b""


class Difference(Struct, frozen=True):
    """`where` is a JSON Pointer into the body, or else `body`, `path`, `query /NAME` or the name of a text."""

    where: str
    before: Json  # either may be `ABSENT`
    after: Json
    edits: Sequence[Edit] = ()  # in two texts, the stretches that differ for no reason

    @property
    def segments(self) -> list[Segment]:
        """A word diff, in which the values that were allowed to differ count as the same."""
        if self.edits:
            return segments_of(self.before, self.after, self.edits)
        before, after = ("" if value is ABSENT else jsontext.dumps(value) for value in (self.before, self.after))
        return segments_of(before, after, [Edit(0, len(before), 0, len(after))])


class Comparison(Struct):
    stops_early: bool = False  # at the first difference, which then has no edits
    differences: list[Difference] = []
    allowed: list[Allowed] = []
    new_ids: dict[str, str] = {}  # by the recorded id
    same_items: set[Hashable] = field(default_factory=set)  # of a history, which need not be compared again

    @property
    def is_same(self) -> bool:
        return not self.differences

    @property
    def looseness(self) -> int:
        """How many values were passed over with no evidence that they mean the same."""
        return sum(allowed.reason in (VARIES, IGNORED) for allowed in self.allowed)


class Comparer:
    """Compares what a new run sent or printed with what the recorded run did.

    Comparing changes nothing, so a request may be compared with many. Call `accept` for the one that it is taken to be.
    """

    def __init__(self, recorded: Run, new: Run, rules: Rules, counterparts: Counterparts | None = None) -> None:
        self.allowed: dict[Allowed, None] = {}  # in all that was accepted
        self.id_pairs = ids.IdPairs()
        self._ignored = {pointer: steps_of(pointer) for pointer in rules.ignore}
        self.unused_ignores = set(self._ignored)  # those that have pointed at nothing so far
        self._recorded, self._new, self._rules, self._counterparts = recorded, new, rules, counterparts
        self._noise = frozenset(rules.noise or ())
        self._places = Places(recorded, new)
        self._same_items: set[Hashable] = set()
        self._bodies = _Bodies(), _Bodies()

    def compare(self, before: Json, after: Json, where: str = "") -> Comparison:
        """Compare two texts or JSON values. `where` names them, as in `output`."""
        result = Comparison()
        self._walk(before, after, where, result)
        return result

    def compare_requests(self, recorded: Asked, new: Asked, *, stop_early: bool = False) -> Comparison:
        result = Comparison(stop_early)
        self._note_used_ignores(recorded, new)
        self._walk(unquote(recorded.path), unquote(new.path), "path", result)
        if recorded.query != new.query:
            self._walk(query_values(recorded.query), query_values(new.query), "query ", result)
        if recorded.body != new.body and (result.is_same or not stop_early):
            self._walk(*self._values_of(recorded.body, new.body), "", result)
        return result

    def accept(self, result: Comparison) -> None:
        self.allowed |= dict.fromkeys(result.allowed)
        self.id_pairs.add(result.new_ids)
        self._same_items |= result.same_items

    def start_again(self) -> None:
        """The client is another run now, with ids of its own."""
        self.id_pairs, self._same_items = ids.IdPairs(), set()

    def free_memory(self) -> None:
        """Forget the histories that were parsed."""
        self._bodies = _Bodies(), _Bodies()

    def ignores(self, where: str) -> bool:
        """Whether an ignored pointer leads to this place or above it."""
        steps = steps_of(where) if self._ignored else []
        fits = (zip(rule, steps, strict=False) for rule in self._ignored.values() if len(rule) <= len(steps))
        return any(all(wanted in ("*", step) for wanted, step in pairs) for pairs in fits)

    def _note_used_ignores(self, *requests: Asked) -> None:
        for request, bodies in zip(requests if self.unused_ignores else (), self._bodies, strict=False):
            for value in (bodies.parsed(request.body), query_values(request.query)):
                unused = self.unused_ignores
                unused -= {pointer for pointer in unused if without_matches(value, self._ignored[pointer]) is not value}

    def _values_of(self, recorded: bytes, new: bytes) -> tuple[Json, Json]:
        """Two bodies as values, without what a client picks only to frame them: a JSON-RPC id, or a form's boundary."""
        before, after = self._bodies[0].parsed(recorded), self._bodies[1].parsed(new)
        are_json = before is not ABSENT and after is not ABSENT
        if self._rules.is_exact:
            return (before, after) if are_json else (_as_text(recorded), _as_text(new))
        if are_json:
            return jsonrpc.unnumbered(before), jsonrpc.unnumbered(after)
        if _FORM.fullmatch(recorded) and _FORM.fullmatch(new):
            return query_values(_as_text(recorded)), query_values(_as_text(new))
        return _as_text(_without_boundary(recorded)), _as_text(_without_boundary(new))

    # Values

    def _walk(self, before: Json, after: Json, where: str, result: Comparison) -> None:
        if result.stops_early and result.differences:
            return
        if isinstance(before, dict) and isinstance(after, dict):
            self._walk_objects(before, after, where, result)
        elif isinstance(before, list) and isinstance(after, list):
            if tokens.is_covered(where, before):  # token ids that spelled a secret were recorded as ones
                after = tokens.covered(after)
            self._walk_lists(before, after, where, result)
        elif before != after or isinstance(before, bool) != isinstance(after, bool):
            self._judge(before, after, where or "body", result)

    def _walk_objects(self, before: JsonObject, after: JsonObject, where: str, result: Comparison) -> None:
        gone = [key for key in before if key not in after and _KEY_THAT_IS_DATA.search(key)]
        come = [key for key in after if key not in before and _KEY_THAT_IS_DATA.search(key)] if gone else []
        renamed = dict(zip(gone, come, strict=False))
        for key, value in before.items():
            pointer, new_key = child_pointer(where, key), renamed.get(key, key)
            if new_key != key:
                self._judge(key, new_key, pointer, result)
            self._walk(value, after.get(new_key, ABSENT), pointer, result)
        taken = set(renamed.values())
        for key in after:
            if key not in before and key not in taken:
                self._walk(ABSENT, after[key], child_pointer(where, key), result)

    def _walk_lists(self, before: list[Json], after: list[Json], where: str, result: Comparison) -> None:
        """A history is resent in every request, so each item is hashed once and each pair is compared once."""
        hashes, new_hashes = _hashes(before), _hashes(after)
        is_by_position = len(before) == len(after) or result.stops_early or bool(self._ignored)
        for index, new_index in _unequal_items(hashes, new_hashes, is_by_position=is_by_position):
            pointer = f"{where}/{index if new_index is None else new_index}"
            if index is None or new_index is None:
                old, new = ABSENT if index is None else before[index], ABSENT if new_index is None else after[new_index]
                self._walk(old, new, pointer, result)
            elif (pair := (pointer, hashes[index], new_hashes[new_index])) not in self._same_items:
                known = len(result.differences)
                self._walk(before[index], after[new_index], pointer, result)
                if len(result.differences) == known:
                    result.same_items.add(pair)
            if result.stops_early and result.differences:
                return

    def _judge(self, before: Json, after: Json, where: str, result: Comparison) -> None:
        """Take two values that are not equal, and that hold no more values to walk into."""
        if self.ignores(where):
            shown = ("nothing" if value is ABSENT else jsontext.display(value) for value in (before, after))
            result.allowed.append(Allowed(where, next(shown), next(shown), IGNORED))
        elif self._counterparts and (are_counterparts := self._counterparts(before, after)) is not None:
            if not are_counterparts:
                result.differences.append(Difference(where, before, after))
        elif isinstance(before, str) and isinstance(after, str):
            if edits := self._unexplained(Mismatch(where, before, after, 0, 0), result):
                result.differences.append(Difference(where, before, after, edits))
        elif not self._are_the_same_number(before, after, where, result):
            result.differences.append(Difference(where, before, after))

    def _are_the_same_number(self, before: Json, after: Json, where: str, result: Comparison) -> bool:
        """A number may be a Unix time or noise. A secret one is recorded as a mask, which is a string."""
        is_masked = isinstance(before, str) and before.startswith("[masked")
        if type(after) not in (int, float) or not (is_masked or type(before) in (int, float)):
            return False
        return not self._unexplained(Mismatch(where, str(before), str(after), 0, 0), result)

    # Texts

    def _unexplained(self, start: Mismatch, result: Comparison) -> list[Edit]:
        """Walk two texts, and return the stretches that differ for no reason."""
        edits: list[Edit] = []
        word_diff: list[Edit] | None = None  # made only if it is needed, and kept with its next edit last
        done = start
        while mismatch := _next_mismatch(done):
            edit = self._explained(mismatch, result)
            if edit is None:
                if result.stops_early:
                    return [Edit(mismatch.at, len(start.before), mismatch.new_at, len(start.after))]
                word_diff = [*word_edits(start.before, start.after)][::-1] if word_diff is None else word_diff
                edits.append(edit := _edit_at(mismatch, done, word_diff))
            done = start._replace(at=edit.end, new_at=edit.new_end)
        return edits

    def _explained(self, mismatch: Mismatch, result: Comparison) -> Edit | None:
        for edit, reason, noise in self._reasons(mismatch, result):
            if edit and _gets_past(edit, mismatch):
                before, after = mismatch.values(edit)
                result.allowed.append(
                    Allowed(mismatch.where, before, "" if reason == CREDENTIAL else after, reason, noise)
                )
                return edit
        return None

    def _reasons(self, mismatch: Mismatch, result: Comparison) -> Iterator[tuple[Edit | None, str, str]]:
        """What each reason knows of this place, with the line of noise that it went by."""
        rules = self._rules
        yield credential_at(mismatch), CREDENTIAL, ""
        if rules.is_exact:
            return
        yield clock_at(mismatch, self._recorded, self._new), CLOCK, ""
        yield self._places.at(mismatch), PLACE, ""
        if rules.noise is None and not rules.is_learning:
            yield self._id_at(mismatch, result, self._is_fresh), FRESH_ID, ""
            return
        if (edit := number_at(mismatch)) and (line := self._noise_for(mismatch, edit, "number")):
            yield edit, VARIES, line
        pairs_before = len(result.new_ids)  # an id that is paired already needs no line of its own
        if edit := self._id_at(mismatch, result, self._is_a_varying_id):
            yield edit, VARIES, noise_line(mismatch, edit, "id") if len(result.new_ids) > pairs_before else ""
        if (edit := word_at(mismatch)) and (line := self._noise_for(mismatch, edit, "word")):
            yield edit, VARIES, line

    def _id_at(self, mismatch: Mismatch, result: Comparison, may_pair: Callable[[Mismatch, Edit], bool]) -> Edit | None:
        for edit in ids.possible_ids(mismatch):
            old, new = mismatch.values(edit)
            if self.id_pairs.has(old, new, result.new_ids):
                return edit
            if self.id_pairs.are_free(old, new, result.new_ids) and may_pair(mismatch, edit):
                result.new_ids[old] = new
                return edit
        return None

    def _is_fresh(self, mismatch: Mismatch, edit: Edit) -> bool:
        return ids.are_fresh(*mismatch.values(edit), self._recorded, self._new)

    def _is_a_varying_id(self, mismatch: Mismatch, edit: Edit) -> bool:
        old, new = mismatch.values(edit)
        if self._rules.is_learning and not (ids.look_random(old, new) or self._is_fresh(mismatch, edit)):
            return False
        return bool(self._noise_for(mismatch, edit, "id")) and not ids.is_recorded(new, self._recorded)

    def _noise_for(self, mismatch: Mismatch, edit: Edit, kind: str) -> str:
        """The line of noise that lets this word differ, or an empty string."""
        line = noise_line(mismatch, edit, kind)
        return line if self._rules.is_learning or line in self._noise else ""


def exact_comparer() -> Comparer:
    return Comparer(Run(), Run(), Rules(is_exact=True))


def query_values(query: str) -> JsonObject:
    """A name that is given more than once has a list of values."""
    found = parse_qs(query, keep_blank_values=True, errors="backslashreplace")
    return {name: values[0] if len(values) == 1 else values for name, values in found.items()}


class _Bodies:
    """Parses one run's bodies. A request is often compared several times in a row."""

    def __init__(self) -> None:
        self._json = ResentJson()
        self._body, self._value = b"", ABSENT

    def parsed(self, body: bytes) -> Json:
        """It is `ABSENT` if the body is not JSON."""
        if body != self._body:
            self._body, self._value = body, ABSENT
            with suppress(ValueError):
                self._value = self._json.loads(body)
        return self._value


def _as_text(body: bytes) -> str:
    return body.decode("utf-8", "backslashreplace")


def _without_boundary(body: bytes) -> bytes:
    boundary = _FORM_BOUNDARY.match(body)
    return body.replace(b"--" + boundary[1], b"--") if boundary else body


def _hashes(items: list[Json]) -> list[int]:
    return items.mapped(hash_of, hash_of) if isinstance(items, ResentList) else list(map(hash_of, items))


def _unequal_items(
    hashes: list[int], new_hashes: list[int], *, is_by_position: bool
) -> Iterator[tuple[int | None, int | None]]:
    """Pair the indexes of the items that are not equal. One that was added or dropped is paired with None."""
    if is_by_position:
        shared = min(len(hashes), len(new_hashes))
        for start in range(0, shared, _ITEMS_AT_ONCE):
            some, new = hashes[start : start + _ITEMS_AT_ONCE], new_hashes[start : start + _ITEMS_AT_ONCE]
            if some != new:
                yield from ((index, index) for index in compress(count(start), map(ne, some, new)))
        edits = [Edit(shared, len(hashes), shared, len(new_hashes))]
    else:
        edits = item_edits(hashes, new_hashes)
    for edit in edits:
        yield from zip_longest(range(edit.start, edit.end), range(edit.new_start, edit.new_end))


def _next_mismatch(done: Mismatch) -> Mismatch | None:
    _, before, after, at, new_at = done
    while (old := before[at : at + _STRIDE]) == (new := after[new_at : new_at + _STRIDE]):
        if not old:
            return None
        at, new_at = at + len(old), new_at + len(new)
    same = common_prefix_length(old, new)
    return done._replace(at=at + same, new_at=new_at + same)


def _gets_past(edit: Edit, mismatch: Mismatch) -> bool:
    steps = edit.end - mismatch.at, edit.new_end - mismatch.new_at
    return min(steps) >= 0 and max(steps) > 0


def _edit_at(mismatch: Mismatch, done: Mismatch, word_diff: list[Edit]) -> Edit:
    """From the start of the word in which the texts part, to where the word diff has them agree again."""
    _, before, after, at, new_at = mismatch
    words = match_around(WORD, before, at), match_around(WORD, after, new_at)
    inside = [
        offset - word.start() for word, offset in zip(words, (at, new_at), strict=True) if word and word.end() > offset
    ]
    back = min(max(inside, default=0), at - done.at)
    while word_diff:
        edit = word_diff[-1]
        passed = max(at - edit.end, new_at - edit.new_end, 0)  # of the equal stretch that follows this edit
        following = word_diff[-2].start if len(word_diff) > 1 else len(before) + 1
        if edit.end + passed < following:
            return Edit(at - back, edit.end + passed, new_at - back, edit.new_end + passed)
        word_diff.pop()
    return Edit(at - back, len(before), new_at - back, len(after))
