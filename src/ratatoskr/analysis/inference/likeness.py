"""Guess what a server's name for something means, from the words that APIs tend to use."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import child_pointer

_VOCABULARY = {
    # routes, and the values that fill them
    "choice": "persona model agent assistant character bot cast app",
    "session": "session conversation conv thread chat sid",
    "turn": "turn message completion run stream send reply say ask respond response generate chat",
    "prompt": "content message text input prompt query question utterance",
    "cancel": "cancel stop abort interrupt halt",
    "resume": "resume event stream replay reconnect feed",
    "history": "history transcript message log entrie turn",
    "persona": "persona agent assistant character bot cast",
    "affect": "affect vili mood emotion feeling",
    "admin": "admin audit ops operator",
    "bifrost": "bifrost bridge",
    "tools": "tool toolbox inventory capability capabilitie function skill",
    # events
    "cancelled": "cancel cancelled canceled abort aborted stopped interrupted halted",
    "error": "error err failed failure fault exception",
    "tool": "tool call function fn action invoke invocation lookup",
    "thinking": "think thinking thought reasoning analysis",
    "phase": "phase stage status state step progress",
    "done": "done end ended finish finished complete completed final stop last",
    "text": "text delta token chunk content message msg piece fragment answer reply response word output",
    # text that is no part of the answer
    "aside": (
        "user human system instruction prompt query input argument arg citation annotation source search metadata "
        "logprob refusal code log debug warning suggestion notification finish"
    ),
    # fields
    "id": "id uuid slug key ref",
    "kind": "type kind event role channel speaker author sender subtype op",
    "label": "name title label display",
    "tag": (
        "id uuid ref name title type kind role model statu reason url uri signature encrypted description version "
        "at time"
    ),
    "name": "name tool function fn",
    "arguments": "argument arg input param parameter",
    "result": "result output content value response observation returned return",
    "message": "message detail error reason description explanation",
    "reason": "reason why cause outcome",
    "usage": "usage token count cost metric",
    "input_tokens": "input prompt in read",
    "output_tokens": "output completion out written candidate eval generated",
}
_DEEPEST = 4
_IDENTIFIER = re.compile(r"[A-Za-z_][\w.:/-]{0,63}")
_MADE_UP = re.compile(r"(?=.*\d)[\w.:+/=-]{8,}")


@lru_cache(4096)
def words(name: str) -> frozenset[str]:
    """The singular, lower-case words in a name: `toolCalls` and `/tool-calls` both give tool and call."""
    return frozenset(word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))


def means(name: str, meaning: str) -> bool:
    """Whether `name` has one of the words that APIs use for `meaning`."""
    return not words(name).isdisjoint(words(_VOCABULARY.get(meaning, meaning)))


def last_key(pointer: str) -> str:
    return pointer.rstrip("/*").rpartition("/")[2]


def is_identifier(value: Json) -> bool:
    return isinstance(value, str) and bool(_IDENTIFIER.fullmatch(value))


def is_made_up(value: Json) -> bool:
    """Whether it looks like an id or a time, and not like a word."""
    return isinstance(value, str) and value.isascii() and bool(_MADE_UP.fullmatch(value))


def is_prose(text: str) -> bool:
    return (" " in text or not text.isascii()) and not text.startswith('{"')


def nodes(value: Json, pointer: str = "") -> Iterator[tuple[str, Json]]:
    """Everything in a JSON value with its pointer, objects and lists too. Of a list only the first is entered."""
    yield pointer, value
    children = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, inner in children if pointer.count("/") < _DEEPEST else ():
        yield from nodes(inner, child_pointer(pointer, key))


def field_meaning(meaning: str, values: Iterable[Json], kind: type | tuple[type, ...] = object) -> str | None:
    """The shallowest pointer whose last step has this meaning. An id is never taken for anything else."""
    pointers = [
        pointer
        for value in values
        for pointer, node in nodes(value)
        if node is not None and isinstance(node, kind) and means(last := pointer.rpartition("/")[2], meaning)
        if meaning == "id" or "id" not in words(last)
    ]
    return min(pointers, key=lambda pointer: pointer.count("/"), default=None)
