"""Put each turn in its thread, and give each tool result to its call.

Theory of operation

A recording holds requests in the order in which they were sent. Several conversations may be interleaved, and most
APIs give a conversation no id. So each request is placed by its content, once, when it has been sent whole. The first
of these that fits decides:

1. It sends the same conversation as an earlier turn. It is a retry, and takes that turn's place in its thread.
2. It names or extends an earlier turn. It continues that turn, in the same thread.
3. It holds the arguments of a tool call that is still running. It starts a sub-agent's thread under that call.
4. It quotes an earlier answer in place of the history. It continues that turn, after a compaction.
5. Otherwise it starts a new thread.

`parents.py` searches for 1, 2 and 4, and `running_calls.py` for 3. Each also goes by the request's `Identity`, so that
two users or two tests stay apart even if they say the same. A protocol with no history, such as MCP, has one thread for
each session, and each of its turns may also carry out a model's tool call. A request to a model's host that no dialect
can read is placed by its session, or else by its URL.

A plain HTTP request stands under the turn whose call made it. Any request that a server of the program's sends is also
linked to the request that the server was answering, which `inbound.py` finds. The plain requests that nothing caused
share one thread.

A turn is never moved afterwards, so the view at a position does not depend on what comes later.
"""

from collections.abc import Hashable
from itertools import takewhile
from urllib.parse import urlsplit

from msgspec.structs import replace

from ratatoskr.core.jsontext import JsonObject, as_text
from ratatoskr.core.records import header_value
from ratatoskr.dialects import hosts
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Handle, ToolResult
from ratatoskr.dialects.identity import conversation_named, user_named
from ratatoskr.dialects.normalise import without_volatile_text
from ratatoskr.dialects.vendors import session_of
from ratatoskr.timeline.chooser import is_health_check, server_of, url_path
from ratatoskr.timeline.digests import DigestedRequest
from ratatoskr.timeline.inbound import InboundRequests, UnmarkedRequests
from ratatoskr.timeline.parents import ParentIndex, Sender
from ratatoskr.timeline.running_calls import RunningCalls
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.tracing import fill_request
from ratatoskr.timeline.turn import Identity, Lineage, Thread, ToolCall, Turn
from ratatoskr.timeline.values import Values

_EXCERPT_BYTES = 600


