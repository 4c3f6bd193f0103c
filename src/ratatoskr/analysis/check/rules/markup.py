"""Find a model's own markup for reasoning and tool calls in its answer, where the server should have parsed it."""

import re

from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule, TextRule
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects import vendors
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Severity
from ratatoskr.timeline.turn import Turn, TurnView

THINK_TAGS = FindingKind(
    code="think-tags",
    group="content",
    severity="warning",
    title="reasoning tags are in the answer",
    explanation="""
        The model marks its reasoning with tags such as `<think>`, and the server should move that into a separate
        field. Here it is still in the answer, so the user sees it, and code that parses the answer fails.

        It is not reported in code or in quotes. It is a note if the prompt mentions the tags, or if they are usual
        for the model.
    """,
    example="""
        request
          user: When is high tide?
        reply
          assistant: <think>The table says noon.</think>At noon.
    """,
    cause="The server's reasoning parser is off or does not match the model's template.",
    advice='Set `--reasoning-parser` (vLLM, SGLang), `--reasoning-format` (llama-server) or `"think": true` (Ollama).',
    mark=vendors.RAW_THINKING_MARKUP,
)
TOOL_MARKUP = FindingKind(
    code="tool-markup",
    group="content",
    severity="warning",
    title="the model wrote a tool call as plain text",
    explanation="""
        The model tried to call a tool, but the server did not recognise the call and returned it as text. The tool
        never runs, and the user sees raw markup.

        It is not reported in code or in quotes. It is a note if the prompt mentions the markup.
    """,
    example="""
        request
          tools: tide
          user: When is high tide?
        reply
          assistant: <tool_call>{"name": "tide", "arguments": {}}</tool_call>
    """,
    cause="The server's tool parser is off or does not match the model's template.",
    advice="Set `--enable-auto-tool-choice --tool-call-parser` (vLLM) or `--jinja` (llama-server), and send `tools`.",
    mark=vendors.RAW_CALL_MARKUP,
)

CONTROL_TOKEN = FindingKind(
    code="control-token",
    group="content",
    severity="warning",
    title="the model's control tokens leak into the reply",
    explanation="""
        A model uses special tokens to mark where messages start and end, and the server should remove them. One is
        still in the text or in a tool's name, so the user sees it or the tool is not found.

        It is not reported in code or in quotes.
    """,
    example="""
        request
          user: When is high tide?
        reply
          assistant: At noon.<|im_end|>
    """,
    cause="The server's chat template, stop tokens or tokeniser do not match the model.",
    advice="Use the model's own chat template, and a server version that knows the model.",
    mark=vendors.RAW_CONTROL_MARKUP,
)

# No pattern looks past its own end, so each matches as soon as its last character has come.
_THINK = "|".join(vendors.THINKING_MARKUP)
_TOOL = "|".join(vendors.CALL_MARKUP)
_CONTROL = "|".join(vendors.CONTROL_MARKUP)
_MARKUP = re.compile(f"{_THINK}|{_TOOL}|{_CONTROL}")  # with no groups, which would stop the engine from skipping ahead
# Looking for these is far quicker than the pattern.
_FIRST_CHARACTERS = {
    pattern.removeprefix("\\")[0]
    for pattern in (*vendors.THINKING_MARKUP, *vendors.CALL_MARKUP, *vendors.CONTROL_MARKUP)
}
_BARE_CALL = re.compile(
    r'\s*\[?\s*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([\w.-]+)",\s*"(?:arguments|parameters)":\s*\{'
)
_NAME_AND_ARGUMENTS = re.compile(r'(?m)^(?:[\[<][\w ]{0,20}[ :=] ?|[\[<])?([\w.-]{1,80})[\]>(]?\s{0,3}\{ ?"\w+":')
_FENCE = re.compile(r"^[ \t]*(?:```|~~~)", re.MULTILINE)
_OPENING = re.compile(vendors.THINKING_OPENER)
_LONGEST_MARKUP = 160
_MOST_EXAMINED = 100  # in one passage
_SHORTEST_REASONING = 20


def has_tool_markup(text: str) -> bool:
    return re.search(_TOOL, text) is not None


