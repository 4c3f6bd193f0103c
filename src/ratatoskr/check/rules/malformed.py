"""Find what is wrong with a request by itself, whatever came before it."""

import base64
import re
from collections.abc import Iterator
from itertools import groupby, pairwise

from ratatoskr import jsontext, units
from ratatoskr.check.blame import Blame
from ratatoskr.check.repairs import Repair, Repairs
from ratatoskr.check.rule import FindingKind
from ratatoskr.check.schemas import schema_fault
from ratatoskr.check.suspects import Examined, RequestRule, Suspect
from ratatoskr.dialects.complaints import Topic
from ratatoskr.dialects.elements import Element, tool_of
from ratatoskr.dialects.pointers import leaves
from ratatoskr.dialects.requests import CACHE_MARKER
from ratatoskr.jsonedit import JsonEdit
from ratatoskr.timeline.given import label_of, preview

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
GARBLED_CONTENT = FindingKind(
    "garbled-content", "history", "warning", "the model is given something that it cannot use",
    "A value was turned into text without being awaited or serialised.", "Await it, and send it as JSON.",
    when={
        "binary": ("A file is sent as base64 text, which costs many tokens and shows nothing.", "Send a media part."),
        "encoding": ("UTF-8 was read as Latin-1 or Windows-1252.", "Read it as UTF-8."),
    },
    persists=True,
)  # fmt: skip
STALE_REFERENCE = FindingKind(
    "stale-reference", "history", "warning", "the request names something that the server does not hold",
    "The reply or item was not stored, or the id is of another kind of thing.",
    "Store the replies, or send their content (with encrypted reasoning) in place of ids.",
    when={"fork": ("The id of the latest reply is never saved, so the model forgets each turn.", "Name the latest.")},
    persists=True,
)  # fmt: skip

_UNSERIALISED = re.compile(
    r'\[?"?(\[object \w+\]|undefined"?\Z|<(coroutine|(async_)?generator) object'
    r"|<[\w.]+ object at 0x|System\.Threading\.Tasks)"
)
_BASE64_FILE = re.compile(r"(;base64,|(?<![\w+/])(iVBORw0KGg|/9j/4|JVBERi0))")
_MOJIBAKE = re.compile("â€[™œ“”¦\x9d]|Ã[©¨¤¶¼¡³±§]|ðŸ")
_SURROGATE = re.compile("[\ud800-\udfff]")
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_MAGIC = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif", b"RIFF": "image/webp"}
_CASES: dict[str, str] = {
    "duplicate": "id",
    "field": "id",
}
_LONG_BASE64 = 8000
_MOST_OF_A_KIND = 20


class Garbled(RequestRule):
    def suspects(self, request: Examined) -> Iterator[Suspect]:
        for change in request.context.changes:
            each = request.digests[change.index] if change.state == "new" else None
            if each is None or each.kind not in ("result", "text", "system") or each.role == "assistant":
                continue
            is_file = each.size > _LONG_BASE64 and each.start[:1] != "[" and _BASE64_FILE.search(each.start)
            case = "binary" if is_file else "encoding" if _MOJIBAKE.search(each.start + each.end) else ""
            if (case or _UNSERIALISED.match(each.start)) and request.may_read("garbled", case):
                evidence = f"the {label_of(each)} of {units.size(each.size)} is {jsontext.dumps(preview(each))}"
                yield Suspect(GARBLED_CONTENT, evidence, Blame(request.pointer(change), change.origin), case, "warning")


