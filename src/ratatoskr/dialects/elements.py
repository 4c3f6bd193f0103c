"""Describe what a request gives the model, as elements that mean the same in every API."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, takewhile
from typing import Literal, TypeAlias

from msgspec import Struct

from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.dialects.facts import Tool, ToolResult

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]
# The conversation so far is resent by the client or kept by the server. A protocol of separate calls has none.
HistoryHolder: TypeAlias = Literal["resent", "kept", "none"]
# A signature is what a server hands out to be sent back unread, and a reference stands for an item that it stores.
ElementKind: TypeAlias = Literal[
    "tool", "system", "text", "thinking", "signature", "call", "result", "media", "reference", "other"
]


class Element(Struct, gc=False):
    """A tool on offer, a piece of system text, or one part of a message."""

    pointer: str
    kind: ElementKind
    role: Role
    value: Json  # the text, the arguments, the result or the definition, without the API's wrapping
    id: str = ""  # of a call, of the call that a result answers, or of a stored item
    name: str = ""  # of the tool, or a word such as "image" for media and other parts
    failed: bool = False
    vendor: bool = False  # a tool that the model's vendor runs
    is_stored: bool = False  # a tool or system text among the messages, which a server keeps with them
    is_pending: bool = False  # a call or an interim result, whose final result may come in any later message
    ends_cache: bool = False  # the request asks for everything up to here to be cached


class Section(Struct, gc=False):
    """A field of a request, such as its tools or its messages.

    `read` gives the elements of one value, with pointers relative to it. It must be a plain function of that value,
    because what it said of a message is reused when the message is sent again.
    """

    pointer: str
    values: list[Json]
    read: Callable[[Json], Iterable[Element]]
    is_list: bool = True

    def pointer_of(self, index: int) -> str:
        return f"{self.pointer}/{index}" if self.is_list else self.pointer

    def elements_of(self, index: int) -> list[Element]:
        elements, base = list(self.read(self.values[index])), self.pointer_of(index)
        for element in elements:
            element.pointer = base + element.pointer
        return elements


def section(pointer: str, value: Json, read: Callable[[Json], Iterable[Element]]) -> Section:
    """Make a section of a field that may hold a list, one value or nothing."""
    if isinstance(value, list):
        return Section(pointer, value, read)
    return Section(pointer, [] if value is None else [value], read, is_list=False)


class Message(Struct):
    """A message as a person reads it. Each tool result is a message of its own, with the role `tool`."""

    role: Literal["user", "assistant", "tool"]
    text: str = ""  # with a stand-in such as [image] for what is not text
    result: ToolResult | None = None


class ParsedRequest(Struct):
    """What a dialect read from a request's body. Its sections are in the order in which the vendor caches them."""

    sections: list[Section] = []
    parameters: JsonObject = {}  # the rest of the body: model, temperature and so on
    stream: bool | None = None  # whether it asks for a stream, where the request says
    history: HistoryHolder = "resent"
    previous: str = ""  # the id of the reply that it continues
    session: str = ""  # the id of the conversation that it belongs to
    opens_session: bool = False
    call_id: str = ""  # of a remote procedure call that is owed a response
    cancels: str = ""  # the id of such a call
    called_by: str = ""  # the id of the tool call that started this conversation, where a log names it
    is_probe: bool = False  # it asks whether the server offers something, so a refusal is an answer

    @property
    def history_section(self) -> Section | None:
        """The section that holds the conversation, which is the last one that is not empty."""
        return next((part for part in reversed(self.sections) if part.values), None)

    def by_message(self) -> Iterator[list[Element]]:
        return (part.elements_of(index) for part in self.sections for index in range(len(part.values)))

    @property
    def elements(self) -> list[Element]:
        return [element for elements in self.by_message() for element in elements]

    @property
    def messages(self) -> list[Message]:
        return [message for elements in self.by_message() for message in messages_of(elements)]

    @property
    def system(self) -> str:
        texts = (
            _lines(element.value for element in elements if element.kind == "system") for elements in self.by_message()
        )
        return "\n\n".join(filter(None, texts))

    @property
    def tools(self) -> list[Tool]:
        preamble = takewhile(lambda element: element.role == "system", chain.from_iterable(self.by_message()))
        return [tool_of(element) for element in preamble if element.kind == "tool"]


def tool_of(element: Element) -> Tool:
    keys = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema", "format")
    definition = as_object(element.value)
    schema = next((definition[key] for key in keys if key in definition), None)
    return Tool(
        name=element.name,
        description=as_text(definition.get("description")),
        schema=schema,
        output_schema=definition.get("outputSchema"),
        is_read_only=_is_read_only(as_object(definition.get("annotations"))),
    )


def _is_read_only(annotations: JsonObject) -> bool | None:
    """MCP's default is that a tool may change things, but most servers just do not say. Only what is said counts."""
    if isinstance(hint := annotations.get("readOnlyHint"), bool):
        return hint
    return False if annotations.get("destructiveHint") is True else None


def messages_of(elements: list[Element]) -> list[Message]:
    """Return the elements of one of the API's messages, as a person reads them."""
    results = [
        Message("tool", as_text(element.value), ToolResult(element.id, element.value, element.failed, element.name))
        for element in elements
        if element.role == "tool"
    ]
    readable = [element for element in elements if element.role in ("user", "assistant") and _is_readable(element)]
    if not readable:
        return results
    text = _lines(map(_stand_in, readable))
    return (
        [Message("assistant", text), *results] if readable[0].role == "assistant" else [*results, Message("user", text)]
    )


def _is_readable(element: Element) -> bool:
    """A call that the client itself makes is shown with the reply, beside its result."""
    return element.kind in ("text", "media", "other") or (element.kind, element.role) == ("call", "assistant")


def _stand_in(element: Element) -> str:
    if element.kind == "text":
        return as_text(element.value)
    return f"[call {element.name}]" if element.kind == "call" else f"[{element.name}]" if element.name else ""


def _lines(texts: Iterable[Json]) -> str:
    return "\n".join(filter(None, map(as_text, texts)))
