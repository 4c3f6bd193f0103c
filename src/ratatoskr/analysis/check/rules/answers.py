"""Find a reply that ended well and gives its caller nothing, or less than it should."""

import re

from ratatoskr.analysis.check.findings import Blame
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.analysis.check.rules.markup import has_tool_markup
from ratatoskr.core import jsontext, units
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import leaves
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.timeline.digests import DISTINCTIVE
from ratatoskr.timeline.request import TurnRequest
from ratatoskr.timeline.turn import ToolCall, ToolCallView, Turn, TurnView

NO_ANSWER = FindingKind(
    code="no-answer",
    group="outcome",
    severity="warning",
    title="the reply has no answer and no call",
    cause="The model stopped at once, as some do when the last message leaves nothing to say.",
    advice="Look at the end of the context. Do not add the empty reply to the history.",
    when={
        "limit": ("Reasoning used up the output limit.", "Raise the limit, or lower the reasoning effort."),
        "channel": (
            "The server's reasoning parser never saw the thinking end, so it filed everything as thinking.",
            "Match the parser to the model's template and to whether thinking is on.",
        ),
        "commentary": ("The model said what it would do, and stopped.", "Send back each message's phase."),
        "summary": (
            "The request for a summary offers the agent's tools, so the model went on working.",
            "Send that request with no tools, or with the tool choice `none`.",
        ),
        "blank": (
            "The model left its final answer empty, and the application takes any such call for a success.",
            "Refuse an empty answer, and ask the model again.",
        ),
        "agent": ("The agent swallowed an error, or does not pass its model's output on.", "Look in its log."),
        "swallowed": (
            "The model wrote something, and the server's parser discarded it.",
            "Send the request again without tools, or with the parser off, to see what it wrote.",
        ),
    },
)
CUT_BY_LIMIT = FindingKind(
    code="cut-by-limit",
    group="outcome",
    severity="note",
    title="a limit stopped the reply",
    cause="It reached the output limit of the request.",
    advice="Raise the limit, or ask the model to go on.",
    when={
        "server": (
            "The server has a limit of its own, or the context window is full.",
            "Set the output limit yourself, and check the size of the context.",
        ),
        "call": (
            "The output limit came while the model was writing a tool call, so its arguments are empty or incomplete.",
            "Raise the limit, and never run the last call of a reply that a limit stopped.",
        ),
        "hidden": ("The server or a gateway reports a plain stop for every ending.", "Raise the limit."),
        "hollow": (
            "The model goes on with tokens that have no text, as its stop token is not known to the server.",
            "Check the model's stop tokens and template.",
        ),
    },
    manual="A warning if it spoils JSON or a call, or is not the request's own limit.",
)
THINKING_REPEATED = FindingKind(
    code="thinking-repeated",
    group="outcome",
    severity="warning",
    title="the answer repeats the thinking",
    cause="The server or a gateway sends the same text in both fields.",
    advice="Check its reasoning parser.",
)
MISPLACED_TEXT = FindingKind(
    code="misplaced-text",
    group="outcome",
    severity="warning",
    title="the answer holds text that is no answer",
    cause="A gateway turns its upstream's error into a reply, so clients take it for success.",
    advice="Pass errors on as errors.",
    when={
        "echo": ("The server decodes the prompt along with what the model wrote.", "Decode only the new tokens."),
        "arguments": ("The server's tool parser also passes on what it parsed.", "Update or change the parser."),
    },
    manual="For an error, the prompt, or a call's arguments.",
)

_ERROR = re.compile(
    r'\s*(\{\s*("type":\s*"error",\s*)?"error":\s*\{|\[(\w{1,12} )?(?i:error)[:\]]'
    r"|(\w{1,12} )?Error( code)?: [45]\d\d\b)"
)
_GIVES_THE_ANSWER = re.compile(r"(?i)final|answer|respond|reply|completion")
_MOST_EVENTS_IN_AN_EMPTY_RUN = 12
_SHORTEST_ARGUMENTS = 16  # characters; shorter text may equal a call's arguments by chance
_SMALLEST_LIMIT = 16  # tokens; a reply may meet a smaller limit by chance
_MOST_CONTROL_TOKENS = 12  # that a model may write without any text
_ROOM_FOR_MEDIA = 16_000  # bytes of a reply with no text, beyond which it may hold a picture
_BYTES_IN_AN_EMPTY_EVENT = 1000  # at most
_LONG_THINKING = 200  # characters


