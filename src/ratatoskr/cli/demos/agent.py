"""A lead agent with two sub-agents, and a bug: it trims the white space from all that the model says."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

import httpx

from ratatoskr.cli.demos.model import DIALECT, PATH
from ratatoskr.client.transport import open_client, tls_context
from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.core.wire.body import BodyParser
from ratatoskr.recording.writer import Writer

_Tool: TypeAlias = Callable[..., Awaitable[str]]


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
