"""Tell which servers the command started, such as a gateway or the service under test, and which requests they send.

Looking through the machine's processes takes a few milliseconds, so it is done once for each port on this machine, and
never for another machine's.
"""

import os
from collections import defaultdict
from contextlib import suppress

import psutil

from ratatoskr.server.net.dialing import Address
from ratatoskr.server.net.loopback import is_on_this_machine


class OwnServers:
    """A server with workers has several processes that listen on its port. It goes by the id of the first.

    `secret` is in the environment of the command's processes, which marks even those that have lost their parent.
    """

    def __init__(self, secret: str) -> None:
        self._secret = secret
        self._older = set(psutil.pids())  # these ran before the command did
        self._servers: dict[int, psutil.Process] = {}  # by port
        self._members: dict[psutil.Process, int] = {}  # each process that listens, and its server's id
        self._foreign_ports: set[int] = set()
        self._open_ports: set[int] = set()

    def note_attempt(self, address: Address, succeeded: bool) -> None:
        """An open port on which none of the command's processes listens is someone else's, until it is found closed."""
        if not is_on_this_machine(address.host):
            return
        if succeeded:
            self._open_ports.add(address.port)
        else:
            self._open_ports.discard(address.port)
            self._foreign_ports.discard(address.port)

    def listening_at(self, address: Address) -> int | None:
        """The id of the command's process that serves this address, if there is one."""
        port = address.port
        if port in self._foreign_ports or not is_on_this_machine(address.host):
            return None
        if port in self._servers and self._servers[port].is_running():
            return self._servers[port].pid
        self._servers.pop(port, None)
        if listeners := [process for process in self._own_processes() if _has_socket(process, port, listening=True)]:
            ids = {process.pid for process in listeners}
            first = next((process for process in listeners if _parent_of(process) not in ids), listeners[0])
            self._servers[port] = first
            self._members |= dict.fromkeys(listeners, first.pid)
            return first.pid
        if port in self._open_ports:
            self._foreign_ports.add(port)
        return None

    def listening_ports(self) -> list[int]:
        ports: set[int] = set()
        for process in self._own_processes():
            with suppress(psutil.Error, OSError):
                sockets = process.net_connections("tcp")
                ports.update(
                    found.laddr.port for found in sockets if found.laddr and found.status == psutil.CONN_LISTEN
                )
        return sorted(ports)

    def sending_from(self, client_port: int) -> int | None:
        """The id of the command's server that opened the connection from this port, if it was one that did."""
        self._members = {process: server for process, server in self._members.items() if process.is_running()}
        for process, server in self._members.items():
            if _has_socket(process, client_port, listening=False):
                return server
        return None

    def server_of(self, pid: int) -> int:
        """The id by which a process goes: its server's if it is a worker, and otherwise its own."""
        return next((server for process, server in self._members.items() if process.pid == pid), pid)

    def _own_processes(self) -> list[psutil.Process]:
        running = set(psutil.pids())
        self._older &= running  # an id may be given out again
        children: dict[int | None, list[psutil.Process]] = defaultdict(list)
        for pid in sorted(running - self._older):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                children[os.getpid() if self._has_secret(process) else process.ppid()].append(process)
        own = children.pop(os.getpid(), [])
        for process in own:  # the list grows as it is walked
            own += children.pop(process.pid, [])
        return own

    def _has_secret(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error, OSError):
            return self._secret in process.environ().get("HTTPS_PROXY", "")
        return False


def _parent_of(process: psutil.Process) -> int | None:
    with suppress(psutil.Error):
        return process.ppid()
    return None


def _has_socket(process: psutil.Process, port: int, *, listening: bool) -> bool:
    with suppress(psutil.Error, OSError):
        own = (found for found in process.net_connections("tcp") if found.laddr and found.laddr.port == port)
        return any((found.status == psutil.CONN_LISTEN) == listening for found in own)
    return False