def answer_of(turn: Turn, position: int) -> str:
    """The text, without what the model said on the way to it."""
    passages = turn.passages("text", position)
    return "".join(passage.text.at(position) for passage in passages if passage.voice != "commentary")


class SilentAgents(RunRule):
    """An agent may rightly answer with state or data alone, so a run is empty only if it does no more than end."""

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        is_bare_frame = turn.dialect_at(position).is_bare_frame
        if is_bare_frame is None or view.status != "done" or turn.parts_at(position):
            return
        if not 0 < view.events <= _MOST_EVENTS_IN_AN_EMPTY_RUN or not _answers_a_user(turn, position):
            return
        if finish_meaning(view.finish_reason).kind not in ("stopped", "unknown"):
            return
        items = (self.timeline.entry(event).item for event in turn.events[: view.events])
        if all(is_bare_frame(jsontext.as_object(jsontext.loads_or(item.data))) for item in items if item):
            evidence = f"its {units.counted(view.events, 'event')} only start and end the run"
            self.findings.add(NO_ANSWER, evidence, self.end_of(turn, position), known=position, case="agent")


def _answers_a_user(turn: Turn, position: int) -> bool:
    request = turn.request_at(position)
    return bool(request and request.new_messages and request.new_messages[-1].role == "user")


class MisplacedText(RunRule):
    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        text, prompt = view.text.strip(), (view.prompt or "").strip()
        if not (text and turn.dialect_at(position).provider) or turn.request.demands.json:
            return
        if _ERROR.match(text) and "error" not in prompt.lower():
            case = ""
        elif _echoes_the_question(text, prompt):
            case = "echo"
        elif len(text) >= _SHORTEST_ARGUMENTS and any(_spells(text, call.arguments) for call in view.tool_calls):
            case = "arguments"
        else:
            return
        at = next(iter(turn.passages("text", position))).position
        self.findings.add(MISPLACED_TEXT, f"it starts with {jsontext.dumps(text[:80])}", at, known=position, case=case)


def _echoes_the_question(text: str, prompt: str) -> bool:
    is_a_long_question = len(prompt) >= DISTINCTIVE and prompt.endswith("?")
    return is_a_long_question and text.startswith(prompt) and len(text) > len(prompt) + 8


def _spells(text: str, arguments: Json) -> bool:
    """Whether the text is these arguments, as JSON or as their values alone."""
    values = "".join(jsontext.display(value) for _, value in leaves(arguments))
    return jsontext.loads_or(text) == arguments or "".join(text.split()) == "".join(values.split())


