"""Hold a tool's server and its client to their session, and to what the server said of its tools."""

from ratatoskr.analysis.check.findings import Findings
from ratatoskr.analysis.check.rule import FindingKind, RunRule
from ratatoskr.analysis.check.schemas import Schema
from ratatoskr.dialects.grammar import quoted
from ratatoskr.dialects.vendors import session_of
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import Turn

SESSION_LOST = FindingKind(
    "session-lost", "grammar", "warning", "a request is outside the session that the server opened",
    "The client, a proxy or CORS dropped the session header.",
    "Send the header with every request. For a browser, list it in `Access-Control-Expose-Headers`.",
    when={
        "forgotten": ("The server restarted, the session expired, or another replica answered.",
                      "Initialise again on a 404. Behind a balancer, use sticky sessions or a stateless server."),
    },
    persists=True,
)  # fmt: skip
UNSTRUCTURED_RESULT = FindingKind(
    "unstructured-result", "grammar", "warning", "a result lacks the structure that its tool declares",
    "The tool is listed with an output schema, but returns only text or other fields, so clients raise.",
    "Return structured content that fits the schema, or list the tool without one.",
)  # fmt: skip

_REFUSALS = (400, 404)


class Sessions(RunRule):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._opened: dict[str, dict[str, int]] = {}  # by URL and session, the turn that opened it

    def close(self, stream: Stream, position: int) -> None:
        if stream.turn is None or stream.response is None or stream.response_position is None:
            return
        sent, url = session_of(stream.request.headers), stream.request.url
        if not stream.failed:
            if given := session_of(stream.response.headers):
                self._opened.setdefault(url, {}).setdefault(given, stream.turn)
            elif sent and stream.request.method == "DELETE":
                self._opened.get(url, {}).pop(sent, None)
            self._check_results(self.timeline.turns[stream.turn], position)
        elif stream.response.status in _REFUSALS and (opened := self._opened.get(url)):
            head, status = stream.response_position, stream.response.status
            if not sent:
                evidence = f"turn {max(opened.values())} was given a session id, but this request has none"
                self.findings.add(SESSION_LOST, evidence, head, known=position)
            elif sent in opened and status == 404 and stream.request.method == "POST":
                evidence = f"the server answers 404 to the session that it opened in turn {opened[sent]}"
                self.findings.add(SESSION_LOST, evidence, head, known=position, case="forgotten")

    def _check_results(self, turn: Turn, position: int) -> None:
        for call in turn.calls(position) if self.timeline.inventory else ():
            result, name = call.result.at(position), call.name.at(position)
            listings = (
                tools
                for at, tools in reversed(self.timeline.inventory.upto(position))
                if (listed := self.timeline.stream_at(at)) and listed.request.url == turn.request.url
            )
            schema = next((tool.output_schema for tools in listings for tool in tools if tool.name == name), None)
            if result and not result.failed and isinstance(schema, dict):
                structured = result.structured
                fault = "there is no structured content" if structured is None else Schema(schema).mismatch(structured)
                if fault:
                    where = call.result.position_at(position)
                    self.findings.add(UNSTRUCTURED_RESULT, f"{quoted(name)}: {fault}", where, known=position)
