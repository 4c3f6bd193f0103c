"""Find what no author would write in a prompt: a placeholder that was never filled in, or a value such as `undefined`.

Both are easy to spot, and both are also written on purpose, in prompts about code and in descriptions of a format. So
each match is judged by what stands around it, and any sign that it is meant is enough to stay quiet.

    The customer is {customer_name}.         reported
    Answer in the form: Dear {name}, ...     quiet: it describes a format
    The customer is None.                    reported
    If nothing fits, answer None.            quiet: it is an instruction about that word
"""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice

from msgspec import Struct

from ratatoskr.analysis.check.candidates import Attempt, Candidate, RequestRule
from ratatoskr.analysis.check.findings import Blame
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rules.garbled import is_unserialised
from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.jsondiff import excerpt
from ratatoskr.core.jsontext import as_text
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.request import Change

UNFILLED_PLACEHOLDER = FindingKind(
    code="unfilled-placeholder",
    group="prompts",
    severity="warning",
    title="a prompt has a placeholder that was never filled in",
    explanation="""
        A system prompt or a user message still has a placeholder such as `{name}`, `{{ name }}`, `${name}` or
        `%(name)s`. The model never gets the real value, so it guesses or repeats the placeholder to the user.

        It is not reported in code, in the description of a format, or in a prompt about templates.
    """,
    example="""
        request
          system: The harbour is {harbour}.
          user: When is high tide?
        reply
          assistant: Which harbour do you mean?
    """,
    cause="The template was sent without being formatted, or its value was passed under a different name.",
    advice=(
        "Check the name, and that the string is an f-string or a template literal. "
        "Use a formatter that fails on a missing value."
    ),
    persists=True,
)
PASTED_VALUE = FindingKind(
    code="pasted-value",
    group="prompts",
    severity="warning",
    title="a request has an unset value or a raw object in its text",
    explanation="""
        A system prompt or a user message has `undefined`, `None`, `null`, `NaN`, `[object Object]` or the like where
        a real value should be. The model never gets that value, and nothing reports an error. The URL of a refused
        request is checked for such values too.

        It is not reported in code, in quotes, or where the prompt talks about such values.
    """,
    example="""
        request
          system: The harbour is undefined.
          user: When is high tide?
        reply
          assistant: Which harbour do you mean?
    """,
    cause="A variable, key or field had no value when the prompt was put together.",
    advice="Check the variable's name, and that it is set before the prompt is built.",
    when={
        "object": (
            "An object was inserted into the text without being serialised, called or awaited.",
            "Insert the field that you mean, or the object as JSON.",
        ),
        "url": (
            "A value was unset, or still had a line ending or a quote, when it was put into the URL.",
            "Check where that value comes from, and strip it.",
        ),
    },
    persists=True,
)

_NAME = r"[A-Za-z_]\w{1,60}(?:\.\w{1,60}|\[\w{1,60}\]){0,4}"
_PLACEHOLDER = re.compile(
    "|".join(
        [
            rf"(?<!\$)\{{\{{\{{? ?[.$]?{_NAME}(?: ?\| ?\w+)? ?\}}\}}\}}?",  # Jinja, Mustache, Go and Semantic Kernel
            rf"(?<!\$)\{{(?:{_NAME}|\d)(?:![rs]|:[,.\d]+[df%]?)?\}}",  # Python, C# and Rust
            rf"[$#]\{{(?![A-Z_\d]+\}}){_NAME}\}}",  # JavaScript and Ruby; capitals are a shell's variable
            r"\$[a-z]+(?:_[a-z]+)+\b",  # string.Template
            rf"%\({_NAME}\)[sd]|%(?<=\s%)[sd](?=[\s.,!?]|\Z)",  # printf
            rf"<%= ?{_NAME} ?%>",  # ERB and EJS
        ]
    )
)
_DOTTED = r"(?:[\w.]|<(?:locals|lambda|genexpr)>){1,200}+"  # a name as Python prints it
_OBJECT = re.compile(
    rf"\[object [A-Z]\w+\]|<(?:{_DOTTED} object (?:{_DOTTED} )?|function {_DOTTED} )at 0x[0-9a-fA-F]+>"
    r"|<bound method [\w.]+|<built-in method \w+|Promise \{ <pending> \}|System\.(?:Threading|Collections)\.[\w.]+`\d"
)
# As a value, such a word ends its phrase. As English it goes on: "None of these", "undefined terms".
_NO_VALUE = re.compile(
    r"<nil>|<no value>|%![a-z]\((?:MISSING|<nil>)\)"
    r"|(?:undefined|None|null|NaN|Invalid Date)"
    r"(?= *(?:[.,!;](?:\s|\Z)|[\n(]|\Z|</)|'s | (?:and|from|who|with|on|at|undefined|None|null)\b)"
)

_MOST_MATCHES = 200  # that are judged in one text
_REACH = 400  # characters on each side of a match that are read
_SHOWN = 40  # characters on each side of a match


def _words(alternatives: str) -> re.Pattern[str]:
    return re.compile(rf"(?i)\b(?:{alternatives})\b")


