"""Follow a tool call to its server or sub-agent, and what those produced back to the model."""

import re
from collections.abc import Iterator
from urllib.parse import unquote_plus

from msgspec.structs import replace

from ratatoskr.analysis.check.findings import Findings
from ratatoskr.analysis.check.parcels import Parcel, Piece, is_empty, piece_of_tool, pieces_of, values_in
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.analysis.check.rules.hand_overs import HandOver, failure_of, report
from ratatoskr.analysis.check.rules.named_tools import TOOL_UNAVAILABLE
from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import leaves
from ratatoskr.dialects.elements import tool_of
from ratatoskr.dialects.facts import Tool
from ratatoskr.dialects.fields import error_in
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.timeline.chooser import is_health_check
from ratatoskr.timeline.turn import ToolCall, ToolCallView, Turn, has_failed
from ratatoskr.timeline.values import MOST_BYTES

_SHORT_RESULT = 300  # characters; a longer result has data from somewhere
_SHORTEST_BRIEF = 8  # words
_MAY_BE_AN_ANSWER = (404, 409, 410)  # "there is no such thing" is often what a tool set out to learn
_CORRECTABLE = (400, 422)  # the reply says what is wrong with the arguments
_COMMANDS = frozenset({"command", "cmd", "code", "script"})
_DELEGATES = re.compile(r"(?i)agent|task|delegat|(?<![a-z])ask|expert|assistant|worker|specialist")
_BRIEF = re.compile(r"(?i)context|instruction|task|prompt|input|message|query|question|detail|background")
_MEDIA = re.compile(r"\[(image|audio)\]")  # as a result's text names a block that is no text
_CLAIMS_FAILURE = re.compile(r"(?i)\A\W*(?:[\w-]+ ){0,2}(?:failed|error|timed out)\b")
_NONE_FOUND = re.compile(r"(?i)\W*(?:sorry\W+)?(?:nothing|no (?P<things>\w+))(?: was| were)? found\b")
_ANY_THINGS = ("result", "results", "match", "matches", "data", "records", "items")
_LONGEST_RECEIPT = 90  # characters of a result such as "Task completed."


class ToolHandOvers(RunRule):
    """Looks at each call when its result is sent, since all that was done for the call is then known."""

    def request(self, turn: Turn, position: int) -> None:
        for call in turn.continues.calls(position) if turn.continues else ():
            has_work = call.requests.count_at(position) or call.started.count_at(position)
            if call.answered_in == turn.number and has_work:
                work = _CallsWork(call, turn, position)
                for receiver, hand_over in work.hand_overs():
                    report(self.findings, hand_over, receiver.position, known=position)


