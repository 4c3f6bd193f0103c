"""Link each finding to the one that explains it.

Theory of operation

Rules report what they see, and know nothing of each other. One fault is often seen several times: a limit cuts a tool
call, the tool fails, the agent goes round in circles, and the program crashes at its step limit. `_LINKS` says which
findings can lead to which. A link is made only if all three of these hold:

1. The kinds fit. A cut reply can make a parser raise, but a missed cache cannot.
2. The cause is upstream. The link's `reach` lists the turns whose output went into the symptom's turn.
3. The evidence agrees, where the link has a `fits` test. For example, the exception must be one that a parser raises.

A finding takes its cause from the first link that gives one. If none does it has no cause, because a wrong cause is
worse than none. A note that explains an error or a warning becomes a warning.

To link a new kind of finding, add its code to one of the families below, or add a row to `_LINKS`. A name there is a
code such as `call-loop`, one case of it such as `call-loop/forgot` (`call-loop/` is the usual case), or a whole group
such as `history/*`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.analysis.check.catalogue import kind_of
from ratatoskr.analysis.check.findings import Finding
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_Reach: TypeAlias = Callable[[Turn, int], Iterable[Turn]]
_Test: TypeAlias = Callable[[Finding, Finding], bool]  # takes a cause and a symptom

_LOOP_TURNS = 4  # that are searched for the cause of a loop
_MOST_TRIES = 16


class Link(Struct, frozen=True, kw_only=True):
    """Any of `causes` can explain any of `symptoms`. Both are names with spaces between them."""

    causes: str
    symptoms: str
    reach: _Reach = lambda turn, position: [turn]
    fits: _Test = lambda cause, symptom: True
    must_recur: bool = False  # the cause must be in two of the turns, as that of a loop is
    hides: bool = False  # the symptom is the same fault in other words, so it is left out


# Where a cause may be. Each takes the symptom's turn.


def _previous_turn(turn: Turn, position: int) -> list[Turn]:
    return [turn.continues] if turn.continues else []


def _earlier_tries(turn: Turn, position: int) -> list[Turn]:
    """Return the tries of the same request that failed in a row, the first first."""
    tries = [turn]
    while len(tries) < _MOST_TRIES and (earlier := tries[-1].repeats) and earlier.has_failed(position):
        tries.append(earlier)
    return tries[::-1]


def _behind_the_server(turn: Turn, position: int) -> list[Turn]:
    """Return the request from which a gateway or a service got its answer."""
    behind = turn.answered_by(position) or turn.outbound.at(position)
    return [behind] if behind else []


def _before_the_gateway(turn: Turn, position: int) -> list[Turn]:
    return [turn.forwards] if turn.forwards else []


def _both_sides(turn: Turn, position: int) -> list[Turn]:
    return [turn, *_behind_the_server(turn, position)]


def _requests_of_tools(turn: Turn, position: int) -> list[Turn]:
    """Return the last request that each tool made, of those whose results this turn sends."""
    calls = turn.continues.calls(position) if turn.continues else []
    return [last for call in calls if (last := call.requests.at(position) or call.started.at(position))]


def _latest_rounds(turn: Turn, position: int) -> Iterator[Turn]:
    """Yield the conversation's last few turns, the earliest first, each with what was done for it."""
    for earlier in reversed(list(islice(_back_from(turn), _LOOP_TURNS))):
        yield from _requests_of_tools(earlier, position)
        yield from _both_sides(earlier, position)


def _from_the_start(turn: Turn, position: int) -> list[Turn]:
    """Return the conversation's first turns and its latest ones, the earliest first."""
    turns = [earlier for _, earlier in turn.thread.turns[:_MOST_TRIES] if earlier.number <= turn.number]
    return list(dict.fromkeys([*turns, *reversed(list(islice(_back_from(turn), _MOST_TRIES)))]))


def _back_from(turn: Turn | None) -> Iterator[Turn]:
    while turn:
        yield turn
        turn = turn.continues


# Whether the evidence agrees.


def _is_serious(cause: Finding, symptom: Finding) -> bool:
    return cause.severity != "note"


