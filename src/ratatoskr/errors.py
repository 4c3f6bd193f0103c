"""The one error that is meant for a person to read."""


class RatatoskrError(Exception):
    """Bad usage or unreadable input. The message is one line that names the cause."""


def missing_extra(feature: str, extra: str, error: ModuleNotFoundError) -> RatatoskrError:
    """The error for a `feature` whose optional dependencies are not installed."""
    how = f"in a clone, run uv tool install '.[web,otlp]' or pip install '.[{extra}]'"
    return RatatoskrError(f"{feature} needs the {extra} extra ({error.name} is missing): {how}")