class MarkupAtTheEdges(RunRule):
    """A tool's name has no markup at all, and `</s>` is a token, not HTML, where it ends the text alone."""

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        for call in turn.calls(position):
            if re.search(r"<[|｜/\w]|[|｜]>|\[[A-Z_]+\]", name := call.name.at(position) or ""):
                evidence = f"a tool's name is {safe_line(name, 80)}"
                self.findings.add(CONTROL_TOKEN, evidence, call.name.position_at(position), known=position)
        if written := _call_in_another_format(turn, view):
            evidence = f"the text has {safe_line(written, 80)}, and the reply calls no tool"
            self.findings.add(TOOL_MARKUP, evidence, self.end_of(turn, position), known=position)
        if view.text.rstrip().endswith("</s>") and "<s>" not in view.text:
            self.findings.add(CONTROL_TOKEN, "the text ends with </s>", self.end_of(turn, position), known=position)


def _call_in_another_format(turn: Turn, view: TurnView) -> str:
    """Each model has its own markup, but all put the name of a tool on offer just before its arguments."""
    text = view.text
    if view.tool_calls or not turn.request.tools or "{" not in text:
        return ""
    if "```" in text or _MARKUP.search(text) or _BARE_CALL.match(text):
        return ""
    return next((call[0] for call in _NAME_AND_ARGUMENTS.finditer(text) if call[1] in turn.request.tools), "")


class Markup(TextRule):
    reads = ("text", "choice")
    _matched = 0  # the offset at which the latest markup ends
    _line_start = 0  # the offset up to which code fences were followed
    _examined = 0
    _in_fence = False
    _is_thinking = False

    def grow(self, new: str, start: int, upto: int) -> None:
        base = max(start - _LONGEST_MARKUP, self._matched)
        window = self.text.slice(base, start + len(new))
        if base == 0 and (call := _BARE_CALL.match(window, 0, _LONGEST_MARKUP)):
            self._matched = call.end()
            self._check_bare_call(call)
        if not any(first in window for first in _FIRST_CHARACTERS):
            return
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
                kind = TOOL_MARKUP if has_tool_markup(match[0]) else CONTROL_TOKEN
                self._report(kind, match[0], base + match.start())

    def _parsed_request(self) -> ParsedRequest | None:
        return self.turn.request.parse() if self.turn.request.is_parsed else None

    def _line_before(self, offset: int) -> str:
        """The line up to `offset`. On the way it follows code fences, in which markup is only being shown."""
        passed = self.text.slice(self._line_start, offset)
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
        self._report(THINK_TAGS, tag, offset, "note" if self._is_usual_for_the_model(tag, offset) else None)

    def _is_usual_for_the_model(self, tag: str, offset: int) -> bool:
        position = self.text.position_of(offset)
        if "thinking>" in tag:
            return vendors.writes_thinking_tags(self.turn.model.at(position) or "")
        parameters = (self._parsed_request() or ParsedRequest()).parameters
        return tag == "</think>" and self.turn.dialect_at(position).leaves_think_tag(parameters)

    def _check_bare_call(self, call: re.Match[str]) -> None:
        """Report an answer that is JSON shaped like a call, if it names a tool on offer or the request is unknown."""
        request = self._parsed_request()
        if request is None or any(tool.name == call[1] for tool in request.tools):
            self._add(TOOL_MARKUP, call[0].strip(), 0)

    def _report(self, kind: FindingKind, markup: str, offset: int, severity: Severity | None = None) -> None:
        request = self._parsed_request()
        said = (
            [request.system, *(message.text for message in request.messages if message.role == "user")]
            if request
            else []
        )
        name = re.split(r"[>\]▷= ]", markup.replace("/", ""))[0]
        was_asked_for = any(name in text for text in said)
        self._add(kind, markup, offset, "note" if was_asked_for else severity)

    def _add(self, kind: FindingKind, markup: str, offset: int, severity: Severity | None = None) -> None:
        evidence = f"the text has {safe_line(markup, 60)} at character {offset:,}"
        position, known = self.text.position_of(offset), self.text.position_of(self._matched - 1)
        self.findings.add(kind, evidence, position, known=known, severity=severity)
