"""Walk a text through every layer of JSON and escapes, and learn or overwrite what is in it."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.credentials.documents import JsonSearch
from ratatoskr.core.credentials.found import PERCENT_ESCAPE, Credential, Form
from ratatoskr.core.credentials.names import MASK_PATTERN, is_secret_name, is_telling_name
from ratatoskr.dialects.vendors import ACCOUNT_HEADERS
from ratatoskr.recording.tokens import TOKEN_DETAILS, TOKEN_NUMBERS
from ratatoskr.share.redact.secrets import CREDENTIAL, EMAIL, KEY, Secret, Secrets, cut_address_start, is_a_value
from ratatoskr.share.redact.views import EditableText, Field, Subtext, fields, has_json, stand_in_for, unescaped

_SCREENED_TOGETHER = 64
_MOST_CACHED = 16_000_000  # characters
_MOST_HARMLESS, _LONGEST_HARMLESS = 4096, 256
_DEEPEST = 6  # layers of JSON within JSON
_STRUCTURAL_NAME = re.compile(
    r"(?:^|_)(?:type|role|id|object|model|status|state|event|kind|phase|op|method|jsonrpc|reason|tier|version"
    r"|fingerprint|format|at|timestamp|required)$|[a-z](?:Id|Reason|Type|Version)$"
)
_WORD = re.compile(r"[\w./:+-]{1,128}", re.ASCII)
_BARE_STRUCTURE = re.compile(r"\s*(?:-?[\d.]+(?:[eE][+-]?\d+)?|true|false|null|NaN|-?Infinity|data|event|id|DONE)\s*")
_MARKUP = (
    r"[<◁]/?(?:seed:)?(?:think(?:ing)?|thought|tool_(?:calls?|use|code)|function(?:_calls?)?|invoke(?: name)?)\b▷?"
    r"|<[|｜][\w▁]{1,30}[|｜]>?(?:analysis|commentary to)?|\[/?(?:THINK|TOOL_CALLS|DONE)\]"
    f"|{MASK_PATTERN}"
)
_PROSE = re.compile(rf"({_MARKUP})|[0-9A-Za-z\x80-\U0010ffff]+")
_NEEDS_DECODING = re.compile(r'[\\%"\[]')

_Span = tuple[int, int, Secret]


class SearchTrace(Struct):
    """What the first pass saw in one window. It is enough to tell later whether the window needs a second pass."""

    texts: set[str] = set()  # as they were searched, without what was overwritten
    replaced: set[str] = set()
    needs_second_pass: bool = False


class Scrubber:
    """Overwrites the secrets that it detects in a text. In the second pass it also overwrites those seen elsewhere.

    With `prose`, it replaces every value but the structural ones and those in `structure`.
    """

    def __init__(self, secrets: Secrets, *, prose: bool = False, structure: Collection[str] = ()) -> None:
        self.secrets = secrets
        self.prose = prose
        self.blanked_tokens = False
        self.trace = SearchTrace()
        self.is_second_pass = False
        self._structure = structure
        self._cache: dict[tuple[str, str], tuple[list[_Span], str]] = {}  # agents resend their history
        self._cached = 0
        self._harmless: set[str] = set()  # short texts with no secret, such as the keys that every reply has

    def start_second_pass(self) -> None:
        self.secrets.prepare()
        self.is_second_pass, self._cache, self._harmless = True, {}, set()

    def needing_a_search(self, texts: Sequence[str], field: Field) -> Iterator[str]:
        """Those of a field's values that need a search of their own. The rest are cleared many at a time."""
        if _is_named(field.name) or (self.prose and field.kind == "string") or _spells_tokens(field):
            yield from texts
            return
        for at in range(0, len(texts), _SCREENED_TOGETHER):
            batch = texts[at : at + _SCREENED_TOGETHER]
            joined = "\n".join(batch)
            is_matched = any(any(map(pattern.search, batch)) for pattern in self.secrets.patterns)
            if is_matched or _NEEDS_DECODING.search(joined) or self.holds_a_secret(joined):
                yield from batch

    def holds_a_secret(self, text: str) -> bool:
        if text not in self._harmless:
            if any(self.secrets.detect(text)) or (self.is_second_pass and any(self.secrets.recognise(text))):
                return True
            self._note_harmless(text)
        self.trace.texts.add(text)
        return False

    def _note_harmless(self, text: str) -> None:
        if len(text) <= _LONGEST_HARMLESS and len(self._harmless) < _MOST_HARMLESS:
            self._harmless.add(text)

    def text(self, view: EditableText, name: str = "", *, prose: bool = True, depth: int = 0) -> None:
        """Scrub any text. `name` is its field or header, and `prose` says whether it may be prose.

        An API's own values are at `depth` 1. Anything deeper is a model's or a tool's, whatever it is called.
        """
        if depth < _DEEPEST and has_json(view.text):
            self.json(view, fields(view), prose=prose, depth=depth)
        else:
            replaces_prose = prose and self.prose
            is_structure = replaces_prose and depth <= 1 and self._is_structure(name, view.text)
            self._plain(view, name, prose=replaces_prose and not is_structure)

    def ending(self, view: EditableText) -> None:
        """Overwrite the start of an address, if a text that deltas spell breaks off in the middle of one."""
        if (start := cut_address_start(view.text)) is not None:
            view.put(start, self.secrets.learn(view.text[start:], EMAIL).stand_in)

    def json(self, whole: EditableText, found: Iterable[Field], *, prose: bool = True, depth: int = 0) -> None:
        """Scrub the fields `found` of a JSON text. The caller deals with its other fields."""
        covered = self.wide_matches(whole.text)
        self.structures(whole)
        for field in found:
            self.field(field, field.view, prose=prose, depth=depth)
            for start, end, kind in covered:
                if start <= field.start < end - 1 and field.kind != "key" and field.view.text:
                    field.view.put(0, self.secrets.learn(field.view.text, kind).stand_in)
        if not _is_json(whole.text):  # its quotes may not pair up, so it is also searched as it stands
            self._overwrite(unescaped(whole), "")

    def wide_matches(self, text: str) -> list[tuple[int, int, str]]:
        """A pattern such as `"pin":"[0-9]+"` takes in JSON's own marks. It means the values that it covers."""
        return [
            (*match.span(), f"pattern {number}")
            for number, pattern in enumerate(self.secrets.patterns, 1)
            for match in pattern.finditer(text)
            if match[0].count('"') > 1
        ]

    def structures(self, whole: EditableText) -> None:
        """Overwrite the credentials that only their place in JSON shows, such as the values of an `apiKeys` map."""
        self.credentials(whole, JsonSearch(whole.text))

    def credentials(self, whole: EditableText, found: Iterable[Credential]) -> None:
        """Overwrite what the detector found in `whole`, under however many layers of escapes it lies."""
        for credential in found:
            if is_a_value(credential.value):
                layers = _layers(Subtext(whole, credential.start, credential.end))
                layer = next((layer for layer in layers if layer.text == credential.value), layers[-1])
                layer.put(
                    0, self.secrets.learn(layer.text, KEY if credential.form is Form.KEY else CREDENTIAL).stand_in
                )

    def field(self, field: Field, view: EditableText, *, prose: bool = True, depth: int = 0) -> None:
        """Scrub one key or value of a JSON text."""
        if not view.text or self._blank_token(field, view):
            return
        depends_on_its_place = self.prose or _is_named(field.name)
        if view.text in self._harmless and not (depends_on_its_place or _NEEDS_DECODING.search(view.text)):
            self.trace.texts.add(view.text)
        elif field.kind == "string":
            self.text(view, field.name, prose=prose, depth=depth + (2 if field.in_payload else 1))
        else:
            shape = _WORD if field.kind == "key" else _BARE_STRUCTURE
            self._plain(view, "", prose=prose and self.prose and not shape.fullmatch(view.text))

    def _plain(self, view: EditableText, name: str, *, prose: bool) -> None:
        layers = _layers(view)
        if prose:
            layers[-1].put(0, _without_prose(layers[-1].text))
        for layer in layers:
            self._overwrite(layer, name if layer is view else "")

    def _overwrite(self, view: EditableText, name: str) -> None:
        text = view.text
        if (found := self._cache.get((text, name))) is None:
            if self._cached > _MOST_CACHED:
                self._cache, self._cached = {}, 0
            if not (spans := self._find(text, name)):
                self._note_harmless(text)
            found = self._cache[text, name] = spans, _outside(text, spans)
            self._cached += len(text) + 500
        spans, rest = found
        self.trace.texts.add(rest)
        for start, end, secret in spans:
            self.trace.replaced.add(secret.value)
            view.put(start, secret.stand_in[: end - start])

    def _find(self, text: str, name: str) -> list[_Span]:
        """The secrets in a text. The shortest come first, so that where they overlap the longest is written last."""
        secrets = self.secrets
        spans = {(start, end): secrets.learn(text[start:end], kind) for start, end, kind in secrets.detect(text, name)}
        for start, end, secret in secrets.recognise(text) if self.is_second_pass else ():
            # Of secrets that begin alike, the longest wins everywhere, so that a snapshot still extends its deltas.
            if (start, end) not in spans or len(secret.value) > len(spans[start, end].value):
                spans[start, end] = secret
        return sorted(((*span, secret) for span, secret in spans.items()), key=lambda span: span[1] - span[0])

    def _blank_token(self, field: Field, view: EditableText) -> bool:
        if not _spells_tokens(field) or (field.kind == "bare" and not view.text.strip().isdigit()):
            return False
        if not self.prose and not self.secrets.known:
            self.trace.needs_second_pass = True
            return False
        view.put(0, "".join(stand_in_for(old, "1" if field.kind == "bare" else "x") for old in view.text))
        self.blanked_tokens = True
        return True

    def _is_structure(self, name: str, text: str) -> bool:
        is_named = (name == "code" and "_" in text) or _STRUCTURAL_NAME.search(name)  # an error's code, not a program
        return text in self._structure or bool(is_named and _WORD.fullmatch(text))


