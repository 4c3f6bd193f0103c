"""Find a reply that ended well and gives its caller nothing, or less than it should."""

import re

from ratatoskr.analysis.check.blame import Blame
from ratatoskr.analysis.check.rule import FindingKind, ReplyRule
from ratatoskr.analysis.check.rules.markup import has_tool_markup
from ratatoskr.core import jsontext, units
from ratatoskr.core.pointer import leaves
from ratatoskr.dialects.demands import Demands
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.timeline.digests import DISTINCTIVE
from ratatoskr.timeline.turn import Turn, TurnView

NO_ANSWER = FindingKind(
    "no-answer", "outcome", "warning", "the reply has no answer and no call",
    "The model stopped at once, as some do when the last message leaves nothing to say.",
    "Look at the end of the context. Do not add the empty reply to the history.",
    when={
        "limit": ("Reasoning used up the output limit.", "Raise the limit, or lower the reasoning effort."),
        "channel": ("The server's reasoning parser never saw the thinking end, so it filed everything as thinking.",
                    "Match the parser to the model's template and to whether thinking is on."),
        "commentary": ("The model said what it would do, and stopped.", "Send back each message's phase."),
        "agent": ("The agent swallowed an error, or does not pass its model's output on.", "Look in its log."),
        "swallowed": ("The model wrote something, and the server's parser discarded it.",
                      "Send the request again without tools, or with the parser off, to see what it wrote."),
    },
)  # fmt: skip
CUT_BY_LIMIT = FindingKind(
    "cut-by-limit", "outcome", "note", "a limit stopped the reply",
    "It reached the output limit of the request.", "Raise the limit, or ask the model to go on.",
    when={"server": ("The server has a limit of its own, or the context window is full.",
                     "Set the output limit yourself, and check the size of the context."),
          "hidden": ("The server or a gateway reports a plain stop for every ending.", "Raise the limit."),
          "hollow": ("The model goes on with tokens that have no text, as its stop token is not known to the server.",
                     "Check the model's stop tokens and template.")},
    manual="A warning if it spoils JSON or a call, or is not the request's own limit.",
    explains=("broken-tool-arguments",),
)  # fmt: skip
THINKING_REPEATED = FindingKind(
    "thinking-repeated", "outcome", "warning", "the answer repeats the thinking",
    "The server or a gateway sends the same text in both fields.", "Check its reasoning parser.",
)  # fmt: skip
MISPLACED_TEXT = FindingKind(
    "misplaced-text", "outcome", "warning", "the answer holds text that is no answer",
    "A gateway turns its upstream's error into a reply, so clients take it for success.", "Pass errors on as errors.",
    when={"echo": ("The server decodes the prompt along with what the model wrote.", "Decode only the new tokens."),
          "arguments": ("The server's tool parser also passes on what it parsed.", "Update or change the parser.")},
    manual="For an error, the prompt, or a call's arguments.",
)  # fmt: skip

_ERROR = re.compile(
    r'\s*(\{\s*("type":\s*"error",\s*)?"error":\s*\{|\[(\w{1,12} )?(?i:error)[:\]]'
    r"|(\w{1,12} )?Error( code)?: [45]\d\d\b)"
)
_FEW_EVENTS = 12
_SMALLEST_LIMIT = 16
_FEW_TOKENS = 12
_ROOM_FOR_MEDIA = 16_000  # bytes of a reply with no text, beyond which it may hold a picture
_LONG_THINKING = 200


def answer_of(turn: Turn, position: int) -> str:
    """The text, without what the model said on the way to it."""
    return "".join(each.text.at(position) for each in turn.passages("text", position) if each.voice != "commentary")


class SilentAgents(ReplyRule):
    """An agent may rightly answer with state or data alone, so only a run of nothing but its own frame is empty."""

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        is_frame, asked = turn.dialect_at(position).is_bare_frame, turn.request_at(position)
        if not (is_frame and asked and asked.new_messages and view.status == "done") or turn.parts_at(position):
            return
        if (
            asked.new_messages[-1].role == "user"
            and 0 < view.events <= _FEW_EVENTS
            and finish_meaning(view.finish_reason).kind in ("stopped", "unknown")
        ):
            items = (self.timeline.entry(at).item for at in turn.events[: view.events])
            if all(is_frame(jsontext.as_object(jsontext.loads_or(item.data))) for item in items if item):
                evidence = f"its {units.counted(view.events, 'event')} only start and end the run"
                self.findings.add(NO_ANSWER, evidence, self.end_of(turn, position), known=position, case="agent")


class MisplacedText(ReplyRule):
    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        text, prompt = view.text.strip(), (view.prompt or "").strip()
        if not (text and turn.dialect_at(position).provider) or turn.request.demands.json:
            return
        if _ERROR.match(text) and "error" not in prompt.lower():
            case = ""
        elif (
            len(prompt) >= DISTINCTIVE and len(text) > len(prompt) + 8 and text.startswith(prompt) and prompt[-1] == "?"
        ):
            case = "echo"
        elif len(text) >= _SMALLEST_LIMIT and any(_spells(text, call.arguments) for call in view.tool_calls):
            case = "arguments"
        else:
            return
        at = next(iter(turn.passages("text", position))).position
        self.findings.add(MISPLACED_TEXT, f"it starts with {jsontext.dumps(text[:80])}", at, known=position, case=case)


