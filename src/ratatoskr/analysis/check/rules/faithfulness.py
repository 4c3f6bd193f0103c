"""Compare what a request sends back with what was streamed and sent before."""

from collections.abc import Iterator
from itertools import takewhile

from ratatoskr.analysis.check.blame import Blame, both
from ratatoskr.analysis.check.damage import MECHANICAL, Damage, damage_to, damage_to_arguments
from ratatoskr.analysis.check.repairs import Repairs
from ratatoskr.analysis.check.rules.history_kinds import HISTORY_ALTERED, HISTORY_LOST, HISTORY_REORDERED
from ratatoskr.analysis.check.suspects import TOPICS_OF_KIND, Attempt, RequestRule, Suspect, named
from ratatoskr.core import jsontext, units
from ratatoskr.core.credentials.detector import MASK
from ratatoskr.dialects.elements import Element
from ratatoskr.dialects.facts import Severity
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.dialects.vendors import needs_its_reasoning
from ratatoskr.timeline.context import label_of, preview, text_of_element
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.request import Change

_REASONING = ("thinking", "signature")
_MOST_CHANGES = 50


class Faithfulness(RequestRule):
    def suspects(self, attempt: Attempt) -> Iterator[Suspect]:
        request = attempt.request
        parent = attempt.turn.continues
        if parent and parent.status_at(request.position) == "error" and not parent.parts_at(request.position):
            return  # what differs from a refused request may be its repair
        changes = [change for change in request.changes if change.state not in ("new", "doubled")]
        comparison = _Comparison(attempt)
        for change in changes[-_MOST_CHANGES:]:
            assert change.was
            purpose = change.state, change.was.kind, change.was.role, comparison.is_of_the_reply(change)
            if attempt.may_read(*purpose) and (suspect := comparison.suspect(change, change.was)):
                yield suspect
        if request.held_by == "resent":
            yield from comparison.reply_comes_last()


