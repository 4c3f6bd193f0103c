"""Follow what a conversation lets its model do: tools that are taken away, and a tool choice that stays forced.

Applications do both on purpose, for example to get a last answer or a structured one. So neither is reported until a
reply shows that it did harm.
"""

import re

from msgspec import Struct

from ratatoskr.analysis.check.findings import Blame, Findings
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.analysis.check.rules.markup import has_tool_markup
from ratatoskr.core import jsontext
from ratatoskr.core.names import words_of
from ratatoskr.dialects.demands import Demand
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.timeline.digests import hash_of
from ratatoskr.timeline.request import Change
from ratatoskr.timeline.turn import ToolCallView, Turn, TurnView, has_failed

TOOLS_WITHDRAWN = FindingKind(
    code="tools-withdrawn",
    group="history",
    severity="warning",
    title="tools were removed while the model still needed them",
    explanation="""
        An earlier request offered tools that this one does not. The model still sees calls in the history, so it
        tries to make another.

        It is reported only if the reply shows harm: it calls the missing tool, writes a call as text, is empty, or
        says that it has no tools.
    """,
    example="""
        request
          tools: tide, wind
          user: Can I sail at high tide?
        reply
          call c1: tide {}
        request    <-- the tools are gone
          (the conversation so far)
          result c1: At noon.
        reply
          assistant: I have no tools to find the wind.
    """,
    cause=(
        "A step limit removed the tools without telling the model, "
        "or the application sends them only in the first request."
    ),
    advice="Send the tools with every request. To end a loop, add a message that says that no more calls can be made.",
    when={
        "some": (
            "The tool was removed, but the history or the prompt still shows it to the model.",
            "Keep offering the tool, or tell the model that it is gone.",
        ),
    },
    persists=True,
)
TOOL_CHOICE_STUCK = FindingKind(
    code="tool-choice-stuck",
    group="history",
    severity="warning",
    title="the tool choice forces a call on every turn",
    explanation="""
        Request after request forces the model to call a tool, although it already has the result. The model is never
        allowed to answer, so the loop runs until it reaches a step limit.
    """,
    example="""
        request
          tools: tide
          tool_choice: required
          user: When is high tide?
        reply
          call c1: tide {}
        request
          tools: tide
          tool_choice: required    <-- this should now be "auto"
          (the conversation so far)
          result c1: At noon.
        reply
          call c2: tide {}
        request
          tools: tide
          tool_choice: required
          (the conversation so far)
          result c2: At noon.
        reply
          call c3: tide {}
    """,
    cause="The tool choice was meant for the first request, but it is sent again with each result.",
    advice=(
        'Set the tool choice back to "auto" once the tool has been called, '
        "or offer a tool with which the model can finish."
    ),
    persists=True,
)

_HAS_NO_TOOLS = re.compile(
    r"(?i)\b(?:no|(?:do not|don['’]t|no longer) have(?: access to)?(?: any| the| an?)?) "
    r"(?:\S+ )?(?:tools?|functions?)\b"
)
_FINISHES = re.compile(
    r"final|finish|done|answer|respond|response|reply|submit|complete|completion|result|output|terminate|stop|exit|end"
)
_ASKS_FOR_ANOTHER_TRY = re.compile(r"(?i)try again|validation error|invalid")
_FORCED_TURNS = 3
_READ = 2000  # characters at each end of a reply


class _Withdrawal(Struct, frozen=True):
    turn: Turn  # the first that lacks the tool
    change: Change


class WithdrawnTools(RunRule):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._withdrawn: dict[int, dict[str, _Withdrawal]] = {}  # by thread and the tool's name

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        request = turn.request
        if not (request.is_parsed and turn.continues):
            return
        withdrawn = self._withdrawn.setdefault(turn.thread.number, {})
        for change in request.dropped():
            if change.was and change.was.kind == "tool":
                withdrawn[change.was.name] = _Withdrawal(turn, change)
        if not withdrawn or view.status != "done":
            return
        offered = request.tools
        for name in offered.keys() & withdrawn.keys():
            del withdrawn[name]
        if wish := _wish_for_a_tool(view, list(withdrawn), has_others=bool(offered)):
            name, words = wish
            self._report(name, withdrawn[name], words, turn, position)

    def _report(self, name: str, withdrawal: _Withdrawal, words: str, turn: Turn, position: int) -> None:
        has_others = bool(turn.request.tools)
        lack = f"no longer offers {name}" if has_others else f"has no tools, though earlier turns offered {name}"
        since = "" if withdrawal.turn is turn else f"since turn {withdrawal.turn.number}, "
        change = withdrawal.change
        self.findings.add(
            TOOLS_WITHDRAWN,
            f"{since}the request {lack}, and the reply {words}",
            turn.position,
            known=position,
            case="some" if has_others else "",
            blame=Blame(withdrawal.turn.request.pointer(change), change.origin),
        )


