"""`demo --agent`: the path from a broken agent to a test, walked with the real commands.

The agent is `agent.py`, which is copied into a folder of the user's. The first steps run there, and leave it broken.
The fix and the test are shown on a temporary copy, so that the user can still take those steps, and so that `last`
stays the broken run.
"""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from contextlib import chdir
from importlib.resources import files
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO

from ratatoskr.cli.console import say
from ratatoskr.cli.demos.model import URL_VARIABLE, USUAL_PORT, start_model
from ratatoskr.core.errors import RatatoskrError, cannot
from ratatoskr.recording import store
from ratatoskr.recording.signals import unwinding_on_signals
from ratatoskr.server.net.foreground import LogLines, on_stop_signals

_BUG, _FIX = "messages[-3:]", "messages"

_FOLDER, _AGENT = "ratatoskr-demo", "agent.py"
_REFUSED_TURN = 6
_SOURCE = files(__package__).joinpath(_AGENT).read_text("utf-8")
_PYTHON = Path(sys.executable)
_RUN_THE_AGENT = ["--", _PYTHON.name, _AGENT]


def serve_model() -> None:
    """Run the model until Ctrl-C, for a user who takes the steps themselves. An agent that they edited is kept."""
    folder = _usual_folder()
    if not os.path.lexists(folder / _AGENT):
        _write_agent(folder)
    log = LogLines(say)
    on_stop_signals(lambda number: log.stop())
    model = start_model(log.put)
    try:
        print(model.url, flush=True)
        say("The scripted model is listening there, until you press Ctrl-C. In another terminal, run:")
        say(f"  cd {shlex.quote(str(folder))}")
        if not model.url.endswith(f":{USUAL_PORT}"):
            say(f"  export {URL_VARIABLE}={model.url}    # because port {USUAL_PORT} is in use")
        say(f"  ratatoskr run -- python {_AGENT}")
        log.print_until_stopped()
    finally:
        model.stop()


def show_the_path(output: Path | None, watch: Callable[[Path], int] | None, *, force: bool) -> int:
    """Take every step, and return an exit code. `watch` opens the broken run in the dashboard, if there can be one."""
    if output:
        store.check_free(output := output.absolute(), force=force)
    os.environ["RATATOSKR_DIR"] = str(store.directory().absolute())  # the steps run in other folders
    folder, model = _folder_with_broken_agent(), start_model()
    # Under `web`, stdout belongs to the dashboard, and the page shows stderr at the end.
    shell = _Shell(model.url, sys.stderr if watch else sys.stdout)
    try:
        with unwinding_on_signals(), chdir(folder):
            recording = _record_broken_agent(shell, output, force=force)
            if watch is None:
                _show_cause_and_repair(shell, str(output or "last"))
            elif code := watch(recording):
                return code
            _show_fix_and_test(shell)
    finally:
        model.stop()
    shell.explain(
        f"Your copy of the agent is {folder / _AGENT}. To take these steps yourself, start here:\n"
        "  ratatoskr demo --agent --serve"
    )
    return 0


class _Shell:
    """Prints each command as a user would type it, and then runs it."""

    def __init__(self, model_url: str, out: TextIO) -> None:
        self._out = out
        path = os.pathsep.join([str(_PYTHON.parent), os.environ.get("PATH", os.defpath)])
        self.environment = os.environ | {URL_VARIABLE: model_url, "PATH": path}

    def explain(self, text: str) -> None:
        print(f"\n{text}", file=self._out, flush=True)

    def run(self, *words: str, exits_with: int = 0) -> None:
        typed = shlex.join(["ratatoskr", *words])
        self.explain(f"$ {typed}")
        status = subprocess.run(
            [sys.executable, "-P", "-m", "ratatoskr", *words],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=self._out,
            stderr=subprocess.STDOUT,
        ).returncode
        if status != exits_with:
            raise RatatoskrError(
                f"the demo stops here, because `{typed}` exited with {status} and not {exits_with}; "
                "its output above says why"
            )


def _record_broken_agent(shell: _Shell, output: Path | None, *, force: bool) -> Path:
    shell.explain(f"# The run. {Path.cwd() / _AGENT} is an agent with one bug.")
    options = ["-o", str(output)] if output else []
    if force:
        options.append("--force")
    shell.run("run", *options, *_RUN_THE_AGENT, exits_with=1)
    return output or store.last()


def _show_cause_and_repair(shell: _Shell, recording: str) -> None:
    shell.explain("# The cause, and its line of code.")
    shell.run("check", recording, exits_with=1)
    shell.explain("# The repair. Does the model take the request once the lost call is back?")
    shell.run("resend", recording, "--turn", str(_REFUSED_TURN), "--repair")


def _show_fix_and_test(shell: _Shell) -> None:
    with TemporaryDirectory(prefix="ratatoskr-demo-") as scratch, chdir(scratch):
        shell.environment["RATATOSKR_DIR"] = str(Path(scratch, "recordings"))
        line = next(line.strip() for line in _SOURCE.splitlines() if _BUG in line)
        shell.explain(f"# The fix, made on a temporary copy.\n- {line}\n+ {line.replace(_BUG, _FIX)}")
        Path(_AGENT).write_text(_SOURCE.replace(_BUG, _FIX), "utf-8")
        shell.run("run", *_RUN_THE_AGENT)
        shell.explain("# The test. It needs no model, and `pytest test_agent.py` runs it.")
        shell.run("make-test", "last", "-o", "test_agent.py", *_RUN_THE_AGENT)


def _usual_folder() -> Path:
    here = Path.cwd()
    if here.name == _FOLDER:
        return here
    return (here if os.access(here, os.W_OK) else store.directory()) / _FOLDER


def _folder_with_broken_agent() -> Path:
    """Return the usual folder, unless its agent has been edited. Then take ratatoskr-demo-2, and so on."""
    usual = folder = _usual_folder()
    numbers = count(2)
    while os.path.lexists(folder) and not _has_broken_agent(folder):
        folder = usual.with_name(f"{_FOLDER}-{next(numbers)}")
    if not folder.exists():
        _write_agent(folder)
    return folder


def _has_broken_agent(folder: Path) -> bool:
    agent = folder / _AGENT
    return agent.is_file() and agent.read_bytes() == _SOURCE.encode()


def _write_agent(folder: Path) -> None:
    with cannot(f"write {folder / _AGENT}"):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / _AGENT).open("xb") as agent:
            agent.write(_SOURCE.encode())
