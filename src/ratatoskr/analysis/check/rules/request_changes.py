"""Causes of a refusal for when no rule knows the fault: differences from the last accepted request, and named parts.

`refusals.py` decides which of these to ask for.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from ratatoskr.analysis.check.candidates import Attempt, Candidate, name_of
from ratatoskr.analysis.check.findings import Blame, versions_of
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rules.fields import FIELD_CHANGED
from ratatoskr.core import jsontext, units
from ratatoskr.core.jsondiff import ABSENT, changes
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import JsonEdit, child_pointer, leaves, lookup
from ratatoskr.core.records import header_value
from ratatoskr.core.wire.headers import CHANGING_HEADER_WORDS
from ratatoskr.dialects.complaints import Complaint
from ratatoskr.dialects.vendors import CHANGING_SDK_HEADER_WORDS, session_of
from ratatoskr.timeline.context import preview
from ratatoskr.timeline.request import Origin, TurnRequest
from ratatoskr.timeline.turn import Turn

REFUSED_CHANGE = FindingKind(
    code="refused-change",
    group="history",
    severity="error",
    title="the server refuses something that is new in this request",
    explanation="""
        The server accepted one request of this conversation and refused a later one. The finding points to the
        parameter, header or message that changed between them. It is the one that the server's error names, or the
        only one that differs.
    """,
    example="""
        request
          user: When is high tide?
        reply
          assistant: At noon.
        request
          temperature: 3    <-- this is new
          (the conversation so far)
          user: And the wind?
        reply 400
          error: Bad request.
    """,
    cause="The server accepted an earlier request of this conversation, which did not have this change.",
    advice="Undo the change, or correct it as the server's message asks.",
    persists=True,
)
CONTEXT_OVERFLOW = FindingKind(
    code="context-overflow",
    group="history",
    severity="error",
    title="the request is too large for the model's context",
    explanation="""
        The server refused the request because of its size. A history only grows, so every later request fails too
        until something is removed. The finding points to the largest part.
    """,
    example="""
        request
          user: «The harbour rules are long.  × 400»
        reply 400
          error: This model's maximum context length is 2048 tokens.
    """,
    cause="The history or a tool's result has grown past what the model can read.",
    advice="Shorten or summarise the largest part, or compact the history sooner.",
    persists=True,
)
REFUSED_PART = FindingKind(
    code="refused-part",
    group="history",
    severity="error",
    title="the server refuses one part of the request",
    explanation="""
        The server's error names a field or a header of the request, and the finding shows what was sent there. It is
        reported when `check` finds no more specific cause. Sending the same request again will not help.
    """,
    example="""
        request
          top_k: 1
          user: When is high tide?
        reply 400
          error: Unsupported parameter: 'top_k'.
    """,
    cause="This server or model does not accept the request with this field or header as it is.",
    advice="Correct it as the server's message asks, or leave it out.",
    persists=True,
)

_COMES_AND_GOES = re.compile("|".join([*CHANGING_HEADER_WORDS, *CHANGING_SDK_HEADER_WORDS]))
_CREDENTIAL = re.compile(r"authoriz|key|token")
_TYPES = {dict: "an object", list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
_LISTS_VALUES = ("valid", "Valid", "Supported", "Allowed", "Expected")
_DEEPEST = 5  # levels of a message in which types are compared
_EVENTS_AT_AN_END = 50  # that are searched at the start of a reply, and at its end


def changed_parameters(attempt: Attempt, accepted: Turn) -> Iterator[Candidate]:
    request = attempt.request
    if not request.dialect.provider:  # calls to an agent or a tool's server differ as a matter of course
        return
    previous_id = request.parsed.previous
    for pointer, old, new in changes(accepted.request.parsed.parameters, request.parsed.parameters):
        if new is None or (previous_id and new == previous_id):
            continue
        holder, _, name = pointer.rpartition("/")
        undo = JsonEdit("drop", pointer) if old is ABSENT else JsonEdit("set", pointer, old)
        is_in_body = lookup(request.json, holder if new is ABSENT else pointer) is not None  # some are in the URL
        versions = versions_of(_as_json(old), _as_json(new))
        yield Candidate(
            kind=REFUSED_CHANGE,
            evidence=f"{pointer} differs from turn {accepted.number}, which the server accepted",
            blame=Blame(pointer, versions=versions, repair=(undo,) if is_in_body else ()),
            names=(name, new) if isinstance(new, str) else (name,),
        )


def _as_json(value: Json) -> str | None:
    return None if value is ABSENT else jsontext.dumps(value)


def changed_headers(attempt: Attempt, accepted: Turn) -> Iterator[Candidate]:
    """Those that are new, different or gone. A credential may be signed anew each time, so it counts only if gone."""
    old, new = _steady_headers(accepted), _steady_headers(attempt.turn)
    for name in old | new:
        is_credential = bool(_CREDENTIAL.search(name))
        if old.get(name) == new.get(name) or (is_credential and name in new):
            continue
        how = "differs from turn" if name in new else "is missing, but was sent in turn"
        yield Candidate(
            kind=REFUSED_CHANGE,
            evidence=f"the header {name} {how} {accepted.number}",
            blame=Blame("", versions=None if is_credential else versions_of(old.get(name), new.get(name))),
            names=(name, name.title()),
        )


def lost_headers(attempt: Attempt, accepted: Turn) -> list[Candidate]:
    sent = _steady_headers(attempt.turn)
    return [header for header in changed_headers(attempt, accepted) if header.names[0] not in sent]


def _steady_headers(turn: Turn) -> dict[str, str]:
    """Without those that differ in every request, and without the session's, whose loss is a finding of its own."""
    headers = ((name.lower(), value) for name, value in turn.request.headers)
    return {name: value for name, value in headers if not (_COMES_AND_GOES.search(name) or session_of([(name, value)]))}


