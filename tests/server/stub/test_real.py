"""The vendors' own clients, and curl, against the stub."""

import json
import os
import socketserver
import subprocess
import sys
import threading

import pytest

from ratatoskr.api import start_proxy
from ratatoskr.server.stub.script import parse_script
from ratatoskr.server.stub.server import StubServer
from tests.support import run

MESSAGES = [{"role": "user", "content": "Name a tree."}]
CHAT = {"model": "smol", "messages": MESSAGES, "max_tokens": 8, "temperature": 0, "reasoning_effort": "none"}


# Each gives the text, the tool calls, and everything that the client was handed.
def openai_chat(url, stream):
    import openai

    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        if stream:
            with client.chat.completions.stream(**CHAT) as events:
                seen = [event.chunk.to_dict() for event in events if event.type == "chunk"]
                reply = events.current_completion_snapshot
        else:
            seen = (reply := client.chat.completions.create(**CHAT)).to_dict()
    message = reply.choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return message.content, calls, seen


def openai_responses(url, stream):
    import openai

    ask = {
        "model": "smol",
        "input": MESSAGES,
        "max_output_tokens": 16,
        "temperature": 0,
        "reasoning": {"effort": "none"},
    }
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        if stream:
            events = list(client.responses.create(**ask, stream=True))
            reply, seen = events[-1].response, [event.to_dict(warnings=False) for event in events]
        else:
            seen = (reply := client.responses.create(**ask)).to_dict(warnings=False)
    calls = [(item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"]
    return reply.output_text, calls, seen


def anthropic_messages(url, stream):
    import anthropic

    ask = {"model": "smol", "messages": MESSAGES, "max_tokens": 8, "extra_body": {"temperature": 0}}
    ask["thinking"] = {"type": "disabled"}
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
        if stream:
            with client.messages.stream(**ask) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**ask)
    text = "".join(block.text for block in reply.content if block.type == "text")
    calls = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
    return text, calls, reply.to_dict(warnings=False)


def ollama_chat(url, stream):
    import ollama

    with ollama.Client(url) as client:
        reply = client.chat("smol", MESSAGES, stream=stream, think=False, options={"temperature": 0, "num_predict": 8})
        parts = list(reply) if stream else [reply]
    calls = [(call.function.name, call.function.arguments) for part in parts for call in part.message.tool_calls or ()]
    return "".join(part.message.content for part in parts), calls, parts


def curl(url, stream):
    body = json.dumps(CHAT | {"stream": stream})
    output = subprocess.check_output(["curl", "-sSiN", "--noproxy", "*", f"{url}/v1/chat/completions", "--json", body])
    lines = [line.removeprefix(b"data: ") for line in output.splitlines() if line.endswith(b"}")]
    choices = [choice for line in lines for choice in json.loads(line)["choices"]]
    messages = [choice.get("delta") or choice.get("message") or {} for choice in choices]
    return "".join(message.get("content") or "" for message in messages), [], output


CLIENTS = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "anthropic": anthropic_messages,
    "ollama": ollama_chat,
}


def script(dialect, steps):
    return parse_script(f'dialect = "{dialect}"\n[[turn]]\nsteps = [{steps}]')


@pytest.mark.real
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("variable", "client"),
    [("RATATOSKR_LLAMA", client) for client in (openai_chat, openai_responses, anthropic_messages, curl)]
    + [("RATATOSKR_OLLAMA", client) for client in (*CLIENTS.values(), curl)],
)
def test_a_recording_gives_what_the_server_gave(variable, client, stream, tmp_path):
    url = os.environ.get(variable) or pytest.skip(f"{variable} is not set")
    direct = client(url, stream)
    with start_proxy(url, tmp_path / "chat.sse.zst") as proxy:
        recorded = client(proxy.url, stream)
    with StubServer([proxy.path], speed=0, match="body") as stub:
        served = client(stub.url, stream)
    assert served == recorded
    assert served[0]
    assert served[:2] == direct[:2]  # ids and times differ from one reply to the next


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", CLIENTS)
def test_a_client_accepts_a_script(dialect, stream):
    steps = '{ thinking = "Hm." }, { text = "Grüße, 世界" }, { tool = "weather", arguments = { city = "Oslo" } }'
    with StubServer([script(dialect, steps)]) as stub:
        assert CLIENTS[dialect](stub.url, stream)[:2] == ("Grüße, 世界", [("weather", {"city": "Oslo"})])


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", ["openai-chat", "anthropic", "ollama"])
def test_a_client_raises_a_scripted_error_and_then_the_exhaustion(dialect, stream):
    with StubServer([script(dialect, '{ text = "So" }, { error = "out of acorns" }')]) as stub:
        for message in ("out of acorns", "script exhausted"):
            with pytest.raises(Exception, match=message):
                CLIENTS[dialect](stub.url, stream)


def test_the_openai_client_passes_shake(tmp_path):
    """Importing `openai` for each run would be slow, so the command only asks this process to run a new client."""
    import openai

    (tmp_path / "s.toml").write_text('dialect = "openai-chat"\n[[turn]]\nsteps = [{ text = "Grüße, 世界" }]', "utf-8")
    texts = []

    class RunClient(socketserver.StreamRequestHandler):
        def handle(self):
            with openai.OpenAI(api_key="none", base_url=self.rfile.readline().decode().strip()) as client:
                chunks = client.chat.completions.create(model="m", messages=[], stream=True)
                pieces = [choice.delta.content for chunk in chunks for choice in chunk.choices]
            texts.append("".join(filter(None, pieces)))
            self.wfile.write(json.dumps(pieces).encode())

    program = """import os, socket, sys
with socket.create_connection(("127.0.0.1", sys.argv[1])) as test:
    test.sendall(os.environb[b"OPENAI_BASE_URL"] + b"\\n")
    print(test.makefile().read())"""
    with socketserver.TCPServer(("127.0.0.1", 0), RunClient) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        client = [sys.executable, "-S", "-c", program, server.server_address[1]]
        try:
            result = run("shake", tmp_path / "s.toml", "--env", "OPENAI_BASE_URL", "--", *client)
        finally:
            server.shutdown()
    assert set(texts) == {"Grüße, 世界"}
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout.endswith(b"The same result under 9 framings.\n")
