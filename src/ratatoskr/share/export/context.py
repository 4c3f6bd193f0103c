"""A turn's context as a table for a terminal."""

from collections.abc import Iterator

from ratatoskr.core import units
from ratatoskr.core.printing import Terminal
from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.context import ElementView, context_view, describe_cache, describe_context, label_of
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_COLOURS = {"new": "green", "changed": "yellow", "moved": "yellow", "doubled": "yellow", "dropped": "red"}
_KEPT_SHOWN = 6  # at either end of a stretch of kept elements


def context_table(timeline: Timeline, turn: Turn, out: Terminal, *, in_full: bool) -> Iterator[str]:
    view = context_view(timeline, turn)
    yield out.paint(safe_line(" · ".join([f"turn {view.turn}", *describe_context(turn)])), bold=True)
    dropped: dict[int, list[ElementView]] = {}
    for change, element in zip(turn.request.dropped(), view.dropped, strict=True):
        dropped.setdefault(change.index, []).append(element)
    marks = [0, len(view.elements), view.shared_prefix or 0, *dropped, *turn.request.states()]
    near = {index for mark in marks for index in range(mark - _KEPT_SHOWN, mark + _KEPT_SHOWN)}
    rows: list[list[str]] = [["state", "pointer", "part", "size", "from", "starts with"]]
    for index, each in enumerate([*view.elements, None]):
        if index == view.shared_prefix:
            rows.append(["", out.paint(f"── {describe_cache(turn, timeline.last)} ──", "cyan")])
        rows += [_cells(element, out) for element in dropped.get(index, ())]
        if each and (in_full or index in near):
            rows.append(_cells(each, out))
        elif each and index - 1 in near:
            rows.append(["", out.paint("… more that were kept; --all lists them", dim=True)])
    yield from out.table(rows, "<<<><<")


def _cells(each: ElementView, out: Terminal) -> list[str]:
    origin = f"turn {each.origin.turn}" + ("" if each.origin.event is None else f", event {each.origin.event}")
    return [
        out.paint(each.state, _COLOURS.get(each.state), dim=each.state == "kept"),
        safe_line(each.pointer, 40),
        safe_line(label_of(each), 28),
        units.size(each.bytes),
        origin,
        safe_line(" ".join(each.preview.split()), max(out.width - 84, 16)),
    ]
