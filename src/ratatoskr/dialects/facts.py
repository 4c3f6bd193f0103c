"""A fact is what an event means, in words that are the same for every API."""

from typing import Literal, TypeAlias, get_args

from msgspec import Struct

from ratatoskr.core.jsontext import Json, JsonObject


class Text(Struct, gc=False):
    """More of the first choice's answer."""

    text: str


class Thinking(Struct, gc=False):
    text: str


class Refusal(Struct, gc=False):
    text: str


class OtherChoice(Struct, gc=False):
    """More of the answer of a choice after the first."""

    index: int
    text: str


class Into(Struct):
    """The text that follows belongs to the message with this key. `voice` is "commentary" or someone else's role."""

    key: str
    voice: str = ""


SPEAKER = "speaker"  # the voice of a transcript of what the user said aloud, which came after the turn had begun


class Mark(Struct):
    """What follows may yet be withdrawn."""


class Withdraw(Struct):
    """The server takes back the message or call with this key; with no key, all since the last `Mark`."""

    key: str = ""


class WithdrawThinking(Struct):
    """The server takes back all the thinking so far, with its signatures."""


class RepliesHere(Struct):
    """This stream carries the replies to the calls that are posted to `url`."""

    url: str


class Relayed(Struct):
    """An event that belongs to the reply of the call with this id."""

    call_id: str
    value: JsonObject


class ToolStart(Struct):
    """A call begins, or its id or name becomes known. `key` names it in the facts that follow."""

    key: str
    id: str = ""
    name: str = ""
    vendor: bool = False  # run by the model's vendor, not by the caller
    freeform: bool = False  # its arguments are plain text, such as code or a patch, and not meant to be JSON
    is_async: bool = False  # the model goes on without its result, which may come in any later request


class ToolArguments(Struct, gc=False):
    """More of a call's arguments, as text."""

    key: str
    text: str


Delta: TypeAlias = Text | Thinking | Refusal | ToolArguments


class ToolEnd(Struct):
    """The arguments are complete."""

    key: str


class ToolResult(Struct):
    """`key` is a key or an id of a call, in this turn or an earlier one. Failing that, `name` finds it."""

    key: str
    result: Json
    failed: bool = False
    name: str = ""
    structured: Json = None  # what the tool's `output_schema` describes


class Signature(Struct):
    """What the server wants back unread beside its thinking or its calls. With an `id`, it may come again, anew."""

    text: str
    id: str = ""


class Handle(Struct):
    """An id by which a later request can name this reply, its session, or one item of it."""

    kind: Literal["reply", "session", "item"]
    id: str


class Citation(Struct):
    url: str = ""
    title: str = ""
    raw: Json = None


class Phase(Struct):
    name: str


class Aside(Struct):
    """This event also belongs in a side channel's pane."""

    channel: str


class Model(Struct):
    name: str


class Tool(Struct):
    """A tool on offer."""

    name: str
    description: str = ""
    schema: Json = None
    output_schema: Json = None
    is_read_only: bool | None = None  # as an MCP server annotates it, if it does


class Inventory(Struct):
    tools: list[Tool]


class Usage(Struct, gc=False):
    """The totals so far. A later one replaces it."""

    input_tokens: int | None
    output_tokens: int | None
    raw: Json = None


class Billing(Struct, frozen=True):
    """What the price depends on that the usage does not say. A later one replaces it."""

    tier: str = ""  # the service tier that the server used, such as "priority"
    tool_uses: dict[str, int] = {}  # of the vendor's tools that have a fee, such as {"web_searches": 2}


class Finish(Struct):
    """Why the model stopped, in the vendor's word."""

    reason: str


DECLINED = "declined"  # how a probe finishes if the server does not offer what it asks about


class End(Struct):
    """The terminal event."""

    cancelled: bool = False


class Error(Struct):
    message: str
    raw: Json = None


Severity: TypeAlias = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # the gravest first
Code: TypeAlias = str  # each has an entry in check/rules/, and a test holds the two in step


class Finding(Struct):
    """Something wrong with this event. `evidence` is one line that says what was seen."""

    code: Code
    evidence: str
    severity: Severity | None = None  # only to depart from the code's usual one


Fact: TypeAlias = (
    Text
    | Thinking
    | Refusal
    | OtherChoice
    | Into
    | Mark
    | Withdraw
    | WithdrawThinking
    | RepliesHere
    | Relayed
    | ToolStart
    | ToolArguments
    | ToolEnd
    | ToolResult
    | Signature
    | Handle
    | Citation
    | Phase
    | Aside
    | Model
    | Inventory
    | Usage
    | Billing
    | Finish
    | End
    | Error
    | Finding
)
