"""Read a text file that a user wrote, such as a profile, a script or a set of prompts."""

from pathlib import Path

from ratatoskr.errors import RatatoskrError


def read_text(path: Path) -> str:
    """The file's text: UTF-8, with or without a byte-order mark. Raises RatatoskrError if it cannot be had."""
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise RatatoskrError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise RatatoskrError(f"{path} is not UTF-8; save it as UTF-8") from None
