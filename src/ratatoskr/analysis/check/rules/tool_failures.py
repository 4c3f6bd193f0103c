"""Find a tool that failed, which a framework hides from all but the model.

There are two kinds of evidence: the text of the tool's result, and the exceptions that the probe saw in the user's code
while the call was open. Each call gets at most one finding:

    tool-exception        The result is the text of an exception that only a bug raises.
    swallowed-exception   The tool raised, and its result does not say that anything went wrong.
    tool-failed           The result is some other error. Tools report those on purpose, so it is a note.

A tool that runs commands or reads files rightly returns other programs' tracebacks, so its text is no evidence.
"""

import re
from typing import NamedTuple

from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.records import Raised
from ratatoskr.timeline.describe import describe_exception
from ratatoskr.timeline.program import own_frame
from ratatoskr.timeline.turn import ToolCall, ToolCallView, Turn, has_failed

TOOL_FAILED = FindingKind(
    code="tool-failed",
    group="outcome",
    severity="note",
    title="a tool's result is an error",
    explanation="""
        A tool reported an error to the model. That is often how it should work, and the model may correct its call.
        It is noted because a framework shows such errors to nobody but the model.
    """,
    example="""
        request
          tools: tide
          user: When is high tide in Obn?
        reply
          call c1: tide {"port": "Obn"}
        request
          tools: tide
          (the conversation so far)
          result c1: Error: no such port
        reply
          assistant: Do you mean Oban?
    """,
    cause="The tool failed, and the application gave the error to the model.",
    advice="Read the model's next reply, to see whether it recovered.",
    persists=True,
)
TOOL_EXCEPTION = FindingKind(
    code="tool-exception",
    group="outcome",
    severity="warning",
    title="a tool crashed, and the model got the exception as its result",
    explanation="""
        The tool's result is a stack trace, or an exception that points to a bug, such as `TypeError`. Many frameworks
        catch these and pass them to the model, so you see only an apology or a made-up answer.

        It is not reported for a tool that runs code or reads files, unless `ratatoskr run` saw the tool itself raise
        the exception.
    """,
    example="""
        request
          tools: tide
          user: When is high tide?
        reply
          call c1: tide {}
        request
          tools: tide
          (the conversation so far)
          result c1: Cannot read properties of undefined (reading 'tides')
        reply
          assistant: Sorry, I could not find that.
    """,
    cause="The tool's code has a bug. Its exception was caught and turned into text, so the run went on.",
    advice="Fix the tool. For a failure that you expect, return a message that the model can act on.",
    persists=True,
)
SWALLOWED_EXCEPTION = FindingKind(
    code="swallowed-exception",
    group="outcome",
    severity="warning",
    title="a tool raised an exception, and its result does not say so",
    explanation="""
        An exception was raised inside a tool, but the result that the model got looks normal. The model then gives a
        confident answer that is based on a fallback value.

        This is seen only in a Python or Node program that `ratatoskr run` started. It is not reported if your handler
        names the exception's type.
    """,
    example="""
        request
          tools: tide
          user: When is high tide?
        reply
          call c1: tide {}
        (the function tide raises AttributeError: Port has no attribute tides, and the program catches it)
        request
          tools: tide
          (the conversation so far)
          result c1: No tide today.
        reply
          assistant: There is no tide today.
    """,
    cause="Something caught the exception and carried on, so the model treats a fallback value as the real result.",
    advice=(
        "Fix the code that raised it. Catch only the exceptions that you expect, and tell the model when a tool fails."
    ),
    persists=True,
)

_READ = 2000  # characters at each end of a result
_SHOWN = 200
_QUOTED_OF_A_MESSAGE = 40
_MOST_EXCEPTIONS = 64  # the last ones before a result

