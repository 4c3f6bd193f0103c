"""Hold a tool's server and its client to their protocol, their session, and the tools that the server listed."""

from collections.abc import Iterator

from ratatoskr.analysis.check.candidates import Attempt, Candidate, RequestRule
from ratatoskr.analysis.check.findings import Findings
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.analysis.check.rules.demands import SCHEMA_MISMATCH, UNKNOWN_TOOL, not_among
from ratatoskr.analysis.check.schemas import Schema
from ratatoskr.core.jsontext import Json
from ratatoskr.core.records import Gap, Note, Request
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.facts import DECLINED, Severity, Tool
from ratatoskr.dialects.grammar import quoted
from ratatoskr.dialects.vendors import session_of
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

SESSION_LOST = FindingKind(
    code="session-lost",
    group="grammar",
    severity="warning",
    title="the MCP session was lost",
    explanation="""
        An MCP server gave the client a session id, which every later request must carry. This request lacks the id,
        or the server no longer knows it. The server's tools cannot be used until the client starts a new session.
    """,
    example="""
        request POST /mcp {"jsonrpc": "2.0", "id": 1, "method": "ping"}
        reply {"jsonrpc": "2.0", "id": 1, "result": {}}
          header mcp-session-id: s1
        request POST /mcp {"jsonrpc": "2.0", "id": 2, "method": "tools/list"}    <-- it has no session id
        reply 400 {"jsonrpc": "2.0", "id": 2, "error": {"code": -32600, "message": "Missing session ID"}}
    """,
    cause="The client or a proxy dropped the session header, or CORS hid it from a browser.",
    advice="Send the session header with every request. For a browser, list it in `Access-Control-Expose-Headers`.",
    when={
        "forgotten": (
            "The server restarted, the session expired, or another replica answered.",
            "Make the client initialise again after a 404. "
            "Behind a load balancer, use sticky sessions or a stateless server.",
        ),
        "wrong status": (
            "The session expired or the server restarted. "
            "Clients start a new session only after a 404, so this one is stuck.",
            "Make the server answer 404 to a session that it does not know, or initialise again on this error too.",
        ),
    },
    persists=True,
)
UNSTRUCTURED_RESULT = FindingKind(
    code="unstructured-result",
    group="grammar",
    severity="warning",
    title="an MCP result does not match its tool's output schema",
    explanation="""
        An MCP tool that is listed with an `outputSchema` must return `structuredContent` that matches it. Clients
        check that and raise an exception, so the call fails although the tool ran.
    """,
    example="""
        request POST /mcp {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
        reply {"jsonrpc": "2.0", "id": 1, "result": {"tools": [
            {"name": "tide", "inputSchema": {"type": "object"}, "outputSchema": {"type": "object"}}]}}
        request POST /mcp {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "tide"}}
        reply {"jsonrpc": "2.0", "id": 2, "result":
            {"content": [{"type": "text", "text": "3 m"}]}}    <-- there is no structuredContent
    """,
    cause="The tool declares an output schema, but returns only text, or different fields.",
    advice="Return `structuredContent` that matches the schema, or remove the schema from the tool.",
)
NOT_JSON_RPC = FindingKind(
    code="not-json-rpc",
    group="framing",
    severity="error",
    title="an MCP server wrote something other than JSON-RPC to stdout",
    explanation="""
        An MCP server that runs over stdio uses stdout for its protocol messages, and must write nothing else there.
        Some clients skip a stray line, and others end the session.
    """,
    example="""
        (the server prints on stdout: Server listening on stdio)
        data: {"jsonrpc": "2.0", "id": 1, "result": {"content": []}}
    """,
    cause="A print statement, a logger or a start-up banner writes to stdout.",
    advice="Write everything except protocol messages to stderr.",
)

_SESSION_REFUSED = (400, 404)


class StrayOutput(RunRule):
    def note(self, note: Note | Gap, position: int) -> None:
        if isinstance(note, Note) and note.kind == "not-json-rpc":
            self.findings.add(NOT_JSON_RPC, f"the server printed: {safe_line(note.text, 120)}", position)


