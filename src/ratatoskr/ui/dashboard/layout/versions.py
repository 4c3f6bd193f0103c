"""Two versions of one text, side by side."""

from itertools import zip_longest

from ratatoskr.core import jsontext
from ratatoskr.core.jsondiff import common_prefix_length
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, label, width_of, with_role, wrap

_SIDE_BY_SIDE_FROM = 34


def side_by_side(before: str | None, after: str | None, width: int, indent: int = 2) -> list[Line]:
    """Each as a JSON string, so that white space shows, with what differs marked. A narrow pane stacks them."""
    texts = ["(not there)" if text is None else jsontext.dumps(text) for text in (before, after)]
    start = common_prefix_length(*texts)
    same_end = min(common_prefix_length(*(text[::-1] for text in texts)), min(map(len, texts)) - start)
    is_wide = width >= _SIDE_BY_SIDE_FROM
    room = (width - indent - 3) // 2 if is_wide else width - indent
    sides = []
    for title, text, role in zip(("was", "sent"), texts, ("good", "error"), strict=True):
        marked = with_role(
            [label(text)], start, len(text) - same_end, role if None in (before, after) else f"bold {role}"
        )
        sides.append([[Fragment(title, "muted")], *(list(line.fragments) for line in wrap(marked, room))])
    margin = Fragment(" " * indent)
    if not is_wide:
        return [Line([margin, *row]) for side in sides for row in side]
    return [
        Line([margin, *left, Fragment(" " * (room - width_of(left))), Fragment(" │ ", "faint"), *right])
        for left, right in zip_longest(*sides, fillvalue=list[Fragment]())
    ]
