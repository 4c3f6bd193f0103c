"""What a recording holds. Times are microseconds from its start, or None where the source has none."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from ratatoskr.core.wire.headers import HTTP_TOKEN as HTTP_TOKEN
from ratatoskr.core.wire.headers import Headers as Headers
from ratatoskr.core.wire.headers import header_value as header_value

Origin: TypeAlias = Literal["live", "proxy", "import", "synthetic"]
Ending: TypeAlias = Literal["complete", "client-closed", "cut", "timeout", "error", "died", "unknown"]
Level: TypeAlias = Literal["info", "warning", "error"]
NoteKind: TypeAlias = Literal[  # each has a row in docs/maintainers/format.md
    "upstream", "listening", "session", "choices", "choice", "channel", "cancel", "reconnect", "history", "not-sent",
    "key-missing", "key-echoed", "secret", "fault", "interim", "trailers", "stray", "undecoded", "refused", "import",
    "task-failed", "trouble", "tunnelled", "not-recorded", "earlier", "server", "profile",
    "socket-closed", "not-json-rpc", "blank-lines", "replayed", "live", "miss", "left-out", "long-request",
    "unreachable",
]  # fmt: skip

# Bounded so that a hostile file cannot overflow the timeline's arrays.
Amount: TypeAlias = Annotated[int, Meta(ge=0, lt=2**52)]
StreamNumber: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31)]

TURN = "turn"
HOUSEKEEPING = "housekeeping"  # the role of what a client asks of a vendor beside its turns
SOCKET = "socket"  # the role of a WebSocket's or a stdio server's own stream, which holds what is part of no turn
WEBSOCKET, STDIO = "WS", "STDIO"  # the methods of their turns
CONNECT = "CONNECT"  # the method of a turn that stands for a connection which could not be opened
NORMAL_CLOSES = (1000, 1001, 1005)  # of a WebSocket: done, going away, and no code given
_ENDINGS = {
    "complete": "closed cleanly",
    "client-closed": "closed by the client",
    "cut": "cut off",
    "died": "cut off",
    "timeout": "timed out",
    "error": "failed",
    "unknown": "end of the saved body",
}


class Header(Struct, kw_only=True, omit_defaults=True):
    origin: str
    started: str | None = None
    tool: str = ""
    command: list[str] = []
    profile: str = ""
    profile_source: str = ""
    spec_pin: str = ""
    exact: bool = True
    log: str = ""  # such as "a pi session", if the turns were rebuilt from a conversation that was written down
    secrets_noted: bool = False  # its writer masked replies too, and noted each secret that a model's stream holds


class _Record(Struct, tag_field="k", omit_defaults=True, gc=False):
    t: Amount | None


class Frame(Struct, frozen=True, omit_defaults=True, gc=False):
    """A line of code. `file` is relative to the folder in which the command started, if it lies under that."""

    file: str
    line: int
    function: str = ""
    text: str = ""  # the line itself
    library: bool = False  # it is in a dependency or the runtime, and not in the program's own code


class Request(_Record, tag="request"):
    stream: StreamNumber
    method: str = ""
    url: str = ""
    headers: Headers = []
    body: bytes = b""
    more: bool = False
    role: str = TURN
    continues: StreamNumber | None = None
    socket: StreamNumber | None = None
    frames: list[Frame] = []  # the program's own code that made the request, innermost first
    test: str = ""  # pytest's id of the test that was running
    process: int | None = None  # the id of the process that sent it
    server_process: int | None = None  # the id of the process that it went to, if the command started that
    tool: bool = False  # it went to a host that is not a model's


class RequestChunk(_Record, tag="request-chunk"):
    stream: StreamNumber
    data: bytes = b""
    more: bool = False


class Sent(_Record, tag="sent"):
    """A client's message on a socket."""

    stream: StreamNumber
    data: bytes = b""
    binary: bool = False
    more: bool = False


class Response(_Record, tag="response"):
    stream: StreamNumber
    status: int
    reason: str = ""
    headers: Headers = []
    version: str = "HTTP/1.1"


class Chunk(_Record, tag="chunk"):
    """Body bytes, in one piece or several."""

    stream: StreamNumber
    data: bytes = b""
    sizes: list[Amount] = []
    delays: list[Amount] = []
    partial: list[int] = []
    side: bool = False
    undecoded: bool = False
    binary: bool = False
    unsettled: Amount = 0  # how many of the body's last bytes may turn out to start a secret
    offset: Amount = 0  # set by the writer
    size: Amount = 0  # on disk only

    def piece_ends(self) -> list[int]:
        """Where each piece ends in the stream's body."""
        return list(accumulate(self.sizes or [len(self.data)], initial=self.offset))[1:]

    def piece_times(self) -> list[int] | None:
        if self.t is None:
            return None
        return list(accumulate(self.delays, initial=self.t))[1:] or [self.t] * (len(self.sizes) or 1)

    def pieces(self) -> Iterator["Piece"]:
        times, partial, at = self.piece_times(), set(self.partial), 0
        for index, size in enumerate(self.sizes or [len(self.data)]):
            yield Piece(times[index] if times else None, self.data[at : at + size], index not in partial)
            at += size


