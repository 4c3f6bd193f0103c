"""What was found, as a table for a person and as changes to the profile's text."""

import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import tomlkit
from msgspec import Struct
from tomlkit.items import AoT

from ratatoskr.analysis.inference.drafting import as_toml
from ratatoskr.core import units
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import lookup
from ratatoskr.core.printing import Terminal, columns
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.profiles.schema import Profile

_COLOURS = {"ok": "green", "mismatch": "red", "unproved": "yellow"}
_LONGEST_TEXT = 300


class Judgement(Struct):
    """One check. `changes` maps a dotted key of the profile to the value that would match, or to None to drop it."""

    name: str
    verdict: Literal["ok", "mismatch", "unproved"]
    seen: str
    details: list[str] = []
    changes: dict[str, Json] = {}


def table(profile: Profile, rows: Sequence[Judgement], out: Terminal) -> Iterator[str]:
    cells, document = [], tomllib.loads(profile.source)
    for row in rows:
        verdict = out.paint(f"{row.verdict:8}", _COLOURS[row.verdict], bold=row.verdict == "mismatch")
        cells.append([verdict, safe_line(row.name, 24), safe_line(row.seen, _LONGEST_TEXT)])
        cells += [["", "", safe_line(detail, _LONGEST_TEXT)] for detail in row.details]
        for key, value in row.changes.items():
            section, _, name = key.rpartition(".")
            place = f"add under [{section}]" if section else "add at the top"
            old = lookup(document, "/" + key.replace(".", "/"))
            if old is not None and not _is_another_rule(old, value):
                place = f"line {profile.line_of(key)}"
            change = f"delete {name}" if value is None else f"{name} = {as_toml(value)}"
            cells.append(["", "", out.paint(safe_line(f"{place}: {change}"), "cyan")])
    yield from columns(cells, "<<<")
    counts = Counter(row.verdict for row in rows)
    mismatches = units.counted(counts["mismatch"], "mismatch", "mismatches")
    yield f"\n{counts['ok']} ok, {mismatches}, {counts['unproved']} unproved"


def changed(source: str, rows: Sequence[Judgement]) -> str:
    """Make the rows' changes in the profile's text, and leave its other lines as they were."""
    document = tomlkit.parse(source)
    for key, value in (change for row in rows for change in row.changes.items()):
        *sections, name = key.split(".")
        parent: Json = document
        for section in sections:
            parent = parent.setdefault(section, {})
        if value is None:
            del parent[name]
            continue
        if _is_another_rule(parent.get(name), value):
            parent[name].append(value if isinstance(parent[name], AoT) else tomlkit.value(as_toml(value)))
            continue
        parent[name] = item = tomlkit.value(as_toml(value))
        item.trivia.comment = item.trivia.comment_ws = ""  # it was about the old value
    return document.as_string()


def _is_another_rule(old: Json, new: Json) -> bool:
    return isinstance(old, list) and isinstance(new, dict)
