"""Findings that a dialect reports as it reads, when an event does not fit those that came before it."""

from ratatoskr.analysis.check.kinds import FindingKind

DELTA_BEFORE_START = FindingKind(
    code="delta-before-start",
    group="grammar",
    severity="error",
    title="a delta belongs to a part that was never started",
    explanation="""
        In this API, a start event opens each message, block or tool call, and deltas then add to it. This delta has
        nothing to add to, so clients raise an exception or drop its text.
    """,
    example="""
        data: {"type": "RUN_STARTED", "threadId": "t", "runId": "r"}    <-- TEXT_MESSAGE_START should follow
        data: {"type": "TEXT_MESSAGE_CONTENT", "messageId": "m", "delta": "At noon."}
        data: {"type": "TEXT_MESSAGE_END", "messageId": "m"}
        data: {"type": "RUN_FINISHED", "threadId": "t", "runId": "r"}
    """,
    cause="A gateway that translates between APIs skipped the start event, or gave the delta the wrong index or id.",
    advice="Send the start event of each message, block or tool call before its first delta.",
    mark=r'"(?:index|output_index|item_id|messageId|toolCallId|id)"\s*:\s*(?:\d+|"[^"]*")',
    follows_unread=True,
)
DELTA_WRONG_TYPE = FindingKind(
    code="delta-wrong-type",
    group="grammar",
    severity="error",
    title="a delta is of the wrong type for its part",
    explanation="""
        Each part of a reply holds one kind of content: text, thinking or a tool call. This delta adds a different
        kind, so clients raise an exception, drop it or show it in the wrong place.
    """,
    example="""
        data: {"type": "start"}
        data: {"type": "reasoning-start", "id": "0"}
        data: {"type": "text-delta", "id": "0", "delta": "At noon."}    <-- part 0 holds reasoning
        (and so on)
    """,
    cause="A gateway went from thinking to text, or from text to a tool call, without opening a new part.",
    advice="Close the part and start another whenever the kind of content changes.",
    mark=r'"delta"\s*:\s*\{\s*"type"\s*:\s*("[^"]*")',
)
DOUBLED_START = FindingKind(
    code="doubled-start",
    group="grammar",
    severity="error",
    title="a reply or one of its parts was started twice",
    explanation="""
        A start event came for something that had already started. Clients raise an exception, discard what they had
        so far, or show the content twice.
    """,
    example="""
        data: {"type": "RUN_STARTED", "threadId": "t", "runId": "r"}
        data: {"type": "RUN_STARTED", "threadId": "t", "runId": "r"}
        data: {"type": "RUN_FINISHED", "threadId": "t", "runId": "r"}
    """,
    cause="A gateway retried its request in the middle of the stream, or it reuses an index or id.",
    advice="Do not retry once part of the reply has been sent, and give each part its own index or id.",
    mark=r'"type"\s*:\s*("[^"]*")',
    injected_by=("repeat",),
)
PART_LEFT_OPEN = FindingKind(
    code="part-left-open",
    group="grammar",
    severity="warning",
    title="the reply ends with a part still open",
    explanation="""
        A message, block or tool call was started and never ended. Clients wait for the end event to finish a message
        or run a tool, so that may never happen.
    """,
    example="""
        data: {"type": "RUN_STARTED", "threadId": "t", "runId": "r"}
        data: {"type": "TEXT_MESSAGE_START", "messageId": "m", "role": "assistant"}
        data: {"type": "TEXT_MESSAGE_CONTENT", "messageId": "m", "delta": "At noon."}
        data: {"type": "RUN_FINISHED", "threadId": "t", "runId": "r"}    <-- TEXT_MESSAGE_END never came
    """,
    cause="The server skips the part's end event in this situation.",
    advice="Send the end event of every open part before the reply's final event.",
    mark=r'"type"\s*:\s*("[^"]*")',
    follows_unread=True,
)
CONTENT_AFTER_FINISH = FindingKind(
    code="content-after-finish",
    group="grammar",
    severity="warning",
    title="more content comes after the end",
    explanation="""
        The server said that the reply, or one part of it, was finished, and then sent more. Clients that stop reading
        at the finish lose the rest.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "At"}, "finish_reason": "stop"}]}
        data: {"choices": [{"delta": {"content": " noon."}}]}    <-- the reply had finished
        data: [DONE]
    """,
    cause="The server flushed a buffer after its final event, or two replies were joined into one stream.",
    advice="Send the event that ends a reply or a part only once, after all of its content.",
    mark=r'"(?:content|text|delta|response)"\s*:\s*("(?:[^"\\]|\\.)+")',
    injected_by=("repeat",),
)
ID_CHANGED = FindingKind(
    code="id-changed",
    group="grammar",
    severity="warning",
    title="an id changes within the reply",
    explanation="""
        Events that belong together should carry the same id. Clients that group events by id split this reply into
        pieces, or drop some of it.
    """,
    example="""
        data: {"id": "r1", "choices": [{"delta": {"role": "assistant", "content": "At"}}]}
        data: {"id": "r2", "choices": [{"delta": {"content": " noon."}, "finish_reason": "stop"}]}
        data: [DONE]
    """,
    cause="The server makes a new id for each event.",
    advice="Make the id once, and send the same one in every event.",
    mark=r'"(?:id|item_id|responseId|runId|taskId)"\s*:\s*("[^"]*")',
)
SNAPSHOT_MISMATCH = FindingKind(
    code="snapshot-mismatch",
    group="grammar",
    severity="warning",
    title="the final content differs from the streamed deltas",
    explanation="""
        Some APIs stream a part in deltas and then send it again in full. Here the two versions differ, so what an
        application gets depends on which one its client uses.
    """,
    example=r"""
        data: {"type": "start"}
        data: {"type": "tool-input-start", "toolCallId": "c1", "toolName": "tide"}
        data: {"type": "tool-input-delta", "toolCallId": "c1", "inputTextDelta": "{\"port\": \"Oban\"}"}
        data: {"type": "tool-input-available", "toolCallId": "c1", "toolName": "tide",
            "input": {"port": "Visby"}}    <-- the delta said "Oban"
        (and so on)
    """,
    cause="The server builds the final content separately from the deltas, or a delta was lost on the way.",
    advice="Make the server build both from the same buffer.",
    mark=r'"(?:output|text|arguments)"\s*:\s*(?:\[\]|"(?:[^"\\]|\\.)*")',
    follows_unread=True,
    injected_by=("repeat",),
)
PHASE_OUT_OF_ORDER = FindingKind(
    code="phase-out-of-order",
    group="grammar",
    severity="warning",
    title="a phase comes out of order",
    explanation="""
        The backend's profile lists the phases of a turn in order, and this phase came after a later one. A progress
        display that follows the phases jumps backwards.
    """,
    example="""
        event: worker_phase
        data: {"phase": "Finishing"}
        event: worker_phase
        data: {"phase": "BuildingPrompt"}    <-- this should come first
        event: done
        data: {}
    """,
    cause="The server reports phases from several tasks, or the profile's order is out of date.",
    advice="Check where the server sends this phase, and the order of phases in the profile.",
)
ARTIFACT_REPLACED = FindingKind(
    code="artifact-replaced",
    group="grammar",
    severity="warning",
    title="chunks of an artifact replace each other",
    explanation="""
        In A2A, a chunk replaces the artifact so far unless it says `"append": true`. These chunks do not, so clients
        keep only the last one.

        It is a note if the artifact looks like it was revised once on purpose.
    """,
    example="""
        data: {"jsonrpc": "2.0", "id": 1, "result": {"artifactUpdate":
            {"taskId": "t", "artifact": {"artifactId": "a", "parts": [{"text": "At"}]}}}}
        data: {"jsonrpc": "2.0", "id": 1, "result": {"artifactUpdate":    <-- "append" is missing
            {"taskId": "t", "artifact": {"artifactId": "a", "parts": [{"text": " noon."}]}}}}
        data: {"jsonrpc": "2.0", "id": 1, "result": {"statusUpdate":
            {"taskId": "t", "status": {"state": "TASK_STATE_COMPLETED"}}}}
    """,
    cause="The server streams the chunks without setting `append`.",
    advice='Set `"append": true` on every chunk after the first.',
)
BAD_PROGRESS = FindingKind(
    code="bad-progress",
    group="grammar",
    severity="warning",
    title="a progress notification has the wrong token or goes backwards",
    explanation="""
        An MCP progress notification must carry the token from its request, and its value must rise. Clients ignore
        one with an unknown token, so a long call looks stuck and may time out.
    """,
    example="""
        request POST /mcp {"jsonrpc": "2.0", "id": 1, "method": "tools/call",
            "params": {"name": "tide", "_meta": {"progressToken": 1}}}
        data: {"jsonrpc": "2.0", "method": "notifications/progress",
            "params": {"progressToken": 1, "progress": 2}}
        data: {"jsonrpc": "2.0", "method": "notifications/progress",
            "params": {"progressToken": 1, "progress": 1}}    <-- it was 2
        data: {"jsonrpc": "2.0", "id": 1, "result": {"content": []}}
    """,
    cause="The server makes up its own progress token, or restarts its count.",
    advice=(
        "Send back the request's `progressToken` unchanged, as the same JSON type, and only ever increase `progress`."
    ),
    mark=r'"progress(?:Token)?"\s*:\s*([^,}]+)',
)
