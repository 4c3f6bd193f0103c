"""Find what is wrong with a request by itself, whatever came before it."""

import base64
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ratatoskr.analysis.check.repairs import Repair, Repairs
from ratatoskr.analysis.check.rule import FindingKind
from ratatoskr.analysis.check.schemas import schema_fault
from ratatoskr.analysis.check.suspects import Attempt, RequestRule, Suspect
from ratatoskr.core import jsontext
from ratatoskr.core.pointer import JsonEdit, leaves, lookup
from ratatoskr.dialects.complaints import Topic
from ratatoskr.dialects.elements import Element, tool_of
from ratatoskr.dialects.requests import CACHE_MARKER
from ratatoskr.timeline.context import label_of

MALFORMED_REQUEST = FindingKind(
    "malformed-request", "history", "error", "the request breaks a rule of the API",
    "Servers differ in what they let pass.", "Mend the part named.",
    when={
        "empty": ("A reply or a result with no text was added to the history as it was.", "Leave it out, or fill it."),
        "order": ("This server or its chat template is strict about roles.", "Put system text first, then alternate."),
        "pairing": ("This server wants all calls together, and then all their results together.", "Regroup them."),
        "arguments": ("A call that was cut short or never valid was kept, and now spoils every request.",
                      "Send a JSON object, or drop the call and its result."),
        "id": ("The id was made by another server or by the client.", "Map ids to ones that this server takes."),
        "encoding": ("Text was cut between the halves of a surrogate pair.", "Cut by code points."),
        "thinking": ("Thinking is valid only for the model that signed it, in the place where it came.",
                     "Send it back whole, or leave it out when the model changes."),
        "cache": ("A marker is added on each turn, and the old ones stay.", "Move the marker instead."),
        "tools": ("The tool's definition is not one that this server takes.", "Mend its name or schema."),
        "media": ("The type was guessed from the file's name.", "Take it from the bytes."),
    },
    manual="Reported only as the cause of a refusal.", persists=True,
)  # fmt: skip

_SURROGATE = re.compile("[\ud800-\udfff]")
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_MAGIC = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif", b"RIFF": "image/webp"}
_CASES = {"duplicate": "id", "field": "id", "mixing": "pairing", "signature": "thinking", "resumption": "order"}
_MOST_OF_A_KIND = 20


class _Fault(NamedTuple):
    at: int  # the element's index
    topic: Topic
    evidence: str
    repair: Repair = ()
    also: tuple[Topic, ...] = ()  # other words that a server may have for it


class BrokenRules(RequestRule):
    """These are suspects only: one is reported if the server's complaint fits it."""

    def suspects(self, attempt: Attempt) -> Iterator[Suspect]:
        if not attempt.is_refused:
            return
        elements, counts = attempt.request.elements, Counter[str]()
        finders = (_faults_of_parts, _faults_of_thinking, _faults_of_roles, _faults_of_grouping, _faults_of_number)
        for fault in reversed([fault for find in finders for fault in find(attempt, elements)]):
            counts[fault.topic] += 1
            if counts[fault.topic] <= _MOST_OF_A_KIND:
                blame, case = attempt.blame(fault.at, fault.repair), _CASES.get(fault.topic, fault.topic)
                is_fatal, topics = fault.topic in ("arguments", "encoding"), (fault.topic, *fault.also)
                names = (elements[fault.at].id,)
                yield Suspect(MALFORMED_REQUEST, fault.evidence, blame, case, None, is_fatal, topics, names)


def _faults_of_parts(attempt: Attempt, elements: list[Element]) -> Iterator[_Fault]:
    repairs = Repairs(attempt)
    freeform = {each.name for each in elements if each.kind == "tool" and not _takes_json(each)}
    has_ids = any(each.kind == "call" and each.id for each in elements)
    for at, element in enumerate(elements):
        kind, value, what = element.kind, element.value, label_of(attempt.request.digests[at])
        if kind in ("text", "system", "result") and not (value.strip() if isinstance(value, str) else value):
            yield _Fault(at, "empty", f"the {what} part is empty", () if kind == "result" else repairs.dropping(at))
        if isinstance(value, str) and _SURROGATE.search(value):
            repair = repairs.setting(element, value, _SURROGATE.sub("", value))
            yield _Fault(at, "encoding", f"the {what} part holds half of a surrogate pair", repair)
        if kind == "call" and not element.vendor:
            if isinstance(value, str) and element.name not in freeform and not _is_an_object(value):
                evidence = f"the arguments of the {what} are {jsontext.dumps(value[-60:])}"
                yield _Fault(at, "arguments", evidence, repairs.setting(element, value, "{}"))
            if element.id and not _PLAIN_NAME.fullmatch(element.id):
                yield _Fault(at, "field", f"the {what} has the id {jsontext.dumps(element.id)}")
            if not _PLAIN_NAME.fullmatch(element.name):
                yield _Fault(at, "tools", f"a call has the name {jsontext.dumps(element.name)}", also=("empty",))
        elif kind == "result" and has_ids and not element.id:
            yield _Fault(at, "field", f"the {what} has no id, though the calls have", also=("pairing",))
        elif kind == "tool":
            is_plain = _PLAIN_NAME.fullmatch(element.name)
            if fault := schema_fault(tool_of(element).schema) if is_plain else "its name is not plain":
                yield _Fault(at, "tools", f"{what}: {fault}")
        elif kind == "media" and (types := _media_types(value)) and types[0] != types[1]:
            evidence = f"the {what} is said to be {types[0]}, but is {types[1]}"
            yield _Fault(at, "media", evidence, repairs.setting(element, *types))


