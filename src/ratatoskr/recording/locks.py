"""The writer's lock. It is `flock`, because a `lockf` lock vanishes when the process closes any reader."""

import sys
from contextlib import suppress

if sys.platform == "win32":

    def hold_for_writing(descriptor: int) -> None:
        """Windows has no advisory lock, so a follower there cannot tell that a writer lives."""

    def has_writer(descriptor: int) -> bool:
        return False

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