class Answers(RunRule):
    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        finish = finish_meaning(view.finish_reason).kind
        if view.status != "done" or not turn.dialect_at(position).provider or finish in ("filter", "failure", "pause"):
            return
        if turn.request.demands.may_have_no_text or self.timeline.observed.has_fault(turn.number, position):
            return
        self._check_ending(turn, view, finish, position)
        if len(view.thinking) >= _LONG_THINKING and view.thinking.strip() in view.text:
            evidence = f"all {len(view.thinking):,} characters of the thinking are in the text too"
            self.findings.add(THINKING_REPEATED, evidence, self.end_of(turn, position), known=position)

    def _check_ending(self, turn: Turn, view: TurnView, finish: str, position: int) -> None:
        has_text = bool(view.text.strip())
        has_answer = any((has_text, view.tool_calls, view.vendor_tool_calls, view.refusal, view.other_choices))
        if not has_answer and finish != "calls":
            if view.thinking or (turn.finish and not _may_hold_media(turn, view)):
                self._report_empty(turn, view, position, is_at_limit=finish == "limit")
        elif finish == "limit" and (turn.request.is_parsed or not view.tool_calls):
            self._report_limit(turn, view, position)
        elif finish == "stopped" and has_text and not view.tool_calls:
            self._check_plain_stop(turn, view, position)
        elif not has_text and len(view.tool_calls) == 1 and _is_a_blank_answer(call := view.tool_calls[0]):
            evidence = f"it only calls {call.name} with {call.arguments_raw}"
            self.findings.add(NO_ANSWER, evidence, self.end_of(turn, position), known=position, case="blank")

    def _check_plain_stop(self, turn: Turn, view: TurnView, position: int) -> None:
        limit, text = turn.request.demands.limit, view.text.strip()
        if not answer_of(turn, position).strip():
            evidence = f"it ends after only commentary: {jsontext.dumps(text[-60:])}"
            self.findings.add(NO_ANSWER, evidence, self.end_of(turn, position), known=position, case="commentary")
        elif limit and view.tokens.output == limit.value >= _SMALLEST_LIMIT and text[-1] not in ".!?。}":
            reason, ending = jsontext.dumps(view.finish_reason), jsontext.dumps(text[-60:])
            self.findings.add(
                CUT_BY_LIMIT,
                f"it ends with {reason} at exactly its {limit.value:,} tokens: {ending}",
                self.end_of(turn, position),
                known=position,
                severity="warning",
                case="hidden",
                blame=Blame(limit.pointer),
            )

    def _report_empty(self, turn: Turn, view: TurnView, position: int, *, is_at_limit: bool) -> None:
        written, reasoning = view.tokens.output or 0, view.tokens.reasoning or 0
        thinking, limit = view.thinking.strip(), turn.request.demands.limit
        case, blame = "", None
        if is_at_limit:
            case = "limit"
            blame = Blame(limit.pointer) if limit else None
        elif thinking:
            case = "channel"
        elif written - reasoning > _MOST_CONTROL_TOKENS:
            case = "swallowed"
        evidence = f"it ends with {jsontext.dumps(view.finish_reason)}"
        if thinking:
            held = ", which holds a tool call" if has_tool_markup(view.thinking) else ""
            evidence += f" after only thinking{held}: {jsontext.dumps(thinking[-60:])}"
        elif written:
            evidence += f" after {units.counted(written, 'output token')}"
            if reasoning:
                evidence += f", {reasoning:,} of them reasoning"
        self.findings.add(NO_ANSWER, evidence, self.end_of(turn, position), known=position, case=case, blame=blame)

    def _report_limit(self, turn: Turn, view: TurnView, position: int) -> None:
        limit, written = turn.request.demands.limit, view.tokens.output
        case = "server" if _is_the_servers_limit(turn.request, written) else ""
        evidence = f"it ends with {jsontext.dumps(view.finish_reason)}"
        if written:
            evidence += f" after {written:,} tokens"
        if limit:
            evidence += f"; the request allows {limit.value:,}"
        elif case == "server":
            evidence += "; the request sets no limit"
        characters = len(view.text) + len(view.thinking) + sum(len(call.arguments_raw) for call in view.tool_calls)
        if _are_most_tokens_empty(view, characters):
            case = "hollow"
            evidence += f"; all of them came to {units.counted(characters, 'character')}"
        elif not case and (call := _call_cut_short(turn, position)):
            case = "call"
            evidence += f"; the call to {call.name} has only {call.arguments_raw[-60:] or 'empty arguments'}"
        self.findings.add(
            CUT_BY_LIMIT,
            evidence,
            self.end_of(turn, position),
            known=position,
            severity="warning" if case or _is_json_cut(turn.request, view) else "note",
            case=case,
            blame=Blame(limit.pointer) if limit else None,
        )


def _is_a_blank_answer(call: ToolCallView) -> bool:
    values = jsontext.as_object(call.arguments).values()
    is_blank = bool(values) and all(isinstance(value, str) and not value.strip() for value in values)
    return is_blank and bool(_GIVES_THE_ANSWER.search(call.name))


def _may_hold_media(turn: Turn, view: TurnView) -> bool:
    return turn.streams[-1].size >= _ROOM_FOR_MEDIA + _BYTES_IN_AN_EMPTY_EVENT * view.events


def _is_the_servers_limit(request: TurnRequest, written: int | None) -> bool:
    """Whether the request sets no limit, or one that the reply stopped well short of."""
    if not request.is_parsed:
        return False
    limit = request.demands.limit
    return limit is None or (written or limit.value) < 0.9 * limit.value


def _are_most_tokens_empty(view: TurnView, characters: int) -> bool:
    tokens = (view.tokens.output or 0) - (view.tokens.reasoning or 0)
    return tokens > 100 + 2 * characters and view.events > 30 + characters


def _call_cut_short(turn: Turn, position: int) -> ToolCallView | None:
    """Return the call that the model was writing. Some servers give `{}` in place of arguments that do not parse."""
    parts = turn.standing(position)
    if not (parts and isinstance(parts[-1], ToolCall)) or parts[-1].vendor:
        return None
    call = parts[-1].view(position)
    return call if isinstance(call.arguments, str) or not call.arguments else None


def _is_json_cut(request: TurnRequest, view: TurnView) -> bool:
    """Whether the answer should have been JSON, or a call's arguments do not parse."""
    if request.demands.json:
        return True
    return request.is_parsed and any(isinstance(call.arguments, str) for call in view.tool_calls)
