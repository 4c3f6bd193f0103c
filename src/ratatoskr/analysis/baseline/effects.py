"""Decide whether a tool call changes something, or only reads.

The first of these that gives an answer wins. The evidence of all the runs is pooled, so that a tool is judged alike
in each of them.

1. The MCP server's annotations for the tool.
2. The HTTP methods of the requests that the tool made. POST alone is no proof, because searches use it too.
3. The command that the call runs, if it is SQL or a shell's.
4. The first known verb in the call's `action` or the like, and then in the tool's name.

With no evidence a call is taken to read, because a false alarm is worse than silence.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

from ratatoskr.analysis.baseline.departure import tool_calls
from ratatoskr.core.jsontext import Json, as_list, as_object, as_text
from ratatoskr.core.names import words_of
from ratatoskr.timeline.chooser import url_path
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_Verdict: TypeAlias = Literal["reads", "changes"] | None

_READING = frozenset(
    (
        *("get", "list", "search", "find", "read", "fetch", "lookup", "look", "query", "view", "show", "describe"),
        *("check", "count", "calculate", "compute", "estimate", "retrieve", "load", "browse", "inspect", "preview"),
        *("validate", "verify", "compare", "analyze", "analyse", "summarize", "think", "grep", "glob", "ls", "is"),
        *("has", "ask", "wait", "status", "info", "details", "history", "graphql", "token", "login", "auth", "oauth"),
    )
)
_CHANGING = frozenset(
    (
        *("create", "update", "delete", "remove", "add", "set", "put", "post", "patch", "insert", "upsert", "write"),
        *("edit", "modify", "change", "replace", "append", "save", "store", "upload", "move", "rename", "copy", "drop"),
        *("send", "notify", "publish", "submit", "reply", "forward", "invite", "share", "assign", "archive", "clear"),
        *("book", "reserve", "cancel", "place", "buy", "sell", "purchase", "pay", "charge", "refund", "transfer"),
        *("exchange", "return", "withdraw", "deposit", "schedule", "reschedule", "register", "subscribe", "apply"),
        *("unsubscribe", "approve", "reject", "grant", "revoke", "enable", "disable", "reset", "restart", "toggle"),
        *("deploy", "install", "uninstall", "commit", "push", "merge", "close", "kill", "lock", "unlock", "mark"),
        *("suspend", "resume", "activate", "deactivate", "block", "unblock", "turn", "make", "record"),
    )
)
# A tool with one of these in its name keeps the agent's own notes, or passes the conversation on.
_BOOKKEEPING = re.compile(
    r"\b(?:todos? write|write todos?|update plan|scratchpad"
    r"|hand ?off|(?:transfer|escalate) to .*(?:agent|human|assistant))"
)
_SELECTORS = ("action", "operation", "command", "method")
_SQL_KEYS, _SHELL_KEYS = ("query", "sql", "statement"), ("command", "cmd")
_SQL = re.compile(
    r"(?i)(?:^|;)\s*((?:insert\s+into|delete\s+from|(?:drop|alter|create|truncate)\s+table)\s+[\w.\"]+"
    r"|update\s+[\w.\"]+(?=\s+set\b))"
)
_SHELL = re.compile(
    r"(?m)(?:^|[;&|])[ \t]{0,8}(?:sudo )?(rm|mv|chmod|chown|kill|git (?:commit|push|reset|merge|rebase|clean)"
    r"|(?:pip|npm|yarn|apt|apt-get|brew) (?:install|uninstall|remove|publish)"
    r"|(?:kubectl|terraform) (?:apply|delete|destroy))\b"
)
_CHANGING_METHODS = frozenset(("PUT", "PATCH", "DELETE"))


class Effect(Struct, frozen=True):
    why: str  # the evidence that the call changes something
    commands: tuple[str, ...] = ()  # such as "git push", for a tool that runs many different things


class Effects:
    def __init__(self, timelines: Sequence[Timeline]) -> None:
        self._read_only: dict[str, bool] = {}  # by the name in an MCP server's list
        self._requests: dict[str, set[tuple[str, str]]] = defaultdict(set)  # by tool, each method and path
        for timeline in timelines:
            for _, tools in timeline.inventory:
                self._read_only |= {tool.name: tool.is_read_only for tool in tools if tool.is_read_only is not None}
            for call in tool_calls(timeline):
                sent = (turn.request for _, turn in call.requests)
                made = {(request.method, url_path(request.url)) for request in sent}
                self._requests[call.name.at(timeline.last) or ""] |= {pair for pair in made if pair[0] != "CONNECT"}

    def of_call(self, name: str, arguments: Json) -> Effect | None:
        """Return None for a call that only reads."""
        is_read_only, commands = self._annotation(name), _changing_commands(arguments)
        if is_read_only or _BOOKKEEPING.search(" ".join(words_of(name))):
            return None
        if commands:
            return Effect("its command shows that it changes something", commands)
        by_selector = next(filter(None, (_verdict_of(word) for word in _selectors(arguments))), None)
        if by_selector == "reads" or _runs_commands(arguments):
            return None  # it is a tool for many things, and this one changes nothing
        if is_read_only is False:
            return Effect("its MCP server says that it is not read-only")
        by_name = by_selector or _verdict_of(name)
        if requests := self._requests.get(name):
            methods = {method for method, path in requests if _changes(method, path, by_name)}
            why = f"the tool sends {' and '.join(sorted(methods))} requests, so it probably changes something"
            return Effect(why) if methods else None
        return Effect("the tool's name suggests that it changes something") if by_name == "changes" else None

    def _annotation(self, name: str) -> bool | None:
        """Clients put the server's name before the tool's, as in `mcp__shop__refund`."""
        if name in self._read_only:
            return self._read_only[name]
        fitting = [listed for listed in self._read_only if re.search(rf"[\W_]{re.escape(listed)}\Z", name)]
        return self._read_only[max(fitting, key=len)] if fitting else None


def request_changes_something(turn: Turn) -> bool:
    """Judge a plain HTTP request that no tool made."""
    return _changes(turn.request.method, url_path(turn.request.url), None)


def has_a_verb(name: str) -> bool:
    """Tell whether a name says what something does, as a tool's name would."""
    return _verdict_of(name) is not None


