"""Find requests that lose track of what a server holds: a stored reply, a paused task or a session."""

from collections.abc import Iterator

from ratatoskr.analysis.check.candidates import Attempt, Candidate, RequestRule
from ratatoskr.analysis.check.findings import Blame, versions_of
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.repairs import Repairs, pointer_to
from ratatoskr.core.pointer import JsonEdit, leaves
from ratatoskr.core.records import header_value
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.dialects.vendors import ECHOED_HEADERS, conversation_headers
from ratatoskr.timeline.request import Origin, TurnRequest
from ratatoskr.timeline.turn import Turn

STALE_REFERENCE = FindingKind(
    code="stale-reference",
    group="history",
    severity="warning",
    title="the request names something that the server does not hold",
    cause="The reply or item was not stored, or the id is of another kind of thing.",
    advice="Store the replies, or send their content (with encrypted reasoning) in place of ids.",
    when={
        "fork": ("The id of the latest reply is never saved, so the model forgets each turn.", "Name the latest."),
        "forgotten": (
            "It stores nothing, it restarted, or another replica or key took the request.",
            "Send the history itself.",
        ),
        "ended": ("A task that has ended takes no more messages.", "Name only its context."),
    },
    persists=True,
)
PAUSE_IGNORED = FindingKind(
    code="pause-ignored",
    group="history",
    severity="warning",
    title="a paused reply is never taken up",
    cause="The client takes the pause for the end, so the work stays half done.",
    advice="Send the reply back as it is, with nothing after it.",
    when={
        "task": ("The answer does not name the task that waits, so it starts another.", "Send the task's id."),
    },
    persists=True,
)
SESSION_CHANGED = FindingKind(
    code="session-changed",
    group="history",
    severity="warning",
    title="a conversation does not keep its session",
    cause="The id is made anew for each request or left out, so the server's memory, routing and cache start afresh.",
    advice="Make it once for a conversation.",
    when={
        "echo": ("The server's header routes the rest of a tool loop.", "Send it back until the next question."),
    },
    persists=True,
)


class Forks(RequestRule):
    """Finds a client that names the same old reply in request after request."""

    def __init__(self) -> None:
        self._followers: dict[int, list[int]] = {}  # by turn, those that named it and went on to something new

    def candidates(self, attempt: Attempt) -> Iterator[Candidate]:
        turn, request, parent = attempt.turn, attempt.request, attempt.turn.continues
        if not parent or request.held_by != "kept" or turn.repeats or attempt.is_refused:
            return
        followers = self._followers.setdefault(parent.number, [])
        followers.append(turn.number)
        if len(followers) < 3:
            return
        latest = turn.thread.turns.at(request.position - 1)
        could_have_named_latest = latest and latest.number == followers[-2] and latest.is_over(request.position)
        if not (could_have_named_latest and attempt.may_read("fork")):
            return
        if place := _place_of(request, request.parsed.previous):
            first, second, third = followers[-3:]
            yield Candidate(
                kind=STALE_REFERENCE,
                evidence=f"turns {first}, {second} and {third} all carry on from turn {parent.number}",
                blame=Blame(place),
                case="fork",
                if_accepted="warning",
            )


class StaleReferences(RequestRule):
    """Finds the ids in a refused request that the server may not know."""

    def candidates(self, attempt: Attempt) -> Iterator[Candidate]:
        if not attempt.is_refused:
            return
        if previous := attempt.request.parsed.previous:
            why, case = _why_unknown(attempt, previous)
            yield Candidate(
                kind=STALE_REFERENCE,
                evidence=f"it continues {previous}: {why}",
                blame=Blame(_place_of(attempt.request, previous)),
                case=case,
                topics=("reference",),
                names=(previous,),
            )
        else:
            yield from _ended_tasks(attempt)
        if attempt.request.demands.no_store:
            yield from _unstored_items(attempt)


def _why_unknown(attempt: Attempt, previous: str) -> tuple[str, str]:
    """Why a server may not know the reply with this id, and the case for that."""
    parent, position = attempt.turn.continues, attempt.request.position
    if parent is None or not parent.request.is_parsed:
        for turn in attempt.recent_turns():
            if previous in _item_ids(turn, position):
                return f"that is an item in turn {turn.number}, not a reply", ""
        return "no reply here has that id", ""
    if parent.request.parsed.parameters.get("store") is False:
        return f"turn {parent.number} asked for it not to be stored", ""
    if parent.status_at(position) != "done":
        return "that reply did not end well", ""
    if not attempt.is_same_server(parent):
        return "it was on another server", ""
    return f"the same server gave that id in turn {parent.number}", "forgotten"


def _ended_tasks(attempt: Attempt) -> Iterator[Candidate]:
    request, parent = attempt.request, attempt.turn.continues
    if parent is None or request.dialect.provider or _is_paused(parent, request.position):
        return
    for task, position in _item_ids(parent, request.position).items():
        if place := _place_of(request, task):
            yield Candidate(
                kind=STALE_REFERENCE,
                evidence=f"{task} ended in turn {parent.number}",
                blame=Blame(place, Origin(parent.number, position, streamed=True)),
                case="ended",
                topics=("reference",),
                names=(task,),
            )


