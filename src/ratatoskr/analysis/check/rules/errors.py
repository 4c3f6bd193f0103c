"""Find the errors that a server reports: by its status, inside its reply, or by closing a socket."""

import re

from ratatoskr.analysis.check.findings import Findings
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule, TurnRule
from ratatoskr.analysis.check.rules.recorder import was_left_open
from ratatoskr.core.credentials.names import is_secret_name
from ratatoskr.core.records import HOUSEKEEPING, NORMAL_CLOSES, SOCKET, Gap, Note, Response, header_value
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire import statuses
from ratatoskr.dialects.facts import DECLINED, Error
from ratatoskr.timeline.chooser import url_path
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Kind
from ratatoskr.timeline.turn import Turn

_PROBE = ("The server supports only an older version of MCP.", "Make the client fall back to `initialize`.")
HTTP_ERROR = FindingKind(
    code="http-error",
    group="transport",
    severity="error",
    title="the HTTP request failed",
    explanation="""
        The server answered with a status other than 2xx, so there is no reply. If the server refused something in the
        request, `check` looks for the part at fault and reports that first, as the cause.

        It is a note where it does no harm, such as a redirect that the client followed.
    """,
    example="""
        request
          user: When is high tide?
        reply 401
          error: Incorrect API key.
    """,
    cause="The server, or a proxy in front of it, refused the request or could not handle it.",
    advice="Read the server's message, and compare the request with one that works (`ratatoskr cat FILE --request`).",
    when={
        "auth": (
            "The key is missing, wrong, or not allowed to use this model or route.",
            "Check which header carries the key, and that the key belongs to this host.",
        ),
        "no key": (
            "The request carries no key at all. Its variable is unset, or the client fell back to another provider.",
            "Check that this is the host that you meant, and that its key is set in this process.",
        ),
        "key unseen": (
            "The request does carry a key, so the server expects it in another header, or this is the wrong route.",
            "Check the base URL for a missing `/v1`, and which header this server reads.",
        ),
        "upstream key": (
            "The gateway accepted your key. The provider behind it refused the key that the gateway holds for it.",
            "Check the provider's key in the gateway's own settings.",
        ),
        "other API": (
            "The route is wrong, or this server has only Chat Completions and not the Responses API.",
            "Check the base URL, or set the client to use Chat Completions.",
        ),
        "route": (
            "The server has no such route or model.",
            "Check the model's name, and the base URL for a missing or doubled `/v1`.",
        ),
        "limit": (
            "A rate limit or quota was reached.",
            "Wait as long as `Retry-After` says, and back off with jitter.",
        ),
        "gateway": (
            "The server is overloaded, or a gateway could not reach it or gave up waiting.",
            "Retry with backoff. If it always fails after the same time, raise the gateway's read timeout.",
        ),
        "too slow": (
            "A gateway gave up waiting. The request does not stream, so nothing came until the whole reply was ready.",
            "Stream the reply, ask for a shorter one, or raise the gateway's timeout.",
        ),
        "retried": (
            "The server was overloaded or unreachable, and stayed that way through many retries.",
            "More retries will not help. Fix the `retry-storm` first, and then use a fallback or report the outage.",
        ),
        "probe": _PROBE,
        "channel": (
            "The server does not have this side channel, or the profile has the wrong route for it.",
            "Correct the route in the profile, or remove it. The turns are not affected.",
        ),
        "redirect": (
            "The route has moved. Many clients do not follow a redirect, or follow it with GET and no body.",
            "Use the URL in `Location`; the difference is often `https` or a trailing slash.",
        ),
    },
    survives_gap=True,
    injected_by=("status",),
)
ERROR_IN_STREAM = FindingKind(
    code="error-in-stream",
    group="transport",
    severity="error",
    title="the server reported an error inside its reply",
    explanation="""
        The status was 200, but the body holds an error. Code that checks only the status misses it, and many clients
        just stop reading and keep half an answer.
    """,
    example="""
        reply 200
        data: {"choices": [{"delta": {"role": "assistant", "content": "High tide"}}]}
        data: {"error": {"message": "The worker died."}}
    """,
    cause="The server failed after it had sent a successful status, so it could only report the error in the body.",
    advice="Look up this moment in the server's log. Make sure that the client raises an exception on such an error.",
    when={
        "probe": _PROBE,
    },
    mark=r'"(?:message|errorText|error)"\s*:\s*("(?:[^"\\]|\\.)*")',
    survives_gap=True,
)
SOCKET_CLOSED = FindingKind(
    code="socket-closed",
    group="transport",
    severity="error",
    title="the server closed the WebSocket with an error",
    explanation="""
        The WebSocket was closed with an error code, so the session is over and any reply in progress is lost. The
        code and its reason are often all that the server says about what went wrong.
    """,
    example="""
        data: At noon.
        (the server closes the WebSocket with code 1011: keepalive ping timeout)
    """,
    cause=(
        "The server refused a message (code 1007 or 1008), found one too large (1009), "
        "or failed or reached a limit (1011)."
    ),
    advice="Read the reason that it gave, and the client's last message in the dashboard's Socket pane.",
)

