"""Find credentials in the column of a table whose heading names them, as in a CSV file or the output of `psql`."""

import re
from collections.abc import Iterator

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.found import Credential, Form

_LONGEST_LINE = 2000
# It turns away most source code, which saves time.
_REST_OF_THE_HEADINGS = re.compile(r'[A-Za-z_]*+"? *+(?:[,;][\w"][\w ",;#-]*+|[|│\t][\w "|│\t#-]*+)?\r?\n')
_BORDER = re.compile(r"[,;|│\t]")
_HEADING = re.compile(r' *"?(?:[A-Za-z_#][\w -]{0,60})?"? *\r?')
_ROW = re.compile(rf"\n([^\n]{{1,{_LONGEST_LINE}}}+)(?![^\n])")
_RULE = re.compile(r"[-+=|:│─┼├┤\s]+")  # the line below the headings
_CELL = re.compile(r'\s*["`]?([^\s"`]{6,})["`]?\s*')
_AS_A_PERSON_TYPES = re.compile(r"(?=.*[A-Za-z])(?=.*[\d!@#$%^*+?])[^(\[{]+")


def in_table(text: str, hint: int) -> tuple[list[Credential], int]:
    """The credentials below the heading that holds the hint at `hint`, and how far `text` was read for them."""
    if not _REST_OF_THE_HEADINGS.match(text, hint, hint + _LONGEST_LINE):
        return [], hint
    start, end = text.rfind("\n", max(hint - _LONGEST_LINE, 0), hint) + 1, text.index("\n", hint)
    if end - start > _LONGEST_LINE or not (borders := _BORDER.findall(text, start, end)):
        return [], end
    border = borders[-1]
    headings = text[start:end].split(border)
    if not _are_headings(headings, border):
        return [], end
    named = enumerate(heading.strip(' "\r') for heading in headings)
    columns = {number: name for number, name in named if _HEADING.fullmatch(name) and names.is_secret_name(name)}
    found: list[Credential] = []
    while columns and (row := _ROW.match(text, end)):
        if row[1].count(border) != len(headings) - 1 and not _RULE.fullmatch(row[1]):
            break
        found += _in_row(row[1].split(border), row.start(1), columns)
        end = row.end()
    return found, end


def _are_headings(cells: list[str], border: str) -> bool:
    """In source code, a list has a space after each comma or ends with one. The first cell may hold a margin."""
    if border in ",;" and any(not cell.strip() or cell.startswith(" ") for cell in cells[1:]):
        return False
    return all(_HEADING.fullmatch(cell) for cell in cells[1:])


def _in_row(cells: list[str], at: int, columns: dict[int, str]) -> Iterator[Credential]:
    for number, cell in enumerate(cells):
        if number in columns and (value := _CELL.fullmatch(cell)) and _is_secret(columns[number], value[1]):
            form = Form.PASSWORD if names.is_password_name(columns[number]) else Form.NAMED
            yield Credential(at + value.start(1), at + value.end(1), value[1], form)
        at += len(cell) + 1


def _is_secret(heading: str, value: str) -> bool:
    if names.is_something_else(value) or names.is_sample(value) or not names.is_secret_field(heading, value):
        return False
    if names.is_generated(value) or names.looks_random(value):
        return True
    is_made_up = names.is_stock(value) or names.is_template(value) or names.speaks_of_a_password(value)
    return names.is_password_name(heading) and not is_made_up and bool(_AS_A_PERSON_TYPES.fullmatch(value))