class Sessions(RunRule):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._opened: dict[str, dict[str, int]] = {}  # by URL and session, the turn that opened it

    def close(self, stream: Stream, position: int) -> None:
        request, response, head = stream.request, stream.response, stream.response_position
        if stream.turn is None or response is None or head is None:
            return
        if self.timeline.turns[stream.turn].finish.at(position) == DECLINED:  # a probe comes before any session
            return
        if stream.failed:
            error = self.timeline.turns[stream.turn].error.at(position)
            self._check_refusal(request, response.status, error.message if error else "", head=head, position=position)
            return
        if given := session_of(response.headers):
            self._opened.setdefault(request.url, {}).setdefault(given, stream.turn)
        elif request.method == "DELETE" and (sent := session_of(request.headers)):
            self._opened.get(request.url, {}).pop(sent, None)
        if self.timeline.inventory:
            self._check_results(self.timeline.turns[stream.turn], position)

    def _check_refusal(self, request: Request, status: int, message: str, *, head: int, position: int) -> None:
        opened, sent = self._opened.get(request.url), session_of(request.headers)
        if status not in _SESSION_REFUSED or not opened:
            return
        if not sent:
            evidence = f"turn {max(opened.values())} was given a session id, but this request has none"
            self.findings.add(SESSION_LOST, evidence, head, known=position)
        elif sent in opened and status == 404 and request.method == "POST":
            evidence = f"the server answers 404 to the session that it opened in turn {opened[sent]}"
            self.findings.add(SESSION_LOST, evidence, head, known=position, case="forgotten")
        elif sent in opened and status == 400 and "session" in message.lower():
            evidence = f"the server answers 400, and not 404, to the session that it opened in turn {opened[sent]}"
            self.findings.add(SESSION_LOST, evidence, head, known=position, case="wrong status")

    def _check_results(self, turn: Turn, position: int) -> None:
        for call in turn.calls(position):
            result, name = call.result.at(position), call.name.at(position)
            schema = self._output_schema(turn.request.url, name, position)
            if not result or result.failed or not isinstance(schema, dict):
                continue
            structured = result.structured
            fault = "there is no structured content" if structured is None else Schema(schema).mismatch(structured)
            if fault:
                where = call.result.position_at(position)
                self.findings.add(
                    UNSTRUCTURED_RESULT, f"in the result of {quoted(name)}, {fault}", where, known=position
                )

    def _output_schema(self, url: str, name: str | None, position: int) -> Json:
        """From the latest listing by this server that has the tool."""
        for listed_at, tools in reversed(self.timeline.inventory.upto(position)):
            listing = self.timeline.stream_at(listed_at)
            if listing and listing.request.url == url:
                for tool in tools:
                    if tool.name == name:
                        return tool.output_schema
        return None


class ListedTools(RequestRule):
    """Servers coerce arguments and may have tools that they do not list, so only a failed call is looked into."""

    def __init__(self) -> None:
        self._tools: dict[str, dict[str, Tool]] = {}  # by URL and name
        self._listings_taken = 0

    def candidates(self, attempt: Attempt) -> Iterator[Candidate]:
        request = attempt.request
        if request.held_by != "none" or not request.digests or not attempt.has_failed:
            return
        self._take_listings(attempt.timeline, request.position)
        tools, call = self._tools.get(request.url), request.element(0)
        if not tools or call.kind != "call":
            return
        severity: Severity | None = None if attempt.turn.first_stream.failed else "warning"
        if call.name not in tools:
            yield Candidate(
                kind=UNKNOWN_TOOL,
                evidence=not_among(call.name, tools),
                blame=attempt.blame(0),
                if_accepted=severity,
                topics=("tools",),
                names=(call.name,),
            )
        elif fault := Schema(tools[call.name].schema).mismatch({} if call.value is None else call.value):
            yield Candidate(
                kind=SCHEMA_MISMATCH,
                evidence=f"in the call to {call.name}, {fault}",
                case="" if attempt.turn.caller else "listed",
                blame=attempt.blame(0),
                if_accepted=severity,
                topics=("arguments", "type"),
            )

    def _take_listings(self, timeline: Timeline, position: int) -> None:
        for listed_at, tools in timeline.inventory.upto(position)[self._listings_taken :]:
            self._listings_taken += 1
            if stream := timeline.stream_at(listed_at):
                self._tools.setdefault(stream.request.url, {}).update((tool.name, tool) for tool in tools)
