"""Find what the model should have been given, and was not: earlier messages, an attachment or retrieved text.

A request cannot show that something is missing from it, because it may never have been meant to be there. So each
finding here needs two witnesses. The model or the prompt speaks of the thing, and the request does not hold it.

    "I don't have access to previous messages."   and an earlier question to the same agent is not in the request
    "The screenshot is attached."                 and the request has no image
    "No context was provided."                    and the prompt has `<context></context>`
"""

import re
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from ratatoskr.analysis.check.findings import Blame, Findings
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.parcels import Parcel, Piece
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.timeline.context import text_of_element
from ratatoskr.timeline.request import Origin
from ratatoskr.timeline.turn import Turn, TurnView

INPUT_MISSING = FindingKind(
    code="input-missing",
    group="prompts",
    severity="warning",
    title="the model was not given something that it needs",
    explanation="""
        The model says that it lacks earlier messages, an attachment or context, and the request shows why. Or the
        prompt says that an image is attached, and none is. It looks like a poor answer, but the fault is in what the
        application sent.

        Such statements are recognised only in English.
    """,
    example="""
        request
          user: My boat is the Tern.
        reply
          assistant: That is a fine name.
        request    <-- the first question and answer are not sent
          user: What is my boat called?
        reply
          assistant: You haven't told me.
    """,
    cause="Each message starts a new conversation, because the history is not kept or the session's id changes.",
    advice="Use one session for the whole conversation, and send its earlier messages with every request.",
    when={
        "trimmed": (
            "The application sends only the latest messages, and does not summarise the older ones.",
            "Raise the limit on the history, or summarise what is dropped.",
        ),
        "task": (
            "Compaction replaced the user's request with a summary that leaves it out.",
            "Keep the user's request word for word, outside the part that is summarised.",
        ),
        "attachment": (
            "The attachment could not be read, or was dropped when the message was built.",
            "Send it as an image or file part, and raise an error when that fails.",
        ),
        "unseen": (
            "The model cannot read this kind of attachment, or the server drops it without an error.",
            "Use a model and a server that support it.",
        ),
        "empty": (
            "The search found nothing, a threshold removed all its results, or the template uses the wrong variable.",
            "Print what is retrieved for this question, and check the threshold and the template's variable.",
        ),
    },
    persists=True,
)

_CANNOT = r"\bI(?: (?:do not|don.t|did not|didn.t|cannot|can.t|have no|am (?:un|not )able to)|.m (?:un|not )able to)\b"
_YOU_HAVE_NOT = r"\byou (?:have not|haven.t|did not|didn.t|forgot to)(?: yet)? "
_PICTURE = r"(?:image|picture|photo|screenshot)s?"
_ATTACHMENT = rf"(?:{_PICTURE}|attachments?|pdf|files?|documents?)"
_NO_HISTORY = re.compile(
    rf"(?i){_CANNOT} (?:recall|remember)|{_YOU_HAVE_NOT}(?:told|mentioned|asked)"
    rf"|{_CANNOT}[^.!?]{{0,70}}\b(?:previous|earlier|prior|past|our|this) (?:conversation|message|chat|question)"
    r"|this is (?:the (?:start|beginning) of our|our first|your first) (?:conversation|message|chat|interaction)"
)
_NO_ATTACHMENT = re.compile(
    rf"(?i){_CANNOT} (?:see|view|find) (?:an?y? |the )?(?:attached )?{_ATTACHMENT}\b"
    rf"|\bno {_ATTACHMENT} (?:was |is |has been )?(?:attached|provided|uploaded)"
    rf"|{_YOU_HAVE_NOT}(?:attach|upload|provid|includ)\w* (?:an?y? |the )?{_ATTACHMENT}\b"
)
_NO_KNOWLEDGE = re.compile(
    rf"(?i){_CANNOT}[^.!?]{{0,40}}\b(?:information|context|know|documents?)\b|{_NO_ATTACHMENT.pattern[4:]}"
    r"|\bno (?:relevant )?(?:context|information)|\bcontext (?:\w+ ){0,2}(?:does not|doesn.t|is empty)"
)
_SAYS_ATTACHED = re.compile(
    rf"(?i)\b{_PICTURE}\b[^\n]{{0,80}}\b(?:is|are) attached\b|\b(?:the|this) attached {_PICTURE}\b"
)
_CONDITION = re.compile(r"(?i)\b(?:if|when|whenever|unless|no|not)\b")
_SLOT = r"context|documents?|sources?|knowledge|(?:search[ _])?results|memory|(?:chat[ _])?history|passages|content"
_EMPTY_SLOT = re.compile(
    rf"(?im)<({_SLOT})>\s*(?:\[\]\s*)?</\1>"
    rf"|^[# ]*(?:\w+ )?(?:{_SLOT}):\s*(?:\[\]\s*)?(?:\Z|^(?=[# ]*(?:question|query|answer|user)\b))"
    r"|^(-{5,})\n\s*\2$"
)

_OPENING = 400  # characters of a reply, in which the model says what it lacks
_EARLIER_TURNS = 200  # in which the rest of a conversation is looked for
_MOST_LOOKS = 32  # in a recording, because each reads a whole request
_LONGEST_PROMPT = 1000  # bytes of a message that cannot also hold a file's text
_SHOWN = 90


class _Lack(NamedTuple):
    evidence: str
    case: str = ""
    blame: Blame | None = None


