"""The agent demo: a lead agent with two sub-agents, and the scripted model that they talk to.

The agent has a bug: it trims the white space from all that the model says. Like the real API, the model refuses
thinking that comes back altered.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TypeAlias

import httpx

from ratatoskr.client.transport import open_client, tls_context
from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.core.wire.beats import Beat, Pause, ReplyHead, Write, whole
from ratatoskr.core.wire.body import SSE_TYPE, BodyParser
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import End, Fact, Text, Thinking, ToolArguments, ToolEnd, ToolStart, Usage
from ratatoskr.recording.writer import Writer
from ratatoskr.server.stub.replies import Reply, WaitingReply
from ratatoskr.server.stub.scripted import sse_event

_Tool: TypeAlias = Callable[..., Awaitable[str]]

DIALECT: Dialect = DIALECTS["anthropic"]
PATH = "/v1/messages"

_PLAN = "The eagle and the dragon each know half of this. I can ask both at once.\n\n"
_QUESTIONS = {
    "ask_the_eagle": "What is the wind doing at the top of the tree today?",
    "ask_the_dragon": "How sound are the roots of the tree at the moment?",
}


class ScriptedModel(WaitingReply):
    kind = "script"
    route = f"POST {PATH}"
    is_reusable = True

    def is_on_route(self, request: ReceivedRequest) -> bool:
        return (request.method, request.path) == ("POST", PATH)

    def take(self, request: ReceivedRequest) -> Reply:
        ask = DIALECT.read_request(PATH, jsontext.as_object(request.json)) or ParsedRequest()
        for element in ask.elements:
            if element.kind == "thinking" and element.value != _PLAN:
                place = element.pointer[1:].replace("/", ".")
                error = {
                    "type": "invalid_request_error",
                    "message": f"{place}: Invalid `signature` in `thinking` block",
                }
                return Reply("", whole(400, jsontext.dumps({"type": "error", "error": error}).encode()))
        return Reply("", _beats(request, list(_facts(ask))))


def _facts(ask: ParsedRequest) -> Iterator[Fact]:
    results = [jsontext.display(element.value) for element in ask.elements if element.kind == "result"]
    if results:
        yield from (Text(f"{word} ") for word in " ".join(results).split())
        return
    if is_lead := len(ask.tools) > 1:
        yield from (Thinking(_PLAN[at : at + 9]) for at in range(0, len(_PLAN), 9))
    for tool in ask.tools:
        arguments = jsontext.dumps({"question": _QUESTIONS.get(tool.name, "")} if is_lead else {})
        yield ToolStart(tool.name, name=tool.name)
        yield from (ToolArguments(tool.name, arguments[at : at + 12]) for at in range(0, len(arguments), 12))
        yield ToolEnd(tool.name)


def _beats(request: ReceivedRequest, facts: list[Fact]) -> Iterator[Beat]:
    assert DIALECT.speaker
    writer = DIALECT.speaker(request.json)
    yield from (ReplyHead(200, [("Content-Type", SSE_TYPE)]), Pause(0.15))
    for fact in [*facts, Usage(len(request.body) // 4, 3 * len(facts)), End()]:
        yield from (Write(sse_event(jsontext.dumps(frame.data), frame.name)) for frame in writer.say(fact))
        yield Pause(0.015)


async def run_agent(url: str, writer: Writer) -> None:
    address = httpx.URL(url + PATH)
    async with open_client(address, writer, tls_context(address), None) as client:

        async def agent(system: str, tools: dict[str, _Tool], question: str) -> str:
            messages: list[Json] = [{"role": "user", "content": question}]
            offered = [{"name": name, "input_schema": {"type": "object"}} for name in tools]
            body = {
                "model": "claude-sonnet-4-5",
                "max_tokens": 2000,
                "stream": True,
                "system": system,
                "tools": offered,
            }
            while (response := await client.post(address, json=body | {"messages": messages})).is_success:
                said = DIALECT.reply_messages(BodyParser(response.headers["content-type"]).feed(response.content))[0]
                blocks = list(map(_trimmed, said["content"]))
                if not (calls := [block for block in blocks if block["type"] == "tool_use"]):
                    return jsontext.as_text(blocks[-1]["text"])
                results = await asyncio.gather(*(_result(call, tools[call["name"]]) for call in calls))
                messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
            return ""

        eagle = partial(agent, "You are the eagle.", {"look": partial(_slowly, 0.3, "A light wind from the west.")})
        dragon = partial(agent, "You are the dragon.", {"gnaw": partial(_slowly, 0.6, "The roots will hold.")})
        await agent("You carry news.", {"ask_the_eagle": eagle, "ask_the_dragon": dragon}, "Is it safe to climb today?")


def _trimmed(block: JsonObject) -> JsonObject:
    return {key: value.strip() if isinstance(value, str) else value for key, value in block.items()}


async def _result(call: JsonObject, tool: _Tool) -> JsonObject:
    return {"type": "tool_result", "tool_use_id": call["id"], "content": await tool(**call["input"])}


async def _slowly(seconds: float, result: str) -> str:
    await asyncio.sleep(seconds)
    return result
