"""Find a prompt that tells the model to use a tool which the request does not let it use.

Prompts speak of tools in many ways, and few of those are an order to call one. So only plain orders count, and any
sign that the tool reaches the model in another way is enough to stay quiet.

    Save each plan with the save_file tool.             reported, if there is no such tool
    Call `lookup` before you answer.                    reported
    If you have a save_file tool, use it.               quiet: it may well be absent
    Use the save_file tool, as in <save_file>...        quiet: the prompt itself defines it, for calls as text
"""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import islice

from msgspec import Struct

from ratatoskr.analysis.baseline.effects import has_a_verb
from ratatoskr.analysis.check.findings import Blame, Findings
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.analysis.check.rules.demands import are_all_tools_known
from ratatoskr.analysis.check.rules.markup import has_tool_markup
from ratatoskr.core import jsontext, units
from ratatoskr.dialects.facts import Severity
from ratatoskr.dialects.vendors import is_proprietary
from ratatoskr.timeline.request import TurnRequest
from ratatoskr.timeline.turn import Turn, TurnView

TOOL_UNAVAILABLE = FindingKind(
    code="tool-unavailable",
    group="prompts",
    severity="warning",
    title="the prompt asks for a tool that the model cannot call",
    explanation="""
        The prompt tells the model to use a tool, but the request does not offer that tool, or has a setting that
        rules out calls. The model often pretends that it used the tool, and makes up the result.

        Only plain instructions in English are recognised. It is a note in a long prompt that comes with other tools.
    """,
    example="""
        request    <-- it has no tools
          system: Look tides up with the tide_table tool.
          user: When is high tide?
        reply
          assistant: At noon, I think.
    """,
    cause=(
        "The tools were never passed to the model, or their list was empty, perhaps because an MCP connection failed."
    ),
    advice="Pass the tools with this request, or take the tool out of the prompt.",
    when={
        "left out": (
            "The tool was not registered, or a filter removed it, and the prompt still asks for it.",
            "Add the tool to the request, or take it out of the prompt.",
        ),
        "none listed": (
            "The MCP server started, but has no tools. It may lack a variable or a setting that it has in your shell.",
            "Start it with the `env` and the folder that the client gives it, and read its stderr.",
        ),
        "renamed": (
            "The request and the prompt use different names for the tool.",
            "Use the same name in both places.",
        ),
        "forbidden": ("The tool choice forbids every call.", 'Leave the tool choice out, or set it to "auto".'),
        "format": (
            "Servers of open models force all output into the response format, "
            "so the model has no way to write a call.",
            "Leave the response format out until the model has finished with its tools.",
        ),
    },
    persists=True,
)

_WORD = r"[A-Za-z][\w.-]{0,62}\w"
_IDENTIFIER = r"[A-Za-z][a-z\d]{0,30}(?:_[A-Za-z\d]{1,30}|[A-Z][a-z\d]{1,30}){1,8}"  # save_file or saveFile
_QUOTE = r"""(?:[`"']|\*\*)"""
_VERB = r"\b(?i:use|using|call|calling|invoke|with|via|through|access to|have) (?:the |your |an? )?"
_ORDER = re.compile(
    "|".join(
        [
            rf"{_VERB}(?:{_QUOTE}({_WORD})(?:\(\))?{_QUOTE}|({_IDENTIFIER})) tool\b",
            rf"{_VERB}tool (?:called |named )?(?:{_QUOTE}({_WORD}){_QUOTE}|({_IDENTIFIER})\b)",
            rf"\b(?i:call|invoke|use) (?:the )?(?:`({_WORD})`|({_IDENTIFIER})\b)(?![(.]\w|\()",
            rf"{_VERB}([A-Za-z]{{3,20}}) tool\b",
        ]
    )
)
_NEGATION = re.compile(r"(?i)(?:\b(?:not|never|no|cannot|without|avoid|instead of)|n['’]t)\b[^,;:]*\Z")
_HEDGE = re.compile(
    r"(?i)\b(?:unavailable|disabled|e\.g|example|such as)\b"
    r"|\b(?:if|when|where|whether)\b.{0,80}\b(?:available|have|has|provided|present|enabled|exists?|offered|given)\b"
)
_ABOUT_CODE = re.compile(r"(?i)\b(?:code|script|python|javascript|typescript|method|class|import|library|module)\b")
_CALLS_AS_TEXT = re.compile(r"(?im)^\W*action(?: input)?\W*:|<tools?>|\"(?:tool|tool_name|action|function)\"\s*:")
_FINDS_TOOLS = re.compile(r"(?i)tools?_?search|(?:search|find|load|list|call|use|run|execute)_?(?:mcp_?)?tool")
_SHELL = re.compile(r"(?i)bash|shell|terminal|exec|command")  # with such a tool, the name may be a program's
_SENTENCE_END = re.compile(r"[.!?]\s|\n")

_STOCK_PROMPT = 8000  # characters; a longer prompt is often written once for every choice of tools
_SHORT_QUESTION = 1000  # characters; a longer one may quote another conversation
_MOST_ORDERS = 50
_REACH = 200  # characters on each side of an order that are read


class _Order(Struct, frozen=True, kw_only=True):
    """A place where a prompt tells the model to use a tool."""

    name: str
    index: int  # of the element
    offset: int
    words: str
    is_explicit: bool  # it says "tool". Otherwise it may be about a function in code that the model is to write
    is_exact: bool  # it spells a name. "The search tool" may be any of those on offer


