"""Find a conversation that goes on without the ids and headers that carry its session."""

from collections.abc import Iterator

from ratatoskr.analysis.check.blame import Blame, both
from ratatoskr.analysis.check.repairs import pointer_to
from ratatoskr.analysis.check.rule import FindingKind
from ratatoskr.analysis.check.suspects import Examined, RequestRule, Suspect
from ratatoskr.core.pointer import JsonEdit
from ratatoskr.core.records import header_value
from ratatoskr.dialects.vendors import ECHOED_HEADERS, conversation_headers
from ratatoskr.timeline.context import Origin
from ratatoskr.timeline.turn import Turn

SESSION_CHANGED = FindingKind(
    "session-changed", "history", "warning", "a conversation does not keep its session",
    "The id is made anew for each request or left out, so the server's memory, routing and cache start afresh.",
    "Make it once for a conversation.",
    when={"echo": ("The server's header routes the rest of a tool loop.", "Send it back until the next question.")},
    persists=True,
)  # fmt: skip


class SessionIds(RequestRule):
    def suspects(self, request: Examined) -> Iterator[Suspect]:
        parent = request.continues
        if parent and parent.context and request.context.held_by != "none" and request.is_same_server(parent):
            yield from _in_headers(request, parent)
            if not request.dialect.provider and request.context.changed_parameters and request.may_read("session"):
                yield from _in_body(request, parent)


def _in_headers(request: Examined, parent: Turn) -> Iterator[Suspect]:
    """One change may be a fork or a resumed run, but not one on every turn."""
    grandparent, origin = parent.lineage[0][1].continues, Origin(parent.number, parent.position)
    first, old, new = (
        conversation_headers(each.streams[0].request.headers) if each else {}
        for each in (grandparent, parent, request.turn)
    )
    for name, value in old.items():
        if name not in new or (value != new[name] and first.get(name, value) != value):
            evidence = (
                f"the header {name} {'differs on every turn' if name in new else f'of turn {parent.number} is gone'}"
            )
            yield Suspect(
                SESSION_CHANGED, evidence, Blame("", origin, both(value, new.get(name))), "", "warning", names=(name,)
            )
    head, sent = parent.streams[0].response_at(request.position), request.turn.streams[0].request.headers
    for name in ECHOED_HEADERS if head and parent.calls(request.position) else ():
        if head and header_value(head.headers, name) and not header_value(sent, name):
            evidence = f"the header {name} that turn {parent.number} was given is not sent back"
            yield Suspect(SESSION_CHANGED, evidence, Blame("", origin), "echo", "warning", names=(name,))


def _in_body(request: Examined, parent: Turn) -> Iterator[Suspect]:
    old, new = request.timeline.digested(parent).ask.session, request.ask.session
    if request.context.held_by == "resent" and old and new and old != new and (at := pointer_to(request.body, new, "")):
        blame = Blame(at, Origin(parent.number, parent.position), both(old, new), (JsonEdit("set", at, old),))
        yield Suspect(
            SESSION_CHANGED, f"it has the history of turn {parent.number}, but another id", blame, "", "warning"
        )
