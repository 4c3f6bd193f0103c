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

`parents.py` searches for 1, 2 and 4, and `_RunningCalls` below for 3. A protocol with no history, such as MCP, has one
thread for each session, and each of its turns may also carry out a model's tool call. A request that no dialect can
read is placed by its session, or else by its URL.

A turn is never moved afterwards, so the view at a position does not depend on what comes later.
"""

from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from urllib.parse import urlsplit

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import as_text
from ratatoskr.core.pointer import leaves
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import Element, ParsedRequest
from ratatoskr.dialects.facts import Handle, ToolResult
from ratatoskr.dialects.normalise import without_volatile_text
from ratatoskr.dialects.vendors import session_of
from ratatoskr.timeline.digests import DISTINCTIVE, DigestedRequest, digest_of
from ratatoskr.timeline.parents import ParentIndex, Sender
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.tracing import fill_request
from ratatoskr.timeline.turn import Lineage, Thread, ToolCall, Turn

_MAX_RUNNING = 2048  # calls that are never answered would otherwise pile up


class ThreadBuilder:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._parents = ParentIndex()
        self._running = _RunningCalls()
        self._system_hashes: dict[int, int] = {}  # by the meaning of a system text, a hash of it without its clock
        self._calls: dict[tuple[int, str], list[ToolCall]] = {}  # by thread and id
        self._latest_calls: dict[int, list[ToolCall]] = {}  # by thread, those of the last turn that made any

    def add_request(self, turn: Turn, dialect: Dialect, parsed: ParsedRequest, position: int) -> None:
        """Place a turn by its request, fill in `turn.request`, and hand out the tool results that it holds."""
        request = self._timeline.request_cache.digester.digest(parsed)
        if not turn.lineage:  # else the reply began before the request had ended
            sender = self._sender(turn, request)
            _place(turn, self._lineage(request, sender, position), position)
            self._parents.add(turn, sender, request)
        fill_request(turn, dialect, request, position)
        if request.preamble and request.preamble[0].kind == "tool":
            self._timeline.offers_tools = True
        self._deliver_results(turn, request, position)

    def ensure_placed(self, turn: Turn, position: int) -> None:
        """Place a turn whose request no dialect has read. Such turns share a thread by session, or else by URL."""
        if turn.lineage:
            return
        request = turn.request.record
        session = session_of(request.headers) if request.socket is None else f"socket {request.socket}"
        key = _session_key(turn, session or f"{request.method} {request.url}")
        latest = self._parents.latest_in(key)
        _place(turn, Lineage(self._thread_of(latest, None), continues=latest if session else None), position)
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
        self._running.add(call, is_relayed=turn.request.held_by == "none")

    def add_call_id(self, turn: Turn, call: ToolCall, call_id: str) -> None:
        self._calls.setdefault((turn.thread.number, call_id), []).append(call)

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
        )

    def _lineage(self, request: DigestedRequest, sender: Sender, position: int) -> Lineage:
        parents, parsed = self._parents, request.parsed
        if parsed.history == "none":
            parent = None if parsed.opens_session else parents.latest_in(sender.session)
            caller = self._running.caller_of(request, position) if request.history else None
            return Lineage(self._thread_of(parent, caller), parent, caller)
        repeated = parents.repeated(request, sender, position)
        parent = repeated.continues if repeated else parents.continued(request, sender)
        caller = None if parent else self._running.caller_of(request, position)
        if repeated and (caller is None or caller.started):  # else two calls gave the same task to two sub-agents
            return Lineage(repeated.thread, parent, repeated.caller, repeats=repeated)
        if parent is None and caller is None and parsed.history == "resent":
            parent = parents.summarised(request, sender)
        return Lineage(self._thread_of(parent, caller), parent, caller)

    def _thread_of(self, member: Turn | None, caller: ToolCall | None) -> Thread:
        """Return the thread of `member`, or a new one if there is no such turn."""
        if member:
            return member.thread
        threads = self._timeline.threads
        threads.append(Thread(len(threads), caller))
        return threads[-1]

    def _deliver_results(self, turn: Turn, request: DigestedRequest, position: int) -> None:
        original_ids = {  # a client may give a call another id when it sends it back
            request.digests[change.index].id: change.was.id
            for change in turn.request.changes
            if change.state == "changed" and change.was and change.was.kind == "call"
        }
        for change in turn.request.changes:
            if change.state not in ("new", "changed") or request.digests[change.index].role != "tool":
                continue
            element = request.element(change.index)
            call = self.call_for(turn, ToolResult(original_ids.get(element.id, element.id), None, name=element.name))
            if call and not call.result:
                call.result.append((position, ToolResult(element.id, element.value, element.failed, element.name)))
                call.answered_in = turn.number
                if call.ended is None:
                    call.ended = position


def _place(turn: Turn, lineage: Lineage, position: int) -> None:
    turn.lineage.append((position, lineage))
    lineage.thread.turns.append((position, turn))
    if lineage.continues:
        lineage.continues.is_continued = True
    if lineage.caller:
        lineage.caller.started.append((position, turn))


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


class _RunningCalls:
    """The tool calls that have no result yet. One may start a sub-agent, or be carried out by a tool's server."""

    def __init__(self) -> None:
        self._calls: deque[ToolCall] = deque(maxlen=_MAX_RUNNING)
        self._texts: dict[ToolCall, list[str]] = {}
        self._relayed: set[ToolCall] = set()

    def add(self, call: ToolCall, *, is_relayed: bool) -> None:
        """A call `is_relayed` if it is a client's request to a tool's server, and not a model's call."""
        if not call.vendor:
            self._calls.append(call)
            if is_relayed:
                self._relayed.add(call)

    def caller_of(self, request: DigestedRequest, position: int) -> ToolCall | None:
        """Return the call that fits a request best. Among equals, it is the first that has started nothing yet."""
        self._forget_answered()
        if not self._calls:
            return None
        elements = request.elements
        invoked = next((element for element in elements if (element.kind, element.role) == ("call", "user")), None)
        if invoked:
            scores = {call: _likeness(call, invoked, position) for call in self._calls if call not in self._relayed}
        else:
            prompts = [part.value for part in elements if part.kind in ("text", "system") and part.role != "assistant"]
            scores = {call: self._overlap(call, prompts, position) for call in self._calls}
        fitting = [call for call, score in scores.items() if score]
        return max(fitting, key=lambda call: (scores[call], not call.started), default=None)

    def _forget_answered(self) -> None:
        self._calls = deque((call for call in self._calls if not call.result), _MAX_RUNNING)
        self._texts = {call: self._texts[call] for call in self._calls if call in self._texts}
        self._relayed.intersection_update(self._calls)

    def _overlap(self, call: ToolCall, prompts: list[str], position: int) -> int:
        """Count the characters of a call's arguments that the prompts hold. A few in a long prompt do not count."""
        texts = self._texts.get(call) or _texts_in(call.arguments.at(position))
        if call.ended is not None:
            self._texts[call] = texts
        total = 0
        for prompt in prompts:
            size = sum(len(text) for text in texts if text in prompt)
            if size >= DISTINCTIVE or 2 * size >= len(prompt):
                total += size
        return total


