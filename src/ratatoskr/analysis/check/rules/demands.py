"""Check a reply against what its own request asked for."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import TYPE_CHECKING

from ratatoskr.analysis.check.blame import Blame
from ratatoskr.analysis.check.rule import FindingKind, ReplyRule
from ratatoskr.analysis.check.rules.answers import answer_of
from ratatoskr.analysis.check.schemas import Schema
from ratatoskr.core import jsontext, units
from ratatoskr.dialects.demands import STORED_SETTINGS, Demand, Demands
from ratatoskr.dialects.elements import tool_of
from ratatoskr.dialects.facts import Severity
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.turn import ToolCall, Turn, TurnView

if TYPE_CHECKING:
    from ratatoskr.analysis.check.findings import Findings

SCHEMA_MISMATCH = FindingKind(
    "schema-mismatch", "contract", "warning", "a tool call breaks the tool's schema",
    "The model is not held to the schema, or the server's tool parser gives every value as a string.",
    "Turn on strict tool calls, or validate and send the error back as the result.",
    when={"answer": ("The server does not enforce the format, or drops it when thinking or tools are on.",
                     "Check that it supports this parameter, and validate the answer.")},
    manual="Also for an answer that breaks the format asked for. An extra argument alone is a note, unless the tool is "
    "strict. A `$ref` to another document is never fetched.",
)  # fmt: skip
UNKNOWN_TOOL = FindingKind(
    "unknown-tool", "contract", "warning", "the model calls a tool that is not on offer",
    "It made the name up or recalls it from the history, or the server's parser spoiled it.",
    "Answer with an error that lists the tools, and check the parser.",
)  # fmt: skip
REQUEST_IGNORED = FindingKind(
    "request-ignored", "contract", "warning", "the reply ignores a parameter of the request",
    "The server does not support it and does not say so, or a gateway dropped it.",
    "Do not rely on it here, or record both sides of the gateway.",
    manual="For the tool choice, parallel calls, the usage option, the output limit, stop sequences and choices.",
    persists=True,
)  # fmt: skip

_MOST_CALLS = 200


def not_among(name: str, tools: Collection[str]) -> str:
    near = "".join(f"; the nearest is {each}" for each in get_close_matches(name, tools, 1))
    return f"{jsontext.dumps(name)} is not among {units.counted(len(tools), 'tool')}{near}"


class Contract(ReplyRule):
    def __init__(self, findings: "Findings") -> None:
        super().__init__(findings)
        self._schemas: dict[Digest | int, Schema] = {}

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        if not turn.request.is_parsed or view.status != "done" or not turn.dialect_at(position).provider:
            return
        demands, end = turn.request.demands, self.end_of(turn, position)
        is_short = finish_meaning(view.finish_reason).is_short
        for call in turn.calls(position)[:_MOST_CALLS]:
            if not call.vendor and not is_short:
                self._check_call(turn, call, position)
        answer = answer_of(turn, position) if demands.json else ""
        if demands.json and answer.strip() and not (is_short or view.tool_calls or view.refusal):
            self._check_answer(demands.json, answer, end, position)
        for demand, evidence in _ignored(demands, view, is_short):
            self.findings.add(REQUEST_IGNORED, evidence, end, known=position, blame=Blame(demand.pointer))

    def _check_call(self, turn: Turn, call: ToolCall, position: int) -> None:
        view = call.view(position)
        tools = turn.request.tools
        if (tool := tools.get(view.name)) is None:
            if view.name and self._are_all_tools_known(turn):
                evidence = not_among(view.name, tools)
                self.findings.add(UNKNOWN_TOOL, evidence, call.position, known=position)
            return
        if tool not in self._schemas:
            self._schemas[tool] = Schema(tool_of(turn.request.tool_definition(tool)).schema)
        is_json = not (call.freeform or isinstance(view.arguments, str))
        if is_json and (fault := self._schemas[tool].mismatch(view.arguments)):
            at = call.arguments.position_of(0) if call.arguments.length else call.position
            blame = Blame(turn.request.tool_pointer(tool))
            is_strict = jsontext.as_object(turn.request.tool_definition(tool).value).get("strict") is True
            is_serious = is_strict or self._schemas[tool].mismatch(view.arguments, allow_extra=True)
            severity: Severity = "warning" if is_serious else "note"
            self.findings.add(
                SCHEMA_MISMATCH, f"{view.name}: {fault}", at, known=position, severity=severity, blame=blame
            )

    def _are_all_tools_known(self, turn: Turn) -> bool:
        """A tool with no schema may stand for others, and a server may hold or find more."""
        history = turn.request.history.digests()
        tools = [turn.request.tool_definition(tool) for tool in turn.request.tools.values()]
        may_hide = any(tool_of(each).schema is None for each in tools) or (
            not tools and turn.request.held_by != "resent"
        )
        is_stored = not STORED_SETTINGS.isdisjoint(turn.request.parameter_hashes)
        return not (may_hide or is_stored or any(each.kind in ("tool", "other") for each in history))

    def _check_answer(self, demand: Demand, text: str, end: int, position: int) -> None:
        if id(demand) not in self._schemas:
            self._schemas[id(demand)] = Schema(demand.value)
        try:
            fault = self._schemas[id(demand)].mismatch(jsontext.loads(text))
        except ValueError:
            fault = f"the answer is not JSON: {jsontext.dumps(text.strip()[:60])}"
        if fault:
            self.findings.add(SCHEMA_MISMATCH, fault, end, known=position, case="answer", blame=Blame(demand.pointer))


def _ignored(demands: Demands, view: TurnView, is_short: bool) -> Iterator[tuple[Demand, str]]:
    names, tokens = [call.name for call in view.tool_calls], view.tokens
    if (demand := demands.tool_choice) and not (is_short or view.vendor_tool_calls or view.refusal):
        wanted = demand.value
        stray = [name for name in names if wanted == "none" or (isinstance(wanted, list) and name not in wanted)]
        if stray or (wanted != "none" and not names):
            yield (
                demand,
                f"the tool choice is {jsontext.display(wanted)}, but the reply calls {', '.join(stray) or 'nothing'}",
            )
    if (demand := demands.one_call) and len(names) > 1:
        yield demand, f"parallel calls are off, but the reply makes {len(names)}"
    if (demand := demands.usage) and view.events and not (tokens.input or tokens.output):
        yield demand, f"usage was asked for, but the stream {'counts no tokens' if view.usage else 'has none'}"
    said = (tokens.output or 0) - (tokens.reasoning or 0)
    if (
        (demand := demands.limit)
        and said > 1.2 * demand.value * (1 + len(view.other_choices)) + 8
        and not view.vendor_tool_calls
    ):
        yield demand, f"the limit is {demand.value:,} tokens, but the reply has {said:,}"
    for stop in demands.stops.value if demands.stops else ():
        if demands.stops and stop in view.text.rstrip()[:-1]:
            yield demands.stops, f"the text goes on past the stop sequence {jsontext.dumps(stop)}"
    if (demand := demands.choices) and view.text and len(view.other_choices) + 1 < demand.value:
        yield demand, f"{demand.value} choices were asked for, and {len(view.other_choices) + 1} came"