def _takes_json(tool: Element) -> bool:
    return "format" not in jsontext.as_object(tool.value) and tool_of(tool).schema is not None


def _is_an_object(arguments: str) -> bool:
    return isinstance(jsontext.loads_or(arguments), dict)


def _faults_of_thinking(attempt: Attempt, elements: list[Element]) -> Iterator[_Fault]:
    model = attempt.request.model
    for at, element in enumerate(elements):
        origin = attempt.request.origin(at)
        if element.kind not in ("signature", "thinking") or not origin.streamed:
            continue
        source = attempt.timeline.turns[origin.turn]
        signer = source.request.model if source.request.is_parsed else model
        if signer != model:
            yield _Fault(at, "thinking", f"the {element.kind} is from {signer}, and the request is for {model}")
        elif not attempt.is_same_server(source):
            yield _Fault(at, "thinking", f"the {element.kind} is from another server, in turn {source.number}")
        elif not source.signatures:
            yield _Fault(at, "signature", f"turn {source.number} streamed this thinking with no signature")


def _message_starts(attempt: Attempt) -> list[int]:
    request = attempt.request
    indexes = range(len(request.preamble), len(request.digests))
    return sorted({request.same_message(at).start for at in indexes})


def _faults_of_roles(attempt: Attempt, elements: list[Element]) -> Iterator[_Fault]:
    if not (starts := _message_starts(attempt)):
        return
    if elements[starts[0]].role == "assistant" and attempt.request.held_by == "resent":
        yield _Fault(starts[0], "order", "the conversation opens with the model's own message")
    for before, at in pairwise(starts):
        earlier, role = elements[before].role, elements[at].role
        if role == "system" != earlier:
            yield _Fault(at, "order", "system text comes after the conversation has begun")
        elif role == earlier and elements[at].kind == "text":
            yield _Fault(at, "order", f"two {role} messages come in a row")
        elif (earlier, role) == ("tool", "user"):
            yield _Fault(at, "resumption", "a user message comes straight after a result")
    if (last := elements[-1]).role == "assistant":
        evidence, at = f"the request ends with the model's own {last.kind}", len(elements) - 1
        if last.kind == "text" and last.value != last.value.rstrip():
            repair = Repairs(attempt).setting(last, last.value, last.value.rstrip())
            yield _Fault(at, "empty", f"{evidence}, and white space", repair)
        else:
            yield _Fault(at, "order", evidence)


def _faults_of_grouping(attempt: Attempt, elements: list[Element]) -> Iterator[_Fault]:
    """These do not apply where each call and result is an item of its own, and no part of a message."""
    starts, first_calls = _message_starts(attempt), dict[int, range]()
    for before, at in pairwise(starts):
        if (elements[at - 1].kind, elements[at].kind, elements[at].role) == ("call", "text", "assistant"):
            evidence = f"a message of the model's comes between the call {elements[at - 1].id} and its result"
            yield _Fault(before, "pairing", evidence)
        if elements[before].role == elements[at].role == "tool" and _is_part(elements[at]):
            yield _Fault(at, "pairing", "the results of one reply's calls are in separate messages")
    for at, each in enumerate(elements):
        origin, message = attempt.request.origin(at), attempt.request.same_message(at)
        if each.kind == "call" and _is_part(each):
            is_split = origin.streamed and first_calls.setdefault(origin.turn, message) != message
            if is_split or (at == message.start and at > 0 and elements[at - 1].kind == "call"):
                yield _Fault(at, "pairing", "the calls of one reply are in separate messages", also=("thinking",))
        elif each.kind == "text" and at > message.start and elements[at - 1].role == "tool":
            yield _Fault(at, "mixing", "text shares a message with a result")


def _is_part(element: Element) -> bool:
    return element.pointer.count("/") > 2


def _faults_of_number(attempt: Attempt, elements: list[Element]) -> Iterator[_Fault]:
    seen: set[str] = set()
    for at, each in enumerate(elements):
        if each.kind in ("call", "tool") and (name := each.name if each.kind == "tool" else each.id):
            if name in seen:
                yield _Fault(at, "duplicate", f"an earlier {each.kind} is {name} too")
            seen.add(name)
    marked = [at for at, each in enumerate(elements) if each.ends_cache]
    if len(marked) > (most := attempt.request.dialect.most_cache_markers or len(marked)):
        pointers = [f"{elements[at].pointer}/{CACHE_MARKER}" for at in marked[:-most]]
        drops = tuple(JsonEdit("drop", each) for each in pointers if lookup(attempt.request.json, each))
        evidence = f"it has {len(marked)} cache markers, and {most} are allowed"
        yield _Fault(marked[-1], "cache", evidence, drops if len(drops) == len(pointers) else ())


def _media_types(value: object) -> tuple[str, str] | None:
    """The type that a media part declares, and the one that its first bytes show."""
    texts = " ".join(each[:80] for _, each in leaves(value) if isinstance(each, str))
    declared, data = re.search(r"image/\w+", texts), re.search(r"(?:^|[ ,])([\w+/]{16})", texts)
    start = base64.b64decode(data[1].replace("_", "/")) if data and data[1].isascii() else b""
    real = next((name for magic, name in _MAGIC.items() if start.startswith(magic)), None)
    return (declared[0], real) if declared and real else None
