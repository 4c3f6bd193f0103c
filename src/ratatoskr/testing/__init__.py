"""The pytest plugin. `Server` is the type of its fixture."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ratatoskr.testing.fixture import Server
else:

    def __getattr__(name):
        if name != "Server":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ratatoskr.testing.fixture import Server

        return Server


__all__ = ["Server"]