_TYPES_OF_BUGS = (
    "AttributeError|TypeError|NameError|UnboundLocalError|KeyError|IndexError|ZeroDivisionError|RecursionError"
    "|ImportError|ModuleNotFoundError|ReferenceError|NullPointerException|NullReferenceException|NoMethodError"
)
# Frameworks often pass on only the message, so the runtimes' own wordings count too.
_BUG = re.compile(
    rf"\b(?:{_TYPES_OF_BUGS})[:(]|' object (?:has no attribute|is not \w+)|name '\w+' is not defined"
    r"|list index out of range|unsupported operand type|Cannot (?:read|set|destructure) propert"
    r"|[\w)] is not (?:a function|iterable)\b|nil pointer dereference|Object reference not set"
)
_STACK = re.compile(r"Traceback \(most recent call last\):|(?:\n|\\n)[ \t]+at \S.{0,200}:\d+|goroutine \d+ \[running\]")
# What may stand before an exception's text: nothing much, or the words with which frameworks introduce it.
_INTRODUCTION = re.compile(r"(?is)\W{0,8}[\w.']{0,60}(?: [\w.']{0,60})?|.{0,60}(?:error|exception|fail|panic).{0,160}")
_ADMITS_FAILURE = re.compile(
    r"(?i)error|exception|fail|unable|unavailable|invalid|could ?n.t|could not|cannot|not found"
)
_RELAYS_OUTPUT = re.compile(
    r"(?i)(?<![a-z])(?:bash|shell|terminal|exec(?:ute)?|run|eval(?:uate)?|repl|python|code|script|command|cmd|(?:py)?tests?"
    r"|build|read|view|cat|grep|files?|(?:file)?path|logs?|console|output|trace|issues?|errors?|agent|task)(?![a-z])"
)
_NAMES_OF_ANY_TOOL = ("execute", "_call", "_run", "_arun")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")


class _Verdict(NamedTuple):
    kind: FindingKind
    tool: str
    what: str  # what the tool did, such as "raised KeyError: 'sku'"
    raised: Raised | None


class FailedTools(RunRule):
    def request(self, turn: Turn, position: int) -> None:
        parent = turn.continues
        if parent is None:
            return
        answered = [call for call in parent.calls(position) if call.answered_in == turn.number]
        if not answered:
            return
        calls = [call.view(position) for call in answered]
        caught = self._caught_during(answered, position)
        # An exception that some result speaks of belongs to that call, and was not swallowed.
        untold = [raised for raised in caught if not any(_is_told_by(call, raised) for call in calls)]
        for call in calls:
            told = next((raised for raised in reversed(caught) if _is_told_by(call, raised)), None)
            own = next((raised for raised in untold if _was_raised_in(call, raised)), None)
            if verdict := _verdict(call, told, own):
                self._report(verdict, turn, position)
        unnamed = [raised for raised in untold if not any(_was_raised_in(call, raised) for call in calls)]
        if verdict := _swallowed_by_one_of(calls, unnamed):
            self._report(verdict, turn, position)

    def _caught_during(self, calls: list[ToolCall], position: int) -> list[Raised]:
        """Leave out a failure that a lone call got over: a request that goes well after it is a retry."""
        exceptions = self.timeline.program.exceptions
        first, last = exceptions.count_at(calls[0].position), exceptions.count_at(position)
        made = [turn for _, turn in calls[0].requests.upto(position)] if len(calls) == 1 else []
        recovered_at = max((turn.position for turn in made if turn.status_at(position) == "done"), default=-1)
        return [
            raised
            for at, raised in exceptions[max(first, last - _MOST_EXCEPTIONS) : last]
            if raised.caught and (at > recovered_at or _is_a_bug(raised))
        ]

    def _report(self, verdict: _Verdict, turn: Turn, position: int) -> None:
        source = own_frame(verdict.raised.frames) if verdict.raised else None
        evidence = f"{verdict.tool} {verdict.what}"
        self.findings.add(verdict.kind, evidence, turn.position, known=position, source=source, tool=verdict.tool)


