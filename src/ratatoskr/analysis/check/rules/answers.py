"""Find a reply that ended well and gives its caller nothing, or less than it should."""

import re

from ratatoskr.analysis.check.damage import is_misread_utf8
from ratatoskr.analysis.check.findings import Blame
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.analysis.check.rules.markup import has_tool_markup
from ratatoskr.core import jsontext, units
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import leaves
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.dialects.vendors import is_proprietary
from ratatoskr.timeline.digests import DISTINCTIVE
from ratatoskr.timeline.request import TurnRequest
from ratatoskr.timeline.turn import ToolCall, ToolCallView, Turn, TurnView

NO_ANSWER = FindingKind(
    code="no-answer",
    group="outcome",
    severity="warning",
    title="the reply has no answer and no tool call",
    explanation="""
        The reply ended normally, but it has no text for the user and no tool call. The application gets no error, so
        it shows a blank answer or fails later, when it tries to use the text.
    """,
    example="""
        request
          user: When is high tide?
        reply
          reasoning: The table says noon.
          assistant: ""    <-- all of the reply is in the reasoning
    """,
    cause="The model stopped at once. Some models do that when the last message leaves them nothing to say.",
    advice="Look at the last messages of the request. Do not add the empty reply to the history.",
    when={
        "limit": (
            "The model used up the output limit on reasoning, before it began its answer.",
            "Raise the output limit, or lower the reasoning effort.",
        ),
        "channel": (
            "The server's reasoning parser never saw the thinking end, so it treated the whole reply as thinking.",
            "Use the parser that matches the model's chat template, and check whether thinking is meant to be on.",
        ),
        "thought": (
            "The model thought, and then ended its turn with nothing to say. The reply is complete.",
            "Accept it if silence was asked for. Otherwise add a message that asks for the answer, and try again.",
        ),
        "commentary": (
            "The model said what it was going to do, and then stopped.",
            "Send each message back with the `phase` field that it came with.",
        ),
        "summary": (
            "The request for a summary offers the agent's tools, so the model went on working.",
            "Send that request with no tools, or with the tool choice `none`.",
        ),
        "blank": (
            "The model called its answer tool with an empty answer, and the application accepts any such call.",
            "Reject an empty answer, and ask the model again.",
        ),
        "agent": (
            "The agent behind this server swallowed an error, or does not pass on its model's output.",
            "Look in that agent's log.",
        ),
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
    title="a token limit cut the reply short",
    explanation="""
        The model had not finished when it ran out of tokens. The request still succeeds, so an application that does
        not check the finish reason uses half an answer as if it were whole.

        It is a warning if the cut spoils JSON or a tool call, or if the limit is not the one that the request set.
    """,
    example="""
        request
          max_tokens: 4
          user: When is high tide?
        reply
          assistant: High tide is at
          finish_reason: length
    """,
    cause="The reply reached the output limit that the request sets.",
    advice="Raise the output limit, or ask the model to continue.",
    when={
        "server": (
            "The server has an output limit of its own, or the context window is full.",
            "Set the output limit in the request, and check the size of the context window.",
        ),
        "call": (
            "The model reached the output limit while it was writing a tool call, so the arguments are incomplete.",
            "Raise the output limit, and never run the last call of a reply that was cut short.",
        ),
        "hidden": (
            "The reply reached the output limit, but the server or a gateway reports every ending as a normal stop.",
            "Raise the output limit.",
        ),
        "hollow": (
            "The server does not know the model's stop token, so the model went on writing tokens that have no text.",
            "Check the model's stop tokens and chat template.",
        ),
    },
)
THINKING_REPEATED = FindingKind(
    code="thinking-repeated",
    group="outcome",
    severity="warning",
    title="the answer repeats the thinking",
    explanation="""
        All of the model's thinking appears again in its answer. The user reads reasoning that was meant to be hidden,
        and the next request pays for it twice.
    """,
    example="""
        request
          user: When is high tide?
        reply
          reasoning: «The moon is full, so I add an hour.  × 6»So it is at noon.
          assistant: «The moon is full, so I add an hour.  × 6»So it is at noon.
    """,
    cause="The server or a gateway sends the same text as both thinking and answer.",
    advice="Check that the server's reasoning parser matches the model.",
)
WRONG_CHARSET = FindingKind(
    code="wrong-charset",
    group="content",
    severity="warning",
    title="the answer was decoded in the wrong charset",
    explanation="""
        Each character of the answer outside ASCII arrives as two or more Latin letters and signs. The stream itself
        is valid UTF-8, so the damage was done before it was sent, and no setting of the client can undo it.
    """,
    example="""
        request
          user: Which harbours are open?
        reply 200
          assistant: BodÃ¸ and TromsÃ¸.    <-- the model wrote Bodø and Tromsø
    """,
    cause="A server or a gateway read UTF-8 bytes as Latin-1, and encoded the result again.",
    advice="Make it decode its upstream as UTF-8. Python's `requests` assumes Latin-1 for `text/event-stream`.",
)
MISPLACED_TEXT = FindingKind(
    code="misplaced-text",
    group="outcome",
    severity="warning",
    title="the answer holds text that does not belong there",
    explanation="""
        The text of the answer is really an error message, a copy of the prompt, or the arguments of a tool call. The
        application cannot tell, so it shows that text to the user and keeps it in the history.
    """,
    example="""
        request
          user: When is high tide?
        reply 200
          assistant: [ERROR: upstream overloaded]
    """,
    cause="A gateway turned an error from the model's server into an ordinary reply, so clients take it for a success.",
    advice="Make the gateway send an error status or an error event.",
    when={
        "echo": (
            "The server returns the prompt along with what the model wrote.",
            "Make the server decode only the new tokens.",
        ),
        "arguments": (
            "The server's tool parser made a call out of this text, and also left it in the answer.",
            "Update the server, or use another tool parser.",
        ),
    },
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
_READ_FOR_A_CHARSET = 2000  # characters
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
            evidence = (
                f"the stream has {units.counted(view.events, 'event')}, and does nothing but start and end the run"
            )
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
        self.findings.add(
            MISPLACED_TEXT, f"the answer starts with {jsontext.dumps(text[:80])}", at, known=position, case=case
        )


class WrongCharset(RunRule):
    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        answer, prompt = view.text[:_READ_FOR_A_CHARSET], (view.prompt or "")[:_READ_FOR_A_CHARSET]
        if is_misread_utf8(answer) and not is_misread_utf8(prompt):
            evidence = f"the answer starts with {jsontext.dumps(answer[:80])}"
            self.findings.add(WRONG_CHARSET, evidence, self.end_of(turn, position), known=position)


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
            evidence = f"all {len(view.thinking):,} characters of the thinking are also in the answer"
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
            evidence = f"the reply only calls {call.name} with {call.arguments_raw}"
            self.findings.add(NO_ANSWER, evidence, self.end_of(turn, position), known=position, case="blank")

    def _check_plain_stop(self, turn: Turn, view: TurnView, position: int) -> None:
        limit, text = turn.request.demands.limit, view.text.strip()
        if not answer_of(turn, position).strip():
            evidence = f"the reply holds only commentary, which ends with {jsontext.dumps(text[-60:])}"
            self.findings.add(NO_ANSWER, evidence, self.end_of(turn, position), known=position, case="commentary")
        elif limit and view.tokens.output == limit.value >= _SMALLEST_LIMIT and text[-1] not in ".!?。}":
            reason, ending = jsontext.dumps(view.finish_reason), jsontext.dumps(text[-60:])
            self.findings.add(
                CUT_BY_LIMIT,
                f"the finish reason is {reason}, "
                f"but the reply stops at exactly its limit of {limit.value:,} tokens, with {ending}",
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
            case = "thought" if is_proprietary(turn.model_at(position) or "") else "channel"
        elif written - reasoning > _MOST_CONTROL_TOKENS:
            case = "swallowed"
        evidence = f"the reply finishes with {jsontext.dumps(view.finish_reason)}"
        if thinking:
            held = " with a tool call in it" if has_tool_markup(view.thinking) else ""
            evidence += f" and holds only thinking{held}, which ends with {jsontext.dumps(thinking[-60:])}"
        elif written:
            evidence += f" after {units.counted(written, 'output token')}"
            if reasoning:
                evidence += f", {reasoning:,} of them reasoning"
        self.findings.add(NO_ANSWER, evidence, self.end_of(turn, position), known=position, case=case, blame=blame)

    def _report_limit(self, turn: Turn, view: TurnView, position: int) -> None:
        limit, written = turn.request.demands.limit, view.tokens.output
        case = "server" if _is_the_servers_limit(turn.request, written) else ""
        evidence = f"the reply finishes with {jsontext.dumps(view.finish_reason)}"
        if written:
            evidence += f" after {written:,} tokens"
        if limit:
            evidence += f"; the request allows {units.counted(limit.value, 'token')}"
        elif case == "server":
            evidence += "; the request sets no limit"
        characters = len(view.text) + len(view.thinking) + sum(len(call.arguments_raw) for call in view.tool_calls)
        if _are_most_tokens_empty(view, characters):
            case = "hollow"
            evidence += f"; those tokens hold only {units.counted(characters, 'character')}"
        elif not case and (call := _call_cut_short(turn, position)):
            case = "call"
            evidence += f"; the call to {call.name} has {_arguments_left(call)}"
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
    if not request.is_parsed or request.dialect.is_log:  # a log does not have the request's limit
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


def _arguments_left(call: ToolCallView) -> str:
    return f"only {call.arguments_raw[-60:]} as its arguments" if call.arguments_raw else "no arguments"


def _is_json_cut(request: TurnRequest, view: TurnView) -> bool:
    """Whether the answer should have been JSON, or a call's arguments do not parse."""
    if request.demands.json:
        return True
    return request.is_parsed and any(isinstance(call.arguments, str) for call in view.tool_calls)
