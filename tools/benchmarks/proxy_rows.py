"""The proxy under load."""

import proxy_beside
import proxy_load
from terminal import RATATOSKR


def proxy(folder):
    return proxy_load.measure()


def proxy_50_streams(folder):
    """A quarter of the load of `proxy`, which keeps a core busy."""
    return proxy_load.measure(50)


def beside(folder):
    """Our line of "The proxy beside others". Run proxy_beside.py itself for another proxy."""
    options = ["--port", "{port}", "--headless", "-o", "{out}/beside.sse.zst"]
    return proxy_beside.measure([*RATATOSKR, "proxy", "{upstream}", *options])
