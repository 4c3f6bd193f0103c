"""Say what is new in each turn's system prompt, so that a reader sees a prompt once, and then only its changes.

    prompts = SystemPrompts()
    for turn in turns:
        for section in prompts.news_in(turn, position):
            print(section.kind, section.text)

    # system          You are a shop assistant. ... It is 09:30.
    # system changed  … It is [-09:30-]{+09:31+}.

Many prompts have a clock in them, and so change in every turn. That costs a short line for each turn, and no change is
ever hidden because it looks like a clock. A request is read again from the file only if its prompt has changed.
"""

from collections.abc import Iterator

from msgspec import Struct

from ratatoskr.core.jsondiff import common_prefix_length, excerpt
from ratatoskr.core.jsontext import as_text
from ratatoskr.core.worddiff import item_edits, marked, word_diff
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.request import TurnRequest
from ratatoskr.timeline.sections import TextSection
from ratatoskr.timeline.turn import Thread, Turn

# These are numbers of characters.
_SHORT_PROMPT = 200  # is easier to read again than to look up
_SMALL_CHANGE = 240
_SHOWN_AROUND, _SEARCHED_AROUND = 30, 100
_OPENING = 40


class SystemSection(TextSection):
    """Its kind is "system", or "system changed" if `text` gives only the differences."""

    new_text: str  # what no earlier section held, with the words around it and no marks; for a search


class _Prompt(Struct):
    digests: list[Digest]
    text: str
    turn: int  # the first that had it


class SystemPrompts:
    """Remembers the prompts of the turns that it was given, which must come in order."""

    def __init__(self) -> None:
        self._of_thread: dict[Thread, _Prompt] = {}
        self._by_opening: dict[str, _Prompt] = {}  # the latest that starts so, which a new thread is compared with

    def news_in(self, turn: Turn, position: int) -> list[SystemSection]:
        """List the prompt if it is new or changed, and each system message that the turn adds to the conversation."""
        if turn.request_at(position) is None:
            return []
        request = turn.request
        added = (change.index for change in request.changes if change.state in ("new", "changed"))
        later = [index for index in added if index >= len(request.preamble) and request.digest(index).kind == "system"]
        texts = filter(None, (as_text(request.element(index).value) for index in later))
        return [*self._news_of_prompt(turn), *(_section(request, "system", text, text) for text in texts)]

    def _news_of_prompt(self, turn: Turn) -> Iterator[SystemSection]:
        request, before = turn.request, self._of_thread.get(turn.thread)
        has_no_prompt_of_its_own = request.held_by != "resent" and not _digests_of(request)
        if before and has_no_prompt_of_its_own:
            return
        holder = _holder_of_prompt(request)
        digests = _digests_of(holder)
        if digests == (before.digests if before else []):
            return
        prompt = self._of_thread[turn.thread] = _Prompt(
            digests, _text_of(holder, holder.preamble.digests()), turn.number
        )
        alike = self._by_opening.get(prompt.text[:_OPENING])
        self._by_opening[prompt.text[:_OPENING]] = prompt
        if prompt.text == (before.text if before else ""):
            return
        if not prompt.text:
            yield _section(request, "system changed", "the prompt is no longer sent", "")
        elif len(prompt.text) <= _SHORT_PROMPT:
            yield _section(request, "system", prompt.text, prompt.text)
        elif alike and alike.text == prompt.text:
            prompt.turn = alike.turn
            yield _section(request, "system", f"(the same as in turn {alike.turn})", "")
        else:
            yield _changed(request, prompt.text, before or alike, is_of_its_thread=before is not None)


def whole_system_prompt(request: TurnRequest) -> str:
    """Return all the system text that a turn's model was given, later system messages included."""
    holder = _holder_of_prompt(request)
    texts = [] if holder is request else [_text_of(holder, holder.preamble.digests())]
    return "\n\n".join(filter(None, [*texts, _text_of(request, request.digests)]))


def _holder_of_prompt(request: TurnRequest) -> TurnRequest:
    """A log gives its prompt only once, so its later turns lack it."""
    while request.dialect.is_log and request.held_by == "kept" and request.previous and not _digests_of(request):
        request = request.previous
    return request


def _digests_of(request: TurnRequest) -> list[Digest]:
    return [digest for digest in request.preamble.digests() if digest.kind == "system"]


def _text_of(request: TurnRequest, digests: list[Digest]) -> str:
    """Join the system texts among `digests`, which are those of the request's first elements."""
    indexes = [index for index, digest in enumerate(digests) if digest.kind == "system"]
    return "\n\n".join(filter(None, (as_text(request.element(index).value) for index in indexes)))


def _section(request: TurnRequest, kind: str, text: str, new_text: str) -> SystemSection:
    return SystemSection(text, new_text, kind=kind, position=request.position)


def _changed(request: TurnRequest, text: str, before: _Prompt | None, *, is_of_its_thread: bool) -> SystemSection:
    """Give the differences from `before`, unless the whole text is shorter."""
    if before:
        differences, new_text = _words_changed(before.text, text) or _lines_changed(before.text, text)
        if len(differences) < len(text):
            against = "" if is_of_its_thread else f"(from that of turn {before.turn})\n"
            return _section(request, "system changed", against + differences, new_text)
    return _section(request, "system", text, text)


def _words_changed(before: str, after: str) -> tuple[str, str] | None:
    """Return a word diff and the new text around it, if all the differences lie close together."""
    head = common_prefix_length(before, after)
    tail = common_prefix_length(before[head:][::-1], after[head:][::-1])
    if max(len(before), len(after)) - head - tail > _SMALL_CHANGE:
        return None
    start = max(head - _SHOWN_AROUND, 0)
    old, new = (excerpt(text, start, len(text) - tail + _SHOWN_AROUND) for text in (before, after))
    return marked(word_diff(old, new)), after[max(head - _SEARCHED_AROUND, 0) : len(after) - tail + _SEARCHED_AROUND]


def _lines_changed(before: str, after: str) -> tuple[str, str]:
    """Return the lines that went and came, as `diff` writes them, and then those that came."""
    old, new = before.split("\n"), after.split("\n")
    shown, added = [], []
    for edit in item_edits(old, new):
        shown += [f"- {line}" for line in old[edit.start : edit.end]]
        shown += [f"+ {line}" for line in new[edit.new_start : edit.new_end]]
        added += new[edit.new_start : edit.new_end]
    return "\n".join(shown), "\n".join(added)
