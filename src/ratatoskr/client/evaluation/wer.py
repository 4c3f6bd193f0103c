"""Word error rate, after normalising case, punctuation and English numbers."""

import re
import unicodedata
from decimal import Decimal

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


def word_errors(reference: str, answer: str) -> tuple[int, int]:
    """The fewest substitutions, insertions and deletions that turn one into the other, and the reference's length."""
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
    """The digits of the number that is spelt out at `start`, and where it ends. `one two` is two numbers."""
    total, group, room, at = 0, 0, 100, start  # the next word must be worth less than `room`
    while at < len(tokens):
        word, following = tokens[at], tokens[at + 1] if at + 1 < len(tokens) else ""
        value = _BELOW_A_HUNDRED.get(word)
        if word == "a" and at == start and (following == "hundred" or following in _SCALES):
            value = 1
        if value is not None and value < room and (value or at == start):
            group, room = group + value, 10 if value >= 20 else 0
        elif word == "hundred" and 0 < group < 100:
            group, room = group * 100, 100
        elif word in _SCALES and group:
            total, group, room = total + group * _SCALES[word], 0, 100
        elif not (word == "and" and at > start and room == 100 and _BELOW_A_HUNDRED.get(following)):
            break
        at += 1
    fraction = ""
    if at > start and tokens[at : at + 1] == ["point"]:
        while at + 1 + len(fraction) < len(tokens) and (digit := _SMALL.get(tokens[at + 1 + len(fraction)], 10)) < 10:
            fraction += str(digit)
    return _plain(f"{total + group}.{fraction or 0}"), at + (len(fraction) + 1 if fraction else 0)
