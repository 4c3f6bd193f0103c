"""Find a setting that has no effect: this server does not read it, or it is left out halfway through a tool loop."""

from collections.abc import Iterator

from ratatoskr.analysis.check.findings import Blame, versions_of
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.core import jsontext
from ratatoskr.core.pointer import lookup
from ratatoskr.dialects.demands import CONTEXT_SIZE_NAMES, Demand, Demands
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.dialects.hosts import vendor_serving
from ratatoskr.timeline.request import Origin
from ratatoskr.timeline.turn import Turn, TurnView

SETTING_IGNORED = FindingKind(
    code="setting-ignored",
    group="contract",
    severity="note",
    title="this server ignores a setting of the request",
    explanation="""
        This server is known not to read the setting where the request puts it. It reports no error, and uses its
        default.

        It is a warning for the size of the context, because a default that is too small cuts long prompts.
    """,
    example="""
        request POST /api/chat
          model: qwen3
          stream: false
          num_ctx: 32768    <-- Ollama reads this only inside "options"
          options: {}
          user: When is high tide?
        reply {"model": "qwen3", "created_at": "2026-01-01T00:00:00Z", "done": true, "done_reason": "stop",
            "message": {"role": "assistant", "content": "At noon."}}
    """,
    cause="The setting belongs to another API or another place in the request, and the server silently drops it.",
    advice="Use the name and place that this API has for the setting, or switch to the API that supports it.",
    persists=True,
)
SETTING_LOST = FindingKind(
    code="setting-lost",
    group="history",
    severity="note",
    title="a setting is dropped after a tool call",
    explanation="""
        One request set a response format, an output limit, a context size or stop sequences, and the next one, which
        sends a tool's result, does not. The model's final answer is then written without that setting.

        It is a warning if the answer is then not JSON, or is cut short.
    """,
    example="""
        request
          tools: tide
          response_format: {"type": "json_object"}
          user: When is high tide?
        reply
          call c1: tide {}
        request    <-- response_format is gone
          tools: tide
          (the conversation so far)
          result c1: 12:00
        reply
          assistant: At noon.
    """,
    cause="The request that sends the tool's result is built by other code, which is not given the original settings.",
    advice="Pass the same settings to every request of a tool loop.",
    persists=True,
)


class IgnoredSettings(RunRule):
    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        request = turn.request
        if not request.is_parsed or view.status != "done":
            return
        vendor = vendor_serving(request.url, request.dialect.name)
        if vendor is None:
            return
        fresh = request.changed_parameters if turn.continues else request.parameter_hashes
        for pointer in vendor.ignored_settings.get(request.dialect.name, ()):
            if pointer.split("/")[1] in fresh and (value := lookup(request.parsed.parameters, pointer)) is not None:
                is_context_size = pointer.rpartition("/")[2] in CONTEXT_SIZE_NAMES
                self.findings.add(
                    SETTING_IGNORED,
                    f"{pointer} is {jsontext.dumps(value)[:80]}, but {vendor.name} does not read it at this route",
                    turn.position,
                    known=position,
                    severity="warning" if is_context_size else None,
                    blame=Blame(pointer),
                )


class LostSettings(RunRule):
    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        request, parent = turn.request, turn.continues
        if not (parent and request.changed_parameters) or view.status != "done" or not _is_same_loop(turn, parent):
            return
        for demand, has_done_harm in _lost(parent.request.demands, request.demands, view):
            before = jsontext.dumps(demand.value)
            self.findings.add(
                SETTING_LOST,
                f"turn {parent.number} set {demand.pointer}, and this request does not",
                turn.position,
                known=position,
                severity="warning" if has_done_harm else None,
                blame=Blame(demand.pointer, Origin(parent.number, parent.position), versions_of(before, None)),
            )


def _is_same_loop(turn: Turn, parent: Turn) -> bool:
    """Whether the same agent goes on with the results of its calls, and nothing else."""
    request = turn.request
    if request.model != parent.request.model or {message.role for message in request.new_messages} != {"tool"}:
        return False
    return not any(change.was and change.was.kind == "system" for change in request.changes)


def _lost(before: Demands, now: Demands, view: TurnView) -> Iterator[tuple[Demand, bool]]:
    """Each setting that is gone, and whether the reply shows it."""
    was_cut = finish_meaning(view.finish_reason).kind == "limit"
    is_prose = bool(view.text) and not view.tool_calls and jsontext.loads_or(view.text) is None
    for old, new, has_done_harm in (
        (before.json, now.json, is_prose),
        (before.limit, now.limit, was_cut),
        (before.context, now.context, was_cut),
        (before.stops, now.stops, False),
    ):
        if old and not new:
            yield old, has_done_harm
