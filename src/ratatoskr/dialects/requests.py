"""The reading of requests that dialects share."""

import re

from ratatoskr.dialects.facts import Message, Tool, ToolResult
from ratatoskr.dialects.fields import first_text, objects
from ratatoskr.jsontext import Json, JsonObject, as_object, as_text

# These say what a request is, so its body's shape is not asked. The last few are no conversation at all.
_TELLING_PATH = re.compile(
    r"(/completions|/responses|/v1/messages|[gG]enerateContent|/count_tokens|/input_tokens|:countTokens|/embeddings)/?$"
)
_STAND_INS = {"image_url": "image", "input_image": "image", "input_audio": "audio", "input_file": "file"}


def path_tells(path: str) -> bool:
    return bool(_TELLING_PATH.search(path))


def path_ends(path: str, *ends: str) -> bool:
    return path.rstrip("/").endswith(ends)


def stream_flag(body: JsonObject, default: bool | None = None) -> bool | None:
    stream = body.get("stream")
    return stream if isinstance(stream, bool) else default


def content_text(content: Json) -> str:
    """A string, or a list of typed parts with a stand-in for each that is not text."""
    if not isinstance(content, list):
        return as_text(content)
    return lines(*(part if isinstance(part, str) else _part_text(as_object(part)) for part in content))


def _part_text(part: JsonObject) -> str:
    kind = as_text(part.get("type"))
    if "thinking" in kind or "reasoning" in kind:
        return ""
    if kind.endswith("tool_use"):
        return call_stand_in(part.get("name"))
    if "text" in part or "refusal" in part:
        return first_text(part, "text", "refusal")
    return f"[{_STAND_INS.get(kind, kind)}]" if kind else ""


def call_stand_in(name: Json) -> str:
    return f"[call {as_text(name)}]"


def lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def result_message(call_id: Json, content: Json, *, name: Json = "", failed: bool = False) -> Message:
    """A result that is only text parts is given as that text."""
    parts = objects(content)
    if parts and len(parts) == len(content) and all(part.get("type") in ("text", "input_text") for part in parts):
        content = content_text(parts)
    return Message("tool", as_text(content), ToolResult(as_text(call_id), content, failed, as_text(name)))


def read_tools(tools: Json) -> list[Tool]:
    """Tools as any API declares them. A vendor's own tool often has only a type."""
    return [_tool(as_object(tool.get("function") or tool.get("custom")) or tool) for tool in objects(tools)]


def _tool(tool: JsonObject) -> Tool:
    keys = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema", "format")
    schema = next((tool[key] for key in keys if key in tool), None)
    return Tool(first_text(tool, "name", "server_label", "type"), as_text(tool.get("description")), schema)


def read_chat_messages(messages: Json) -> tuple[list[Message], str]:
    """The conversation and the system prompt, from OpenAI's shape of message or a near copy of it."""
    read: list[Message] = []
    system: list[str] = []
    for message in objects(messages):
        role, content = message.get("role"), message.get("content")
        if role in ("system", "developer"):
            system.append(content_text(content))
        elif role in ("tool", "function"):
            call_id, name = first_text(message, "tool_call_id", "toolCallId"), first_text(message, "tool_name", "name")
            error = message.get("error")
            read.append(result_message(call_id, content or error or content, name=name, failed=bool(error)))
        elif role == "assistant":
            calls = read_tools(message.get("tool_calls") or message.get("toolCalls") or [message.get("function_call")])
            read.append(Message("assistant", lines(content_text(content), *(call_stand_in(c.name) for c in calls))))
        elif role not in ("reasoning", "activity"):
            read.append(Message("user", lines(content_text(content), "[image]" if message.get("images") else "")))
    return read, "\n\n".join(system)