def _is_as_serious(cause: Finding, symptom: Finding) -> bool:
    return cause.severity != "note" or symptom.severity == "note"


def _came_first(cause: Finding, symptom: Finding) -> bool:
    return cause.position <= symptom.position


def _is_the_refused_part(cause: Finding, symptom: Finding) -> bool:
    """`refusals.py` makes a fault in a request an error only if it fits the server's complaint."""
    return cause.severity == "error" and cause.blame is not None


def _blames_the_same_field(cause: Finding, symptom: Finding) -> bool:
    if cause.blame is None or symptom.blame is None:
        return False
    one, other = f"{cause.blame.pointer}/", f"{symptom.blame.pointer}/"
    return one.startswith(other) or other.startswith(one)


def _has_the_same_code(cause: Finding, symptom: Finding) -> bool:
    return cause.code == symptom.code and _is_as_serious(cause, symptom)


def _is_of_the_same_tool(cause: Finding, symptom: Finding) -> bool:
    if cause.tool:
        return cause.tool == symptom.tool
    return cause.severity != "note" and bool(symptom.tool) and symptom.tool in cause.evidence


def _may_trap_the_model(cause: Finding, symptom: Finding) -> bool:
    return cause.severity != "note" or cause.code == "request-failed"


def _spoils_the_history(cause: Finding, symptom: Finding) -> bool:
    """Gateways often leave reasoning out, so that explains only a finding about reasoning."""
    are_about_reasoning = all(re.search("thinking|signature", one.evidence) for one in (cause, symptom))
    return cause.severity != "note" or (are_about_reasoning and symptom.severity == "error")


def _is_of_a_reply(cause: Finding, symptom: Finding) -> bool:
    return cause.severity != "note" and cause.case in ("reply", "backend")


def _says(pattern: str) -> _Test:
    """Test a symptom's own words. Those of a crash go on to quote the reply, which must not count."""
    return lambda cause, symptom: bool(re.search(pattern, symptom.evidence.partition("; the reply")[0], re.IGNORECASE))


def _is_missed(cause: Finding, symptom: Finding) -> bool:
    """Whether the program raised an exception about something that is not there."""
    is_about_an_absence = _says(
        r"NoneType|undefined|\bnull|\bnil\b|KeyError|IndexError|missing|empty|not found|no ?such"
    )
    return _is_serious(cause, symptom) and is_about_an_absence(cause, symptom)


# The families.

FAILED_TURN = (
    "http-error error-in-stream no-response connection-lost no-terminal-event empty-stream no-response-to-rpc "
    "undecodable-body request-failed logged-error"
)
_CRASH_ON_A_REPLY = "program-crashed/reply program-crashed/reading program-crashed/not_JSON"
PROGRAM_END = f"{_CRASH_ON_A_REPLY} program-crashed/failed_request program-failed uncaught-exception"
_RAISED = f"{_CRASH_ON_A_REPLY} uncaught-exception request-failed/service"
_UNPARSABLE_REPLY = (
    "setting-lost "
    "cut-by-limit text-loop reply-filtered no-answer broken-tool-arguments schema-mismatch think-tags tool-markup "
    "control-token misplaced-text cumulative-deltas not-a-stream leaves-unread"
)
_INCOMPLETE_REPLY = (
    "no-answer reply-filtered generation-failed missing-field unexpected-shape tool-call-missing tool-id-missing "
    "tool-index-missing tool-index-skipped delta-before-start unknown-tool schema-mismatch tool-markup "
    "cut-by-limit/call not-a-stream request-ignored"
)
_BAD_CALL = "cut-by-limit broken-tool-arguments schema-mismatch unknown-tool control-token"
_MISLED_MODEL = (
    "history-lost history-altered garbled-content tool-without-result result-without-call prompt-truncated "
    "tool-exception swallowed-exception"
)
_NO_WAY_TO_ACT = "no-answer tool-markup tools-withdrawn cut-by-limit reply-filtered call-loop"
_SPOILED_BY_A_GATEWAY = "lost-in-hand-over/request changed-in-hand-over/request"
_SPOILED_ARGUMENTS = "lost-in-hand-over/arguments changed-in-hand-over/arguments"
_LOOP = "call-loop/ call-loop/failing"

