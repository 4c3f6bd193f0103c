"""Read the Model Context Protocol, over HTTP or stdio. One JSON-RPC request and its reply are a turn."""

import base64
import math
import re
from collections.abc import Iterable, Iterator

from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object, as_text, display, loads_or
from ratatoskr.core.pointer import leaves, lookup
from ratatoskr.core.records import Headers, header_value
from ratatoskr.core.wire.items import Item
from ratatoskr.dialects import facts, jsonrpc
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import Element, ParsedRequest, section
from ratatoskr.dialects.facts import End, Fact, Finding, Phase, Text, ToolResult
from ratatoskr.dialects.fields import error_in, objects, text_facts, whole_call
from ratatoskr.dialects.grammar import quoted, require, unknown_event
from ratatoskr.dialects.reader import EventRun, LastRead, ReplyReader
from ratatoskr.dialects.requests import content_text, read_tools
from ratatoskr.dialects.vendors import session_of

_ARGUMENT_HEADER = "mcp-param-"
# Clients validate a result by the method that was called, and each block of content by its type.
_REQUIRED = {
    "initialize": "protocolVersion capabilities{} serverInfo.name serverInfo.version",
    "tools/list": "tools[]",
    "tools/call": "content[]",
    "resources/list": "resources[]",
    "resources/templates/list": "resourceTemplates[]",
    "resources/read": "contents[]",
    "prompts/list": "prompts[]",
    "prompts/get": "messages[]",
}
_REQUIRED_IN_BLOCK = {
    "text": "text",
    "image": "data mimeType",
    "audio": "data mimeType",
    "resource": "resource.uri",
    "resource_link": "uri name",
}

_METHODS = ("initialize", "ping", "tasks/list", "tasks/result")
_FAMILIES = (
    *("tools/", "resources/", "prompts/", "notifications/", "completion/", "logging/"),
    *("sampling/", "elicitation/", "roots/", "server/", "subscriptions/"),
)
_RESULT_LISTS = ("content", "tools", "resources", "resourceTemplates", "prompts", "contents", "messages")
_RESULT_KEYS = ("serverInfo", "supportedVersions", "completion", "resultType", "structuredContent")
_OPTIONAL_LISTS = ("prompts/list", "resources/list", "resources/templates/list")  # which clients ask of every server
_METHOD_NOT_FOUND = -32601
_CALL = "call"


def check_result(method: str, result: JsonObject) -> Iterator[Finding]:
    if result.get("resultType", "complete") == "complete" and "task" not in result:
        yield from require(f"the result of {method}", result, _REQUIRED.get(method, ""))
    for block in as_list(result.get("content")):
        kind = as_text(as_object(block).get("type"))
        if kind and kind not in _REQUIRED_IN_BLOCK:
            yield Finding("unexpected-shape", f"clients know no content of type {quoted(kind)}")
        yield from require("a block of content", block, _REQUIRED_IN_BLOCK.get(kind, "type"))
    for tool in objects(result.get("tools")):
        yield from require(f"the tool {quoted(tool.get('name'))}", tool, "name inputSchema{} inputSchema.type")


def _is_own_method(value: JsonObject) -> bool:
    method = as_text(value.get("method"))
    if method.startswith("tasks/") and "taskId" in as_object(value.get("params")):  # A2A's take an `id`
        return True
    return method in _METHODS or method.startswith(_FAMILIES)


def detects(name: str, value: JsonObject) -> bool:
    if not jsonrpc.is_rpc(value):
        return False
    if "method" in value:
        return _is_own_method(value)
    result = value.get("result")
    if not isinstance(result, dict):  # an error names no protocol, and most that stream are this one's
        return "code" in as_object(value.get("error"))
    has_list = any(isinstance(result.get(key), list) for key in _RESULT_LISTS)
    task = as_object(result.get("task")) or result
    is_task = "taskId" in task and isinstance(task.get("status"), str)
    return has_list or is_task or not result.keys() - {"_meta"} or any(key in result for key in _RESULT_KEYS)


