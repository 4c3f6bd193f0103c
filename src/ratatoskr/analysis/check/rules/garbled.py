"""Find content that reaches the model in a form, or at a place, where it cannot use it."""

import re
from collections.abc import Iterator
from itertools import combinations

from ratatoskr.analysis.check.blame import Blame, both
from ratatoskr.analysis.check.repairs import Repairs
from ratatoskr.analysis.check.rule import FindingKind
from ratatoskr.analysis.check.suspects import Attempt, RequestRule, Suspect
from ratatoskr.core import jsontext, units
from ratatoskr.core.pointer import leaves
from ratatoskr.timeline.context import label_of, preview, text_of_element
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.request import Origin

GARBLED_CONTENT = FindingKind(
    "garbled-content", "history", "warning", "the model is given something that it cannot use",
    "A value was turned into text without being awaited or serialised.", "Await it, and send it as JSON.",
    when={
        "binary": ("A file is sent as base64 text, which costs many tokens and shows nothing.", "Send a media part."),
        "encoding": ("UTF-8 was read as Latin-1 or Windows-1252.", "Read it as UTF-8."),
        "swapped": ("Results were matched to calls by the order in which they finished.", "Match them by id."),
    },
    persists=True,
)  # fmt: skip

_UNSERIALISED = re.compile(
    r'\[?"?(\[object \w+\]|undefined"?\Z|<(coroutine|(async_)?generator) object'
    r"|<[\w.]+ object at 0x|System\.Threading\.Tasks|Promise \{ <pending>|[a-z][\w.$]+\.[A-Z][\w$]+@[0-9a-f]{6,8}\Z)"
)
_PRINTED_PARTS = re.compile(r"\[\{'type': '(text|image|input_)")
_BASE64_FILE = re.compile(r"(;base64,|(?<![\w+/])(iVBORw0KGg|/9j/4|JVBERi0))")
_MOJIBAKE = re.compile("â€[™œ“”¦\x9d]|Ã[©¨¤¶¼¡³±§]|ðŸ")
_LONG_BASE64 = 8000
_MOST_CALLS = 8


class Garbled(RequestRule):
    def suspects(self, attempt: Attempt) -> Iterator[Suspect]:
        request = attempt.request
        for change in request.changes:
            each = request.digests[change.index] if change.state in ("new", "changed") else None
            if each is None or each.kind not in ("result", "text", "system") or each.role == "assistant":
                continue
            if (case := _garbling(each)) is not None and attempt.may_read("garbled", case):
                evidence = f"the {label_of(each)} of {units.size(each.size)} is {jsontext.dumps(preview(each))}"
                yield Suspect(GARBLED_CONTENT, evidence, Blame(request.pointer(change), change.origin), case, "warning")


def _garbling(each: Digest) -> str | None:
    if each.size > _LONG_BASE64 and each.start[:1] != "[" and _BASE64_FILE.search(each.start):
        return "binary"
    if _MOJIBAKE.search(each.start + each.end):
        return "encoding"
    return "" if _UNSERIALISED.match(each.start) or (each.kind == "text" and _PRINTED_PARTS.match(each.start)) else None


class SwappedResults(RequestRule):
    """Two results of which each speaks of what only the other's call asked for."""

    def suspects(self, attempt: Attempt) -> Iterator[Suspect]:
        request = attempt.request
        parent = attempt.turn.continues
        calls = parent.calls(request.position)[:_MOST_CALLS] if parent else []
        calls = [each for each in calls if each.answered_in == attempt.turn.number]
        views = [(call, call.view(request.position)) for call in calls if len(calls) > 1]
        for (call, a), (_, b) in combinations(views, 2):
            asked_a, asked_b = (
                _strings(a.arguments) - _strings(b.arguments),
                _strings(b.arguments) - _strings(a.arguments),
            )
            said_a, said_b = (jsontext.display(each.result) for each in (a, b))
            is_crossed = _mentions(said_a, asked_b) and _mentions(said_b, asked_a)
            if is_crossed and not (_mentions(said_a, asked_a) or _mentions(said_b, asked_b)):
                results = [at for at, each in enumerate(request.digests) if each.kind == "result"][-len(calls) :]
                elements = [request.element(at) for at in results]
                first, second = (next((e for e in elements if e.value == each.result), None) for each in (a, b))
                if first and second and attempt.may_read("swapped"):
                    setting = Repairs(attempt).setting
                    swap = setting(first, first.value, second.value) + setting(second, second.value, first.value)
                    versions = both(text_of_element(second), text_of_element(first))
                    blame = Blame(first.pointer, Origin(call.turn, call.position, True), versions, swap)
                    evidence = f"the results of {a.name} {a.arguments_raw} and {b.name} {b.arguments_raw} are swapped"
                    yield Suspect(GARBLED_CONTENT, evidence, blame, "swapped", "warning")
                    return


def _strings(arguments: jsontext.Json) -> set[str]:
    return {value for _, value in leaves(arguments) if isinstance(value, str) and len(value) > 3}


def _mentions(result: str, strings: set[str]) -> bool:
    """Only at its start, where a result says what it is about. Further on, two files may well name each other."""
    return len(result) < 1000 and any(each in result[:80] for each in strings)
