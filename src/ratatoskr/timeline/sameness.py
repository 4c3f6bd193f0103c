"""Whether two runs sent the same request: times, ids, temporary paths and masked credentials may differ."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from operator import itemgetter

import msgspec

from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsondiff import JsonChange, changes
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import steps_of, without_matches
from ratatoskr.timeline.digests import hash_of
from ratatoskr.timeline.volatile import steadied

_ID_KEY = re.compile(r"(?:^|[_-])(?:id|uuid|nonce)$|[a-z]I[dD]$")
_TIME_KEY = re.compile(r"(?:time|stamp|[_-]at|[a-z]At|_ms|[a-z]Ms|duration|elapsed)$")
_SETTING_KEY = re.compile(r"(?i)^(?:model|voice)(?:_?id)?$|version$")  # a date or an id here is a choice
_GENERATED = re.compile(r"(?=.*(?:\d|[a-z][A-Z]))[\w.:-]{12,}")
_ALSO_VOLATILE = re.compile(
    r"(?<![0-9a-zA-Z])[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b"  # a UUID after a prefix, or without dashes
    r"|\b\d+\.\d+ ?(?:ms|s|secs?|seconds)\b"  # how long a tool took
    r"|(?<=\b[Ii][Dd]: )[0-9a-f]{6,}\b"
    r"|(?<=/)(?:[\w-]+\.[A-Za-z0-9]{6}(?:[A-Za-z0-9]{4})?(?=/)|\.?tmp\.?\w{6,10}\b)"  # as mktemp names a folder
)
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_list_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Sameness:
    """Compares parsed requests. `ignore` holds JSON Pointers, in which `*` stands for any key or index.

    With `same_server`, the id of the reply that a request continues must be equal, as it stands for a whole history.
    """

    def __init__(self, ignore: Iterable[str] = (), *, same_server: bool = False) -> None:
        self._ignored = {pointer: _steps(pointer) for pointer in ignore}
        self.unused_ignores = set(self._ignored)  # those that have pointed at nothing so far
        self._same_server = same_server
        self._digests: dict[int, int] = {}
        self._by_bytes: dict[str, dict[int, int]] = defaultdict(dict)

    def differences(self, recorded: Json, got: Json) -> Iterator[JsonChange]:
        """The places where they really differ, in document order."""
        return (change for change in self.changes(recorded, got) if not self.passes_over(change))

    def changes(self, recorded: Json, got: Json) -> Iterator[JsonChange]:
        """Every place where they differ that is not ignored."""
        return changes(self._pruned(recorded), self._pruned(got), lambda _, a, b: _is_same_container(a, b))

    def ignores(self, pointer: str) -> bool:
        """Whether an ignored pointer leads to this place or above it."""
        steps = pointer.split("/")[1:]
        fits = (zip(rule, steps, strict=False) for rule in self._ignored.values() if len(rule) <= len(steps))
        return any(all(wanted in ("*", step) for wanted, step in pairs) for pairs in fits)

    def passes_over(self, change: JsonChange) -> bool:
        key = change.pointer.rpartition("/")[2]
        before, after = self._steady(change.before, key), self._steady(change.after, key)
        return isinstance(before, str) and isinstance(after, str) and agrees(before, after)

    def parts(self, request: Json) -> tuple[int, ...]:
        """A hash of each member, and of each item of one that is a list. Equal parts mean no differences."""
        request = self._pruned(request)
        if not isinstance(request, dict):
            return (self._digest("", request),)
        members = ((key, request[key]) for key in sorted(request))
        return tuple(self._digest(key, item) for key, value in members for item in _items(value))

    def parts_in(self, body: bytes) -> tuple[int, ...]:
        """The `parts` of a JSON object, of which only what is new is parsed. Raises `ValueError` for any other body."""
        parts: list[int] = []
        try:
            for key, member in sorted(_members(body).items(), key=itemgetter(0)):
                if memoryview(member)[0] != ord("[") or any(steps[0] in ("*", key) for steps in self._ignored.values()):
                    parts += self.parts({key: jsontext.loads(bytes(member))})
                    continue
                known, items = self._by_bytes[key], list(map(bytes, _list_items(member)))
                for item in (item for item in items if hash(item) not in known):
                    known[hash(item)] = self._digest(key, jsontext.loads(item))
                parts += map(known.__getitem__, map(hash, items)) if items else [self._digest(key, [])]
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(error) from None
        return tuple(parts)

    def _digest(self, key: str, value: Json) -> int:
        """A history that is sent again is steadied only once."""
        exact = hash((key, hash_of(value)))
        if exact not in self._digests:
            self._digests[exact] = hash((key, hash_of(self._steady(value, key))))
        return self._digests[exact]

    def _steady(self, value: Json, key: str) -> Json:
        if isinstance(value, dict):
            return {name: self._steady(inner, name) for name, inner in value.items()}
        if isinstance(value, list):
            return [self._steady(inner, "") for inner in value]
        if isinstance(value, str):
            if _SETTING_KEY.search(key) or (self._same_server and key.startswith("previous")):
                return value
            return "\0" if _ID_KEY.search(key) and _GENERATED.fullmatch(value) else _steady_text(value)
        if type(value) in (int, float):
            is_clock = _TIME_KEY.search(key) and (isinstance(value, float) or value > 1e9)
            return "\0" if is_clock else int(value) if isinstance(value, float) and value.is_integer() else value
        return value

    def _pruned(self, request: Json) -> Json:
        for pointer, steps in self._ignored.items():
            if (pruned := without_matches(request, steps)) is not request:
                self.unused_ignores.discard(pointer)
                request = pruned
        return request


def agrees(recorded: str, got: str) -> bool:
    """Whether they are equal, where a masked credential stands for any text."""
    first, *rest = MASK.split(recorded)
    if not rest:
        return recorded == got
    at = len(first) if got.startswith(first) else -1
    for part in rest[:-1]:
        if at < 0 or (at := got.find(part, at)) < 0:
            return False
        at += len(part)
    return at >= 0 and got[at:].endswith(rest[-1])


@lru_cache(maxsize=64)
def _steady_text(text: str) -> str:
    return _ALSO_VOLATILE.sub("\0", steadied(text))


def _is_same_container(a: Json, b: Json) -> bool:
    return isinstance(a, dict | list) and type(a) is type(b) and a == b and hash_of(a) == hash_of(b)


def _items(value: Json) -> list[Json]:
    return value if isinstance(value, list) and value else [value]


def _steps(pointer: str) -> list[str]:
    if not pointer.startswith("/"):
        raise RatatoskrError(f"--ignore takes a JSON Pointer, such as /metadata or /messages/*/name, not {pointer!r}")
    return steps_of(pointer)
