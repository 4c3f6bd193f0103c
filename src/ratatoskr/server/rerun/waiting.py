"""Notice a command that is a server, and is waiting for requests that a rerun will never send.

Requests that come from outside the command do not pass through the proxy, so no recording holds them.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ratatoskr.server.proxy.child import Child
from ratatoskr.server.proxy.own_servers import OwnServers
from ratatoskr.server.rerun.replaying import Replayer

QUIET_SECONDS = 4.0
_QUIET_SPELLS_BEFORE_STOPPING = 4
_STOPPED_STATUSES = (130, 143)  # by SIGINT or SIGTERM, as a shell reports it


@contextmanager
def noticing_an_idle_server(
    replayer: Replayer, own: OwnServers, child: Child, say: Callable[[str], None]
) -> Iterator[None]:
    """Say so once. If nobody is at a terminal, and the recorded command too ran until it was stopped, stop it."""
    has_ended = threading.Event()
    ending = replayer.timeline.program.exit.at(replayer.timeline.last)
    was_stopped = bool(ending and (ending.stopped_by or ending.signal or ending.status in _STOPPED_STATUSES))

    def watch() -> None:
        quiet_spells, progress, has_said = 0, 0, False
        while not has_ended.wait(QUIET_SECONDS):
            before, progress = progress, len(replayer.replayed) + len(replayer.misses) + replayer.went_live
            may_be_waiting = progress == before and (was_stopped or progress == 0)
            if not (may_be_waiting and (ports := own.listening_ports())):
                quiet_spells = 0
                continue
            quiet_spells += 1
            if not has_said:
                has_said = True
                say(f"ratatoskr: {_explanation(ports[0])}")
            if was_stopped and quiet_spells == _QUIET_SPELLS_BEFORE_STOPPING and not os.isatty(0):
                if replayer.unused:
                    replayer.count_miss(f"the command was stopped, because no request came to port {ports[0]}")
                child.pass_on(signal.SIGTERM)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


def _explanation(port: int) -> str:
    return (
        f"the command is listening on port {port} and sends nothing. Requests from outside it are not recorded, so "
        "rerun cannot send them again. Send them yourself, or record a command that starts the server and calls it"
    )
