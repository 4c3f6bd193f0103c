"""The CPU time that the probe adds to a Python or Node program. The proxy's own time is in proxy_rows.py."""

import os
import resource
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median

from ratatoskr.server.proxy.run import ForwardProxy
from ratatoskr.server.proxy.scope import Scope

_REQUESTS = 300
# Each prints the CPU time of one request in milliseconds, once its connection is open and its code is warm.
_PYTHON_CLIENT = f"""
import httpx, sys, time
client = httpx.Client(trust_env=False)
for _ in range(2):
    start = time.process_time()
    for _ in range({_REQUESTS}):
        client.get(sys.argv[1])
print((time.process_time() - start) * 1e3 / {_REQUESTS})
"""
_NODE_CLIENT = f"""
let start;
for (let round = 0; round < 2; round++) {{
  start = process.cpuUsage();
  for (let n = 0; n < {_REQUESTS}; n++) await (await fetch(process.argv[2])).text();
}}
const used = process.cpuUsage(start);
console.log((used.user + used.system) / 1e3 / {_REQUESTS});
"""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\noak")


def _environments(proxy):
    """The command's variables with the probe, and the same without it."""
    probed = {name: value for name, value in {**os.environ, **proxy.variables}.items() if value is not None}
    left_out = ("PYTHONPATH", "NODE_OPTIONS")
    return probed, {name: value for name, value in probed.items() if name not in left_out}


def _programs(folder, python_source, node_source):
    (folder / "probed.py").write_text(python_source)
    (folder / "probed.mjs").write_text(node_source)
    programs = {"python": [sys.executable, folder / "probed.py"], "node": ["node", folder / "probed.mjs"]}
    return {name: command for name, command in programs.items() if shutil.which(command[0])}


def _cpu_ms(command, environment):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, env=environment, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1e3


def probe_start(folder):
    figures = {}
    with ForwardProxy(Scope(), None) as proxy:
        probed, bare = _environments(proxy)
        for name, command in _programs(folder, "", "").items():
            figures[f"{name}_added_ms"] = median(_cpu_ms(command, probed) - _cpu_ms(command, bare) for _ in range(9))
    return figures


def probe_request(folder):
    figures = {}
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, ForwardProxy(Scope(), None) as proxy:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        for name, command in _programs(folder, _PYTHON_CLIENT, _NODE_CLIENT).items():
            probed, bare = (float(subprocess.check_output([*command, url], env=env)) for env in _environments(proxy))
            figures |= {f"{name}_bare_ms": bare, f"{name}_added_ms": probed - bare}
        server.shutdown()
    return figures
