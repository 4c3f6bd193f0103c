"""Findings that a dialect reports as it reads, when an event lacks a field, or is not one that its API defines."""

from ratatoskr.analysis.check.kinds import FindingKind

MISSING_ROLE = FindingKind(
    code="missing-role",
    group="grammar",
    severity="warning",
    title="the reply's message has no role",
    explanation="""
        The start of a message should say that it is from the assistant. Strict clients cannot build the message
        without that, and others store one with no role, which the next request is refused for.
    """,
    example="""
        data: {"choices": [{"delta": {"content": "At noon."}, "finish_reason": "stop"}]}
        data: [DONE]
    """,
    cause="The server leaves `role` out of the start of its message.",
    advice='Put `"role": "assistant"` in the first delta of each choice.',
    mark=r'"delta"\s*:\s*\{',
    follows_unread=True,
)
MISSING_FINISH_REASON = FindingKind(
    code="missing-finish-reason",
    group="grammar",
    severity="warning",
    title="the reply ends with no finish reason",
    explanation="""
        The finish reason says whether the model finished, called a tool or reached a limit. Without it, a client
        cannot tell a whole answer from one that was cut short.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "At noon."}}]}
        data: [DONE]    <-- no event had a finish_reason
    """,
    cause="The server sends its final event without first saying why the model stopped.",
    advice="Make the server send a finish reason before its final event.",
    follows_unread=True,
)
MISSING_FIELD = FindingKind(
    code="missing-field",
    group="grammar",
    severity="warning",
    title="a field that clients need is missing",
    explanation="""
        The API requires this field, and its official SDK relies on it. The stream may work with one client and make
        another raise an exception.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "At noon."}, "finish_reason": "stop"}]}
        data: {"warning": "no usage"}    <-- every event needs "choices"
        data: [DONE]
    """,
    cause="The server imitates this API, but leaves out a field that lenient clients can do without.",
    advice="Send the field with its documented type, even when it is empty or zero.",
    mark=r'"(?:type|kind|object)"\s*:\s*("[^"]*")',
)
UNEXPECTED_SHAPE = FindingKind(
    code="unexpected-shape",
    group="grammar",
    severity="warning",
    title="an event's data has an unexpected shape",
    explanation="""
        The event is valid JSON, but it does not have the structure that this API defines. Typed clients reject it,
        and others fail later when they use the field.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": 12}}]}    <-- content must be a string
        data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}
        data: [DONE]
    """,
    cause=(
        "A field is missing or has the wrong type, the payload was encoded twice, or the stream belongs to another API."
    ),
    advice="Compare the stream with one that works (`ratatoskr diff --shape`), or name its API with `--dialect`.",
)
UNKNOWN_EVENT = FindingKind(
    code="unknown-event",
    group="grammar",
    severity="warning",
    title="an event is of an unknown type",
    explanation="""
        Ratatoskr does not know this type of event, so its content is not in the transcript and was not checked. Your
        client may skip it too, or reject it.

        It is a note for the built-in APIs, which gain new events over time.
    """,
    example="""
        data: {"type": "RUN_STARTED", "threadId": "t", "runId": "r"}
        data: {"type": "TIDE_TURNED"}
        data: {"type": "RUN_FINISHED", "threadId": "t", "runId": "r"}
    """,
    cause="The server is newer than Ratatoskr's description of its API, or the event's name is misspelt.",
    advice=(
        "If the event matters, add it to the profile. "
        "`ratatoskr diff --shape` with an older run shows what else changed."
    ),
    mark=r'event: ?([^\r\n]+)|"type"\s*:\s*("[^"]*")',
)