def _unstored_items(attempt: Attempt) -> Iterator[Candidate]:
    for index, element in enumerate(attempt.request.digests):
        is_reasoning_by_id = element.kind == "signature" and element.id and not element.size
        if element.kind == "reference" or is_reasoning_by_id:
            yield Candidate(
                kind=STALE_REFERENCE,
                evidence=f"{element.id} is sent by its id alone, though `store` is false",
                blame=attempt.blame(index, Repairs(attempt).dropping(index)),
                is_fatal=True,
                topics=("reference",),
                names=(element.id,),
            )


class IgnoredPauses(RequestRule):
    def candidates(self, attempt: Attempt) -> Iterator[Candidate]:
        request, paused = attempt.request, _turn_before(attempt)
        if paused is None or not _is_paused(paused, request.position):
            return
        new = (change for change in request.changes if change.state == "new")
        user_text = next((change for change in new if request.digests[change.index].role == "user"), None)
        if user_text is None:
            return
        reason = paused.finish.at(request.position)
        origin = Origin(paused.number, paused.finish.position_at(request.position), streamed=True)
        if finish_meaning(reason) == finish_meaning("pause_turn"):
            yield Candidate(
                kind=PAUSE_IGNORED,
                evidence=f"turn {paused.number} finished with {reason}, and user text follows it",
                blame=Blame(request.pointer(user_text), origin),
                if_accepted="warning",
                is_fatal=True,
                topics=("pairing",),
            )
        tasks = {} if request.dialect.provider else _item_ids(paused, request.position)
        if tasks and not any(_place_of(request, task) for task in tasks):
            yield Candidate(
                kind=PAUSE_IGNORED,
                evidence=f"turn {paused.number} finished with {reason}, and this does not name {min(tasks)}",
                blame=Blame(request.parsed.sections[0].pointer, origin),
                case="task",
                if_accepted="warning",
            )


def _turn_before(attempt: Attempt) -> Turn | None:
    """A message to an agent that names no task continues nothing, so there it is the server's latest turn."""
    if attempt.turn.continues or attempt.request.dialect.provider:
        return attempt.turn.continues
    return next(filter(attempt.is_same_server, attempt.recent_turns()), None)


def _is_paused(turn: Turn, position: int) -> bool:
    return finish_meaning(turn.finish.at(position)).kind == "pause"


def _item_ids(turn: Turn, before: int) -> dict[str, int]:
    """The ids of the items or tasks that a turn streamed before a position, each with its own position."""
    return {item: position for item, position in turn.item_ids.items() if position < before}


def _place_of(request: TurnRequest, wanted: str) -> str:
    """The pointer of a string in the request, or nothing."""
    return next((pointer for pointer, value in leaves(request.json) if wanted and value == wanted), "")


class SessionIds(RequestRule):
    """Finds a conversation that goes on without the ids and headers that carry its session."""

    def candidates(self, attempt: Attempt) -> Iterator[Candidate]:
        request, parent = attempt.request, attempt.turn.continues
        if parent is None or not parent.request.is_parsed:
            return
        if request.held_by == "none" or not attempt.is_same_server(parent):
            return
        yield from _changed_session_headers(request, parent)
        yield from _headers_not_echoed(request, parent)
        if not request.dialect.provider and request.changed_parameters and attempt.may_read("session"):
            yield from _changed_session_in_body(request, parent)


def _changed_session_headers(request: TurnRequest, parent: Turn) -> Iterator[Candidate]:
    """One change may be a fork or a resumed run, but not one on every turn."""
    older = conversation_headers(parent.continues.request.headers) if parent.continues else {}
    old, new = conversation_headers(parent.request.headers), conversation_headers(request.headers)
    for name, value in old.items():
        if name not in new:
            evidence = f"the header {name} of turn {parent.number} is gone"
        elif value != new[name] and value != older.get(name, value):
            evidence = f"the header {name} differs on every turn"
        else:
            continue
        blame = Blame("", Origin(parent.number, parent.position), versions_of(value, new.get(name)))
        yield Candidate(kind=SESSION_CHANGED, evidence=evidence, blame=blame, if_accepted="warning", names=(name,))


def _headers_not_echoed(request: TurnRequest, parent: Turn) -> Iterator[Candidate]:
    response = parent.first_stream.response_at(request.position)
    if response is None or not parent.calls(request.position):
        return
    for name in ECHOED_HEADERS:
        if header_value(response.headers, name) and not header_value(request.headers, name):
            yield Candidate(
                kind=SESSION_CHANGED,
                evidence=f"the header {name} that turn {parent.number} was given is not sent back",
                blame=Blame("", Origin(parent.number, parent.position)),
                case="echo",
                if_accepted="warning",
                names=(name,),
            )


def _changed_session_in_body(request: TurnRequest, parent: Turn) -> Iterator[Candidate]:
    old, new = parent.request.parsed.session, request.parsed.session
    if request.held_by != "resent" or not (old and new) or old == new:
        return
    if pointer := pointer_to(request.json, new, ""):
        origin = Origin(parent.number, parent.position)
        yield Candidate(
            kind=SESSION_CHANGED,
            evidence=f"it has the history of turn {parent.number}, but another id",
            blame=Blame(pointer, origin, versions_of(old, new), (JsonEdit("set", pointer, old),)),
            if_accepted="warning",
        )
