"""A record/replay-first workbench for debugging streaming LLM and agent APIs.

The names in `__all__` are the public API. Everything in the submodules may change.
"""

TYPE_CHECKING = False  # importing `typing` would slow the start of every command
if TYPE_CHECKING:
    from ratatoskr.api import (
        ContextView,
        Event,
        FindingView,
        ProgramView,
        Proxy,
        RatatoskrError,
        ReceivedRequest,
        Recording,
        Stub,
        ThreadView,
        ToolCallView,
        TurnView,
        open_recording,
        start_proxy,
        start_stub,
    )
    from ratatoskr.core.version import __version__
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module("ratatoskr.core.version" if name == "__version__" else "ratatoskr.api"), name)

    def __dir__():
        return __all__


__all__ = [
    "ContextView",
    "Event",
    "FindingView",
    "ProgramView",
    "Proxy",
    "RatatoskrError",
    "ReceivedRequest",
    "Recording",
    "Stub",
    "ThreadView",
    "ToolCallView",
    "TurnView",
    "__version__",
    "open_recording",
    "start_proxy",
    "start_stub",
]
