"""What an MCP client demands of a result."""

from collections.abc import Iterator

from ratatoskr.core.jsontext import JsonObject, as_list, as_object, as_text
from ratatoskr.dialects.facts import Finding
from ratatoskr.dialects.fields import objects
from ratatoskr.dialects.grammar import quoted
from ratatoskr.dialects.required import require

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
