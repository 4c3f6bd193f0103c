"""Read a text file that a user wrote, such as a profile or a script, and name the editor that they write with."""

import os
import shlex
from pathlib import Path

from ratatoskr.core.errors import RatatoskrError, cannot


def read_text(path: Path) -> str:
    """The file's text: UTF-8, with or without a byte-order mark. Raises RatatoskrError if it cannot be had."""
    try:
        with cannot(f"read {path}"):
            return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise RatatoskrError(f"{path} is not UTF-8; save it as UTF-8") from None


def editor_command() -> list[str]:
    editor = os.environ.get("VISUAL", "").strip() or os.environ.get("EDITOR", "").strip() or "vi"
    try:
        return shlex.split(editor)
    except ValueError as error:
        raise RatatoskrError(f"cannot run the editor {editor}: {error}; correct $VISUAL or $EDITOR") from None
