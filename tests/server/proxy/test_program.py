"""What `run` records of the command itself, and what the command keeps."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

from ratatoskr import open_recording
from ratatoskr.core.records import Exit, Output, Start
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.server.proxy import output
from tests.server.rerun.rig import CHATS, app, model_server, record, rerunner
from tests.support import wait_for

RUN = [sys.executable, "-m", "ratatoskr", "run", "-o", "a.sse.zst", "--"]
SECRET = "Zq7Lm2Vb9Xc4Nr8Tt5w"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model(monkeypatch):
    with model_server() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        yield server


def records_of(path, kind):
    with RecordingReader.open(path) as reader:
        return [record for record in reader.records() if isinstance(record, kind)]


def test_streams_stay_apart_and_unchanged_and_stdin_is_the_commands(tmp_path, capfdbinary):
    (typed := tmp_path / "typed").write_bytes(b"caf\xc3\xa9 \xff\r\n")
    with typed.open() as stdin:
        path = record(["sh", "-c", "cat; printf oops >&2; exit 3"], stdin=stdin)
    assert capfdbinary.readouterr() == (b"caf\xc3\xa9 \xff\r\n", b"oops")
    with open_recording(path) as recording:
        assert (recording.output("stdout"), recording.output("stderr")) == ("café �\n", "oops")
        assert (recording.program().exit, recording.program().exception) == (3, None)
        assert [finding.code for finding in recording.findings()] == ["program-failed"]


def test_streams_that_go_to_one_file_keep_their_order(tmp_path):
    with (tmp_path / "log").open("w") as log:
        path = record(["sh", "-c", "for n in $(seq 200); do echo $n; echo $n >&2; done"], stdout=log, stderr=log)
    expected = "".join(f"{n}\n{n}\n" for n in range(1, 201))
    with open_recording(path) as recording:
        assert recording.output() == (tmp_path / "log").read_text() == expected


def test_the_start_has_the_users_base_urls_without_their_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://me:{SECRET}@127.0.0.1:9/v1")
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    (start,) = records_of(record(["true"]), Start)
    assert (start.folder, start.time_zone) == (str(tmp_path), "Asia/Tokyo")
    assert start.variables["OPENAI_BASE_URL"].endswith("@127.0.0.1:9/v1") and SECRET not in str(start)


def test_a_key_from_the_environment_is_masked_across_reads_and_in_a_traceback(monkeypatch, capfd):
    monkeypatch.setenv("ACME_API_KEY", SECRET)
    source = "import os, time\nkey = os.environ['ACME_API_KEY']\n"
    source += "for letter in f'using {key} now': os.write(1, f'\\x1b[32m{letter}'.encode()); time.sleep(0.002)\n"
    source += "raise ValueError(key)"
    path = record(app(source))
    assert capfd.readouterr().out.replace("\x1b[32m", "") == f"using {SECRET} now"
    assert SECRET not in str(records_of(path, object))
    with open_recording(path) as recording:
        assert recording.output("stdout").startswith("using [masked-")
        assert recording.program().exception.type == "ValueError"


def test_a_line_that_is_too_long_to_hold_is_not_cut_inside_a_key(monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", SECRET)
    monkeypatch.setattr(output, "_LONGEST_LINE", 20)
    source = "import os, time\nfor letter in ('with %(ACME_API_KEY)s ' % os.environ) * 3:\n"
    stored = records_of(record(app(source + "    os.write(1, letter.encode()); time.sleep(0.001)")), Output)
    assert re.fullmatch(r"(with \[masked-\d\] ){3}", "".join(piece.text for piece in stored))


def test_a_flood_keeps_its_start_and_its_end_and_counts_the_rest(monkeypatch, capfd):
    monkeypatch.setattr(output, "KEPT_AT_EACH_END", 1000)
    stored = records_of(record(["seq", "100000"]), Output)
    whole = capfd.readouterr().out
    (gap,) = [index for index, piece in enumerate(stored) if piece.skipped]
    start, end = ("".join(piece.text for piece in pieces) for pieces in (stored[:gap], stored[gap:]))
    assert whole.startswith(start) and whole.endswith(f"\n{end}") and start.endswith("\n") and end.endswith("100000\n")
    assert 1000 <= len(start) < 1010 and len(start) + stored[gap].skipped + len(end) == len(whole)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("json.loads(messages[-1]['content'])", (1, None, "JSONDecodeError")),
        ("os.kill(os.getpid(), 9)", (None, "SIGKILL", None)),
    ],
)
def test_a_crash_is_an_error_about_the_last_reply_and_a_rerun_records_it_too(model, ending, expected):
    command = app(CHATS + ending, "oak,elm")
    with rerunner(path := record(command), command) as again:
        second = again.run(None, None).proxy.path
    for made in (path, second):
        with open_recording(made) as recording:
            program = recording.program()
            assert (program.exit, program.signal, program.exception and program.exception.type) == expected
            (crash,) = [finding for finding in recording.findings() if finding.severity == "error"]
            assert (crash.code, crash.turn) == ("program-crashed", 1) and '"ELM"' in crash.evidence


def test_inherited_descriptors_are_kept_and_a_closed_reader_stops_the_command(tmp_path):
    ran = subprocess.run(["bash", "-c", '"$@" cat <(yes) | head -1', "-", *RUN], capture_output=True, text=True)
    assert ran.stdout == "y\n" and "warning[program-stopped]" in ran.stderr
    assert records_of(tmp_path / "a.sse.zst", Exit)[0].signal == "SIGPIPE"


def test_a_child_that_outlives_the_command_keeps_its_pipes_and_its_proxy(model, tmp_path):
    child = app(f"import sys; sys.stdin.read()\n{CHATS}", "oak")
    parent = app("import subprocess, sys; subprocess.Popen(sys.argv[1:]); sys.exit(4)", *child)
    with subprocess.Popen([*RUN, *parent], stdin=-1, stdout=-1, stderr=-1, text=True) as running:
        assert running.wait(30) == 4
        with open_recording(tmp_path / "a.sse.zst") as recording:
            assert recording.losses == [] and recording.program().exit == 4
        out, errors = running.communicate(timeout=30)
    assert out == "OAK\n" and "left 1 process running" in errors


def test_a_daemon_does_not_hold_the_callers_pipes_through_us(model, tmp_path):
    os.mkfifo("go")
    daemon = app(f"open('go').read()\n{CHATS}", "oak")
    ran = subprocess.run([*RUN, "sh", "-c", '"$@" >log 2>&1 &', "-", *daemon], capture_output=True, timeout=30)
    assert ran.returncode == 0
    (tmp_path / "go").write_text("")
    wait_for(lambda: (tmp_path / "log").read_text() == "OAK\n")


INTERACTIVE = """
import os, signal, time
signal.signal(signal.SIGWINCH, lambda *_: os.write(1, b"columns %d\\n" % os.get_terminal_size().columns))
print("terminal", [os.isatty(n) for n in range(3)], flush=True)
print("read", open("/dev/tty").readline().strip().upper(), flush=True)
while True:
    time.sleep(0.02)  # Python would miss a signal that came just before one long wait