class _Exchange:
    """A turn, with the turns that came before it in the recording."""

    def __init__(self, turn: Turn, earlier: list[Turn]) -> None:
        self.turn, self.request, self.earlier = turn, turn.request, earlier

    @cached_property
    def given(self) -> Parcel:
        return Parcel([Piece("", element.kind, element.value) for element in self.request.elements])


def _empty_slot(exchange: _Exchange) -> _Lack | None:
    for element in exchange.request.elements:
        is_a_prompt = element.kind == "system" or (element.kind, element.role) == ("text", "user")
        if is_a_prompt and (slot := _EMPTY_SLOT.search(text_of_element(element))):
            evidence = f"the {element.role} message has an empty section, {_quoted(slot[0])}"
            return _Lack(evidence, "empty", Blame(element.pointer, offset=slot.start()))
    return None


def _earlier_messages(exchange: _Exchange) -> _Lack | None:
    if exchange.request.held_by != "resent":
        return None
    asked = [turn for turn in exchange.earlier if _is_of_the_same_agent(turn, exchange.turn)]
    missing = [turn for turn in asked if not exchange.given.holds(turn.request.prompt or "")]
    if not missing:
        return None
    first, last = missing[0], missing[-1]
    turns = f"turn {first.number}" if first is last else f"turns {first.number} to {last.number}"
    evidence = f"the request lacks what was said in {turns}, such as {_quoted(first.request.prompt or '')}"
    blame = Blame(exchange.request.pointer_at(len(exchange.request.preamble)), Origin(first.number, first.position))
    return _Lack(evidence, "" if last is asked[-1] else "trimmed", blame)


def _is_of_the_same_agent(earlier: Turn, turn: Turn) -> bool:
    """A system text may hold a clock or the history itself, so only its start is compared."""
    if not (earlier.request.prompt and earlier.is_over(turn.position)) or earlier.forwards:
        return False
    if earlier.identity.is_stranger_to(turn.identity) or _tool_above(earlier) != _tool_above(turn):
        return False
    ours, theirs = ([part.start[:24] for part in one.request.preamble.digests()] for one in (earlier, turn))
    return earlier.request.model == turn.request.model and ours in (theirs, theirs[: len(ours)])


def _tool_above(turn: Turn) -> str | None:
    """Name the tool that runs this turn's agent, if it is a sub-agent."""
    caller = turn.thread.caller
    return caller.name.at(turn.position) if caller else None


def _attachment(exchange: _Exchange) -> _Lack | None:
    request = exchange.request
    for index, part in enumerate(request.digests):
        if part.kind == "media":
            return _Lack("yet the request does have an attachment", "unseen", Blame(request.pointer_at(index)))
    may_hold_its_text = any(
        part.kind == "result" or (part.role == "user" and part.size > _LONGEST_PROMPT) for part in request.digests
    )
    is_asked_about = re.search(rf"(?i)\b{_ATTACHMENT}\b|attach", request.prompt or "")
    if may_hold_its_text or not is_asked_about or request.held_by != "resent":
        return None
    return _Lack("the request has no image or file", "attachment")


# What the model may say, and how to look for the reason. The first that finds one is reported.
_COMPLAINTS: tuple[tuple[re.Pattern[str], Callable[[_Exchange], _Lack | None]], ...] = (
    (_NO_HISTORY, _earlier_messages),
    (_NO_KNOWLEDGE, _empty_slot),
    (_NO_ATTACHMENT, _attachment),
)


class MissingInputs(RunRule):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._looks = 0

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        request = turn.request_at(position)
        if request is None or not request.dialect.provider or request.dialect.is_log or turn.forwards:
            return
        if view.status != "done" or view.tool_calls or self._looks >= _MOST_LOOKS:
            return
        if lack := self._by_the_reply(turn, view.text[:_OPENING]) or _by_the_prompt(turn):
            self.findings.add(
                INPUT_MISSING, lack.evidence, turn.position, known=position, case=lack.case, blame=lack.blame
            )

    def _by_the_reply(self, turn: Turn, opening: str) -> _Lack | None:
        for pattern, look in _COMPLAINTS:
            if said := pattern.search(opening):
                self._looks += 1
                earlier = self.timeline.turns[max(turn.number - _EARLIER_TURNS, 0) : turn.number]
                if lack := look(_Exchange(turn, earlier)):
                    sentence = re.split(r"(?<=[.!?])\s", opening[said.start() :])[0]
                    return lack._replace(evidence=f"the model says {_quoted(sentence)}, and {lack.evidence}")
        return None


def _by_the_prompt(turn: Turn) -> _Lack | None:
    request = turn.request
    if request.held_by != "resent" or not any(message.role == "user" for message in request.new_messages):
        return None
    prompt = request.prompt or ""
    claim = _SAYS_ATTACHED.search(prompt) if "attached" in prompt else None
    if claim is None or request.has("media") or request.has("result"):
        return None
    sentence = re.split(r"[.!?]\s|\n", prompt[: claim.start()])[-1] + claim[0]
    if _CONDITION.search(sentence):
        return None
    return _Lack(f"the prompt says {_quoted(sentence)}, but the request has no image", "attachment")


def _quoted(text: str) -> str:
    return jsontext.dumps(" ".join(without_keys(text[: 20 * _SHOWN]).split())[:_SHOWN])
