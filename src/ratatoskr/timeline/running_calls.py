"""Find the tool call that caused a request.

Theory of operation

A call runs from the moment that the model makes it until its result is sent back. In that time it may cause three
kinds of request:

- A sub-agent's first turn. Its prompt holds the call's arguments.
- A call to a tool's server, such as an MCP server. It has the call's name, and usually its arguments.
- A plain HTTP request, which says nothing of the call. If only one call is running, it is that call's.

Of several running calls, a plain request belongs to the one whose name is a function on its stack, or else to the one
whose arguments it holds. If that leaves several calls of one turn, the request stands under that turn with no call,
until the results come and one of them holds the values of its reply. If it leaves calls of several turns, nothing
is guessed.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core import jsontext
from ratatoskr.core.pointer import leaves
from ratatoskr.core.records import Request
from ratatoskr.dialects.elements import Element
from ratatoskr.dialects.vendors import is_telemetry
from ratatoskr.timeline.chooser import server_of, url_path
from ratatoskr.timeline.digests import DISTINCTIVE, DigestedRequest, digest_of
from ratatoskr.timeline.turn import Identity, ToolCall, Turn, is_withdrawn
from ratatoskr.timeline.values import MOST_BYTES, Values, size_of

_MAX_RUNNING = 2048  # calls that are never answered would otherwise pile up
_MOST_COMPARED = 256  # of the latest calls, with one plain request
_T = TypeVar("_T")


def best_of(items: list[_T], rank: Callable[[_T], Any]) -> list[_T]:
    """Return all the items that share the highest rank."""
    if len(items) < 2:
        return items
    ranks = list(map(rank, items))
    highest = max(ranks)
    return [item for item, own in zip(items, ranks, strict=True) if own == highest]


class _Running(Struct, eq=False):
    call: ToolCall
    turn: Turn
    texts: list[str] | None = None  # these two are kept once the arguments are complete
    values: Values | None = None

    @property
    def is_relayed(self) -> bool:
        """Whether it is a client's request to a tool's server, and not a model's call."""
        return self.turn.request.held_by == "none"

    @property
    def process(self) -> int | None:
        return self.turn.request.record.process

    def argument_texts(self, position: int) -> list[str]:
        texts = self.texts or _texts_in(self.call.arguments.at(position))
        if self.call.ended is not None:
            self.texts = texts
        return texts

    def argument_values(self, position: int) -> Values:
        values = self.values or Values([self.call.arguments.at(position)])
        if self.call.ended is not None:
            self.values = values
        return values


class RunningCalls:
    """The tool calls that have no result yet."""

    def __init__(self, turns: list[Turn]) -> None:
        self._turns = turns
        self._calls: deque[_Running] = deque(maxlen=_MAX_RUNNING)
        self._agents: set[int] = set()  # the processes that have been given calls
        self._made_between_calls: set[tuple[object, ...]] = set()  # plain requests that were seen with no call running
        self._undecided: dict[int, list[tuple[Turn, list[ToolCall]]]] = {}  # by the turn that made the calls

    def add(self, call: ToolCall, turn: Turn) -> None:
        if not call.vendor:
            self._calls.append(_Running(call, turn))
            if turn.request.record.process is not None:
                self._agents.add(turn.request.record.process)

    def caller_of(
        self, request: DigestedRequest, identity: Identity, inbound: Turn | None, position: int
    ) -> ToolCall | None:
        """Return the call that fits a dialect's request best. Of equals, it is the first that has started nothing."""
        calls = self._open_to(identity, position)
        if inbound:
            calls = [running for running in calls if _may_serve(running, inbound)]
        if not calls:
            return None
        elements = request.elements
        invoked = next((element for element in elements if (element.kind, element.role) == ("call", "user")), None)
        if invoked:
            scores = {one: _likeness(one.call, invoked, position) for one in calls if not one.is_relayed}
        else:
            prompts = [part.value for part in elements if part.kind in ("text", "system") and part.role != "assistant"]
            scores = {one: _overlap(one.argument_texts(position), prompts) for one in calls}
        fitting = [running for running, score in scores.items() if score]
        best = best_of(fitting, lambda one: (scores[one], one.process == identity.process, not one.call.started))
        return best[0].call if best else None

    def callers_of_http(
        self, turn: Turn, values: Values, identity: Identity, inbounds: list[Turn], position: int
    ) -> list[ToolCall]:
        """Return the call that made a plain request, or several calls of one turn that may have, or none.

        `inbounds` are the requests that the sender may be serving.
        """
        record = turn.request.record
        if is_telemetry(url_path(record.url)):
            return []
        calls = self._awaited(identity, position, is_serving=bool(inbounds))
        if record.server_process is not None:
            calls = [running for running in calls if not _is_made_by_the_server(running, record)]
        habit = record.method, record.url.partition("?")[0], turn.site
        if not calls:
            self._made_between_calls.add(habit)
            return []
        evidence = _evidence_for(calls, record, values, position)
        calls = self._innermost(calls, has_evidence=lambda running: any(evidence[running]))
        best = best_of(calls, lambda one: (evidence[one], one.turn.inbound in inbounds, one.process == record.process))
        first = best[0]
        if any(running.turn is not first.turn for running in best):
            return []
        has_other_cause = habit in self._made_between_calls or any(one is not first.turn.inbound for one in inbounds)
        if has_other_cause and not any(evidence[first]):
            return []
        found = [running.call for running in best]
        if len(found) > 1:
            self._undecided.setdefault(first.turn.number, []).append((turn, found))
        return found

    def models_waiting(self, identity: Identity, position: int) -> set[str]:
        """Return the servers of the models that wait for a result."""
        requests = (running.turn.request for running in self._awaited(identity, position, is_serving=False))
        return {server_of(request.url) for request in requests if request.dialect.provider}

    def take_results(self, calling_turn: int, position: int) -> None:
        """A turn's calls were answered. Give each undecided request to the call whose result repeats its reply."""
        for turn, calls in self._undecided.pop(calling_turn, ()):
            if call := _call_that_passed_on(turn, calls, position):
                turn.lineage.append((position, replace(turn.lineage[0][1], caller=call)))
                call.requests.append((position, turn))

    def _open_to(self, identity: Identity, position: int) -> list[_Running]:
        """Return the running calls, without those of another user or test."""
        self._calls = deque((running for running in self._calls if _is_running(running, position)), _MAX_RUNNING)
        return [running for running in self._calls if not identity.is_stranger_to(running.turn.identity)]

    def _awaited(self, identity: Identity, position: int, *, is_serving: bool) -> list[_Running]:
        """Return the calls for which a plain request could be made.

        A tool may run in a child process. But a server, or a process with calls of its own, does not work for another.
        """
        latest = islice(reversed(self._open_to(identity, position)), _MOST_COMPARED)
        calls = [one for one in latest if not (one.turn.is_continued or is_withdrawn(one.call, position))]
        if is_serving or identity.process in self._agents:
            calls = [running for running in calls if running.process in (identity.process, None)]
        return calls[::-1]

    def _innermost(self, calls: list[_Running], has_evidence: Callable[[_Running], bool]) -> list[_Running]:
        """Leave out the calls that only wait for another, as one does for its sub-agent's."""
        by_call = {running.call: running for running in calls}
        waiting = set()
        for inner in calls:
            for outer in filter(None, map(by_call.get, islice(self._calls_above(inner.turn), _MOST_COMPARED))):
                if has_evidence(inner) or not has_evidence(outer):
                    waiting.add(outer)
        return [running for running in calls if running not in waiting]

    def _calls_above(self, turn: Turn) -> Iterator[ToolCall]:
        if turn.inbound:
            yield from turn.inbound.calls()  # a service may show its model's calls to its client
        while caller := turn.caller or turn.thread.caller:
            yield caller
            turn = self._turns[caller.turn]


