"""Findings that a dialect reports as it reads, when an event's lines, bytes or JSON are wrong."""

from ratatoskr.analysis.check.kinds import FindingKind

MISSING_BLANK_LINE = FindingKind(
    code="missing-blank-line",
    group="framing",
    severity="error",
    title="two events have no blank line between them",
    explanation="""
        In SSE, a blank line ends an event. Without it, clients join two events into one, which is not valid JSON, and
        lose both.
    """,
    example="""
        data: {"tide": 1}
        (no blank line)
        data: {"tide": 2}
    """,
    cause="The server ends an event with one newline, or a proxy that reads by lines drops the empty ones.",
    advice="End every event with `\\n\\n`. In a proxy, pass on bytes rather than lines.",
    mark=r"[\r\n](data:)",
    leaves_unread=True,
)
DOUBLE_DATA_PREFIX = FindingKind(
    code="double-data-prefix",
    group="framing",
    severity="error",
    title="the `data:` prefix was added twice",
    explanation="""
        Clients remove one `data:` prefix and parse the rest as JSON. Here a second prefix is left, so parsing fails.
    """,
    example="""
        data: {"tide": 1}
        data: data: {"tide": 2}
    """,
    cause="Lines that already start with `data:` were handed to an SSE helper, which added its own.",
    advice="Give the SSE helper only the payload, or pass the finished lines through a plain streaming response.",
    mark=r"data: ?\s*((?:data|event):)",
    leaves_unread=True,
)
TWO_OBJECTS_IN_EVENT = FindingKind(
    code="two-objects-in-event",
    group="framing",
    severity="error",
    title="one event holds two JSON values",
    explanation="""
        Clients parse the data of each event as one JSON value. This event has two, so parsing fails and both are
        lost. It often happens only under load, when messages arrive close together.
    """,
    example="""
        data: {"tide": 1}
        data: {"tide": 2}{"tide": 3}
    """,
    cause=(
        "The server makes an event of each network read instead of each message, or two writers share the connection."
    ),
    advice="Split the incoming bytes into messages before you make events of them, and write each event in one call.",
    mark=r"\}\s*(\{|\[DONE\])",
    leaves_unread=True,
)
COMMENT_AS_DATA = FindingKind(
    code="comment-as-data",
    group="framing",
    severity="error",
    title="a comment was sent as data",
    explanation="""
        In SSE, a line that starts with a colon is a comment, which clients skip. This one was wrapped in `data:`, so
        clients try to parse it as JSON and fail.
    """,
    example="""
        data: {"tide": 1}
        data: : ping    <-- this should be just ": ping"
    """,
    cause="A gateway puts `data:` in front of every line that it passes on, including keep-alive comments.",
    advice="Pass lines that start with a colon through unchanged, or drop them.",
    mark=r"data: ?\s*(:[^\r\n]*)",
)
MISSING_EVENT_NAME = FindingKind(
    code="missing-event-name",
    group="framing",
    severity="warning",
    title="an event has no `event:` line",
    explanation="""
        In this API, each event names its type in an `event:` line. Clients that go by that name silently drop an
        event without one.

        It is a note for the Responses API, whose clients go by the `type` in the data.
    """,
    example="""
        data: {"type": "message_start", "message":    <-- "event: message_start" should come first
            {"id": "m1", "role": "assistant", "content": [], "usage": {"input_tokens": 7}}}
        (and so on)
    """,
    cause="The server or a gateway writes only `data:` lines.",
    advice="Write `event: TYPE` before each `data:` line, with the payload's own type.",
    mark=r'"type"\s*:\s*("[^"]*")',
)
EVENT_NAME_MISMATCH = FindingKind(
    code="event-name-mismatch",
    group="framing",
    severity="warning",
    title="an event has the wrong name for its data",
    explanation="""
        The `event:` line says one thing, and the data says another. Clients that go by the name skip the event or
        handle it as the wrong type.
    """,
    example="""
        event: result    <-- MCP clients read only events named "message"
        data: {"jsonrpc": "2.0", "id": 1, "result": {"content": []}}
    """,
    cause="The server writes a fixed name, or one that is left over from another event.",
    advice="Make the `event:` line match the type of the payload.",
    mark=r"event: ?([^\r\n]+)",
)
EMPTY_EVENT = FindingKind(
    code="empty-event",
    group="framing",
    severity="warning",
    title="an event has no data",
    explanation="""
        This API's SDK parses every event as JSON, so an event with empty data makes it raise an exception in the
        middle of the reply.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "At noon."}, "finish_reason": "stop"}]}
        data:
        data: [DONE]
    """,
    cause="The server probably sends the empty event to keep the connection alive.",
    advice="Keep the connection alive with a comment line, such as `: ping`.",
)
INVALID_UTF8 = FindingKind(
    code="invalid-utf8",
    group="framing",
    severity="error",
    title="the data is not UTF-8",
    explanation="""
        A stream must be UTF-8, and these bytes are not. Clients raise a decoding error, or show a replacement mark in
        place of the character.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "Bod«0xf8»"}}]}    <-- ø in Latin-1
        data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}
        data: [DONE]
    """,
    cause="A character was cut between two events, or the text was written in another encoding.",
    advice="Make the server hold back a token's bytes until they complete a character, and always write UTF-8.",
    mark=r"(?:\\x[89a-f][0-9a-f])+",
)
SPLIT_SURROGATE = FindingKind(
    code="split-surrogate",
    group="content",
    severity="warning",
    title="a delta holds half of a character",
    explanation="""
        An emoji is written in JSON as two escapes, called a surrogate pair, and here they are in different events.
        Strict JSON parsers reject such an event, and Python raises an exception when it prints or saves the half.
    """,
    example=r"""
        data: {"choices": [{"delta": {"role": "assistant", "content": "\ud83c"}}]}
        data: {"choices": [{"delta": {"content": "\udf0a"}, "finish_reason": "stop"}]}
        data: [DONE]
    """,
    cause="The server slices text by UTF-16 units, as JavaScript and Java do, and cut an emoji in two.",
    advice="Make the server slice text by code points.",
    mark=r"(?i)\\ud[89ab]\w\w(?!\\ud[c-f])|(?<!\\ud[89ab]\w\w)\\ud[c-f]\w\w",
)
INVALID_JSON = FindingKind(
    code="invalid-json",
    group="framing",
    severity="error",
    title="the data is not valid JSON",
    explanation="""
        The data of this event cannot be parsed. Most clients raise an exception and lose the rest of the reply.
        Others skip the event and lose its text.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "At noon."}, "finish_reason": "stop"}]}
        data: {'choices': []}    <-- JSON needs double quotes
        data: [DONE]
    """,
    cause=(
        "The server built the payload by joining strings or printing an object, "
        "or a proxy sent half a message as an event."
    ),
    advice="Build the payload with a JSON encoder. In a proxy, buffer what you read until a message is complete.",
    when={
        "lines": (
            "The server writes several JSON values without newlines between them, so clients cannot read any of them.",
            "End each value with `\\n` and nothing else, or frame them as SSE or as one JSON array.",
        ),
    },
    leaves_unread=True,
)
NONSTANDARD_JSON = FindingKind(
    code="nonstandard-json",
    group="framing",
    severity="warning",
    title="the data holds a value that JSON does not allow",
    explanation="""
        The event has NaN, Infinity, a number that is out of range, or a byte-order mark. Python reads most of these,
        but JavaScript's `JSON.parse` rejects NaN and Infinity, so the stream works in some clients and fails in
        others.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "At noon."}, "logprob": -Infinity}]}
        data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}
        data: [DONE]
    """,
    cause="Python's `json.dumps` writes NaN and Infinity by default, often for a log probability.",
    advice=(
        "Send null or a finite number. "
        "In Python, `allow_nan=False` makes `json.dumps` raise an exception at the bad value."
    ),
    mark=r"[:,\[]\s*(-?Infinity|NaN|-?[\d.]+[eE]\+?\d{3,})",
)
JSON_TOO_DEEP = FindingKind(
    code="json-too-deep",
    group="framing",
    severity="error",
    title="the JSON is nested too deeply to read",
    explanation="""
        The event's JSON has so many levels that a parser runs out of stack. Ratatoskr skips the event, and many
        clients crash on it.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "At noon."}, "finish_reason": "stop"}]}
        data: {"choices": «[ × 5000»«] × 5000»}
        data: [DONE]
    """,
    cause="The server serialised a structure that refers to itself, or the payload is malicious.",
    advice="Read the bytes with `ratatoskr cat FILE`, and limit the depth in the code that writes them.",
)
EVENT_TOO_LARGE = FindingKind(
    code="event-too-large",
    group="transport",
    severity="error",
    title="an event is too large to read",
    explanation="""
        One event is larger than Ratatoskr will parse, so its content was not checked. Clients have to hold a whole
        event in memory, and many have a much lower limit.
    """,
    example="""
        data: «sixteen letters. × 4,200,000»
        data: two
    """,
    cause="The server never ends its line, or put a whole file in one event.",
    advice=(
        "Read the stored bytes with `ratatoskr cat FILE`. "
        "Make the server send a link to a large file instead of its content."
    ),
)
CORRUPT_FRAME = FindingKind(
    code="corrupt-frame",
    group="framing",
    severity="error",
    title="a binary frame fails its checksum",
    explanation="""
        Amazon Bedrock streams binary frames, each with a checksum. This frame does not match its checksum, so clients
        raise an exception and the rest of the reply is lost.
    """,
    example="""
        reply 200
          header content-type: application/vnd.amazon.eventstream
        «0x00000012 00000000 7f021b8b 7b7d 00000000»    <-- the last four bytes should be the checksum
        (the body ends here)
    """,
    cause="A proxy, or the tool that saved this file, treated the binary body as text and changed some bytes.",
    advice="Pass `application/vnd.amazon.eventstream` on as bytes, with no decoding or rewriting.",
    leaves_unread=True,
    explains_early_end=True,
    shows_bytes=False,
)