class _Comparison:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, request = attempt, attempt.request
        self._request, self._repairs = request, Repairs(attempt)
        parent, changes = attempt.turn.continues, request.changes
        self._is_reply_whole = bool(parent and parent.status_at(request.position) == "done")
        older = [
            each for each in changes if each.was and each.was.kind not in _REASONING and not self.is_of_the_reply(each)
        ]
        self._is_trimmed = any(each.state == "dropped" and each.was and each.was.role != "system" for each in older)
        is_new_agent = parent and parent.request.is_parsed and parent.request.model != request.model
        told = [each for each in changes if each.was and each.was.kind == "system"]
        # Frameworks that get structured output by a tool call send it back as text.
        self._is_retold = any(
            each.state in ("new", "doubled") and request.digests[each.index].role == "assistant" for each in changes
        )
        self._is_hand_off = bool(is_new_agent) or any(self._has_new_instructions(each) for each in told)

    def is_of_the_reply(self, change: Change) -> bool:
        """Whether it concerns the reply that the request continues."""
        parent = self._attempt.turn.continues
        return change.origin.streamed and parent is not None and change.origin.turn == parent.number

    def suspect(self, change: Change, was: Digest) -> Suspect | None:
        if not (was.start.strip() or was.id or was.size > len(was.start)):
            return None
        if self.is_of_the_reply(change) and not (self._is_reply_whole or self._attempt.is_refused):
            return None
        judge = {"changed": self._altered, "dropped": self._lost, "moved": self._moved}[change.state]
        return judge(change, was)

    def reply_comes_last(self) -> Iterator[Suspect]:
        request, last = self._request, len(self._request.digests) - 1
        if last < 0 or not self.is_of_the_reply(change := Change("moved", last, None, request.origin(last))):
            return
        new = [each for each in request.changes if each.state == "new" and each.index < last]
        if any(request.digests[each.index].role in ("user", "tool") for each in new):
            evidence = f"the reply of turn {change.origin.turn} comes last, after what was added since"
            blame = Blame(request.pointer(change), change.origin)
            yield Suspect(HISTORY_REORDERED, evidence, blame, "", "warning", True, ("order", "pairing"))

    def _has_new_instructions(self, change: Change) -> bool:
        digests = self._request.digests
        if change.was is None or not any(each.kind == "system" for each in digests):
            return False
        return all(
            each.start != change.was.start and each.end != change.was.end for each in digests if each.kind == "system"
        )

    def _severity(self, change: Change, was: Digest) -> Severity:
        """An application may edit older turns on purpose, and hand the latest to another agent in other words."""
        is_fresh = self.is_of_the_reply(change) and not (was.vendor or self._is_hand_off or self._is_trimmed)
        return "warning" if is_fresh else "note"

    def _altered(self, change: Change, was: Digest) -> Suspect | None:
        request = self._request
        now, old, new = (
            request.digests[change.index],
            self._attempt.earlier_version(change),
            request.element(change.index),
        )
        if was.role == "system" and not self._attempt.is_refused:
            return None  # instructions and tools are the application's to change
        before, after = text_of_element(old) if old else preview(was), text_of_element(new)
        if MASK.search(after):  # the recorder changed it, and the earlier version may hold what it hid
            return None
        severity, what = self._severity(change, was), f"{named(change, was)} comes back"
        if was.meaning == now.meaning:
            case, severity, before, after, what = "id", "note", was.id, now.id, f"{what} with another id"
        elif self._is_another_result(change.index):
            case, severity, what = "overwritten", "warning", f"{what} as the result of a later call"
        elif was.name != now.name and was.kind == "call":
            case, before, after, what = "", was.name, now.name, f"{what} under another name"
        else:
            case, severity = self._judge(_damage(old, new) if old else "rewritten", was, severity)
            sizes = f"as {units.size(now.size)}, and was {units.size(was.size)}"
            what = f"{what} {'changed' if now.size == was.size else sizes}"
        is_text = old is not None and isinstance(old.value, str) and isinstance(new.value, str)
        repair = self._repairs.setting(new, after, before) if is_text and case != "id" else ()
        repair = () if case == "id" else repair or self._repairs.restoring(change)
        blame = Blame(new.pointer, change.origin, both(before, after), repair)
        is_fatal = was.kind in _REASONING
        return Suspect(
            HISTORY_ALTERED, what, blame, case, severity, is_fatal, TOPICS_OF_KIND.get(was.kind, ()), (now.id, now.name)
        )

    def _judge(self, damage: Damage, was: Digest, severity: Severity) -> tuple[str, Severity]:
        case = damage if damage in HISTORY_ALTERED.when else ""
        if damage in ("spacing", "mended") or (
            damage == "added" and (was.kind == "call" or _is_a_piece(self._attempt))
        ):
            return case, "note"
        is_mechanical = damage in MECHANICAL and (damage != "pieces" or was.role == "assistant") and not was.vendor
        return case, "warning" if is_mechanical or was.kind == "signature" else severity

    def _lost(self, change: Change, was: Digest) -> Suspect | None:
        request, old = self._request, self._attempt.earlier_version(change)
        before = text_of_element(old) if old else preview(was)
        if recast := self._recast(change, was):
            return self._in_another_role(recast, was)
        case, severity = self._why_lost(change, was)
        repair = self._repairs.restoring(change) if case != "trimmed" or self._attempt.is_refused else ()
        blame = Blame(request.pointer(change), change.origin, both(before or was.id, None), repair)
        evidence, topics = f"{named(change, was)} is missing", TOPICS_OF_KIND.get(was.kind, ("order",))
        if was.kind == "tool" and not request.has("tool") and request.has("call"):
            topics = ("pairing", *topics)
        return Suspect(HISTORY_LOST, evidence, blame, case, severity, case == "reasoning", topics, (was.id, was.name))

    def _why_lost(self, change: Change, was: Digest) -> tuple[str, Severity]:
        request, parent, severity = self._request, self._attempt.turn.continues, self._severity(change, was)
        is_using_tools = bool(parent and parent.calls(request.position))
        if was.kind == "system" and not request.has("system"):
            offered = (each for each in request.changes if each.was and each.was.kind == "tool")
            return "system", "note" if any(offered) or self._is_hand_off else "warning"
        if was.kind in _REASONING and self.is_of_the_reply(change) and is_using_tools:
            # To leave all reasoning out is a choice, unless the model needs it. To drop only its signature is not.
            is_all_left_out = was.id or any(each.was and each.was.kind == "thinking" for each in request.dropped())
            is_needed = was.kind == "thinking" and needs_its_reasoning(self._request.model or "")
            return "reasoning", severity if is_needed or not is_all_left_out else "note"
        if was.kind == "call" and not was.vendor and self._is_only_prose_kept(was):
            return "prose", "warning"
        if (
            (was.kind, was.role) == ("text", "user")
            and is_using_tools
            and all(e.role != "user" for e in request.digests)
        ):
            return "question", "note" if self._is_hand_off or request.held_by != "resent" else "warning"
        is_meant = (was.kind == "call" and self._is_retold) or severity == "note" or was.kind in _REASONING
        return ("trimmed", "note") if is_meant else ("", severity)

    def _in_another_role(self, change: Change, was: Digest) -> Suspect:
        request, now = self._request, self._request.digests[change.index]
        evidence = f"{named(change, was)} comes back as {label_of(now)}{' text' * (now.kind == 'text')}"
        repair = self._repairs.restoring(change) if now.role != was.role else ()
        blame = Blame(request.pointer(change), change.origin, both(label_of(was), label_of(now)), repair)
        severity: Severity = "note" if self._is_hand_off or was.kind == "system" else "warning"
        topics = ("order", *TOPICS_OF_KIND.get(was.kind, ()))
        return Suspect(HISTORY_ALTERED, evidence, blame, "role", severity, False, topics)

    def _is_another_result(self, index: int) -> bool:
        """Whether an earlier result now says what a new one with the same id does."""
        digests = self._request.digests
        return digests[index].kind == "result" and bool(digests[index].id) and digests[index] in digests[index + 1 :]

    def _is_only_prose_kept(self, call: Digest) -> bool:
        """Whether a call of the exchange just before is gone, though its question and its answer are both there."""
        request, parent = self._request, self._attempt.turn.continues
        dropped = (each.was for each in request.dropped() if each.was)
        if (
            self._is_hand_off
            or not (parent and parent.request.is_parsed)
            or any(each.kind == "text" for each in dropped)
        ):
            return False
        exchange = takewhile(lambda each: each.role != "user", reversed(parent.request.history.digests()))
        return call in exchange and not parent.calls(request.position) and not request.has("result")

    def _recast(self, change: Change, was: Digest) -> Change | None:
        """The same text, where it comes back as another role's or another kind."""
        for each in self._request.changes if was.kind in ("text", "thinking", "system") else ():
            now = self._request.digests[each.index] if each.state == "new" else was
            is_other = (now.role, now.kind) != (was.role, was.kind)
            if is_other and (now.size, now.start, now.end) == (was.size, was.start, was.end):
                return Change("changed", each.index, was, change.origin)
        return None

    def _moved(self, change: Change, was: Digest) -> Suspect | None:
        request = self._request
        if was.role == "system" and not self._attempt.is_refused:
            return None
        is_within_reply = self.is_of_the_reply(change) or was.kind in ("call", "result")
        blame = Blame(request.pointer(change), change.origin)
        evidence, topics = f"{named(change, was)} has moved", ("order", *TOPICS_OF_KIND.get(was.kind, ()))
        return Suspect(HISTORY_REORDERED, evidence, blame, "", "note" if is_within_reply else "warning", False, topics)


def _is_a_piece(attempt: Attempt) -> bool:
    """Whether the reply went on from text that it was given, or stopped short, so that a client joins it to more."""
    parent = attempt.turn.continues
    if not (parent and parent.request.is_parsed and (given := parent.request.history)):
        return False
    return (
        given.digest(len(given) - 1).role == "assistant"
        or finish_meaning(parent.finish.at(attempt.request.position)).is_short
    )


def _damage(old: Element, new: Element) -> Damage:
    if old.kind != "call":
        return damage_to(text_of_element(old), text_of_element(new))
    before, after = (jsontext.loads_or(e.value, e.value) if isinstance(e.value, str) else e.value for e in (old, new))
    return damage_to_arguments(before, after)
