import subprocess
import sys

from tests.support import ROOT


def test_a_quick_slice_of_the_fault_scenarios():
    scenarios = ["kills", "full-disk", "flipped-bits", "two-writers"]
    command = [sys.executable, ROOT / "tools" / "faults.py", *scenarios, "--kills", "4", "--flips", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert [line.partition(":")[0].split() for line in done.stdout.splitlines()] == [
        ["ok", name] for name in scenarios
    ], done
    assert done.returncode == 0
