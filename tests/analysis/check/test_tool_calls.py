import pytest

from ratatoskr.dialects.facts import End, Finish, ToolResult
from tests.analysis.check.support import ARGUMENTS_IN_PIECES, calling, check, codes, reply, saying, serious
from tests.support import chat, exchange, sse


def ending(dialect):
    return [ToolResult("call_0a1b2c", "ebb"), End()] if dialect == "ag-ui" else [End()]


@pytest.mark.parametrize("dialect", ARGUMENTS_IN_PIECES)
@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        (['{"port": ', '"Visby"'], "are incomplete"),
        (['{"a": 1}', '{"a": 1}'], "more follows"),
        (["{'port': 'Visby'}"], "double quotes"),
        (['"{\\"a\\": 1}"'], "encoded twice"),
    ],
)
def test_broken_arguments(dialect, pieces, words):
    (report,) = serious(reply(dialect, [*calling(*pieces), *ending(dialect)]))
    assert report.code == "broken-tool-arguments"
    assert words in report.evidence


@pytest.mark.parametrize("dialect", ["openai-chat", "openai-responses", "anthropic"])
def test_a_call_cut_by_the_token_limit_is_a_note(dialect):
    (report,) = check(reply(dialect, [*calling('{"port": "Vis'), Finish("length"), End()]))
    assert (report.code, report.severity) == ("broken-tool-arguments", "note")


@pytest.mark.parametrize(("how", "found"), [("client-closed", []), ("cut", ["connection-lost"])])
def test_a_call_that_never_ended_is_not_broken(how, found):
    assert codes(reply("anthropic", calling('{"port": "Vis')[:-1], how=how)) == found


def test_arguments_that_lack_an_unreadable_event_are_blamed_on_it():
    records = reply("anthropic", [*calling('{"port": ', '"Visby"', "}"), End()])
    records[4].data = b"data: " + records[4].data.partition(b"\n")[2]
    found = [(report.code, report.severity) for report in check(records)]
    assert found == [("double-data-prefix", "error"), ("broken-tool-arguments", "note")]


def test_a_custom_tool_takes_any_text():
    call = {"index": 0, "id": "call_1", "type": "custom", "custom": {"name": "shell", "input": "ls -l"}}
    assert check(exchange([chat(role="assistant", tool_calls=[call]), chat("tool_calls"), sse("[DONE]")])) == []


USER, MORE = {"role": "user", "content": "Tides?"}, {"role": "user", "content": "Well?"}
CHAT_CALL = {"id": "call_0a1b2c", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
GEMINI_USER = {"role": "user", "parts": [{"text": "Tides?"}]}
# For each dialect: its path, the key of its history, the prompt, the call sent back, its result, and another prompt.
HISTORIES = {
    "openai-chat": (
        "/v1/chat/completions",
        "messages",
        USER,
        {"role": "assistant", "tool_calls": [CHAT_CALL]},
        {"role": "tool", "tool_call_id": "call_0a1b2c", "content": "ebb"},
        MORE,
    ),
    "anthropic": (
        "/v1/messages",
        "messages",
        USER,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "call_0a1b2c", "name": "tide", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_0a1b2c", "content": "ebb"}]},
        MORE,
    ),
    "openai-responses": (
        "/v1/responses",
        "input",
        USER,
        {"type": "function_call", "call_id": "call_0a1b2c", "name": "tide", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call_0a1b2c", "output": "ebb"},
        MORE,
    ),
    "ollama": (
        "/api/chat",
        "messages",
        USER,
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "tide", "arguments": {}}}]},
        {"role": "tool", "tool_name": "tide", "content": "ebb"},
        MORE,
    ),
    "gemini": (
        "/v1beta/models/elm:streamGenerateContent?alt=sse",
        "contents",
        GEMINI_USER,
        {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": {}}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": {"tide": "ebb"}}}]},
        {"role": "user", "parts": [{"text": "Well?"}]},
    ),
}


@pytest.mark.parametrize("dialect", HISTORIES)
def test_the_next_request_must_hold_the_result(dialect):
    path, key, prompt, call, result, other = HISTORIES[dialect]

    def then(*messages):
        options = {"url": f"http://127.0.0.1:8000{path}"}
        first = reply(
            dialect,
            [*calling("{}"), End()],
            body={"model": "elm", "stream": True, key: [prompt], "tools": [{"name": "tide"}]},
            **options,
        )
        body = {"model": "elm", "stream": True, key: list(messages), "tools": [{"name": "tide"}]}
        return first + reply(dialect, saying("Ebb."), body=body, stream=1, start=500_000, **options)

    (report,) = serious(then(prompt, call, other))
    assert (report.code, report.turn) == ("tool-without-result", 1)
    assert serious(then(prompt, call, result)) == []
    assert check(then(prompt)) == [], "a retry"
    assert check(then(other)) == [], "another conversation"


def test_one_of_two_results_is_left_out():
    _, _, prompt, call, result, _ = HISTORIES["openai-chat"]
    call = call | {"tool_calls": [*call["tool_calls"], {"id": "call_9z8y7x", "function": {"name": "wind"}}]}
    calls = [*calling("{}"), *calling("{}", name="wind", id="call_9z8y7x"), End()]
    records = reply("openai-chat", calls, body={"stream": True, "messages": [prompt], "tools": [{"name": "tide"}]})
    records += reply(
        "openai-chat",
        saying("Ebb."),
        body={"stream": True, "messages": [prompt, call, result]},
        stream=1,
        start=500_000,
    )
    (report,) = serious(records)
    assert "wind (call_9z8y7x)" in report.evidence
