"""Find a conversation that goes on without the ids and headers that carry its session."""

from collections.abc import Iterator

from ratatoskr.analysis.check.blame import Blame, both
from ratatoskr.analysis.check.repairs import pointer_to
from ratatoskr.analysis.check.rule import FindingKind
from ratatoskr.analysis.check.suspects import Attempt, RequestRule, Suspect
from ratatoskr.core.pointer import JsonEdit
from ratatoskr.core.records import header_value
from ratatoskr.dialects.vendors import ECHOED_HEADERS, conversation_headers
from ratatoskr.timeline.request import Origin
from ratatoskr.timeline.turn import Turn

SESSION_CHANGED = FindingKind(
    "session-changed", "history", "warning", "a conversation does not keep its session",
    "The id is made anew for each request or left out, so the server's memory, routing and cache start afresh.",
    "Make it once for a conversation.",
    when={"echo": ("The server's header routes the rest of a tool loop.", "Send it back until the next question.")},
    persists=True,
)  # fmt: skip


class SessionIds(RequestRule):
    def suspects(self, attempt: Attempt) -> Iterator[Suspect]:
        request = attempt.request
        parent = attempt.turn.continues
        if parent and parent.request.is_parsed and request.held_by != "none" and attempt.is_same_server(parent):
            yield from _in_headers(attempt, parent)
            if not request.dialect.provider and request.changed_parameters and attempt.may_read("session"):
                yield from _in_body(attempt, parent)


def _in_headers(attempt: Attempt, parent: Turn) -> Iterator[Suspect]:
    """One change may be a fork or a resumed run, but not one on every turn."""
    request = attempt.request
    grandparent, origin = parent.continues, Origin(parent.number, parent.position)
    first, old, new = (
        conversation_headers(each.request.headers) if each else {} for each in (grandparent, parent, attempt.turn)
    )
    for name, value in old.items():
        if name not in new or (value != new[name] and first.get(name, value) != value):
            evidence = (
                f"the header {name} {'differs on every turn' if name in new else f'of turn {parent.number} is gone'}"
            )
            yield Suspect(
                SESSION_CHANGED, evidence, Blame("", origin, both(value, new.get(name))), "", "warning", names=(name,)
            )
    head, sent = parent.first_stream.response_at(request.position), request.headers
    for name in ECHOED_HEADERS if head and parent.calls(request.position) else ():
        if head and header_value(head.headers, name) and not header_value(sent, name):
            evidence = f"the header {name} that turn {parent.number} was given is not sent back"
            yield Suspect(SESSION_CHANGED, evidence, Blame("", origin), "echo", "warning", names=(name,))


def _in_body(attempt: Attempt, parent: Turn) -> Iterator[Suspect]:
    request = attempt.request
    old, new = parent.request.parsed.session, request.parsed.session
    if request.held_by == "resent" and old and new and old != new and (at := pointer_to(request.json, new, "")):
        blame = Blame(at, Origin(parent.number, parent.position), both(old, new), (JsonEdit("set", at, old),))
        yield Suspect(
            SESSION_CHANGED, f"it has the history of turn {parent.number}, but another id", blame, "", "warning"
        )
