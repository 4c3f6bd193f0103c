import json
import os

import pytest

from ratatoskr.dialects.profiles.registry import builtin_profile
from tests.client.peer import said, talk

pytestmark = pytest.mark.real

MCP = """
version = 1
dialect = "mcp"

[headers]
Accept = "application/json, text/event-stream"
Mcp-Session-Id = "{session}"
MCP-Protocol-Version = "2025-11-25"

[session]
route = "POST /mcp"
keep = { session = "header:mcp-session-id" }

[session.body]
jsonrpc = "2.0"
id = 0
method = "initialize"
params = { protocolVersion = "2025-11-25", capabilities = {}, clientInfo = { name = "ratatoskr", version = "0" } }

[turn]
route = "POST /mcp"

[turn.body]
jsonrpc = "2.0"
id = "{uuid}"
method = "tools/call"
params = { name = "{prompt}", arguments = { n = 4, drop_at = DROP }, _meta = { progressToken = "p" } }

[resume]
route = "GET /mcp"
"""


def url_from(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


@pytest.mark.parametrize(("drop_at", "cut_after"), [(2, None), (0, 1)], ids=["server-drops", "network-cuts"])
def test_resume_against_the_mcp_sdk(tmp_path, drop_at, cut_after):
    profile = MCP.replace("DROP", str(drop_at))
    seen = talk(tmp_path, url_from("RATATOSKR_MCP"), profile, lambda talking: talking.say("count", cut_after=cut_after))
    (turn,) = seen.turns
    body = b"".join(seen.bodies[stream] for stream in turn.streams)
    messages = [json.loads(line[5:]) for line in body.splitlines() if line.startswith(b"data: {")]
    assert [message["params"]["progress"] for message in messages[:-1]] == [1, 2, 3, 4]
    assert messages[-1]["result"]["content"][0]["text"] == "counted 4"
    assert (turn.status, len(turn.streams), seen.result.events) == ("done", 2, 5)


@pytest.mark.parametrize(
    ("variable", "name", "limit"),
    [
        ("RATATOSKR_LLAMA", "openai-chat", "max_tokens = 16"),
        ("RATATOSKR_LLAMA", "openai-responses", "max_output_tokens = 16"),
        ("RATATOSKR_LLAMA", "anthropic", "max_tokens = 16"),
        ("RATATOSKR_OLLAMA", "ollama", "think = false\noptions = { num_predict = 16 }"),
        ("RATATOSKR_OLLAMA", "openai-chat", 'reasoning_effort = "none"\nmax_tokens = 16'),
    ],
)
def test_three_turns_with_a_cancel(tmp_path, variable, name, limit):
    async def script(talking):
        await talking.say("What is the capital of Norway?")
        await talking.say("Tell me a long story about it.", cancel_after=8)
        await talking.say("What is the capital of Sweden?")

    profile = f"{builtin_profile(name).source.replace('max_tokens = 4096', '')}{limit}\n"
    seen = talk(tmp_path, url_from(variable), profile, script)
    assert [turn.status for turn in seen.turns] == ["done", "cancelled", "done"]
    assert all(turn.text for turn in seen.turns)
    assert said(seen, "history") == []
