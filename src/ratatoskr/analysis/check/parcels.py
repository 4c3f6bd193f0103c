"""Compare what one side produced with what the next side received.

Theory of operation

Data changes hands many times in a run: from a server to a tool and on to the model, from a sub-agent to its parent,
through a gateway and back. Each hand-over has its own format, but the same things go wrong at all of them. So a rule
describes both ends as a `Parcel` of `Piece`s, and `losses` asks the same four questions of any pair:

    hidden    The producer failed, and nothing that arrived says so.
    emptied   A piece arrived with nothing in it.
    lost      A piece did not arrive.
    changed   A piece arrived damaged: cut, doubled, escaped again, wrongly decoded, or an image as text.

Whoever passes data on may also wrap it, translate it or rewrite it on purpose. So a piece has arrived if its letters
are anywhere in what was received, and a text that was replaced by quite another is taken to be meant.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Literal

from msgspec import Struct

from ratatoskr.analysis.check.damage import ACCIDENTAL, DAMAGE_IN_WORDS, damage_to, damage_to_arguments
from ratatoskr.core import jsontext
from ratatoskr.core.jsondiff import common_prefix_length
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import leaves
from ratatoskr.dialects.elements import Element, tool_of
from ratatoskr.dialects.facts import Tool
from ratatoskr.dialects.requests import content_elements

_ADMITS_FAILURE = re.compile(
    r"(?i)error|exception|fail|unable|unavailable|unauthori|forbidden|denied|invalid|could ?n.t|could not|can ?not"
    r"|can.t|time[d ]*out|rate.?limit|overload|refused|rejected|went wrong|try again|sorry|abort|interrupt|problem"
    r"|\b[45]\d\d\b|\"(?:ok|success)\": ?false|fehler|erreur|erro\b|ошибк|错误|失败|失敗|エラー|오류|실패"
)
_DENIES_FAILURE = re.compile(r"""(?i)\w*errors?\\?["']?\s*[:=]\s*(?:null|none|false|0|""|\[\])|\b(?:no|0) errors?""")
_NOTHING = ("", "none", "null", "undefined", "nil")
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrt])")
_NOT_A_LETTER = re.compile(r"[\W_]+")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{200}|;base64,")
_PROPERTY = re.compile(r"/properties/([^/]+)")
_SHORTEST_CUT = 100  # characters; a shorter start of a text may have been picked out of it
_SHORTEST_END = 1000  # characters
_MARKS_A_CUT = re.compile(r"(?i)truncat|omit|\.\.\.|…")
_MOST_VALUES = 200
_SHORTEST_MESSAGE = 8  # letters of an error, by which it is known again


class Piece(Struct, frozen=True, eq=False):
    name: str  # for a reader, such as "the call to tide_times"
    kind: str  # an element's kind, or "data" for JSON whose values matter, or "setting"
    value: Json
    key: str = ""  # a piece is compared with one of the same kind and key
    pointer: str = ""
    is_minor: bool = False  # it is often left out on purpose

    @property
    def text(self) -> str:
        return "" if self.value is None else jsontext.display(self.value)


class Parcel:
    """One end of a hand-over. `failure` holds the words of the error, if this end says that the work failed."""

    def __init__(self, pieces: list[Piece], failure: str = "", *, has_tools: bool = False) -> None:
        self.pieces, self.failure = pieces, failure
        self.has_tools = has_tools  # it is a request that offers tools, so it has no need to write calls as text

    @cached_property
    def text(self) -> str:
        return "\n".join(piece.text for piece in self.pieces if piece.kind != "media")

    @cached_property
    def _letters(self) -> str:
        return letters_of(self.text)

    def holds(self, text: str) -> bool:
        return text in self.text or letters_of(text) in self._letters

    def admits(self, failure: str) -> bool:
        if self.failure or _ADMITS_FAILURE.search(_DENIES_FAILURE.sub("", self.text)):
            return True
        message = failure.rpartition(": ")[2][:60]
        return len(letters_of(message)) >= _SHORTEST_MESSAGE and self.holds(message)


class Loss(Struct, frozen=True):
    how: Literal["hidden", "emptied", "lost", "changed", "rewritten"]
    piece: Piece | None = None
    received: Piece | None = None
    words: str = ""  # the way in which it was changed
    is_minor: bool = False


