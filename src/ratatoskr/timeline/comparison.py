"""Decide whether two requests are the same. `serve`, `rerun`, the pytest fixture and `diff` all ask here.

Theory of operation

Both requests are parsed as JSON and walked side by side. Each innermost place where they are not equal is a *change*.
Key order and spacing are never changes, and nor is anything under a pointer that the user told us to ignore.

A change is *allowed* if the recorded text holds a masked credential and the new text fits around the mask, or if the
policy lets times and ids differ and the two values are equal without those. Any other change is a *difference*, and
two requests are the same when they have none. The policies are named below. The patterns that recognise a time or an
id are in `dialects/normalise.py`.

A stub cannot walk thousands of recorded requests for each one that arrives, so it looks them up by hashes that agree
with the comparison. `RequestComparer.part_hashes` does that for the policies that let times and ids differ. A mask
stands for text that we do not have, so no plain hash can find it. `Fingerprint`, which serves `EXACT`, therefore
hashes only the two ends of each masked string.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple, TypeAlias
from urllib.parse import parse_qsl

import msgspec

from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsondiff import ABSENT, JsonChange, changes
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import steps_of, without_matches
from ratatoskr.dialects import jsonrpc
from ratatoskr.dialects.normalise import plain_number, without_volatile_values
from ratatoskr.timeline.digests import hash_of

_FORM_BOUNDARY = re.compile(rb"--([^\r\n]{1,70})\r\n")
_COMPARED_AT_AN_END = 64  # characters on either side of a masked string

_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_list_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    """What may differ between two requests that count as the same. A masked credential always may."""

    allows_volatile: bool = False  # times, generated ids and temporary paths
    keeps_previous: bool = False  # but not the id of the reply that is continued, which stands for a whole history


# `serve --match body`.
EXACT = Policy()
# `serve --match content`, `rerun` and `diff`. The client must continue the reply that it was given.
REPLAY = Policy(allows_volatile=True, keeps_previous=True)
# The warning of `serve --match path`, that a reply went to a request unlike its own.
LENIENT = Policy(allows_volatile=True)


class RequestComparer:
    """Compares parsed requests. `ignore` holds JSON Pointers, in which `*` stands for any key or index."""

    def __init__(self, policy: Policy, ignore: Iterable[str] = ()) -> None:
        self._policy = policy
        self._ignored = {pointer: _steps(pointer) for pointer in ignore}
        self.unused_ignores = set(self._ignored)  # those that have pointed at nothing so far
        # A history is sent again in every request, so the hash of each part is remembered, by its value and its bytes.
        self._hash_by_value: dict[int, int] = {}
        self._hash_by_bytes: dict[str, dict[int, int]] = defaultdict(dict)

    def differences(self, recorded: Json, got: Json) -> Iterator[JsonChange]:
        """The changes that the policy does not allow, in document order."""
        return (change for change in self.changes(recorded, got) if not self.allows(change))

    def first_difference(self, recorded: Json, got: Json) -> JsonChange | None:
        return next(self.differences(recorded, got), None)

    def changes(self, recorded: Json, got: Json) -> Iterator[JsonChange]:
        """Every place where the requests are not equal, but for the ignored ones."""
        return changes(self._without_ignored(recorded), self._without_ignored(got), _are_equal_containers)

    def allows(self, change: JsonChange) -> bool:
        key = change.pointer.rpartition("/")[2]
        before, after = self._normalised(change.before, key), self._normalised(change.after, key)
        return isinstance(before, str) and isinstance(after, str) and equal_but_for_masks(before, after)

    def ignores(self, pointer: str) -> bool:
        """Whether an ignored pointer leads to this place or above it."""
        steps = pointer.split("/")[1:]
        fits = (zip(rule, steps, strict=False) for rule in self._ignored.values() if len(rule) <= len(steps))
        return any(all(wanted in ("*", step) for wanted, step in pairs) for pairs in fits)

    def part_hashes(self, body: bytes) -> tuple[int, ...]:
        """A hash of each member of a body, and of each item of a member that is a list.

        Two requests with the same hashes have no difference.
        """
        if not jsonrpc.may_be_rpc(body):
            with suppress(msgspec.DecodeError, ValueError, RecursionError):
                return self._hashes_of_object(body)
        return self._hashes_of_value(comparable(body))

    def _hashes_of_value(self, request: Json) -> tuple[int, ...]:
        request = self._without_ignored(request)
        if not isinstance(request, dict):
            return (self._hash("", request),)
        return tuple(self._hash(key, part) for key in sorted(request) for part in _parts_of(request[key]))

    def _hashes_of_object(self, body: bytes) -> tuple[int, ...]:
        """The same hashes for the text of a JSON object, in which only the items that are new are parsed."""
        hashes: list[int] = []
        for key, member in sorted(_members(body).items(), key=itemgetter(0)):
            is_list = memoryview(member)[0] == ord("[")
            holds_ignored = any(steps[0] in ("*", key) for steps in self._ignored.values())
            items = list(map(bytes, _list_items(member))) if is_list and not holds_ignored else []
            if not items:
                hashes += self._hashes_of_value({key: jsontext.loads(bytes(member))})
                continue
            known = self._hash_by_bytes[key]
            for item in items:
                if hash(item) not in known:
                    known[hash(item)] = self._hash(key, jsontext.loads(item))
            hashes += map(known.__getitem__, map(hash, items))
        return tuple(hashes)

    def _hash(self, key: str, value: Json) -> int:
        exact = hash((key, hash_of(value)))
        if exact not in self._hash_by_value:
            self._hash_by_value[exact] = hash((key, hash_of(self._normalised(value, key))))
        return self._hash_by_value[exact]

    def _normalised(self, value: Json, key: str) -> Json:
        if not self._policy.allows_volatile:
            return value
        return without_volatile_values(value, key, keep_previous=self._policy.keeps_previous)

    def _without_ignored(self, request: Json) -> Json:
        for pointer, steps in self._ignored.items():
            if (pruned := without_matches(request, steps)) is not request:
                self.unused_ignores.discard(pointer)
                request = pruned
        return request


def comparable(body: bytes) -> Json:
    """A body as a value, without what a client picks only to frame it: a JSON-RPC id, or a form's boundary."""
    if (value := jsontext.loads_or(body, ABSENT)) is not ABSENT:
        return jsonrpc.unnumbered(value)
    boundary = _FORM_BOUNDARY.match(body)
    return _as_text(body.replace(boundary[1], b"") if boundary else body)


