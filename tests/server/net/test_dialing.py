import asyncio
import socket

import pytest
import trustme

from ratatoskr.server.net import dialing
from ratatoskr.server.net.dialing import Address, UsersProxy, chosen_proxy, dial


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


DIRECT = ["127.0.0.1", "127.9.9.9", "localhost", "app.localhost", "::1", "0.0.0.0", "near.test", "a.near.test"]
DIRECT += ["corp.test", "a.b.wild.test", "port.test", "10.1.2.3", "fd00::1", "2001:db8::7", "192.168.4.4"]
PROXIED = ["far.test", "linear.test", "wild.test", "other-port.test", "11.0.0.1", "localhost.far.test", "2001:db8::8"]


@pytest.mark.parametrize("host", DIRECT + PROXIED)
def test_which_hosts_go_through_the_users_proxy(monkeypatch, host):
    monkeypatch.setenv("ALL_PROXY", "proxy.test:3128")
    names = "Near.test, .corp.test,*.wild.test port.test:443,other-port.test:80"
    monkeypatch.setenv("NO_PROXY", f"{names},10.0.0.0/8,fd00::/8,[2001:db8::7]:443,192.168.*")
    expected = UsersProxy("http", Address("proxy.test", 3128)) if host in PROXIED else None
    assert chosen_proxy("https", Address(host, 443)) == expected


@pytest.mark.parametrize("scheme", ["socks", "socks5", "SOCKS5H"])
def test_a_socks_proxy_has_a_login_and_a_usual_port(monkeypatch, scheme):
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:open%20sesame@proxy.test/")
    expected = UsersProxy("socks5", Address("proxy.test", 1080), "me", "open sesame")
    assert chosen_proxy("http", Address("far.test", 80)) == expected


def test_cacert_adds_to_the_usual_cas(tmp_path, monkeypatch):
    for name in ("usual.pem", "mine.pem"):
        trustme.CA().cert_pem.write_to_path(tmp_path / name)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "usual.pem"))
    assert len(dialing.trusting(tmp_path / "mine.pem").get_ca_certs()) == 2