def _wish_for_a_tool(view: TurnView, withdrawn: list[str], *, has_others: bool) -> tuple[str, str] | None:
    """The withdrawn tool that a reply wants, and words for how it shows that."""
    text = view.text[:_READ] + view.text[_READ:][-_READ:]
    for name in withdrawn:
        if any(call.name == name for call in view.tool_calls):
            return name, "calls it"
        if _is_called_as_text(name, text):
            return name, "writes a call to it as text"
    words = "" if has_others or not withdrawn else _wish_for_any_tool(view, text)
    return (withdrawn[0], words) if words else None


def _is_called_as_text(name: str, text: str) -> bool:
    if name not in text:
        return False
    is_structured = text.lstrip().startswith(("<", "[", "{", "`"))
    return has_tool_markup(text) or (
        is_structured and bool(re.search(rf"""(?:<|[=:] ?["']?){re.escape(name)}\b""", text))
    )


def _wish_for_any_tool(view: TurnView, text: str) -> str:
    if has_tool_markup(text):
        return "writes a call as text"
    if said := _HAS_NO_TOOLS.search(text):
        return f"says {jsontext.dumps(said[0])}"
    has_answer = any((text.strip(), view.tool_calls, view.vendor_tool_calls, view.refusal))
    return "" if has_answer or finish_meaning(view.finish_reason).is_short else "is empty"


class _ForcedTurns(Struct):
    """The turns in a row of one tool loop that had the same forced choice."""

    first: Turn
    latest: Turn
    count: int = 1
    calls: set[int] = set()  # hashes of the names and arguments


class StuckToolChoice(RunRule):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._forced: dict[int, _ForcedTurns] = {}  # by thread

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        if not (turn.request.is_parsed and view.tool_calls):
            return
        choice = turn.request.demands.tool_choice
        if choice is None or choice.value == "none":
            return
        forced = self._forced.get(turn.thread.number)
        if forced and _carries_on(turn, forced.latest, choice, position):
            forced.latest, forced.count = turn, forced.count + 1
        else:
            forced = self._forced[turn.thread.number] = _ForcedTurns(turn, turn)
        calls = {hash_of([call.name, call.arguments]) for call in view.tool_calls}
        is_repeated, forced.calls = calls <= forced.calls, forced.calls | calls
        if forced.count >= _FORCED_TURNS and _leaves_no_way_out(turn, choice, is_repeated=is_repeated):
            evidence = (
                f"the tool choice is {jsontext.display(choice.value)} in {forced.count} turns in a row from turn "
                f"{forced.first.number}, and the model calls {view.tool_calls[0].name} again though it has its result"
            )
            self.findings.add(TOOL_CHOICE_STUCK, evidence, turn.position, known=position, blame=Blame(choice.pointer))


def _carries_on(turn: Turn, earlier: Turn, choice: Demand, position: int) -> bool:
    """Whether a turn only brings back good results. After a failure or a new question, forcing again is right."""
    if turn.continues is not earlier or earlier.request.demands.tool_choice != choice:
        return False
    if any(message.role == "user" for message in turn.request.new_messages):
        return False
    calls = earlier.calls(position)
    return all(call.answered_in == turn.number and not _was_rejected(call.view(position)) for call in calls)


def _was_rejected(call: ToolCallView) -> bool:
    return has_failed(call) or bool(_ASKS_FOR_ANOTHER_TRY.search(jsontext.display(call.result)[:_READ]))


def _leaves_no_way_out(turn: Turn, choice: Demand, *, is_repeated: bool) -> bool:
    allowed = choice.value if isinstance(choice.value, list) else list(turn.request.tools)
    if any(_FINISHES.fullmatch(word) for name in allowed for word in words_of(name)):
        return False
    return is_repeated or (isinstance(choice.value, list) and len(allowed) == 1)