class _CallsWork:
    """All that was done for one call, whose result `turn` sends."""

    def __init__(self, call: ToolCall, turn: Turn, position: int) -> None:
        self._call, self._turn, self._position = call, turn, position
        self._view = call.view(position)
        self._arguments = jsontext.as_object(self._view.arguments)

    def hand_overs(self) -> Iterator[tuple[Turn, HandOver]]:
        """Yield each hand-over, after the turn that received it. The result comes from the last thing that was done."""
        if not _COMMANDS.isdisjoint(self._arguments) and not self._call.started:
            return  # a shell's result is what the command printed, and owes nothing to its requests
        started = [turn for _, turn in self._call.started.upto(self._position)]
        requests = [turn for _, turn in self._call.requests.upto(self._position)]
        last = max([*started, *requests], key=lambda turn: turn.number)
        if last in requests:
            yield from ((self._turn, replace(found, line=last.site)) for found in self._from_http(requests))
        elif last.request.held_by == "none":
            yield from self._from_tool_server(last)
        elif _COMMANDS.isdisjoint(self._arguments):  # else a model was only asked whether the command is safe
            yield started[0], self._task(started)
            yield from ((self._turn, found) for found in self._from_sub_agent(last))

    def _into_result(self, case: str, source: str, given: Parcel) -> HandOver:
        """A client may move a result's pictures to a message of their own, so those count too."""
        request, view = self._turn.request, self._view
        pieces, pointer = [], ""
        for change in request.changes:
            digest = request.digest(change.index) if change.state == "new" else None
            if digest and digest.kind in ("result", "media"):
                element = request.element(change.index)
                if digest.kind == "media":
                    pieces += pieces_of(element)
                elif not pointer and element.value == view.result and element.id in ("", view.id or element.id):
                    pieces[:0], pointer = pieces_of(element), element.pointer
        received = Parcel(pieces if pointer else [Piece("", "result", view.result)], "failed" if view.failed else "")
        carrier = f"the MCP client of {view.name}" if case == "tool server" else f"the tool {view.name}"
        return HandOver(
            case=case, source=source, carrier=carrier, given=given, received=received, pointer=pointer, tool=view.name
        )

    def _from_http(self, requests: list[Turn]) -> Iterator[HandOver]:
        """A tool picks what it likes from a reply, so only a failure or an empty result is looked into."""
        last, result, position = requests[-1], self._view.result, self._position
        stream, is_blank = last.first_stream, self._tells_nothing(last)
        if not stream.close_at(position) or len(jsontext.display(result)) > _SHORT_RESULT:
            return
        has_read_enough = last.status_at(position) == "cut" and stream.size > 0 and not is_blank
        if has_read_enough or is_health_check(last.request.record):
            return
        source = f"{last.request.method} {last.request.url.partition('?')[0]} (turn {last.number})"
        data = jsontext.loads_or(stream.body(0, stream.size)) if stream.size <= MOST_BYTES else None
        if failure := failure_of(last, position) or _failure_in(data):
            may_be_an_answer = stream.response is not None and stream.response.status in _MAY_BE_AN_ANSWER
            has_other_data = not is_blank and not all(turn.has_failed(position) for turn in requests[:-1])
            if reason := self._withheld_reason(last, data):
                yield self._into_result(
                    "reason", f"the reply to {source}", Parcel([Piece("the error", "data", reason)])
                )
            elif not (may_be_an_answer or has_other_data):
                yield self._into_result("", source, Parcel([], failure))
        elif is_blank and self._was_asked_for(data, last):
            news = _without(data, values_in(self._arguments))
            yield self._into_result("", f"the reply to {source}", Parcel([Piece("the data", "data", news)]))

    def _tells_nothing(self, request: Turn) -> bool:
        """Whether the result is empty, says that nothing was found, or only repeats the call's own arguments.

        `{"city": "Oslo", "hotels": []}` tells nothing. `{"city": "Oslo", "has_rooms": false}` is an answer.
        """
        result = self._view.result
        if is_empty(result):
            return True
        if none_found := _NONE_FOUND.match(jsontext.display(result)):
            # "No delays found" may be the tool's own conclusion from a reply about something else.
            things = (none_found["things"] or "data").lower()
            return things in _ANY_THINGS or things in request.request.url.lower()
        data = jsontext.loads_or(result) if isinstance(result, str) else result
        news = _without(data, values_in(self._arguments))
        if not (isinstance(news, dict) and is_empty(news)):
            return False
        has_only_holes = all(value in (None, "", {}) for value in news.values())
        return bool(_lists_in(news)) or (has_only_holes and request.request.method == "GET")

    def _withheld_reason(self, refused: Turn, data: Json) -> Json:
        """Return a server's explanation of a bad call, if the result owns up to a failure and holds none of it."""
        response, result = refused.first_stream.response, Parcel([Piece("", "result", self._view.result)])
        if response is None or response.status not in _CORRECTABLE or not has_failed(self._view):
            return None
        words = [value for value in values_in(data) if not value.isdecimal() and value.lower() != "bad request"]
        is_explained = any(" " in value for value in words)
        return data if is_explained and not any(result.holds(value) for value in words if len(value) > 5) else None

    def _was_asked_for(self, data: Json, request: Turn) -> bool:
        """Whether a reply holds what the call wanted: it is no receipt, no empty list, and no list still to filter."""
        lists = _lists_in(data)
        sent = Parcel([Piece("", "text", f"{unquote_plus(request.request.url)} {request.request.excerpt}")])
        if not all(map(sent.holds, values_in(self._arguments))):
            return False
        return all(lists) if lists else request.request.method == "GET" and self._view.result not in ("[]", [])

    def _from_tool_server(self, served: Turn) -> Iterator[tuple[Turn, HandOver]]:
        position = self._position
        relayed = next((call.view(position) for call in served.calls(position)), None)
        source = f"the MCP call in turn {served.number}"
        if relayed and relayed.failed and (self._view.name.endswith(relayed.name) or is_empty(relayed.arguments)):
            yield served, self._into_arguments(relayed)
        if failure := failure_of(served, position) or _error_text(relayed):
            yield self._turn, self._into_result("tool server", source, Parcel([], failure))
        elif relayed and relayed.result is not None:
            given = Parcel(self._pieces_of_result(served))
            yield self._turn, self._into_result("tool server", f"the result of {source}", given)

    def _into_arguments(self, relayed: ToolCallView) -> HandOver:
        name = self._view.name
        return HandOver(
            case="arguments",
            source=f"the call to {name} in turn {self._call.turn}",
            carrier="the MCP client",
            given=Parcel([Piece("the arguments", "call", self._arguments)]),
            received=Parcel([Piece("", "call", relayed.arguments)]),
            pointer="",
            tool=name,
        )

    def _pieces_of_result(self, served: Turn) -> list[Piece]:
        """Structured content may be left out if the text says as much. Values that the model sent are no news."""
        result = served.calls(self._position)[0].result.at(self._position)
        assert result
        blocks = [text for passage in served.passages("text", self._position) for _, text in passage.text.deltas()]
        news = set(values_in(result.structured)) - set(values_in(self._arguments))
        if news and sum(map(len, blocks)) < len(jsontext.dumps(result.structured)) // 2:
            return [Piece("structuredContent", "data", _without(result.structured, values_in(self._arguments)))]
        pieces = [Piece("the text", "result", block) for block in blocks]
        named = [name for name in _MEDIA.findall(jsontext.as_text(result.result)) if f"[{name}]" not in "".join(blocks)]
        return pieces + [Piece(f"an {name}", "media", name) for name in named]

    def _task(self, started: list[Turn]) -> HandOver:
        arguments = [(pointer.rpartition("/")[2], value) for pointer, value in leaves(self._arguments)]
        briefs = [
            Piece(f"the argument `{key}`", "text", value)
            for key, value in arguments
            if _BRIEF.search(key) and len(jsontext.as_text(value).split()) >= _SHORTEST_BRIEF
        ]
        prompts = [element.value for turn in started for element in turn.request.elements] if briefs else []
        return HandOver(
            case="task",
            source=f"the call to {self._view.name} in turn {self._call.turn}",
            carrier="the code that starts the sub-agent",
            given=Parcel(briefs),
            received=Parcel([Piece("", "prompt", prompt) for prompt in prompts]),
            pointer="",
            tool=self._view.name,
        )

    def _from_sub_agent(self, first: Turn) -> Iterator[HandOver]:
        position, result = self._position, self._view.result
        turns = [turn for _, turn in first.thread.turns.upto(position) if not turn.is_plain_http(position)]
        view = turns[-1].view(position)
        source = f"the sub-agent in turn {view.turn}"
        failure = failure_of(turns[-1], position)
        if finish_meaning(view.finish_reason).is_short and not view.text.strip():
            failure = failure or f"the finish reason {view.finish_reason}"
        elif view.tool_calls and view.status == "done" and is_empty(result):
            failure = f"no answer, as it was stopped while it still called {view.tool_calls[0].name}"
        if failure:
            yield self._into_result("sub-agent", source, Parcel([], failure))
            return
        is_delegated = _DELEGATES.search(self._view.name) or view.prompt in self._arguments.values()
        if is_delegated and view.status == "done" and not view.tool_calls and view.text.strip():
            hand_over = self._into_result("sub-agent", source, Parcel([Piece("the answer", "result", view.text)]))
            said = jsontext.display(result).strip()
            is_an_earlier_message = said in (view.prompt, *(turn.view(position).text.strip() for turn in turns[:-1]))
            is_a_receipt = len(said) < min(len(view.text), _LONGEST_RECEIPT) and jsontext.loads_or(view.text) is None
            is_something_else = is_an_earlier_message or is_a_receipt or _CLAIMS_FAILURE.search(said[:_LONGEST_RECEIPT])
            yield replace(hand_over, may_rewrite=not is_something_else)