_LINKS = (
    # One fault that two rules see.
    Link(
        causes="tool-without-result result-without-call result-misplaced",
        symptoms="history-lost history-reordered",
        fits=_is_as_serious,
        hides=True,
    ),
    Link(causes="result-without-call", symptoms="history-doubled", fits=_is_as_serious, hides=True),
    Link(causes="text-loop", symptoms="cut-by-limit no-answer", fits=_is_as_serious, hides=True),
    Link(causes="text-loop cut-by-limit", symptoms="broken-tool-arguments", fits=_is_as_serious, hides=True),
    Link(causes="think-tags tool-markup", symptoms="control-token", fits=_is_as_serious, hides=True),
    Link(causes="control-token", symptoms="unknown-tool", fits=_is_as_serious, hides=True),
    Link(causes="doubled-start", symptoms="reply-restarted", fits=_is_as_serious, hides=True),
    Link(causes="not-in-recording", symptoms="error-in-stream socket-closed request-failed", hides=True),
    # The two sides of a gateway or a service. A request's fault travels inwards, and a reply's outwards.
    Link(
        causes="history/* prompts/*", symptoms="history/* prompts/*", reach=_before_the_gateway, fits=_has_the_same_code
    ),
    Link(causes=FAILED_TURN, symptoms=f"{FAILED_TURN} misplaced-text/", reach=_behind_the_server),
    Link(
        causes="call-loop tool-failed tool-exception",
        symptoms="outcome/*",
        reach=_before_the_gateway,
        fits=_has_the_same_code,
    ),
    Link(
        causes="content/* contract/* grammar/* framing/* timing/* no-answer cut-by-limit text-loop prompt-truncated",
        symptoms="content/* contract/* grammar/* framing/* timing/* outcome/*",
        reach=_behind_the_server,
        fits=_has_the_same_code,
    ),
    # What was spoiled in a hand-over.
    Link(causes=_SPOILED_BY_A_GATEWAY, symptoms="history/*", fits=_spoils_the_history),
    Link(
        causes=_SPOILED_BY_A_GATEWAY,
        symptoms="request-ignored schema-mismatch/answer",
        reach=_behind_the_server,
        fits=lambda cause, symptom: symptom.blame is not None and f" {symptom.blame.pointer} " in cause.evidence,
    ),
    Link(
        causes="lost-in-hand-over/reply lost-in-hand-over/backend failure-hidden",
        symptoms="no-answer",
        fits=_is_of_a_reply,
    ),
    Link(
        causes="lost-in-hand-over/reply changed-in-hand-over/reply",
        symptoms="tool-call-missing broken-tool-arguments",
        fits=_is_serious,
    ),
    Link(causes="swallowed-exception", symptoms="failure-hidden lost-in-hand-over", fits=_is_of_the_same_tool),
    Link(causes=_SPOILED_ARGUMENTS, symptoms="schema-mismatch error-in-stream"),
    Link(causes=_SPOILED_ARGUMENTS, symptoms="tool-failed tool-exception", reach=_requests_of_tools),
    Link(causes="no-answer/summary", symptoms=PROGRAM_END),
    Link(causes="tool-exception", symptoms="answer-unfounded/failed"),
    # Within a turn.
    Link(causes="no-response-to-rpc/hung no-response-to-rpc/timed_out", symptoms="connection-lost idle-timeout"),
    Link(causes="leaves-unread", symptoms="follows-unread", fits=_came_first),
    Link(causes="history/* contract/* prompts/*", symptoms="http-error error-in-stream", fits=_is_the_refused_part),
    Link(causes="session-lost pasted-value/url", symptoms="http-error request-failed"),
    Link(causes="generation-failed", symptoms="error-in-stream"),
    Link(causes="idle-timeout", symptoms="connection-lost no-terminal-event empty-stream"),
    # From a reply to the next request.
    Link(causes=_BAD_CALL, symptoms="tool-failed tool-exception", reach=_previous_turn, fits=_is_of_the_same_tool),
    Link(
        causes="request-failed",
        symptoms="tool-failed tool-exception",
        reach=_requests_of_tools,
        fits=_is_of_the_same_tool,
    ),
    Link(causes=FAILED_TURN, symptoms="tool-failed", reach=_requests_of_tools, fits=_is_serious),
    Link(causes="cut-by-limit broken-tool-arguments", symptoms="malformed-request/arguments", reach=_previous_turn),
    Link(causes="no-answer reply-filtered", symptoms="malformed-request/empty", reach=_previous_turn),
    Link(
        causes="tool-id-missing tool-id-reused",
        symptoms="result-without-call malformed-request/id",
        reach=_previous_turn,
    ),
    # Retries and loops.
    Link(causes=FAILED_TURN, symptoms="retry-storm futile-retry", reach=_earlier_tries),
    Link(causes="http-error/too_slow", symptoms="paid-twice", reach=_earlier_tries),
    Link(causes="hand-over/*", symptoms=_LOOP, reach=_latest_rounds, fits=_is_serious, must_recur=True),
    Link(
        causes=f"{_BAD_CALL} {_MISLED_MODEL} {FAILED_TURN}",
        symptoms=_LOOP,
        reach=_latest_rounds,
        fits=_may_trap_the_model,
        must_recur=True,
    ),
    Link(causes=f"{_LOOP} history-doubled", symptoms="context-overflow", reach=_latest_rounds, must_recur=True),
    # What the request allows, and what the model then does.
    Link(causes="tools-withdrawn tool-unavailable", symptoms="tool-markup control-token unknown-tool no-answer"),
    Link(
        causes="request-contradicts setting-ignored",
        symptoms="request-ignored schema-mismatch",
        fits=_blames_the_same_field,
    ),
    Link(causes="setting-ignored", symptoms="prompt-truncated", fits=_is_serious),
    Link(causes="setting-lost", symptoms="cut-by-limit prompt-truncated", fits=_is_serious),
    Link(causes="tool-choice-stuck part-ignored/result", symptoms=_LOOP, reach=_from_the_start),
    Link(
        causes="hand-over/* history-lost history-altered part-ignored prompt-truncated garbled-content",
        symptoms="input-missing",
        reach=_both_sides,
        fits=_is_serious,
    ),
    # Against a good run.
    Link(causes=f"{FAILED_TURN} {_NO_WAY_TO_ACT}", symptoms="action-missing", fits=_is_serious),
    Link(
        causes="input-changed tool-unavailable part-ignored",
        symptoms="action-unexpected action-missing",
        reach=_from_the_start,
        fits=lambda cause, symptom: _is_serious(cause, symptom) and _came_first(cause, symptom),
    ),
    # How the run ended.
    Link(causes="not-in-recording", symptoms=f"{PROGRAM_END} futile-retry retry-storm", reach=_earlier_tries),
    Link(causes="event-not-handled", symptoms=_RAISED, fits=lambda cause, symptom: cause.source == symptom.source),
    Link(causes="stall/hung", symptoms="program/*"),
    Link(causes=_LOOP, symptoms="program-stopped run-unfinished/", reach=_latest_rounds),
    Link(causes=FAILED_TURN, symptoms=PROGRAM_END, fits=_is_serious),
    Link(causes="request-failed", symptoms="program-crashed/failed_request"),
    Link(
        causes="call-loop tool-choice-stuck",
        symptoms=_RAISED,
        reach=_latest_rounds,
        fits=_says(r"recursion|max\w*[ _]?(turn|step|iter|round|retr)|limit|too many"),
    ),
    Link(
        causes=_UNPARSABLE_REPLY,
        symptoms=_RAISED,
        reach=_both_sides,
        fits=_says(r"json|pars(e|ing)|syntax|validation|zod|unmarshal|NoObjectGenerated|finish_?reason"),
    ),
    Link(
        causes=_INCOMPLETE_REPLY,
        symptoms=_RAISED,
        reach=_both_sides,
        fits=_is_missed,
    ),
)