def changed_types(attempt: Attempt, accepted: Turn) -> Iterator[Candidate]:
    """Fields of the history that have a JSON type which they never had in the accepted request."""
    known = defaultdict[str, set[str]](set)
    for _, path, value in _fields(accepted):
        known[path].add(_type_of(value))
    for pointer, path, value in _fields(attempt.turn):
        if path in known and _type_of(value) not in known[path]:
            name, types = path.rpartition("/")[2], " or ".join(sorted(known.pop(path)))
            evidence = f"`{name}` is {_type_of(value)}, but in turn {accepted.number} it was always {types}"
            yield Candidate(kind=REFUSED_CHANGE, evidence=evidence, blame=Blame(pointer), names=(name,))


def _fields(turn: Turn) -> Iterator[tuple[str, str, Json]]:
    """Each field in the history, the outermost first: its pointer, the same without indexes, and its value."""
    history = turn.request.parsed.history_section
    level = [(history.pointer_of(at), "", value) for at, value in enumerate(history.values)] if history else []
    for _ in range(_DEEPEST):
        next_level = []
        for pointer, path, value in level:
            if isinstance(value, dict):
                fields = [(child_pointer(pointer, key), f"{path}/{key}", inner) for key, inner in value.items()]
                yield from fields
                next_level += fields
            elif isinstance(value, list):
                next_level += [(f"{pointer}/{at}", path, item) for at, item in enumerate(value)]
        level = next_level


def _type_of(value: Json) -> str:
    return _TYPES.get(type(value), "a number")


def unsent_field(attempt: Attempt, complaint: Complaint) -> Candidate | None:
    """A field that the server asks for, that its own last reply had, and that is nowhere in the request."""
    parent = attempt.turn.continues
    if parent is None or "absence" not in complaint.topics:
        return None
    body = attempt.request.body()
    names = {word.removesuffix("_id") for word in complaint.words if "_" in word}
    wanted = sorted(name for name in names if f'"{name}'.encode() not in body)
    if not wanted:
        return None
    for position, pointer, value in _streamed_values(attempt, parent):
        name = next((name for name in wanted if name in pointer.split("/")), "")
        if name and value:
            origin = Origin(parent.number, position, streamed=True)
            return Candidate(
                kind=FIELD_CHANGED,
                evidence=f"the field `{name}` from the reply in turn {parent.number} was not sent back",
                blame=Blame("", origin, versions_of(jsontext.display(value), None)),
            )
    return None


