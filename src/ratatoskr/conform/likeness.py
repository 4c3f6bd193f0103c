"""Guess what a server's name for something means, from the words that APIs tend to use."""

import re
from collections.abc import Iterable, Iterator

from ratatoskr.jsontext import Json, child_pointer

_VOCABULARY = {
    # routes, and the values that fill them
    "choice": "persona model agent assistant character bot",
    "session": "session conversation thread chat sid",
    "turn": "turn message completion run stream send reply say ask respond response generate chat",
    "prompt": "content message text input prompt query question utterance",
    "cancel": "cancel stop abort interrupt halt",
    "resume": "resume event stream replay reconnect feed",
    "persona": "persona agent assistant character bot",
    "affect": "affect vili mood emotion feeling",
    "admin": "admin audit ops operator",
    "bifrost": "bifrost bridge",
    "tools": "tool inventory capability capabilitie function skill",
    # events
    "cancelled": "cancel cancelled canceled abort aborted stopped interrupted halted",
    "error": "error err failed failure fault exception",
    "tool_result": "result observation output returned outcome",
    "tool_start": "tool call function action invoke",
    "thinking": "think thinking thought reasoning",
    "phase": "phase stage status state step progress",
    "done": "done end finish finished complete completed final stop",
    "text": "text delta token chunk content message piece fragment",
    # their fields
    "id": "id uuid slug key ref",
    "name": "name tool function phase stage status state step",
    "label": "name title label display",
    "arguments": "argument arg input param parameter",
    "result": "result output content value response observation",
    "message": "message detail error reason description",
    "reason": "reason why cause",
    "input_tokens": "input prompt in",
    "output_tokens": "output completion out",
}
_DEEPEST = 4


def words(name: str) -> set[str]:
    """The singular, lower-case words in a name: `toolCalls` and `/tool-calls` both give tool and call."""
    return {word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def means(name: str, meaning: str) -> bool:
    """Whether `name` has one of the words that APIs use for `meaning`."""
    return not words(name).isdisjoint(words(_VOCABULARY.get(meaning, meaning)))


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
