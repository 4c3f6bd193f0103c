"""Find what is wrong with a request by itself, whatever came before it."""

import base64
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ratatoskr.analysis.check.candidates import Attempt, Candidate, RequestRule
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.repairs import Repair, Repairs
from ratatoskr.analysis.check.schemas import Schema
from ratatoskr.core import jsontext
from ratatoskr.core.pointer import JsonEdit, leaves, lookup
from ratatoskr.dialects.complaints import Topic
from ratatoskr.dialects.elements import Element, tool_of
from ratatoskr.dialects.requests import CACHE_MARKER
from ratatoskr.timeline.context import label_of
from ratatoskr.timeline.request import TurnRequest

MALFORMED_REQUEST = FindingKind(
    code="malformed-request",
    group="history",
    severity="error",
    title="the request breaks a rule of the API",
    cause="Servers differ in what they let pass.",
    advice="Mend the part named.",
    when={
        "empty": ("A reply or a result with no text was added to the history as it was.", "Leave it out, or fill it."),
        "order": ("This server or its chat template is strict about roles.", "Put system text first, then alternate."),
        "pairing": ("This server wants all calls together, and then all their results together.", "Regroup them."),
        "arguments": (
            "A call that was cut short or never valid was kept, and now spoils every request.",
            "Send a JSON object, or drop the call and its result.",
        ),
        "id": ("The id was made by another server or by the client.", "Map ids to ones that this server takes."),
        "encoding": ("Text was cut between the halves of a surrogate pair.", "Cut by code points."),
        "thinking": (
            "Thinking is valid only for the model that signed it, in the place where it came.",
            "Send it back whole, or leave it out when the model changes.",
        ),
        "cache": ("A marker is added on each turn, and the old ones stay.", "Move the marker instead."),
        "tools": ("The tool's definition is not one that this server takes.", "Mend its name or schema."),
        "media": ("The type was guessed from the file's name.", "Take it from the bytes."),
    },
    manual="Reported only as the cause of a refusal.",
    persists=True,
)

_SURROGATE = re.compile("[\ud800-\udfff]")
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_MAGIC = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif", b"RIFF": "image/webp"}
# A fault's topic is also its case, except for these.
_CASES = {"duplicate": "id", "field": "id", "mixing": "pairing", "signature": "thinking", "resumption": "order"}
_MOST_OF_A_TOPIC = 20


class _Fault(NamedTuple):
    at: int  # the element's index
    topic: Topic
    evidence: str
    repair: Repair = ()
    also: tuple[Topic, ...] = ()  # other topics under which a server may complain of it


class MalformedRequest(RequestRule):
    """Servers differ in what they let pass, so one of these is reported only if the server's complaint fits it."""

    def candidates(self, attempt: Attempt) -> Iterator[Candidate]:
        if not attempt.is_refused:
            return
        faults = [
            *_faults_of_parts(attempt),
            *_faults_of_thinking(attempt),
            *_faults_of_roles(attempt),
            *_faults_between_messages(attempt.request),
            *_faults_within_messages(attempt.request),
            *_duplicate_names(attempt.request),
            *_excess_cache_markers(attempt.request),
        ]
        counts = Counter[str]()
        for fault in reversed(faults):  # the first wins a tie, and the latest part is the likeliest
            counts[fault.topic] += 1
            if counts[fault.topic] <= _MOST_OF_A_TOPIC:
                yield Candidate(
                    kind=MALFORMED_REQUEST,
                    evidence=fault.evidence,
                    blame=attempt.blame(fault.at, fault.repair),
                    case=_CASES.get(fault.topic, fault.topic),
                    is_fatal=fault.topic in ("arguments", "encoding"),
                    topics=(fault.topic, *fault.also),
                    names=(attempt.request.elements[fault.at].id,),
                )


