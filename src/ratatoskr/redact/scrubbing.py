"""Walk a text through every layer of JSON and escapes, and learn or overwrite what is in it."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from ratatoskr import jsontext
from ratatoskr.redact.fields import Field, fields, has_json
from ratatoskr.redact.secrets import Secret, Secrets
from ratatoskr.redact.spelling import PERCENT_ESCAPE, Spelled, stand_in_for, unescaped

_DEEPEST = 6  # layers of JSON within JSON
# The same text once more, as tokens, their ids or their bytes.
_TOKEN_NUMBERS = {"bytes", "context", "tokens", "token_ids", "prompt_token_ids"}
_TOKEN_DETAILS = {"logprobs", "top_logprobs", "logprobsResult", "completion_probabilities"}
_STRUCTURAL_NAME = re.compile(
    r"(?:^|_)(?:type|role|id|object|model|status|state|event|kind|phase|op|method|jsonrpc|reason|tier|version"
    r"|fingerprint|format|at|timestamp|required)$|[a-z](?:Id|Reason|Type|Version)$"
)
_WORD = re.compile(r"[\w./:+-]{1,128}", re.ASCII)
_BARE_STRUCTURE = re.compile(r"\s*(?:-?[\d.]+(?:[eE][+-]?\d+)?|true|false|null|NaN|-?Infinity|data|event|id|DONE)\s*")
_MARKUP = (
    r"[<◁]/?(?:seed:)?(?:think(?:ing)?|thought|tool_(?:calls?|use|code)|function(?:_calls?)?|invoke(?: name)?)\b▷?"
    r"|<[|｜][\w▁]{1,30}[|｜]>?(?:analysis|commentary to)?|\[/?(?:THINK|TOOL_CALLS|DONE|masked-\d+)\]"
)
_PROSE = re.compile(rf"({_MARKUP})|[0-9A-Za-z\x80-\U0010ffff]+")


class Scrubber:
    """It goes over a recording twice: first to learn the secrets, then, once `writing` is set, to overwrite them.

    With `prose`, every value goes but the structural ones and those in `structure`.
    """

    def __init__(self, secrets: Secrets, *, prose: bool = False, structure: Collection[str] = ()) -> None:
        self.secrets = secrets
        self.writing = False
        self.blanked_tokens = False
        self.prose = prose
        self._structure = structure
        self._spans = lru_cache(8192)(self._find)  # most of an event is the same as in the one before

    def begin_writing(self) -> None:
        self.writing = True
        self._spans.cache_clear()

    def text(self, spelled: Spelled, name: str = "", *, prose: bool = True, depth: int = 0) -> None:
        """Any text. `name` is its field or header, and `prose` says whether it may be prose.

        An API's own values are at `depth` 1. Anything deeper is a model's or a tool's, whatever it is called.
        """
        if depth < _DEEPEST and has_json(spelled.text):
            self.json(spelled, fields(spelled), prose=prose, depth=depth)
        else:
            self._plain(
                spelled, name, prose=prose and self.prose and (depth > 1 or not self._is_structure(name, spelled.text))
            )

    def json(self, whole: Spelled, found: Iterable[Field], *, prose: bool = True, depth: int = 0) -> None:
        """A JSON text, of which only the fields `found` are this call's to deal with."""
        # A pattern such as "pin":"\d+" takes in JSON's own marks; it means the values that it covers.
        covered = [
            (*match.span(), f"pattern {number}")
            for number, pattern in enumerate(self.secrets.patterns, 1)
            for match in pattern.finditer(whole.text)
            if match[0].count('"') > 1
        ]
        for field in found:
            spelled = field.spelled
            if not spelled.text or self._blank_token(field):
                continue
            if field.kind == "string":
                self.text(spelled, field.name, prose=prose, depth=depth + 1 + field.in_payload)
            else:
                shape = _WORD if field.kind == "key" else _BARE_STRUCTURE
                self._plain(spelled, "", prose=prose and self.prose and not shape.fullmatch(spelled.text))
            for start, end, kind in covered:
                if start <= field.start < end - 1 and field.kind != "key":
                    self._overwrite(spelled, [(0, len(spelled.text), self.secrets.learn(spelled.text, kind))])
        if not _is_json(whole.text):  # its quotes may not pair up, so it is also searched as it stands
            self._overwrite(plain := unescaped(whole), self._spans(plain.text, ""))

    def _plain(self, spelled: Spelled, name: str, *, prose: bool) -> None:
        layers = [spelled]
        if "\\" in spelled.text or "%" in spelled.text:
            while len(layers) < _DEEPEST and (inner := unescaped(layers[-1])) is not layers[-1]:
                layers.append(inner)
            if (inner := unescaped(layers[-1], PERCENT_ESCAPE)) is not layers[-1]:
                layers.append(inner)
        if prose and self.writing:
            layers[-1].put(0, _without_prose(layers[-1].text))
        for layer in layers:
            self._overwrite(layer, self._spans(layer.text, name if layer is spelled else ""))

    def _find(self, text: str, name: str) -> list[tuple[int, int, Secret]]:
        secrets = self.secrets
        spans = {(start, end): secrets.learn(text[start:end], kind) for start, end, kind in secrets.detect(text, name)}
        if not self.writing:
            return []
        for start, end, secret in secrets.recognise(text):
            # Of secrets that begin alike, the longest wins everywhere, so that a snapshot still extends its deltas.
            if (start, end) not in spans or len(secret.value) > len(spans[start, end].value):
                spans[start, end] = secret
        return sorted(((*span, secret) for span, secret in spans.items()), key=lambda each: each[1] - each[0])

    def _overwrite(self, spelled: Spelled, spans: list[tuple[int, int, Secret]]) -> None:
        if self.writing:
            for start, end, secret in spans:
                spelled.put(start, secret.stand_in[: end - start])

    def _blank_token(self, field: Field) -> bool:
        if not self.writing or not (self.prose or self.secrets.known) or field.kind == "key":
            return False
        in_details = not _TOKEN_DETAILS.isdisjoint(field.path)
        text = field.spelled.text
        if field.kind == "bare" and text.strip().isdigit():
            if (field.in_list and field.name in _TOKEN_NUMBERS) or (in_details and field.name.lower().endswith("id")):
                field.spelled.put(0, re.sub(r"[0-9]", "1", text))
                self.blanked_tokens = True
                return True
        elif field.kind == "string" and in_details:
            field.spelled.put(0, "".join(stand_in_for(old, "x") for old in text))
            self.blanked_tokens = True
            return True
        return False

    def _is_structure(self, name: str, text: str) -> bool:
        is_named = (name == "code" and "_" in text) or _STRUCTURAL_NAME.search(name)  # an error's code, not a program
        return text in self._structure or bool(is_named and _WORD.fullmatch(text))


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
