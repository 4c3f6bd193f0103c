"""The variables of an offline rerun: the recording's base URLs, and stand-ins in the place of keys.

A live rerun keeps the user's own. It has the real keys, and a recording may be a stranger's, so it must not say where
those go.
"""

import os
from collections.abc import Mapping
from itertools import count

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.credentials.stand_ins import key_variables, may_hold_a_key, stand_in_key
from ratatoskr.dialects.hosts import host_of, is_base_url_variable, missing_key_variables
from ratatoskr.dialects.vendors import VENDORS
from ratatoskr.server.net.dialing import Address
from ratatoskr.server.proxy.scope import Hosts
from ratatoskr.server.rerun.policy import address_of
from ratatoskr.timeline.timeline import Timeline

_VENDORS_KEYS = {name for vendor in VENDORS for name in vendor.key_variables + vendor.signing_variables}


def recorded_base_urls(timeline: Timeline) -> dict[str, str | None]:
    """The base-URL variables to set, and with None to unset. Only `run` and `rerun` store them."""
    if (start := timeline.program.start) is None:
        return {}
    changes: dict[str, str | None] = dict.fromkeys(filter(is_base_url_variable, os.environ))
    for name, url in start.variables.items():
        if is_base_url_variable(name) and url.isprintable():
            changes[name] = os.environ.get(name, url) if MASK.search(url) else url  # the user has the whole of it
    return changes


def stand_in_keys(timeline: Timeline, environment: Mapping[str, str], allowed: Hosts) -> dict[str, str]:
    """A stand-in for each key that is set now or was when the recording was made, unless a real server needs it.

    Variables that had one value get one stand-in, so that a gateway of the program's still knows its client.
    """
    start, numbers = timeline.program.start, count(1)
    stand_ins: dict[str, str] = {}
    for group in [*key_variables(environment), *(start.keys if start else ())]:
        stand_ins |= dict.fromkeys(filter(may_hold_a_key, group.names), stand_in_key(next(numbers), group.prefix))
    # A key such as sk-1234 is no secret, and may be written in the settings of the program's own gateway.
    has_own_server = any(stream.request.server_process for stream in timeline.streams.values())
    for name in sorted(_VENDORS_KEYS - stand_ins.keys()):
        if environment.get(name) and not (has_own_server and names.is_stock(environment[name])):
            stand_ins[name] = stand_in_key(next(numbers))
    hosts = {host_of(turn.request.url) for turn in timeline.turns}
    providers = {turn.dialect_at(timeline.last).provider for turn in timeline.turns}
    for name in missing_key_variables(hosts, providers, {*environment, *stand_ins}):
        stand_ins[name] = stand_in_key(next(numbers))
    needed = _keys_for_real_servers(environment, allowed, reaches_tools=bool(allowed) or start is None)
    return {name: value for name, value in stand_ins.items() if name not in needed}


def _keys_for_real_servers(environment: Mapping[str, str], allowed: Hosts, *, reaches_tools: bool) -> set[str]:
    """A vendor's key stays if its server is allowed. Nothing says which tool another key is for, so those all stay."""
    needed: set[str] = set()
    if reaches_tools:
        needed = {name for group in key_variables(environment) for name in group.names} - _VENDORS_KEYS
    for vendor in VENDORS:
        urls = [environment[name] for name in vendor.base_url_variables if name in environment]
        servers = list(filter(None, map(address_of, urls))) or [Address(host, 443) for host in vendor.hosts]
        if any(server in allowed for server in servers):
            needed.update(environment.keys() & (vendor.key_variables + vendor.signing_variables))
    return needed
