"""Build requests to a server that the user named: from its profile's routes, or from what would be given to curl."""

import re
import uuid
from collections.abc import Iterable, Sequence
from contextlib import aclosing
from pathlib import Path
from urllib.parse import unquote, urlencode

import httpx

from ratatoskr.client.transport import CANNOT_CONNECT, HANDLE, StreamHandle, open_client, tls_context
from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.records import HTTP_TOKEN, Headers
from ratatoskr.dialects.keys import first_set, key_in, key_variables_for
from ratatoskr.dialects.profiles.loading import keys_of, load_profile
from ratatoskr.dialects.profiles.registry import profile_names
from ratatoskr.dialects.profiles.schema import VERSION_SEGMENT, Profile, Route
from ratatoskr.dialects.profiles.templates import Values, fill_headers, fill_json, fill_target
from ratatoskr.recording.writer import Writer
from ratatoskr.server.net.loopback import is_loopback

_FORM_HEADERS = {"Content-Type": "application/x-www-form-urlencoded"}


def parse_url(text: str) -> httpx.URL:
    """Check a URL that the user typed. With no scheme it is HTTPS, unless it names loopback or a port."""
    try:
        url = httpx.URL(text if re.match(r"[A-Za-z][\w+.-]*://", text) else f"http://{text}")
        if "://" not in text and url.port in (None, 443) and not is_loopback(url.host):
            url = url.copy_with(scheme="https")
        url.host.encode("idna")
    except (httpx.InvalidURL, ValueError) as error:
        raise RatatoskrError(f"the URL is not valid: {error}; write it like http://127.0.0.1:8080") from None
    has_a_host = url.host and "%" not in url.host.partition(":")[0]
    has_a_valid_port = 0 <= (url.port or 0) <= 65535
    if url.scheme not in ("http", "https") or not has_a_host or not has_a_valid_port:
        raise RatatoskrError("expected an http:// or https:// URL, such as http://127.0.0.1:8080")
    return url.copy_with(fragment=None)


class Backend:
    """A server to talk to. `url` may be its root, end in a version such as /v1, or be the turn's whole endpoint.

    `headers` replace the profile's. `quiet` is how many seconds a stream may be silent. The profile's key is read from
    the environment unless `send_key` is false. A profile that `is_guessed` was not chosen by the user, so the URL
    decides which variable is read.
    """

    def __init__(
        self,
        url: str,
        profile: Profile,
        *,
        headers: Sequence[tuple[str, str]] = (),
        cacert: Path | None = None,
        quiet: float | None = None,
        send_key: bool = True,
        is_guessed: bool = False,
        is_demo: bool = False,
    ) -> None:
        if profile.turn is None:
            raise RatatoskrError(
                f"{profile.location}: turn: is missing, so this profile can read replies but cannot send a request; "
                "add a [turn] table to it"
            )
        self.url = parse_url(url)
        self.profile = profile
        self.turn = profile.turn
        self.label, self.origin = ("demo", "synthetic") if is_demo else (self.url.netloc.decode(), "live")
        self._headers = list(headers)
        self._cacert = cacert
        tls_context(self.url, cacert)  # so that a bad file is refused before anything is recorded
        self._quiet = quiet
        path = self.url.raw_path.partition(b"?")[0].decode().rstrip("/")
        endpoint = profile.turn.pattern().search(path) if profile.turn.path != "/" else None
        self.values_in_url = {name: unquote(text) for name, text in endpoint.groupdict().items()} if endpoint else {}
        self._prefix, self._has_version = path, bool(re.search(VERSION_SEGMENT, path))
        if endpoint:
            version = re.match(VERSION_SEGMENT, endpoint[0]) if re.match(VERSION_SEGMENT, self.turn.path) else None
            self._prefix, self._has_version = path[: endpoint.start()] + (version[0] if version else ""), True
        elif self.turn.path.startswith("/api/") and path in ("/v1", "/api"):  # one server may have both
            self._prefix = ""
        self._key_variable = profile.key_env
        self._keys = keys_of(profile) if send_key and not is_guessed else {}
        if is_guessed and profile.key_env:
            allowed = key_variables_for(str(self._url_of(self.turn.target)))
            allowed.sort(key=lambda name: name != profile.key_env)
            self._key_variable = first_set(allowed) or allowed[0]
            self._keys = {self._key_variable: key} if (key := key_in(self._key_variable)) else {}
        self.secrets = list(self._keys.values())  # a profile may put one in a header that no detector knows

    def reloaded(self) -> "Backend":
        """The same server, with its profile read again from the file."""
        if self.profile.name in profile_names():
            copy = f"ratatoskr profile show {self.profile.name} > my.toml"
            raise RatatoskrError(f"the {self.profile.location} has no file; `{copy}` makes one")
        profile = load_profile(self.profile.location)
        return Backend(str(self.url), profile, headers=self._headers, cacert=self._cacert, quiet=self._quiet)

    def client(self, writer: Writer | None) -> httpx.AsyncClient:
        return open_client(self.url, writer, tls_context(self.url, self._cacert), self._quiet)

    def key_variable(self, route: Route) -> str:
        return route.key_env or self._key_variable

    def key_for(self, route: Route) -> str | None:
        return self._keys.get(self.key_variable(route))

    def request(self, client: httpx.AsyncClient, route: Route, values: Values) -> httpx.Request:
        """The route's request, with its placeholders filled from `values`. Raises `Unfilled` if one is missing."""
        values = {**values, "key": self.key_for(route), "uuid": str(uuid.uuid4())}
        body = None if route.body is None else jsontext.dumps(fill_json(route.body, values), compact=True).encode()
        named: dict[str, tuple[str, str]] = {}
        if route.form is not None:
            body = _form_body(fill_json(route.form, values))
        for templates in (self.profile.headers, {} if route.form is None else _FORM_HEADERS, route.headers):
            named |= {name.lower(): (name, value) for name, value in fill_headers(templates, values)}
        for name, _ in self._headers:
            named.pop(name.lower(), None)
        url = self._url_of(fill_target(route.target, values))
        return build_request(client, route.method, url, [*named.values(), *self._headers], body)

    def _url_of(self, target: str) -> httpx.URL:
        """The URL of a route's path and query. The host is always the server's, whatever the route says."""
        path, _, query = target.partition("?")
        if self._has_version and re.match(VERSION_SEGMENT, self.turn.path):
            path = re.sub(f"^{VERSION_SEGMENT}", "", path)
        path = self._prefix if path == "/" and self._prefix else self._prefix + path
        query = "&".join(dict.fromkeys(filter(None, f"{query}&{self.url.query.decode()}".split("&"))))
        return self.url.copy_with(path=path or "/", query=query.encode() or None)