def with_causes(timeline: Timeline, findings: list[Finding], position: int) -> list[Finding]:
    """Set `caused_by` in the findings that were known at `position`, and leave out those that only repeat another."""
    findings = _without_repeats(findings)
    by_turn = _by_turn(findings)
    for index, symptom in enumerate(findings):
        if symptom.turn is None:
            continue
        turn = timeline.turns[symptom.turn]
        for link in _links_to(symptom.code, symptom.case, hides=False):
            near = [at for upstream in link.reach(turn, position) for at in by_turn.get(upstream.number, ())]
            fitting = [at for at in near if at != index and _explains(link, findings[at], symptom)]
            if link.must_recur:
                fitting = _recurring(findings, fitting)
            if fitting:
                findings[index] = replace(symptom, caused_by=fitting[0])
                break
    for finding in [finding for finding in findings if finding.severity != "note"]:
        for at in causes_of(findings, finding):
            if findings[at].severity == "note":
                findings[at] = replace(findings[at], severity="warning")
    return findings


def causes_of(findings: Sequence[Finding], finding: Finding) -> Iterator[int]:
    """Yield the index of a finding's cause, then that of its cause, and so on."""
    for _ in findings:  # a bound, in case two links ever point at each other
        if finding.caused_by is None:
            return
        yield finding.caused_by
        finding = findings[finding.caused_by]


