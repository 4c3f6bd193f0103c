"""Find requests that name the wrong thing, or nothing, of what a server holds."""

from collections.abc import Iterator

from ratatoskr.analysis.check.blame import Blame
from ratatoskr.analysis.check.repairs import Repairs
from ratatoskr.analysis.check.rule import FindingKind
from ratatoskr.analysis.check.suspects import Attempt, RequestRule, Suspect
from ratatoskr.core.pointer import leaves
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.timeline.request import Origin
from ratatoskr.timeline.turn import Turn

STALE_REFERENCE = FindingKind(
    "stale-reference", "history", "warning", "the request names something that the server does not hold",
    "The reply or item was not stored, or the id is of another kind of thing.",
    "Store the replies, or send their content (with encrypted reasoning) in place of ids.",
    when={
        "fork": ("The id of the latest reply is never saved, so the model forgets each turn.", "Name the latest."),
        "forgotten": ("It stores nothing, it restarted, or another replica or key took the request.",
                      "Send the history itself."),
        "ended": ("A task that has ended takes no more messages.", "Name only its context."),
    },
    persists=True,
)  # fmt: skip
PAUSE_IGNORED = FindingKind(
    "pause-ignored", "history", "warning", "a paused reply is never taken up",
    "The client takes the pause for the end, so the work stays half done.",
    "Send the reply back as it is, with nothing after it.",
    when={"task": ("The answer does not name the task that waits, so it starts another.", "Send the task's id.")},
    persists=True,
)  # fmt: skip


class Forks(RequestRule):
    def __init__(self) -> None:
        self._followers: dict[int, list[int]] = {}  # by turn, those that named it and went on to something new

    def suspects(self, attempt: Attempt) -> Iterator[Suspect]:
        request = attempt.request
        parent = attempt.turn.continues
        if not parent or request.held_by != "kept" or attempt.turn.repeats or attempt.is_refused:
            return
        followers = self._followers.setdefault(parent.number, [])
        followers.append(attempt.turn.number)
        latest = attempt.turn.thread.turns.at(request.position - 1)
        is_stuck = len(followers) > 2 and latest and latest.number == followers[-2] and latest.is_over(request.position)
        if is_stuck and attempt.may_read("fork") and (place := _place_of(attempt, request.parsed.previous)):
            evidence = "turns {}, {} and {} all carry on from turn {}".format(*followers[-3:], parent.number)
            yield Suspect(STALE_REFERENCE, evidence, Blame(place), "fork", "warning")


class References(RequestRule):
    def suspects(self, attempt: Attempt) -> Iterator[Suspect]:
        request = attempt.request
        if not attempt.is_refused:
            return
        if previous := request.parsed.previous:
            why, case = _why_unknown(attempt, previous)
            evidence, blame = f"it continues {previous}: {why}", Blame(_place_of(attempt, previous))
            yield Suspect(STALE_REFERENCE, evidence, blame, case, topics=("reference",), names=(previous,))
        elif (parent := attempt.turn.continues) and not request.dialect.provider and not _is_paused(parent, attempt):
            for task, at in _items(parent, attempt).items():
                if place := _place_of(attempt, task):
                    evidence, blame = (
                        f"{task} ended in turn {parent.number}",
                        Blame(place, Origin(parent.number, at, True)),
                    )
                    yield Suspect(STALE_REFERENCE, evidence, blame, "ended", topics=("reference",), names=(task,))
        for index, each in enumerate(request.digests if request.demands.no_store else ()):
            if each.kind == "reference" or (each.kind == "signature" and each.id and not each.size):
                blame = attempt.blame(index, Repairs(attempt).dropping(index))
                evidence = f"{each.id} is sent by its id alone, though `store` is false"
                yield Suspect(STALE_REFERENCE, evidence, blame, "", None, True, ("reference",), (each.id,))


class Pauses(RequestRule):
    def suspects(self, attempt: Attempt) -> Iterator[Suspect]:
        request = attempt.request
        earlier = attempt.turn.continues
        if earlier is None and not request.dialect.provider:
            earlier = next((each for each in attempt.recent_turns() if attempt.is_same_server(each)), None)
        if earlier is None or not _is_paused(earlier, attempt):
            return
        reason = earlier.finish.at(request.position)
        said = [each for each in request.changes if each.state == "new"]
        said = [each for each in said if request.digests[each.index].role == "user"]
        origin = Origin(earlier.number, earlier.finish.position_at(request.position), True)
        evidence = f"turn {earlier.number} finished with {reason}"
        if said and finish_meaning(reason) == finish_meaning("pause_turn"):
            evidence, blame = f"{evidence}, and user text follows it", Blame(request.pointer(said[0]), origin)
            yield Suspect(PAUSE_IGNORED, evidence, blame, "", "warning", True, ("pairing",))
        tasks = _items(earlier, attempt) if said and not request.dialect.provider else {}
        if tasks and not any(_place_of(attempt, task) for task in tasks):
            blame = Blame(request.parsed.sections[0].pointer, origin)
            yield Suspect(PAUSE_IGNORED, f"{evidence}, and this does not name {min(tasks)}", blame, "task", "warning")


def _is_paused(turn: Turn, attempt: Attempt) -> bool:
    return finish_meaning(turn.finish.at(attempt.request.position)).kind == "pause"


def _items(turn: Turn, attempt: Attempt) -> dict[str, int]:
    return {item: at for item, at in turn.item_ids.items() if at < attempt.request.position}


def _why_unknown(attempt: Attempt, previous: str) -> tuple[str, str]:
    """Why a server may not know the reply with this id, and the case for that."""
    parent = attempt.turn.continues
    if parent is None or not parent.request.is_parsed:
        owner = next((each for each in attempt.recent_turns() if previous in _items(each, attempt)), None)
        return f"that is an item in turn {owner.number}, not a reply" if owner else "no reply here has that id", ""
    if parent.request.parsed.parameters.get("store") is False:
        return f"turn {parent.number} asked for it not to be stored", ""
    if parent.status_at(attempt.request.position) != "done":
        return "that reply did not end well", ""
    if not attempt.is_same_server(parent):
        return "it was on another server", ""
    return f"the same server gave that id in turn {parent.number}", "forgotten"


def _place_of(attempt: Attempt, value: str) -> str:
    return next((pointer for pointer, each in leaves(attempt.request.json) if value and each == value), "")
