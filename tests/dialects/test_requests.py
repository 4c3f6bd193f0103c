import json

import pytest

from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.requests import NOT_RUN
from tests.dialects.samples import (
    DOCUMENTS,
    ODD_VALUES,
    OSLO,
    STREAMS,
    chunk,
    event,
    fragment,
    framed,
    places,
    replaced,
    rpc,
)
from tests.support import exchange, timeline_of

SCHEMA = {"type": "object"}
ASKED = {"role": "user", "content": "Cold?"}
CHAT_TOOLS = [event("function", function={"name": "weather", "parameters": SCHEMA})]
CALLED = {"role": "assistant", "tool_calls": [{"id": "k1", "function": {"name": "weather"}}]}
BRIEF = {"role": "system", "content": "Be brief."}
REQUESTS = {
    "openai-chat": (
        "/v1/chat/completions",
        {
            "messages": [BRIEF, ASKED, CALLED, {"role": "tool", "tool_call_id": "k1", "content": "4"}],
            "tools": CHAT_TOOLS,
        },
    ),
    "ollama": (
        "/api/chat",
        {
            "messages": [BRIEF, ASKED, CALLED, {"role": "tool", "tool_name": "weather", "content": "4"}],
            "tools": CHAT_TOOLS,
            "options": {},
        },
    ),
    "anthropic": (
        "/v1/messages",
        {
            "system": [event("text", text="Be brief.")],
            "messages": [
                ASKED,
                {"role": "assistant", "content": [event("thinking", thinking="Hm"), event("tool_use", name="weather")]},
                {
                    "role": "user",
                    "content": [event("tool_result", tool_use_id="k1", content=[event("text", text="4")])],
                },
            ],
            "tools": [{"name": "weather", "input_schema": SCHEMA}],
        },
    ),
    "openai-responses": (
        "/v1/responses",
        {
            "instructions": "Be brief.",
            "input": [
                {"role": "user", "content": [event("input_text", text="Cold?")]},
                event("reasoning", summary=[]),
                event("function_call", call_id="k1", name="weather"),
                event("function_call_output", call_id="k1", output="4"),
            ],
            "tools": [event("function", name="weather", parameters=SCHEMA)],
        },
    ),
    "gemini": (
        "/v1beta/models/elm:streamGenerateContent",
        {
            "system_instruction": {"parts": {"text": "Be brief."}},
            "contents": [
                {"parts": [{"text": "Cold?"}]},
                {"role": "model", "parts": [{"functionCall": {"name": "weather"}}]},
                {"role": "user", "parts": [{"functionResponse": {"name": "weather", "response": "4"}}]},
            ],
            "tools": [{"functionDeclarations": [{"name": "weather", "parameters": SCHEMA}]}],
        },
    ),
    "ag-ui": (
        "/agent",
        {
            "threadId": "t",
            "runId": "r",
            "messages": [
                BRIEF,
                ASKED,
                {"role": "assistant", "toolCalls": CALLED["tool_calls"]},
                {"role": "tool", "toolCallId": "k1", "content": "4"},
            ],
            "tools": [{"name": "weather", "parameters": SCHEMA}],
        },
    ),
    "vercel-ai": (
        "/api/chat",
        {
            "messages": [
                {"role": "system", "parts": [event("text", text="Be brief.")]},
                {"role": "user", "parts": [event("text", text="Cold?")]},
                {
                    "role": "assistant",
                    "parts": [event("tool-weather", toolCallId="k1", state="output-available", output="4")],
                },
            ]
        },
    ),
    "mcp": ("/messages/", rpc(method="tools/call", params={"name": "weather", "arguments": OSLO})),
    "a2a": ("/", rpc(method="SendStreamingMessage", params={"message": {"parts": [{"text": "Cold?"}]}})),
}
CONVERSATIONS = [name for name in REQUESTS if name not in ("mcp", "a2a")]
HISTORY_KEYS = {
    "openai-chat": "messages",
    "anthropic": "messages",
    "ollama": "messages",
    "openai-responses": "input",
    "gemini": "contents",
}


def claimed(path, body):
    asks = ((name, dialect.read_request(path, body)) for name, dialect in DIALECTS.items())
    return next(((name, ask) for name, ask in asks if ask), (None, None))


@pytest.mark.parametrize("dialect", REQUESTS)
def test_a_request_is_known_by_its_path_or_else_by_its_shape(dialect):
    path, body = REQUESTS[dialect]
    assert [claimed(each, {"model": "elm", **body})[0] for each in (path, "/gateway")] == [dialect, dialect]


@pytest.mark.parametrize(
    ("path", "body", "dialect"),
    [
        ("/v1/chat/completions", REQUESTS["anthropic"][1] | {"options": {}}, "openai-chat"),
        ("/v1/messages", {"messages": [ASKED]}, "anthropic"),
        ("/v1/completions", {"prompt": "Cold?"}, "openai-chat"),
        ("/api/generate", {"prompt": "Cold?"}, "ollama"),
        ("/v1/responses", {"input": "Cold?"}, "openai-responses"),
        ("/v1/message:stream", {"message": {"parts": [{"text": "Cold?"}]}}, "a2a"),
        ("/v1/messages/count_tokens", REQUESTS["anthropic"][1], None),
        ("/v1/embeddings", {"input": "Cold?"}, None),
        ("/api/embed", {"input": "Cold?", "keep_alive": 0}, None),
        ("/v1/audio/speech", {"input": "Cold?", "instructions": "Softly", "voice": "elm"}, None),
        ("/inbox", {"messages": [{"subject": "Cold?"}]}, None),
    ],
)
def test_the_path_outranks_the_shape(path, body, dialect):
    name, ask = claimed(path, {"model": "elm", **body})
    assert name == dialect
    assert ask is None or ask.messages[0].text == "Cold?"