_CODE = re.compile(
    r"[=\\\t]|^\W*\d+→|\w\(|[;{}\[\]] *$|\):|//|^\s*(?:\$|>>>|import|from \S+ import) |\w/\w*[{$]|\} from "
)
_MARKUP = re.compile(r"</?(?:div|span|p|a|li|td|th|h\d|b|button|title|label|[A-Z][a-z]+[A-Z]\w*)>")
_SETTING = re.compile(r"""\s*(?:- )?(?:"[\w .-]+"|'[\w .-]+'|(?<=[ \t])[a-z_][\w-]*): """)  # as in JSON and YAML
_ABOUT_TEMPLATES = _words(
    r"placeholders?|templat(?:e|es|ing)|variables?|interpolat\w+|substitut\w+|f-strings?|format strings?|printf"
    r"|(?:curly )?braces|jinja2?|mustache|handlebars|(?:merge|mail-merge) (?:tags?|fields?)|locali[sz]\w+"
)
_ABOUT_A_FORMAT = _words(r"format(?:s|ted)?|forms?|examples?|e\.g|such as|pattern|syntax|structure|replac\w+|regex")
_SAYS_WHAT_TO_WRITE = re.compile(
    r"(?i)\b(?:say|repl[yi]|respond|answer|greet|sign|start|begin|end|cite|write|output|return)\w*\b"
    r"(?:.*\b(?:with|as|like|exactly|only)(?::|\W*\{|\W*$)|[^\w:]*$)"
)
_ABOUT_CODE = _words(
    r"python|javascript|typescript|java|sql|json|code|functions?|methods?|variables?|arguments?|parameters?|fields?"
    r"|values?|columns?|propert(?:y|ies)|attributes?|types?|strings?|arrays?|returns?|prints?|logs?|console|errors?"
    r"|bugs?|behaviou?r|zero|slope|limit|hypothesis"
)
_INSTRUCTS = _words(
    r"if|when|unless|otherwise|else|or|not|never|no|be|use|set|put|pass|leave|mark|treat|defaults?|means|either"
    r"|say|reply|respond|answer|output|write|choose|select|options?"
)
_ASKS = re.compile(r"\?|\b(?:I|[Mm]y|[Ww]hy)\b")
# After any other label, "None" may well be the plain word, as in "Allergies: None".
_LABEL_OF_A_MUST = re.compile(
    r"(?i)(?:\b|_)(?:\w*name|user|customer|id|question|query|date|time|today|language|context|task|input)\W*:\W*$"
)


class _Match:
    """Something suspect in a prompt, and what stands around it."""

    def __init__(self, match: re.Match[str], prompt: "_Prompt") -> None:
        self.prompt, self.text, self.start = prompt, match[0], match.start()
        before = prompt.text[max(match.start() - _REACH, 0) : match.start()]
        after = prompt.text[match.end() : match.end() + _REACH]
        self.lead_up = before
        self.line_before, self.line_after = before.rpartition("\n")[2], after.partition("\n")[0]
        self.sentence_before = re.split(r"[.!?]\s", self.line_before)[-1]
        self.sentence = f"{self.sentence_before} " + re.split(r"[.!?](?:\s|$)", self.line_after)[0]
        self.neighbours = [*before.split("\n")[-2:-1], *after.split("\n")[1:2]]


class _Prompt:
    def __init__(self, text: str, *, is_from_user: bool) -> None:
        self.text, self.is_from_user = text, is_from_user

    @cached_property
    def is_about_templates(self) -> bool:
        return bool(_ABOUT_TEMPLATES.search(_PLACEHOLDER.sub("", self.text)))


def _is_in_code(match: _Match) -> bool:
    """In a fence, in backticks, or on or between lines that look like code."""
    text = match.prompt.text
    if text.count("```", 0, match.start) % 2 or match.line_before.replace("```", "").count("`") % 2:
        return True
    if re.search(r"(?a)[\w/^\\{]\Z", match.line_before):
        return True  # it is part of a word, a path or a formula
    line = f"{match.line_before}x{match.line_after}"
    neighbours = [neighbour for neighbour in match.neighbours if neighbour.strip()]
    return _looks_like_code(line) or (bool(neighbours) and all(map(_looks_like_code, neighbours)))


def _looks_like_code(line: str) -> bool:
    line = _OBJECT.sub("x", _PLACEHOLDER.sub("x", line))
    return bool(_CODE.search(line) or _MARKUP.search(line) or _SETTING.match(line))


def _is_in_quotes(match: _Match) -> bool:
    before = match.line_before
    opened = len(re.findall(r"(?<!\w)'", before)) > len(re.findall(r"(?<=\S)'(?!\w)", before))
    return opened or before.count('"') % 2 == 1 or before.count("“") > before.count("”")


def _is_in_a_quoted_example(match: _Match) -> bool:
    """Quotes around a placeholder alone are there for its value."""
    is_alone = match.line_before.endswith(tuple("\"'“")) and match.line_after.startswith(tuple("\"'”"))
    return _is_in_quotes(match) and not is_alone


