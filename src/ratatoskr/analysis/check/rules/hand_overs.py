"""The findings of every hand-over, and their words.

`tool_hand_overs.py` and `relays.py` describe each hand-over, and `parcels.py` compares its two ends.
"""

from msgspec import Struct

from ratatoskr.analysis.check.findings import Blame, Findings, versions_of
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.parcels import Loss, Parcel, is_empty, losses
from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.records import Frame
from ratatoskr.timeline.describe import describe_close
from ratatoskr.timeline.turn import Turn

FAILURE_HIDDEN = FindingKind(
    code="failure-hidden",
    group="hand-over",
    severity="warning",
    title="a failure is passed on as a success",
    explanation="""
        Something failed, and the code that passed on its outcome did not say so. This is checked for a tool's HTTP
        request, an MCP call, a sub-agent, and the model behind a gateway or your own backend. The model or the user
        then carries on as if it had worked.

        A result counts as reporting the failure if it is marked as failed, repeats the error, or has a word such as
        "error" or "unable".
    """,
    example="""
        request
          tools: tide
          user: When is high tide?
        reply
          call c1: tide {}
        request POST /mcp {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "tide"}}
        reply {"jsonrpc": "2.0", "id": 1, "result":
            {"content": [{"type": "text", "text": "No such port"}], "isError": true}}
        request
          tools: tide
          (the conversation so far)
          result c1: ""    <-- the error is gone
        reply
          assistant: There is no tide today.
    """,
    cause=(
        "The tool does not check the HTTP status, or it falls back to a default value, which the model takes as true."
    ),
    advice="Check the status, and give the model the error as the tool's result. Then fix the failure itself.",
    when={
        "tool server": (
            "The MCP client drops the error or `isError`, so the model thinks that the call succeeded.",
            "Give the model the error's text, and mark the result as failed.",
        ),
        "sub-agent": (
            "The code that runs the sub-agent ignores how it ended, so its parent believes that the work was done.",
            "Return the sub-agent's error as the call's result, and mark it as failed.",
        ),
        "reply": (
            "The gateway ends its reply normally whatever happened at the model's server, so its client cannot tell.",
            "Make the gateway pass on errors and finish reasons.",
        ),
        "fallback": (
            "The gateway's request for the model that you chose is refused, so it silently falls back to another.",
            "Fix the refused request. Often the model's name is wrong in the gateway's settings.",
        ),
        "backend": (
            "The backend catches the model's failure and ends its own reply normally, so the user is not told.",
            "Send an error status or an error event to the client.",
        ),
    },
    persists=True,
)
_WHO_DID_IT = {
    "tool server": (
        "The MCP client gives the model only part of the result, such as its first text block.",
        "Pass on every block of `content`, and `structuredContent` too.",
    ),
    "arguments": (
        "The MCP client does not pass on the model's arguments.",
        "Send all of them in the call's `arguments`.",
    ),
    "listing": (
        "The MCP client loses part of the server's tool definitions, so the model cannot call the tools properly.",
        "Send each tool with its description, and with its whole `inputSchema` as the parameters.",
    ),
    "task": (
        "The code that starts the sub-agent uses only some of the call's arguments, "
        "so the sub-agent never sees the rest.",
        "Put the missing argument into the sub-agent's prompt.",
    ),
    "sub-agent": (
        "The code that runs the sub-agent returns something other than its last message.",
        "Return the sub-agent's final answer as the call's result.",
    ),
    "summary": (
        "The history was compacted, but the summary was never put in its place, so the model starts over.",
        "Put the summary into the next request. If no summary could be made, keep the history.",
    ),
    "retrieval": (
        "The application searched, but built the prompt without what it found, so the model answers from memory.",
        "Put the passages into the prompt that is sent. If a threshold removes them all, lower it.",
    ),
    "reason": (
        "The tool tells the model that it failed, but not why, so the model cannot correct its call.",
        "Put the server's error message into the tool's result.",
    ),
    "request": (
        "The application's request was correct, and the gateway lost or damaged part of it in translation.",
        "Fix or update the gateway, or use a route that it passes through without translating.",
    ),
    "reply": (
        "The model's reply was correct, and the gateway lost or damaged part of it in translation.",
        "Fix or update the gateway, or use a route that it passes through without translating.",
    ),
    "backend": (
        "The model's reply was correct, and the backend lost or damaged part of it on the way to its own client.",
        "Pass on each delta once and unchanged, encoded as JSON.",
    ),
}
LOST_IN_HAND_OVER = FindingKind(
    code="lost-in-hand-over",
    group="hand-over",
    severity="warning",
    title="data was lost as it was passed on",
    explanation="""
        One part of your system produced something, and the next part never received it. `check` follows a tool's HTTP
        reply, an MCP result or a search's passages to the model, an MCP server's tools into the request, a task to a
        sub-agent and its answer back, and a request and its reply through a gateway or backend. Nothing fails, but
        the receiver works without the data.

        Wrapping, translating or summarising the data is not reported. It is a note for what a gateway often drops on
        purpose, such as a setting or reasoning.
    """,
    example="""
        request
          tools: tide
          user: When is high tide?
        reply
          call c1: tide {}
        request POST /mcp {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "tide"}}
        reply {"jsonrpc": "2.0", "id": 1, "result":
            {"content": [{"type": "text", "text": "Found."}], "structuredContent": {"high": "14:10"}}}
        request
          tools: tide
          (the conversation so far)
          result c1: Found.    <-- the time is gone
        reply
          assistant: At noon.
    """,
    cause="The tool reads the wrong field of its server's reply, or does not return what it read.",
    advice="Compare the reply with the code that builds the tool's result.",
    when=_WHO_DID_IT,
    persists=True,
)
CHANGED_IN_HAND_OVER = FindingKind(
    code="changed-in-hand-over",
    group="hand-over",
    severity="warning",
    title="data was damaged as it was passed on",
    explanation="""
        A tool, an MCP client, a gateway or a backend received something intact and passed it on damaged. Text may be
        cut, doubled, escaped twice or wrongly decoded, an image may become text, and a schema may lose its
        properties. The finding quotes both versions, and names the side that did it.
    """,
    example="""
        request
          tools: tide
          user: Where is the tide highest?
        reply
          call c1: tide {}
        request POST /mcp {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "tide"}}
        reply {"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": "Bodø: 3 m"}]}}
        request
          tools: tide
          (the conversation so far)
          result c1: Bod?: 3 m    <-- the tool said "Bodø"
        reply
          assistant: In Bod.
    """,
    cause="The code that passes the data on decodes or encodes it wrongly.",
    advice="Pass the data on exactly as it came.",
    when=_WHO_DID_IT,
    persists=True,
)

