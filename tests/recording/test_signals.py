import signal
import subprocess
import sys

import pytest

from ratatoskr.recording.packing import sibling
from tests.support import chat_reply, exchange, saved

# The command itself, which sends itself the signal once its temporary file holds something.
STOPPED_WHILE_WRITING = """
import signal, sys
from ratatoskr.cli import main
from ratatoskr.share.export import markdown
from ratatoskr.recording import packing

number = int(sys.argv.pop())
signal.signal(number, signal.SIG_DFL)  # tests that run under nohup would pass on an ignored SIGHUP

def write_all(file, data, write=packing.write_all):
    write(file, data)
    signal.raise_signal(number)

def pieces(*arguments):
    yield "# A title"
    signal.raise_signal(number)

packing.write_all, markdown.markdown = write_all, pieces
main()
"""


@pytest.mark.parametrize(
    ("command", "number"),
    [
        ("pack in.sse.zst", signal.SIGTERM),
        ("pack in.sse.zst", signal.SIGHUP),
        ("export in.sse.zst -o out.sse.zst", signal.SIGHUP),
        ("export in.sse.zst -o out.md", signal.SIGTERM),
    ],
)
def test_a_signal_leaves_no_temporary_file_and_still_ends_the_process(tmp_path, command, number):
    (folder := tmp_path / "work").mkdir()
    original = saved(folder / "in.sse.zst", exchange(chat_reply("High tide."))).read_bytes()
    arguments = [sys.executable, "-c", STOPPED_WHILE_WRITING, *command.split(), str(int(number))]
    ended = subprocess.run(arguments, cwd=folder, capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (-number, b"")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"in.sse.zst": original}


def test_a_program_s_own_handling_of_signals_is_kept(tmp_path):
    before = signal.getsignal(signal.SIGTERM), signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as under nohup
    try:
        with sibling(tmp_path / "out") as (temporary, _):
            signal.raise_signal(signal.SIGHUP)
            assert temporary.exists()
        assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGHUP)) == (before[0], signal.SIG_IGN)
    finally:
        signal.signal(signal.SIGHUP, before[1])
