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
    title="the request refers to an outdated or unknown id",
    explanation="""
        Some APIs keep the conversation on the server, and each request names the reply or task that it continues.
        This request names one that the server does not have, or keeps naming an old one. The request is refused, or
        the model forgets the turns in between.
    """,
    example="""
        request POST /v1/responses {"previous_response_id": "resp_1", "input": "And the wind?"}
        reply 400
          error: Previous response with id 'resp_1' not found.
    """,
    cause="The server never stored that reply or item, or the id belongs to a different kind of object.",
    advice="Let the server store its replies, or send their content (with encrypted reasoning) instead of their ids.",
    when={
        "fork": (
            "The application never saves the id of the latest reply, "
            "so the model forgets every turn since the one it names.",
            "Save the id of each reply, and send the latest one with the next request.",
        ),
        "forgotten": (
            "The server stores nothing or has restarted, or the request went to another replica or used another key.",
            "Send the whole history instead of an id.",
        ),
        "ended": (
            "A task that has ended accepts no more messages.",
            "Send the id of the task's context, and leave out the id of the task.",
        ),
    },
    persists=True,
)
PAUSE_IGNORED = FindingKind(
    code="pause-ignored",
    group="history",
    severity="warning",
    title="a paused reply is never continued",
    explanation="""
        A server can pause a long reply or a task, and expects the client to continue it. This client moved on to a
        new message, so the paused work was never finished.
    """,
    example="""
        request POST /v1/messages
          user: Search for the tide table.
        reply {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "I will search."}],
            "stop_reason": "pause_turn", "usage": {"input_tokens": 9, "output_tokens": 5}}
        request POST /v1/messages
          user: Search for the tide table.
          assistant: I will search.
          user: Thanks.    <-- the search has not finished
        reply {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "Gladly."}],
            "stop_reason": "end_turn", "usage": {"input_tokens": 20, "output_tokens": 3}}
    """,
    cause="The client treats the pause as the end of the reply, so the work stays half done.",
    advice="Send the paused reply back as it is, with no new message after it.",
    when={
        "task": (
            "The user's answer does not name the task that is waiting for it, so it starts a new task.",
            "Send the waiting task's id with the answer.",
        ),
    },
    persists=True,
)
SESSION_CHANGED = FindingKind(
    code="session-changed",
    group="history",
    severity="warning",
    title="the session id changes within a conversation",
    explanation="""
        Servers use a session id to find a conversation's memory and cache, and to route it to the same machine. This
        request continues a conversation with a different id or none, so the server treats it as new.
    """,
    example="""
        request
          header session-id: s1
          user: When is high tide?
        reply
          assistant: At noon.
        request    <-- the header is gone
          (the conversation so far)
          user: And the wind?
        reply
          assistant: It is calm.
    """,
    cause="The application makes a new session id for each request, or leaves the id out.",
    advice="Make one id for each conversation, and send it with every request.",
    when={
        "echo": (
            "The server sent this header to route the rest of the tool loop, and the client does not return it.",
            "Send the header back with every request until the user's next question.",
        ),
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
                evidence=f"turns {first}, {second} and {third} all continue from turn {parent.number}",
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
                evidence=f"the request continues {previous}; {why}",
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
        return "no reply in this recording has that id", ""
    if parent.request.parsed.parameters.get("store") is False:
        return f"turn {parent.number} asked for it not to be stored", ""
    if parent.status_at(position) != "done":
        return "that reply failed or was cut short", ""
    if not attempt.is_same_server(parent):
        return "that reply came from another server", ""
    return f"the same server gave that id in turn {parent.number}", "forgotten"


def _ended_tasks(attempt: Attempt) -> Iterator[Candidate]:
    request, parent = attempt.request, attempt.turn.continues
    if parent is None or request.dialect.provider or _is_paused(parent, request.position):
        return
    for task, position in _item_ids(parent, request.position).items():
        if place := _place_of(request, task):
            yield Candidate(
                kind=STALE_REFERENCE,
                evidence=f"the request names {task}, which ended in turn {parent.number}",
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
        user_text = next((change for change in new if request.digest(change.index).role == "user"), None)
        if user_text is None:
            return
        reason = paused.finish.at(request.position)
        origin = Origin(paused.number, paused.finish.position_at(request.position), streamed=True)
        if finish_meaning(reason) == finish_meaning("pause_turn"):
            yield Candidate(
                kind=PAUSE_IGNORED,
                evidence=f"turn {paused.number} finished with {reason}, but this request adds a user message",
                blame=Blame(request.pointer(user_text), origin),
                if_accepted="warning",
                is_fatal=True,
                topics=("pairing",),
            )
        tasks = {} if request.dialect.provider else _item_ids(paused, request.position)
        if tasks and not any(_place_of(request, task) for task in tasks):
            yield Candidate(
                kind=PAUSE_IGNORED,
                evidence=(
                    f"turn {paused.number} finished with {reason}, but this request does not name the task {min(tasks)}"
                ),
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
            evidence = f"the header {name} is missing, but was sent in turn {parent.number}"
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
                evidence=f"the header {name} that the server sent in turn {parent.number} is not sent back",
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
            evidence=f"the request continues turn {parent.number}, but has a different session id",
            blame=Blame(pointer, origin, versions_of(old, new), (JsonEdit("set", pointer, old),)),
            if_accepted="warning",
        )
