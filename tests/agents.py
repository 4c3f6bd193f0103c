"""A faithful client and its model in every dialect that speaks, for tests of whole runs."""

import copy
import json
from itertools import count

from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.facts import End, Text, Thinking, ToolArguments, ToolEnd, ToolStart, Usage
from ratatoskr.dialects.requests import NOT_RUN
from tests.support import exchange, sse

SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}}
# Each dialect's path, the key of its history, and how it takes a system prompt and tools.
_SHAPES = {
    "openai-chat": ("/v1/chat/completions", "messages"),
    "ollama": ("/api/chat", "messages"),
    "anthropic": ("/v1/messages", "messages"),
    "openai-responses": ("/v1/responses", "input"),
    "gemini": ("/v1beta/models/elm:streamGenerateContent", "contents"),
}
RESENDING = list(_SHAPES)


class Agent:
    """Change `history`, `system`, `tools` or `extra` between turns to do what an application might."""

    def __init__(self, dialect="openai-chat", system="Be brief.", tools=("look",), host="127.0.0.1:8000"):
        self.dialect, self.system, self.tools, self.host = DIALECTS[dialect], system, list(tools), host
        self.history, self.extra = [], {}
        self.turns = []  # the keyword arguments of `exchange` for each
        self._ids = count(1)

    def say(self, text):
        self.history.append(self.dialect.history.user_message(text))
        return self

    def reply(self, text="", *, thinking="", calls=(), result="fine", usage=(10, 5)):
        """Send the history and take the reply into it. `calls` are names and inputs, which all get `result`."""
        facts = [Thinking(thinking)] if thinking else []
        facts += [Text(text[at : at + 4]) for at in range(0, len(text), 4)]
        for name, given in calls:
            key = f"call_{next(self._ids)}"
            facts += [ToolStart(key, key, name), ToolArguments(key, json.dumps({"input": given})), ToolEnd(key)]
        writer = self.dialect.speaker(self.body())
        frames = [frame for fact in (*facts, Usage(*usage), End()) for frame in writer.say(fact)]
        is_lines = "ndjson" in writer.content_type
        chunks = [json.dumps(f.data).encode() + b"\n" if is_lines else sse(f.data, f.name or None) for f in frames]
        self._sent(chunks, content_type=writer.content_type)
        added = self.dialect.history.reply_messages([frame.data for frame in frames if isinstance(frame.data, dict)])
        added = json.dumps(added).replace(json.dumps({"error": NOT_RUN}), json.dumps({"output": NOT_RUN}))
        self.history += json.loads(
            added.replace(json.dumps(NOT_RUN), json.dumps(result)).replace(', "is_error": true', "")
        )
        return self

    def refuse(self, status=400, message="No."):
        self._sent(
            [json.dumps({"error": {"message": message}}).encode()], status=status, content_type="application/json"
        )
        return self

    def body(self):
        name, key = self.dialect.name, _SHAPES[self.dialect.name][1]
        declared = [{"name": tool, "parameters": SCHEMA} for tool in self.tools]
        body = {"model": "elm", "stream": True, key: self.history}
        if name == "anthropic":
            body |= {"system": self.system, "tools": [{"name": tool, "input_schema": SCHEMA} for tool in self.tools]}
        elif name == "openai-responses":
            body |= {"instructions": self.system, "tools": [{"type": "function", **each} for each in declared]}
        elif name == "gemini":
            system = {"parts": [{"text": self.system}]}
            body = {key: self.history, "systemInstruction": system, "tools": [{"functionDeclarations": declared}]}
        else:
            body[key] = [{"role": "system", "content": self.system}, *self.history]
            body["tools"] = [{"type": "function", "function": each} for each in declared]
        return copy.deepcopy(body | self.extra)

    def _sent(self, chunks, **options):
        url = f"http://{self.host}{_SHAPES[self.dialect.name][0]}"
        self.turns.append({"chunks": chunks, "url": url, "body": self.body(), **options})


def one_by_one(*turns):
    """The records of these turns, or of these agents' turns, each over before the next begins."""
    flat = [turn for each in turns for turn in (each.turns if isinstance(each, Agent) else [each])]
    return [record for n, turn in enumerate(flat) for record in exchange(**turn, stream=n, start=n * 1_000_000)]


def delegating(model="elm"):
    """The turns of a lead agent that hands one question to a sub-agent: the lead's, the sub-agent's, the lead's."""
    question = "When is low tide at Gull Point on Saturday?"
    lead, helper = Agent(tools=["ask"]), Agent(system="You read tide tables.")
    lead.extra = helper.extra = {"model": model}
    lead.say("Plan my trip.").reply(calls=[("ask", question)], result="At noon.", usage=(1000, 100))
    helper.say(question).reply("At noon.", thinking="Let me look.", usage=(500, 50))
    lead.reply("Go at noon.", usage=(1200, 20))
    return [lead.turns[0], *helper.turns, lead.turns[1]]


LONG_THINKING = " ".join(f"Tide {n} is low." for n in range(400)) + " \n"


def altering_its_thinking(host="127.0.0.1:8000"):
    """An agent that changes one word of a long thinking block and trims its end, and is refused for that."""
    agent = Agent("anthropic", host=host).say("When?").reply(thinking=LONG_THINKING, calls=[("look", "tide")])
    agent.history[1]["content"][0]["thinking"] = LONG_THINKING.replace("200 is low", "200 is high").strip()
    return agent.refuse(message="messages.1.content.0: Invalid `signature` in `thinking` block")
