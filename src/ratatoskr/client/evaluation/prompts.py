"""The prompts of `eval`, and how an answer is scored against a prompt's reference.

The score is the word error rate, after normalising case, punctuation and English numbers.
"""

import hashlib
import re
import unicodedata
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.settings import Mistake, parse_toml, typed
from ratatoskr.core.textfile import read_text

_SMALL_NAMES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS_NAMES = "twenty thirty forty fifty sixty seventy eighty ninety"
_SMALL = {name: value for value, name in enumerate(_SMALL_NAMES.split())}
_BELOW_A_HUNDRED = _SMALL | {name: 10 * value for value, name in enumerate(_TENS_NAMES.split(), 2)}
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
_WRITTEN_UNSPACED = "\u3040-\u30ff\u4e00-\u9fff"  # kana and Han, where each character counts as a word
_NUMBER = r"(?:(?<![\w-])-)?(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?"
_TOKEN = re.compile(rf"({_NUMBER})|([{_WRITTEN_UNSPACED}])|(.)", re.DOTALL)
_BREAK = "."  # stands for any punctuation, which ends a spoken number


class Prompt(Struct, forbid_unknown_fields=True):
    text: Annotated[str, Meta(min_length=1)]
    name: str = ""
    reference: str | None = None


class PromptSet(Struct, forbid_unknown_fields=True):
    version: Literal[1]
    prompts: Annotated[list[Prompt], Meta(min_length=1)] = msgspec.field(name="prompt")
    description: str = ""

    @property
    def digest(self) -> str:
        """A hash of the prompts. Two reports can be compared if theirs are equal."""
        return hashlib.sha256(msgspec.json.encode(self.prompts)).hexdigest()[:16]


def load_prompts(name: str) -> PromptSet:
    """Load a file, or else a set that ships with the package."""
    shipped = {path.stem: path for path in Path(__file__).with_name("prompt_sets").iterdir()}
    path = Path(name) if Path(name).is_file() or name not in shipped else shipped[name]
    if not path.exists():
        raise RatatoskrError(f"there is no prompt set {name}: give a TOML file, or {' or '.join(shipped)}")
    try:
        found = typed({"version": 1} | parse_toml(read_text(path), name, expected="a prompt set"), PromptSet)
    except Mistake as error:
        raise RatatoskrError(f"{name} is not a prompt set: {error}") from None
    for number, prompt in enumerate(found.prompts):
        prompt.name = prompt.name or f"prompt {number}"
        if prompt.reference is not None and not words(prompt.reference):
            raise RatatoskrError(
                f"{name}: the reference of {prompt.name!r} has no words to compare an answer with; "
                "write the expected answer there, or remove it"
            )
    (commonest, count), *_ = Counter(prompt.name for prompt in found.prompts).most_common(1)
    if count > 1:
        raise RatatoskrError(f"{name}: {count} prompts are named {commonest!r}; give each a name of its own")
    return found


def word_errors(reference: str, answer: str) -> tuple[int, int]:
    """Count the fewest edits of a word that turn one text into the other. Also return the reference's length."""
    wanted = words(reference)
    costs = list(range(len(wanted) + 1))
    for count, word in enumerate(words(answer), 1):
        previous, costs = costs, [count]
        for at, expected in enumerate(wanted):
            costs.append(min(previous[at] + (word != expected), previous[at + 1] + 1, costs[at] + 1))
    return costs[-1], len(wanted)


def words(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text).casefold().replace("%", " percent ").replace("−", "-")
    tokens = "".join(map(_spaced, _TOKEN.finditer(text))).split()
    found, at = [], 0
    while at < len(tokens):
        number, end = _spoken_number(tokens, at)
        if end > at or tokens[at] != _BREAK:
            found.append(number if end > at else tokens[at])
        at = max(end, at + 1)
    return found


def _spaced(token: re.Match[str]) -> str:
    number, ideograph, character = token.groups()
    if number:
        return f" {_plain(number.replace(',', ''))} "
    if ideograph:
        return f" {ideograph} "
    if character in "'’":
        return ""
    if unicodedata.category(character)[0] in "LMN":
        return character
    return " " if character in " -" else f" {_BREAK} "


def _plain(number: str) -> str:
    digits = f"{Decimal(number):f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def _spoken_number(tokens: list[str], start: int) -> tuple[str, int]:
    """Return the number that is spelt out at `start` as digits, and its end. `one two` is two numbers."""
    whole, end = _spoken_integer(tokens, start)
    fraction = _spoken_fraction(tokens, end) if end > start else ""
    if fraction:
        end += 1 + len(fraction)
    return _plain(f"{whole}.{fraction or 0}"), end


def _spoken_integer(tokens: list[str], start: int) -> tuple[int, int]:
    """Read words such as `two thousand and five`. `group` is the part since the last scale word, here `five`."""
    if tokens[start] == "zero":
        return 0, start + 1
    total, group, room, at = 0, 0, 100, start  # the next word must be worth less than `room`
    if tokens[start] == "a" and _word_at(tokens, start + 1) in ("hundred", *_SCALES):
        group, at = 1, start + 1
    while word := _word_at(tokens, at):
        value = _BELOW_A_HUNDRED.get(word, 0)
        is_after_a_scale = at > start and room == 100
        if 0 < value < room:
            group, room = group + value, 10 if value >= 20 else 0
        elif word == "hundred" and 0 < group < 100:
            group, room = group * 100, 100
        elif word in _SCALES and group:
            total, group, room = total + group * _SCALES[word], 0, 100
        elif not (word == "and" and is_after_a_scale and _BELOW_A_HUNDRED.get(_word_at(tokens, at + 1))):
            break
        at += 1
    return total + group, at


def _spoken_fraction(tokens: list[str], at: int) -> str:
    """Read `point one four` as the digits `14`."""
    digits = ""
    if _word_at(tokens, at) == "point":
        while (digit := _SMALL.get(_word_at(tokens, at + 1 + len(digits)), 10)) < 10:
            digits += str(digit)
    return digits


def _word_at(tokens: list[str], at: int) -> str:
    return tokens[at] if at < len(tokens) else ""
