"""Read Harbor's Agent Trajectory Interchange Format (ATIF).

A step of the agent's is a reply, with what was observed after it. An observation may name a sub-agent's trajectory,
which is inside this one or in a file beside it.
"""

import glob
from collections.abc import Iterable
from pathlib import PurePosixPath

from ratatoskr.core.jsontext import JsonObject, as_object, as_text
from ratatoskr.core.pointer import lookup
from ratatoskr.dialects.elements import Element
from ratatoskr.dialects.fields import objects
from ratatoskr.dialects.logs.conversation import Conversation, Log, model_thinks, time_of, usage_of
from ratatoskr.dialects.logs.messages import tools_in
from ratatoskr.dialects.requests import content_elements, result_element, system_text, user_text

_DEEPEST = 32  # sub-agents within sub-agents


def recognises(value: JsonObject) -> bool:
    has_steps = any("step_id" in step and "source" in step for step in objects(value.get("steps"))[:1])
    return has_steps or as_text(value.get("schema_version")).startswith("ATIF")


def read(trajectories: Iterable[JsonObject], log: Log) -> None:
    reader = _Reader(log)
    for trajectory in trajectories:
        reader.read(trajectory, "", depth=0)


class _Reader:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._files: set[str] = set()  # that were read already

    def read(self, trajectory: JsonObject, called_by: str, *, depth: int) -> None:
        conversation, agent = self._log.conversation(called_by), as_object(trajectory.get("agent"))
        conversation.instruct(tools_in(agent.get("tool_definitions")))
        embedded = {as_text(one.get("trajectory_id")): one for one in objects(trajectory.get("subagent_trajectories"))}
        for step in objects(trajectory.get("steps")):
            _add_step(conversation, step, as_text(agent.get("model_name")))
            for result in _results(step) if depth < _DEEPEST else ():
                for reference in objects(result.get("subagent_trajectory_ref")):
                    found = embedded.pop(as_text(reference.get("trajectory_id")), None) or self._file(reference)
                    self.read(found, as_text(result.get("source_call_id")), depth=depth + 1)
        for unnamed in embedded.values():
            self.read(unnamed, "", depth=depth + 1)

    def _file(self, reference: JsonObject) -> JsonObject:
        """Only the path's last part is used, so that a stranger's trajectory can name no file elsewhere."""
        name = PurePosixPath(as_text(reference.get("trajectory_path"))).name
        if not name or name in self._files:
            return {}
        self._files.add(name)
        for _, values in self._log.find_files(glob.escape(name), ""):
            return next(filter(recognises, values), {})
        self._log.warnings.append(
            f"a sub-agent's trajectory, {name}, is not beside it and was left out; "
            "put that file in the same folder to include it"
        )
        return {}


def _results(step: JsonObject) -> list[JsonObject]:
    return objects(lookup(step, "/observation/results"))


def _call(call: JsonObject) -> Element:
    call_id, name = as_text(call.get("tool_call_id")), as_text(call.get("function_name"))
    return Element("", "call", "assistant", call.get("arguments"), call_id, name)


def _add_step(conversation: Conversation, step: JsonObject, model: str) -> None:
    time, message = time_of(step.get("timestamp")), step.get("message") or None
    calls = list(map(_call, objects(step.get("tool_calls"))))
    if step.get("source") != "agent":
        conversation.give(system_text(message) if step.get("source") == "system" else user_text(message), time)
    elif step.get("is_copied_context"):  # another trajectory's reply, which this agent was only shown
        conversation.give([*content_elements("", "assistant", message), *calls], time)
    else:
        reply, metrics = conversation.reply(time, model=as_text(step.get("model_name")) or model), step.get("metrics")
        reply.add([model_thinks(as_text(step.get("reasoning_content")))])
        reply.add([*content_elements("", "assistant", message), *calls])
        reply.usage = usage_of(
            input=lookup(metrics, "/prompt_tokens"),
            output=lookup(metrics, "/completion_tokens"),
            cached=lookup(metrics, "/cached_tokens"),
            cache_write=lookup(metrics, "/extra/cache_creation_input_tokens"),
            cost=lookup(metrics, "/cost_usd"),
        )
    _add_observation(conversation, calls, _results(step))


def _add_observation(conversation: Conversation, calls: list[Element], results: list[JsonObject]) -> None:
    """A result need not name its call, and a call need not have a result. A terminal's screen may answer several."""
    unanswered = {call.id: call for call in calls}
    for result in results:
        call_id = as_text(result.get("source_call_id")) or next(reversed(unanswered), "")
        if unanswered.pop(call_id, None):
            conversation.give([result_element("", call_id, result.get("content"))])
        else:
            conversation.give(user_text(result.get("content")))
    for call in unanswered.values():
        call.is_pending = True