"""


def test_an_interactive_program_keeps_its_terminal_its_size_and_ctrl_c(tmp_path):
    master, slave = pty.openpty()
    modes, seen = termios.tcgetattr(slave), bytearray()

    def expect(text):
        while text not in seen:
            assert select.select([master], [], [], 15)[0], seen
            seen.extend(os.read(master, 4096))

    login = app("import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])", *RUN, *app(INTERACTIVE))
    running = subprocess.Popen(login, stdin=slave)
    try:
        expect(b"terminal [True, True, True]\r\n")
        os.write(master, b"oak\r")
        expect(b"read OAK\r\n")
        termios.tcsetwinsize(master, (30, 123))
        expect(b"columns 123\r\n")
        os.write(master, b"\x03")
        expect(b"warning[program-stopped]")
        assert running.wait(30) == 128 + signal.SIGINT and termios.tcgetattr(master) == modes
    finally:
        running.kill()
        for descriptor in (master, slave):
            with suppress(OSError):
                os.close(descriptor)
    with open_recording(tmp_path / "a.sse.zst") as recording:
        assert "oak\nread OAK\n" in recording.output()


WITHOUT_UNIX = """
import asyncio, os, select, signal, socket, subprocess, sys, sysconfig, uuid, psutil, ssl, typer
from functools import partial
from ratatoskr.cli import main
socket.socketpair = partial(socket.socketpair, socket.AF_UNIX)  # Windows has one of its own
for module, names in {os: "fork openpty setsid killpg", select: "poll", socket: "AF_UNIX", signal: "SIGWINCH"}.items():
    for name in names.split():
        delattr(module, name)
sys.modules.update(dict.fromkeys(["fcntl", "termios", "tty", "resource"]))
from types import SimpleNamespace
from ratatoskr.server.net import foreground
from ratatoskr.server.proxy import child
sys.platform, real = "win32", sys.platform
from ratatoskr.server.proxy import worker
sys.platform = real
from ratatoskr.server.proxy import output, stdio
child.sys = output.sys = stdio.sys = SimpleNamespace(platform="win32")
main()
"""


def test_it_runs_without_what_windows_lacks(model, tmp_path):
    command = app(WITHOUT_UNIX, *RUN[3:], *app(CHATS + "1 / 0", "oak"))
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (1, "OAK\n"), ran.stderr
    assert "error[program-crashed] in turn 0" in ran.stderr and "ZeroDivisionError" in ran.stderr


def test_the_test_that_started_a_run_is_not_the_test_of_its_turns(model):
    assert os.environ["PYTEST_CURRENT_TEST"]
    with open_recording(record(app(CHATS, "a"))) as recording:
        assert [turn.test for turn in recording.turns()] == [None]