class _Obstacle(Struct, frozen=True):
    case: str
    words: str
    severity: Severity = "warning"
    pointer: str = ""  # of the parameter at fault, if it is not the prompt or the tools


class NamedTools(RunRule):
    """Reads only a conversation's first request. `tool_offers.py` follows the tools from there on."""

    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._without_orders: set[int] = set()  # the meanings of such texts

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        request = turn.request
        if not (request.is_parsed and request.dialect.provider) or view.status != "done" or turn.continues:
            return
        if request.dialect.is_log or request.has("call"):  # a log may lack the tools, and a summary needs none
            return
        for order in self._orders(request):
            if obstacle := _obstacle(order, request, view):
                self._report(order, obstacle, turn, position)
                return

    def _orders(self, request: TurnRequest) -> Iterator[_Order]:
        for index, digest in enumerate(request.digests):
            is_short_question = (digest.kind, digest.role) == ("text", "user") and digest.size <= _SHORT_QUESTION
            if digest.meaning in self._without_orders or not (digest.kind == "system" or is_short_question):
                continue
            if is_short_question and not any(_ORDER.search(message.text) for message in request.new_messages[-2:]):
                continue  # these are in memory, so the body need not be read
            orders = list(_orders_in(jsontext.as_text(request.element(index).value), index))
            if not orders:
                self._without_orders.add(digest.meaning)
            yield from (order for order in orders if order.is_explicit or digest.kind == "system")

    def _report(self, order: _Order, obstacle: _Obstacle, turn: Turn, position: int) -> None:
        element = turn.request.element(order.index)
        blame = Blame(element.pointer, offset=order.offset, quote=order.name)
        self.findings.add(
            TOOL_UNAVAILABLE,
            f"the {element.role} message says {jsontext.dumps(order.words)}, but {obstacle.words}",
            turn.position,
            known=position,
            severity=obstacle.severity,
            case=obstacle.case,
            blame=Blame(obstacle.pointer) if obstacle.pointer else blame,
        )


def _orders_in(text: str, index: int) -> Iterator[_Order]:
    for match in islice(_ORDER.finditer(text), _MOST_ORDERS):
        before = _SENTENCE_END.split(text[max(match.start() - _REACH, 0) : match.start()])[-1]
        after = _SENTENCE_END.split(text[match.end() : match.end() + _REACH])[0]
        is_in_a_fence = text.count("```", 0, match.start()) % 2 == 1
        if is_in_a_fence or _NEGATION.search(before) or _HEDGE.search(before + match[0] + after):
            continue
        group = match.lastindex or 0
        order = _Order(
            name=match[group],
            index=index,
            offset=match.start(group),
            words=match[0],
            is_explicit="tool" in match[0].split(),
            is_exact=group != _ORDER.groups,
        )
        if (order.is_explicit and order.is_exact) or has_a_verb(order.name):
            yield order


def _obstacle(order: _Order, request: TurnRequest, view: TurnView) -> _Obstacle | None:
    """What keeps the model from doing as it was told, if anything does."""
    if any(name.endswith(order.name.rpartition(".")[2]) for name in request.tools):  # clients add a server's name
        return None if view.tool_calls else _obstacle_in_the_parameters(request)
    prompt = jsontext.as_text(request.element(order.index).value)
    if not are_all_tools_known(request) or _is_offered_in_another_way(order, prompt, request):
        return None
    if not request.tools:
        return _Obstacle("", "the request has no tools")
    if not order.is_exact:
        return None
    if near := get_close_matches(order.name, request.tools, 1, cutoff=0.8):
        return _Obstacle("renamed", f"the request's tool is called {near[0]}")
    words = f"{order.name} is not among the request's {units.counted(len(request.tools), 'tool')}"
    return _Obstacle("left out", words, "note" if len(prompt) > _STOCK_PROMPT else "warning")


def _obstacle_in_the_parameters(request: TurnRequest) -> _Obstacle | None:
    choice, answer_format = request.demands.tool_choice, request.demands.json
    if choice and choice.value == "none":
        return _Obstacle("forbidden", 'the tool choice is "none"', pointer=choice.pointer)
    if answer_format and not is_proprietary(request.model or ""):
        return _Obstacle("format", "the answer must be JSON, and the reply has no call", pointer=answer_format.pointer)
    return None


def _is_offered_in_another_way(order: _Order, prompt: str, request: TurnRequest) -> bool:
    """Whether it is to be called as text or in code, or is reached through another tool."""
    name = re.escape(order.name)
    is_defined = re.search(rf"""(?m)<{name}\b|[=:] ?["']?{name}["'>]|\b{name}\([^)]|^#+ *{name}\b""", prompt)
    if is_defined or has_tool_markup(prompt) or _CALLS_AS_TEXT.search(prompt):
        return True
    if not order.is_explicit and (_ABOUT_CODE.search(prompt) or any(map(_SHELL.search, request.tools))):
        return True
    if any(_FINDS_TOOLS.search(tool) for tool in request.tools):
        return True
    definitions = (jsontext.dumps(request.tool_definition(tool).value) for tool in request.tools.values())
    return any(re.search(rf"\b{name}\b", definition) for definition in definitions)
