"""Show that nothing already shown or relayed is lost, and that nothing crashes, when things go wrong.

    python tools/faults.py [SCENARIO...] [--seed N] [--kills N] [--flips N] [--small-disk FOLDER]

The seed fixes each choice of moment and bit; the operating system's scheduling still varies.
"""

import argparse
import gzip
import http.client
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import zstandard
from faults_rig import Broken, Command, Rig, body_of, events, read, require, wait_for

from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Chunk, Gap, Header, Request
from ratatoskr.recording.packing import pack
from ratatoskr.recording.writer import Writer
from ratatoskr.timeline.indexer import Indexer

MEMORY_CAP, SECONDS_CAP = 400 * MIB, 30
ROOM_LEFT = 50_000
# Python's wall clock goes back a day, then forward two, a few times a second.
JUMPING_CLOCK = """
import time
real = time.time
time.time = lambda: real() + (86400 if int(time.monotonic() * 20) % 2 else -86400)
time.time_ns = lambda: int(time.time() * 1e9)
from ratatoskr.cli import main
main()
"""


def kills(rig: Rig) -> str:
    """kill -9 while recording, relaying, closing and packing."""
    ways = [kill_proxy, kill_record, kill_pack, kill_closing_proxy]
    mid_pack = 0
    for number in range(rig.options.kills):
        path = rig.new_path()
        seen, sent = ways[number % len(ways)](rig, path)
        records, reader = read(path)
        kept = body_of(records)
        require(not reader.damaged, f"kill {number} left a damaged file")
        require(kept.startswith(seen), f"kill {number} kept {len(kept)} bytes of the {len(seen)} that were seen")
        require(sent.startswith(kept), f"kill {number} left bytes that were never sent")
        mid_pack += len(list(path.parent.iterdir())) > 1
        pack(path)
        require(body_of(read(path)[0]) == kept, f"packing after kill {number} changed the bytes")
        require(list(path.parent.iterdir()) == [path], f"kill {number} left a file that the next pack did not remove")
    return f"{rig.options.kills} kills, {mid_pack} of them with the packed copy half made; nothing seen was lost"


def kill_proxy(rig: Rig, path: Path) -> tuple[bytes, bytes]:
    proxy, relayed = rig.proxy(path), bytearray()
    with rig.get(proxy, "/3000/0.0005") as response:
        killer = threading.Timer(rig.chance.uniform(0, 0.3), proxy.process.kill)
        killer.start()
        with suppress(OSError, http.client.HTTPException):
            while data := response.read1():
                relayed += data
    killer.join()
    proxy.kill()
    return bytes(relayed), events(3000)


def kill_record(rig: Rig, path: Path) -> tuple[bytes, bytes]:
    record, shown = rig.record("/300/0.0005", path), b""
    with rig.follow(path) as follower:
        moment = time.monotonic() + rig.chance.uniform(0, 0.4)
        while time.monotonic() < moment:
            shown += body_of(follower.records())
            time.sleep(0.001)
        record.kill()
    return shown, events(300)


def kill_pack(rig: Rig, path: Path) -> tuple[bytes, bytes]:
    writer = Writer(path, Header(origin="synthetic"))
    writer.append(Request(0, 0))
    for line in events(3000).splitlines(keepends=True):
        writer.append(Chunk(writer.now(), 0, line))
    writer.close(repack=False)
    _kill_once_packing(rig, rig.start("pack", path), path, 0.12)
    return events(3000), events(3000)


def kill_closing_proxy(rig: Rig, path: Path) -> tuple[bytes, bytes]:
    proxy = rig.proxy(path)
    with rig.get(proxy, "/3000/0") as response:
        relayed = response.read()
    proxy.process.terminate()
    _kill_once_packing(rig, proxy, path, 0.02)
    return relayed, events(3000)


def _kill_once_packing(rig: Rig, command: Command, path: Path, within: float) -> None:
    wait_for(lambda: len(list(path.parent.iterdir())) > 1 or command.process.poll() is not None, "packing to begin")
    time.sleep(rig.chance.uniform(0, within))
    command.kill()


