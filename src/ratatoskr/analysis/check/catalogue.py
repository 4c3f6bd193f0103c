"""Find the rules and the kinds of finding in the folder `rules`."""

from difflib import get_close_matches
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from ratatoskr.analysis.check import rules
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.core.errors import RatatoskrError

_Rule = TypeVar("_Rule")


@cache
def rules_of(base: type[_Rule]) -> list[type[_Rule]]:
    """The direct subclasses of `base` in the folder, in the order in which they run."""
    modules = {module.__name__ for module in _modules()}
    found = [rule for rule in base.__subclasses__() if rule.__module__ in modules]
    return sorted(found, key=_place_in_order)


def _place_in_order(rule: type) -> tuple[int, str]:
    name = rule.__name__
    return rules.ORDER.index(name) if name in rules.ORDER else len(rules.ORDER), name


@cache
def catalogue() -> dict[str, FindingKind]:
    """Every kind of finding, by code."""
    kinds = [value for module in _modules() for value in vars(module).values() if isinstance(value, FindingKind)]
    by_code = {kind.code: kind for kind in kinds}
    assert all(by_code[kind.code] is kind for kind in kinds), "two kinds of finding share a code"
    return by_code


def kind_of(code: str) -> FindingKind:
    """A dialect from another package may report a code of its own, which is a plain warning."""
    if kind := catalogue().get(code):
        return kind
    return FindingKind(
        code=code,
        group="",
        severity="warning",
        title="the dialect reports a fault",
        explanation="",
        example="",
        cause="",
        advice="",
    )


def require_known(code: str, option: str) -> str:
    """A code that a person gave for `option`, or an error that suggests the one they meant."""
    if code not in catalogue():
        raise RatatoskrError(f"{option}: there is no code {code!r}; {_hint_for(code)}")
    return code


def _hint_for(typed: str) -> str:
    """Suggest the codes that have this word in them, or else the one that is spelt most like it."""
    word = typed.lower().rpartition("[")[2].strip("]: ")  # it may be pasted as "warning[stall]:"
    with_the_word = sorted(code for code in catalogue() if word in code.split("-"))
    match with_the_word or get_close_matches(word, catalogue(), 1):
        case [only]:
            return f"did you mean {only}?"
        case [*others, last]:
            return f"did you mean {', '.join(others)} or {last}?"
    return "a finding's code is shown in brackets, as in warning[stall]"


def _modules() -> list[ModuleType]:
    paths = sorted(path for folder in rules.__path__ for path in Path(folder).glob("[a-z]*.py"))
    return [import_module(f"{rules.__name__}.{path.stem}") for path in paths]
