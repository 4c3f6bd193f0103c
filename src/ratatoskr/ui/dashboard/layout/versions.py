"""Draws two versions of a text: side by side where there is room, and otherwise as a word diff."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Literal

from ratatoskr.timeline.versions import NOTHING, Stretch, describe_cut
from ratatoskr.ui.dashboard.layout.document import LazyBlock
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, fitted, fragments_of, label, width_of, wrap

SIDE_BY_SIDE_FROM = 100  # columns
_DIVIDER = Fragment(" │ ", "faint")

Form = Literal["side by side", "word diff", "one version"]


def form_for(width: int) -> Form:
    return "side by side" if width >= SIDE_BY_SIDE_FROM else "word diff"


def versions_heading(before: str, after: str, form: Form, width: int) -> list[Line]:
    """Name the versions. In a word diff, the names also explain the brackets."""
    if form == "one version":
        return wrap([label(after, "heading")], width)
    if form == "word diff":
        return wrap([label(f"[-{before}-]", "removed"), Fragment(" "), label(f"{{+{after}+}}", "added")], width)
    room = _half_of(width)
    return [Line([Fragment(fitted(before, room), "heading"), _DIVIDER, Fragment(fitted(after, room), "heading")])]


def versions_block(
    lines: Sequence[Sequence[Stretch]],
    form: Form,
    width: int,
    *,
    has_marks: bool = True,
    open_cut: Callable[[], None] | None = None,
) -> LazyBlock:
    """Lay out the groups that `paired_lines` made. A click on a cut calls `open_cut`."""

    def lay_out(index: int) -> list[Line]:
        group = lines[index]
        if group[0].kind == "cut":
            return [Line([label(f"⋯ {describe_cut(group[0])} ⋯", "muted", width)], action=open_cut)]
        if form == "side by side":
            return _side_by_side(group, width, has_marks)
        return _wrapped(_word_diff(group) if form == "word diff" else _side(group, "after", "found"), width)

    return LazyBlock(len(lines), lay_out)


def _half_of(width: int) -> int:
    return max((width - len(_DIVIDER.text)) // 2, 1)


def _side_by_side(group: Sequence[Stretch], width: int, has_marks: bool) -> list[Line]:
    room = _half_of(width)
    left = _wrapped(_side(group, "before", "removed" if has_marks else ""), room)
    right = _wrapped(_side(group, "after", "added" if has_marks else ""), room)
    return [
        Line([*old.fragments, Fragment(" " * (room - width_of(old.fragments))), _DIVIDER, *new.fragments])
        if width_of(old.fragments) <= room
        else Line([*_without_last_space(old.fragments), _DIVIDER, *new.fragments])
        for old, new in zip_longest(left, right, fillvalue=Line())
    ]


def _without_last_space(fragments: Sequence[Fragment]) -> list[Fragment]:
    """A wrapped row may end with a space that lies just past its width."""
    *others, last = fragments
    return [*others, Fragment(last.text[:-1], last.role)]


def _side(group: Sequence[Stretch], side: Literal["before", "after"], role: str) -> list[Fragment]:
    fragments = []
    for stretch in group:
        text = stretch.before if side == "before" else stretch.after
        is_marked = stretch.kind == "changed" and role
        fragments.append(Fragment(text or NOTHING, role) if is_marked else Fragment(text))
    return fragments


def _word_diff(group: Sequence[Stretch]) -> list[Fragment]:
    fragments = []
    for kind, before, after in group:
        if kind == "same":
            fragments.append(Fragment(after))
            continue
        old, new = before.removesuffix("\n"), after.removesuffix("\n")  # the sign ↵ stays inside the brackets
        if old:
            fragments.append(Fragment(f"[-{old}-]", "removed"))
        if new:
            fragments.append(Fragment(f"{{+{new}+}}", "added"))
        if new != after:
            fragments.append(Fragment("\n"))
    return fragments


def _wrapped(fragments: Sequence[Fragment], width: int) -> list[Line]:
    """Sanitise and wrap fragments that may hold newlines."""
    rows: list[list[Fragment]] = [[]]
    for fragment in fragments:
        for index, part in enumerate(fragment.text.split("\n")):
            if index:
                rows.append([])
            rows[-1] += fragments_of(part, fragment.role)
    return [line for row in rows for line in wrap(row, width)]
