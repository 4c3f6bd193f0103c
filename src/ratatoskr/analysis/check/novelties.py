"""What a refused request has that an accepted one did not, for when no rule knows the fault."""

import re
from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from ratatoskr.analysis.check.blame import Blame, both
from ratatoskr.analysis.check.suspects import Attempt
from ratatoskr.core import jsontext
from ratatoskr.core.jsondiff import ABSENT, changes
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import JsonEdit, child_pointer, leaves, lookup
from ratatoskr.core.wire.headers import CHANGING_HEADER_WORDS
from ratatoskr.dialects.complaints import Complaint
from ratatoskr.dialects.vendors import session_of
from ratatoskr.timeline.request import Origin
from ratatoskr.timeline.turn import Turn

_COMES_AND_GOES = re.compile("|".join([*CHANGING_HEADER_WORDS, "stainless", "amz"]))
_CREDENTIAL = re.compile(r"authoriz|key|token")
_TYPES = {dict: "an object", list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
_DEEPEST = 5
_EVENTS_AT_AN_END = 50


class Novelty(Struct):
    evidence: str
    blame: Blame
    names: tuple[str, ...]  # that a complaint about it would use
    is_lost_header: bool = False


def new_parameters(attempt: Attempt, before: Turn) -> Iterator[Novelty]:
    """Calls to an agent or a tool's server differ in their parameters as a matter of course."""
    request = attempt.request
    if not request.dialect.provider:
        return
    for pointer, old, new in changes(before.request.parsed.parameters, request.parsed.parameters):
        if new is not None and not (request.parsed.previous and new == request.parsed.previous):
            versions = both(*(None if each is ABSENT else jsontext.dumps(each) for each in (old, new)))
            edit = JsonEdit("drop", pointer) if old is ABSENT else JsonEdit("set", pointer, old)
            is_in_body = lookup(request.json, pointer.rpartition("/")[0] if new is ABSENT else pointer) is not None
            names = (pointer.rpartition("/")[2], *([new] if isinstance(new, str) else []))
            blame = Blame(pointer, None, versions, (edit,) * is_in_body)
            yield Novelty(f"{pointer} differs from turn {before.number}", blame, names)


def new_headers(attempt: Attempt, before: Turn) -> Iterator[Novelty]:
    """A credential may be signed anew for each request, so it counts only where it is gone."""
    old, new = _headers(before), _headers(attempt.turn)
    for name in old | new:
        is_credential = bool(_CREDENTIAL.search(name))
        if old.get(name) != new.get(name) and not (is_credential and name in new):
            how = "differs from turn" if name in new else "is gone, and was in turn"
            blame = Blame("", None, None if is_credential else both(old.get(name), new.get(name)))
            yield Novelty(f"the header {name} {how} {before.number}", blame, (name, name.title()), name not in new)


def _headers(turn: Turn) -> dict[str, str]:
    """Without the session's, whose loss is a finding of its own."""
    headers = ((name.lower(), value) for name, value in turn.request.headers)
    return dict(each for each in headers if not (_COMES_AND_GOES.search(each[0]) or session_of([each])))


def new_types(attempt: Attempt, before: Turn) -> Iterator[Novelty]:
    """Fields of the history that have a JSON type which they never had in the accepted request."""
    known = defaultdict[str, set[str]](set)
    for _, path, value in _fields(before):
        known[path].add(_type_of(value))
    for pointer, path, value in _fields(attempt.turn):
        if path in known and _type_of(value) not in known[path]:
            name, types = path.rpartition("/")[2], " or ".join(sorted(known[path]))
            evidence = f"`{name}` is {_type_of(value)}, where turn {before.number} had only {types}"
            yield Novelty(evidence, Blame(pointer), (name,))
            del known[path]


def unsent_fields(attempt: Attempt, complaint: Complaint) -> Iterator[Novelty]:
    """What the server asks for by a name that its own last reply had, and the request has nowhere."""
    parent, body = attempt.turn.continues, attempt.request.body()
    names = (
        {word.removesuffix("_id") for word in complaint.words if "_" in word}
        if "absence" in complaint.topics
        else set()
    )
    wanted = sorted(name for name in names if f'"{name}'.encode() not in body)
    if not (parent and wanted):
        return
    events = parent.events[: parent.event_count(attempt.request.position)]
    for at in sorted({*events[:_EVENTS_AT_AN_END], *events[-_EVENTS_AT_AN_END:]}):
        item = attempt.timeline.entry(at).item
        for pointer, value in leaves(jsontext.loads_or(item.data) if item else None):
            if value and (name := next((each for each in wanted if each in pointer.split("/")), "")):
                blame = Blame("", Origin(parent.number, at, True), both(jsontext.display(value), None))
                yield Novelty(f"`{name}` of what turn {parent.number} streamed is not sent back", blame, (name,))


def _fields(turn: Turn) -> Iterator[tuple[str, str, Json]]:
    """Each field's pointer, the same without its indexes, and its value."""
    history = turn.request.parsed.history_section
    level = [(history.pointer_of(at), "", value) for at, value in enumerate(history.values)] if history else []
    for _ in range(_DEEPEST):
        inner = []
        for pointer, path, value in level:
            if isinstance(value, dict):
                fields = [(child_pointer(pointer, key), f"{path}/{key}", each) for key, each in value.items()]
                yield from fields
                inner += fields
            elif isinstance(value, list):
                inner += [(f"{pointer}/{at}", path, each) for at, each in enumerate(value)]
        level = inner


def _type_of(value: Json) -> str:
    return _TYPES.get(type(value), "a number")
