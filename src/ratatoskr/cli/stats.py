"""`stats`."""


def stats_command() -> None:
    """Not built yet."""
    raise NotImplementedError