def _layers(view: EditableText) -> list[EditableText]:
    """A text, and then the text with each further layer of escapes decoded."""
    layers = [view]
    if "\\" in view.text or "%" in view.text:
        while len(layers) < _DEEPEST and (inner := unescaped(layers[-1])) is not layers[-1]:
            layers.append(inner)
        if (inner := unescaped(layers[-1], PERCENT_ESCAPE)) is not layers[-1]:
            layers.append(inner)
    return layers


@lru_cache(4096)
def _is_named(name: str) -> bool:
    """Whether a field's name may make a secret of its value."""
    return is_secret_name(name) or is_telling_name(name) or name.lower() in ACCOUNT_HEADERS


def _spells_tokens(field: Field) -> bool:
    in_details = not TOKEN_DETAILS.isdisjoint(field.path)
    if field.kind == "bare":
        return (field.in_list and field.name in TOKEN_NUMBERS) or (in_details and field.name.lower().endswith("id"))
    return field.kind == "string" and in_details


def _outside(text: str, spans: list[_Span]) -> str:
    """`text` without the spans."""
    pieces, at = [], 0
    for start, end in sorted(span[:2] for span in spans):
        pieces.append(text[at:start])
        at = max(at, end)
    return "\0".join([*pieces, text[at:]])


def _is_json(text: str) -> bool:
    try:
        jsontext.loads_strict(text.encode("utf-8", "replace"))
    except ValueError:
        return False
    return True


def _without_prose(text: str) -> str:
    """Letters become x and digits 1, one for one. Markup that `check` looks for stays."""

    def blanked(match: re.Match[str]) -> str:
        return match[1] or "".join(stand_in_for(old, "1" if old.isdigit() else "x") for old in match[0])

    return _PROSE.sub(blanked, text)