def _faults_of_parts(attempt: Attempt) -> Iterator[_Fault]:
    elements, repairs = attempt.request.elements, Repairs(attempt)
    free_text_tools = {element.name for element in elements if element.kind == "tool" and not _takes_json(element)}
    calls_have_ids = any(element.kind == "call" and element.id for element in elements)
    for at, element in enumerate(elements):
        label = label_of(attempt.request.digests[at])
        yield from _faults_of_text(at, element, label, repairs)
        match element.kind:
            case "call" if not element.vendor:
                if element.name not in free_text_tools:
                    yield from _faults_of_arguments(at, element, label, repairs)
                yield from _faults_of_naming(at, element, label)
            case "result" if calls_have_ids and not element.id:
                yield _Fault(at, "field", f"the {label} has no id, though the calls have", also=("pairing",))
            case "tool":
                yield from _faults_of_tool(at, element, label)
            case "media":
                yield from _faults_of_media(at, element, label, repairs)


def _takes_json(tool: Element) -> bool:
    return "format" not in jsontext.as_object(tool.value) and tool_of(tool).schema is not None


def _faults_of_text(at: int, element: Element, label: str, repairs: Repairs) -> Iterator[_Fault]:
    value = element.value
    is_empty = not (value.strip() if isinstance(value, str) else value)
    if is_empty and element.kind in ("text", "system", "result"):
        repair = () if element.kind == "result" else repairs.dropping(at)  # a call needs its result
        yield _Fault(at, "empty", f"the {label} part is empty", repair)
    if isinstance(value, str) and _SURROGATE.search(value):
        repair = repairs.setting(element, value, _SURROGATE.sub("", value))
        yield _Fault(at, "encoding", f"the {label} part holds half of a surrogate pair", repair)


def _faults_of_arguments(at: int, call: Element, label: str, repairs: Repairs) -> Iterator[_Fault]:
    if isinstance(call.value, str) and not isinstance(jsontext.loads_or(call.value), dict):
        evidence = f"the arguments of the {label} are {jsontext.dumps(call.value[-60:])}"
        yield _Fault(at, "arguments", evidence, repairs.setting(call, call.value, "{}"))


def _faults_of_naming(at: int, call: Element, label: str) -> Iterator[_Fault]:
    if call.id and not _PLAIN_NAME.fullmatch(call.id):
        yield _Fault(at, "field", f"the {label} has the id {jsontext.dumps(call.id)}")
    if not _PLAIN_NAME.fullmatch(call.name):
        yield _Fault(at, "tools", f"a call has the name {jsontext.dumps(call.name)}", also=("empty",))


def _faults_of_tool(at: int, tool: Element, label: str) -> Iterator[_Fault]:
    if not _PLAIN_NAME.fullmatch(tool.name):
        yield _Fault(at, "tools", f"{label}: its name is not plain")
    elif fault := Schema(tool_of(tool).schema).fault:
        yield _Fault(at, "tools", f"{label}: {fault}")


def _faults_of_media(at: int, media: Element, label: str, repairs: Repairs) -> Iterator[_Fault]:
    """Compare the type that a picture declares with the one that its first bytes show."""
    texts = " ".join(value[:80] for _, value in leaves(media.value) if isinstance(value, str))
    declared, data = re.search(r"image/\w+", texts), re.search(r"(?:^|[ ,])([\w+/]{16})", texts)
    if not (declared and data and data[1].isascii()):
        return
    start = base64.b64decode(data[1].replace("_", "/"))
    real = next((name for magic, name in _MAGIC.items() if start.startswith(magic)), None)
    if real and real != declared[0]:
        evidence = f"the {label} is said to be {declared[0]}, but is {real}"
        yield _Fault(at, "media", evidence, repairs.setting(media, declared[0], real))


def _faults_of_thinking(attempt: Attempt) -> Iterator[_Fault]:
    model = attempt.request.model
    for at, element in enumerate(attempt.request.elements):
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


def _message_starts(request: TurnRequest) -> list[int]:
    """The index of the first element of each message in the history."""
    indexes = range(len(request.preamble), len(request.digests))
    return sorted({request.same_message(at).start for at in indexes})


