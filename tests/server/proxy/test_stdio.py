import json
import re
import subprocess
import sys

import pytest

from ratatoskr import open_recording
from ratatoskr.core.records import Log
from ratatoskr.server.proxy.child import Child
from ratatoskr.server.proxy.run import ForwardProxy
from ratatoskr.server.proxy.scope import Scope
from tests.server.proxy.rig import stored

STAND_IN = [sys.executable, "-m", "ratatoskr", "proxy", "--stdio"]
SERVER = """
import json, sys
first, second = (json.loads(sys.stdin.readline()) for _ in "12")
print("starting up")
print("a log line", file=sys.stderr)
print(json.dumps({"jsonrpc": "2.0", "id": second["id"], "result": {"content": [{"type": "text", "text": "low"}]}}))
exit(3)
"""
CALLS = "".join(
    json.dumps({"jsonrpc": "2.0", "id": n, "method": "tools/call", "params": {"name": "tide"}}) + "\n" for n in (1, 2)
)


def test_a_server_is_relayed_and_its_faults_are_found(tmp_path):
    command = [*STAND_IN, "-o", path := tmp_path / "f.sse.zst", "--", sys.executable, "-c", SERVER]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True) as server:
        print(CALLS, end="", file=server.stdin, flush=True)
        assert server.wait() == 3 and "a log line\n" in server.stderr.read()
        assert server.stdout.readline() == "starting up\n" and json.loads(server.stdout.read())["id"] == 2
    with open_recording(path) as recording:
        assert [(t.dialect, t.text, t.status) for t in recording.turns()] == [
            ("mcp", "", "cut"),
            ("mcp", "low", "done"),
        ]
        assert {"not-json-rpc", "no-response-to-rpc"} <= {each.code for each in recording.findings()}
    assert [line.text for line in stored(path, Log)] == ["a log line"]


@pytest.mark.skipif(sys.platform != "linux", reason="only there does it find the run")
def test_under_run_it_lands_in_the_same_recording_with_no_environment(tmp_path, capfd):
    (calls := tmp_path / "calls").write_text(CALLS)
    with ForwardProxy(Scope(), None) as proxy, calls.open() as stdin:
        assert proxy.run(Child(["env", "-i", *STAND_IN, "--", sys.executable, "-c", SERVER]), stdin=stdin) == 3
    with open_recording(proxy.path) as recording:
        assert [t.text for t in recording.turns()] == ["", "low"] and '"low"' in capfd.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="only there does it find the run")
def test_under_run_a_key_that_only_the_server_was_given_is_masked_in_its_log():
    logs_its_key = "import os, sys; print('using', os.environ['GROVE_TOKEN'], file=sys.stderr)"
    command = ["env", "GROVE_TOKEN=7Qw4Zr9Lm2Kp4Vb8Nc6H", *STAND_IN, "--", sys.executable, "-c", logs_its_key]
    with ForwardProxy(Scope(), None) as proxy:
        assert proxy.run(Child(command), stdin=subprocess.DEVNULL) == 0
    (line,) = stored(proxy.path, Log)
    assert re.fullmatch(r"using \[masked-\d+\]", line.text)
