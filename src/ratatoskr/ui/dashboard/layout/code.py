"""Highlight a few lines of code as they would look within the whole."""

import re
from functools import lru_cache

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Literal, Name, Number, Operator, String, _TokenType
from pygments.util import ClassNotFound

from ratatoskr.ui.dashboard.layout.lines import Fragment, fragments_of

_ROLES = (
    (Comment, "comment"),
    (String, "string"),
    (Number, "number"),
    (Keyword.Constant, "number"),
    (Keyword, "keyword"),
    (Operator.Word, "keyword"),
    (Name.Tag, "name"),
    (Name.Function, "name"),
    (Name.Class, "name"),
    (Name.Builtin, "name"),
    (Name.Decorator, "name"),
    (Generic.Inserted, "good"),
    (Generic.Deleted, "error"),
    (Generic.Subheading, "muted"),
    (Literal, "string"),
)
# Pygments cannot hand its state from one piece to the next, so what may span lines is tracked here.
_CLOSERS = {"/*": "*/", "<!--": "-->", "<script>": "</script>", "<style>": "</style>"}  # a quote closes itself
_SHORT_STRING = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_HASH_FAMILY = re.compile(rf"(\"\"\"|''')|{_SHORT_STRING}|#.*")
_C_FAMILY = re.compile(rf'("""|/\*)|{_SHORT_STRING}|//.*')
_BACKTICK_FAMILY = re.compile(rf"(`|/\*)|{_SHORT_STRING}|//.*")
_MARKUP_FAMILY = re.compile(r"(<!--|<script|<style)")
_FAMILIES = {
    **dict.fromkeys(("python", "toml", "elixir", "julia", "graphql"), _HASH_FAMILY),
    **dict.fromkeys(("javascript", "typescript", "jsx", "tsx", "go"), _BACKTICK_FAMILY),
    **dict.fromkeys(("html", "xml", "vue"), _MARKUP_FAMILY),
    **dict.fromkeys(
        ("c", "cpp", "csharp", "java", "kotlin", "scala", "swift", "rust", "css", "scss", "php", "sql", "dart"),
        _C_FAMILY,
    ),
}


@lru_cache(32)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, startinline=True) if language else None
    except ClassNotFound:
        return None


@lru_cache(256)
def _role(token: _TokenType) -> str:
    return next((role for family, role in _ROLES if token[: len(family)] == family), "")


def left_open(code: str, language: str, opener: str) -> str:
    """Return what opened the string or comment in which `code` ends. `opener` opened the one in which it begins."""
    lexer = _lexer(language)
    family = _FAMILIES.get(lexer.aliases[0]) if lexer else None
    at = 0
    while family:
        if opener:
            closer = _CLOSERS.get(opener, opener)
            if (end := code.find(closer, at)) < 0:
                return opener
            at, opener = end + len(closer), ""
        match = family.search(code, at)
        if match is None:
            break
        at, opener = match.end(), match[1] or ""
        if opener in ("<script", "<style"):
            opener += ">"
    return ""


def highlighted(code: str, offset: int, language: str, opener: str = "") -> list[list[Fragment]]:
    """Return the fragments of each line of `code`, which begins at `offset` in its source."""
    lexer = _lexer(language)
    tokens = [("", code)]
    if lexer:
        unclosed = left_open(code, language, opener)
        whole = f"{opener}{code}{_CLOSERS.get(unclosed, unclosed)}\n"
        lexed = [(_role(token), text) for _, token, text in lexer.get_tokens_unprocessed(whole)]
        if "".join(text for _, text in lexed) == whole:  # a few lexers rewrite what they are given
            tokens = lexed
        else:
            opener = ""
    lines: list[list[Fragment]] = [[]]
    at = -len(opener) if lexer else 0
    for role, token_text in tokens:
        start, at = at, at + len(token_text)
        if at <= 0 or start >= len(code):
            continue
        start = max(start, 0)
        for index, part in enumerate(code[start:at].split("\n")):
            if index:
                lines.append([])
            lines[-1] += fragments_of(part, role, offset + start)
            start += len(part) + 1
    return lines
