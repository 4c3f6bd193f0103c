"""`diff`."""


def diff_command() -> None:
    """Not built yet."""
    raise NotImplementedError
