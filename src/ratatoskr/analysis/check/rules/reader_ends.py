"""Findings that a dialect reports as it reads, when a stream ends early, or is resumed wrongly."""

from ratatoskr.analysis.check.kinds import FindingKind

UNTERMINATED_EVENT = FindingKind(
    code="unterminated-event",
    group="transport",
    severity="error",
    title="the body ends in the middle of an event",
    explanation="""
        An SSE event counts only once a blank line follows it. Clients silently discard this last one, which often
        holds the finish reason or the usage.
    """,
    example="""
        data: {"tide": 1}
        data: {"ti
        (the body ends here)
    """,
    cause="The stream was cut, or the server wrote its last event without a blank line after it.",
    advice="Make the server end every event with a blank line, and flush before it closes the stream.",
    mark=r"(.{1,8})\s*\Z",
    injected_by=("cut",),
    explains_early_end=True,
)
NO_DONE_MARKER = FindingKind(
    code="no-done-marker",
    group="transport",
    severity="note",
    title="the reply finished, but no [DONE] follows",
    explanation="""
        Streams of this API should end with `data: [DONE]`. The reply is complete without it, so this harms only a
        client that insists on the marker.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "At noon."}, "finish_reason": "stop"}]}
        (the server ends the stream)
    """,
    cause="Some compatible servers leave the marker out and just close the stream.",
    advice="Make the server send `data: [DONE]` last, if any of your clients waits for it.",
)
NO_RESPONSE_TO_RPC = FindingKind(
    code="no-response-to-rpc",
    group="transport",
    severity="error",
    title="a JSON-RPC request never got its response",
    explanation="""
        Each request to an MCP or A2A server must get a result or an error. This one got neither, so the caller waits
        until its own timeout, or for ever if it has none.
    """,
    example="""
        data: {"jsonrpc": "2.0", "method": "notifications/progress",
            "params": {"progressToken": 1, "progress": 1}}
        (the server ends the stream)
    """,
    cause="The server's handler died, or the server closed the stream and expects the client to resume it.",
    advice="Look in the server's log. If the events have ids, make the client resume with `Last-Event-ID`.",
    when={
        "timed out": (
            "The client's timeout ended the call. The tool needs longer than that, or its handler hangs.",
            "If the tool is only slow, raise the client's timeout for calls. Tell the model when a call times out.",
        ),
        "hung": (
            "The tool's handler hangs, or its response is lost, and the client has no timeout that ends the call.",
            "Find where the handler is waiting. Give each call a timeout, and tell the model when it expires.",
        ),
    },
    follows_unread=True,
    injected_by=("cut",),
    explains_early_end=True,
)
LOGGED_ERROR = FindingKind(
    code="logged-error",
    group="outcome",
    severity="error",
    title="the log says that the agent's turn failed",
    explanation="""
        You checked an agent's own log, and the agent wrote there that a call to its model failed. A log holds only
        the agent's message, so `check` cannot look for the cause as it does in a recording.

        It is a note if the agent retried the call by itself.
    """,
    example="""
        data: {"logged": "start", "id": "0"}
        data: {"logged": "retry", "error": "Overloaded"}    <-- this is how an entry of the log is stored
        data: {"logged": "end"}
    """,
    cause="The API refused the request or failed, the connection broke, or the agent reached one of its own limits.",
    advice=(
        "Start from the logged message. The log lacks the request and the status; "
        "`ratatoskr run -- COMMAND` records both."
    ),
)
REPEATED_EVENT = FindingKind(
    code="repeated-event",
    group="resume",
    severity="warning",
    title="an event was delivered twice",
    explanation="""
        The same event came twice with the same id. Ratatoskr's transcript leaves the copy out, but most clients show
        its text twice.
    """,
    example="""
        id: 1
        data: one
        id: 2
        data: two
        id: 2
        data: two
    """,
    cause="After a reconnect, the server sent the event named in `Last-Event-ID` again, as well as those after it.",
    advice="Make the server resume with the first event after that id.",
    mark=r"(?m)^id: ?([^\r\n]+)",
    injected_by=("repeat",),
)
ID_GAP = FindingKind(
    code="id-gap",
    group="resume",
    severity="warning",
    title="event ids skip a number",
    explanation="""
        The server numbers its events, and some numbers never came. The reply probably has a piece missing, and
        clients do not notice.
    """,
    example="""
        id: 1
        data: one
        id: 2
        data: two
        id: 4
        data: four
    """,
    cause="Events were lost. A full queue dropped them, or the server no longer had them when the client reconnected.",
    advice=(
        "Check what the server's queue does when it is full, and how many events it keeps. "
        "Ignore this if streams share a counter."
    ),
    mark=r"(?m)^id: ?([^\r\n]+)",
    follows_unread=True,
)
RESUME_MISPLACED = FindingKind(
    code="resume-misplaced",
    group="resume",
    severity="error",
    title="the stream resumes in the wrong place",
    explanation="""
        A client that reconnects sends the id of its last event, and the server should continue with the next one.
        This stream continues somewhere else, so the reply has text missing or repeated.
    """,
    example="""
        request GET /events
        id: 1
        data: one
        id: 2
        data: two
        id: 3
        data: three
        (the connection breaks)
        request GET /events
          header last-event-id: 3
        id: 1    <-- this should be 4
        data: four
    """,
    cause="The server ignored `Last-Event-ID`, or a proxy dropped the header, or another replica answered.",
    advice="Check that the header reaches the server, and that replicas share their event store.",
    mark=r"(?m)^id: ?([^\r\n]+)",
)