def regrouped(findings: Sequence[Finding], groups: Iterable[Sequence[int]]) -> list[Finding]:
    """Filter, reorder or merge findings, and keep `caused_by` true.

    Each group of indexes becomes one finding, which is its first with the count of them all.
    """
    groups = list(groups)
    new_index = {old: new for new, group in enumerate(groups) for old in group}
    result = []
    for new, group in enumerate(groups):
        first = findings[group[0]]
        causes = (new_index[at] for at in causes_of(findings, first) if new_index.get(at, new) != new)
        result.append(replace(first, count=sum(findings[at].count for at in group), caused_by=next(causes, None)))
    return result


def is_among(finding: Finding, names: str) -> bool:
    return _is_among(finding.code, finding.case, names)


@cache
def _is_among(code: str, case: str, names: str) -> bool:
    kind = kind_of(code)
    own = {code, f"{code}/{case.replace(' ', '_')}", f"{kind.group}/*"}
    if kind.leaves_unread:
        own.add("leaves-unread")
    if kind.follows_unread:
        own.add("follows-unread")
    return not own.isdisjoint(names.split())


@cache
def _links_to(code: str, case: str, *, hides: bool) -> list[Link]:
    return [link for link in _LINKS if link.hides == hides and _is_among(code, case, link.symptoms)]


def _explains(link: Link, cause: Finding, symptom: Finding) -> bool:
    return is_among(cause, link.causes) and link.fits(cause, symptom)


def _by_turn(findings: list[Finding]) -> dict[int | None, list[int]]:
    indexes = defaultdict(list)
    for index, finding in enumerate(findings):
        indexes[finding.turn].append(index)
    return indexes


def _recurring(findings: list[Finding], indexes: list[int]) -> list[int]:
    turns = defaultdict(set)
    for at in indexes:
        turns[findings[at].code].add(findings[at].turn)
    return [at for at in indexes if len(turns[findings[at].code]) > 1]


def _without_repeats(findings: list[Finding]) -> list[Finding]:
    """Leave out what a link hides, and notes about a part of a request that has a graver finding."""
    by_turn = _by_turn(findings)
    blamed = {(one.turn, one.blame.pointer) for one in findings if one.blame and one.severity != "note"}

    def is_a_repeat(finding: Finding) -> bool:
        if finding.severity == "note" and finding.blame and (finding.turn, finding.blame.pointer) in blamed:
            return True
        links = _links_to(finding.code, finding.case, hides=True)
        return any(_explains(link, findings[at], finding) for link in links for at in by_turn[finding.turn])

    return [finding for finding in findings if not is_a_repeat(finding)]
