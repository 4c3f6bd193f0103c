"""The writer's lock. It is `flock`, because a `lockf` lock vanishes when the process closes any reader."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PATIENCE_SECONDS = 2.0

if sys.platform == "win32":

    def hold_for_writing(descriptor: int) -> None:
        """Windows has no advisory lock, so a follower there cannot tell that a writer lives."""

    def has_writer(descriptor: int) -> bool:
        return False

    def _try_to_hold(descriptor: int) -> bool:
        return True

else:
    import fcntl

    def hold_for_writing(descriptor: int) -> None:
        with suppress(OSError):  # some network file systems have no locks; recording matters more
            fcntl.flock(descriptor, fcntl.LOCK_EX)

    def has_writer(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        return False

    def _try_to_hold(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    """Lock `folder` against other Ratatoskrs, so that a name can be checked and then changed. Waits at most 2 s."""
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            deadline = time.monotonic() + _PATIENCE_SECONDS  # some other program may hold the folder for good
            while not _try_to_hold(descriptor) and time.monotonic() < deadline:
                time.sleep(0.002)
        yield
