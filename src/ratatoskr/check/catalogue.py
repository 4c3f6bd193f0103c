"""What each code means. The words are in catalogue.toml."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Literal

import msgspec
from msgspec import Struct

from ratatoskr.dialects.facts import Severity


class Reason(Struct, frozen=True, forbid_unknown_fields=True):
    cause: str
    advice: str


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    group: Literal["transport", "framing", "resume", "grammar", "content", "timing", "recording"]
    severity: Severity
    title: str
    cause: str
    advice: str
    mark: str = ""  # a pattern for the bytes to underline: its last group, or else all of it
    when: dict[str, Reason] = {}  # a sharper cause, for a case that the evidence can tell apart


@cache
def catalogue() -> dict[str, Rule]:
    source = files("ratatoskr.check").joinpath("catalogue.toml").read_text("utf-8")
    return msgspec.convert(tomllib.loads(source), dict[str, Rule])
