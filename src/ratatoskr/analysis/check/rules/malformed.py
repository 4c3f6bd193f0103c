"""Find what is wrong with a request by itself, whatever came before it."""

import base64
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ratatoskr.analysis.check.candidates import Attempt, Candidate, RequestRule, name_of
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.repairs import Repair, Repairs
from ratatoskr.analysis.check.schemas import Schema
from ratatoskr.core import jsontext
from ratatoskr.core.pointer import JsonEdit, leaves, lookup
from ratatoskr.dialects.complaints import Topic
from ratatoskr.dialects.elements import Element, tool_of
from ratatoskr.dialects.requests import CACHE_MARKER
from ratatoskr.timeline.request import TurnRequest

MALFORMED_REQUEST = FindingKind(
    code="malformed-request",
    group="history",
    severity="error",
    title="the request breaks a rule of the API",
    explanation="""
        The server refused the request, and its error matches a fault in the request's structure, such as an empty
        message, roles in the wrong order or an invalid id. If the fault stays in the history, every later request of
        the conversation fails too.

        Servers differ in what they accept, so this is reported only when a request was refused.
    """,
    example="""
        request
          user: When is high tide?
          user: And the wind?    <-- a second user message in a row
        reply 400
          error: Conversation roles must alternate user/assistant
    """,
    cause="This server enforces a rule that other servers may not.",
    advice="Correct the part of the request that the finding points to.",
    when={
        "empty": (
            "A reply or a tool result with no text was added to the history, and this server refuses empty content.",
            "Leave the empty part out, or put some text in it.",
        ),
        "order": (
            "This server, or its chat template, is strict about the order of roles.",
            "Put the system prompt first, and then alternate between user and assistant.",
        ),
        "pairing": (
            "This server needs all the calls of a reply together, followed by all their results together.",
            "Group the calls and results that way.",
        ),
        "arguments": (
            "A tool call with incomplete or invalid arguments was kept in the history, so every later request fails.",
            "Replace the arguments with a JSON object, or drop the call and its result.",
        ),
        "id": (
            "The id was made by the client or by another server, and this server does not accept it.",
            "Give each call a unique id in a form that this server accepts, and put the same id on its result.",
        ),
        "encoding": (
            "The text was cut in the middle of a character, such as an emoji.",
            "Cut text by code points, not by UTF-16 units.",
        ),
        "thinking": (
            "A thinking block is valid only with its signature, and only for the model that wrote it.",
            "Send the block back whole, or leave it out when you change models.",
        ),
        "cache": (
            "The application adds a cache marker on each turn, and never removes the old ones.",
            "Move the marker to the latest message, rather than adding another.",
        ),
        "tools": ("This server does not accept the tool's name or schema.", "Correct the name or the schema."),
        "media": (
            "The media type was probably guessed from the file's name.",
            "Work out the type from the file's first bytes.",
        ),
    },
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
        label = name_of(attempt.request.digests[at])
        yield from _faults_of_text(at, element, label, repairs)
        match element.kind:
            case "call" if not element.vendor:
                if element.name not in free_text_tools:
                    yield from _faults_of_arguments(at, element, label, repairs)
                yield from _faults_of_naming(at, element, label)
            case "result" if calls_have_ids and not element.id:
                yield _Fault(at, "field", f"{label} has no id, though the calls have ids", also=("pairing",))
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
        yield _Fault(at, "empty", f"{label} is empty", repair)
    if isinstance(value, str) and _SURROGATE.search(value):
        repair = repairs.setting(element, value, _SURROGATE.sub("", value))
        yield _Fault(at, "encoding", f"{label} holds half of a surrogate pair", repair)


def _faults_of_arguments(at: int, call: Element, label: str, repairs: Repairs) -> Iterator[_Fault]:
    if isinstance(call.value, str) and not isinstance(jsontext.loads_or(call.value), dict):
        evidence = f"the arguments of {label} are not a JSON object: {jsontext.dumps(call.value[-60:])}"
        yield _Fault(at, "arguments", evidence, repairs.setting(call, call.value, "{}"))


def _faults_of_naming(at: int, call: Element, label: str) -> Iterator[_Fault]:
    if call.id and not _PLAIN_NAME.fullmatch(call.id):
        yield _Fault(at, "field", f"{label} has the id {jsontext.dumps(call.id)}")
    if not _PLAIN_NAME.fullmatch(call.name):
        yield _Fault(at, "tools", f"a call has the name {jsontext.dumps(call.name)}", also=("empty",))


def _faults_of_tool(at: int, tool: Element, label: str) -> Iterator[_Fault]:
    if not _PLAIN_NAME.fullmatch(tool.name):
        yield _Fault(at, "tools", f"the name of {label} is not 1 to 64 letters, digits, `_` or `-`")
    elif fault := Schema(tool_of(tool).schema).fault:
        yield _Fault(at, "tools", f"the schema of {label} is invalid: {fault}")


def _faults_of_media(at: int, media: Element, label: str, repairs: Repairs) -> Iterator[_Fault]:
    """Compare the type that a picture declares with the one that its first bytes show."""
    texts = " ".join(value[:80] for _, value in leaves(media.value) if isinstance(value, str))
    declared, data = re.search(r"image/\w+", texts), re.search(r"(?:^|[ ,])([\w+/]{16})", texts)
    if not (declared and data and data[1].isascii()):
        return
    start = base64.b64decode(data[1].replace("_", "/"))
    real = next((name for magic, name in _MAGIC.items() if start.startswith(magic)), None)
    if real and real != declared[0]:
        evidence = f"{label} is labelled {declared[0]}, but its bytes are {real}"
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
    indexes = range(len(request.preamble), request.element_count)
    return sorted({request.same_message(at).start for at in indexes})


def _faults_of_roles(attempt: Attempt) -> Iterator[_Fault]:
    elements, starts = attempt.request.elements, _message_starts(attempt.request)
    if not starts:
        return
    if elements[starts[0]].role == "assistant" and attempt.request.held_by == "resent":
        yield _Fault(starts[0], "order", "the conversation starts with an assistant message")
    for before, at in pairwise(starts):
        earlier, role = elements[before].role, elements[at].role
        if role == "system" and earlier != "system":
            yield _Fault(at, "order", "a system message comes after the conversation has begun")
        elif role == earlier and elements[at].kind == "text":
            yield _Fault(at, "order", f"two {role} messages come in a row")
        elif (earlier, role) == ("tool", "user"):
            yield _Fault(at, "resumption", "a user message comes straight after a tool result")
    if elements[-1].role == "assistant":
        yield _fault_of_prefill(attempt, len(elements) - 1, elements[-1])


def _fault_of_prefill(attempt: Attempt, at: int, last: Element) -> _Fault:
    evidence = f"the request ends with the assistant's {last.kind}"
    if last.kind == "text" and last.value != last.value.rstrip():
        repair = Repairs(attempt).setting(last, last.value, last.value.rstrip())
        return _Fault(at, "empty", f"{evidence}, which ends in white space", repair)
    return _Fault(at, "order", evidence)


def _faults_between_messages(request: TurnRequest) -> Iterator[_Fault]:
    elements = request.elements
    for before, at in pairwise(_message_starts(request)):
        last, first = elements[at - 1], elements[at]
        if last.kind == "call" and (first.kind, first.role) == ("text", "assistant"):
            yield _Fault(before, "pairing", f"an assistant message comes between the call {last.id} and its result")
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
            yield _Fault(at, "mixing", "one message holds both text and a tool result")


def _is_part_of_a_message(element: Element) -> bool:
    """In some APIs each call and result is an item of its own, and there they need no grouping."""
    return element.pointer.count("/") > 2


def _duplicate_names(request: TurnRequest) -> Iterator[_Fault]:
    seen: set[str] = set()
    for at, element in enumerate(request.elements):
        name = {"call": element.id, "tool": element.name}.get(element.kind)
        if name in seen:
            yield _Fault(at, "duplicate", f"{name} is used for more than one {element.kind}")
        elif name:
            seen.add(name)


def _excess_cache_markers(request: TurnRequest) -> Iterator[_Fault]:
    elements, most = request.elements, request.dialect.most_cache_markers
    marked = [at for at, element in enumerate(elements) if element.ends_cache]
    if most and len(marked) > most:
        pointers = [f"{elements[at].pointer}/{CACHE_MARKER}" for at in marked[:-most]]
        can_drop_all = all(lookup(request.json, pointer) for pointer in pointers)
        repair = tuple(JsonEdit("drop", pointer) for pointer in pointers) if can_drop_all else ()
        yield _Fault(
            marked[-1], "cache", f"the request has {len(marked)} cache markers, and only {most} are allowed", repair
        )
