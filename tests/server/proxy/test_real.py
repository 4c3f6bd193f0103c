"""The vendors' own clients against real servers, directly and through the proxy."""

import asyncio
import json
import os
import subprocess

import pytest

import ratatoskr

pytestmark = pytest.mark.real

MESSAGES = [{"role": "user", "content": "Name three trees."}]
TOKENS = 12


def server(name):
    return os.environ.get(f"RATATOSKR_{name}") or pytest.skip(f"RATATOSKR_{name} is not set")


def openai_chat(url):
    import openai

    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        options = {"model": "smol", "messages": MESSAGES, "max_tokens": TOKENS, "temperature": 0}
        choices = [chunk.choices[0] for chunk in client.chat.completions.create(stream=True, **options)]
    deltas = [choice.delta.model_dump() for choice in choices]
    return "".join((delta.get("reasoning") or "") + (delta["content"] or "") for delta in deltas), [
        choice.finish_reason for choice in choices
    ]


def openai_responses(url):
    import openai

    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        options = {"model": "smol", "input": MESSAGES, "max_output_tokens": TOKENS, "temperature": 0}
        events = list(client.responses.create(stream=True, **options))
    return "".join(event.delta for event in events if event.type.endswith(".delta")), [event.type for event in events]


def anthropic_messages(url):
    import anthropic

    with anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0) as client:
        options = {"model": "smol", "messages": MESSAGES, "max_tokens": TOKENS, "extra_body": {"temperature": 0}}
        with client.messages.stream(**options) as stream:
            message = stream.get_final_message()
    text = "".join(block.thinking if block.type == "thinking" else block.text for block in message.content)
    return text, [message.stop_reason, message.usage.output_tokens]


def ollama_chat(url):
    import ollama

    with ollama.Client(url) as client:
        parts = list(client.chat("smol", MESSAGES, stream=True, options={"num_predict": TOKENS, "temperature": 0}))
    text = "".join((part.message.thinking or "") + (part.message.content or "") for part in parts)
    return text, [part.done_reason for part in parts]


def curl(url):
    asked = {"model": "smol", "messages": MESSAGES, "max_tokens": TOKENS, "temperature": 0, "stream": True}
    command = ["curl", "-sSNi", f"{url}/v1/chat/completions", "--json", json.dumps(asked)]
    head, _, body = subprocess.run(command, capture_output=True, check=True).stdout.decode().partition("\r\n\r\n")
    choices = [json.loads(line[6:])["choices"] for line in body.split("\n") if line.startswith("data: {")]
    deltas = [choice["delta"] for each in choices for choice in each]
    text = "".join((delta.get("reasoning") or "") + (delta.get("content") or "") for delta in deltas)
    return text, [line for line in head.split("\r\n") if not line.startswith("Date:")]


@pytest.mark.parametrize(
    ("name", "ask"),
    [
        *(
            (name, ask)
            for name in ("LLAMA", "OLLAMA")
            for ask in (openai_chat, openai_responses, anthropic_messages, curl)
        ),
        ("OLLAMA", ollama_chat),
    ],
)
def test_a_client_gets_the_same_through_the_proxy_and_from_its_recording(name, ask):
    ask(server(name))  # a cached prompt changes the arithmetic, so both runs get one
    direct = ask(server(name))
    with ratatoskr.start_proxy(server(name)) as proxy:
        assert ask(proxy.url) == direct
    with ratatoskr.open_recording(proxy.path) as recording:
        (turn,) = recording.turns()
    assert direct[0]
    assert (turn.status, turn.thinking + turn.text) == ("done", direct[0])
    with ratatoskr.start_stub(proxy.path, speed=0) as stub:
        assert ask(stub.url) == direct


def test_the_mcp_client_resumes_as_one_turn():
    from mcp import ClientSession
    from mcp.client.streamable_http import streamable_http_client

    ticks = []

    async def on_progress(progress, total, message):
        ticks.append(progress)

    async def call(url):
        async with streamable_http_client(url) as streams, ClientSession(*streams[:2]) as session:
            await session.initialize()
            return await session.call_tool("count", {"n": 4, "drop_at": 2}, progress_callback=on_progress)

    origin, _, path = server("MCP").rpartition("/")
    with ratatoskr.start_proxy(origin) as proxy:
        result = asyncio.run(call(f"{proxy.url}/{path}"))
    assert (result.content[0].text, ticks) == ("counted 4", [1, 2, 3, 4])
    with ratatoskr.open_recording(proxy.path) as recording:
        (turn,) = [turn for turn in recording.turns() if len(turn.streams) > 1]
        assert (turn.dialect, turn.status, len(turn.streams)) == ("mcp", "done", 2)
        assert b"counted 4" in recording.body(turn.streams[1])
