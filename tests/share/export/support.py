"""What the tests of the export formats share."""

from typer.testing import CliRunner

from ratatoskr.cli import build_app
from tests.support import chat, chat_reply, exchange, sse

HOSTILE = (
    "</script><img src=x onerror=alert(1)> ``` `a` [x](http://example.com) @someone $(touch pwned) `touch pwned` "
    "'\" %s \\n ${HOME} !! \x1b[31m \u202e \u2028 \x85 é 🌳"
)
JSON = ("Content-Type", "application/json")


def command(*arguments):
    """Run a command in this process. A RatatoskrError is raised, not printed."""
    return CliRunner().invoke(build_app(arguments[0]), list(map(str, arguments)), catch_exceptions=False)


def asking(*messages, **more):
    return {"model": "elm", "stream": True, "messages": list(messages), **more}


def user(text):
    return {"role": "user", "content": text}


def tool_conversation(text="It is 4 degrees."):
    """Turn 0 calls a tool. Turn 1 starts at 1 s, with the result, and answers."""
    call = {"index": 0, "id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city":'}}
    usage = {"object": "chat.completion.chunk", "choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 4}}
    first = [
        chat(role="assistant", tool_calls=[call]),
        chat(tool_calls=[{"index": 0, "function": {"arguments": '"Oslo"}'}}]),
        chat("tool_calls"),
        sse(usage),
        sse("[DONE]"),
    ]
    called = {
        "role": "assistant",
        "tool_calls": [{**call, "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}],
    }
    result = {"role": "tool", "tool_call_id": "call_1", "content": "4 C"}
    headers = [JSON, ("Authorization", "Bearer [masked-1]")]
    question, tools = user("Weather in Oslo?"), [{"type": "function", "function": {"name": "weather"}}]
    return [
        *exchange(first, body=asking(question, tools=tools, temperature=0, max_tokens=50), headers=headers),
        *exchange(
            chat_reply(text[:5], text[5:]),
            stream=1,
            start=1_000_000,
            body=asking(question, called, result, tools=tools),
            headers=headers,
        ),
    ]
