"""Start the probe, and then run the `sitecustomize` that this file hides. Every Python must be able to parse it."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_ratatoskr_probe"


def _start_probe():  # type: ignore[no-untyped-def]
    if not (3, 9) <= sys.version_info < (4,) or sys.implementation.name != "cpython":
        return
    if "RATATOSKR_PROBE_FOLDER" in os.environ and _PACKAGE not in sys.modules:
        # The program's Python need not have Ratatoskr installed, so the package is loaded under a name of its own.
        package = sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
        package.__path__ = [os.path.dirname(_HERE)]
        __import__(_PACKAGE + ".start", fromlist=["start"]).start()


def _run_the_hidden_one():  # type: ignore[no-untyped-def]
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)  # the import that is under way expects to find one


try:  # noqa: SIM105 (contextlib would slow the start of every program)
    _start_probe()  # type: ignore[no-untyped-call]
except Exception:
    pass
_run_the_hidden_one()  # type: ignore[no-untyped-call]
