"""Find a model's own markup for reasoning and tool calls in its answer, where the server should have parsed it."""

import re

from ratatoskr.check.findings import Findings
from ratatoskr.dialects import vendors
from ratatoskr.dialects.facts import Ask, Severity
from ratatoskr.safetext import safe_line
from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.timeline.turn import Turn

# No pattern looks past its own end, so each matches as soon as its last character has come.
_THINK = r"</?(?:seed:)?(?:think|thinking|thought)>|◁/?think▷|\[/?THINK\]|<\|channel\|>analysis|<\|begin_of_thought\|>"
_TOOL = (
    r"<(?:\w{1,12}:)?(?:tool_calls?|function_calls?|tool_use|tool_code|TOOLCALL)>(?:\s{0,16}[{<\[]|\n?\w)"
    r"|<function=[\w.-]{1,64}>|<invoke name=\"|\[TOOL_CALLS\] ?[\[{]|\[TOOL_CALLS\]\w|<\|python_tag\|>"
    r"|<\|tool_call|<｜tool▁call|<｜DSML｜|<\|channel\|>commentary to=|```tool_code"
)
_MARKUP = re.compile(f"{_THINK}|{_TOOL}")  # with no groups, which would stop the engine from skipping ahead
_BARE_CALL = re.compile(
    r'\s*\[?\s*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([\w.-]+)",\s*"(?:arguments|parameters)":\s*\{'
)
_FENCE = re.compile(r"^[ \t]*(?:```|~~~)", re.MULTILINE)
_OPENING = re.compile(r"[<◁\[](?:seed:)?(?:think|thinking|thought|THINK)[>▷\]]")
_LONGEST_MARKUP = 160
_MOST_EXAMINED = 100  # in one passage
_SHORTEST_REASONING = 20


class Markup:
    __slots__ = ("_examined", "_findings", "_in_fence", "_is_thinking", "_line_start", "_matched", "_text", "_turn")

    def __init__(self, findings: Findings, turn: Turn, text: GrowingText) -> None:
        self._findings = findings
        self._turn = turn
        self._text = text
        self._matched = self._line_start = self._examined = 0
        self._in_fence = self._is_thinking = False

    def advance(self, start: int, end: int) -> None:
        base = max(start - _LONGEST_MARKUP, self._matched)
        window = self._text.slice(base, end)
        if base == 0 and (call := _BARE_CALL.match(window, 0, _LONGEST_MARKUP)):
            self._matched = call.end()
            self._check_bare_call(call)
        for match in _MARKUP.finditer(window, max(self._matched - base, 0)):
            if self._examined >= _MOST_EXAMINED:
                return
            self._examined += 1
            self._matched = base + match.end()
            line = self._line_before(base + match.start())
            if self._in_fence or line.count("`") % 2 or line.endswith(('"', "'", "“", "(")):
                continue
            if re.fullmatch(_THINK, match[0]):
                self._check_think_tag(match[0], line, base + match.start())
            else:
                self._report("tool-markup", match[0], base + match.start())

    def _line_before(self, offset: int) -> str:
        """The line up to `offset`. On the way it follows code fences, in which markup is only being shown."""
        passed = self._text.slice(self._line_start, offset)
        cut = passed.rfind("\n") + 1
        self._in_fence ^= len(_FENCE.findall(passed, 0, cut)) % 2 == 1
        self._line_start += cut
        return passed[cut:]

    def _check_think_tag(self, tag: str, line: str, offset: int) -> None:
        closes = "/" in tag
        if closes and self._is_thinking:
            self._is_thinking = False
            return
        opened = max((opening.end() for opening in _OPENING.finditer(line)), default=None) if closes else None
        is_a_word_in_a_sentence = line.endswith(" ") and not line.isspace() and (not closes or line[-2:-1].isalnum())
        if is_a_word_in_a_sentence or (opened and len(line) - opened < _SHORTEST_REASONING):
            return
        self._is_thinking = not closes
        self._report("think-tags", tag, offset, "note" if self._is_a_habit(tag, offset) else None)

    def _is_a_habit(self, tag: str, offset: int) -> bool:
        position = self._text.position_of(offset)
        if "thinking>" in tag:
            return vendors.writes_thinking_tags(self._turn.model.at(position) or "")
        parameters = (self._ask() or Ask()).parameters
        return tag == "</think>" and self._turn.dialect_at(position).leaves_think_tag(parameters)

    def _check_bare_call(self, call: re.Match[str]) -> None:
        """JSON in the shape of a call may be just what was wanted, unless it names a tool on offer."""
        ask = self._ask()
        if ask is None or any(tool.name == call[1] for tool in ask.tools):
            self._add("tool-markup", call[0].strip(), 0)

    def _report(self, code: str, markup: str, offset: int, severity: Severity | None = None) -> None:
        ask = self._ask()
        said = [ask.system, *(message.text for message in ask.messages if message.role == "user")] if ask else []
        name = re.split(r"[>\]▷= ]", markup.replace("/", ""))[0]
        was_asked_for = any(name in text for text in said)
        self._add(code, markup, offset, "note" if was_asked_for else severity)

    def _add(self, code: str, markup: str, offset: int, severity: Severity | None = None) -> None:
        evidence = f"{safe_line(markup, 60)} at character {offset:,} of the text"
        position, known = self._text.position_of(offset), self._text.position_of(self._matched - 1)
        self._findings.add(code, evidence, position, known=known, severity=severity)

    def _ask(self) -> Ask | None:
        return self._findings.timeline.ask(self._turn.streams[0]) if self._turn.asked else None
