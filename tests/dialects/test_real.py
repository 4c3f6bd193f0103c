"""The vendors' own clients against our speakers, and our readers and histories against real servers."""

import json
import os

import httpx
import pytest

from ratatoskr.core.wire.body import parse_body
from ratatoskr.dialects.builtin import DIALECTS
from tests.dialects.samples import OSLO, calls_of, read
from tests.dialects.test_speakers import REPLY, body_of, spoken

ASKED = [{"role": "user", "content": "What is the capital of France?"}]


def transport_of(library, dialect):
    """Answers in memory with what the speaker says."""

    def answer(request):
        body = json.loads(request.content)
        frames, document = spoken(dialect, REPLY, **body)
        if not body.get("stream"):
            return library.Response(200, json=document)
        headers = {"content-type": DIALECTS[dialect].speaker(body).content_type}
        return library.Response(200, headers=headers, content=b"".join(body_of(dialect, frames)))

    return library.MockTransport(answer)


def client_of(vendor, dialect):
    import httpx2

    http_client = httpx2.Client(transport=transport_of(httpx2, dialect))
    return vendor(api_key="none", base_url="http://127.0.0.1", http_client=http_client)


def test_the_openai_client_accumulates_chat():
    from openai import OpenAI

    with client_of(OpenAI, "openai-chat") as client:
        with client.chat.completions.stream(
            model="elm", messages=ASKED, stream_options={"include_usage": True}
        ) as stream:
            streamed = stream.get_final_completion()
        whole = client.chat.completions.create(model="elm", messages=ASKED)
    for completion in (streamed, whole):
        message = completion.choices[0].message
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
        assert (message.content, calls) == ("It is cold.", [("weather", OSLO), ("tide", {})])
        assert completion.usage.total_tokens == 12


def test_the_openai_client_accumulates_responses():
    from openai import OpenAI

    with client_of(OpenAI, "openai-responses") as client:
        with client.responses.stream(model="elm", input=ASKED) as stream:
            streamed = stream.get_final_response()
        whole = client.responses.create(model="elm", input=ASKED)
    for response in (streamed, whole):
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
        assert (response.output_text, json.loads(response.output[2].arguments)) == ("It is cold.", OSLO)


def test_the_anthropic_client_accumulates_messages():
    from anthropic import Anthropic

    with client_of(Anthropic, "anthropic") as client:
        with client.messages.stream(model="elm", messages=ASKED, max_tokens=9) as stream:
            streamed = stream.get_final_message()
        whole = client.messages.create(model="elm", messages=ASKED, max_tokens=9)
    for message in (streamed, whole):
        thinking, text, weather, tide = message.content
        assert (thinking.thinking, text.text, weather.input, tide.input) == ("Check it.", "It is cold.", OSLO, {})
        assert (message.stop_reason, message.usage.input_tokens, message.usage.output_tokens) == ("tool_use", 7, 5)


def test_the_ollama_client_reads_chat():
    from ollama import Client

    client = Client("http://127.0.0.1", transport=transport_of(httpx, "ollama"))
    for lines in (list(client.chat("elm", ASKED, stream=True)), [client.chat("elm", ASKED)]):
        calls = [call.function for line in lines for call in line.message.tool_calls or ()]
        assert "".join(line.message.content for line in lines) == "It is cold."
        assert calls_of(calls) == [("weather", OSLO), ("tide", {})]


ROUTES = {
    "openai-chat": ("/v1/chat/completions", "messages", {"max_tokens": 12, "temperature": 0}),
    "openai-responses": ("/v1/responses", "input", {"max_output_tokens": 12, "temperature": 0}),
    "anthropic": ("/v1/messages", "messages", {"max_tokens": 12, "temperature": 0}),
    "ollama": ("/api/chat", "messages", {"options": {"num_predict": 12, "temperature": 0}}),
}
SERVED = [
    *(("RATATOSKR_LLAMA", dialect) for dialect in ROUTES if dialect != "ollama"),
    *(("RATATOSKR_OLLAMA", dialect) for dialect in ROUTES),
]


def post(variable, dialect, messages, stream):
    if variable not in os.environ:
        pytest.skip(f"{variable} is not set")
    path, key, options = ROUTES[dialect]
    body = {"model": "smol", key: messages, "stream": stream, **options}
    reply = httpx.post(os.environ[variable] + path, json=body, timeout=100)
    assert reply.status_code == 200, reply.text
    view, findings = read(dialect, [reply.content], content_type=reply.headers["content-type"])
    assert (view.dialect, view.status, findings) == (dialect, "done", [])
    items = parse_body(reply.content, reply.headers["content-type"])
    return view, [json.loads(item.data) for item in items if item.data.startswith(b"{")]


@pytest.mark.real
@pytest.mark.parametrize(("variable", "dialect"), SERVED)
def test_a_real_reply_is_the_same_streamed_or_not(variable, dialect):
    streamed, whole = (post(variable, dialect, ASKED, stream)[0] for stream in (True, False))
    assert streamed.text or streamed.thinking
    assert (streamed.text, streamed.thinking) == (whole.text, whole.thinking)
    assert (streamed.finish_reason, streamed.tool_calls) == (whole.finish_reason, whole.tool_calls)


@pytest.mark.real
@pytest.mark.parametrize(("variable", "dialect"), SERVED)
def test_a_real_server_takes_a_history_of_its_own_reply_of_calls_and_of_a_cut_reply(variable, dialect):
    history = DIALECTS[dialect].history
    made_up = [frame.data for frame in spoken(dialect, REPLY[2:])[0] if isinstance(frame.data, dict)]
    _, real = post(variable, dialect, ASKED, stream=True)
    for events in (real, made_up, made_up[: len(made_up) // 3]):
        messages = [*ASKED, *history.reply_messages(events), history.user_message("And of Norway?")]
        view, _ = post(variable, dialect, messages, stream=True)
        assert view.finish_reason