def _changes(method: str, path: str, by_name: _Verdict) -> bool:
    if method != "POST":
        return method in _CHANGING_METHODS
    return (by_name or _verdict_of(path.rstrip("/").rpartition("/")[2])) != "reads"


def _verdict_of(name: str) -> _Verdict:
    for word in words_of(name.rpartition("__")[2]):
        if word in _READING:
            return "reads"
        if word in _CHANGING:
            return "changes"
    return None


def _selectors(arguments: Json) -> list[str]:
    """Return the single words, such as `view` or `str_replace`, that pick what a tool is to do."""
    values = (as_text(as_object(arguments).get(key)) for key in _SELECTORS)
    return [value for value in values if value.isidentifier()]


def _shell_commands(arguments: Json) -> list[str]:
    values = (as_object(arguments).get(key) for key in _SHELL_KEYS)
    lines = [
        "\n".join([" ".join(map(as_text, as_list(value))), *map(as_text, as_list(value) or [value])])
        for value in values
    ]
    return [line.strip() for line in lines if " " in line.strip()]


def _runs_commands(arguments: Json) -> bool:
    statements = (as_text(as_object(arguments).get(key)).lstrip().lower() for key in _SQL_KEYS)
    return bool(_shell_commands(arguments)) or any(statement.startswith("select ") for statement in statements)


def _changing_commands(arguments: Json) -> tuple[str, ...]:
    found = [command for line in _shell_commands(arguments) for command in _SHELL.findall(line)]
    found += [command for key in _SQL_KEYS for command in _SQL.findall(as_text(as_object(arguments).get(key)))]
    return tuple(dict.fromkeys(" ".join(command.lower().split()) for command in found))
