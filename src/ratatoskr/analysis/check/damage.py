"""Name the way in which a text differs from an earlier version of it."""

import html
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, TypeAlias

from ratatoskr.core import jsontext, units
from ratatoskr.core.jsondiff import ABSENT, changes
from ratatoskr.core.jsontext import Json
from ratatoskr.core.worddiff import WORD, word_edits

Damage: TypeAlias = Literal[
    "spacing",  # only white space, the layout of JSON or tagged reasoning differs
    "escaped",  # it was serialised a second time
    "encoding",  # it was decoded in the wrong charset
    "repeated",  # it holds the earlier text more than once
    "added",  # it holds the earlier text and more
    "cut",  # it is only the start of the earlier text
    "pieces",  # pieces of it were lost or reordered
    "broken",  # a call's arguments parsed, and no longer do
    "mended",  # a call's arguments did not parse, and now do
    "rewritten",  # none of these
]

ACCIDENTAL = ("encoding", "escaped", "repeated", "pieces", "broken")  # no application does these on purpose
DAMAGE_IN_WORDS = {
    "encoding": "with its non-ASCII characters garbled",
    "escaped": "with an extra layer of escaping",
    "repeated": "with its text repeated",
    "broken": "as JSON that no longer parses",
    "mended": "with its invalid JSON repaired",
}
_ESCAPES: tuple[Callable[[str], str], ...] = (
    json.dumps,
    lambda text: json.dumps(text, ensure_ascii=False),
    repr,
    lambda text: repr(text.encode("utf-8", "replace"))[1:],
    lambda text: f'"{html.escape(text)}"',
    lambda text: f'"{html.escape(text, quote=False)}"',
)
_NOT_ASCII = re.compile(r"[^\x00-\x3e\x40-\x7f]+")  # with the `?` that stands in for it
_MISREAD = re.compile(r"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_ELISION = re.compile(r"\.\.\.|…|\[|(?i:truncat|omit)")
_REASONING = re.compile(r"(?s)\A.*</think(?:ing)?>")


def damage_to(before: str, after: str) -> Damage:
    """The first kind of damage in `_TESTS` that turns `before` into `after`."""
    for damage, fits in _TESTS:
        if fits(before, after):
            return damage
    return "rewritten"


def damage_to_arguments(before: Json, after: Json) -> Damage:
    """The same for a call's arguments. Each is parsed JSON, or a string if it does not parse."""
    if isinstance(before, str) or isinstance(after, str):
        return _damage_to_unparsed(before, after)
    lost_or_changed = [change for change in changes(before, after) if change.before is not ABSENT]
    if all(change.before is None and change.after is ABSENT for change in lost_or_changed):
        return "added"  # there are only new fields, or nulls were left out
    _, old, new = lost_or_changed[0]
    if new is ABSENT:
        return "pieces"
    if isinstance(new, str):
        return damage_to(old, new) if isinstance(old, str) else "escaped"
    return "rewritten"


def describe_damage(damage: Damage, before: str, after: str) -> str:
    """Finish the sentence "it was sent back ...", as in "with 2 words changed"."""
    if damage in DAMAGE_IN_WORDS:
        return DAMAGE_IN_WORDS[damage]
    if not after.strip():
        return "empty"
    if "".join(before.split()) == "".join(after.split()):
        return "with different white space"
    if damage == "cut":
        return f"cut short, with {len(after):,} of its {len(before):,} characters"
    changed = [
        (len(WORD.findall(before, edit.start, edit.end)), len(WORD.findall(after, edit.new_start, edit.new_end)))
        for edit in word_edits(before, after)
    ]
    count = sum(map(max, changed))
    if not count:  # only signs differ, or the script has no spaces between its words
        return "with some characters changed"
    was_removed, was_added = (any(side) for side in zip(*changed, strict=True))
    if was_removed and was_added:
        return f"with {units.counted(count, 'word')} changed"
    return f"with {units.counted(count, 'word')} {'missing' if was_removed else 'added'}"


def _damage_to_unparsed(before: Json, after: Json) -> Damage:
    if isinstance(before, dict) and after and jsontext.loads_or(after) is None:
        return "broken"
    if isinstance(after, dict) and before.lstrip().startswith("{"):
        return "mended"  # arguments that never parsed would spoil every later request
    if jsontext.loads_or(jsontext.display(after)) == before:
        return "escaped"
    return damage_to(jsontext.display(before), jsontext.display(after))


def _is_respaced(before: str, after: str) -> bool:
    if before.strip() == after.strip():
        return True
    with suppress(ValueError):
        if jsontext.loads(before) == jsontext.loads(after):
            return True
    # Clients take reasoning that came in tags out of the answer.
    old_answer, new_answer = (_REASONING.sub("", text).strip() for text in (before, after))
    return bool(old_answer) and old_answer == new_answer


def _is_escaped(before: str, after: str) -> bool:
    after = after.removeprefix("b")  # Python prints bytes so
    quoted_forms = (escape(before) for escape in _ESCAPES)
    return any(after in (quoted, quoted[1:-1]) for quoted in quoted_forms)


def _is_wrongly_decoded(before: str, after: str) -> bool:
    if before.isascii() or _NOT_ASCII.sub("", before) != _NOT_ASCII.sub("", after):
        return False
    # In a script that is all outside ASCII, any edit leaves the ASCII alone. So look at which characters are new.
    new = set(after) - set(before)
    if after.isascii() or "\ufffd" in new:
        return True
    return bool(new) and all(_is_western(character) for character in new)


def is_misread_utf8(text: str) -> bool:
    """Whether nearly all that is not ASCII in a text is UTF-8 that was read as Latin-1, as in "BodÃ¸"."""
    if text.isascii():
        return False
    runs = _MISREAD.findall(text)
    return len(runs) > 1 and sum(map(len, runs)) >= 0.9 * sum(not character.isascii() for character in text)


def _is_western(character: str) -> bool:
    """Whether it is a Latin letter or a sign of the kind that Latin-1 and Windows-1252 make of stray bytes."""
    return character < "\u0300" or "\u2010" < character < "\u2130"


def _is_repeated(before: str, after: str) -> bool:
    return len(after) > len(before) > 3 and after.count(before.strip()) > 1


def _is_every_snapshot_joined(before: str, after: str) -> bool:
    """Whether a growing buffer was added whole each time, as in "HiHi tHi there"."""
    opening = before[:2]
    return len(after) > len(before) > 8 and after.endswith(before) and after.count(opening) > before.count(opening) + 1


def _is_added_to(before: str, after: str) -> bool:
    return bool(before.strip()) and before.strip() in after


def _is_cut(before: str, after: str) -> bool:
    if before.startswith(after):
        return True
    return len(after) < len(before) and after[:8] == before[:8] and bool(_ELISION.search(after))


def _is_made_of_pieces(before: str, after: str) -> bool:
    if sorted(before) == sorted(after) or before.split() == after.split():
        return True
    remaining = iter(before)  # each `in` consumes it, so this asks whether `after` is a subsequence
    return all(character in remaining for character in after)


_TESTS: tuple[tuple[Damage, Callable[[str, str], bool]], ...] = (
    ("spacing", _is_respaced),
    ("escaped", _is_escaped),
    ("encoding", _is_wrongly_decoded),
    ("repeated", _is_repeated),
    ("repeated", _is_every_snapshot_joined),
    ("added", _is_added_to),
    ("cut", _is_cut),
    ("pieces", _is_made_of_pieces),
)