class References(RequestRule):
    def __init__(self) -> None:
        self._followers: dict[int, list[int]] = {}  # by turn, those that named it and went on to something new

    def suspects(self, request: Examined) -> Iterator[Suspect]:
        parent, lineage = request.continues, request.turn.lineage[0][1]
        if parent and request.context.held_by == "kept" and not (lineage.repeats or request.is_refused):
            earlier = self._followers.setdefault(parent.number, [])
            earlier.append(request.turn.number)
            turns, latest = request.timeline.turns, lineage.thread.turns.at(request.position - 1)
            is_stuck = len(earlier) > 2 and latest is turns[earlier[-2]] and latest.is_over(request.position)
            if is_stuck and request.may_read("fork") and (place := _place_of(request, request.ask.previous)):
                evidence = (
                    f"turns {earlier[-3]}, {earlier[-2]} and {earlier[-1]} all carry on from turn {parent.number}"
                )
                yield Suspect(STALE_REFERENCE, evidence, Blame(place), "fork", "warning")
        if not request.is_refused:
            return
        if previous := request.ask.previous:
            owner = next(
                (each for each in request.timeline.turns[: request.turn.number] if previous in each.item_ids), None
            )
            why = (
                f"is an item in the reply of turn {owner.number}, not a reply" if owner else "no reply here has that id"
            )
            if parent and parent.context:
                was_kept = (
                    "store" not in parent.context.parameters
                    or request.timeline.digested(parent).ask.parameters["store"]
                )
                why = (
                    "that reply did not end well"
                    if parent.status_at(request.position) != "done"
                    else "it was on another server"
                    if parent.streams[0].request.url != request.turn.streams[0].request.url
                    else ""
                )
                why = why if was_kept else f"turn {parent.number} asked for it not to be stored"
            if why:
                blame = Blame(_place_of(request, previous))
                yield Suspect(
                    STALE_REFERENCE,
                    f"it continues {previous}: {why}",
                    blame,
                    "",
                    None,
                    False,
                    ("reference",),
                    (previous,),
                )
        for index, each in enumerate(request.digests if request.demands.no_store else ()):
            if each.kind == "reference" or (each.kind == "signature" and each.id and not each.size):
                blame = Blame(
                    request.pointer_at(index), request.context.origin(index), None, Repairs(request).dropping(index)
                )
                evidence = f"{each.id} is sent by its id alone, though `store` is false"
                yield Suspect(STALE_REFERENCE, evidence, blame, "", None, True, ("reference",), (each.id,))


def _place_of(request: Examined, value: str) -> str:
    return next((pointer for pointer, each in leaves(request.ask.parameters) if value and each == value), "")


class Malformed(RequestRule):
    """These are suspects only: one is reported if the server's complaint fits it."""

    def suspects(self, request: Examined) -> Iterator[Suspect]:
        if not request.is_refused:
            return
        elements, counts = request.ask.elements, dict[str, int]()
        found = [(at, *each) for at, element in enumerate(elements) for each in _faults(request, at, element)]
        for index, topic, evidence, repair in reversed([*found, *_faults_of_order(request, elements)]):
            counts[topic] = counts.get(topic, 0) + 1
            if counts[topic] <= _MOST_OF_A_KIND:
                element, case = elements[index], _CASES.get(topic, topic)
                blame = Blame(element.pointer, request.context.origin(index), None, repair)
                is_fatal = topic in ("arguments", "encoding")
                yield Suspect(MALFORMED_REQUEST, evidence, blame, case, None, is_fatal, (topic,), (element.id,))