class McpReader(ReplyReader):
    varying = re.compile("/params/(progress|total|message|data)")

    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._has_begun = self._has_call = self._is_answered = self._has_progress = self._has_log = False
        self._answered_id: Json = None
        self._is_inbox = self._has_relayed = self._is_subscribed = False
        self._progress = -math.inf

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        if self._is_inbox and name in ("", "message") and jsonrpc.is_response(value) and value.get("id") is not None:
            self._has_relayed = True
            return [facts.Relayed(display(value["id"]), value)]
        return self._message(name, value)

    def document(self, value: JsonObject) -> Iterable[Fact]:
        return self._message("", value)

    def _message(self, name: str, value: JsonObject) -> Iterator[Fact]:
        yield from self._begin()
        if name not in ("", "message", "error") and jsonrpc.is_rpc(value):
            yield Finding("event-name-mismatch", f'the event is named {quoted(name)}; clients read only "message"')
        if "method" in value:
            yield from self._from_server(as_text(value["method"]), as_object(value.get("params")), "id" in value)
        elif jsonrpc.is_response(value):
            yield from self._response(value)
        else:
            yield unknown_event(value.get("type"))
            return
        if not jsonrpc.is_rpc(value):
            yield Finding("unexpected-shape", 'the message lacks "jsonrpc": "2.0"')

    def not_an_object(self, item: Item, findings: list[Fact]) -> Iterable[Fact]:
        if item.name == "endpoint":  # the older HTTP+SSE transport says where to post
            self._is_inbox = True
            return [facts.RepliesHere(item.text.strip())]
        batch = objects(loads_or(item.data))  # legal in revision 2025-03-26
        return [fact for message in batch for fact in self.event(item.name, message)] or super().not_an_object(
            item, findings
        )

    def documents_in(self, body: Json) -> list[JsonObject]:
        return objects(as_list(body) or [body])

    def read_document(self, body: Json) -> list[Fact]:
        is_unasked_batch = isinstance(body, list) and self.request
        faults = [Finding("unexpected-shape", "one request is answered with a list")] if is_unasked_batch else []
        return [*faults, *super().read_document(body)]

    def ending(self, clean: bool) -> Iterable[Fact]:
        yield from self._begin()
        if self._is_answered or self._is_subscribed:
            return
        # With no request to look at, this may be the stream that a client keeps open for notifications.
        is_awaited = (
            "id" in self.request.parameters if self.request else self._has_progress or (self._has_log and clean)
        )
        if is_awaited and not (self._is_inbox and self.request is None and self._has_relayed):
            yield jsonrpc.no_response(self.request)
        elif clean:
            yield End()

    def starts_run(self, last: LastRead) -> bool:
        is_news = last.value.get("method") in ("notifications/progress", "notifications/message")
        return (
            is_news
            and isinstance(last.value.get("params"), dict)
            and all(isinstance(fact, Phase) for fact in last.facts)
        )

    def take_run(self, last: LastRead, run: EventRun) -> bool:
        if last.facts:
            versions = run.versions(last.value["params"], "/params")
            steps: list[Json] = [self._progress, *(version.get("progress") for version in versions)]
            if self.request and not (all(type(step) in (int, float) for step in steps) and steps == sorted(steps)):
                return False
            self._progress, run.phases = steps[-1] if self.request else self._progress, list(map(_progress, versions))
        return True

    def _begin(self) -> list[Fact]:
        """Return the facts of the request's tool call, the first time that this is asked. No event names the call."""
        had_begun, self._has_begun = self._has_begun, True
        request = self.request.parameters if self.request else {}
        if had_begun or request.get("method") != "tools/call":
            return []
        self._has_call, params = True, as_object(request.get("params"))
        return whole_call(_CALL, display(request.get("id", "")), as_text(params.get("name")), params.get("arguments"))

    def _from_server(self, method: str, params: JsonObject, is_request: bool) -> Iterator[Fact]:
        if method == "notifications/progress":
            self._has_progress = True
            if self._is_answered and self.request:
                yield Finding("content-after-finish", "progress was reported after the response")
            yield from self._check_progress(params, self.request.parameters) if self.request else ()
            yield Phase(_progress(params))
        elif method == "notifications/message":
            self._has_log = True
        elif method == "notifications/subscriptions/acknowledged":  # no response is owed, and any silence is normal
            self._is_subscribed = True
            yield End()
        elif is_request and method != "ping":  # the server waits for the client's answer
            yield Phase(method)

    def _check_progress(self, params: JsonObject, request: JsonObject) -> Iterator[Fact]:
        asked, given = lookup(request, "/params/_meta/progressToken"), params.get("progressToken")
        if asked is not None and given != asked:
            yield Finding("bad-progress", f"the request's token is {quoted(asked)}, but this one is {quoted(given)}")
        if faults := require("the notification", params, "progress#"):
            yield from faults
            return
        before, self._progress = self._progress, params["progress"]
        if self._progress < before:
            yield Finding("bad-progress", f"progress falls from {before} to {self._progress}")

    def _response(self, value: JsonObject) -> Iterator[Fact]:
        if self.request and self.request.is_probe and error_in(value):
            self._is_answered = True
            yield from (facts.Finish(facts.DECLINED), End())
            return
        is_optional = self.request and self.request.parameters.get("method") in _OPTIONAL_LISTS
        if is_optional and lookup(value, "/error/code") == _METHOD_NOT_FOUND:
            self._is_answered = True
            yield from (facts.Finish("not offered"), End())
            return
        if self._is_answered and value.get("id") == self._answered_id:
            yield Finding("content-after-finish", f"a second response came for id {quoted(self._answered_id)}")
        yield from jsonrpc.check_response(value, self.request)
        self._is_answered, self._answered_id = True, value.get("id")
        if error := error_in(value):
            yield from require("the response", value, "error.code# error.message")
            yield from [ToolResult(_CALL, error.message, failed=True)] if self._has_call else ()
            yield error
        else:
            method = as_text(self.request.parameters.get("method")) if self.request else ""
            yield from require("the response", value, "result{}") or check_result(method, value["result"])
            yield from self._result(as_object(value.get("result")))
        yield End()

    def _result(self, result: JsonObject) -> Iterator[Fact]:
        blocks = objects(result.get("content"))
        if isinstance(result.get("tools"), list):
            yield facts.Inventory(read_tools(result["tools"]))
        if result.get("resultType") == "input_required":
            yield facts.Finish("input_required")
            return
        # A tool's own failure is an answer for the model to read, and so no error of the turn.
        failed = result.get("isError") is True
        if self._has_call:
            structured, text = result.get("structuredContent"), content_text(blocks)
            is_wrapped = structured == {"result": text}  # as the Python SDK sends a plain string
            yield ToolResult(_CALL, text if is_wrapped else structured or text or result, failed, structured=structured)
        for block in blocks:
            if block.get("type") == "text":
                yield from text_facts(Text, block.get("text"))
            elif block.get("type") == "resource_link":
                yield facts.Citation(as_text(block.get("uri")), as_text(block.get("title") or block.get("name")), block)
        if failed:
            yield facts.Finish("isError")


