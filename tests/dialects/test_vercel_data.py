import pytest

from ratatoskr.recording.importers.recognise import kind_of
from ratatoskr.timeline.indexer import index
from tests.analysis.check.support import bare, codes, opened
from tests.support import SSE, exchange

STEP = b'f:{"messageId":"m"}\n'
FINISH = b'd:{"finishReason":"stop","usage":{"promptTokens":7,"completionTokens":3}}\n'
REPLY = (
    STEP + b'g:"Look it up."\n'
    b'b:{"toolCallId":"c1","toolName":"tide"}\n'
    b'c:{"toolCallId":"c1","argsTextDelta":"{\\"port\\":"}\n'
    b'c:{"toolCallId":"c1","argsTextDelta":"\\"Bergen\\"}"}\n'
    b'9:{"toolCallId":"c1","toolName":"tide","args":{"port":"Bergen"}}\n'
    b'9:{"toolCallId":"c2","toolName":"wind","args":{"at":6}}\n'
    b'a:{"toolCallId":"c1","result":"high"}\n'
    b'e:{"finishReason":"tool-calls","isContinued":false}\n' + STEP + b'2:[{"seen":true}]\n'
    b'h:{"sourceType":"url","id":"s","url":"https://example.com/tides"}\n'
    b'0:"High "\n0:"tide."\n' + FINISH
)


def view(records):
    with opened(records) as reader:
        (turn,) = index(reader).view()
        return turn


@pytest.mark.parametrize("content_type", ["text/plain; charset=utf-8", SSE])
@pytest.mark.parametrize("size", [1, len(REPLY)])
def test_a_whole_reply(content_type, size):
    records = exchange([REPLY[at : at + size] for at in range(0, len(REPLY), size)], content_type=content_type)
    turn = view(records)
    assert (turn.dialect, turn.status, turn.events, turn.finish_reason) == ("vercel-ai", "done", 15, "stop")
    assert (turn.thinking, turn.text, turn.usage.output_tokens) == ("Look it up.", "High tide.", 3)
    assert [(call.name, call.arguments, call.result) for call in turn.tool_calls] == [
        ("tide", {"port": "Bergen"}, "high"),
        ("wind", {"at": 6}, None),
    ]
    assert [citation.url for citation in turn.citations] == ["https://example.com/tides"]
    assert codes(records) == []


def test_a_saved_body_is_recognised():
    assert kind_of(REPLY) == kind_of(b'0:"Hi"\n') == "body"


@pytest.mark.parametrize(
    ("body", "status", "expected"),
    [
        (REPLY.rstrip(), "done", []),
        (b'0:"by "\n0:"hand"', "done", []),
        (STEP + b'0:"High"\n', "cut", ["no-terminal-event"]),
        (STEP + b'0:"Hi', "cut", ["unterminated-event"]),
        (STEP + b'3:"An error occurred."\n', "error", ["error-in-stream"]),
        (STEP + b'0:"a "b""\n' + FINISH, "done", ["invalid-json"]),
        (STEP + b'0:{"text":"a"}\n' + FINISH, "done", ["unexpected-shape"]),
        (STEP + FINISH + b'0:"late"\n', "done", ["content-after-finish"]),
        (STEP + b'b:{"toolCallId":"c","toolName":"tide"}\n' + FINISH, "done", ["part-left-open"]),
    ],
)
def test_endings_and_faults(body, status, expected):
    assert (view(bare(body)).status, codes(bare(body))) == (status, expected)
