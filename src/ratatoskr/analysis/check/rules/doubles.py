"""Find what a request holds twice."""

from collections.abc import Iterator

from ratatoskr.analysis.check.blame import Blame, both
from ratatoskr.analysis.check.damage import damage_to
from ratatoskr.analysis.check.repairs import Repairs
from ratatoskr.analysis.check.rule import FindingKind
from ratatoskr.analysis.check.suspects import TOPICS_OF_KIND, Attempt, RequestRule, Suspect, named
from ratatoskr.core import jsontext
from ratatoskr.timeline.context import preview, text_of_element
from ratatoskr.timeline.digests import DISTINCTIVE, Digest
from ratatoskr.timeline.request import Change

HISTORY_DOUBLED = FindingKind(
    "history-doubled", "history", "warning", "a part is sent twice",
    "Two places add it to the history, or a retry added it again.", "Add it once.",
    when={"kept": ("The server already holds the history that the request names.", "Send only what is new.")},
    persists=True,
)  # fmt: skip


class Doubles(RequestRule):
    def suspects(self, attempt: Attempt) -> Iterator[Suspect]:
        for change in attempt.request.changes:
            if change.state == "doubled" and change.was and _is_a_mistake(attempt, change, change.was):
                if attempt.may_read("doubled", change.was.kind, change.was.role):
                    yield _doubled(attempt, change, change.was)
            elif change.state in ("new", "changed") and attempt.request.digests[change.index].kind == "system":
                yield from _instructions_again(attempt, change)


def _is_a_mistake(attempt: Attempt, change: Change, was: Digest) -> bool:
    if not (was.start.strip() or was.id):
        return False
    if was.id or was.role == "system" or attempt.request.digests[change.index - 1].spelling == was.spelling:
        return True
    is_an_example = change.origin.turn == attempt.turn.number  # those in a prompt may repeat an answer
    return not is_an_example and (change.origin.streamed or was.role != "assistant")


def _doubled(attempt: Attempt, change: Change, was: Digest) -> Suspect:
    is_kept = attempt.request.held_by == "kept"
    blame = Blame(
        attempt.request.pointer(change), change.origin, None, () if is_kept else Repairs(attempt).dropping(change.index)
    )
    evidence = f"{named(change, was)} is there twice: {jsontext.dumps(preview(was))}"
    topics, is_fatal = ("duplicate", *TOPICS_OF_KIND.get(was.kind, ("order",))), bool(was.id) or was.kind == "tool"
    return Suspect(HISTORY_DOUBLED, evidence, blame, "kept" * is_kept, "warning", is_fatal, topics, (was.id, was.name))


def _instructions_again(attempt: Attempt, change: Change) -> Iterator[Suspect]:
    """System text that is added on every turn, as a message or to the text itself."""
    request = attempt.request
    now, preamble = request.digests[change.index], request.preamble
    if now.size < DISTINCTIVE:
        return
    if change.was is None and change.index >= len(preamble) and request.held_by == "resent":
        first = next((at for at, each in enumerate(preamble.digests()) if each.meaning == now.meaning), None)
        if first is not None and attempt.may_read("system again"):
            yield _doubled(attempt, Change("doubled", change.index, now, preamble.origin(first)), now)
    elif change.was and now.size >= 2 * change.was.size >= DISTINCTIVE and attempt.may_read("system grew"):
        old, new = attempt.earlier_version(change), request.element(change.index)
        if old and damage_to(before := text_of_element(old), after := text_of_element(new)) == "repeated":
            blame = Blame(new.pointer, change.origin, both(before, after), Repairs(attempt).setting(new, after, before))
            yield Suspect(HISTORY_DOUBLED, f"{named(change, now)} is now in its part twice", blame, "", "warning")
