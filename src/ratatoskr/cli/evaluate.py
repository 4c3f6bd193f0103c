"""`eval`."""


def eval_command() -> None:
    """Not built yet."""
    raise NotImplementedError
