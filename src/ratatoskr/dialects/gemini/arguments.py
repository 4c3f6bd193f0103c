"""Build a call's arguments from Vertex AI's `partialArgs`, which stream values by JSON path."""

import re

from ratatoskr.core.jsontext import Json, JsonObject, as_text
from ratatoskr.core.limits import MAX_JSON_DEPTH

_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})\]|\[['"](.*?)['"]\]""")


def _steps_in(json_path: str) -> list[str | int]:
    return [int(index) if index else name or in_quotes for name, index, in_quotes in _STEP.findall(json_path)]


def add_partial(arguments: JsonObject, partial: JsonObject) -> None:
    """Add one of Vertex AI's `partialArgs`, which stream values by JSON path, to a call's arguments.

    A string goes on from the one already at its path. A path that cannot be followed is skipped.
    """
    steps = _steps_in(as_text(partial.get("jsonPath")))
    if not 0 < len(steps) < MAX_JSON_DEPTH:
        return
    holder: Json = arguments
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        if isinstance(holder, dict) and isinstance(step, str):
            holder.setdefault(step, None)
        elif isinstance(holder, list) and isinstance(step, int) and step <= len(holder):
            if step == len(holder):
                holder.append(None)
        else:
            return
        holder, parent = holder[step], holder
        if following is None and "stringValue" in partial:
            parent[step] = as_text(holder) + as_text(partial["stringValue"])
        elif following is None:
            parent[step] = partial.get("numberValue", partial.get("boolValue"))
        elif holder is None:
            holder = parent[step] = [] if isinstance(following, int) else {}