class ThreadBuilder:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._parents = ParentIndex()
        self._running = RunningCalls(timeline.turns)
        self._inbound = InboundRequests()
        self._unmarked = UnmarkedRequests()
        self._is_imported = timeline.reader.header.origin == "import" and not timeline.reader.header.log
        self._other_requests: Thread | None = None
        self._plain_requests: dict[Hashable, Turn] = {}  # by all that a retry would have in common with it
        self._first_tries: dict[Turn, int] = {}  # of the plain requests that are retries
        self._system_hashes: dict[int, int] = {}  # by the meaning of a system text, a hash of it without its clock
        self._calls: dict[tuple[int, str], list[ToolCall]] = {}  # by thread and id
        self._logged_calls: dict[str, ToolCall] = {}  # by id, since a log may name the call that started a thread
        self._latest_calls: dict[int, list[ToolCall]] = {}  # by thread, those of the last turn that made any

    def add_request(self, turn: Turn, dialect: Dialect, parsed: ParsedRequest, position: int) -> None:
        """Place a turn by its request, fill in `turn.request`, and hand out the tool results that it holds."""
        request = self._timeline.request_cache.digester.digest(parsed)
        asks_a_model = bool(dialect.provider)
        if not turn.lineage:  # else the reply began before the request had ended
            self._place_by_content(turn, request, position, asks_a_model=asks_a_model)
        fill_request(turn, dialect, request, position)
        if turn.request.record.server_process is not None:
            self._inbound.add(turn, _values_of(turn, request), request if asks_a_model else None, position)
        elif self._is_imported:
            self._unmarked.add(turn)
        if request.preamble and request.preamble[0].kind == "tool":
            self._timeline.offers_tools = True
        self._deliver_results(turn, request, position)

    def ensure_placed(self, turn: Turn, position: int, body: bytes = b"") -> None:
        """Place a turn whose request no dialect has read."""
        if turn.lineage:
            return
        turn.identity = _identity_of(turn, {})
        if self._is_imported and self._seems_to_be_a_tools(turn, position):
            turn.may_be_plain_http = True
        if turn.may_be_plain_http:
            self._place_plain_http(turn, body, position)
            return
        request = turn.request.record
        session = session_of(request.headers) if request.socket is None else f"socket {request.socket}"
        key = _session_key(turn, session or f"{request.method} {request.url} {request.test}")
        latest = self._parents.latest_in(key)
        inbound = None
        if self._inbound.any_open(position):
            inbound = _only(self._inbound.served_by(turn, Values.of_request(request.url, body), turn.identity, None))
        thread = latest.thread if latest else self._new_thread(None, inbound)
        _place(turn, Lineage(thread, continues=latest if session else None, inbound=inbound, above=inbound), position)
        self._parents.add(turn, Sender(agent=0, endpoint=request.url, model="", session=key), None)

    def add_handle(self, turn: Turn, handle: Handle, position: int) -> None:
        """The server gave an id to the turn's reply, to an item of that, or to its session."""
        if handle.kind == "item":
            turn.item_ids.setdefault(handle.id, position)
        name = _session_key(turn, handle.id) if handle.kind == "session" else handle.id
        self._parents.add_id(turn, handle.kind, name)

    def add_reply(self, turn: Turn, position: int) -> None:
        """The turn's reply may be complete, so a later request may continue it."""
        self._parents.add_reply(turn, position)

    def add_call(self, turn: Turn, call: ToolCall) -> None:
        latest = self._latest_calls.setdefault(turn.thread.number, [])
        if latest and latest[0].turn != call.turn:
            latest.clear()
        latest.append(call)
        self._running.add(call, turn)

    def add_call_id(self, turn: Turn, call: ToolCall, call_id: str) -> None:
        self._calls.setdefault((turn.thread.number, call_id), []).append(call)
        if turn.request.dialect.is_log:
            self._logged_calls[call_id] = call

    def call_for(self, turn: Turn, result: ToolResult) -> ToolCall | None:
        """Return the call that a result answers. Where either has no id, it is the first waiting call of that name."""
        thread, parent = turn.thread.number, turn.continues
        if with_id := self._calls.get((thread, result.key)):
            # Some servers number their calls anew in each reply, or give all of one reply's the same id.
            since = parent.number if parent else with_id[-1].turn
            latest = list(takewhile(lambda call: call.turn >= since, reversed(with_id)))
            return next((call for call in reversed(latest) if call.turn == since and not call.result), with_id[-1])
        parents_calls = parent.calls() if parent else []
        for call in parents_calls or self._latest_calls.get(thread, []):
            if call.result or (result.key and call.id):
                continue
            name = call.name[-1][1] if call.name else ""
            if result.name in ("", name):
                return call
        return None

    def _seems_to_be_a_tools(self, turn: Turn, position: int) -> bool:
        """Another tool's file does not mark a tool's request. It goes to some other server while a call is running."""
        record = turn.request.record
        if turn.detected or record.socket is not None or session_of(record.headers) or not record.url:
            return False
        if hosts.asks_a_model(url_path(record.url)) or "event-stream" in header_value(record.headers, "accept"):
            return False
        servers = self._running.models_waiting(turn.identity, position)
        return bool(servers) and server_of(record.url) not in servers

    def _place_plain_http(self, turn: Turn, body: bytes, position: int) -> None:
        record, identity = turn.request.record, turn.identity
        turn.request.excerpt = body[:_EXCERPT_BYTES].decode("utf-8", "replace")
        values = Values.of_request(record.url, body, identity.user, identity.conversation)
        inbounds = self._inbound.served_by(turn, values, identity, None) if self._inbound.any_open(position) else []
        inbound = _only(inbounds)
        calls = self._running.callers_of_http(turn, values, self._serving(identity, inbound), inbounds, position)
        above = inbound
        if calls:
            above = self._timeline.turns[calls[0].turn]
            inbound = above.inbound if inbounds else None
        turn.identity = self._serving(identity, inbound)

        key = record.method, record.url, hash(body), turn.identity, above
        earlier, self._plain_requests[key] = self._plain_requests.get(key), turn
        repeats = earlier if earlier and earlier.has_failed(position) else None
        if repeats:
            self._first_tries[turn] = self._first_tries.get(repeats, repeats.number)

        thread = above.thread if above else self._thread_of_other_requests()
        caller = calls[0] if len(calls) == 1 else None
        lineage = Lineage(thread, caller=caller, repeats=repeats, inbound=inbound, above=above)
        _place(turn, lineage, position, is_plain_http=True)
        if record.server_process is not None and not is_health_check(record):
            self._inbound.add(turn, values, None, position)

    def _place_by_content(self, turn: Turn, request: DigestedRequest, position: int, *, asks_a_model: bool) -> None:
        identity = turn.identity = _identity_of(turn, request.parsed.parameters)
        at_gateway: list[Turn] = []
        inbounds: list[Turn] = []
        if self._inbound.any_open(position):
            at_gateway = self._inbound.forwarded_by(turn, request, identity, position) if asks_a_model else []
            inbounds = at_gateway[:1] or self._inbound.served_by(turn, _values_of(turn, request), identity, request)
        elif asks_a_model and (inbounds := self._unmarked.around(turn, request, position)):
            at_gateway = [outer for outer in inbounds if outer.request.dialect.provider]
            inbounds = at_gateway[:1] or inbounds
        inbound = _only(inbounds)
        turn.identity = replace(self._serving(identity, inbound), is_unsure=len(inbounds) > 1)
        sender = self._sender(turn, request)
        if at_gateway:  # any of its workers may send the next try
            turn.identity = replace(at_gateway[0].identity, errand=turn.identity.errand)
            sender = replace(sender, identity=turn.identity, gateway=server_of(at_gateway[0].request.url))

        lineage = self._lineage(request, sender, inbound, position)
        parent = lineage.continues
        if at_gateway:
            lineage.is_forwarded = parent is None or parent.inbound is not inbound  # else the server has a tool loop
            lineage.is_one_of_equals = len(at_gateway) > 1
        elif served := _served_by_same_conversation(lineage, inbounds, position):
            lineage.inbound, turn.identity = served, self._serving(identity, served)
            sender = replace(sender, identity=turn.identity)
        lineage.above = self._timeline.turns[lineage.caller.turn] if lineage.caller else lineage.inbound
        _place(turn, lineage, position)
        self._parents.add(turn, sender, request)

        for answering in [lineage.inbound] if lineage.inbound else inbounds:
            if asks_a_model and answering.passed_on is None:
                answering.passed_on = position

    def _serving(self, identity: Identity, inbound: Turn | None) -> Identity:
        """Add what is known from the inbound request. A server's own test is only the one in which it was started."""
        if inbound is None:
            return identity
        if inbound.request.is_parsed and inbound.request.held_by != "none":
            errand = inbound.thread.turns[0][1].number if inbound.thread.is_conversation else inbound.number
        else:
            errand = self._first_tries.get(inbound, inbound.number)
        return replace(identity, test=inbound.identity.test, errand=errand)

    def _sender(self, turn: Turn, request: DigestedRequest) -> Sender:
        hashes = self._system_hashes
        for index, digest in enumerate(request.preamble):
            if digest.kind == "system" and digest.meaning not in hashes:
                hashes[digest.meaning] = hash(without_volatile_text(as_text(request.element(index).value)))
        session = _session_name(turn, request.parsed)
        return Sender(
            agent=hash(frozenset(hashes.get(digest.meaning, digest.name) for digest in request.preamble)),
            endpoint=turn.request.url.partition("?")[0],
            model=as_text(request.parsed.parameters.get("model")),
            session=_session_key(turn, session) if session else "",
            identity=turn.identity,
        )

    def _lineage(self, request: DigestedRequest, sender: Sender, inbound: Turn | None, position: int) -> Lineage:
        parents, parsed = self._parents, request.parsed
        repeated = None
        if parsed.history == "none":
            parent = None if parsed.opens_session else parents.latest_in(sender.session)
            may_have_caller = bool(request.history)
        else:
            repeated = parents.repeated(request, sender, position)
            parent = repeated.continues if repeated else parents.continued(request, sender)
            may_have_caller = parent is None and not sender.gateway
        caller = self._logged_calls.get(parsed.called_by) if may_have_caller else None
        if may_have_caller and caller is None:
            caller = self._running.caller_of(request, sender.identity, inbound, position)
        if repeated and (caller is None or caller.started):  # else two calls gave the same task to two sub-agents
            return Lineage(repeated.thread, parent, repeated.caller, repeats=repeated, inbound=inbound)
        if parent is None and caller is None and parsed.history == "resent":
            parent = parents.summarised(request, sender)
        # Each turn that a gateway sends stands under its own inbound turn, so their thread is under none.
        thread = parent.thread if parent else self._new_thread(caller, None if sender.gateway else inbound)
        return Lineage(thread, parent, caller, inbound=inbound)

    def _new_thread(self, caller: ToolCall | None, inbound: Turn | None) -> Thread:
        threads = self._timeline.threads
        threads.append(Thread(len(threads), caller, above=self._timeline.turns[caller.turn] if caller else inbound))
        return threads[-1]

    def _thread_of_other_requests(self) -> Thread:
        if self._other_requests is None:
            self._other_requests = self._new_thread(None, None)
            self._other_requests.is_conversation = False
        return self._other_requests

    def _deliver_results(self, turn: Turn, request: DigestedRequest, position: int) -> None:
        changes = turn.request.changes
        results = [
            change
            for change in changes
            if change.state in ("new", "changed") and request.digests[change.index].role == "tool"
        ]
        if not results:
            return
        original_ids = {  # a client may give a call another id when it sends it back
            request.digests[change.index].id: change.was.id
            for change in changes
            if change.state == "changed" and change.was and change.was.kind == "call"
        }
        answered_turns = set()
        for change in results:
            element = request.element(change.index)
            call = self.call_for(turn, ToolResult(original_ids.get(element.id, element.id), None, name=element.name))
            if call and not call.result and not element.is_pending:
                call.result.append((position, ToolResult(element.id, element.value, element.failed, element.name)))
                call.answered_in = turn.number
                answered_turns.add(call.turn)
                if call.ended is None:
                    call.ended = position
        for number in answered_turns:
            self._running.take_results(number, position)


