"""The proxy under load."""

import proxy_load


def proxy(folder):
    return proxy_load.measure()
