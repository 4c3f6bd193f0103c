"""The probe in Python."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ratatoskr import probe
from ratatoskr.server.net.dialing import Address
from ratatoskr.server.proxy.forward import DIRECT

CLIENTS = """
import asyncio, http.client, os, urllib.parse, urllib.request
import aiohttp, httpx, httpx2, requests

def with_urllib(url): urllib.request.urlopen(url).read()
def without_proxies(url): urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()
def with_requests(url): requests.get(url)
def with_httpx(url): httpx.get(url, trust_env=False)
async def with_httpx2(url):
    async with httpx2.AsyncClient(trust_env=False) as client:
        await client.get(url)
async def with_aiohttp(url):
    async with aiohttp.ClientSession() as session:
        await session.get(url)

for client in with_urllib, without_proxies, with_requests, with_httpx, with_httpx2, with_aiohttp:
    for base in os.environ["URL"], os.environ["TLS_URL"], "http://127.0.0.1:" + os.environ["CLOSED"]:
        try:
            if waiting := client(f"{base}/{client.__name__}"):
                asyncio.run(waiting)
        except Exception as error:
            print(type(error).__name__)
"""
GET = "import os, urllib.request\ndef get(path): urllib.request.urlopen(os.environ['URL'] + path).read()\n"


def python(version):
    """Another Python, on the PATH or installed by pyenv."""
    for found in [*Path.home().glob(f".pyenv/versions/{version}.*/bin/python"), shutil.which(f"python{version}")]:
        if found and subprocess.run([found, "-V"], capture_output=True).returncode == 0:
            return [str(found)]
    pytest.skip(f"Python {version} is not installed")


def test_every_client_is_recorded_unchanged_and_sees_a_closed_port_as_it_always_does(program):
    errors = program.run(CLIENTS).split()
    assert errors == ["URLError", "URLError", "ConnectionError", "ConnectError", "ConnectError", "ClientConnectorError"]
    answered = [request for request in program.requests if request.url.startswith((program.url, program.tls_url))]
    assert len(answered) == len(program.heads) == 12
    assert all(request.url.endswith(request.frames[0].function) for request in answered)
    assert not [name for head in program.heads for name in head if name.lower().startswith(("ratatoskr", "proxy"))]


def test_each_request_on_a_reused_connection_has_its_own_line(program):
    program.run("""
        import asyncio, http.client, os, aiohttp, httpx
        url = os.environ["URL"]
        plain, client = http.client.HTTPConnection(url[7:]), httpx.Client()
        plain.request("GET", "/a"); plain.getresponse().read()
        plain.request("GET", "/b"); plain.getresponse().read()
        client.get(url + "/c")
        client.get(url + "/d")
        async def main():
            async with aiohttp.ClientSession() as session, httpx.AsyncClient() as client:
                await (await session.get(url + "/e")).read()
                await (await session.get(url + "/f")).read()
                await client.get(url + "/g")
                await client.get(url + "/h")
        asyncio.run(main())
    """)
    assert len(program.requests) == 8
    assert all(f'"{request.url[-2:]}"' in program.line_of(request) for request in program.requests)


def test_the_line_is_found_through_tasks_and_threads(program):
    program.run("""
        import asyncio, os, threading, httpx
        from concurrent.futures import ThreadPoolExecutor
        url, pool = os.environ["URL"], ThreadPoolExecutor(1)
        (thread := threading.Thread(target=httpx.get, args=[url + "/a"])).start()
        thread.join()
        pool.submit(httpx.get, url + "/b").result()
        pool.submit(httpx.get, url + "/c").result()
        async def main():
            async with httpx.AsyncClient() as client:
                first = asyncio.create_task(client.get(url + "/d"))
                second = asyncio.create_task(client.get(url + "/e"))
                await asyncio.gather(first, second)
            await asyncio.to_thread(httpx.get, url + "/f")
        asyncio.run(main())
    """)
    assert len(program.requests) == 6
    assert all(f'"{request.url[-2:]}"' in program.line_of(request) for request in program.requests)


def test_websockets_come_to_the_proxy(program):
    printed = program.run("""
        import asyncio, os, websockets, websockets.sync.client
        async def main():
            await websockets.connect("ws" + os.environ["TLS_URL"][4:] + "/a", proxy=None)
        try: asyncio.run(main())
        except websockets.InvalidStatus as error: print(error.response.status_code)
        try: websockets.sync.client.connect("ws" + os.environ["URL"][4:] + "/b", proxy=None).__enter__()
        except websockets.InvalidStatus as error: print(error.response.status_code)
    """)
    assert printed.split() == ["200", "200"]
    assert ["connect(" in program.line_of(request) for request in program.requests] == [True, True]


def test_a_database_is_reached_directly_and_listed(program, database):
    printed = program.run(f"""
        import socket
        connection = socket.create_connection(("127.0.0.1", {database}))
        print(connection.recv(9).decode(), connection.getpeername()[1])
    """)
    assert printed == f"ready {database}\n" and (Address("127.0.0.1", database), DIRECT) in program.proxy.routes.passed


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_each_event_loop_lists_a_database_and_records_a_client(program, database, loop):
    pytest.importorskip(loop)
    printed = program.run(f"""
        import asyncio, os, httpx, {loop}
        async def main():
            connect = asyncio.get_running_loop().create_connection
            await connect(protocol_factory=asyncio.Protocol, host="127.0.0.1", port={database})
            print((await httpx.AsyncClient().get(os.environ["TLS_URL"])).text)
        {loop}.run(main())
    """)
    assert printed == "oak\n" and list(program.proxy.routes.passed) == [(Address("127.0.0.1", database), DIRECT)]
    assert ["httpx" in program.line_of(request) for request in program.requests] == [True]


def test_each_turn_on_a_socket_has_the_line_that_opened_it(program):
    program.run("""
        import threading, websockets.sync.client, websockets.sync.server
        server = websockets.sync.server.serve(lambda socket: socket.send(socket.recv()), "127.0.0.1", 0)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with websockets.sync.client.connect(f"ws://127.0.0.1:{server.socket.getsockname()[1]}") as socket:
            socket.send("oak")
            socket.recv()
    """)
    assert ["connect(" in program.line_of(request) for request in program.requests] == [True, True]


def test_a_client_with_a_ca_of_its_own_is_passed_on_unread(program):
    printed = program.run("""
        import os, requests
        session = requests.Session()
        session.verify = "ca.pem"
        print(session.get(os.environ["TLS_URL"]).text)
    """)
    assert (printed, program.requests) == ("oak\n", [])


def test_a_request_names_its_test_and_process(program):
    source = GET + "def test_oak():\n    get(f'/{os.getpid()}')\n"
    program.variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    program.run(source, command=[sys.executable, "-m", "pytest", "-p", "no:cacheprovider"])
    (request,) = program.requests
    assert (request.test, request.url) == ("app.py::test_oak", f"{program.url}/{request.process}")
    assert [frame.function for frame in request.frames] == ["get", "test_oak"]


def test_the_program_has_its_real_base_url_and_a_compiled_child_the_redirected_one(program, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{program.tls_url}/v1")
    printed = program.run("""
        import os, subprocess, sys
        print(os.environ["OPENAI_BASE_URL"], flush=True)
        subprocess.run("echo $OPENAI_BASE_URL", shell=True)
        child = [sys.executable, "-c", "import os; print(os.environ['OPENAI_BASE_URL'])"]
        subprocess.run(child, env={**os.environ, "PYTHONPATH": "src"})
    """)
    real = f"{program.tls_url}/v1"
    assert printed.split() == [real, program.proxy.variables["OPENAI_BASE_URL"], real]


@pytest.mark.parametrize("version", ["3.9", "3.11", "3.13"])
def test_uncaught_exceptions_are_recorded_once_each(program, version):
    source = """
        import asyncio, sys, threading
        sys.excepthook = lambda *details: None
        def in_thread(): raise KeyError("thread")
        async def in_task(): raise OSError("task")
        async def main():
            asyncio.ensure_future(in_task())
            await asyncio.sleep(0)
        (thread := threading.Thread(target=in_thread)).start()
        thread.join()
        asyncio.run(main())
        import json; json.loads("oak")
    """
    program.run(source, command=python(version))
    assert [(raised.type, raised.caught) for raised in program.exceptions] == [
        ("KeyError", False),
        ("OSError", False),
        ("JSONDecodeError", False),
    ]
    crash = program.exceptions[-1]
    assert "json.loads" in program.line_of(crash) and crash.frames[0].library and "Traceback" in crash.traceback


def test_a_caught_exception_is_recorded_at_its_line_a_few_times_between_requests(program):
    source = (
        GET
        + """
