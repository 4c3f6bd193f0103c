"""Read conversations that were written down: agents' session logs, trajectories and traces.

Theory of operation

A log holds what was said, and not what was sent. A module of this package reads one format into a `Log`, which is a
list of the model's replies (`conversation.py`). `formats.py` lists those modules. The importer then stores each reply
as a turn in the small dialect that this file defines, so that the timeline reads it like any other.

A request holds only what the model was newly given, and names the reply that it follows:

    {"logged": "request", "previous": "3", "messages": [[{"kind": "result", "role": "tool", "id": "a", "content": 4}]]}

So the recording is as long as the log. A request with `"whole": true` holds all that the model was given instead, as
after a compaction or in a trace. A reply is one event for each of its parts, between a `start` and an `end`.
"""

from collections.abc import Iterator

from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import Element, ElementKind, ParsedRequest, Role, section
from ratatoskr.dialects.facts import Fact
from ratatoskr.dialects.fields import arguments_text, objects, text_facts, usage_in
from ratatoskr.dialects.reader import ReplyReader

_KINDS: tuple[ElementKind, ...] = ("tool", "system", "text", "thinking", "call", "result", "media")
_ROLES: tuple[Role, ...] = ("system", "user", "assistant", "tool")


def part_of(element: Element) -> JsonObject:
    """Return an element as this dialect stores it."""
    details = {
        "id": element.id,
        "name": element.name,
        "failed": element.failed,
        "vendor": element.vendor,
        "pending": element.is_pending,
    }
    given = {key: value for key, value in details.items() if value}
    return {"kind": element.kind, "role": element.role, **given, "content": element.value}


def _element(pointer: str, part: JsonObject) -> Element:
    kind: ElementKind = next((kind for kind in _KINDS if kind == part.get("kind")), "other")
    role: Role = next((role for role in _ROLES if role == part.get("role")), "user")
    content = part.get("content")
    return Element(
        pointer,
        kind,
        role,
        as_text(content) if kind in ("system", "text", "thinking") else content,
        id=as_text(part.get("id")),
        name=as_text(part.get("name")),
        failed=bool(part.get("failed")),
        vendor=bool(part.get("vendor")),
        is_stored=role == "system",
        is_pending=bool(part.get("pending")),
    )


def _message(parts: Json) -> list[Element]:
    return [_element(f"/{index}", part) for index, part in enumerate(objects(parts))]


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    if body.get("logged") != "request":
        return None
    return ParsedRequest(
        [section("/messages", body.get("messages"), _message)],
        {"model": body["model"]} if "model" in body else {},
        history="resent" if body.get("whole") else "kept",
        previous=as_text(body.get("previous")),
        called_by=as_text(body.get("called_by")),
    )


class LogReader(ReplyReader):
    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._parts = 0

    def event(self, name: str, value: JsonObject) -> Iterator[Fact]:
        match value.get("logged"):
            case "start":
                yield facts.Handle("reply", as_text(value.get("id")))
                yield from text_facts(facts.Model, value.get("model"))
            case "retry":
                yield facts.Finding("logged-error", f"{as_text(value.get('error'))} (it was tried again)", "note")
            case "part":
                yield from self._part(_element("", value))
            case "end":
                yield from usage_in(as_object(value.get("usage")))
                yield from text_facts(facts.Finish, value.get("finish"))
                if error := as_text(value.get("error")):
                    yield from (facts.Error(error, error), facts.Finding("logged-error", error))
                yield facts.End(cancelled=bool(value.get("aborted")))

    def _part(self, part: Element) -> Iterator[Fact]:
        self._parts += 1
        key = f"part {self._parts}"
        if part.kind == "call":
            yield facts.ToolStart(key, part.id, part.name, vendor=part.vendor, is_async=part.is_pending)
            yield from (facts.ToolArguments(key, arguments_text(part.value)), facts.ToolEnd(key))
        elif part.kind == "result":
            yield facts.ToolResult(part.id, part.value, part.failed, part.name)
        elif part.kind == "thinking":
            yield facts.Thinking(part.value)
        else:
            yield facts.Into(key, voice="" if part.role == "assistant" else part.role)
            yield facts.Text(part.value if part.kind in ("text", "system") else f"[{part.name or part.kind}]")


DIALECT = Dialect(
    "agent-log",
    lambda name, value: value.get("logged") == "start",
    LogReader,
    read_request,
    rank=-2,
    provider="agent-log",
    operation="chat",
    is_log=True,
    has_json_arguments=False,
)
