"""Read the names that programmers give to things."""

import re

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def words_of(name: str) -> list[str]:
    """Split a name into lower-case words: `sendMail`, `send_mail` and `/send-mail` all give send and mail."""
    return [word.lower() for word in _WORD.findall(name)]