def _form_body(fields: JsonObject) -> bytes:
    """A value that is not a string goes as JSON."""
    return urlencode({name: jsontext.display(value) for name, value in fields.items()}, errors="replace").encode()


def parse_headers(lines: Iterable[str]) -> Headers:
    """`Name: value`, as curl takes it. An error never quotes the value, which may be a key."""
    headers = []
    for number, line in enumerate(lines, 1):
        name, colon, value = line.partition(":")
        if not colon or not HTTP_TOKEN.fullmatch(name):
            raise RatatoskrError(f"-H number {number} is not of the form 'Name: value'; write it so, with the quotes")
        if any(character in value.strip() for character in "\r\n\0"):
            raise RatatoskrError(
                f"the value of -H {name} holds a line break; remove it, or give each header its own -H"
            )
        headers.append((name, value.strip()))
    return headers


def build_request(
    client: httpx.AsyncClient, method: str, url: httpx.URL, headers: Headers, body: bytes | None
) -> httpx.Request:
    """A request with a content type guessed from its body. As in curl, an empty header removes the default one."""
    raw = [(name.encode(), value.encode("utf-8", "surrogateescape")) for name, value in headers if value]
    request = client.build_request(method, url, headers=raw, content=body)
    if body is not None and "content-type" not in request.headers:
        # JSON with a typo is still meant as JSON, and the server's complaint about it is the useful one.
        is_json = body.lstrip()[:1] in (b"{", b"[") or jsontext.loads_or(body) is not None
        request.headers["Content-Type"] = "application/json" if is_json else "application/x-www-form-urlencoded"
    for name in {name.lower() for name, value in headers if not value} - {"host", "content-length"}:
        request.headers.pop(name, None)
    return request


async def send_and_drain(client: httpx.AsyncClient, request: httpx.Request) -> None:
    """Read the whole reply. Raises RatatoskrError if it cannot connect; any later failure is in the recording."""
    request.extensions[HANDLE] = StreamHandle(closing="interrupted")
    try:
        async with client, aclosing(await client.send(request, stream=True)) as response:
            async for _ in response.aiter_raw():
                pass
    except CANNOT_CONNECT as error:
        raise RatatoskrError(str(error)) from None
    except httpx.TransportError:
        pass