def query_values(query: str) -> dict[str, str]:
    return dict(parse_qsl(query, keep_blank_values=True))


def exact_body_difference(recorded: bytes, got: bytes) -> JsonChange | None:
    """The first difference under `EXACT`. Unless both bodies are JSON, they are compared as text."""
    values = [jsontext.loads_or(body, ABSENT) for body in (recorded, got)]
    if ABSENT in values:
        values = [_as_text(body) if body else ABSENT for body in (recorded, got)]
    return RequestComparer(EXACT).first_difference(*values)


def equal_but_for_masks(recorded: str, got: str) -> bool:
    """Whether the texts are equal, where a masked credential in the recorded one stands for any text."""
    first, *rest = MASK.split(recorded)
    if not rest:
        return recorded == got
    if not got.startswith(first):
        return False
    at = len(first)
    for part in rest[:-1]:
        if (at := got.find(part, at)) < 0:
            return False
        at += len(part)
    return got[at:].endswith(rest[-1])


def _as_text(body: bytes) -> str:
    return body.decode("utf-8", "backslashreplace")


def _are_equal_containers(pointer: str, a: Json, b: Json) -> bool:
    """This saves a walk through a long history. The hashes are compared too, because Python takes `True` for 1."""
    return isinstance(a, dict | list) and type(a) is type(b) and a == b and hash_of(a) == hash_of(b)


def _parts_of(member: Json) -> list[Json]:
    return member if isinstance(member, list) and member else [member]


def _steps(pointer: str) -> list[str]:
    if not pointer.startswith("/"):
        raise RatatoskrError(f"--ignore takes a JSON Pointer, such as /metadata or /messages/*/name, not {pointer!r}")
    return steps_of(pointer)


# For each string that holds a mask: its number, and how many characters at its start and at its end are compared.
MaskedStrings: TypeAlias = tuple[tuple[int, int, int], ...]


class FlatRequest(NamedTuple):
    """The strings of a request's query and body in a fixed order, and a hash of its keys, numbers and nesting."""

    outline: int
    strings: list[str]

    def hash_of_strings(self, masked: MaskedStrings) -> int:
        strings: list[object] = list(self.strings)
        for number, start, end in masked:
            text = self.strings[number]
            strings[number] = text[:start], text[max(len(text) - end, start) :]
        return hash(tuple(strings))


class Fingerprint(NamedTuple):
    """Every request that is the same as a recorded one under `EXACT` has its fingerprint."""

    outline: int
    masked: MaskedStrings
    strings: int
    is_conclusive: bool  # no other request has it, so a request that does need not be compared


def fingerprint(query: str, body: bytes) -> Fingerprint | None:
    """The fingerprint of a recorded request. It has none if masking may have broken its JSON."""
    flat, masked, is_conclusive = flattened(query, body), [], True
    for number, text in enumerate(flat.strings):
        if MASK.search(text):
            first, *rest = MASK.split(text)
            masked.append((number, min(len(first), _COMPARED_AT_AN_END), min(len(rest[-1]), _COMPARED_AT_AN_END)))
            is_conclusive &= len(rest) == 1 and max(len(first), len(rest[0])) <= _COMPARED_AT_AN_END
    if masked and body.lstrip()[:1] in (b"{", b"[") and jsontext.loads_or(body, ABSENT) is ABSENT:
        return None
    return Fingerprint(flat.outline, tuple(masked), flat.hash_of_strings(tuple(masked)), is_conclusive)


@lru_cache(maxsize=1)  # a request is looked up among the unused replies, and then again among the used ones
def flattened(query: str, body: bytes) -> FlatRequest:
    outline: list[object] = []
    strings: list[str] = []
    _flatten(query_values(query), outline, strings)
    if (value := jsontext.loads_or(body, ABSENT)) is not ABSENT:
        _flatten(value, outline, strings)
    elif body:
        strings.append(_as_text(body))
    return FlatRequest(hash((len(strings), *outline)), strings)


def _flatten(value: Json, outline: list[object], strings: list[str]) -> None:
    if isinstance(value, str):
        outline.append(str)
        strings.append(value)
    elif isinstance(value, dict):
        outline.append(keys := tuple(sorted(value)))
        for key in keys:
            _flatten(value[key], outline, strings)
    elif isinstance(value, list):
        outline.append(len(value))
        for item in value:
            _flatten(item, outline, strings)
    else:  # as text, since hash(True) is hash(1), and hash(-1) is hash(-2)
        outline.append(repr(plain_number(value)))
