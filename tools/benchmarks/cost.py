"""What one run of a command costs. Linux only."""

import subprocess
import sys
import tempfile
import time

from terminal import RATATOSKR

# A child's peak counts its parent's memory at the fork, so a small process does the starting.
_STARTER = """
import resource, subprocess, sys
subprocess.run(sys.argv[2:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024, file=open(sys.argv[1], "w"))
"""


def command_cost(label, *arguments):
    """Run `ratatoskr ARGUMENTS`. Returns its time, CPU time and peak memory, under keys that start with `label`."""
    with tempfile.NamedTemporaryFile("r") as figures:
        command = [sys.executable, "-c", _STARTER, figures.name, *RATATOSKR, *map(str, arguments)]
        start = time.monotonic()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        wall = time.monotonic() - start
        cpu, peak = map(float, figures.read().split())
    return {f"{label}_s": wall, f"{label}_cpu_s": cpu, f"{label}_peak_mb": round(peak)}
