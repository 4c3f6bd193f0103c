"""A recorded request, made ready to be sent again. The recording may be a stranger's, so nothing in it is trusted."""

import re
from pathlib import Path

import httpx
from msgspec import Struct

from ratatoskr.client.backend import build_request, parse_url, send_and_drain
from ratatoskr.client.transport import open_client, tls_context
from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import Json, as_object
from ratatoskr.core.pointer import leaves
from ratatoskr.core.records import HTTP_TOKEN, WEBSOCKET, Headers
from ratatoskr.core.wire.headers import NOT_RESENT
from ratatoskr.dialects import keys
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.hosts import asks_a_model
from ratatoskr.dialects.vendors import KEY_PLACES, ONE_TRY_HEADERS
from ratatoskr.recording import store
from ratatoskr.recording.importers.sources import require_traffic
from ratatoskr.recording.tokens import is_covered
from ratatoskr.recording.writer import Writer
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_LEFT_OUT = NOT_RESENT.plus(*ONE_TRY_HEADERS)
_VERSION = re.compile(r"/v\d+(?:(?:alpha|beta)\d*)?(?=/|\Z)")


class SendOptions(Struct, frozen=True):
    """Where and how to send, as the user said."""

    to: str | None = None
    headers: Headers = []
    cacert: Path | None = None
    quiet: float | None = None