def _error_text(call: ToolCallView | None) -> str:
    return f"isError: {jsontext.display(call.result)}" if call and call.failed else ""


def _failure_in(data: Json) -> str:
    """Some APIs answer 200, and report a failure in the body."""
    error = error_in(data)
    return f"an error in its body: {error.message}" if error else ""


def _lists_in(data: Json, depth: int = 3) -> list[list[Json]]:
    if isinstance(data, list):
        return [data]
    inner = jsontext.as_object(data).values() if depth else ()
    return [found for value in inner for found in _lists_in(value, depth - 1)]


def _without(data: Json, known: list[str]) -> Json:
    if not isinstance(data, dict):
        return data
    return {key: value for key, value in data.items() if jsontext.display(value) not in known}


class ListedToolHandOvers(RunRule):
    """Follows the tools that an MCP server listed into the requests. A client may well offer only some of them."""

    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._listed: dict[str, tuple[int, Tool]] = {}  # by name, with the turn that listed it
        self._listings_taken = 0
        self._first_asked: Turn | None = None  # the first request to a model after a listing
        self._is_any_used = False

    def request(self, turn: Turn, position: int) -> None:
        self._take_listings(position)
        request = turn.request
        if not self._listed or turn.forwards:
            return
        self._is_any_used |= request.rpc_method == "tools/call"
        if not request.dialect.provider:
            return
        self._first_asked = self._first_asked or turn
        self._is_any_used = self._is_any_used or request.has("tool")
        for change in request.changes:
            if change.state in ("new", "changed") and request.digest(change.index).kind == "tool":
                self._compare(turn, request.digest(change.index).name, change.index, position)

    def _take_listings(self, position: int) -> None:
        inventory = self.timeline.inventory
        for listed_at, tools in inventory[self._listings_taken : inventory.count_at(position)]:
            self._listings_taken += 1
            if not tools:
                evidence = "an MCP server answers tools/list with an empty list"
                self.findings.add(
                    TOOL_UNAVAILABLE, evidence, listed_at, known=position, severity="note", case="none listed"
                )
            elif listing := self.timeline.turn_at(listed_at):
                self._listed.update((tool.name, (listing.number, tool)) for tool in tools)

    def _compare(self, turn: Turn, name: str, index: int, position: int) -> None:
        """Clients put the server's name in front, as in `mcp__shop__price`."""
        if not (found := self._listed.get(name) or self._listed.get(name.rpartition("__")[2])):
            return
        (listing, tool), element = found, turn.request.element(index)
        offered = replace(tool_of(element), name=tool.name)
        hand_over = HandOver(
            case="listing",
            source=f"the server's list of tools in turn {listing}",
            carrier="the MCP client",
            given=Parcel([piece_of_tool(tool)]),
            received=Parcel([piece_of_tool(offered, element.pointer)]),
            pointer=element.pointer,
        )
        report(self.findings, hand_over, turn.position, known=position)

    def end(self) -> None:
        """Only the end shows that no request ever had a tool. A prompt may describe them in its text."""
        turn = self._first_asked
        if turn is None or self._is_any_used:
            return
        listing, _ = next(iter(self._listed.values()))
        hand_over = HandOver(
            case="listing",
            source=f"the server's list of tools in turn {listing}",
            carrier="the MCP client, which sent no tools at all,",
            given=Parcel([piece_of_tool(tool) for _, tool in self._listed.values()]),
            received=Parcel([piece for element in turn.request.elements for piece in pieces_of(element)]),
            pointer="",
        )
        report(self.findings, hand_over, turn.position, known=self.timeline.last)