def full_disk(rig: Rig) -> str:
    """The stream goes on, with a warning and a gap that accounts for every byte."""
    small_disk, sent = rig.options.small_disk, events(4000)
    if not small_disk and not hasattr(resource, "prlimit"):
        return "skipped: this system needs --small-disk"
    with tempfile.TemporaryDirectory(dir=small_disk or rig.folder) as folder:
        proxy = rig.proxy(path := Path(folder, "proxy.sse.zst"))
        with _nearly_full(rig, proxy, path), rig.get(proxy, "/4000/0") as response:
            require(response.read() == sent, "the full disk changed what the proxy relayed")
            wait_for(lambda: b"cannot write" in proxy.errors, "the proxy's warning")
        proxy.process.terminate()
        proxy.finish(0)
        _require_accounted_for(path, sent, "the proxy")
    with tempfile.TemporaryDirectory(dir=small_disk or rig.folder) as folder:
        record = rig.record("/4000/0?hold=0,3999", path := Path(folder, "record.sse.zst"))
        wait_for(rig.upstream.holding.is_set, "the request")
        with _nearly_full(rig, record, path):
            rig.upstream.release()
            wait_for(lambda: b"cannot write" in record.errors, "record's warning")
        rig.upstream.release()
        record.finish(2)
        _require_accounted_for(path, sent, "record")
    return f"proxy and record went on, warned, and marked the gap ({'a real disk' if small_disk else 'RLIMIT_FSIZE'})"


@contextmanager
def _nearly_full(rig: Rig, command: Command, path: Path) -> Iterator[None]:
    """A real disk stays full. A size limit is lifted again, since the writer's reserve frees nothing under one."""
    if rig.options.small_disk:
        free = shutil.disk_usage(path.parent).free
        require(free < 256 * MIB, f"{rig.options.small_disk} is not a small disk, so it was not filled")
        path.with_name("filler").write_bytes(bytes(max(free - ROOM_LEFT, 0)))
        yield
    else:
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(command.process.pid, resource.RLIMIT_FSIZE, (ROOM_LEFT, usual[1]))
        yield
        resource.prlimit(command.process.pid, resource.RLIMIT_FSIZE, usual)


def _require_accounted_for(path: Path, sent: bytes, name: str) -> None:
    records, reader = read(path)
    chunks = [record for record in records if isinstance(record, Chunk)]
    lost = sum(record.size for record in records if isinstance(record, Gap))
    require(reader.state == "closed" and not reader.damaged, f"{name} did not close its file")
    require(all(sent.startswith(chunk.data, chunk.offset) for chunk in chunks), f"{name} kept wrong bytes")
    require(lost > 0 and len(body_of(chunks)) + lost == len(sent), f"{name}'s gaps do not add up to what is missing")


def flipped_bits(rig: Rig) -> str:
    """One bit anywhere in a live or a packed file."""
    packed, live, flipped = rig.new_path(), rig.new_path(), rig.new_path()
    record = rig.record("/12000/0?hold=0", packed)
    wait_for(rig.upstream.holding.is_set, "the request")
    os.link(packed, live)  # which keeps the file as it was before packing
    rig.upstream.release()
    record.finish(0)
    sent = events(12000)
    for number in range(rig.options.flips):
        data = bytearray((live, packed)[number % 2].read_bytes())
        at = rig.chance.randrange(len(data) if number % 3 else 600)  # the header and first table are a tiny share
        data[at] ^= 1 << rig.chance.randrange(8)
        flipped.write_bytes(data)
        cat = rig.start("cat", flipped).finish(0)
        require(cat.output == sent or b"warning" in cat.errors, f"a flip at byte {at} changed the output silently")
        chunks = [chunk for chunk in read(flipped)[0] if isinstance(chunk, Chunk)]
        require(all(sent.startswith(chunk.data, chunk.offset) for chunk in chunks), f"a flip at {at} gave wrong bytes")
        require(len(sent) - len(cat.output) < 1.1 * MIB, f"a flip at byte {at} lost more than a block")
        rig.start("show", flipped, "--json").finish(0)
    return f"{rig.options.flips} flips; none gave a wrong byte, lost more than its block or lost anything unreported"


def followed_file(rig: Rig) -> str:
    """The follower is the reader and indexer that the dashboard uses."""
    for fate in ("packed", "deleted", "replaced"):
        path, other = rig.new_path(), rig.new_path()
        record = rig.record("/200/0?hold=100", path)
        with rig.follow(path) as follower:
            indexer = Indexer(follower)
            wait_for(rig.upstream.holding.is_set, "half of the stream")
            indexer.advance()
            if fate == "deleted":
                path.unlink()
            elif fate == "replaced":
                other.write_bytes(b"another file")
                other.replace(path)
            rig.upstream.release()
            record.finish(0 if fate == "packed" else 2)
            indexer.advance()
            require(indexer.timeline.streams[0].body() == events(200), f"the follower of a {fate} file lost bytes")
            require(follower.state == "closed", f"the follower of a {fate} file did not see it end")
        require(fate == "packed" or b"deleted or replaced" in record.errors, f"no word of it: {record.errors!r}")
        require(fate != "replaced" or path.read_bytes() == b"another file", "record overwrote the file in its place")
    return "a follower read every byte of a file that was packed, deleted and replaced"


