"""A rerun of a recording that holds tools' traffic."""

from ratatoskr.core.records import Request
from ratatoskr.server.proxy.child import Child
from ratatoskr.server.proxy.run import ForwardProxy
from ratatoskr.server.proxy.scope import Scope
from tests.server.proxy.rig import stored
from tests.server.rerun.rig import app, model_server, record, rerunner

POST = """
import json, sys, urllib.request
def post(url):
    body = json.dumps({"messages": [{"content": "order"}]}).encode()
    return json.load(urllib.request.urlopen(url, body))["choices"][0]["message"]["content"]
"""
ORDER = POST + "for url in sys.argv[1:]: print(post(url))"
GATEWAY = f"""{POST}
import http.server, os, threading
class Gateway(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + (sys.argv[2] + post(sys.argv[1])).encode())
server = http.server.HTTPServer(("127.0.0.1", 0), Gateway)
threading.Thread(target=server.handle_request).start()
print(urllib.request.urlopen(f"http://127.0.0.1:{{server.server_port}}").read().decode())
"""


def url_of(server):
    return f"http://127.0.0.1:{server.server_port}/orders"


def test_a_tools_request_is_replayed_and_an_allowed_passed_host_stays_unread(capfd):
    with model_server() as shop, model_server() as private:
        command = app(ORDER, url_of(shop), url_of(private))
        with ForwardProxy(Scope(passed=[f"127.0.0.1:{private.server_port}"]), None) as proxy:
            proxy.run(Child(command))
        with rerunner(proxy.path, command, allowed=[f"localhost:{private.server_port}"]) as runner:
            outcome = runner.run(None, None)
    assert (shop.asked, private.asked, outcome.exit_status(strict=True)) == (["order"], ["order"] * 2, 0)
    assert capfd.readouterr().out.split() == ["ORDER"] * 4
    assert [(request.url, request.tool) for request in stored(outcome.proxy.path, Request)] == [(url_of(shop), True)]


def test_the_commands_own_server_runs_for_real(capfd):
    with model_server() as shop:
        path = record(app(GATEWAY, url_of(shop), "old-"))
        with rerunner(path, app(GATEWAY, url_of(shop), "new-")) as runner:
            outcome = runner.run(None, None)
    assert capfd.readouterr().out.split() == ["old-ORDER", "new-ORDER"]
    assert (shop.asked, outcome.exit_status(strict=True)) == (["order"], 0)
