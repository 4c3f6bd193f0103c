"""The one error that is meant for a person to read."""

from collections.abc import Iterator
from contextlib import contextmanager


class RatatoskrError(Exception):
    """Bad usage or unreadable input. The message is one line that names the cause."""


def missing_extra(feature: str, extra: str, error: ModuleNotFoundError) -> RatatoskrError:
    """The error for a `feature` whose optional dependencies are not installed."""
    import json
    from importlib.metadata import distribution

    # The name on PyPI is another project's, so the hint names the place that this copy came from.
    source = json.loads(distribution("ratatoskr").read_text("direct_url.json") or "{}")
    url = f"{source['vcs_info']['vcs']}+{source['url']}" if "vcs_info" in source else source.get("url", "URL")
    how = f"give 'ratatoskr[{extra}] @ {url}' to pip install or uv tool install, with any other extras in the brackets"
    return RatatoskrError(f"{feature} needs the {extra} extra ({error.name} is missing): {how}")


@contextmanager
def cannot(action: str) -> Iterator[None]:
    """Turn an OSError into the message "cannot ACTION: why"."""
    try:
        yield
    except OSError as error:
        raise RatatoskrError(f"cannot {action}: {error.strerror or error}") from None
