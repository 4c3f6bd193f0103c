"""Pick a built-in profile for a URL that came without one."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import httpx

from ratatoskr import jsontext
from ratatoskr.client.backend import Backend, parse_url
from ratatoskr.client.conversation import choices_in
from ratatoskr.client.failures import CANNOT_CONNECT, describe_failure
from ratatoskr.errors import RatatoskrError
from ratatoskr.profiles.loading import BUILTIN, PROBED, builtin_profile
from ratatoskr.profiles.schema import Profile

_PROBE_SECONDS = 5.0


def guess_profile(url: str, headers: Sequence[tuple[str, str]] = (), cacert: Path | None = None) -> tuple[Profile, str]:
    """The profile, and the reason for it. The URL decides if it can; otherwise the server is asked, with no key."""
    parsed, profiles = parse_url(url), [builtin_profile(name) for name in BUILTIN]
    for profile in profiles:
        if profile.turn and profile.turn.pattern().search(parsed.path):
            return profile, "the URL is its endpoint"
    for profile in profiles:
        if parsed.host in profile.hosts:
            return profile, f"the host is {parsed.host}"
    servers = [Backend(url, builtin_profile(name), headers=headers, cacert=cacert, send_key=False) for name in PROBED]
    return asyncio.run(_probe(servers))


async def _probe(servers: list[Backend]) -> tuple[Profile, str]:
    guarded = []
    async with servers[0].client(None) as client:
        for server in servers:
            route = server.profile.choices
            assert route
            request = server.request(client, route, {})
            try:
                response = await asyncio.wait_for(client.send(request), _PROBE_SECONDS)
            except CANNOT_CONNECT as error:
                raise RatatoskrError(describe_failure(error, request)) from None
            except (httpx.RequestError, OSError):
                continue
            asked = f"GET {request.url.path}"
            if response.is_success and choices_in(route, [jsontext.loads_or(response.content)]):
                return server.profile, f"{asked} answers"
            if response.status_code in (401, 403):
                guarded.append((server.profile, f"{asked} asks for a key"))
    if len(guarded) > 1:
        raise RatatoskrError(
            f"{servers[0].label} asks for a key before it says what it is; pass --profile, one of {', '.join(BUILTIN)}"
        )
    return guarded[0] if guarded else (servers[0].profile, "the server lists no personas or models where we looked")