def _streamed_values(attempt: Attempt, parent: Turn) -> Iterator[tuple[int, str, Json]]:
    """The values in a reply's first and last events, each with its event's position and its pointer."""
    events = parent.events[: parent.event_count(attempt.request.position)]
    for position in sorted({*events[:_EVENTS_AT_AN_END], *events[-_EVENTS_AT_AN_END:]}):
        item = attempt.timeline.entry(position).item
        for pointer, value in leaves(jsontext.loads_or(item.data) if item else None):
            yield position, pointer, value


def new_part_at(request: TurnRequest, place: str) -> Candidate | None:
    """The part at `place`, if it is one that the request before did not have."""
    for index in range(request.shared_prefix or 0, request.element_count):
        pointer = request.elements[index].pointer
        if is_within(place, pointer) or is_within(pointer, place):
            origin, part = request.origin(index), request.digest(index)
            source = f"from turn {origin.turn}" if origin.streamed else "that this request adds"
            evidence = f"the server's error points to {name_of(part)} {source}: {jsontext.dumps(preview(part))}"
            return Candidate(kind=REFUSED_CHANGE, evidence=evidence, blame=Blame(place, origin))
    return None


def is_within(pointer: str, outer: str) -> bool:
    return f"{pointer}/".startswith(f"{outer}/")


def missing_header(request: TurnRequest, name: str) -> Candidate | None:
    """A header that the server names and the request lacks. A lost session has a finding of its own."""
    if not name or header_value(request.headers, name) or session_of([(name, "any")]):
        return None
    return Candidate(kind=REFUSED_PART, evidence=f"the request has no header {name}", blame=Blame(""))


def field_at(request: TurnRequest, place: str | None) -> Candidate | None:
    """Just the field that the server names. A wrong model needs no more words than the server's own."""
    if place is None or place == "/model" or not request.dialect.provider:
        return None
    value = jsontext.dumps(lookup(request.json, place))
    is_parameter = lookup(request.parsed.parameters, place) is not None
    blame = Blame(place, repair=(JsonEdit("drop", place),) if is_parameter else ())
    return Candidate(
        kind=REFUSED_PART, evidence=f"the server's error points to {place}, which is {value[:120]}", blame=blame
    )


def value_not_allowed(request: TurnRequest, complaint: Complaint) -> Candidate | None:
    """The one value of a field that the server does not list, as in "use a valid role: user, model"."""
    if complaint.words.isdisjoint(_LISTS_VALUES):
        return None
    places: dict[str, dict[str, str]] = defaultdict(dict)  # by field and value, the first pointer
    for pointer, value in leaves(request.json):
        if isinstance(value, str) and (field := pointer.rpartition("/")[2]) in complaint.words:
            places[field].setdefault(value, pointer)
    for values in places.values():
        others = [value for value in values if value not in complaint.words]
        if len(others) == 1 < len(values):
            evidence = (
                f"{values[others[0]]} is {jsontext.dumps(others[0][:120])}, "
                "which is not among the values that the server allows"
            )
            return Candidate(kind=REFUSED_PART, evidence=evidence, blame=Blame(values[others[0]]))
    return None


def overflow(request: TurnRequest) -> Candidate:
    """The largest part of a request that is too large."""
    sizes = [digest.size for digest in request.digests]
    index = sizes.index(max(sizes))
    size, share = units.size(sizes[index]), sizes[index] / max(sum(sizes), 1)
    evidence = (
        f"the request holds {units.size(sum(sizes))} in {units.counted(len(sizes), 'part')}; the largest is "
        f"{name_of(request.digest(index))}, with {size} ({share:.0%})"
    )
    if limit := request.demands.limit:
        evidence += f", and {limit.value:,} tokens are set aside for the reply"
    blame = Blame(request.pointer_at(index), request.origin(index))
    return Candidate(kind=CONTEXT_OVERFLOW, evidence=evidence, blame=blame)
