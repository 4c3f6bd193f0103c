"""The stub: an HTTP server, on a thread of its own, that plays recordings and scripts."""

import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Self, TypeAlias

from msgspec.structs import replace

from ratatoskr.core.errors import RatatoskrError, crash_site
from ratatoskr.core.jsontext import display
from ratatoskr.core.records import WEBSOCKET
from ratatoskr.core.units import counted
from ratatoskr.core.wire.beats import error_body, whole
from ratatoskr.core.wire.faults import error_reply, for_request, parse_faults
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.core.wire.websocket import SocketMessage
from ratatoskr.dialects.normalise import without_volatile_text
from ratatoskr.recording.exchanges import read_exchanges
from ratatoskr.recording.importers.sources import open_source, require_traffic
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.server.net import loopback
from ratatoskr.server.net.listener import Listener
from ratatoskr.server.net.playback import Holds
from ratatoskr.server.net.upstream import FOR_A_HOST
from ratatoskr.server.stub.matching import Matcher, body_of, masked, without_credentials
from ratatoskr.server.stub.recorded import RecordedReplies, RecordedSocket, SocketStep, accepted_socket
from ratatoskr.server.stub.replies import Miss, Reply, RequestContext, WaitingReply
from ratatoskr.server.stub.responder import Incoming, Refuse, Responder, StubConnection, message_as_request
from ratatoskr.server.stub.script import Script, load_script
from ratatoskr.server.stub.scripted import ScriptedReplies
from ratatoskr.timeline.chooser import DialectChooser
from ratatoskr.timeline.comparison.comparer import Rules
from ratatoskr.timeline.comparison.report import describe_differences

_MOST_MISMATCHES = 20

Source: TypeAlias = str | os.PathLike[str] | RecordingReader | Script | WaitingReply


