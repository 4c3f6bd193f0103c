"""Find the strings and numbers of one piece of data in another, such as a call's arguments in a URL."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Self
from urllib.parse import parse_qsl, unquote

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.core.limits import MIB
from ratatoskr.core.pointer import leaves
from ratatoskr.timeline.chooser import url_path

MOST_BYTES = MIB  # of a body that is searched
_MOST_VALUES = 256
_LONGEST_VALUE = 4096
_NEEDS_NO_EDGES = 12  # a value this long is not a part of another word by chance
_FORM = re.compile(r"[\w.%\[\]-]+=\S*")


class Values:
    """The strings and numbers in some data, in lower case. Text that is JSON or a form is read as such."""

    def __init__(self, data: Iterable[Json]) -> None:
        found = (value for item in data for _, value in leaves(_unpacked(item)))
        texts = (_text(value) for value in found if value is not None and not isinstance(value, bool))
        self._values = frozenset(islice(filter(None, texts), _MOST_VALUES))
        self._text = "\n".join(self._values)

    @classmethod
    def of_request(cls, url: str, body: bytes, *more: Json) -> Self:
        steps = [unquote(step) for step in url_path(url).split("/")]
        query = [value for _, value in parse_qsl(url.partition("?")[2])]
        return cls([*more, steps, query, body[:MOST_BYTES].decode("utf-8", "replace")])

    def found_in(self, other: "Values") -> set[str]:
        """Return those of these values that `other` has, whole or as words of a longer text."""
        return {value for value in self._values if other._has(value)}

    def _has(self, value: str) -> bool:
        if value in self._values:
            return True
        if value not in self._text:
            return False
        if len(value) >= _NEEDS_NO_EDGES:
            return True
        could_be_any_word = len(value) < 3 and not value.isdigit()
        return not could_be_any_word and bool(re.search(rf"(?<![\w.-]){re.escape(value)}(?![\w-]|\.\d)", self._text))


def size_of(values: Iterable[str]) -> int:
    """Weigh some evidence. A longer value is less likely to be there by chance."""
    return sum(map(len, values))


def _unpacked(item: Json) -> Json:
    if not isinstance(item, str):
        return list(item) if isinstance(item, tuple) else item
    if _FORM.fullmatch(item):
        return [value for _, value in parse_qsl(item)]
    return jsontext.loads_or(item, item) if item.lstrip().startswith(("{", "[", '"')) else item


def _text(value: Json) -> str:
    is_whole = isinstance(value, float) and value.is_integer()  # another language may write 2.0 as 2
    return str(int(value) if is_whole else value)[:_LONGEST_VALUE].strip().casefold()
