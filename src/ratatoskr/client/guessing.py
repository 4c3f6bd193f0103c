"""Turn a URL into a server with a profile, guessing the profile if none was named."""

import asyncio
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import httpx

from ratatoskr.client.backend import Backend, parse_headers, parse_url
from ratatoskr.client.requester import choices_in
from ratatoskr.client.transport import CANNOT_CONNECT, describe_failure
from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.wire import statuses
from ratatoskr.dialects.profiles.loading import load_profile
from ratatoskr.dialects.profiles.registry import BUILTIN, PROBED, builtin_profile, profile_names, valid_profiles
from ratatoskr.dialects.profiles.schema import Profile

_PROBE_SECONDS = 5.0


def find_server(
    url: str,
    profile: str | None,
    say: Callable[[str], None],
    *,
    header_lines: list[str] | None = None,
    cacert: Path | None = None,
    quiet: float | None = None,
    session: str | None = None,
) -> Backend:
    """The server at `url`, with the profile that was named or else a built-in one, of which `say` is told."""
    headers = parse_headers(header_lines or [])
    if profile:
        chosen = load_profile(profile)
    else:
        chosen, why = guess_profile(url, headers, cacert)
        say(f"using the {chosen.name} profile, as {why}; --profile picks another, and `profile new` writes one")
    uses_session = any("session" in route.placeholders for route in chosen.routes().values())
    if session and not uses_session and "{session}" not in "".join(chosen.headers.values()):
        raise RatatoskrError(
            f"--session does not apply: {chosen.location} has no server sessions; "
            "to go on with an earlier chat, use `live --continue FILE`"
        )
    server = Backend(url, chosen, headers=headers, cacert=cacert, quiet=quiet, is_guessed=not profile)
    if os.environ.get(chosen.key_env) and not server.secrets:
        ways = f"pass --profile {chosen.name} to send it, or set ${server.key_variable(server.turn)}"
        say(f"${chosen.key_env} is not sent to {server.label}; {ways}")
    return server


def guess_profile(url: str, headers: Sequence[tuple[str, str]] = (), cacert: Path | None = None) -> tuple[Profile, str]:
    """The profile, and the reason for it. The URL decides if it can; otherwise the server is asked, with no key."""
    parsed, profiles = parse_url(url), list(valid_profiles(profile_names()))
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
            asked = f"{request.method} {request.url.path}"
            if response.is_success and choices_in(route, [jsontext.loads_or(response.content)]):
                return server.profile, f"{asked} answers"
            if response.status_code in statuses.NEEDS_A_KEY:
                guarded.append((server.profile, f"{asked} asks for a key"))
    if len(guarded) > 1:
        raise RatatoskrError(
            f"{servers[0].label} asks for a key before it says what it is; pass --profile, one of {', '.join(BUILTIN)}"
        )
    return guarded[0] if guarded else (servers[0].profile, "the server lists no personas or models where we looked")