_FROM_UPSTREAM = re.compile(r"(?i)provider returned|upstream|\w+Exception - ")
_SAYS_NO_KEY = re.compile(r"(?i)missing|required|(?:not|n.t) (?:provide|found|set)|\bno (?:api|auth|key|cookie)")
_SAYS_NO_ROUTE = re.compile(r"(?i)cannot POST|page not found|404:? not found$")
_GAVE_UP = (504, 524)
_LONG_WAIT = 20_000_000  # microseconds


class ErrorStatus(RunRule):
    def close(self, stream: Stream, position: int) -> None:
        response, head = stream.response, stream.response_position
        if not stream.failed or response is None or head is None:
            return
        if stream.turn is not None and was_left_open(stream):
            return
        if stream.request.role in (SOCKET, HOUSEKEEPING):  # the client was told to use plain HTTP, or can do without
            return
        error = None if stream.turn is None else self.timeline.turns[stream.turn].error.at(position)
        self.findings.add(
            HTTP_ERROR,
            _describe_status(stream, response, error),
            head,
            known=position,
            severity="note" if self._is_harmless(stream, response.status) else "error",
            case=self._exact_case(stream, response, error) or _case_of(stream, response.status),
            ending=stream.number,
        )

    def _exact_case(self, stream: Stream, response: Response, error: Error | None) -> str:
        if self._took_too_long(stream, response):
            return "too slow"
        if response.status == 404 and error and url_path(stream.request.url).endswith("/responses"):
            return "other API" if _SAYS_NO_ROUTE.search(error.message) else ""
        return self._case_of_the_key(stream, response, error)

    def _case_of_the_key(self, stream: Stream, response: Response, error: Error | None) -> str:
        """Hold what the server says about a key against what the request carried."""
        keys = [value.removeprefix("Bearer").strip() for name, value in stream.request.headers if is_secret_name(name)]
        if response.status in (400, 401, 403) and keys and all(key in ("None", "undefined", "null") for key in keys):
            return "no key"
        # An imported file may have had its keys taken out.
        if response.status != 401 or error is None or self.timeline.reader.header.origin != "proxy":
            return ""
        if _FROM_UPSTREAM.search(error.message):
            return "upstream key"
        if not _SAYS_NO_KEY.search(error.message) or "?" in stream.request.url:
            return ""
        return "key unseen" if any(keys) else "no key"

    def _took_too_long(self, stream: Stream, response: Response) -> bool:
        if stream.turn is None or response.t is None or stream.request.t is None:
            return False
        request = self.timeline.turns[stream.turn].request
        is_whole = request.is_parsed and request.dialect.provider and not request.wants_stream
        return bool(is_whole) and response.status in _GAVE_UP and response.t - stream.request.t >= _LONG_WAIT

    def _is_harmless(self, stream: Stream, status: int) -> bool:
        # 405 is how an MCP server says that it offers no listening stream, or no way to end a session.
        is_declined = status == 405 and stream.request.method in ("GET", "DELETE")
        is_a_followed_redirect = status // 100 == 3 and self.timeline.reader.header.origin in ("proxy", "import")
        return stream.is_side_channel or is_declined or is_a_followed_redirect or self._is_a_declined_probe(stream)

    def _is_a_declined_probe(self, stream: Stream) -> bool:
        return stream.turn is not None and self.timeline.turns[stream.turn].finish.at(self.timeline.last) == DECLINED

    def end(self) -> None:
        """A refused probe does no harm if the client then tries another way, but it does if the client gives up."""
        last_by_url = {turn.request.url: turn for turn in self.timeline.turns}
        for turn in last_by_url.values():
            if turn.terminal is not None and self._is_a_declined_probe(turn.first_stream):
                evidence = f"the server declined {turn.request.rpc_method}, and the client tried nothing else"
                kind = HTTP_ERROR if turn.first_stream.failed else ERROR_IN_STREAM
                self.findings.add(kind, evidence, turn.terminal, known=self.timeline.last, case="probe")


