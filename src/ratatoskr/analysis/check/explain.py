"""Explain one kind of finding, for `check --explain` and the MCP server. The words are in the rule's own file."""

import textwrap
from collections.abc import Iterator

from msgspec import Struct

from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.core.printing import Terminal
from ratatoskr.dialects.facts import Severity

_WIDEST_PROSE = 100


class Remedy(Struct, frozen=True):
    cause: str
    advice: str


class Explanation(Struct, frozen=True, kw_only=True):
    """It has the keys of `check --explain CODE --json`."""

    code: str
    severity: Severity
    title: str
    paragraphs: list[str]
    example: str
    causes: list[Remedy]


def explanation_of(kind: FindingKind) -> Explanation:
    causes = dict.fromkeys([(kind.cause, kind.advice), *kind.when.values()])
    return Explanation(
        code=kind.code,
        severity=kind.severity,
        title=kind.title,
        paragraphs=[" ".join(paragraph.split()) for paragraph in kind.explanation.split("\n\n")],
        example=textwrap.dedent(kind.example).strip(),
        causes=[Remedy(cause, advice) for cause, advice in causes],
    )


def explanation_text(explanation: Explanation, out: Terminal) -> Iterator[str]:
    def wrapped(text: str, lead: str = "") -> list[str]:
        width, indent = min(out.width, _WIDEST_PROSE), " " * len(lead)
        return textwrap.wrap(text, width, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False)

    yield out.paint(f"{explanation.severity}[{explanation.code}]: {explanation.title}", bold=True)
    for paragraph in explanation.paragraphs:
        yield from ("", *wrapped(paragraph))
    yield from ("", out.paint("Example", bold=True), "")
    yield from textwrap.indent(explanation.example, "  ").splitlines()
    yield from ("", out.paint("How to fix it", bold=True))
    for remedy in explanation.causes:
        yield from ("", *wrapped(remedy.cause, "  cause: "), *wrapped(remedy.advice, "  try:   "))
