"""The one error that is meant for a person to read."""

from collections.abc import Iterator
from contextlib import contextmanager


class RatatoskrError(Exception):
    """Bad usage or unreadable input. The message is one line that names the cause."""


def missing_extra(feature: str, extra: str, error: ModuleNotFoundError) -> RatatoskrError:
    """The error for a `feature` whose optional dependencies are not installed."""
    how = f"in a clone, run uv tool install '.[web,otlp,mcp,parquet]' or pip install '.[{extra}]'"
    return RatatoskrError(f"{feature} needs the {extra} extra ({error.name} is missing): {how}")


@contextmanager
def cannot(action: str) -> Iterator[None]:
    """Turn an OSError into the message "cannot ACTION: why"."""
    try:
        yield
    except OSError as error:
        raise RatatoskrError(f"cannot {action}: {error.strerror or error}") from None
