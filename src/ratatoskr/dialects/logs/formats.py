"""List the formats of log that can be read, and those that can only be named.

To add one, write a module in this package that fills in a `Log` (`pi.py` is a short one), and add a row to `FORMATS`.
"""

from collections.abc import Callable, Iterable

from msgspec import Struct

from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.pointer import lookup
from ratatoskr.dialects.logs import atif, claude_code, codex, gemini_cli, messages, pi, spans, traces
from ratatoskr.dialects.logs.conversation import Log
from ratatoskr.dialects.profiles.registry import dialects


class LogFormat(Struct, frozen=True):
    called: str  # with its article, as in "FILE is a pi session"
    recognises: Callable[[JsonObject], bool]  # it is asked about each of a file's first JSON objects
    read: Callable[[Iterable[JsonObject], Log], None]  # it is given all of them
    resembles_traffic: bool = False  # a server's reply, or a request that a program logged, may look like it


FORMATS = (
    LogFormat("a Claude Code session", claude_code.recognises, claude_code.read),
    LogFormat("a Codex session", codex.recognises_session, codex.read_session),
    LogFormat("the output of codex exec", codex.recognises_exec, codex.read_exec),
    LogFormat("a Gemini CLI session", gemini_cli.recognises_session, gemini_cli.read_session),
    LogFormat("the output of Gemini CLI", gemini_cli.recognises_stream, gemini_cli.read_stream),
    LogFormat("a pi session", pi.recognises, pi.read),
    LogFormat("an ATIF trajectory", atif.recognises, atif.read),
    LogFormat("an OpenTelemetry trace", spans.recognises, traces.read),
    LogFormat("a list of messages", messages.is_message, messages.read_messages, resembles_traffic=True),
    LogFormat(
        "a conversation or trajectory", messages.is_trajectory, messages.read_trajectories, resembles_traffic=True
    ),
)

# Each is known by keys, or paths of keys, that one of its first objects has.
_UNSUPPORTED = {
    "OpenTelemetry's logs": "resourceLogs",
    "OpenTelemetry's metrics": "resourceMetrics",
    "a Zipkin trace": "traceId id localEndpoint",
    "an export from LangSmith": "run_type inputs",
    "an export from Langfuse": "observations projectId",
    "a list of LangChain's messages": "type data/content data/additional_kwargs",
    "a list of LangChain's serialised objects": "lc type id kwargs",
    "a list of Pydantic AI's messages": "kind parts/0/part_kind",
    "an export from ChatGPT": "mapping current_node",
    "an export from Claude.ai": "chat_messages uuid",
    "a list of OpenHands events": "id source action args",
    "a Cline task": "ts type say",
    "a Copilot CLI session": "type data id parentId timestamp",
    "Claude Code's history of prompts": "display pastedContents",
    "Codex's history of prompts": "session_id ts text",
    "Gemini CLI's history of prompts": "sessionId messageId type message",
}


def format_of(first: list[JsonObject], *, is_behind_a_prefix: bool) -> LogFormat | None:
    """Return the format of a file that starts with these objects."""
    found = next((row for row in FORMATS if any(map(row.recognises, first))), None)
    if found and found.resembles_traffic:
        is_a_logged_request = is_behind_a_prefix and not any(map(messages.is_message, first))
        if is_a_logged_request or any(dialect.detects("", value) for dialect in dialects() for value in first):
            return None
    return found


def name_of_unsupported(first: list[JsonObject]) -> str | None:
    return next((name for name, paths in _UNSUPPORTED.items() if any(_has(value, paths) for value in first)), None)


def _has(value: JsonObject, paths: str) -> bool:
    return all(path in value or lookup(value, f"/{path}") is not None for path in paths.split())
