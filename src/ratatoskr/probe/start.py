"""Start each part of the probe, and look after the variables of this process and its children."""

from __future__ import annotations

import os

from . import clock, connections, exceptions, ids, reports, stacks, trust
from .patching import never_fails, replacing, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STARTUP_FOLDER = os.path.join(os.path.dirname(__file__), "startup")
_INHERITED = {
    name: os.environ[name] for name in os.environ.get("RATATOSKR_PROBE_INHERITED", "").split() if name in os.environ
}
_ENV_POSITION = 10  # among the parameters of `Popen`


def start() -> None:
    connections.bring_to_proxy()
    trust.watch()
    stacks.follow_tasks_and_threads()
    # `run` points base-URL variables at the proxy, for programs without a probe. This one can have the real ones.
    for name, redirected, real in _base_urls():
        if os.environ.get(name) == redirected:
            os.environ[name] = real
    when_imported("subprocess", lambda subprocess: _prepare_children(subprocess.Popen))
    ids.watch()
    clock.set_back()
    exceptions.watch()


def _base_urls() -> list[list[str]]:
    return [line.split("\t") for line in os.environ.get("RATATOSKR_PROBE_URLS", "").splitlines()]


def _prepare_children(process_class: Any) -> None:
    original = process_class.__init__

    @replacing(process_class, "__init__")
    def start_child(process: Any, /, *args: Any, **options: Any) -> None:
        variables = os.environ if options.get("env") is None else options["env"]
        if len(args) <= _ENV_POSITION and (changes := _changes_for_child(variables)):
            options["env"] = {**variables, **changes}
        original(process, *args, **options)


@never_fails
def _changes_for_child(variables: Any) -> dict[str, str]:
    """A child may be a compiled program, which needs the redirected URLs, or be given variables of its own."""
    changes = {}
    if "RATATOSKR_PROBE_FOLDER" not in variables and "HTTPS_PROXY" not in variables:  # its environment was cleared
        changes = {name: value for name, value in _INHERITED.items() if name not in variables}
    elif variables.get("RATATOSKR_PROBE_FOLDER") != reports.FOLDER:
        return {}
    changes.update({name: redirected for name, redirected, real in _base_urls() if variables.get(name) == real})
    path = variables.get("PYTHONPATH", "")
    if _STARTUP_FOLDER not in path.split(os.pathsep):
        changes["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP_FOLDER, path]))
    return changes
