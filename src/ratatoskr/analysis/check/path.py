"""The path from a finding to its fix: its causes, what is wrong with the text, the line of code, and the proof.

The dashboard and the exported page both draw a `FindingPath`, and decide only how it looks.

    answer = as_one_answer(timeline, checker.reports(timeline.last))
    path = path_of(timeline, answer, 0)
    path.proof.command  # "ratatoskr resend run.sse.zst --turn 45 --repair"
"""

import shlex
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.analysis.check.causes import causes_of
from ratatoskr.analysis.check.findings import TO_TEST_THE_REPAIR, Blame, Finding, resend_line
from ratatoskr.analysis.check.sources import source_of
from ratatoskr.core import jsontext, units
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.jsondiff import common_prefix_length
from ratatoskr.core.pointer import lookup
from ratatoskr.core.records import Frame
from ratatoskr.core.safetext import safe_line
from ratatoskr.recording.store import program_in
from ratatoskr.timeline.context import text_of_element
from ratatoskr.timeline.sources import describe_source
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn, text_of
from ratatoskr.timeline.versions import Stretch, as_word_diff, compare, count_differences, pointing_at, shortened


class TextAtFault(Struct, frozen=True, kw_only=True):
    """The whole text that a finding is about. `timeline.versions` says how to draw and to shorten its stretches.

    If `before_title` is empty there is only one version, which is the `after` of each stretch.
    """

    stretches: list[Stretch]
    before_title: str = ""  # such as "was (turn 44)"
    after_title: str  # such as "sent (turn 45)"
    summary: str = ""  # such as "4 differences"


class Proof(Struct, frozen=True):
    purpose: str  # a sentence, without its full stop
    command: str
    resend_turn: int | None = None  # the turn that the command sends again, if it is `resend`


class FindingPath(Struct, frozen=True, kw_only=True):
    """`causes` and `consequences` are indexes in the list of findings. The first cause is the one to mend."""

    finding: Finding
    causes: list[int]
    consequences: list[int]
    text: TextAtFault | None  # None unless the fault is in a request
    source: Frame | None  # its text is masked
    advice: str  # without the command, which `proof` has
    proof: Proof | None


def path_of(timeline: Timeline, findings: Sequence[Finding], index: int, *, file: str = "") -> FindingPath:
    """Work out the path of `findings[index]`. This may read a request again. Commands name `file`, if it is given."""
    finding = findings[index]
    causes = list(causes_of(findings, finding))[::-1]
    source = source_of(timeline, finding)
    return FindingPath(
        finding=finding,
        causes=causes,
        consequences=[at for at, other in enumerate(findings) if index in causes_of(findings, other)],
        text=_text_at_fault(timeline, finding),
        source=replace(source, text=without_keys(source.text).strip()) if source else None,
        advice=advice_of(finding),
        proof=_proof(timeline, [*(findings[at] for at in causes), finding], file or timeline.reader.name),
    )


def advice_of(finding: Finding) -> str:
    return finding.advice.partition(TO_TEST_THE_REPAIR)[0]


def depth_of(findings: Sequence[Finding], finding: Finding) -> int:
    """Count the causes above a finding, which is how far to indent it in a list from `as_one_answer`."""
    return sum(1 for _ in causes_of(findings, finding))


def origin_of(timeline: Timeline, finding: Finding) -> int | None:
    """Find the entry that first held the part at fault. In a streamed text, it is the event where the versions part."""
    if finding.blame is None or (origin := finding.blame.origin) is None:
        return None
    versions = finding.blame.versions
    if origin.streamed and versions and versions.before and versions.after:
        offset = min(common_prefix_length(versions.before, versions.after), len(versions.before) - 1)
        for part in timeline.turns[origin.turn].parts:
            if part.position == origin.position and text_of(part).at(timeline.last) == versions.before:
                return text_of(part).position_of(offset)
    return origin.position


def path_in_words(path: FindingPath) -> Iterator[str]:
    """Yield the path as lines of plain text, to be pasted into a report."""
    finding = path.finding
    where = "" if finding.turn is None else f" in turn {finding.turn}"
    yield f"{finding.severity}[{finding.code}]{where}: {finding.message}"
    if path.source:
        yield f"{describe_source(path.source)}: {path.source.text}".removesuffix(": ")
    if path.text and path.text.before_title:
        yield as_word_diff(shortened(path.text.stretches))
    yield f"Cause: {finding.cause}"
    yield f"Try: {path.advice}"
    if path.proof:
        yield f"{path.proof.purpose}: {path.proof.command}"


def _text_at_fault(timeline: Timeline, finding: Finding) -> TextAtFault | None:
    if finding.blame is None or finding.turn is None:
        return None
    if finding.blame.versions is None:
        return _blamed_part(timeline.turns[finding.turn], finding.blame)
    before, after = finding.blame.versions.before, finding.blame.versions.after
    stretches = compare(before, after)
    if before is None or after is None:
        summary = "the part is new" if before is None else "the part is missing"
    elif count := count_differences(stretches):
        summary = units.counted(count, "difference")
    else:
        summary = "the text is the same" if before == after else "they differ only in a masked credential"
    origin = f" (turn {finding.blame.origin.turn})" if finding.blame.origin else ""
    return TextAtFault(
        stretches=stretches, before_title=f"was{origin}", after_title=f"sent (turn {finding.turn})", summary=summary
    )


def _blamed_part(turn: Turn, blame: Blame) -> TextAtFault | None:
    """Return the part of the request that is at fault, with the finding's quote marked."""
    if not blame.pointer:
        return None
    element = next((element for element in turn.request.elements if element.pointer == blame.pointer), None)
    value = text_of_element(element) if element else lookup(turn.request.json, blame.pointer)
    if value is None or value == "":
        return None
    text = jsontext.display(value, indent=2)
    start = text.find(blame.quote, blame.offset or 0) if blame.quote else -1
    stretches = pointing_at(text, start, start + len(blame.quote)) if start >= 0 else compare(text, text)
    return TextAtFault(stretches=stretches, after_title=f"sent (turn {turn.number})")


def _proof(timeline: Timeline, chain: list[Finding], file: str) -> Proof | None:
    """`chain` runs from the first cause to the finding. To repair a cause proves its consequences too."""
    header, name = timeline.reader.header, shlex.quote(safe_line(file))
    for finding in chain:
        if finding.blame and finding.blame.repair and finding.turn is not None:
            return Proof("Send it repaired", resend_line(file, finding.turn, finding.blame.repair), finding.turn)
    if timeline.program.start and (program := program_in(header)):
        command = f"ratatoskr rerun {name} --live -- {safe_line(without_keys(shlex.join(program)))}"
        return Proof("After the fix, run it again; what changed is sent live", command)
    turn = chain[0].turn
    if turn is None or header.log:
        return None
    request = timeline.turns[turn].request
    if not request.is_parsed or request.held_by == "none":  # to send a tool's request again would run the tool
        return None
    return Proof("See whether it happens again", f"ratatoskr resend {name} --turn {turn}", turn)