def _faults_of_roles(attempt: Attempt) -> Iterator[_Fault]:
    elements, starts = attempt.request.elements, _message_starts(attempt.request)
    if not starts:
        return
    if elements[starts[0]].role == "assistant" and attempt.request.held_by == "resent":
        yield _Fault(starts[0], "order", "the conversation opens with the model's own message")
    for before, at in pairwise(starts):
        earlier, role = elements[before].role, elements[at].role
        if role == "system" and earlier != "system":
            yield _Fault(at, "order", "system text comes after the conversation has begun")
        elif role == earlier and elements[at].kind == "text":
            yield _Fault(at, "order", f"two {role} messages come in a row")
        elif (earlier, role) == ("tool", "user"):
            yield _Fault(at, "resumption", "a user message comes straight after a result")
    if elements[-1].role == "assistant":
        yield _fault_of_prefill(attempt, len(elements) - 1, elements[-1])


def _fault_of_prefill(attempt: Attempt, at: int, last: Element) -> _Fault:
    evidence = f"the request ends with the model's own {last.kind}"
    if last.kind == "text" and last.value != last.value.rstrip():
        repair = Repairs(attempt).setting(last, last.value, last.value.rstrip())
        return _Fault(at, "empty", f"{evidence}, and white space", repair)
    return _Fault(at, "order", evidence)


def _faults_between_messages(request: TurnRequest) -> Iterator[_Fault]:
    elements = request.elements
    for before, at in pairwise(_message_starts(request)):
        last, first = elements[at - 1], elements[at]
        if last.kind == "call" and (first.kind, first.role) == ("text", "assistant"):
            yield _Fault(before, "pairing", f"a message of the model's comes between the call {last.id} and its result")
        if elements[before].role == first.role == "tool" and _is_part_of_a_message(first):
            yield _Fault(at, "pairing", "the results of one reply's calls are in separate messages")


def _faults_within_messages(request: TurnRequest) -> Iterator[_Fault]:
    elements = request.elements
    messages_with_calls: dict[int, range] = {}  # by the turn that streamed the calls, the first such message
    for at, element in enumerate(elements):
        origin, message = request.origin(at), request.same_message(at)
        if element.kind == "call" and _is_part_of_a_message(element):
            is_split = origin.streamed and messages_with_calls.setdefault(origin.turn, message) != message
            follows_another_call = 0 < at == message.start and elements[at - 1].kind == "call"
            if is_split or follows_another_call:
                yield _Fault(at, "pairing", "the calls of one reply are in separate messages", also=("thinking",))
        elif element.kind == "text" and at > message.start and elements[at - 1].role == "tool":
            yield _Fault(at, "mixing", "text shares a message with a result")


def _is_part_of_a_message(element: Element) -> bool:
    """In some APIs each call and result is an item of its own, and there they need no grouping."""
    return element.pointer.count("/") > 2


def _duplicate_names(request: TurnRequest) -> Iterator[_Fault]:
    seen: set[str] = set()
    for at, element in enumerate(request.elements):
        name = {"call": element.id, "tool": element.name}.get(element.kind)
        if name in seen:
            yield _Fault(at, "duplicate", f"an earlier {element.kind} is {name} too")
        elif name:
            seen.add(name)


def _excess_cache_markers(request: TurnRequest) -> Iterator[_Fault]:
    elements, most = request.elements, request.dialect.most_cache_markers
    marked = [at for at, element in enumerate(elements) if element.ends_cache]
    if most and len(marked) > most:
        pointers = [f"{elements[at].pointer}/{CACHE_MARKER}" for at in marked[:-most]]
        can_drop_all = all(lookup(request.json, pointer) for pointer in pointers)
        repair = tuple(JsonEdit("drop", pointer) for pointer in pointers) if can_drop_all else ()
        yield _Fault(marked[-1], "cache", f"it has {len(marked)} cache markers, and {most} are allowed", repair)
