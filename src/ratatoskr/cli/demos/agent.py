"""A small agent with one bug. It asks two sub-agents whether it is safe to climb the world tree.

Its model is scripted, so it needs no key and no network. Start the model in another terminal, and leave it running:

    ratatoskr demo --agent --serve

Then, in this folder:

    ratatoskr run -- python agent.py
    ratatoskr check last
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any
from urllib.request import Request, urlopen

MODEL_URL = os.environ.get("DEMO_LLM_URL", "http://127.0.0.1:8485")


def measure_wind(question: str) -> str:
    """Measure the wind at the top of the tree."""
    return "The wind is light, and comes from the west."


def inspect_roots(question: str) -> str:
    """Find out how strong the roots are."""
    return "The roots will hold."


def ask_the_eagle(question: str) -> str:
    """Ask the eagle, who knows about the weather."""
    return run_agent("You are the eagle who sits at the top of the tree.", [measure_wind], question)


def ask_the_dragon(question: str) -> str:
    """Ask the dragon, who knows about the roots."""
    return run_agent("You are the dragon who lives under the tree.", [inspect_roots], question)


def run_agent(system: str, tools: list[Callable[[str], str]], question: str) -> str:
    """Ask the model, run each tool that it calls, and go round again until it answers."""
    tools_by_name = {tool.__name__: tool for tool in tools}
    messages: list[Any] = [{"role": "user", "content": question}]
    while True:
        with urlopen(make_request(system, tools, messages[-3:])) as response:
            reply = json.load(response)["content"]
        calls = [block for block in reply if block["type"] == "tool_use"]
        if not calls:
            return str(reply[-1]["text"])
        results = []
        for call in calls:
            result = tools_by_name[call["name"]](call["input"]["question"])
            results.append({"type": "tool_result", "tool_use_id": call["id"], "content": result})
        messages.append({"role": "assistant", "content": reply})
        messages.append({"role": "user", "content": results})


def make_request(system: str, tools: list[Callable[[str], str]], messages: list[Any]) -> Request:
    """Build a request in the format of Anthropic's Messages API."""
    schema = {"type": "object", "properties": {"question": {"type": "string"}}, "required": ["question"]}
    body = {
        "model": "claude-sonnet-4-5",
        "max_tokens": 1000,
        "system": system,
        "tools": [{"name": tool.__name__, "description": tool.__doc__, "input_schema": schema} for tool in tools],
        "messages": messages,
    }
    return Request(f"{MODEL_URL}/v1/messages", json.dumps(body).encode(), {"Content-Type": "application/json"})


if __name__ == "__main__":
    prompt = "You are a squirrel who carries news. Ask both of your neighbours before you answer."
    print(run_agent(prompt, [ask_the_eagle, ask_the_dragon], "Is it safe to climb today?"))