def _faults(request: Examined, index: int, element: Element) -> Iterator[tuple[Topic, str, Repair]]:
    value, what, repairs = element.value, label_of(request.digests[index]), Repairs(request)
    if element.kind in ("text", "system", "result") and not (value.strip() if isinstance(value, str) else value):
        yield "empty", f"the {what} part is empty", () if element.kind == "result" else repairs.dropping(index)
    if isinstance(value, str) and _SURROGATE.search(value):
        yield (
            "encoding",
            f"the {what} part holds half of a surrogate pair",
            repairs.setting(element, value, _SURROGATE.sub("", value)),
        )
    if element.kind == "call" and not element.vendor:
        if isinstance(value, str) and not isinstance(jsontext.loads_or(value), dict) and value.lstrip()[:1] in '{"[':
            yield (
                "arguments",
                f"the arguments of the {what} are {jsontext.dumps(value[-60:])}",
                repairs.setting(element, value, "{}"),
            )
        if element.id and not _PLAIN_NAME.fullmatch(element.id):
            yield "field", f"the {what} has the id {jsontext.dumps(element.id)}", ()
    if element.kind in ("signature", "thinking") and (origin := request.context.origin(index)).streamed:
        signer, model = (
            each.asked[0][1].model if each.asked else None
            for each in (request.timeline.turns[origin.turn], request.turn)
        )
        if signer != model:
            yield "thinking", f"the {what} is from {signer}, and the request is for {model}", ()
    if element.kind == "tool":
        fault = (
            schema_fault(tool_of(element).schema) if _PLAIN_NAME.fullmatch(element.name) else "its name is not plain"
        )
        if fault:
            yield "tools", f"{what}: {fault}", ()
    if element.kind == "media" and (types := _media_types(value)) and types[0] != types[1]:
        yield "media", f"the {what} is said to be {types[0]}, but is {types[1]}", repairs.setting(element, *types)


def _faults_of_order(request: Examined, elements: list[Element]) -> Iterator[tuple[int, Topic, str, Repair]]:
    starts = sorted({request.request.beside(at).start for at in range(len(request.context.preamble), len(elements))})
    spoken = [at for at in starts if elements[at].kind in ("text", "system")]
    if starts and elements[starts[0]].role == "assistant" and request.context.held_by == "resent":
        yield starts[0], "order", "the conversation opens with the model's own message", ()
    for role, run in groupby(starts, key=lambda at: elements[at].role):
        first, *others = run
        if role == "system" or (others and role != "tool" and others[0] in spoken):
            at = first if role == "system" else others[0]
            yield (
                at,
                "order",
                "system text comes after the conversation has begun"
                if role == "system"
                else f"two {role} messages come in a row",
                (),
            )
    if starts and (last := elements[-1]).role == "assistant":
        is_padded = last.kind == "text" and last.value != last.value.rstrip()
        repair = Repairs(request).setting(last, last.value, last.value.rstrip()) if is_padded else ()
        yield (
            len(elements) - 1,
            "empty" if is_padded else "order",
            f"the request ends with the model's own {last.kind}{', and white space' * is_padded}",
            repair,
        )
    for before, at in pairwise(starts):
        if (elements[at - 1].kind, elements[at].kind, elements[at].role) == ("call", "text", "assistant"):
            yield (
                before,
                "pairing",
                f"a message of the model's comes between the call {elements[at - 1].id} and its result",
                (),
            )
        if elements[before].role == elements[at].role == "tool" and elements[at].pointer.count("/") > 2:
            yield at, "pairing", "the results of one reply's calls are in separate messages", ()
    seen: set[str] = set()
    for at, each in enumerate(elements):
        if each.kind in ("call", "tool") and (name := each.id or each.name * (each.kind == "tool")):
            if name in seen:
                yield at, "duplicate", f"an earlier {each.kind} is {name} too", ()
            seen.add(name)
    marked = [at for at, each in enumerate(elements) if each.ends_cache]
    if len(marked) > (most := request.dialect.most_cache_markers or len(marked)):
        drops = (JsonEdit("drop", f"{elements[at].pointer}/{CACHE_MARKER}") for at in marked[:-most])
        yield marked[-1], "cache", f"it has {len(marked)} cache markers, and {most} are allowed", tuple(drops)


def _media_types(value: object) -> tuple[str, str] | None:
    """The type that a media part declares, and the one that its first bytes show."""
    texts = " ".join(each[:80] for _, each in leaves(value) if isinstance(each, str))
    declared, data = re.search(r"image/\w+", texts), re.search(r"(?:^|[ ,])([\w+/]{16})", texts)
    start = base64.b64decode(data[1].replace("_", "/")) if data and data[1].isascii() else b""
    real = next((name for magic, name in _MAGIC.items() if start.startswith(magic)), None)
    return (declared[0], real) if declared and real else None
