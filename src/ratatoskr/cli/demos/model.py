"""The scripted model that the demo's agent talks to.

It calls each tool that it is offered, one in each turn, and then answers with what the tools said. Like the real API,
it refuses a request that holds a tool's result without the call.
"""

from collections.abc import Callable, Iterator

from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.wire.beats import Pause, whole
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.dialects.builtin import DIALECTS
from ratatoskr.dialects.elements import Element, ParsedRequest
from ratatoskr.dialects.facts import End, Fact, Text, ToolArguments, ToolEnd, ToolStart, Usage
from ratatoskr.server.stub.replies import Reply, WaitingReply
from ratatoskr.server.stub.server import StubServer

USUAL_PORT = 8485  # agent.py has this port and this variable too
URL_VARIABLE = "DEMO_LLM_URL"

_DIALECT = DIALECTS["anthropic"]
_PATH = "/v1/messages"
_SECONDS_TO_ANSWER = 0.1
_QUESTIONS = {
    "ask_the_eagle": "What is the wind doing at the top of the tree today?",
    "ask_the_dragon": "How sound are the roots of the tree at the moment?",
}


def start_model(log: Callable[[str], None] = lambda line: None) -> StubServer:
    """Listen on the port that the agent expects. If that one is taken, listen on any other."""
    try:
        return StubServer([_ScriptedModel()], port=USUAL_PORT, log=log, keep_requests=False).start()
    except RatatoskrError:
        return StubServer([_ScriptedModel()], log=log, keep_requests=False).start()


class _ScriptedModel(WaitingReply):
    kind = "script"
    route = f"POST {_PATH}"
    is_reusable = True

    def is_on_route(self, request: ReceivedRequest) -> bool:
        return (request.method, request.path) == ("POST", _PATH)

    def take(self, request: ReceivedRequest) -> Reply:
        body = jsontext.as_object(request.json)
        asked = _DIALECT.read_request(_PATH, body) or ParsedRequest()
        if stray := _result_without_call(asked):
            return _refusal(stray)
        assert _DIALECT.speaker
        writer = _DIALECT.speaker(body)
        for fact in [*_next_step(asked), Usage(len(request.body) // 4, 30), End()]:
            list(writer.say(fact))  # the agent asks for no stream, so only the whole document is sent
        return Reply("answered", [Pause(_SECONDS_TO_ANSWER), *whole(200, jsontext.dumps(writer.document()).encode())])


def _result_without_call(asked: ParsedRequest) -> Element | None:
    calls = {element.id for element in asked.elements if element.kind == "call"}
    return next((element for element in asked.elements if element.kind == "result" and element.id not in calls), None)


def _refusal(result: Element) -> Reply:
    place = result.pointer[1:].replace("/", ".")
    message = f"{place}: unexpected `tool_use_id` found in `tool_result` blocks: {result.id}"
    error = {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
    return Reply("refused", whole(400, jsontext.dumps(error).encode()))


def _next_step(asked: ParsedRequest) -> Iterator[Fact]:
    called = {element.name for element in asked.elements if element.kind == "call"}
    tool = next((tool.name for tool in asked.tools if tool.name not in called), None)
    if tool is None:
        yield Text(" ".join(jsontext.display(element.value) for element in asked.elements if element.kind == "result"))
        return
    yield ToolStart(tool, id=f"toolu_{tool}", name=tool)
    yield ToolArguments(tool, jsontext.dumps({"question": _QUESTIONS.get(tool, "How is it now?")}))
    yield ToolEnd(tool)
