"""Report our own bugs without printing anything that may hold a key."""

import traceback
from pathlib import Path

from ratatoskr.core.version import __version__

CRASHED = 70  # the exit code, after sysexits.h


def crash_site(error: BaseException) -> str:
    """The type of an error and where it was raised. Its message is left out: it may quote a request."""
    frames = traceback.extract_tb(error.__traceback__)
    where = f" in {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{where}"


def crash_report(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)[-8:]
    calls = [f"  {'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno} {frame.name}" for frame in frames]
    first = (
        f"ratatoskr {__version__} hit a bug of its own: {crash_site(error)}. Recordings are safe. It came by way of:"
    )
    return "\n".join([first, *calls])
