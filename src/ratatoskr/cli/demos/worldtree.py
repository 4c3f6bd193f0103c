"""The server behind `ratatoskr demo`: scripted turns, and side channels that follow what those turns do."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.core.wire.beats import Beat, Linger, ReplyHead, Write, whole
from ratatoskr.core.wire.body import SSE_TYPE
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.dialects import facts
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Fact
from ratatoskr.dialects.profiles.schema import Route
from ratatoskr.recording.signals import unwinding_on_signals
from ratatoskr.server.stub.replies import Reply, WaitingReply
from ratatoskr.server.stub.script import parse_script
from ratatoskr.server.stub.script_run import sse_event
from ratatoskr.server.stub.server import Source, StubServer

FIRST_PROMPT = "What news from the top of the tree?"

_PERSONAS = {
    "ratatoskr": {"name": "Ratatoskr", "role": "messenger of the world tree", "traits": ["quick", "exact", "nosy"]},
    "huginn": {"name": "Huginn", "role": "raven, reading the squirrel's script", "traits": ["thoughtful", "dry"]},
}
_TOOLS = {
    "climb": ("Run up the tree and ask whoever is there.", {"to": "string", "ask": "string"}),
    "descend": ("Carry a message down to the roots.", {"to": "string", "tell": "string"}),
    "ask_the_well": ("Put a question to Mimir's well.", {"depth": "integer"}),
}
# Where each mood pulls valence, arousal and curiosity.
_MOODS = {
    "drowsy": (0.1, 0.1, 0.2),
    "curious": (0.3, 0.6, 1.0),
    "busy": (0.2, 1.0, 0.6),
    "delighted": (1.0, 0.7, 0.4),
    "rattled": (-0.8, 1.0, 0.3),
    "content": (0.7, 0.2, 0.3),
    "put out": (-0.5, 0.3, 0.1),
}
_PULL = 0.65
_AFFECT_ENTRIES = 40


class Demo(Struct, frozen=True):
    url: str
    server_log: Path


@contextmanager
def demo_server(speed: float = 1.0) -> Iterator[Demo]:
    """Run a server for the `worldtree` profile. It never runs out of replies."""
    script = parse_script(files(__package__).joinpath("worldtree.toml").read_text("utf-8"), "demo")
    assert script.profile
    with (
        unwinding_on_signals(),
        TemporaryDirectory(prefix="ratatoskr-demo-") as folder,
        Path(folder, "server.log").open("w", encoding="utf-8", errors="replace", buffering=1) as log,
    ):
        world = _World(lambda line: print(time.strftime("%H:%M:%S"), line, file=log))
        routes = script.profile.routes()
        channels = [_Channel(routes[role], answer) for role, answer in world.channels().items()]
        sources: list[Source] = [*channels, replace(script, watch=world.watch)]
        with StubServer(sources, speed=speed, loop=True, log=world.log_request, keep_requests=False) as stub:
            yield Demo(stub.url, Path(log.name))


class _Channel(WaitingReply):
    kind = "script"
    is_side = True

    def __init__(self, route: Route, answer: Callable[[ReceivedRequest], Json | Reply]) -> None:
        self.route = route.route
        self._route, self._answer = route, answer

    def is_on_route(self, request: ReceivedRequest) -> bool:
        return request.method == self._route.method and bool(self._route.pattern().fullmatch(request.path))

    def take(self, request: ReceivedRequest) -> Reply:
        answer = self._answer(request)
        return answer if isinstance(answer, Reply) else Reply("", whole(200, jsontext.dumps(answer).encode()))


class _World:
    """The state that the side channels report. It changes as the script plays."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self._turn, self._crossings = -1, 0
        self._levels: tuple[float, ...] = _MOODS["drowsy"]
        self._affect: list[JsonObject] = []
        self._admin_events: list[bytes] = []
        self._listeners: set[asyncio.Event] = set()
        self._feel("drowsy", "woke up")
        self._announce("server_started", scripted=True, workers=1)

    def channels(self) -> dict[str, Callable[[ReceivedRequest], Json | Reply]]:
        return {
            "choices": lambda request: {"personas": [{"id": key, "name": p["name"]} for key, p in _PERSONAS.items()]},
            "persona": self._persona,
            "affect": lambda request: {"entries": self._affect},
            "admin": self._admin,
            "bifrost": self._bifrost,
            "tools": lambda request: {"tools": [_tool(name) for name in _TOOLS]},
        }

    def log_request(self, line: str) -> None:
        self._log(f"INFO  http   {line.strip()}")

    def watch(self, said: ParsedRequest | Fact) -> None:
        match said:
            case ParsedRequest():
                self._turn += 1
                self._feel("curious", "was asked something")
                self._announce("turn_started", turn=self._turn)
            case facts.Phase(name):
                self._log(f"DEBUG worker turn {self._turn} enters {name}")
            case facts.ToolStart(name=name):
                self._crossings += 1
                self._feel("busy", f"ran {name}")
                self._announce("tool_dispatched", turn=self._turn, tool=name)
            case facts.ToolResult(failed=True):
                self._feel("rattled", "a tool failed")
            case facts.ToolResult():
                self._feel("delighted", "got an answer")
            case facts.Error(message):
                self._feel("rattled", "the turn failed")
                self._log(f"ERROR worker {message}")
                self._announce("worker_restarted", turn=self._turn)
            case facts.End(cancelled=True):
                self._feel("put out", "was interrupted")
                self._announce("turn_cancelled", turn=self._turn)
            case facts.End():
                self._feel("content", "delivered it")
                self._announce("turn_finished", turn=self._turn)

    def _feel(self, mood: str, cause: str) -> None:
        self._levels = tuple(now + (aim - now) * _PULL for now, aim in zip(self._levels, _MOODS[mood], strict=True))
        valence, arousal, curiosity = (round(level, 2) for level in self._levels)
        entry = {"mood": mood, "cause": cause, "valence": valence, "arousal": arousal, "curiosity": curiosity}
        self._affect = [*self._affect, entry][-_AFFECT_ENTRIES:]

    def _announce(self, name: str, **fields: Json) -> None:
        self._admin_events.append(sse_event(jsontext.dumps(fields), name, str(len(self._admin_events) + 1)))
        for listener in self._listeners:
            listener.set()

    def _persona(self, request: ReceivedRequest) -> Json:
        key = next((part for part in request.path.split("/") if part in _PERSONAS), "ratatoskr")
        return {"id": key, **_PERSONAS[key], "mood": self._affect[-1]["mood"], "scripted": True}

    def _bifrost(self, request: ReceivedRequest) -> Json:
        roots = "gnawed" if self._affect[-1]["mood"] == "rattled" else "open"
        return {"state": "connected", "crossings": self._crossings, "realms": {"crown": "open", "roots": roots}}

    def _admin(self, request: ReceivedRequest) -> Reply:
        last_id, news = request.header("last-event-id"), asyncio.Event()

        def beats(sent: int) -> Iterator[Beat]:
            yield ReplyHead(200, [("Content-Type", SSE_TYPE)])
            self._listeners.add(news)
            try:
                while True:
                    news.clear()
                    unsent, sent = self._admin_events[sent:], len(self._admin_events)
                    yield from map(Write, unsent)
                    yield Linger(inf)
            finally:
                self._listeners.discard(news)

        return Reply("", beats(int(last_id) if last_id.isdecimal() else 0), news)


def _tool(name: str) -> JsonObject:
    description, parameters = _TOOLS[name]
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in parameters.items()}}
    return {"name": name, "description": description, "parameters": schema}