class RecordedRequest:
    """A turn's request, with the URL and the keys that it will be sent with.

    It raises `RatatoskrError`, before anything is sent, if sending would be unsafe or could not work.
    """

    def __init__(self, timeline: Timeline, turn: Turn, destination: SendOptions) -> None:
        require_traffic(timeline.reader, "sent again")
        stream, self._destination = turn.first_stream, destination
        request, self._raw = stream.request, stream.request_body()
        self.dialect: Dialect | None = turn.request.dialect if turn.request.is_parsed else None
        self.body = self._recorded = jsontext.loads_or(self._raw)
        self._method, headers = request.method, request.headers
        if request.socket is not None and request.method == WEBSOCKET and self.dialect and self.dialect.as_post:
            self._method, self.body = "POST", self.dialect.as_post(self.body)
            headers = timeline.streams[request.socket].request.headers
        elif request.socket is not None:
            raise RatatoskrError(
                f"turn {turn.number} is part of a session on a socket, so it cannot be sent alone; "
                "use `ratatoskr rerun` to run the whole session again"
            )
        if not HTTP_TOKEN.fullmatch(self._method):
            raise RatatoskrError(
                f"the request of turn {turn.number} was not recorded, so it cannot be sent again; "
                "record the program with `ratatoskr run -- COMMAND`"
            )
        self._recorded_url = parse_url(re.sub("^ws", "http", request.url))
        self._is_own = store.was_made_here(timeline.reader)
        self.url = _rebased(self._recorded_url, parse_url(destination.to)) if destination.to else self._trusted_url()
        self.secrets: list[str] = []
        self.warning = ""  # about a key that is not sent
        self._headers = self._with_keys(headers)
        tls_context(self.url, destination.cacert)

    @property
    def place(self) -> str:
        """The URL without any credential."""
        return str(self.url.copy_with(query=None, userinfo=b""))

    def ask(self, body: Json) -> ParsedRequest | None:
        if self.dialect is None or not isinstance(body, dict):
            return None
        return self.dialect.read_request(self._recorded_url.path, body)

    def check(self, body: Json) -> None:
        if is_covered("/context", as_object(body).get("context")):
            raise RatatoskrError("/context spelled a credential, so its tokens were not recorded; --drop it")
        for pointer, value in leaves(body):
            if isinstance(value, str) and MASK.search(value):
                raise RatatoskrError(
                    f"{pointer} held a credential, which was not recorded; give it with --set, or --drop it"
                )
        ask = self.ask(body)
        if ask and (self.url.scheme, self.url.netloc) != (self._recorded_url.scheme, self._recorded_url.netloc):
            held = (
                ask.previous
                or ask.session
                or next((element.id for element in ask.elements if element.kind == "reference"), "")
            )
            if held:
                where = next((pointer for pointer, value in leaves(body) if value == held), "the request")
                raise RatatoskrError(
                    f"{where} names {held}, which only {self._recorded_url.netloc.decode()} holds; "
                    "send it there, or replace it with --set or --drop"
                )

    async def send(self, writer: Writer, body: Json) -> None:
        """An unchanged body goes byte for byte as it was recorded."""
        data = self._raw if body is self._recorded else jsontext.dumps(body, compact=True).encode()
        client = open_client(self.url, writer, tls_context(self.url, self._destination.cacert), self._destination.quiet)
        headers = self._headers
        if self.dialect and body is not self._recorded:
            headers = self.dialect.headers_for_edit(headers, jsontext.as_object(self.body), jsontext.as_object(body))
        headers = [*headers, *self._destination.headers]
        await send_and_drain(client, build_request(client, self._method, self.url, headers, data or None))

    def _trusted_url(self) -> httpx.URL:
        url = self._recorded_url
        is_a_model_call = self._method == "POST" and self.dialect is not None and asks_a_model(url.path)
        if self._is_own or (keys.vendors_for(str(url)) and is_a_model_call):
            return url
        raise RatatoskrError(
            "this recording was not made here, so its URL is not trusted; "
            f"to send there, pass --to {url.scheme}://{url.netloc.decode()}"
        )

    def _with_keys(self, recorded: Headers) -> Headers:
        """The recorded headers that `-H` does not replace, with keys in place of masks. The URL gets its key too."""
        given = {name.lower() for name, _ in self._destination.headers}
        has_key = not given.isdisjoint(KEY_PLACES)
        headers = []
        for name, value in map(self._unsigned, recorded):
            is_valid = HTTP_TOKEN.fullmatch(name) and not re.search(r"[\r\n\0]", value)
            is_replaced = name.lower() in given or (has_key and name.lower() in KEY_PLACES)
            if is_valid and not (is_replaced or name in _LEFT_OUT):
                hint = f"pass -H '{name}: VALUE', or -H '{name}:' to send none"
                headers.append((name, self._unmasked(name, value, hint)))
        self.url = self.url.copy_with(userinfo=b"") if MASK.search(self.url.username + self.url.password) else self.url
        for name, value in self.url.params.multi_items():
            if MASK.search(value):
                self.url = self.url.copy_remove_param(name)
                if not has_key and (key := self._unmasked(name, value, "give it in the URL of --to")):
                    self.url = self.url.copy_set_param(name, key)
        return headers

    def _unsigned(self, header: tuple[str, str]) -> tuple[str, str]:
        """A signature cannot be made again, so it gives way to the header in which the same vendor takes a key."""
        name, value = header
        mask = MASK.search(value) if name.lower() == "authorization" else None
        if mask and (instead := keys.key_in_place_of_signature(str(self.url), value)):
            place, prefix = instead
            return place, prefix + mask[0]
        return header

    def _unmasked(self, name: str, value: str, hint: str) -> str:
        """The value with its key filled in. It is empty if there is no key, and the server may not need one."""
        if not MASK.search(value):
            return value
        missing = f"{name} held a credential, which was not recorded"
        if name.lower() not in KEY_PLACES or not MASK.fullmatch(value.removeprefix("Bearer ")):
            raise RatatoskrError(f"{missing}: {hint}")
        variables = keys.key_variables_for(str(self.url), self.dialect.provider if self.dialect else "", name)
        if variable := keys.first_set(variables):
            self.secrets.append(key := keys.key_in(variable))
            return MASK.sub(lambda _: key, value)
        ways = f"set {' or '.join(f'${variable}' for variable in variables)}, or {hint}"
        if keys.vendor_running(str(self.url)):
            raise RatatoskrError(f"{missing}: {ways}")
        self.warning = f"{missing}, so none is sent; if the server needs one, {ways}"
        return ""


def _rebased(recorded: httpx.URL, base: httpx.URL) -> httpx.URL:
    """`base` may be a server's root, end in a version such as /v1, or be the whole endpoint."""
    # Escapes stay, as a model's name in the path may hold a slash.
    path, prefix = (url.raw_path.decode().partition("?")[0] for url in (recorded, base))
    prefix, found = prefix.rstrip("/"), _VERSION.search(path)
    version, route = (found[0], path[found.end() :]) if found else ("", path)
    if not prefix.endswith(route):
        has_version = bool(_VERSION.search(prefix))
        prefix = "" if route.startswith("/api/") and prefix in ("/v1", "/api") else prefix
        prefix += route if has_version else version + route
    return base.copy_with(path=prefix or "/").copy_with(params=recorded.params.merge(base.params) or None)