def losses(given: Parcel, received: Parcel, *, is_verbatim: bool = False, may_rewrite: bool = True) -> list[Loss]:
    """With `is_verbatim`, text should arrive character for character. Without `may_rewrite`, other text is a loss."""
    if given.failure:
        return [] if received.admits(given.failure) else [Loss("hidden")]
    found = []
    for piece, partner in _paired(given.pieces, received.pieces):
        if loss := _fate(piece, partner, received, is_verbatim=is_verbatim):
            found.append(loss)
    if not may_rewrite:
        return [Loss("lost", loss.piece, loss.received) if loss.how == "rewritten" else loss for loss in found]
    # One summary may stand for several texts.
    rewritten = {loss.piece.kind for loss in found if loss.piece and loss.how == "rewritten"}
    return [loss for loss in found if not (loss.piece and loss.piece.kind in rewritten)]


def _paired(given: list[Piece], received: list[Piece]) -> Iterator[tuple[Piece, Piece | None]]:
    """Yield each piece that did not arrive exactly, with the next unused one of its kind and key."""
    unused: dict[tuple[str, str], list[Piece]] = {}
    for piece in received:
        unused.setdefault((piece.kind, piece.key), []).append(piece)
    changed = []
    for piece in given:
        alike = unused.get((piece.kind, piece.key), [])
        if same := next((other for other in alike if other.value == piece.value), None):
            alike.remove(same)
        else:
            changed.append(piece)
    for piece in changed:
        alike = unused.get((piece.kind, piece.key), [])
        yield piece, alike.pop(0) if alike else None


def _fate(piece: Piece, partner: Piece | None, received: Parcel, *, is_verbatim: bool) -> Loss | None:
    if piece.kind == "data":
        return _fate_of_data(piece, received)
    if partner is None:
        return _fate_with_no_partner(piece, received)
    if piece.kind == "call":
        return _fate_of_call(piece, partner)
    if piece.kind == "tool":
        return _fate_of_tool(piece, partner)
    if piece.kind in ("media", "setting", "signature"):
        return None  # each API spells these in its own way
    return _fate_of_text(piece, partner, received, is_verbatim=is_verbatim)


def _fate_with_no_partner(piece: Piece, received: Parcel) -> Loss | None:
    if piece.kind == "media":
        as_text = next((other for other in received.pieces if _BASE64.search(other.text)), None)
        if as_text and as_text.kind != "media":
            return Loss("changed", piece, as_text, "as base64 text, which no model sees as a picture or a file")
    elif piece.kind in ("call", "tool"):  # for a model with no tools, they are written into the text
        is_an_answer = piece.kind == "call" and bool(piece.value) and received.holds(piece.text)
        as_text = next((other for other in received.pieces if other.kind == "text" and piece.key in other.text), None)
        if piece.kind == "call" and received.has_tools and as_text:
            return Loss("changed", piece, as_text, "as plain text, which models then imitate")
        if received.holds(piece.key) or is_an_answer:
            return None
    elif piece.kind != "setting" and received.holds(piece.text):
        return None
    return Loss("lost", piece, is_minor=piece.is_minor)


def _fate_of_text(piece: Piece, partner: Piece, received: Parcel, *, is_verbatim: bool) -> Loss | None:
    before, after = piece.text.strip(), partner.text.strip()
    has_arrived = received.holds(before)
    if has_arrived and not is_verbatim:
        return None
    if not has_arrived and is_empty(partner.value):
        return None if is_empty(piece.value) else Loss("emptied", piece, partner, is_minor=piece.is_minor)
    if len(before) > len(after) >= _SHORTEST_CUT and before.startswith(after) and not has_arrived:
        words = f"cut to {len(after):,} of its {len(before):,} characters, with no sign that it was cut"
        return Loss("changed", piece, partner, words, piece.is_minor)
    if not has_arrived and (kept := _end_kept(before, after)):
        words = f"as only the last {kept:,} of its {len(before):,} characters, with no sign that it was cut"
        return Loss("changed", piece, partner, words, piece.is_minor)
    damage = damage_to(before, after)
    if damage == "pieces":  # any extract is made of pieces, but only an accident takes just the white space
        is_damaged = "".join(before.split()) == "".join(after.split())
        words = "with spaces or line breaks missing"
    else:
        is_damaged = damage in ACCIDENTAL and (damage != "repeated" or len(before) > _SHORTEST_MESSAGE)
        words = DAMAGE_IN_WORDS.get(damage, "")
    if is_damaged:
        return Loss("changed", piece, partner, words, piece.is_minor)
    is_an_extract = letters_of(after) in letters_of(before)
    return None if has_arrived or is_an_extract else Loss("rewritten", piece, partner)


def _end_kept(before: str, after: str) -> int:
    """Return the length of a long end that arrived without its start, if the cut was by size and is not marked."""
    kept = common_prefix_length(before[::-1], after[::-1])
    if kept < _SHORTEST_END or len(after) - kept > _SHORTEST_CUT or _MARKS_A_CUT.search(after[: len(after) - kept]):
        return 0
    return 0 if before[:-kept].endswith(("\n", ">")) or after[-kept] == "\n" else kept


