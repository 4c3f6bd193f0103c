"""Put each turn in its thread as its request is read, and give each tool result to its call."""

from itertools import takewhile
from urllib.parse import urlsplit

from ratatoskr.core.jsontext import as_text
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Handle, ToolResult
from ratatoskr.dialects.vendors import session_of
from ratatoskr.timeline.callers import Callers
from ratatoskr.timeline.digests import DigestedRequest
from ratatoskr.timeline.parents import Parents, Sender
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.tracing import fill_request
from ratatoskr.timeline.turn import Lineage, Thread, ToolCall, Turn
from ratatoskr.timeline.volatile import steadied


class Threader:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._parents = Parents()
        self._callers = Callers()
        self._steady: dict[int, int] = {}  # by the meaning of a system text, a hash of it without its clock
        self._calls: dict[tuple[int, str], list[ToolCall]] = {}  # by thread and id
        self._latest_calls: dict[int, list[ToolCall]] = {}  # by thread, those of the last turn that made any

    def asked(self, turn: Turn, dialect: Dialect, ask: ParsedRequest, position: int) -> None:
        request = self._timeline.request_cache.digester.digest(ask)
        if not turn.lineage:  # else the reply began before the request had ended
            sender = self._sender(turn, request)
            self._place(turn, self._lineage(request, sender, position), position)
            self._parents.add(turn, sender, request)
        fill_request(turn, dialect, request, position)
        self._timeline.offers_tools |= any(each.kind == "tool" for each in request.preamble[:1])
        self._deliver_results(turn, request, position)

    def unread(self, turn: Turn, position: int) -> None:
        """Requests that no dialect reads share a thread if they share a session, or else a URL."""
        if not turn.lineage:
            request = turn.request.record
            session = session_of(request.headers) if request.socket is None else f"socket {request.socket}"
            sender = Sender(0, request.url, "", self._session(turn, session or f"{request.method} {request.url}"))
            latest = self._parents.latest_in(sender.session)
            self._place(turn, Lineage(self._thread_of(latest, None), latest if session else None), position)
            self._parents.add(turn, sender, None)

    def named(self, turn: Turn, handle: Handle, position: int) -> None:
        if handle.kind == "item":
            turn.item_ids.setdefault(handle.id, position)
        self._parents.name(turn, handle.kind, self._session(turn, handle.id) if handle.kind == "session" else handle.id)

    def replied(self, turn: Turn, position: int) -> None:
        self._parents.replied(turn, position)

    def called(self, turn: Turn, call: ToolCall) -> None:
        latest = self._latest_calls.setdefault(turn.thread.number, [])
        if latest and latest[0].turn != call.turn:
            latest.clear()
        latest.append(call)
        self._callers.add(call, is_relayed=turn.request.held_by == "none")

    def call_named(self, turn: Turn, call: ToolCall, call_id: str) -> None:
        self._calls.setdefault((turn.thread.number, call_id), []).append(call)

    def call_for(self, turn: Turn, result: ToolResult) -> ToolCall | None:
        """The call that a result answers: by id, or else the first of that name that waits, where either has no id."""
        thread, parent = turn.thread.number, turn.continues
        if named := self._calls.get((thread, result.key)):
            # Some servers number their calls anew in each reply, or give all of one reply's the same id.
            since = parent.number if parent else named[-1].turn
            latest = list(takewhile(lambda call: call.turn >= since, reversed(named)))
            return next((call for call in reversed(latest) if call.turn == since and not call.result), named[-1])
        recent = (parent and parent.calls()) or self._latest_calls.get(thread, [])
        waiting = (call for call in recent if not call.result and not (result.key and call.id))
        return next((call for call in waiting if result.name in ("", call.name[-1][1] if call.name else "")), None)

    def _sender(self, turn: Turn, request: DigestedRequest) -> Sender:
        for index, each in enumerate(request.preamble):
            if each.kind == "system" and each.meaning not in self._steady:
                self._steady[each.meaning] = hash(steadied(as_text(request.element(index).value)))
        agent = hash(frozenset(self._steady.get(each.meaning, each.name) for each in request.preamble))
        ask, url = request.parsed, turn.request.url
        session = session_of(turn.request.headers) or ask.session or (url if ask.history == "none" else "")
        if (socket := turn.first_stream.socket) is not None and ask.history != "resent" and not ask.previous:
            session = ask.session or f"socket {socket}"
        model = as_text(ask.parameters.get("model"))
        return Sender(agent, url.partition("?")[0], model, session and self._session(turn, session))

    @staticmethod
    def _session(turn: Turn, name: str) -> str:
        """Two servers may each have a session 1."""
        try:
            return f"{urlsplit(turn.request.url).netloc} {name}"
        except ValueError:
            return name

    def _lineage(self, request: DigestedRequest, sender: Sender, position: int) -> Lineage:
        parents, ask = self._parents, request.parsed
        if ask.history == "none":
            parent = None if ask.opens_session else parents.latest_in(sender.session)
            caller = self._callers.of(request, position) if request.history else None
            return Lineage(self._thread_of(parent, caller), parent, caller)
        repeated = parents.repeated(request, sender, position)
        parent = repeated.continues if repeated else parents.continued(request, sender)
        caller = None if parent else self._callers.of(request, position)
        if repeated and (caller is None or caller.started):  # else two calls gave the same task to two sub-agents
            return Lineage(repeated.thread, parent, repeated.caller, repeated)
        if not (parent or caller) and ask.history == "resent":
            parent = parents.summarised(request, sender)
        return Lineage(self._thread_of(parent, caller), parent, caller)

    def _thread_of(self, member: Turn | None, caller: ToolCall | None) -> Thread:
        if member:
            return member.thread
        threads = self._timeline.threads
        threads.append(Thread(len(threads), caller))
        return threads[-1]

    @staticmethod
    def _place(turn: Turn, lineage: Lineage, position: int) -> None:
        turn.lineage.append((position, lineage))
        lineage.thread.turns.append((position, turn))
        if lineage.continues:
            lineage.continues.is_continued = True
        if lineage.caller:
            lineage.caller.started.append((position, turn))

    def _deliver_results(self, turn: Turn, request: DigestedRequest, position: int) -> None:
        renamed = {
            request.digests[change.index].id: change.was.id
            for change in turn.request.changes
            if change.state == "changed" and change.was and change.was.kind == "call"
        }
        for change in turn.request.changes:
            if change.state in ("new", "changed") and request.digests[change.index].role == "tool":
                element = request.element(change.index)
                result = ToolResult(element.id, element.value, element.failed, element.name)
                key = ToolResult(renamed.get(element.id, element.id), None, name=element.name)
                if (call := self.call_for(turn, key)) and not call.result:
                    call.result.append((position, result))
                    call.answered_in = turn.number
                    call.ended = position if call.ended is None else call.ended