class StubServer:
    """Reads its sources when it is made, and serves them from `start`. A path that ends in `.toml` is a script.

    It is the `ReplySource` of its own responders, and it refuses every miss.
    """

    def __init__(
        self,
        sources: Iterable[Source],
        *,
        port: int = 0,
        bind: str = loopback.HOST,
        allow_hosts: Collection[str] = (),
        speed: float = 1.0,
        faults: Iterable[str] = (),
        match: str = "path",
        ignore: Iterable[str] = (),
        loop: bool = False,
        log: Callable[[str], None] = lambda line: None,
        keep_requests: bool = True,
        observe: Callable[[Reply, int], Reply] = lambda reply, number: reply,  # sees a reply before the faults do
    ) -> None:
        if match not in ("path", "body", "content"):
            raise RatatoskrError(f"--match takes path, body or content, not {match}")
        if ignore and match != "content":
            raise RatatoskrError("--ignore needs --match content")
        if not 0 <= speed < math.inf:
            raise RatatoskrError(f"--speed takes a number that is 0 or more, not {speed}")
        self.url = ""
        self.speed = speed
        self.holds = Holds()
        self.requests: list[ReceivedRequest] = []
        self.problems: list[str] = []  # each request that had no reply, and why
        self.warnings: list[str] = []  # what the recordings lack
        self.mismatches: list[str] = []  # each reply that went to a request unlike its own
        self._match, self._faults = match, parse_faults(faults)
        self._rules = Rules(ignore=list(ignore))
        self._address, self._allow_hosts = (bind, port), allow_hosts
        self._log, self._keep_requests, self._observe = log, keep_requests, observe
        self._request_numbers, self._socket_numbers = count(), count()
        self._taken: set[WaitingReply | None] = set()  # unlike `used`, a loop does not reset this
        self._scripts = ScriptedReplies()
        self._sources: list[ScriptedReplies | RecordedReplies] = [self._scripts]
        with ExitStack() as files:
            self._entries = [entry for source in sources for entry in self._read(source, files)]
            self._matcher = Matcher(self._entries + self._scripts.fallbacks, match, loop=loop)
            self._files = files.pop_all()
        hosts = dict.fromkeys(entry.host for entry in self._entries)
        self.hosts = [host for host in hosts if host and not host.startswith("stdio:")]
        self.has_holds = self._scripts.has_holds
        self.summary = _summary(self._entries)
        self._listener: Listener | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> Self:
        try:
            self._listener = Listener(*self._address)
        except RatatoskrError:
            self.stop()
            raise
        self._listener.start(lambda links: StubConnection(links, self._answer).client, self._fail)
        self.url = self._listener.url
        return self

    def stop(self) -> None:
        """Cut any open reply and stop listening."""
        if self._listener:
            self._listener.close()
        self._files.close()

    @property
    def unused(self) -> list[str]:
        """Each reply of a turn that no request has taken."""
        waiting = (entry for entry in self._entries if entry not in self._taken and not entry.is_side)
        return [f"{entry.label} ({entry.route}) was not used" for entry in waiting if _is_expected(entry)]

    def reply_to(self, request: ReceivedRequest, context: RequestContext) -> Reply | Miss:
        if refusal := loopback.refusal(request.header("host"), request.header("origin"), self._allow_hosts):
            return Reply(refusal, whole(403, error_body("forbidden", refusal)))
        if self._keep_requests:
            self.requests.append(request)
        if self._matcher.on_route(request.method, request.path).is_side:
            found = self._find(request, context)
        else:
            found = self._find_numbered(request, context, next(self._request_numbers))
        if isinstance(found, Reply) and accepted_socket(found):  # `--fault` counts sockets apart from requests
            return replace(found, faults=for_request(self._faults, next(self._socket_numbers)))
        return found

    def reply_to_message(
        self, message: SocketMessage, upgrade: ReceivedRequest, context: RequestContext
    ) -> Reply | Miss:
        request = message_as_request(message, upgrade)
        if self._keep_requests:
            self.requests.append(request)
        found = self._matcher.choose(request, context)
        if isinstance(found, Miss):
            return replace(found, message=without_credentials(found.message, replace(upgrade, body=request.body)))
        self._note_taken(found, request)
        if isinstance(found.entry, SocketStep) and found.entry.streams:
            self._log(f"{WEBSOCKET} {upgrade.path} → {found.source}")
        return found

    def _read(self, source: Source, files: ExitStack) -> Iterable[WaitingReply]:
        if isinstance(source, WaitingReply):
            return [source]
        if isinstance(source, Script):
            return self._scripts.add(source)
        if not isinstance(source, RecordingReader) and Path(source).suffix.lower() == ".toml":
            return self._scripts.add(load_script(Path(source)))
        reader = files.enter_context(source if isinstance(source, RecordingReader) else open_source(source))
        require_traffic(reader, "served")
        recording = RecordedReplies(read_exchanges(reader, keep_replies=True), self._match, self._rules)
        self._sources.append(recording)
        self.warnings += recording.warnings
        return recording.entries

    async def _answer(self, incoming: Incoming) -> bool:
        context = RequestContext()
        if for_a_host := FOR_A_HOST.fullmatch(incoming.request.path):
            context.host = for_a_host[1]
            incoming.request = replace(incoming.request, path=for_a_host[2] or "/")
        responder = Responder(incoming, context, source=self, on_miss=Refuse(self.problems.append), log=self._log)
        try:
            return await responder.respond()
        except Exception as error:
            self._fail(f"ratatoskr hit a bug of its own in answering {responder.name}: {crash_site(error)}")
            return False

    def _fail(self, problem: str) -> None:
        self.problems.append(problem)
        self._log(problem)

    def _find_numbered(self, request: ReceivedRequest, context: RequestContext, number: int) -> Reply | Miss:
        """The reply to a request that is on no side channel, so that faults and holds apply to it."""
        faults = for_request(self._faults, number)
        if injected := error_reply(faults):
            return Reply("--fault", whole(*injected), number=number)
        found = self._find(request, context)
        if isinstance(found, Miss):
            return replace(found, number=number)
        return replace(self._observe(found, number), faults=faults + self.holds.take(), number=number)

    def _find(self, request: ReceivedRequest, context: RequestContext) -> Reply | Miss:
        follow_ups = (source.follow_up(request) for source in self._sources)
        found = next(filter(None, follow_ups), None) or self._matcher.choose(request, context)
        if isinstance(found, Miss):
            return replace(found, message=without_credentials(found.message, request))
        self._note_taken(found, request)
        return found

    def _note_taken(self, reply: Reply, request: ReceivedRequest) -> None:
        """Matching by path does not look at the body, so it warns if the reply was clearly meant for another."""
        self._taken.add(reply.entry)
        if self._match != "path" or reply.entry is None or len(self.mismatches) >= _MOST_MISMATCHES:
            return
        with suppress(RatatoskrError):  # the file was overwritten, but the replies are in memory
            if reply.entry.has_a_request and (why := _clear_difference(reply.entry, request)):
                warning = f"{reply.source} was recorded for another request: {why}; match by content to be sure"
                self.mismatches.append(without_credentials(warning, request))
                self._log(f"warning: {self.mismatches[-1]}")


def _clear_difference(entry: WaitingReply, request: ReceivedRequest) -> str | None:
    """How two requests to a model differ, if they end with different messages. It is a hint, so dates do not count."""
    recorded, got = entry.recorded_request().body, body_of(request)
    if recorded == got:
        return None
    endings = _last_message(request.path, recorded), _last_message(request.path, got)
    if not all(endings) or endings[0] == endings[1]:
        return None
    differences = entry.compare(masked(request)).differences
    return describe_differences(differences) if differences else None


def _last_message(path: str, body: bytes) -> Sequence[str]:
    read = DialectChooser().parse_request(path, body)
    section = read[1].sections[-1] if read and read[1].sections else None
    if section is None or not section.values:
        return []
    return [without_volatile_text(display(element.value)) for element in section.elements_of(len(section.values) - 1)]


def _is_expected(entry: WaitingReply) -> bool:
    """Whether a client is expected to ask for it. On a socket only turns are, and no client of a stub is on stdio."""
    if isinstance(entry, SocketStep):
        return bool(entry.streams) and entry.method == WEBSOCKET
    return True


def _summary(entries: list[WaitingReply]) -> str:
    entries = [entry for entry in entries if _is_expected(entry) and not isinstance(entry, RecordedSocket)]
    routes = Counter(entry.route for entry in entries)
    where = " and ".join(routes) if 0 < len(routes) <= 2 else counted(len(routes), "route")
    return f"{counted(len(entries), 'reply', 'replies')} for {where}"
