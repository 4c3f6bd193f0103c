"""Report the plain HTTP requests that failed: a tool's, one to the program's own server, or a connection to a model."""

from ratatoskr.analysis.check.findings import Findings
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.analysis.check.rules.endings import NO_RESPONSE
from ratatoskr.core.records import CONNECT
from ratatoskr.timeline.chooser import is_health_check, server_of
from ratatoskr.timeline.describe import describe_close, describe_request
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import Turn

REQUEST_FAILED = FindingKind(
    code="request-failed",
    group="transport",
    severity="note",
    title="a request to a tool's server or to your own server failed",
    explanation="""
        An HTTP request that was not for a model failed. If a tool made it, this is a note, because the tool may
        handle the failure. If a server that your command started answered 500, it is a warning.

        Health checks, and other requests made outside any tool call, are not reported.
    """,
    example="""
        request POST /chat {"question": "When is high tide?"}
        (it goes to a server that the command started)
        reply 500 {"detail": "Internal Server Error"}
    """,
    cause="The tool's server refused the request, or could not be reached. The program may expect that.",
    advice="Check that the tool tells the model about the failure, and does not return an empty result instead.",
    when={
        "service": (
            "A handler in a server that the command started raised an exception, or answered 500 itself.",
            "Read what the server printed at this moment, and the turns that it made for this request.",
        ),
    },
    survives_gap=True,
)

_HANDLER_FAILED = 500


class FailedRequests(RunRule):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._refused: dict[str, list[int]] = {}  # by a model's server, the streams that could not connect to it

    def close(self, stream: Stream, position: int) -> None:
        """A program that waits for its own server to start is refused until it has, which is no fault."""
        if stream.request.server_process is not None:
            for number in self._refused.pop(server_of(stream.request.url), ()):
                self.findings.withdraw_ending(number, position)

    def plain_http_closed(self, turn: Turn, position: int) -> None:
        stream, lineage = turn.streams[-1], turn.lineage.at(position)
        self.close(stream, position)
        record, error, close = stream.request, turn.error.at(position), stream.close
        if close is None or is_health_check(record) or turn.status_at(position) not in ("error", "cut"):
            return
        how = error.message if error else describe_close(close)
        evidence, status = f"{describe_request(record)}: {how}", stream.response.status if stream.response else None
        if record.method == CONNECT and not record.tool:
            self.findings.add(NO_RESPONSE, evidence, position, ending=stream.number)
            self._refused.setdefault(server_of(record.url), []).append(stream.number)
        elif record.server_process is not None and status == _HANDLER_FAILED:
            self.findings.add(REQUEST_FAILED, evidence, position, severity="warning", case="service")
        elif lineage and lineage.above is not lineage.inbound and close.how != "died":
            tool = (lineage.caller.name.at(position) or "") if lineage.caller else ""
            self.findings.add(REQUEST_FAILED, evidence, position, source=turn.site, tool=tool)
