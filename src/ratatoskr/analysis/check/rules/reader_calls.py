"""Findings that a dialect reports as it reads, when a tool call is streamed wrongly."""

from ratatoskr.analysis.check.kinds import FindingKind

TOOL_INDEX_MISSING = FindingKind(
    code="tool-index-missing",
    group="grammar",
    severity="warning",
    title="a tool call's delta has no index",
    explanation="""
        A tool call is streamed in fragments, and clients use the index to join them. Without it, some clients raise
        an exception and others mix up the calls.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "tool_calls": [
            {"id": "c1", "function": {"name": "tide"}}]}}]}    <-- there is no "index"
        data: {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}
        data: [DONE]
    """,
    cause="The server streams tool calls in the format of a reply that is not streamed.",
    advice="Give every entry of `tool_calls` an `index`.",
    mark=r'"tool_calls"\s*:\s*\[\s*\{',
)
TOOL_INDEX_REUSED = FindingKind(
    code="tool-index-reused",
    group="grammar",
    severity="error",
    title="two tool calls share an index",
    explanation="""
        Clients join all fragments with the same index into one tool call. Two different calls therefore become one,
        with both names and both sets of arguments run together.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "tool_calls": [
            {"index": 0, "id": "c1", "function": {"name": "tide"}}]}}]}
        data: {"choices": [{"delta": {"tool_calls": [
            {"index": 0, "id": "c2", "function": {"name": "wind"}}]}}]}    <-- this should be index 1
        data: {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}
        data: [DONE]
    """,
    cause="The server starts counting calls from 0 again in each event.",
    advice="Number the calls across the whole reply.",
    mark=r'"tool_calls".*?("index"\s*:\s*\d+)',
)
TOOL_INDEX_SKIPPED = FindingKind(
    code="tool-index-skipped",
    group="grammar",
    severity="warning",
    title="tool call indexes skip a number",
    explanation="""
        Many clients use a tool call's index as its position in a list. A skipped number leaves a hole in that list,
        or raises an index error.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "tool_calls": [
            {"index": 1, "id": "c1", "function": {"name": "tide"}}]}}]}    <-- there is no index 0
        data: {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}
        data: [DONE]
    """,
    cause="A gateway uses another API's block numbers as indexes, and those count text blocks too.",
    advice="Number the tool calls from 0, with no gaps.",
    mark=r'"tool_calls".*?("index"\s*:\s*\d+)',
)
TOOL_ID_MISSING = FindingKind(
    code="tool-id-missing",
    group="grammar",
    severity="warning",
    title="a tool call has no id",
    explanation="""
        A tool's result must name the id of its call. With no id, the application cannot send a valid result, and its
        next request may be refused.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "tool_calls": [
            {"index": 0, "function": {"name": "tide"}}]}}]}    <-- there is no "id"
        data: {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}
        data: [DONE]
    """,
    cause="The model behind this API has no call ids, and the server does not make one up.",
    advice="Make the server send a unique id in the first event of each call.",
    mark=r'"tool_calls"\s*:\s*\[\s*\{',
)
TOOL_ID_REUSED = FindingKind(
    code="tool-id-reused",
    group="grammar",
    severity="error",
    title="two tool calls share an id",
    explanation="""
        Results are matched to their calls by id. When two calls share one, a result is lost or goes to the wrong
        call, and many servers refuse the next request.
    """,
    example="""
        request
          tools: tide, wind
          user: Can I sail at high tide?
        reply
          call c1: tide {}
          call c1: wind {}    <-- the same id
    """,
    cause="The server uses a constant id, or makes the id from the tool's name or the time.",
    advice="Make the server give each call a unique id.",
    mark=r'"(?:tool_calls|content_block|item)".*?"(?:call_)?id"\s*:\s*("[^"]*")|"toolCallId"\s*:\s*("[^"]*")',
)
TOOL_NAME_REPEATED = FindingKind(
    code="tool-name-repeated",
    group="grammar",
    severity="warning",
    title="a tool call's name is sent again",
    explanation="""
        Clients append each fragment of a tool call to what they have. A name that is sent twice becomes `tidetide`,
        and the application finds no such tool.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "tool_calls": [
            {"index": 0, "id": "c1", "function": {"name": "tide", "arguments": "{"}}]}}]}
        data: {"choices": [{"delta": {"tool_calls": [
            {"index": 0, "function": {"name": "tide", "arguments": "}"}}]}}]}    <-- the name again
        data: {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}
        data: [DONE]
    """,
    cause="The server repeats the call's id and name in every delta.",
    advice="Send the id and name in the first delta only.",
    mark=r'"name"\s*:\s*("[^"]*")',
    injected_by=("repeat",),
)
TOOL_FINISHES_AS_STOP = FindingKind(
    code="tool-finishes-as-stop",
    group="grammar",
    severity="warning",
    title="the reply calls a tool, but its finish reason is a normal stop",
    explanation="""
        Many agent loops run tools only when the finish reason says that one was called. They treat this reply as the
        final answer, and never run the tool.
    """,
    example="""
        request
          tools: tide
          user: When is high tide?
        reply
          call c1: tide {}
          finish_reason: stop    <-- this should be tool_calls
    """,
    cause="The server passes on the model's own stop reason, even when it has found a tool call.",
    advice=(
        "Make the server finish with `tool_calls` (Anthropic: "
        "`tool_use`), or make the client look for calls in every reply."
    ),
    mark=r'"(?:finish_reason|stop_reason|finishReason)"\s*:\s*("[^"]*")',
)
TOOL_CALL_MISSING = FindingKind(
    code="tool-call-missing",
    group="grammar",
    severity="warning",
    title="the finish reason says that a tool was called, but there is no call",
    explanation="""
        An agent loop that trusts the finish reason looks for a call to run, and finds none. It raises an exception,
        or sends the same request again and again.
    """,
    example="""
        request
          user: When is high tide?
        reply
          assistant: Let me look.
          finish_reason: tool_calls    <-- but there is no call
    """,
    cause="The server's tool parser failed and dropped the call, or a gateway lost its events.",
    advice="Look for a parser error in the server's log, and compare with the same request without streaming.",
    mark=r'"(?:finish_reason|stop_reason)"\s*:\s*("[^"]*")',
)
