"""Everything that listens for a client: the proxies, the stub, reruns and `shake`."""