def _fate_of_data(piece: Piece, received: Parcel) -> Loss | None:
    """Data may be laid out in any way, so it has arrived if a fair share of its values have."""
    values = values_in(piece.value)
    if not values or 3 * sum(map(received.holds, values)) >= len(values):
        return None
    partner = next(iter(received.pieces), None)
    return Loss("emptied" if partner and is_empty(partner.value) else "lost", piece, partner)


def _fate_of_call(piece: Piece, partner: Piece) -> Loss | None:
    if is_empty(partner.value):
        return None if is_empty(piece.value) else Loss("emptied", piece, partner)
    damage = damage_to_arguments(piece.value, partner.value)
    if damage not in ACCIDENTAL:
        return None
    if damage == "escaped" and not isinstance(partner.value, str):
        return Loss("changed", piece, partner, "with a value turned into a string", piece.is_minor)
    return Loss("changed", piece, partner, DAMAGE_IN_WORDS.get(damage, "with parts of it missing"), piece.is_minor)


def _fate_of_tool(piece: Piece, partner: Piece) -> Loss | None:
    """A client may hide an argument that it fills in itself, but not all of them, nor the fields of an object."""
    before, after = piece.value, partner.value
    (outer, inner), kept = _properties(before["schema"]), set().union(*_properties(after["schema"]))
    if missing := (outer | inner) - kept:
        is_minor = bool(outer & kept) and inner <= kept
        return Loss("changed", piece, partner, f"without the properties {', '.join(sorted(missing))}", is_minor)
    if before["description"].strip() and not after["description"].strip():
        return Loss("changed", piece, partner, "without its description")
    for keyword in ("required", "enum"):
        if _uses(before["schema"], keyword) and not _uses(after["schema"], keyword):
            return Loss("changed", piece, partner, f"without `{keyword}`", is_minor=keyword == "enum")
    return None


def _properties(schema: Json) -> tuple[set[str], set[str]]:
    """Return the names of a schema's own properties, and of those in the objects within it."""
    outer = set(jsontext.as_object(jsontext.as_object(schema).get("properties")))
    return outer, {name for pointer, _ in leaves(schema) for name in _PROPERTY.findall(pointer)} - outer


def _uses(schema: Json, keyword: str) -> bool:
    return any(f"/{keyword}/" in pointer for pointer, _ in leaves(schema))


def letters_of(text: str) -> str:
    """Return what is left of a text however it was quoted, escaped or laid out."""
    plain = _ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else "", text)
    return _NOT_A_LETTER.sub("", plain).casefold()


def values_in(data: Json) -> list[str]:
    found = (jsontext.display(value) for _, value in leaves(data) if value and not isinstance(value, bool))
    return list(dict.fromkeys(found))[:_MOST_VALUES]


def is_empty(value: Json) -> bool:
    """Whether it is blank, a word such as `None`, or JSON with no value in it, such as `{"ok": true, "rows": []}`."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
        value = jsontext.loads_or(value, value)
    if isinstance(value, dict | list):
        return all(not inner or inner is True for _, inner in leaves(value))
    return value is None or (isinstance(value, str) and value.strip().lower() in _NOTHING)


def piece_of_tool(tool: Tool, pointer: str = "") -> Piece:
    definition = {"name": tool.name, "description": tool.description, "schema": tool.schema}
    return Piece(f"the tool {tool.name}", "tool", definition, tool.name, pointer, is_minor=tool.schema is None)


def pieces_of(element: Element) -> list[Piece]:
    """Describe a part of a request or a reply. A tool's result may hold pictures beside its text."""
    kind, value, pointer = element.kind, element.value, element.pointer
    if kind == "tool":
        return [piece_of_tool(tool_of(element), pointer)]
    if kind == "call":
        arguments = jsontext.loads_or(value, value) if isinstance(value, str) else value
        return [Piece(f"the call to {element.name}", kind, arguments, element.name, pointer, element.vendor)]
    if kind == "media":
        return [Piece(f"the {element.name}", kind, value, pointer=pointer)]
    if kind == "result" and isinstance(value, list):
        parts = list(content_elements(pointer, "tool", value))
        if media := [piece for part in parts if part.kind == "media" for piece in pieces_of(part)]:
            texts = "".join(part.value for part in parts if part.kind == "text")
            return [Piece("a tool's result", kind, texts, pointer=pointer), *media]
    names = {"text": f"the {element.role} text", "system": "the system text", "result": "a tool's result"}
    is_minor = kind not in names or element.vendor
    key = element.role if kind == "text" else ""
    return [Piece(names.get(kind, f"the {element.name or kind} part"), kind, value, key, pointer, is_minor)]