def report_as_retried(findings: Findings, turn: Turn, position: int) -> None:
    """Take back the advice to retry a turn that has closed, now that it is known to have been retried too often."""
    stream = turn.streams_at(position)[-1]
    response, head = stream.response, stream.response_position
    if response is None or head is None or turn.is_plain_http(position):
        return
    if _case_of(stream, response.status) == "gateway":
        findings.withdraw_ending(stream.number, position)
        evidence = _describe_status(stream, response, turn.error.at(position))
        findings.add(HTTP_ERROR, evidence, head, known=position, case="retried", ending=stream.number)


def _describe_status(stream: Stream, response: Response, error: Error | None) -> str:
    evidence = error.message if error else f"HTTP {response.status} {response.reason}".rstrip()
    if stream.is_side_channel:
        evidence += f" from the {stream.request.role} channel"
    elif response.status in (404, 405) and stream.request.method:
        evidence += f" ({stream.request.method} {url_path(stream.request.url)})"
    for name in ("Location", "Retry-After"):
        if value := header_value(response.headers, name.lower()):
            evidence += f" ({name}: {value})"
    return evidence


def _case_of(stream: Stream, status: int) -> str:
    if status // 100 == 3:
        return "redirect"
    if status in statuses.NEEDS_A_KEY:
        return "auth"
    if status == 429:
        return "limit"
    if status in statuses.GATEWAY_TROUBLE:
        return "gateway"
    if stream.is_side_channel:
        return "channel"
    return "route" if status == 404 else ""


class ErrorInStream(TurnRule):
    def advance(self, new: range) -> None:
        for position, error in self.turn.error:
            if error and position in new and self._came_inside_a_reply(position):
                self.findings.add(ERROR_IN_STREAM, error.message, self._where_written(position), known=position)
                break

    def _where_written(self, position: int) -> int:
        """An error that was written with no `data:` is known only at the close. It starts at a stray line."""
        timeline, stream = self.timeline, self.timeline.stream_at(position)
        if stream is None or timeline.kinds[position] != Kind.CLOSE:
            return position
        strays = (at for at in range(stream.position, position) if timeline.kinds[at] == Kind.STRAY)
        return next((at for at in strays if timeline.stream_at(at) is stream), position)

    def _came_inside_a_reply(self, position: int) -> bool:
        stream = self.timeline.stream_at(position)
        return stream is not None and not stream.failed and bool(stream.response or stream.size)


class ClosedSockets(RunRule):
    def note(self, note: Note | Gap, position: int) -> None:
        if isinstance(note, Note) and note.kind == "socket-closed" and note.data not in NORMAL_CLOSES:
            evidence = safe_line(f"the close code is {note.data}: {note.text}".removesuffix(": "))
            self.findings.add(
                SOCKET_CLOSED, evidence, position, severity="note" if self._is_a_tools(position) else None
            )

    def _is_a_tools(self, position: int) -> bool:
        """Whether the socket goes to a host that is not a model's, and no dialect found a turn on it."""
        stream = self.timeline.stream_at(position)
        if stream is None or not stream.request.tool:
            return False
        turns = self.timeline.turns[: self.timeline.turn_count(position)]
        return not any(turn.first_stream.socket == stream.socket for turn in turns)