def _texts_in(arguments: str) -> list[str]:
    """Return each string of the arguments, and all of them as JSON, which some frameworks pass on as it is."""
    texts = (value for _, value in leaves(jsontext.loads_or(arguments)) if isinstance(value, str))
    return [text.strip() for text in (*texts, arguments) if len(text.strip()) > 2]


def _likeness(call: ToolCall, invoked: Element, position: int) -> int:
    """Return 0 if a request to a tool's server is for another tool, 2 if it has the call's arguments, and else 1."""
    name = call.name.at(position) or ""
    if not (invoked.name and name.endswith(invoked.name)):  # clients add the server's name, as in `mcp__tides__get`
        return 0
    expected = Element("", "call", invoked.role, call.arguments.at(position), name=invoked.name)
    return 2 if digest_of(expected).meaning == digest_of(invoked).meaning else 1


class Branch(Struct, frozen=True, gc=False):
    """One row of a run's tree, which has threads, their turns, and under a turn whatever its tool calls started."""

    depth: int
    node: Thread | Turn


def branches(root: Thread, position: int) -> Iterator[Branch]:
    """Yield a thread and all below it, as far as was known at `position`."""
    stack: list[Iterator[Thread | Turn]] = [iter([root])]  # not recursion: sub-agents may nest without limit
    while stack:
        if (node := next(stack[-1], None)) is None:
            stack.pop()
        else:
            yield Branch(len(stack) - 1, node)
            stack.append(_below(node, position))


def root_of(turn: Turn, turns: list[Turn]) -> Thread:
    """Return the thread at the top of the tree that holds `turn`."""
    while caller := turn.caller or turn.thread.caller:
        turn = turns[caller.turn]
    return turn.thread


def _below(node: Thread | Turn, position: int) -> Iterator[Thread | Turn]:
    """A call to a tool's server stands under the call that it carries out, and not in its own session."""
    if isinstance(node, Thread):
        return (turn for _, turn in node.turns.upto(position) if turn.caller in (None, node.caller))
    started = ((call, turn) for call in node.calls() for _, turn in call.started.upto(position))
    return (
        turn.thread if turn is turn.thread.turns[0][1] else turn
        for call, turn in started
        if turn.thread.caller is not call or turn is turn.thread.turns[0][1]
    )