def _progress(params: JsonObject) -> str:
    if message := as_text(params.get("message")):
        return message
    steps = " of ".join(display(params[key]) for key in ("progress", "total") if params.get(key) is not None)
    return f"progress {steps}".strip()


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    """Whether the reply streams is the server's choice."""
    if not jsonrpc.is_rpc(body) or not (_is_own_method(body) or jsonrpc.is_response(body)):
        return None
    sections = [section("/params", as_object(body.get("params")), _call)] if body.get("method") == "tools/call" else []
    parameters = jsonrpc.parameters_of(body) if "method" in body else {"response": body}
    request = ParsedRequest(sections, parameters, history="none", opens_session=body.get("method") == "initialize")
    request.is_probe = body.get("method") == "server/discover"  # an older server refuses it, and is sent `initialize`
    request.call_id = display(body["id"]) if "method" in body and "id" in body else ""
    request.cancels = (
        display(lookup(body, "/params/requestId")) if body.get("method") == "notifications/cancelled" else ""
    )
    return request


def _call(params: JsonObject) -> list[Element]:
    return [Element("", "call", "user", params.get("arguments"), name=as_text(params.get("name")))]


def span(request: ParsedRequest, headers: Headers) -> tuple[str, JsonObject]:
    method, params = (
        as_text(request.parameters.get("method")) or "response",
        as_object(request.parameters.get("params")),
    )
    target, is_call = as_text(params.get("name")), method == "tools/call"
    return f"{method} {target}".strip(), {
        "mcp.method.name": method,
        "mcp.session.id": session_of(headers) or None,
        "mcp.protocol.version": header_value(headers, "mcp-protocol-version") or None,
        "mcp.resource.uri": as_text(params.get("uri")) or None,
        "jsonrpc.request.id": display(request.parameters["id"]) if "id" in request.parameters else None,
        "gen_ai.operation.name": "execute_tool" if is_call else None,
        "gen_ai.tool.name" if is_call else "gen_ai.prompt.name": target or None,
    }


def headers_for_edit(headers: Headers, old: JsonObject, new: JsonObject) -> Headers:
    """Keep each header that repeats a part of the body true, because a server refuses a request where they differ."""
    pointers = {
        "mcp-method": "/method",
        "mcp-name": "/params/uri" if new.get("method") == "resources/read" else "/params/name",
        "mcp-protocol-version": "/params/_meta/io.modelcontextprotocol~1protocolVersion",
    }
    edited = []
    for name, value in headers:
        is_an_argument = name.lower().startswith(_ARGUMENT_HEADER)
        pointer = _argument_behind(name, value, old) if is_an_argument else pointers.get(name.lower())
        if pointer is None or lookup(old, pointer) == lookup(new, pointer):
            edited.append((name, value))
        elif (changed := lookup(new, pointer)) is not None:
            edited.append((name, _as_header(changed)))
    return edited


def _argument_behind(name: str, value: str, body: JsonObject) -> str | None:
    """The tool's schema says which argument a header repeats. The request does not, so it is found by its value."""
    arguments = leaves(lookup(body, "/params/arguments"))
    found = [f"/params/arguments{pointer}" for pointer, argument in arguments if _as_header(argument) == value]
    own_name = name.lower().removeprefix(_ARGUMENT_HEADER).replace("-", "")
    return max(found, key=lambda pointer: pointer.lower().replace("_", "").endswith(f"/{own_name}"), default=None)


def _as_header(value: Json) -> str:
    text = display(value)
    is_plain = text.isascii() and text.isprintable() and text == text.strip()
    if is_plain and not text.startswith("=?base64?"):
        return text
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="


DIALECT = Dialect(
    "mcp",
    detects,
    McpReader,
    read_request,
    shows_events=True,
    may_not_stream=True,
    rank=-1,
    own_event="endpoint",
    span=span,
    headers_for_edit=headers_for_edit,
    socket_turns=lambda value: jsonrpc.RpcTurns() if jsonrpc.is_rpc(value) else None,
)
