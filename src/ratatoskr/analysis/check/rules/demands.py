"""Check a reply against what its own request asked for."""

from collections.abc import Callable, Collection, Iterator
from difflib import get_close_matches

from ratatoskr.analysis.check.findings import Blame, Findings
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.analysis.check.rules.answers import answer_of
from ratatoskr.analysis.check.schemas import Schema
from ratatoskr.core import jsontext, units
from ratatoskr.core.jsontext import Json
from ratatoskr.dialects.demands import STORED_SETTINGS, Demand, Demands
from ratatoskr.dialects.elements import tool_of
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.request import TurnRequest
from ratatoskr.timeline.turn import ToolCall, Turn, TurnView

SCHEMA_MISMATCH = FindingKind(
    code="schema-mismatch",
    group="contract",
    severity="warning",
    title="the model's output does not match its schema",
    explanation="""
        The arguments of a tool call do not match the tool's schema, or the answer does not match the response format
        that the request asked for. Code that trusts the schema then crashes or works with wrong values.

        An extra argument is only a note, unless the tool is strict. A `$ref` to another document is never fetched.
    """,
    example="""
        request
          tools: [{"function": {"name": "tide", "parameters": {"required": ["port"]}}}]
          user: When is high tide in Oban?
        reply
          call c1: tide {"town": "Oban"}    <-- "port" is required
    """,
    cause="The server does not enforce the tool's schema, or its tool parser returns every value as a string.",
    advice="Turn on strict tool calls, or validate the arguments and send any error back as the tool's result.",
    when={
        "listed": (
            "The caller and the server disagree about the tool's parameters, or the server lists them wrongly.",
            "Compare the arguments with the server's `tools/list`, and correct whichever is wrong.",
        ),
        "answer": (
            "The server does not enforce the response format, or ignores it when thinking or tools are on.",
            "Check that the server supports this parameter, and validate the answer before you use it.",
        ),
    },
)
UNKNOWN_TOOL = FindingKind(
    code="unknown-tool",
    group="contract",
    severity="warning",
    title="the model calls a tool that it was not offered",
    explanation="""
        The reply calls a tool whose name is not in the request's list of tools. The application has nothing to run,
        so it raises an exception or leaves the call unanswered.
    """,
    example="""
        request
          tools: tide
          user: When is high tide?
        reply
          call c1: get_tide {}    <-- the tool is called tide
    """,
    cause="The model invented the name or took it from the history, or the server's tool parser damaged it.",
    advice="Send back an error result that lists the available tools, and check the server's tool parser.",
)
REQUEST_IGNORED = FindingKind(
    code="request-ignored",
    group="contract",
    severity="warning",
    title="the reply ignores a parameter of the request",
    explanation="""
        The request asked for something, and the reply shows that it had no effect. This is checked for the tool
        choice, parallel tool calls, streamed usage, the output limit, stop sequences and the number of choices. Code
        that relies on the parameter gets a reply that it does not expect.
    """,
    example="""
        request
          tools: tide
          tool_choice: required
          user: When is high tide?
        reply
          assistant: At noon.    <-- a tool call was required
    """,
    cause="The server silently ignores this parameter, or a gateway dropped it.",
    advice=(
        "Do not rely on the parameter with this server. If there is a gateway, record both sides to see who drops it."
    ),
    persists=True,
)

_MOST_CALLS = 200  # that are checked in one reply


def not_among(name: str, tools: Collection[str]) -> str:
    if not tools:
        return f"{jsontext.dumps(name)} is called, but the request has no tools"
    evidence = f"{jsontext.dumps(name)} is not in the list of {units.counted(len(tools), 'tool')}"
    if near := get_close_matches(name, tools, 1):
        evidence += f"; the closest name is {near[0]}"
    return evidence


