"""Resolve every dependency afresh and write the exact versions into pyproject.toml.

Usage: python tools/refresh_pins.py [--keep]. With --keep, only new dependencies are resolved.
"""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYPROJECT = ROOT / "pyproject.toml"
PINS = re.compile(r"^constraint-dependencies = \[\n.*?^\]$", re.MULTILINE | re.DOTALL)


def with_pins(project: str, pins: list[str]) -> str:
    lines = "".join(f'    "{pin}",\n' for pin in pins)
    return PINS.sub(lambda match: f"constraint-dependencies = [\n{lines}]", project)


def locked_pins() -> list[str]:
    pins = []
    for package in tomllib.loads((ROOT / "uv.lock").read_text())["package"]:
        if "registry" in package["source"]:
            # A package has these only where different Pythons get different versions of it.
            markers = " or ".join(f"({marker})" for marker in package.get("resolution-markers", []))
            pins.append(f"{package['name']}=={package['version']}" + (f"; {markers}" if markers else ""))
    return pins


def main() -> None:
    project = PYPROJECT.read_text()
    keep = "--keep" in sys.argv
    try:
        if not keep:
            PYPROJECT.write_text(with_pins(project, []))
        subprocess.run(["uv", "lock", *([] if keep else ["--upgrade"])], cwd=ROOT, check=True)
        project = with_pins(project, locked_pins())
    finally:
        PYPROJECT.write_text(project)


if __name__ == "__main__":
    main()
