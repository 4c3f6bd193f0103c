"""Find the errors that a server reports: by its status, or inside its reply."""

from ratatoskr.analysis.check.rule import FindingKind, RunRule, TurnRule
from ratatoskr.analysis.check.rules.keys import report_key_in
from ratatoskr.analysis.check.rules.losses import was_left_open
from ratatoskr.core.records import HOUSEKEEPING, SOCKET, header_value
from ratatoskr.core.wire import statuses
from ratatoskr.dialects.facts import Severity
from ratatoskr.timeline.stream import Stream

HTTP_ERROR = FindingKind(
    "http-error", "transport", "error", "the status is not 2xx",
    "The server, or something in front of it, refused the request.",
    "Read the body's message, and compare the request with one that works (`ratatoskr cat FILE --request`).",
    when={
        "auth": ("The key is missing, wrong, or not allowed to use this model or route.",
                 "Check which header carries the key, and that the key belongs to this host."),
        "route": ("No such route or model.",
                  "Check the model's name, and the base URL for a missing or doubled `/v1`."),
        "limit": ("A rate limit or quota was reached.",
                  "Wait as long as `Retry-After` says, and back off with jitter."),
        "gateway": ("The server is overloaded, or a gateway could not reach it or gave up waiting.",
                    "Retry with backoff. If it always takes the same time, raise the gateway's read timeout."),
        "channel": ("The server lacks this side channel, or the profile has the wrong route for it.",
                    "Correct the route in the profile, or remove it. The turns are not affected."),
        "redirect": ("The route has moved. Many clients do not follow a redirect, or follow it with GET and no body.",
                     "Use the URL in `Location`; the difference is often `https` or a trailing slash."),
    },
    survives_gap=True, injected_by=("status",),
)  # fmt: skip
ERROR_IN_STREAM = FindingKind(
    "error-in-stream", "transport", "error", "the server reported an error inside its reply",
    "It failed after the status had been sent, so the body was the only place left to say so.",
    "Look up this moment in the server's log. Make the client raise on it: many just stop, and keep half an answer.",
    mark=r'"(?:message|errorText|error)"\s*:\s*("(?:[^"\\]|\\.)*")',
    survives_gap=True,
)  # fmt: skip

_STATUS_CASES = {401: "auth", 403: "auth", 404: "route", 429: "limit"} | dict.fromkeys(
    statuses.GATEWAY_TROUBLE, "gateway"
)


class ErrorStatus(RunRule):
    def close(self, stream: Stream, position: int) -> None:
        response, head = stream.response, stream.response_position
        if not stream.failed or response is None or head is None or (stream.turn is not None and was_left_open(stream)):
            return
        status, request = response.status, stream.request
        if request.role in (SOCKET, HOUSEKEEPING):  # the client was told to use plain HTTP, or can do without
            return
        error = None if stream.turn is None else self.timeline.turns[stream.turn].error.at(position)
        evidence = error.message if error else f"HTTP {status} {response.reason}".rstrip()
        if stream.is_side_channel:
            evidence += f" from the {request.role} channel"
        for name in ("Location", "Retry-After"):
            if value := header_value(response.headers, name.lower()):
                evidence += f" ({name}: {value})"
        # 405 is how an MCP server says that it offers no listening stream, or no way to end a session.
        is_declined = status == 405 and request.method in ("GET", "DELETE")
        is_redirect = status // 100 == 3
        was_followed = is_redirect and self.timeline.reader.header.origin in ("proxy", "import")
        severity: Severity = "note" if stream.is_side_channel or is_declined or was_followed else "error"
        case = "redirect" if is_redirect else _STATUS_CASES.get(status, "")
        case = "channel" if stream.is_side_channel and case in ("", "route") else case
        self.findings.add(
            HTTP_ERROR, evidence, head, known=position, severity=severity, case=case, ending=stream.number
        )
        if error:
            report_key_in(self.findings, error.message, position, "the error message")


class ErrorInStream(TurnRule):
    def advance(self, new: range) -> None:
        for position, error in self.turn.error:
            source = self.timeline.stream_at(position)
            if error and source and position in new and not source.failed and (source.response or source.size):
                self.findings.add(ERROR_IN_STREAM, error.message, position)
                report_key_in(self.findings, error.message, position, "the error message")
                break
