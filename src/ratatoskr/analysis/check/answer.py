"""Arrange a run's findings as one answer: the cause that matters most, what followed from it, and then the rest.

`check`, its JSON, the MCP server, the Python API and the summary of `run` all go through `as_one_answer`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator

from msgspec.structs import replace

from ratatoskr.analysis.check.causes import FAILED_TURN, causes_of, is_among, regrouped
from ratatoskr.analysis.check.findings import Finding
from ratatoskr.core import jsontext, units
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.chooser import server_of
from ratatoskr.timeline.describe import describe_exit
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

# Below the severity of an error, these are habits of a server, and say nothing about one turn.
_QUIRKS = (
    "grammar/* framing/* think-tags control-token thinking-repeated usage-wrong split-surrogate request-ignored "
    "wrong-content-type stream-not-asked not-a-stream no-done-marker burst"
)
_PARTICULARS = re.compile(r'"[^"]*"|[\d.,]+')  # the ids and numbers in which a quirk's evidence varies
_QUOTED_CHARACTERS = 200
_MOST_TOOLS = 8


def as_one_answer(
    timeline: Timeline, findings: list[Finding], keep: Callable[[Finding], bool] = lambda finding: True
) -> list[Finding]:
    """Take `Checker.reports`. Return the findings to keep, each followed by its consequences, the gravest first."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, finding in enumerate(findings):
        if keep(finding):
            groups[_quirk_in(timeline, finding) or index].append(index)
    merged = []
    for finding, group in zip(regrouped(findings, groups.values()), groups.values(), strict=True):
        turns = dict.fromkeys(findings[at].turn for at in group)
        merged.append(replace(finding, turns=tuple(turn for turn in turns if turn is not None)))
    paths = [[*reversed(list(causes_of(merged, finding))), index] for index, finding in enumerate(merged)]
    ranks: dict[int, list[int]] = defaultdict(list)  # by the first cause
    for path, finding in zip(paths, merged, strict=True):
        ranks[path[0]].append(_rank(timeline, finding))
    best = {root: min(own) for root, own in ranks.items()}
    paths.sort(key=lambda path: (best[path[0]], path))
    return regrouped(merged, (path[-1:] for path in paths))


def _is_a_quirk(finding: Finding) -> bool:
    return finding.severity != "error" and is_among(finding, _QUIRKS)


def _quirk_in(timeline: Timeline, finding: Finding) -> Hashable:
    """Return what all the findings of one quirk have in common, or None for any other finding."""
    if finding.turn is None or not _is_a_quirk(finding):
        return None
    server = server_of(timeline.turns[finding.turn].request.url)
    return server, finding.code, finding.severity, finding.cause, _PARTICULARS.sub("", finding.evidence)


def _rank(timeline: Timeline, finding: Finding) -> int:
    """Say how likely a finding is to be the trouble that the user came with. The lowest is the likeliest."""
    if finding.severity == "note":
        return 5
    if _is_a_quirk(finding):
        return 4
    if is_among(finding, FAILED_TURN) and finding.turn is not None and _was_survived(timeline.turns[finding.turn]):
        return 3
    if finding.severity == "warning":
        return 2
    return 0 if finding.code == "program-crashed" else 1


def _was_survived(turn: Turn) -> bool:
    """Whether the run went on after a turn failed: its server answered, its thread went on or its call got a result."""
    if not turn.lineage:
        return False
    if turn.inbound and turn.inbound.terminal is not None and not turn.inbound.error:
        return True
    caller, (_, latest) = turn.caller or turn.thread.caller, turn.thread.turns[-1]
    has_gone_on = latest.number > turn.number and latest.terminal is not None and not latest.error
    return has_gone_on or bool(caller and caller.result)


def in_one_sentence(finding: Finding) -> str:
    where = "" if finding.turn is None else f"in turn {finding.turn}, "
    sentence = f"{where}{finding.message}".removesuffix(".")
    return f"{sentence[0].upper()}{sentence[1:]}."


def what_happened(timeline: Timeline) -> Iterator[str]:
    """Say what a run did and how it ended, for when no finding does."""
    last = timeline.last
    turns = [turn for turn in timeline.turns if turn.lineage and _is_the_applications(turn, last)]
    if turns and (prompt := turns[0].view(last).prompt):
        yield f"The run began with {_quoted(prompt)}"
    calls = Counter(call.name.at(last) or "a tool" for turn in turns for call in turn.calls(last))
    if calls:
        names = [name if count == 1 else f"{name} ({count:,} times)" for name, count in calls.items()]
        more = f" and {units.counted(len(names) - _MOST_TOOLS, 'other tool')}" if len(names) > _MOST_TOOLS else ""
        yield safe_line(without_keys(f"The model called {', '.join(names[:_MOST_TOOLS])}{more}."))
    if turns and (ending := _ending_of(turns[-1], last)):
        yield f"The last reply, in turn {turns[-1].number}, {ending}"
    if program_exit := timeline.program.exit.at(last):
        yield f"The program {describe_exit(program_exit)}."


def _is_the_applications(turn: Turn, position: int) -> bool:
    """Leave out the requests of tools, sub-agents and gateways."""
    is_a_conversation = not turn.is_plain_http(position) and turn.request.held_by != "none"
    return is_a_conversation and not (turn.forwards or turn.thread.caller)


def _ending_of(turn: Turn, position: int) -> str:
    view = turn.view(position)
    if view.status != "done":
        return {"streaming": "has not ended.", "error": "failed."}.get(view.status, f"was {view.status}.")
    if waiting := [call.name for call in view.tool_calls if call.result is None]:
        return safe_line(without_keys(f"calls {', '.join(dict.fromkeys(waiting))}, and no result was sent back."))
    return f"was {_quoted(text)}" if (text := view.text or view.refusal).strip() else ""


def _quoted(text: str) -> str:
    words = " ".join(without_keys(text[: 10 * _QUOTED_CHARACTERS]).split())
    return jsontext.dumps(safe_line(words, _QUOTED_CHARACTERS))
