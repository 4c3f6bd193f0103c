"""Name the way in which a text differs from an earlier version of it."""

import html
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, TypeAlias

from ratatoskr.core import jsontext
from ratatoskr.core.jsondiff import ABSENT, changes
from ratatoskr.core.jsontext import Json

Damage: TypeAlias = Literal[
    "spacing", "encoding", "escaped", "repeated", "pieces", "broken", "mended", "cut", "added", "rewritten"
]

MECHANICAL = ("encoding", "escaped", "repeated", "pieces", "broken")  # no application means these
_ESCAPES: tuple[Callable[[str], str], ...] = (
    json.dumps,
    lambda text: json.dumps(text, ensure_ascii=False),
    repr,
    lambda text: repr(text.encode("utf-8", "replace"))[1:],
    lambda text: f'"{html.escape(text)}"',
    lambda text: f'"{html.escape(text, quote=False)}"',
)
_NOT_ASCII = re.compile(r"[^\x00-\x3e\x40-\x7f]+")  # with the `?` that stands in for it
_ELISION = re.compile(r"\.\.\.|…|\[|(?i:truncat|omit)")
_REASONING = re.compile(r"(?s)\A.*</think(?:ing)?>")


def damage_to(before: str, after: str) -> Damage:
    if before.strip() == after.strip() or _is_same_json(before, after) or _answer(before) == _answer(after) != "":
        return "spacing"
    if any(after.removeprefix("b") in (spelled := escape(before), spelled[1:-1]) for escape in _ESCAPES):
        return "escaped"
    if not before.isascii() and _NOT_ASCII.sub("", before) == _NOT_ASCII.sub("", after) and _is_garbled(before, after):
        return "encoding"
    if len(after) > len(before) > 3 and after.count(before.strip()) > 1:
        return "repeated"
    if (
        len(after) > len(before) > 8
        and after.endswith(before)
        and after.count(before[:2]) > before.count(before[:2]) + 1
    ):
        return "repeated"  # a buffer that grew was added whole each time
    if before.strip() and before.strip() in after:
        return "added"
    if before.startswith(after) or (_ELISION.search(after) and len(after) < len(before) and after[:8] == before[:8]):
        return "cut"
    letters = iter(before)
    if sorted(before) == sorted(after) or before.split() == after.split() or all(each in letters for each in after):
        return "pieces"
    return "rewritten"


def damage_to_arguments(before: Json, after: Json) -> Damage:
    if isinstance(before, dict) and isinstance(after, str) and after and jsontext.loads_or(after) is None:
        return "broken"
    if isinstance(before, str) and isinstance(after, dict) and before.lstrip()[:1] == "{":
        return "mended"  # arguments that never parsed would spoil every later request
    if isinstance(before, str) or isinstance(after, str):
        return (
            "escaped"
            if jsontext.loads_or(jsontext.display(after)) == before
            else damage_to(*map(jsontext.display, (before, after)))
        )
    found = [change for change in changes(before, after) if change.before is not ABSENT]
    if not found or all(change.before is None and change.after is ABSENT for change in found):
        return "added"
    _, old, new = found[0]
    if isinstance(old, str) and isinstance(new, str):
        return damage_to(old, new)
    return "pieces" if new is ABSENT else "escaped" if isinstance(new, str) else "rewritten"


def _is_same_json(before: str, after: str) -> bool:
    with suppress(ValueError):
        return bool(jsontext.loads(before) == jsontext.loads(after))
    return False


def _answer(text: str) -> str:
    """Clients take reasoning that came in tags out of the answer."""
    return _REASONING.sub("", text).strip()


def _is_garbled(before: str, after: str) -> bool:
    """In a script that is all outside ASCII, any edit would leave the ASCII alone."""
    new = set(after) - set(before)
    return (
        after.isascii()
        or "\ufffd" in new
        or (bool(new) and all(each < "\u0300" or "\u2010" < each < "\u2130" for each in new))
    )