def _place(turn: Turn, lineage: Lineage, position: int, *, is_plain_http: bool = False) -> None:
    placed = position, turn
    turn.lineage.append((position, lineage))
    if not (is_plain_http and lineage.above):
        lineage.thread.turns.append(placed)
    if lineage.continues:
        lineage.continues.is_continued = True
    if lineage.caller:
        (lineage.caller.requests if is_plain_http else lineage.caller.started).append(placed)
    if lineage.inbound:
        lineage.inbound.outbound.append(placed)
    if lineage.above:
        lineage.above.below.append(placed)


def _only(turns: list[Turn]) -> Turn | None:
    return turns[0] if len(turns) == 1 else None


def _identity_of(turn: Turn, parameters: JsonObject) -> Identity:
    record = turn.request.record
    return Identity(
        test=record.test,
        user=user_named(parameters, record.headers),
        conversation=conversation_named(parameters, record.headers),
        process=record.process,
    )


def _values_of(turn: Turn, request: DigestedRequest) -> Values:
    """Return the parts of a dialect's request that may link it to another, leaving out the earlier history."""
    said = [request.element(index).value for index, digest in enumerate(request.preamble) if digest.kind == "system"]
    if request.parsed.history == "none":
        said = [element.value for element in request.elements]
    names = turn.identity.user, turn.identity.conversation
    return Values([*names, request.prompt, *said])


def _served_by_same_conversation(lineage: Lineage, inbounds: list[Turn], position: int) -> Turn | None:
    """Return the inbound request that a retry or a round of tool calls still serves. This outweighs shared words."""
    earlier = lineage.repeats or lineage.continues
    served = earlier.inbound if earlier and inbounds else None
    if earlier is None or served is None or served.status_at(position) != "streaming":
        return None
    is_a_tool_loop = bool(earlier.calls(position)) and earlier.request.held_by != "none"
    return served if is_a_tool_loop or served in inbounds else None


def _session_name(turn: Turn, parsed: ParsedRequest) -> str:
    """Return what a request says of its session. Where it says nothing, its socket or URL may stand for one."""
    socket = turn.first_stream.socket
    if socket is not None and parsed.history != "resent" and not parsed.previous:
        return parsed.session or f"socket {socket}"
    if name := session_of(turn.request.headers) or parsed.session:
        return name
    return turn.request.url if parsed.history == "none" else ""


def _session_key(turn: Turn, name: str) -> str:
    """Add the host to a session's name, because two servers may each have a session 1."""
    try:
        return f"{urlsplit(turn.request.url).netloc} {name}"
    except ValueError:
        return name
