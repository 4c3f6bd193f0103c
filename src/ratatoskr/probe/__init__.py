"""The probe: the code that runs inside the user's Python or Node program under `run` and `rerun`.

Theory of operation
-------------------
Python loads `startup/sitecustomize.py` because its folder is in `PYTHONPATH`, and Node loads `node/index.cjs` because
`NODE_OPTIONS` names it. Child processes inherit both. The two probes have modules of the same names, which do the same
jobs. They run in whichever Python (from 3.9) or Node (from 20) the user has, so they use only the standard library.

`connections` brings HTTP clients to the proxy. When one is about to connect to a server, the probe connects to the
proxy instead, sends `CONNECT host:port`, and hands the client that socket. The client sends exactly the bytes that it
would have sent to the server, so a signed request stays valid.

Everything that the probe has to tell goes a separate way: `reports` appends a line of JSON to a file, which
`server/proxy/probing.py` reads. A line about a connection names its local TCP port, and is written before the client
sends the bytes that it is about. So the proxy can read the file when those bytes arrive, and never has to wait. A file
also survives a fork, takes a line from a process that is dying, and works on every system.

`stacks` finds the program's own frames, `exceptions` reports what is raised, and `ids` reports the random ids that are
generated. In a rerun, `clock` sets the time back. A failure in any of this is dropped, and the program carries on.
"""