class Contract(RunRule):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._schemas: dict[Digest | int, Schema] = {}  # by the tool, or by the `id` of a demand for JSON

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        if not turn.request.is_parsed or view.status != "done" or not turn.dialect_at(position).provider:
            return
        demands = turn.request.demands
        if not finish_meaning(view.finish_reason).is_short:
            for call in turn.calls(position)[:_MOST_CALLS]:
                if not call.vendor:
                    self._check_call(turn.request, call, position)
            if demands.json and not (view.tool_calls or view.refusal):
                self._check_answer(turn, demands.json, position)
        for demand, check in _checks_of(demands):
            if demand:
                for evidence in check(demand.value, view):
                    end = self.end_of(turn, position)
                    self.findings.add(REQUEST_IGNORED, evidence, end, known=position, blame=Blame(demand.pointer))

    def _check_call(self, request: TurnRequest, call: ToolCall, position: int) -> None:
        view, tools = call.view(position), request.tools
        tool = tools.get(view.name)
        if tool is None:
            if view.name and are_all_tools_known(request):
                self.findings.add(UNKNOWN_TOOL, not_among(view.name, tools), call.position, known=position)
            return
        if call.freeform or isinstance(view.arguments, str):
            return  # they are not JSON
        if tool not in self._schemas:
            self._schemas[tool] = Schema(tool_of(request.tool_definition(tool)).schema)
        schema = self._schemas[tool]
        if fault := schema.mismatch(view.arguments):
            is_strict = jsontext.as_object(request.tool_definition(tool).value).get("strict") is True
            is_serious = is_strict or schema.mismatch(view.arguments, allow_extra=True)
            self.findings.add(
                SCHEMA_MISMATCH,
                f"in the call to {view.name}, {fault}",
                call.arguments.position_of(0) if call.arguments.length else call.position,
                known=position,
                severity="warning" if is_serious else "note",
                blame=Blame(request.tool_pointer(tool)),
            )

    def _check_answer(self, turn: Turn, demand: Demand, position: int) -> None:
        text = answer_of(turn, position)
        if not text.strip():
            return
        if id(demand) not in self._schemas:
            self._schemas[id(demand)] = Schema(demand.value)
        try:
            fault = self._schemas[id(demand)].mismatch(jsontext.loads(text))
        except ValueError:
            fault = f"the answer is not JSON: {jsontext.dumps(text.strip()[:60])}"
        if fault:
            end = self.end_of(turn, position)
            self.findings.add(SCHEMA_MISMATCH, fault, end, known=position, case="answer", blame=Blame(demand.pointer))


def are_all_tools_known(request: TurnRequest) -> bool:
    """A tool with no schema may stand for others, and a server may hold or find more."""
    tools = [request.tool_definition(tool) for tool in request.tools.values()]
    if any(tool_of(tool).schema is None for tool in tools):
        return False
    if not tools and (request.held_by != "resent" or request.dialect.is_log):  # a log seldom lists the tools
        return False
    if not STORED_SETTINGS.isdisjoint(request.parameter_hashes):
        return False
    return not any(element.kind in ("tool", "other") for element in request.history.digests())


def _checks_of(demands: Demands) -> list[tuple[Demand | None, Callable[[Json, TurnView], Iterator[str]]]]:
    """Each demand, with a function that takes its value and gives evidence if the reply ignores it."""
    return [
        (demands.tool_choice, _ignored_tool_choice),
        (demands.one_call, _ignored_one_call),
        (demands.usage, _ignored_usage),
        (demands.limit, _ignored_limit),
        (demands.stops, _ignored_stops),
        (demands.choices, _ignored_choices),
    ]


def _ignored_tool_choice(wanted: Json, view: TurnView) -> Iterator[str]:
    """`wanted` is "none", a list of the tools that may be called, or another word for any of them."""
    if finish_meaning(view.finish_reason).is_short or view.vendor_tool_calls or view.refusal:
        return
    called = [call.name for call in view.tool_calls]
    if wanted == "none":
        forbidden = called
    elif isinstance(wanted, list):
        forbidden = [name for name in called if name not in wanted]
    else:
        forbidden = []
    if forbidden or (wanted != "none" and not called):
        yield f"the tool choice is {jsontext.display(wanted)}, but the reply calls {', '.join(forbidden) or 'no tool'}"


def _ignored_one_call(_: Json, view: TurnView) -> Iterator[str]:
    if len(view.tool_calls) > 1:
        yield f"parallel calls are off, but the reply makes {len(view.tool_calls)} calls"


def _ignored_usage(_: Json, view: TurnView) -> Iterator[str]:
    if view.events and not (view.tokens.input or view.tokens.output):
        yield f"the request asks for usage, but the stream {'counts no tokens' if view.usage else 'has none'}"


def _ignored_limit(limit: Json, view: TurnView) -> Iterator[str]:
    written = (view.tokens.output or 0) - (view.tokens.reasoning or 0)
    tolerated = 1.2 * limit * (1 + len(view.other_choices)) + 8
    if written > tolerated and not view.vendor_tool_calls:
        yield f"the output limit is {limit:,} tokens, but the reply has {written:,}"


def _ignored_stops(stops: Json, view: TurnView) -> Iterator[str]:
    for stop in stops:
        if stop in view.text.rstrip()[:-1]:
            yield f"the text goes on past the stop sequence {jsontext.dumps(stop)}"


def _ignored_choices(wanted: Json, view: TurnView) -> Iterator[str]:
    came = len(view.other_choices) + 1
    if view.text and came < wanted:
        yield f"the request asks for {wanted} choices, but the reply has {came}"