_KINDS = {"hidden": FAILURE_HIDDEN, "changed": CHANGED_IN_HAND_OVER}
_SHOWN = 90  # characters of a value


class HandOver(Struct, kw_only=True):
    case: str  # of the findings
    source: str  # such as "the reply to GET /stock (turn 1)"
    carrier: str  # who passed it on, such as "the tool check_stock"
    given: Parcel
    received: Parcel
    is_verbatim: bool = False
    may_rewrite: bool = True
    pointer: str | None = None  # where in a request it should have arrived, or None if that is in a reply
    tool: str = ""
    line: Frame | None = None  # of the code that received what was given, if the probe saw it


def report(findings: Findings, hand_over: HandOver, position: int, *, known: int) -> None:
    """Report all that went wrong in a hand-over, at the entry that received it."""
    given, received = hand_over.given, hand_over.received
    for loss in losses(given, received, is_verbatim=hand_over.is_verbatim, may_rewrite=hand_over.may_rewrite):
        kind, blame = _KINDS.get(loss.how, LOST_IN_HAND_OVER), None
        if hand_over.pointer is not None:
            before = loss.piece.text if loss.piece else given.failure
            after = received.text if loss.how == "hidden" else loss.received.text if loss.received else None
            pointer = (loss.received.pointer if loss.received else "") or hand_over.pointer
            blame = Blame(pointer, versions=versions_of(before, after))
        findings.add(
            kind,
            _evidence(hand_over, loss),
            position,
            known=known,
            severity="note" if loss.is_minor else None,
            case=hand_over.case if hand_over.case in kind.when else "",
            blame=blame,
            source=hand_over.line,
            tool=hand_over.tool,
        )


def _evidence(hand_over: HandOver, loss: Loss) -> str:
    source, carrier = hand_over.source, hand_over.carrier
    if loss.piece is None:
        instead = _instead(hand_over.received.text)
        return f"{source} failed with {hand_over.given.failure[: 2 * _SHOWN]}, but {carrier} passed on {instead}"
    had = f"{source} had {loss.piece.name}"
    if loss.piece.kind not in ("media", "tool", "signature"):
        had += f" {_shown(loss.piece.text)}"
    if loss.received is None:
        return f"{had}, but {carrier} dropped it"
    if loss.how != "changed":
        return f"{had}, but {carrier} passed on {_instead(loss.received.text)}"
    sample = "" if loss.piece.kind == "tool" else f": {_shown(loss.received.text)}"
    return f"{had}, but {carrier} passed it on {loss.words}{sample}"


def _instead(text: str) -> str:
    return f"an empty result, {_shown(text)}" if is_empty(text) else f"only {_shown(text)}"


def _shown(text: str) -> str:
    text = without_keys(text[: 20 * _SHOWN])
    start = text if len(text) <= _SHOWN else f"{text[:_SHOWN]}…"
    return start if start.startswith(("{", "[")) else jsontext.dumps(start)


def failure_of(turn: Turn, position: int) -> str:
    """Return the words of a turn's failure, or nothing if it did not fail."""
    if error := turn.error.at(position):
        return error.message
    close = turn.streams_at(position)[-1].close_at(position)
    if close is None or turn.status_at(position) != "cut":
        return ""
    return f"a broken connection ({describe_close(close)})" if close.is_broken else "a reply that stops short"