def two_writers(rig: Rig) -> str:
    """Both are told to replace the same file."""
    (path := rig.new_path()).write_bytes(b"old")
    both = [rig.record("/50/0?hold=10", path, "--force") for _ in range(2)]
    wait_for(lambda: any(command.process.poll() is not None for command in both), "one writer to give way")
    wait_for(rig.upstream.holding.is_set, "the other's request")
    rig.upstream.release()
    winner, loser = sorted((command.finish(0, 2) for command in both), key=lambda command: command.process.returncode)
    require((winner.process.returncode, loser.process.returncode) == (0, 2), "not exactly one writer was refused")
    require(b"another process" in loser.errors, f"the refusal does not say why: {loser.errors!r}")
    require(body_of(read(path)[0]) == events(50), "the winner's recording is not whole")
    return "one recorded, and the other was refused"


def clock_jump(rig: Rig) -> str:
    """Times in a recording ignore the wall clock."""
    path, began = rig.new_path(), time.monotonic()
    rig.start("record", f"{rig.upstream.url}/60/0.005", "-o", path, program=("-c", JUMPING_CLOCK)).finish(0)
    records = read(path)[0]
    times = [t for record in records for t in (record.piece_times() if isinstance(record, Chunk) else [record.t])]
    require(times == sorted(times) and times[-1] < (time.monotonic() - began) * 1e6, "the times jumped with the clock")
    require(body_of(records) == events(60), "the stream did not survive the jumps")
    return "times stayed in order while Python's wall clock jumped by days"


def limits(rig: Rig) -> str:
    """Input past each limit is refused or reported, quickly and in bounded memory."""
    zeros = zstandard.compress(b" " * 64 * MIB) * 160
    laughs = "".join(f"x{n + 1}: &x{n + 1} [{f'*x{n}, ' * 9}]\n" for n in range(12))
    cases = {
        "an endless line": (gzip.compress(b"data: ") + gzip.compress(b"x" * MIB) * 600, 1, b"64 MiB"),
        "a deep event": (b"data: " + b'{"a":' * 500_000 + b"\n\n", 1, b"deeper than 200"),
        "a deep HAR": (b'{"log": {"entries": ' + b"[" * 500_000, 2, b"deeper than 200"),
        "a deep cassette": (b"interactions: " + b"[" * 500_000, 2, b"nest"),
        "an alias bomb": (f"x0: &x0 ha\n{laughs}interactions: *x12\n".encode(), 2, b"aliases"),
        "a 10 GiB HAR": (zstandard.compress(b'{"log": {"entries": [') + zeros, 2, b"1 GiB"),
        "a 10 GiB body": (zstandard.compress(b"data: ") + zeros, 2, b"1 GiB"),
        "a 20 MB event": (b'data: {"choices":[{"delta":{"content":"' + b"x" * 20 * 10**6 + b'"}}]}\n\n', 0, b"xxxx"),
    }
    results = []
    for name, (content, code, words) in cases.items():
        (path := rig.new_path()).write_bytes(content)
        command = rig.start("check" if code == 1 else "show", path, measured=True).finish(code)
        require(words in command.output + command.errors, f"{name} did not say {words!r}: {command.errors!r}")
        seconds, memory = command.cost
        require(seconds < SECONDS_CAP and memory < MEMORY_CAP, f"{name} took {seconds:.0f} s and {memory // MIB} MiB")
        results.append(f"\n    {name}: {seconds:.1f} s of CPU, {memory // MIB} MiB")
    return "".join(results)


SCENARIOS = {
    scenario.__name__.replace("_", "-"): scenario
    for scenario in (kills, full_disk, flipped_bits, followed_file, two_writers, clock_jump, limits)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)} (default: all)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--flips", type=int, default=40)
    parser.add_argument("--small-disk", type=Path, help="a folder on a file system of a few MB, which will be filled")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the commands are stopped too
    failed = False
    for name in options.scenarios or SCENARIOS:
        try:
            with Rig(options, random.Random(f"{options.seed} {name}")) as rig:
                print(f"ok   {name}: {SCENARIOS[name](rig)}", flush=True)
        except Broken as error:
            print(f"FAIL {name} (seed {options.seed}): {error}", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