def _verdict(call: ToolCallView, told: Raised | None, untold: Raised | None) -> _Verdict | None:
    """`told` is an exception that the call's result speaks of, and `untold` one of its own that the result does not."""
    text = _text_of(call)
    if told and _is_a_bug(told):
        return _Verdict(TOOL_EXCEPTION, call.name, f"raised {describe_exception(told)}", told)
    if _is_an_exception(text) and not _relays_output(call):
        return _Verdict(TOOL_EXCEPTION, call.name, f"returned {_shown(text)}", told or untold)
    if untold and _is_swallowed(untold, call):
        what = f"raised {describe_exception(untold)}, but returned {_shown(text)}"
        return _Verdict(SWALLOWED_EXCEPTION, call.name, what, untold)
    if told or has_failed(call):
        return _Verdict(TOOL_FAILED, call.name, f"returned {_shown(text)}", told or untold)
    return None


def _swallowed_by_one_of(calls: list[ToolCallView], exceptions: list[Raised]) -> _Verdict | None:
    """In JavaScript a tool is often just `execute`, so a stack shows that a tool raised, but not which."""
    for raised in exceptions:
        is_in_a_tool = any(frame.function.rpartition(".")[2] in _NAMES_OF_ANY_TOOL for frame in raised.frames)
        if is_in_a_tool and all(_is_swallowed(raised, call) for call in calls):
            names = " or ".join(dict.fromkeys(call.name for call in calls))
            return _Verdict(SWALLOWED_EXCEPTION, names, f"raised {describe_exception(raised)}", raised)
    return None


def _text_of(call: ToolCallView) -> str:
    text = jsontext.display(call.result)
    return text if len(text) <= 2 * _READ else f"{text[:_READ]}\n{text[-_READ:]}"


def _shown(text: str) -> str:
    """Of Python's traceback, the last line says the most."""
    text = without_keys(text).strip()
    return jsontext.dumps((text.rpartition("\n")[2] if text.startswith("Traceback") else text)[:_SHOWN])


# The exceptions that the probe saw.


def _was_raised_in(call: ToolCallView, raised: Raised) -> bool:
    """Whether a function on the stack has the tool's name. Clients add a server's name, as in `mcp__shop__price`.

    The time alone is not enough, because the program may have been doing other things too.
    """
    name = _plain(call.name)
    for frame in raised.frames:
        for part in frame.function.split("."):  # a class may be the tool, as in `PriceTool._run`
            function = _plain(part).removesuffix("_tool")
            if function and not frame.library and f"_{name}".endswith(f"_{function}"):
                return True
    return False


def _plain(name: str) -> str:
    return _WORD_START.sub("_", name).lower().replace("-", "_").strip("_")


def _is_told_by(call: ToolCallView, raised: Raised) -> bool:
    """Quotes and backslashes are left out, because a result may hold the message as JSON or as a `repr`."""
    message, text = (re.sub(r"""["'\\]""", "", words) for words in (raised.message.partition("\n")[0], _text_of(call)))
    if raised.type and raised.type.rpartition(".")[2] in text:
        return True
    is_distinctive = len(message.split()) > 1 or bool(_ADMITS_FAILURE.search(text))
    return bool(message) and is_distinctive and message[:_QUOTED_OF_A_MESSAGE] in text


def _is_a_bug(raised: Raised) -> bool:
    return bool(re.fullmatch(_TYPES_OF_BUGS, raised.type))


def _is_swallowed(raised: Raised, call: ToolCallView) -> bool:
    """A result such as "the shop is unavailable" owns up to a failure, but it still hides a bug."""
    return _is_a_bug(raised) or not (call.failed or _ADMITS_FAILURE.search(_text_of(call)[:_SHOWN]))


# The text of a result.


def _is_an_exception(text: str) -> bool:
    """Whether the result is an exception, and does not merely quote one somewhere."""
    starts = [match.start() for pattern in (_BUG, _STACK) if (match := pattern.search(text))]
    return bool(starts) and bool(_INTRODUCTION.fullmatch(text, 0, min(starts)))


def _relays_output(call: ToolCallView) -> bool:
    """Whether the tool's name or its arguments' names say that it runs or reads something."""
    names = " ".join([call.name, *jsontext.as_object(call.arguments)])
    return isinstance(call.arguments, str) or bool(_RELAYS_OUTPUT.search(_plain(names)))