def _evidence_for(
    calls: list[_Running], request: Request, values: Values, position: int
) -> dict[_Running, tuple[bool, int]]:
    """For each call, say whether its tool is on the request's stack, and how much of its arguments is in it."""
    functions = {_spelling(frame.function.rpartition(".")[2]) for frame in request.frames} - {""}
    return {
        running: (
            _spelling(running.call.name.at(position) or "") in functions,
            size_of(running.argument_values(position).found_in(values)),
        )
        for running in calls
    }


def _is_running(running: _Running, position: int) -> bool:
    """A gateway does not run the calls that it passes on. Its client does, and has its own copy of them."""
    inbound = running.turn.forwards
    return not running.call.result and (inbound is None or inbound.status_at(position) == "streaming")


def _may_serve(running: _Running, inbound: Turn) -> bool:
    """Whether a call may be a part of a server's work on this request."""
    if running.turn.identity.is_unsure:
        return running.process == inbound.request.record.server_process
    return running.turn.inbound is inbound


def _is_made_by_the_server(running: _Running, request: Request) -> bool:
    """A request to a service is from a client of it, and not from a call that the service runs for another client."""
    inbound = running.turn.inbound
    if inbound:
        return server_of(inbound.request.url) == server_of(request.url)
    return running.turn.identity.is_unsure and running.process == request.server_process


def _spelling(name: str) -> str:
    """Make `check_stock` and `checkStock` equal, and leave out the name of a server, as in `mcp__shop__check_stock`."""
    return re.sub(r"[\W_]", "", name.rpartition("__")[2]).lower()


def _call_that_passed_on(turn: Turn, calls: list[ToolCall], position: int) -> ToolCall | None:
    """Return the one call whose result has the most in common with a plain request's reply, beside its arguments."""
    stream = turn.first_stream
    if not (stream.close_at(position) and all(call.result for call in calls)):
        return None
    reply = Values([stream.body(0, min(stream.size, MOST_BYTES)).decode("utf-8", "replace")])

    def in_common(call: ToolCall) -> int:
        result, arguments = Values([call.result[0][1].result]), Values([call.arguments.at(position)])
        return size_of((reply.found_in(result) | result.found_in(reply)) - arguments.found_in(reply))

    best = best_of(calls, in_common)
    return best[0] if len(best) == 1 else None


def _overlap(texts: list[str], prompts: list[str]) -> int:
    """Count the characters of a call's arguments that the prompts hold. A few in a long prompt do not count."""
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
    if not invoked.name:
        return 0
    if not name.endswith(invoked.name):  # clients add the server's name, as in `mcp__tides__get`
        return int(f'"{invoked.name}"' in call.arguments.at(position))  # one tool may call any other, by its name
    expected = Element("", "call", invoked.role, call.arguments.at(position), name=invoked.name)
    return 2 if digest_of(expected).meaning == digest_of(invoked).meaning else 1
