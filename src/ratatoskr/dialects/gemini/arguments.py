"""Build a call's arguments from Vertex AI's `partialArgs`, which stream values by JSON path."""

import re

from ratatoskr.core.jsontext import Json, JsonObject, as_text
from ratatoskr.core.limits import MAX_JSON_DEPTH

_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})\]|\[['"](.*?)['"]\]""")


def add_partial(arguments: JsonObject, partial: JsonObject) -> None:
    """A string goes on from the one already at its path. A path that cannot be followed is skipped."""
    found = _STEP.findall(as_text(partial.get("jsonPath")))
    steps: list[str | int] = [int(index) if index else name or quoted for name, index, quoted in found]
    if not 0 < len(steps) < MAX_JSON_DEPTH:
        return
    holder: Json = arguments
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        if isinstance(holder, dict) and isinstance(step, str):
            holder.setdefault(step, None)
        elif isinstance(holder, list) and isinstance(step, int) and step <= len(holder):
            holder += [None] * (step == len(holder))
        else:
            return
        holder, parent = holder[step], holder
        if following is None and "stringValue" in partial:
            parent[step] = as_text(holder) + as_text(partial["stringValue"])
        elif following is None:
            parent[step] = partial.get("numberValue", partial.get("boolValue"))
        elif holder is None:
            holder = parent[step] = [] if isinstance(following, int) else {}