def tool(sku): return sku.uppercase()
for attempt in range(2):
    for _ in range(1000):
        try: tool("a-1")
        except Exception: os.path.exists("/no/such/file")
        try: None.upper()
        except (OSError, AttributeError): pass
    get("/")
"""
    )
    program.run(source, command=python("3.13"))
    found = [(raised.type, raised.caught, raised.frames[0].function) for raised in program.exceptions]
    assert found == [("AttributeError", True, "tool")] * 6
    assert program.exceptions[2].t <= program.requests[0].t <= program.exceptions[3].t


def test_a_message_is_not_readable_on_the_disk(program):
    printed = program.run("""
        import os, threading
        (thread := threading.Thread(target=int, args=["not for the disk"])).start()
        thread.join()
        print(open(os.environ["RATATOSKR_PROBE_FOLDER"] + "/reports").read())
    """)
    assert "encrypted" in printed and "disk" not in printed and "not for the disk" in program.exceptions[0].message
    assert not os.path.exists(program.proxy.variables["RATATOSKR_PROBE_FOLDER"])


@pytest.mark.parametrize(("version", "is_probed"), [("2.7", False), ("3.8", False), ("3.9", True)])
def test_the_users_sitecustomize_and_path_are_kept(program, monkeypatch, version, is_probed):
    (program.folder / "mine").mkdir()
    (program.folder / "mine" / "sitecustomize.py").write_text("WHOSE = 'mine'")
    monkeypatch.setenv("PYTHONPATH", str(program.folder / "mine"))
    source = """
        import sys, sitecustomize
        print("%s %s %s" % (sitecustomize.WHOSE, sys.path[1], "_ratatoskr_probe" in sys.modules))
    """
    printed = program.run(source, command=[*python(version), "-B"])  # Python 2 would leave a .pyc in the source
    assert (printed, program.stderr) == (f"mine {program.folder / 'mine'} {is_probed}\n", "")


def test_a_process_that_outlives_the_run_connects_directly(program):
    program.run("pass")
    variables = {**program.variables, **{name: value for name, value in program.proxy.variables.items() if value}}
    done = subprocess.run([sys.executable, "-c", GET + "get('/')"], env=variables, capture_output=True)
    assert (done.stderr, len(program.heads)) == (b"", 1)


def test_without_the_probe_the_runtime_is_left_alone(program):
    assert program.run("import sys; print('_ratatoskr_probe' in sys.modules)", probes=False) == "False\n"


def test_the_probe_imports_only_the_standard_library():
    imported = set()
    for path in Path(probe.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module)
    assert {"os"} <= {name.partition(".")[0] for name in imported} <= sys.stdlib_module_names