class Piece(Struct, gc=False):
    """Bytes that arrived together."""

    t: int | None
    data: bytes
    ends_http_chunk: bool = True


class Close(_Record, tag="close"):
    stream: StreamNumber
    how: str  # an Ending; kept open so that a later one still reads
    reason: str = ""

    @property
    def is_broken(self) -> bool:
        return self.how in ("cut", "timeout", "error", "died")


class Note(_Record, tag="note"):
    """What the recorder did or saw. Code goes by `kind` and `data`, and never by a sentence in `text`."""

    if TYPE_CHECKING:
        kind: NoteKind
    else:
        kind: str  # so that a kind from a later version still reads
    text: str = ""
    level: str = "info"
    stream: StreamNumber | None = None
    channel: str = ""  # the side channel whose pane should show it
    data: Any = None


class Log(_Record, tag="log"):
    text: str = ""


class Gap(_Record, tag="gap"):
    stream: StreamNumber | None = None
    size: Amount = 0
    reason: str = ""
    by_limit: bool = False  # nothing failed: a tool's download is stored only up to a limit


class Trailer(_Record, tag="end"):
    reason: str = ""


class KeyVariables(Struct, omit_defaults=True, gc=False):
    """The names of the variables that held one key. `prefix` is the public start of such keys, as in `sk-`."""

    names: list[str]
    prefix: str = ""


class Start(_Record, tag="start"):
    """The surroundings in which the command started."""

    folder: str = ""
    home: str = ""
    temporary_folder: str = ""
    time_zone: str = ""  # such as Europe/Oslo, or an abbreviation where the system does not give the name
    clock_behind: float = 0  # seconds by which a rerun set the program's clock back
    variables: dict[str, str] = {}  # the vendors' base-URL variables, as the user had them
    keys: list[KeyVariables] = []


class Output(_Record, tag="output"):
    """Text that the program printed."""

    text: str = ""
    to: str = "stdout"  # or "stderr", or "both" where the two went to one terminal, pipe or file
    skipped: Amount = 0  # bytes that were left out before this text, because the program printed too much


class Raised(_Record, tag="exception"):
    """An exception in the program."""

    type: str = ""
    message: str = ""
    traceback: str = ""  # as the runtime prints it
    frames: list[Frame] = []  # innermost first
    caught: bool = False
    test: str = ""
    process: int | None = None


class Exit(_Record, tag="exit"):
    """The command ended, with either a status or a signal."""

    status: int | None = None
    signal: str = ""  # such as SIGSEGV
    stopped_by: str = ""  # the signal that asked the whole run to stop, such as SIGINT for Ctrl-C
    # A digest of each random id that the program generated. It is None unless a probe watched all who sent requests.
    generated_ids: list[int] | None = None


class SourcePlace(_Record, tag="source"):
    """The line of the project at which some text of a request was found."""

    file: str = ""
    line: int = 0
    text: str = ""  # the line itself
    quote: str = ""  # the stretch of the request's text that was found there
    stream: StreamNumber | None = None  # the first request that held the text
    pointer: str = ""  # where the text is in that request's JSON
    tool: str = ""  # the tool that the line defines; `quote` is then the start of its description


ProgramRecord: TypeAlias = Start | Output | Raised | Exit | SourcePlace
Record: TypeAlias = (
    Request | RequestChunk | Sent | Response | Chunk | Close | Note | Log | Gap | Trailer | ProgramRecord
)

_Value = TypeVar("_Value")


def with_texts_changed(value: _Value, change: Callable[[str, str], str], name: str = "") -> _Value:
    """Copy a program's record, or a part of one, with `change(field, text)` in place of every text in it."""
    changed: Any = value
    if isinstance(value, str):
        changed = change(name, value) if value else value
    elif isinstance(value, list):
        changed = [with_texts_changed(item, change, name) for item in value]
    elif isinstance(value, dict):
        changed = {key: with_texts_changed(item, change, name) for key, item in value.items()}
    elif isinstance(value, Struct):
        changed = replace(value, **{key: with_texts_changed(item, change, key) for key, item in asdict(value).items()})
    return changed  # type: ignore[no-any-return]


def describe_close(close: Close) -> str:
    ending = _ENDINGS.get(close.how, close.how)
    return f"{ending}: {close.reason}" if close.reason else ending


def decode_headers(raw: Iterable[tuple[bytes, bytes]]) -> Headers:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in raw]
