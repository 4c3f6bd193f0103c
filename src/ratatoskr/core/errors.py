"""The one error that is meant for a person to read, and reports of our own bugs that cannot hold a key."""

from collections.abc import Iterator
from contextlib import contextmanager

from ratatoskr.core.version import __version__

CRASHED = 70  # the exit code, after sysexits.h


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


def crash_site(error: BaseException) -> str:
    """The type of an error and where it was raised. Its message is left out: it may quote a request."""
    import traceback
    from pathlib import Path

    frames = traceback.extract_tb(error.__traceback__)
    where = f" in {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{where}"


def crash_report(error: BaseException) -> str:
    import traceback
    from pathlib import Path

    frames = traceback.extract_tb(error.__traceback__)[-8:]
    calls = [f"  {'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno} {frame.name}" for frame in frames]
    what = f"ratatoskr {__version__} hit a bug of its own: {crash_site(error)}."
    return "\n".join([f"{what} Recordings are safe. Please report it, with these lines:", *calls])
