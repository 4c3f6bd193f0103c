import asyncio
import socket

import pytest

from ratatoskr.server.net import dialing
from ratatoskr.server.net.dialing import CLIENT_POLICY, RELAY_POLICY, Address, chosen_proxy, dial


def never_connecting(loop, port):
    """Make connections to `port` hang before any packet is sent. Returns a queue of the sockets that try."""
    tried, connect = asyncio.Queue(), loop.sock_connect

    async def sock_connect(connection, address):
        if address[1] != port:
            return await connect(connection, address)
        tried.put_nowait(connection)
        return await asyncio.Event().wait()

    loop.sock_connect = sock_connect
    return tried


def test_a_connection_that_is_cancelled_while_it_is_made_is_closed():
    async def cancel_midway():
        tried = never_connecting(asyncio.get_running_loop(), 1)
        dialling = asyncio.create_task(dial(Address("127.0.0.1", 1)))
        connection = await tried.get()
        assert connection.fileno() >= 0
        dialling.cancel()
        return connection

    assert asyncio.run(cancel_midway()).fileno() == -1


def test_a_silent_address_gives_way_to_the_next_and_is_closed(monkeypatch):
    monkeypatch.setattr(dialing, "_NEXT_ADDRESS_SECONDS", 0)

    async def race(port):
        async def getaddrinfo(*where, type):
            return [(socket.AF_INET, type, 0, "", ("127.0.0.1", candidate)) for candidate in (1, port)]

        loop = asyncio.get_running_loop()
        loop.getaddrinfo, tried = getaddrinfo, never_connecting(loop, 1)
        with await dial(Address("two.test", port)) as connection:
            assert connection.getpeername()[1] == port
        return await tried.get()

    with socket.create_server(("127.0.0.1", 0)) as server:
        assert asyncio.run(race(server.getsockname()[1])).fileno() == -1


@pytest.mark.parametrize(
    ("host", "by_the_relay", "by_the_client"),
    [("far.test", True, True), ("near.test", False, False), ("127.0.0.1", True, False), ("10.1.2.3", False, True)],
)
def test_which_transport_uses_the_proxy(monkeypatch, host, by_the_relay, by_the_client):
    monkeypatch.setenv("ALL_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", "near.test,10.0.0.0/8")
    for policy, is_used in ((RELAY_POLICY, by_the_relay), (CLIENT_POLICY, by_the_client)):
        expected = ("http://proxy.test:3128", "ALL_PROXY") if is_used else None
        assert chosen_proxy(policy, "https", host, f"{host}:443") == expected