def _spells(text: str, arguments: jsontext.Json) -> bool:
    """Whether the text is these arguments, as JSON or as their values alone."""
    values = "".join(jsontext.display(value) for _, value in leaves(arguments))
    return jsontext.loads_or(text) == arguments or "".join(text.split()) == "".join(values.split())


class Answers(ReplyRule):
    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        kind = finish_meaning(view.finish_reason).kind
        if view.status != "done" or not turn.dialect_at(position).provider or kind in ("filter", "failure", "pause"):
            return
        demands, end = turn.request.demands, self.end_of(turn, position)
        if demands.may_have_no_text or self.timeline.observed.has_fault(turn.number, position):
            return
        has_answer = (
            view.text.strip() or view.tool_calls or view.vendor_tool_calls or view.refusal or view.other_choices
        )
        if not has_answer and kind != "calls":
            if view.thinking or (turn.streams[-1].size < _ROOM_FOR_MEDIA + 1000 * view.events and turn.finish):
                self._report_empty(view, demands, kind == "limit", end, position)
        elif kind == "limit" and (turn.request.is_parsed or not view.tool_calls):
            self._report_limit(turn, view, demands, end, position)
        elif kind == "stopped" and not view.tool_calls and view.text.strip():
            self._check_stop(turn, view, demands, end, position)
        if len(view.thinking) >= _LONG_THINKING and view.thinking.strip() in view.text:
            evidence = f"all {len(view.thinking):,} characters of the thinking are in the text too"
            self.findings.add(THINKING_REPEATED, evidence, end, known=position)

    def _check_stop(self, turn: Turn, view: TurnView, demands: Demands, end: int, position: int) -> None:
        limit, ending = demands.limit, jsontext.dumps(view.text.strip()[-60:])
        if not answer_of(turn, position).strip():
            self.findings.add(
                NO_ANSWER, f"it ends after only commentary: {ending}", end, known=position, case="commentary"
            )
        elif limit and view.tokens.output == limit.value >= _SMALLEST_LIMIT and view.text.rstrip()[-1] not in ".!?。}":
            evidence = (
                f"it ends with {jsontext.dumps(view.finish_reason)} at exactly its {limit.value:,} tokens: {ending}"
            )
            self.findings.add(
                CUT_BY_LIMIT,
                evidence,
                end,
                known=position,
                severity="warning",
                case="hidden",
                blame=Blame(limit.pointer),
            )

    def _report_empty(self, view: TurnView, demands: Demands, is_limit: bool, end: int, position: int) -> None:
        written, reasoning = view.tokens.output or 0, view.tokens.reasoning or 0
        evidence, case, blame = f"it ends with {jsontext.dumps(view.finish_reason)}", "", None
        if is_limit:
            case, blame = "limit", Blame(demands.limit.pointer) if demands.limit else None
        elif view.thinking.strip():
            case = "channel"
        elif written - reasoning > _FEW_TOKENS:
            case = "swallowed"
        if view.thinking.strip():
            held = ", which holds a tool call" if has_tool_markup(view.thinking) else ""
            evidence += f" after only thinking{held}: {jsontext.dumps(view.thinking.strip()[-60:])}"
        elif written:
            evidence += (
                f" after {units.counted(written, 'output token')}"
                + f", {reasoning:,} of them reasoning" * bool(reasoning)
            )
        self.findings.add(NO_ANSWER, evidence, end, known=position, case=case, blame=blame)

    def _report_limit(self, turn: Turn, view: TurnView, demands: Demands, end: int, position: int) -> None:
        limit, written = demands.limit, view.tokens.output
        is_servers = turn.request.is_parsed and (limit is None or (written or limit.value) < 0.9 * limit.value)
        evidence = f"it ends with {jsontext.dumps(view.finish_reason)}" + f" after {written or 0:,} tokens" * bool(
            written
        )
        evidence += f"; the request allows {limit.value:,}" if limit else "; the request sets no limit" * is_servers
        shown = len(view.text) + len(view.thinking) + sum(len(call.arguments_raw) for call in view.tool_calls)
        if is_hollow := (written or 0) - (view.tokens.reasoning or 0) > 100 + 2 * shown and view.events > 30 + shown:
            evidence += f"; all of them came to {units.counted(shown, 'character')}"
        is_spoiled = (
            is_hollow
            or demands.json
            or (turn.request.is_parsed and any(isinstance(call.arguments, str) for call in view.tool_calls))
        )
        self.findings.add(
            CUT_BY_LIMIT, evidence, end, known=position, severity="warning" if is_servers or is_spoiled else "note",
            case="hollow" if is_hollow else "server" * is_servers, blame=Blame(limit.pointer) if limit else None,
        )  # fmt: skip
