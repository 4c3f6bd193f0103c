from contextlib import ExitStack

import pytest

from ratatoskr.core.wire.faults import parse_faults
from ratatoskr.server.net.upstream import Upstream
from ratatoskr.server.proxy.run import ForwardProxy
from ratatoskr.server.proxy.scope import Scope
from ratatoskr.server.proxy.server import ProxyServer
from tests.server.proxy.rig import CA, Sockets, notes


@pytest.fixture
def sockets():
    with ExitStack() as cleanup:
        yield Sockets(cleanup)


@pytest.fixture
def start(sockets):
    """Starts proxies, and fails the test if one of them met a bug of its own."""
    started = []

    def start(url=sockets.url, cacert=None, faults=(), **options):
        started.append(ProxyServer(Upstream(url, cacert), None, faults=parse_faults(faults), **options))
        return started[-1]

    yield start
    for proxy in started:
        proxy.close()
        assert notes(proxy.path, "task-failed") == []


@pytest.fixture
def forward(sockets, cacert):
    """Starts the proxies of runs. By default, the test's own socket is a model's host."""
    started = []

    def forward(hosts=(f"localhost:{sockets.port}",), cacert=cacert, faults=(), **options):
        started.append(ForwardProxy(Scope(hosts, cacert, **options), None, faults=parse_faults(faults)))
        return started[-1]

    yield forward
    for proxy in started:
        proxy.close()
        assert notes(proxy.path, "task-failed") == []


@pytest.fixture
def proxy(start):
    return start()


@pytest.fixture
def cacert(tmp_path):
    CA.cert_pem.write_to_path(tmp_path / "ca.pem")
    return tmp_path / "ca.pem"
