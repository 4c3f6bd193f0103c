"""The writer's lock. It is `flock`, because a `lockf` lock vanishes when the process closes any reader."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PATIENCE_SECONDS = 2.0


def hold_for_writing(descriptor: int) -> None:
    _flock(descriptor, "LOCK_EX", wait=True)


def has_writer(descriptor: int) -> bool:
    if is_free := _flock(descriptor, "LOCK_SH"):
        _flock(descriptor, "LOCK_UN")
    return not is_free


def _flock(descriptor: int, operation: str, *, wait: bool = False) -> bool:
    """False if someone else holds the lock. Windows and some network file systems have none, and give True."""
    try:
        import fcntl

        fcntl.flock(descriptor, getattr(fcntl, operation) | (0 if wait else fcntl.LOCK_NB))
    except (ImportError, OSError) as error:
        return not isinstance(error, BlockingIOError)
    return True


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    """Lock `folder` against other Ratatoskrs, so that a name can be checked and then changed. Waits at most 2 s."""
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            deadline = time.monotonic() + _PATIENCE_SECONDS  # some other program may hold the folder for good
            while not _flock(descriptor, "LOCK_EX") and time.monotonic() < deadline:
                time.sleep(0.002)
        yield
