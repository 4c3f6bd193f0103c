"""A scripted model for the agent demo. Like the real API, it refuses thinking that comes back altered."""

from collections.abc import Iterator

from ratatoskr.core import jsontext
from ratatoskr.core.wire.beats import Beat, Pause, ReplyHead, Write, whole
from ratatoskr.core.wire.body import SSE_TYPE
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import End, Fact, Text, Thinking, ToolArguments, ToolEnd, ToolStart, Usage
from ratatoskr.server.stub.performance import sse_event
from ratatoskr.server.stub.replies import Reply, WaitingReply

DIALECT: Dialect = DIALECTS["anthropic"]
PATH = "/v1/messages"

_PLAN = "The eagle and the dragon each know half of this. I can ask both at once.\n\n"
_QUESTIONS = {
    "ask_the_eagle": "What is the wind doing at the top of the tree today?",
    "ask_the_dragon": "How sound are the roots of the tree at the moment?",
}


class ScriptedModel(WaitingReply):
    kind = "script"
    route = f"POST {PATH}"
    is_reusable = True

    def is_on_route(self, request: ReceivedRequest) -> bool:
        return (request.method, request.path) == ("POST", PATH)

    def take(self, request: ReceivedRequest) -> Reply:
        ask = DIALECT.read_request(PATH, jsontext.as_object(request.json)) or ParsedRequest()
        for each in ask.elements:
            if each.kind == "thinking" and each.value != _PLAN:
                place = each.pointer[1:].replace("/", ".")
                error = {
                    "type": "invalid_request_error",
                    "message": f"{place}: Invalid `signature` in `thinking` block",
                }
                return Reply("", whole(400, jsontext.dumps({"type": "error", "error": error}).encode()))
        return Reply("", _beats(request, list(_facts(ask))))


def _facts(ask: ParsedRequest) -> Iterator[Fact]:
    results = [jsontext.display(each.value) for each in ask.elements if each.kind == "result"]
    if results:
        yield from (Text(f"{word} ") for word in " ".join(results).split())
        return
    if is_lead := len(ask.tools) > 1:
        yield from (Thinking(_PLAN[at : at + 9]) for at in range(0, len(_PLAN), 9))
    for tool in ask.tools:
        arguments = jsontext.dumps({"question": _QUESTIONS.get(tool.name, "")} if is_lead else {})
        yield ToolStart(tool.name, name=tool.name)
        yield from (ToolArguments(tool.name, arguments[at : at + 12]) for at in range(0, len(arguments), 12))
        yield ToolEnd(tool.name)


def _beats(request: ReceivedRequest, facts: list[Fact]) -> Iterator[Beat]:
    assert DIALECT.speaker
    speaker = DIALECT.speaker(request.json)
    yield from (ReplyHead(200, [("Content-Type", SSE_TYPE)]), Pause(0.15))
    for fact in [*facts, Usage(len(request.body) // 4, 3 * len(facts)), End()]:
        yield from (Write(sse_event(jsontext.dumps(frame.data), frame.name)) for frame in speaker.say(fact))
        yield Pause(0.015)
