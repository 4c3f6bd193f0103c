"""Read a server's reason for a refusal: which part of the request it names, and what kind of fault."""

import re
from typing import Literal, TypeAlias

from msgspec import Struct

from ratatoskr.core.jsontext import Json, as_object
from ratatoskr.core.pointer import child_pointer, leaves, lookup
from ratatoskr.dialects.facts import Error

Topic: TypeAlias = Literal[
    "thinking", "pairing", "empty", "order", "duplicate", "cache", "size", "encoding", "arguments", "reference",
    "tools", "media", "field", "account", "type", "mixing", "signature", "resumption", "absence", "model",
]  # fmt: skip

_TOPICS: dict[Topic, str] = {
    "thinking": r"signature|thinking|thought|reasoning|encrypted",
    "pairing": r"tool.?(result|use|call|output|message|response)|function.?(call|response)|role.{1,3}tool",
    "empty": r"empty|blank|white.?space|at least (one|1)|too short|missing content|must have (either|a) |null",
    "order": r"alternat|order|first|last|final|preced|follow|immediately|begin|start with|end with|prefill|role",
    "duplicate": r"duplicate|unique|more than once|already|multiple|single",
    "cache": r"cache",
    "size": r"context.{0,12}(length|window|size|limit)|too (long|large|many tokens)|exceed.{0,40}(token|size|context)"
    r"|token.{0,40}exceed|reduce the length",
    "encoding": r"surrogate|utf-?8|unicode|not valid json|encod",
    "arguments": r"argument|\binput\b|dictionary|json|expecting|unterminated|extra data|mapping",
    "reference": r"not found|previous.?response|\bstore|persist|no such|expired|terminal",
    "tools": r"tool|function|schema",
    "media": r"image|media.?type|mime|base64",
    "field": r"extra|unknown|unrecogni[sz]ed|unsupported|not (permitted|allowed|support)|required|missing|invalid|must",
    "type": r"type|unmarshal|deserial|expected|string|object|dict|array|list",
    "absence": r"required|missing|must be (passed|provided|preserved|sent)",
    "mixing": r"same (turn|message)",
    "signature": r"signature",
    "resumption": r"user.{0,20}(after|follow).{0,20}tool",
    "model": r"\bmodel\W+(?:\S+ )?(?:is |was )?(?:not found|does not exist)|(?:unknown|no such) model|model_not_found",
    "account": r"credit|billing|quota|api.key|balance",
}
_PATH = re.compile(r"[A-Za-z_]\w*(?:[./]\w+|\[\d{1,9}\]|\.\[\d{1,9}\])*")
_STEP = re.compile(r"\w+")
_INDEX = re.compile(r"(?i)\b(?:index|position|message(?: number)?) (\d{1,9})\b")
_HEADER = re.compile(r"(?i)\b(\w{1,20}(?:-\w{1,20}){1,5})\W{0,2} header|header\W{1,3}(\w{1,20}(?:-\w{1,20}){1,5})")
_LONGEST = 4000


class Complaint(Struct, frozen=True):
    topics: frozenset[Topic] = frozenset()
    words: frozenset[str] = frozenset()  # among which are the ids, keys and tools that it names
    pointer: str | None = None  # the deepest place in the request that it names by a path or an index
    header: str = ""  # that it names, in lower case


def read_complaint(error: Error, body: Json, history: str) -> Complaint:
    """`history` is the pointer of the request's list of messages."""
    details = [value for _, value in leaves(error.raw) if isinstance(value, str) and value not in error.message]
    text = " ".join([error.message, *(words for words in details if not words.endswith(("_error", "ARGUMENT")))])[
        :_LONGEST
    ]
    places = [_followed(body, _STEP.findall(path)) for path in _PATH.findall(text) if not path.isalpha()]
    quoted = re.findall(r"""["'`](\w+)["'`]""", text)
    places += [_followed(body, [word]) for word in quoted]
    places += [_followed(body, [history[1:], index]) for index in _INDEX.findall(text)]
    places += [_followed(body, _location(error.raw))]
    deepest = max(places, key=lambda place: place.count("/"))
    held = as_object(lookup(body, deepest)) if deepest else {}
    deepest = next((child_pointer(deepest, word) for word in quoted if word in held and "Unknown" in text), deepest)
    header = _HEADER.search(text)
    return Complaint(
        frozenset(topic for topic, pattern in _TOPICS.items() if re.search(pattern, text, re.IGNORECASE)),
        frozenset(re.findall(r"[\w-]+", text)),
        deepest if deepest not in ("", history) else None,
        (header[1] or header[2]).lower() if header else "",
    )


def _location(raw: Json) -> list[str]:
    """Pydantic gives a path as a list."""
    return [str(step) for pointer, step in leaves(raw) if pointer.startswith("/detail/0/loc/")]


def _followed(value: Json, steps: list[str]) -> str:
    """Return the pointer to which a path leads.

    A step that is not there, such as the tag of a union, is passed over.
    """
    pointer = ""
    for step in steps:
        camel = re.sub(r"_(\w)", lambda match: match[1].upper(), step)
        if isinstance(value, dict) and (key := step if step in value else camel) in value:
            pointer, value = child_pointer(pointer, key), value[key]
        elif isinstance(value, list) and step.isdecimal() and len(step) < 10 and int(step) < len(value):
            pointer, value = f"{pointer}/{int(step)}", value[int(step)]
    return pointer