def _describes_a_format(match: _Match) -> bool:
    paragraphs = _PLACEHOLDER.sub("", match.lead_up).split("\n\n")
    introduction = paragraphs[-2] if len(paragraphs) > 1 and paragraphs[-2].endswith(":") else ""
    if _ABOUT_A_FORMAT.search(f"{introduction} {paragraphs[-1]} {_PLACEHOLDER.sub('', match.sentence)}"):
        return True
    return bool(_SAYS_WHAT_TO_WRITE.search(match.sentence_before))


def _is_about_templates(match: _Match) -> bool:
    return match.prompt.is_about_templates


def _is_about_code(match: _Match) -> bool:
    return bool(_ABOUT_CODE.search(match.sentence))


def _is_asked_about(match: _Match) -> bool:
    """A person who types such a thing asks about it. After a label, it was still filled in by the program."""
    is_after_label = match.line_before.rstrip().endswith(":") and len(match.line_before.split()) <= 2
    return match.prompt.is_from_user and not is_after_label and bool(_ASKS.search(match.line_before + match.line_after))


def _is_an_instruction(match: _Match) -> bool:
    return bool(_INSTRUCTS.search(match.sentence))


def _may_be_the_plain_word(match: _Match) -> bool:
    """None and null are English too, where they stand alone, in a list, or after a label."""
    if match.text not in ("None", "null") or re.search(r"(?:[^\W\d] |<\w+>|(?:Hi|Hello), )\Z", match.line_before):
        return False
    lead_up = match.line_before if match.line_before.strip() else match.lead_up
    return not _LABEL_OF_A_MUST.search(lead_up)


class _Slip(Struct, frozen=True, kw_only=True):
    """One kind of slip. A match is reported unless one of `excuses` holds for it."""

    kind: FindingKind
    case: str = ""
    is_literal: bool = False  # the source has it too. A value is only in the request
    pattern: re.Pattern[str]
    excuses: tuple[Callable[[_Match], bool], ...]

    def first_in(self, prompt: _Prompt) -> _Match | None:
        matches = (_Match(match, prompt) for match in islice(self.pattern.finditer(prompt.text), _MOST_MATCHES))
        return next((match for match in matches if not any(excuse(match) for excuse in self.excuses)), None)


_SLIPS = (
    _Slip(
        kind=UNFILLED_PLACEHOLDER,
        is_literal=True,
        pattern=_PLACEHOLDER,
        excuses=(_is_in_code, _is_in_a_quoted_example, _describes_a_format, _is_asked_about, _is_about_templates),
    ),
    _Slip(
        kind=PASTED_VALUE,
        pattern=_NO_VALUE,
        excuses=(
            _is_in_code,
            _is_in_quotes,
            _may_be_the_plain_word,
            _is_an_instruction,
            _is_about_code,
            _is_asked_about,
        ),
    ),
    _Slip(
        kind=PASTED_VALUE,
        case="object",
        pattern=_OBJECT,
        excuses=(_is_in_code, _is_in_quotes, _is_an_instruction, _is_about_code, _is_asked_about),
    ),
)


class PromptSlips(RequestRule):
    def __init__(self) -> None:
        self._sound: set[int] = set()  # the meanings of the texts that were read and had no slip

    def candidates(self, attempt: Attempt) -> Iterator[Candidate]:
        request = attempt.request
        # The new messages are in memory, so the body need not be read to see that they are sound.
        said = (_Prompt(message.text, is_from_user=True) for message in request.new_messages if message.role == "user")
        is_user_suspect = any(slip.first_in(prompt) for prompt in said for slip in _SLIPS)
        for change in request.changes:
            if change.state not in ("new", "changed"):
                continue
            part = request.digest(change.index)
            if part.meaning in self._sound or is_unserialised(part):
                continue
            if part.kind == "system":
                # A text that changes and keeps its size probably has a clock in it.
                if change.was is None or attempt.may_read("prompt", part.size):
                    yield from self._slips_in(attempt, change, part)
            elif is_user_suspect and (part.kind, part.role) == ("text", "user"):
                yield from self._slips_in(attempt, change, part)

    def _slips_in(self, attempt: Attempt, change: Change, part: Digest) -> list[Candidate]:
        element = attempt.request.element(change.index)
        prompt = _Prompt(as_text(element.value), is_from_user=part.role == "user")
        found = [
            Candidate(
                kind=slip.kind,
                evidence=f"the {part.role} message has {match.text} in {jsontext.dumps(_surroundings(match))}",
                blame=Blame(
                    element.pointer, change.origin, offset=match.start, quote=match.text if slip.is_literal else ""
                ),
                case=slip.case,
                if_accepted="warning",
            )
            for slip in _SLIPS
            if (match := slip.first_in(prompt))
        ]
        if not found:
            self._sound.add(part.meaning)
        return found


def _surroundings(match: _Match) -> str:
    """Keys are masked before the line is cut, because part of a key would not be recognised."""
    before, after = without_keys(match.line_before).lstrip(), without_keys(match.line_after)
    return excerpt(before + match.text + after, max(len(before) - _SHOWN, 0), len(before) + len(match.text) + _SHOWN)
