"""Fill `{placeholders}`. Values go into parsed JSON and are quoted into URLs, so none can change a request's shape."""

import re
from collections.abc import Callable, Mapping
from typing import TypeAlias
from urllib.parse import quote

from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import Json, as_text
from ratatoskr.core.pointer import leaves

Values: TypeAlias = Mapping[str, Json]

PLACEHOLDER = re.compile(r"(?<!\{)\{([A-Za-z_]\w*)\}")
_PLACEHOLDER_OR_ESCAPE = re.compile(r"\{(\{[A-Za-z_]\w*\})\}|" + PLACEHOLDER.pattern)


class Unfilled(RatatoskrError):
    def __init__(self, name: str) -> None:
        super().__init__(f"there is no value for {{{name}}}")
        self.name = name


def names_in(template: Json) -> set[str]:
    return {name for _, text in leaves(template) for name in PLACEHOLDER.findall(as_text(text))}


def fill_text(template: str, values: Values, spell: Callable[[str], str] = str) -> str:
    def filled(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        if values.get(match[2]) is None:
            raise Unfilled(match[2])
        return spell(jsontext.display(values[match[2]]))

    return _PLACEHOLDER_OR_ESCAPE.sub(filled, template)


def fill_json(template: Json, values: Values) -> Json:
    """A string that is one placeholder becomes the value itself; its key is left out while there is no value."""
    if isinstance(template, dict):
        return {key: value for key, inner in template.items() if (value := fill_json(inner, values)) is not None}
    if isinstance(template, list):
        return [fill_json(inner, values) for inner in template]
    if not isinstance(template, str):
        return template
    whole = PLACEHOLDER.fullmatch(template)
    return values.get(whole[1]) if whole else fill_text(template, values)


def fill_target(template: str, values: Values) -> str:
    """Fill a path and query. A query parameter is left out while it has no value."""
    path, _, query = template.partition("?")
    pairs = [fill_text(pair, values, _quoted) for pair in query.split("&") if pair and _can_fill(pair, values)]
    return fill_text(path, values, _quoted) + (f"?{'&'.join(pairs)}" if pairs else "")


def fill_headers(templates: Mapping[str, str], values: Values) -> list[tuple[str, str]]:
    """A header is left out while it has no value."""
    return [(name, fill_text(text, values)) for name, text in templates.items() if _can_fill(text, values)]


def _can_fill(template: str, values: Values) -> bool:
    return all(values.get(name) is not None for name in names_in(template))


def _quoted(text: str) -> str:
    # A bare ".." would be resolved as a step up the path.
    return quote(text, safe="", errors="replace") if text.strip(".") else "%2E" * len(text)
