"""Find a part of a request that the server takes and never shows to the model. `token_counts.py` asks for these.

The evidence is the server's own count of input tokens. If the count fits the request without one whole kind of part,
then that kind was left out. A prompt that was cut to fit is different: its count is near the size of the context.
"""

import re
from collections.abc import Iterator

from msgspec import Struct

from ratatoskr.analysis.check.findings import Blame
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.core import jsontext
from ratatoskr.core.pointer import JsonEdit
from ratatoskr.dialects.elements import tool_of
from ratatoskr.dialects.hosts import vendor_serving
from ratatoskr.dialects.requests import USUAL_ROLES, written_role
from ratatoskr.dialects.vendors import is_proprietary, reads_role
from ratatoskr.timeline.request import TurnRequest

PART_IGNORED = FindingKind(
    code="part-ignored",
    group="contract",
    severity="warning",
    title="the server leaves a part of the request out of the prompt",
    explanation="""
        The server accepted the request, but never showed some of it to the model: the messages of one role, the
        system prompt, the tools or their results. The model seems to disobey, when in fact it was never told.

        The evidence is a count of input tokens that is too low to include that part, or a server that is known to
        drop the role.
    """,
    example="""
        request
          model: qwen3
          developer: «Follow the harbour rules.  × 100»
          user: When is high tide?
        reply
          assistant: At noon.
          usage: {"prompt_tokens": 12}    <-- too few to include the developer message
    """,
    cause="The model's chat template does not know this role, and drops the message without an error.",
    advice="Send the message under a role that the template knows: `system`, `user`, `assistant` or `tool`.",
    when={
        "system": (
            "The model's chat template or a gateway drops the system prompt.",
            "Use a template that has a system role, or put the text at the start of the first user message.",
        ),
        "tool": (
            "The model's chat template does not support tools, or a gateway drops them, so the model never sees them.",
            "Use a model and a template that support tools (llama-server needs `--jinja`).",
        ),
        "result": (
            "The model's chat template drops tool results, so the model thinks that its call was never answered.",
            "Use a template that supports tools, or send the result as a user message.",
        ),
    },
    persists=True,
)

FEWEST_TOKENS_A_WORD = 0.6
_MOST_TOKENS_A_WORD = 2
_TEMPLATE_TOKENS = 60  # the most that a chat template adds to a short conversation
_FEWEST_TEMPLATE_TOKENS = 8
_FEWEST_WORDS = 40  # the loss of fewer does not show in a count
_WORD = re.compile(r"\w+|[^\w\s]+")
_NAMES_OF_KINDS = {"system": "the system prompt", "tool": "the tools", "result": "the tools' results"}


class IgnoredPart(Struct, frozen=True):
    evidence: str
    blame: Blame
    case: str = ""


def count_words(text: str) -> int:
    """Words and signs. Chat templates leave earlier reasoning out."""
    return len(_WORD.findall(text.rpartition("</think>")[2]))


def ignored_role(request: TurnRequest, counted: int | None) -> IgnoredPart | None:
    if is_proprietary(request.model or ""):
        return None
    vendor, words = vendor_serving(request.url, request.dialect.name), _words_by_element(request)
    for role, pointer, indexes in _unusual_roles(request):
        lost, total = sum(words.get(index, 0) for index in indexes), sum(words.values())
        is_system = request.digests[indexes[0]].role == "system"
        blame = Blame(pointer, repair=(JsonEdit("set", pointer, "system"),) if is_system else ())
        if counted and _fits_without(counted, total=total, lost=lost):
            return IgnoredPart(_evidence(counted, total, lost, f"the `{role}` message"), blame)
        may_have_been_read = counted is not None and counted >= total + _FEWEST_TEMPLATE_TOKENS
        if vendor and vendor.drops_other_roles and not (may_have_been_read or reads_role(request.model or "", role)):
            evidence = f"a message has the role `{role}`, which most chat templates in {vendor.name} leave out"
            return IgnoredPart(evidence, blame)
    return None


def ignored_kind(request: TurnRequest, counted: int) -> IgnoredPart | None:
    words = _words_by_element(request)
    for kind, name in _NAMES_OF_KINDS.items():
        indexes = [index for index in words if request.digest(index).kind == kind]
        lost, total = sum(words[index] for index in indexes), sum(words.values())
        if _fits_without(counted, total=total, lost=lost):
            return IgnoredPart(_evidence(counted, total, lost, name), Blame(request.pointer_at(indexes[0])), kind)
    return None


def _fits_without(counted: int, *, total: int, lost: int) -> bool:
    rest = total - lost
    is_too_few = lost >= _FEWEST_WORDS and counted < FEWEST_TOKENS_A_WORD * total
    return is_too_few and FEWEST_TOKENS_A_WORD * rest <= counted <= _MOST_TOKENS_A_WORD * rest + _TEMPLATE_TOKENS


def _evidence(counted: int, total: int, lost: int, what: str) -> str:
    return (
        f"the server counts only {counted:,} input tokens for {total:,} words and symbols, "
        f"which is possible only if it left out the {lost:,} in {what}"
    )


def _words_by_element(request: TurnRequest) -> dict[int, int]:
    """Of a tool only the description counts, because servers write schemas in many ways."""
    texts = {}
    for index, element in enumerate(request.elements):
        if element.kind == "tool":
            texts[index] = tool_of(element).description
        elif element.kind in ("text", "system", "result") and not element.vendor:
            texts[index] = jsontext.as_text(element.value)
    return {index: count_words(text) for index, text in texts.items()}


def _unusual_roles(request: TurnRequest) -> Iterator[tuple[str, str, list[int]]]:
    """Each role that a chat template may not know, with the pointer of its first use and its elements."""
    found: dict[str, tuple[str, list[int]]] = {}
    for index in range(request.element_count):
        section, place = request.message_of(index)
        role, pointer = written_role(section.values[place])
        if role and role.lower() not in USUAL_ROLES:
            found.setdefault(role, (section.pointer_of(place) + pointer, []))[1].append(index)
    return ((role, pointer, indexes) for role, (pointer, indexes) in found.items())
