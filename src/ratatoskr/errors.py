"""The one error that is meant for a person to read."""


class RatatoskrError(Exception):
    """Bad usage or unreadable input. The message is one line that names the cause."""
