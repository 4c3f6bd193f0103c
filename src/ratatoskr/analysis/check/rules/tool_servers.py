"""Check a call to a tool's server against the tools that the server listed."""

from collections.abc import Iterator

from ratatoskr.analysis.check.rules.demands import SCHEMA_MISMATCH, UNKNOWN_TOOL, not_among
from ratatoskr.analysis.check.schemas import Schema
from ratatoskr.analysis.check.suspects import Attempt, RequestRule, Suspect
from ratatoskr.dialects.facts import Severity, Tool
from ratatoskr.timeline.timeline import Timeline


class ListedTools(RequestRule):
    def __init__(self) -> None:
        self._tools: dict[str, dict[str, Tool]] = {}  # by URL and name
        self._listings = 0  # how many were taken

    def suspects(self, attempt: Attempt) -> Iterator[Suspect]:
        """Servers coerce arguments and may have tools that they do not list, so only a failed call is looked into."""
        request = attempt.request
        if request.held_by != "none" or not request.digests or not attempt.has_failed:
            return
        self._take_listings(attempt.timeline, request.position)
        tools, call = self._tools.get(request.url), request.element(0)
        if not tools or call.kind != "call":
            return
        severity: Severity | None = None if attempt.turn.first_stream.failed else "warning"
        if call.name not in tools:
            evidence = not_among(call.name, tools)
            yield Suspect(UNKNOWN_TOOL, evidence, attempt.blame(0), "", severity, False, ("tools",), (call.name,))
        elif fault := Schema(tools[call.name].schema).mismatch({} if call.value is None else call.value):
            evidence = f"{call.name}: {fault}"
            yield Suspect(SCHEMA_MISMATCH, evidence, attempt.blame(0), "", severity, False, ("arguments", "type"))

    def _take_listings(self, timeline: Timeline, position: int) -> None:
        for at, tools in timeline.inventory.upto(position)[self._listings :]:
            self._listings += 1
            if stream := timeline.stream_at(at):
                self._tools.setdefault(stream.request.url, {}).update((tool.name, tool) for tool in tools)
