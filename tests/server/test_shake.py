import shlex
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.core.narrowing import narrowed
from ratatoskr.server.shake import FramedBody, framings, split_specs
from tests.server.stub.clients import CHAT, chunked, on_the_wire, serving
from tests.support import SSE, exchange, run, saved, sse

EVENTS = [sse({"t": "café"}, "text"), sse({"t": "!"}, "text")]
# It starts quickly: a bare socket, and no site-packages.
CLIENT = f"""
import os, re, socket, sys
reply = socket.create_connection(("127.0.0.1", int(os.environ["RATATOSKR_URL"].rpartition(":")[2])))
reply.sendall(b"POST {CHAT} HTTP/1.1\\r\\n\\r\\n")
reply = reply.makefile("rb")
while reply.readline().strip(): pass
chunks = []
while size := int(reply.readline(), 16): chunks.append(reply.read(size + 2)[:-2])
def show(text): print([re.sub(r"data:|\\s", "", event) for event in re.findall(r"(?:data:.*\\n)+", text)])
"""
SOUND = "show(b''.join(chunks).decode())"
DECODES_EACH_CHUNK = "show(''.join(chunk.decode(errors='replace') for chunk in chunks))"


@pytest.fixture
def shake(tmp_path):
    def shaken(program, *options):
        file = tmp_path / "a b.sse.zst"
        saved(file, exchange(EVENTS))
        return run("shake", file, *options, "--", sys.executable, "-IS", "-X", "utf8", "-c", program)

    return shaken


def test_a_sound_client_passes(shake):
    result = shake(CLIENT + SOUND + "; print(os.environ['RATATOSKR_URL'])")
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout.endswith(b"The same result under 9 framings.\n")


def test_a_client_that_decodes_each_chunk_is_caught_and_the_serve_line_shows_it(shake, tmp_path):
    result = shake(CLIENT + DECODES_EACH_CHUNK)
    lines = result.stdout.decode().splitlines()
    assert result.returncode == 1
    assert [line for line in lines if line.startswith("FAILS")] == [
        "FAILS  a split inside a UTF-8 character",
        "FAILS  one byte a write",
    ]
    assert any(r"caf\xc3 ┃ \xa9" in line for line in lines)
    (line,) = (shlex.split(line) for line in lines if "ratatoskr serve" in line)
    assert line[2] == str(tmp_path / "a b.sse.zst")
    with serving(tmp_path / "a b.sse.zst", faults=line[-1:]) as (stub, _):
        at = EVENTS[0].index(b"\xa9")
        assert on_the_wire(stub)[1] == chunked(EVENTS[0][:at], EVENTS[0][at:], EVENTS[1], b"")


@pytest.mark.parametrize(
    ("program", "options", "said"),
    [
        (CLIENT + "print(os.urandom(8).hex())", [], b"varies by itself"),
        ("import sys; sys.exit('no key')", [], b'no request came, and the command exited with 1 after "no key"'),
        (CLIENT.replace(CHAT, "/x").partition("chunks =")[0], [], b"no reply for POST /x; expected POST /v1/chat"),
        ("import time; time.sleep(50)", ["--timeout", "0.05"], b"still running after 0.05 s"),
    ],
    ids=["varies", "no request", "wrong path", "hangs"],
)
def test_what_cannot_be_shaken_says_why(shake, program, options, said):
    result = shake(program, *options)
    assert result.returncode == 2
    assert said in result.stderr


def test_a_difference_that_does_not_happen_again_is_not_blamed_on_a_framing(shake, tmp_path):
    count_runs = f"runs = open({str(tmp_path / 'runs')!r}, 'ab'); runs.write(b'.'); "
    result = shake(CLIENT + count_runs + "print(runs.tell() == 3)")
    assert result.returncode == 2
    assert b"varies by itself" in result.stderr


def test_status_only_ignores_the_output(shake):
    result = shake(CLIENT + "print(os.urandom(8).hex()); sys.exit(b'data: ' not in b''.join(chunks))", "--status-only")
    assert [line for line in result.stdout.splitlines() if b"FAILS" in line] == [b"FAILS  no space after the colon"]


@given(st.integers(1, 300).flatmap(lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), min_size=1))))
def test_narrowing_finds_the_first_split_that_is_enough_alone(case):
    count, culprits = case
    assert list(narrowed(range(count), lambda splits: bool(culprits & set(splits)))) == [min(culprits)]


def test_narrowing_keeps_splits_that_only_fail_together():
    assert list(narrowed(range(100), lambda splits: {40, 43} <= set(splits))) == [40, 41, 42, 43]


def test_splits_are_spelled_as_faults():
    splits = [(0, 3), *((0, at) for at in range(9, 20)), (1, 20)]
    assert split_specs(splits, name_requests=True) == [
        "split@byte:3,request=0",
        "split@byte:9-19,request=0",
        "split@byte:20,request=1",
    ]


def test_a_framing_that_would_change_nothing_is_left_out():
    def why_skipped(body):
        return {framing.name for framing in framings({0: body}) if framing.why_skipped}

    assert why_skipped(FramedBody(SSE, EVENTS)) == set()
    assert why_skipped(FramedBody("application/x-ndjson", [b'{"a": 1}\n', b'{"a": 2}\n'])) == {
        "a split inside a UTF-8 character",
        "keep-alive comments",
        "data on two lines",
        "no space after the colon",
    }