@pytest.mark.parametrize("dialect", CONVERSATIONS)
def test_what_a_request_asks(dialect):
    path, body = REQUESTS[dialect]
    _, ask = claimed(path, {"model": "elm", "stream": True, **body})
    said = [(message.role, message.text) for message in ask.messages]
    assert said == [("user", "Cold?"), ("assistant", "[call weather]"), ("tool", "4")]
    assert (ask.system, ask.stream, ask.parameters["model"]) == ("Be brief.", True, "elm")
    assert [(tool.name, tool.schema) for tool in ask.tools] == [("weather", SCHEMA)] * ("tools" in body)
    assert "Cold?" not in json.dumps(ask.parameters)


def test_what_is_not_text_has_a_stand_in():
    content = [event("text", text="This?"), event("image_url", image_url={"url": "data:..."})]
    _, ask = claimed("/v1/chat/completions", {"messages": [{"role": "user", "content": content}]})
    assert (ask.messages[0].text, ask.stream) == ("This?\n[image]", None)


@pytest.mark.parametrize("dialect", REQUESTS)
def test_any_field_of_a_request_may_hold_anything(dialect):
    path, body = REQUESTS[dialect]
    body = {"model": "elm", **body}
    for place in list(places(body))[1:]:
        for new in ODD_VALUES:
            _, ask = claimed(path, replaced(body, place, new))
            assert ask is None or all(isinstance(message.text, str) for message in ask.messages)


def events_of(dialect):
    return [each for each in STREAMS[dialect] if isinstance(each, dict)]


@pytest.mark.parametrize("dialect", HISTORY_KEYS)
def test_the_next_request_answers_the_last_replys_call(dialect):
    history, url = DIALECTS[dialect].history, f"http://127.0.0.1{REQUESTS[dialect][0]}"
    first = [history.user_message("Cold?")]
    second = [*first, *history.reply_messages(events_of(dialect)), history.user_message("Sure?")]
    records = [
        record
        for stream, sent in enumerate([first, second])
        for record in exchange(
            framed(dialect, STREAMS[dialect]),
            stream=stream,
            url=url,
            body={"model": "elm", HISTORY_KEYS[dialect]: sent},
        )
    ]
    with timeline_of(records) as timeline:
        turns = timeline.view()
    assert [turn.prompt for turn in turns] == ["Cold?", "Sure?"]
    assert NOT_RUN in str(turns[0].tool_calls[0].result)


@pytest.mark.parametrize("dialect", HISTORY_KEYS)
def test_a_history_is_the_same_whether_or_not_the_reply_streamed(dialect):
    reply_messages = DIALECTS[dialect].history.reply_messages
    assert reply_messages(events_of(dialect)) == reply_messages([DOCUMENTS[dialect]])


@pytest.mark.parametrize(
    ("dialect", "kept"),
    [
        ("anthropic", event("thinking", thinking="Check it.", signature="sig")),
        ("gemini", {"functionCall": {"name": "weather", "args": OSLO}, "thoughtSignature": "sig"}),
        ("openai-responses", DOCUMENTS["openai-responses"]["output"][0]),
    ],
)
def test_a_history_keeps_native_blocks(dialect, kept):
    assert json.dumps(kept) in json.dumps(DIALECTS[dialect].history.reply_messages(events_of(dialect)))


def test_a_chat_history_keeps_signatures():
    details = [event("reasoning.text", index=0, **each) for each in ({"text": "H"}, {"text": "m", "signature": "sig"})]
    call = fragment(0, "k1", "weather", "{}")
    call["choices"][0]["delta"]["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "sig"}}
    events = [*(chunk(reasoning_details=[each]) for each in details), call, chunk("tool_calls")]
    reply, _ = DIALECTS["openai-chat"].history.reply_messages(events)
    assert reply["reasoning_details"] == [event("reasoning.text", index=0, text="Hm", signature="sig")]
    assert reply["tool_calls"][0]["extra_content"] == {"google": {"thought_signature": "sig"}}


@pytest.mark.parametrize("dialect", HISTORY_KEYS)
def test_a_cancelled_reply_leaves_its_text_and_no_half_of_a_call(dialect):
    events = events_of(dialect)
    first_word = next(at for at, each in enumerate(events) if '"It is"' in json.dumps(each))
    for count in range(len(events)):
        kept = DIALECTS[dialect].history.reply_messages(events[:count])
        sent = json.dumps(kept)
        assert "It is" in sent if count > first_word else kept == []
        assert ("weather" in sent) == ("Oslo" in sent) == (NOT_RUN in sent)
