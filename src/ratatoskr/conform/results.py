"""What was found, as a table for a person and as changes to the profile's text."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from ratatoskr import jsontext, units
from ratatoskr.dialects.pointers import lookup
from ratatoskr.jsontext import Json
from ratatoskr.printing import Terminal
from ratatoskr.profiles.schema import Profile, line_of
from ratatoskr.safetext import safe_line

_COLOURS = {"ok": "green", "mismatch": "red", "unproved": "yellow"}
_LONGEST_VALUE = 40  # lines
_LONGEST_TEXT = 300


class Judgement(Struct):
    """One check. `changes` maps a dotted key of the profile to the value that would match the server."""

    name: str
    verdict: Literal["ok", "mismatch", "unproved"]
    seen: str
    details: list[str] = []
    changes: dict[str, Json] = {}


def table(profile: Profile, rows: Sequence[Judgement], out: Terminal) -> Iterator[str]:
    width = min(max(len(row.name) for row in rows), 24)
    indent = " " * (width + 12)
    for row in rows:
        verdict = out.paint(row.verdict.ljust(8), _COLOURS[row.verdict], bold=row.verdict == "mismatch")
        yield f"{verdict}  {safe_line(row.name, 24).ljust(width)}  {safe_line(row.seen, _LONGEST_TEXT)}"
        for detail in row.details:
            yield indent + safe_line(detail, _LONGEST_TEXT)
        for key, value in row.changes.items():
            number, is_set = line_of(profile.source, key), _value_at(profile.source, key) is not None
            section, _, name = key.rpartition(".")
            place = f"line {number}" if is_set else f"add under [{section}]" if section else "add at the top"
            yield indent + out.paint(safe_line(f"{place}: {name} = {_toml(value)}"), "cyan")
    counts = Counter(row.verdict for row in rows)
    mismatches = units.counted(counts["mismatch"], "mismatch", "mismatches")
    yield f"\n{counts['ok']} ok, {mismatches}, {counts['unproved']} unproved"


def changed(source: str, rows: Sequence[Judgement]) -> tuple[str, list[str]]:
    """The profile's text with the changes made and its comments kept, and the keys that need changing by hand."""
    left = []
    for row in rows:
        for key, value in row.changes.items():
            edited = next((text for text in _edits(source, key, value) if _value_at(text, key) == value), None)
            source = edited or source
            left += [] if edited else [key]
    return source, left


def _edits(source: str, key: str, value: Json) -> Iterator[str]:
    """Ways to set a key, of which the first that parses to the value is right."""
    lines, number = source.split("\n"), line_of(source, key)
    section, _, name = key.rpartition(".")
    setting = f"{name} = {_toml(value)}"
    line = lines[number - 1].strip() if number else ""
    if number and re.match(rf"{re.escape(name)}\s*=", line):
        for end in range(number, number + _LONGEST_VALUE):
            yield "\n".join([*lines[: number - 1], setting, *lines[end:]])
    elif number and line.startswith(f"[{key}]"):  # a table of its own, which becomes an inline one
        end = next((at for at in range(number, len(lines)) if lines[at].startswith("[")), len(lines))
        yield from _edits("\n".join([*lines[: number - 1], *lines[end:]]), key, value)
    elif number and line.startswith(f"[{section}]"):
        yield "\n".join([*lines[:number], setting, *lines[number:]])
    else:
        yield f"{source.rstrip()}\n\n[{section}]\n{setting}\n" if section else f"{setting}\n{source}"


def _value_at(source: str, key: str) -> Json:
    with suppress(tomllib.TOMLDecodeError):
        return lookup(tomllib.loads(source), "/" + key.replace(".", "/"))
    return None


def _toml(value: Json) -> str:
    if isinstance(value, dict):
        keys = [key if re.fullmatch(r"[\w-]+", key, re.ASCII) else _toml(key) for key in value]
        pairs = ", ".join(f"{key} = {_toml(inner)}" for key, inner in zip(keys, value.values(), strict=True))
        return f"{{ {pairs} }}" if pairs else "{}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else jsontext.dumps(value)
