"""Find a request whose tools and parameters contradict each other. Lenient servers take these without a word."""

from collections import Counter
from collections.abc import Iterator

from ratatoskr.analysis.check.candidates import Attempt, Candidate, RequestRule
from ratatoskr.analysis.check.findings import Blame
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.repairs import pointer_to
from ratatoskr.analysis.check.rules.demands import are_all_tools_known, not_among
from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object, as_text
from ratatoskr.core.pointer import JsonEdit, child_pointer, lookup
from ratatoskr.dialects.elements import tool_of
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.request import TurnRequest

REQUEST_CONTRADICTS = FindingKind(
    code="request-contradicts",
    group="prompts",
    severity="warning",
    title="the request contradicts itself",
    explanation="""
        The request forces a tool that it does not offer, has two different tools with one name, or has a tool schema
        that uses something it does not define. Strict servers refuse such a request. Lenient ones accept it, and the
        model then makes calls that cannot be right.

        A required field with no definition is only a note if the server accepted it and the schema allows extra
        fields.
    """,
    example="""
        request
          tools: [{"function": {"name": "tide", "parameters":
              {"properties": {"day": {"$ref": "#/$defs/Day"}}}}}]    <-- there is no $defs
          user: When is high tide?
        reply
          assistant: At noon.
    """,
    cause="The tool choice and the list of tools are set in different places, and only one of them was changed.",
    advice="Offer the tool, or leave the tool choice out.",
    when={
        "required": (
            "Fields were removed from the schema's `properties`, or renamed, but not from its `required` list.",
            "Make `required` list only fields that are in `properties`.",
        ),
        "reference": (
            "The schema was converted or copied without its definitions, so the model cannot know the field's shape.",
            "Keep `$defs`, or put each definition in the place of its `$ref`.",
        ),
        "twins": (
            "Two servers or toolkits each have a tool with this name, so a call may run the wrong one.",
            "Give each tool a name of its own, for example by adding a prefix.",
        ),
    },
    persists=True,
)

# With any of these, a schema's fields may be defined somewhere else.
_DEFINES_MORE = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "if")
_ONE_SCHEMA = ("items", "additionalProperties")
_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_MOST_SCHEMAS = 2000  # within one tool


class Contradictions(RequestRule):
    def __init__(self) -> None:
        self._examined: set[Digest] = set()  # tools

    def candidates(self, attempt: Attempt) -> Iterator[Candidate]:
        request = attempt.request
        if not request.dialect.provider or request.dialect.is_log:
            return
        yield from _impossible_choice(request)
        fresh = [change.index for change in request.changes if change.state in ("new", "changed")]
        indexes = range(len(request.preamble)) if attempt.is_refused else fresh
        tools = {at: request.preamble.digest(at) for at in indexes if at < len(request.preamble)}
        unseen = [at for at, tool in tools.items() if tool.kind == "tool" and self._is_due(tool, attempt)]
        if unseen:
            yield from _twins(request)
        for index in unseen:
            yield from _faults_of_schema(request, index)

    def _is_due(self, tool: Digest, attempt: Attempt) -> bool:
        """A tool is read the first time that it comes, and again for a refusal."""
        is_new = tool not in self._examined
        self._examined.add(tool)
        return is_new or attempt.is_refused


def _impossible_choice(request: TurnRequest) -> Iterator[Candidate]:
    choice = request.demands.tool_choice
    if choice is None or choice.value == "none":
        return
    tools = request.tools
    missing = [name for name in as_list(choice.value) if name not in tools]
    if (missing or not tools) and are_all_tools_known(request):
        lack = not_among(missing[0], tools) if tools else "the request has no tools"
        yield Candidate(
            kind=REQUEST_CONTRADICTS,
            evidence=f"the tool choice forces a call, but {lack}",
            blame=Blame(choice.pointer, repair=(JsonEdit("drop", choice.pointer),)),
            if_accepted="warning",
            is_fatal=True,
            topics=("tools",),
            names=(choice.pointer.rpartition("/")[2], *missing),
        )


def _twins(request: TurnRequest) -> Iterator[Candidate]:
    """Two tools that are equal in every way are reported as `history-doubled`."""
    digests = request.preamble.digests()
    counts = Counter(tool.name for tool in set(digests) if tool.kind == "tool")
    for name in (name for name, count in counts.items() if count > 1):
        element = request.element(digests.index(request.tools[name]))
        if tool_of(element).schema is not None:  # a vendor's own tools are named by their type
            yield Candidate(
                kind=REQUEST_CONTRADICTS,
                evidence=f"{counts[name]} different tools are called {name}",
                blame=Blame(element.pointer),
                case="twins",
                if_accepted="warning",
                topics=("duplicate", "tools"),
                names=(name,),
            )


def _faults_of_schema(request: TurnRequest, index: int) -> Iterator[Candidate]:
    element = request.element(index)
    root = tool_of(element).schema

    def place_of(inner: str) -> str:
        return (pointer_to(lookup(request.json, element.pointer), root, element.pointer) or element.pointer) + inner

    for pointer, schema in _schemas_in(root):
        if undefined := _undefined_fields(schema):
            place = place_of(f"{pointer}/required")
            kept = [name for name in schema["required"] if name not in undefined]
            yield Candidate(
                kind=REQUEST_CONTRADICTS,
                evidence=f"the tool {element.name} lists {', '.join(undefined)} in `required`, but not in `properties`",
                blame=Blame(place, repair=(JsonEdit("set", place, kept),)),
                case="required",
                if_accepted="warning" if schema.get("additionalProperties") is False else "note",
                topics=("tools", "absence"),
                names=(element.name, *undefined),
            )
        target = as_text(schema.get("$ref"))
        if target.startswith("#/") and "%" not in target and lookup(root, target[1:]) is None:
            yield Candidate(
                kind=REQUEST_CONTRADICTS,
                evidence=f"the tool {element.name} refers to {target}, which its schema does not define",
                blame=Blame(place_of(f"{pointer}/$ref")),
                case="reference",
                if_accepted="warning",
                topics=("tools", "reference"),
                names=(element.name, "ref", target.rpartition("/")[2]),
            )


def _schemas_in(root: Json) -> Iterator[tuple[str, JsonObject]]:
    """A schema and those within it, each with its pointer."""
    pending = [("", root)]
    for _ in range(_MOST_SCHEMAS):
        if not pending:
            return
        pointer, value = pending.pop()
        schema = as_object(value)
        yield pointer, schema
        pending += [(f"{pointer}/{key}", schema[key]) for key in _ONE_SCHEMA if key in schema]
        for key in _NAMED_SCHEMAS:
            named = as_object(schema.get(key))
            pending += [(child_pointer(f"{pointer}/{key}", name), inner) for name, inner in named.items()]
        if "properties" not in schema:  # otherwise its alternatives may require those
            for key in ("anyOf", "oneOf"):
                pending += [(f"{pointer}/{key}/{at}", inner) for at, inner in enumerate(as_list(schema.get(key)))]


def _undefined_fields(schema: JsonObject) -> list[str]:
    defined = schema.get("properties")
    if not isinstance(defined, dict) or schema.get("additionalProperties") or schema.keys() & _DEFINES_MORE:
        return []
    return [name for name in as_list(schema.get("required")) if isinstance(name, str) and name not in defined]
