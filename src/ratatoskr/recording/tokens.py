"""Cover the tokens that spell a secret a second time.

A model's reply may give its text again as tokens, as their bytes or as their ids. Ids cannot be searched without the
model's tokenizer, so they are covered by where they stand:

- Logprobs spell the text beside them. They are covered in each event, or whole reply, that holds part of a secret.
- A field such as Ollama's `context` spells the whole conversation. It is covered if the request or the reply held a
  secret anywhere. The client sends that field back, so it is covered in later requests too.

Every digit of an id becomes a one. So a list is covered alike in a reply and in a request, and the two still agree.
"""

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from operator import itemgetter

from ratatoskr.core.jsontext import STRING_CONTENT, Json
from ratatoskr.core.limits import MAX_EVENT_BYTES, MIB
from ratatoskr.recording.covers import Patch

_DETAILS_OF_A_TEXT, _IDS_OF_A_TEXT = ("logprobs", "logprobsResult", "completion_probabilities"), ("tokens", "token_ids")
_IDS_OF_A_CONVERSATION = ("context", "prompt_token_ids")
TOKEN_DETAILS = frozenset({*_DETAILS_OF_A_TEXT, "top_logprobs", "prompt_logprobs"})
TOKEN_NUMBERS = frozenset({*_IDS_OF_A_TEXT, *_IDS_OF_A_CONVERSATION, "bytes"})

_GAP = r"(?:\s|data:)*+"  # an event may be spread over several lines


def _field(names: tuple[str, ...], start_of_value: str) -> str:
    return rf'(?:{"|".join(names)})"\s*:\s*(?={start_of_value})'


_TEXT_FIELDS = [
    _field(_DETAILS_OF_A_TEXT, rf'[{{\[]{_GAP}(?:["{{]|\Z)|\{{\n'),
    _field(_IDS_OF_A_TEXT, rf"\[{_GAP}\d|\[\n"),
    _field(("token",), r'\{\s*"id"'),
]
_CONVERSATION_FIELDS = [_field(_IDS_OF_A_CONVERSATION, rf"\[{_GAP}\d|\[\n"), _field(("prompt_logprobs",), r"\[")]
_ANY_TOKENS = re.compile(f'"(?:{"|".join(_TEXT_FIELDS + _CONVERSATION_FIELDS)})'.encode())
_CONVERSATION_TOKENS = re.compile(f'"(?:{"|".join(_CONVERSATION_FIELDS)})'.encode())
_CONTEXT = re.compile(rb'"context"\s*:\s*(\[[\d,\s]++\])')
_HOLDS_A_MASK = re.compile(rb'\[masked[-\]]|"context"\s*:\s*\[[1,\s]{16,}+\]')
_PIECE = re.compile(
    rf'"(?P<text>{STRING_CONTENT})"(?P<colon>\s*:\s*)?|(?P<number>-?\d[\d.eE+-]*)|(?P<opening>[{{\[])|[}}\]]'.encode()
)
_FIELD_OF_A_NUMBER = re.compile(rb"(?:log_?)?prob(?:ability|s)?|(?:token_?)?id|rank|logProbabilitySum", re.IGNORECASE)
_AS_ONES = bytes.maketrans(b"0123456789", b"1111111111")
_MOST_KEPT = MIB
_ENDING_OF_A_CONTEXT, _CONTEXTS_KEPT = 160, 128  # bytes, by which it is known again; and how many are

# What ends an event. An element of a JSON array may be indented, and then its closing brace is indented least.
END_OF_AN_SSE_EVENT = re.compile(rb"\n\r?\n|\r\r")
END_OF_A_JSON_EVENT = re.compile(rb"(?m)^(?! {2})[^\n]*\}[,\]]?\r?\n")
END_OF_A_LINE = re.compile(rb"\n")


def has_tokens(data: bytes | bytearray) -> bool:
    return bool(_ANY_TOKENS.search(data))


def holds_a_mask(request_body: bytes) -> bool:
    """Whether a request that has been masked held a secret, as text or as token ids."""
    return bool(_HOLDS_A_MASK.search(request_body))


def is_covered(pointer: str, value: Json) -> bool:
    """Whether the value at this place in a request is a context that has been covered."""
    return pointer.endswith("/context") and isinstance(value, list) and len(value) > 1 and _is_ones(value)


def _is_ones(ids: list[Json]) -> bool:
    return all(type(token) is int for token in ids) and ids == covered(ids)


def covered(ids: list[Json]) -> list[Json]:
    return [int("1" * len(str(token))) if type(token) is int else token for token in ids]


class CoveredContexts:
    """The ends of the contexts that were covered in replies. A client may cut a context's start to make it fit."""

    def __init__(self) -> None:
        self._endings: deque[bytes] = deque(maxlen=_CONTEXTS_KEPT)

    def add(self, ids: bytes) -> None:
        self._endings.append(_bare(ids)[-_ENDING_OF_A_CONTEXT:])

    def in_request(self, body: bytes) -> bytes:
        """The body, with its context covered if it is one of these."""
        return _CONTEXT.sub(self._in_context, body) if self._endings else body

    def _in_context(self, field: re.Match[bytes]) -> bytes:
        ids = _bare(field[1])
        is_known = any(ending in ids or ending.endswith(ids) for ending in self._endings)
        return field[0].translate(_AS_ONES) if is_known else field[0]


def _bare(ids: bytes) -> bytes:
    return ids.translate(None, b"[] \t\r\n")


class RecentTokens:
    """The latest events of one reply that list tokens."""

    def __init__(self, contexts: CoveredContexts) -> None:
        self.secrets: list[int] = []  # the offsets of parts of secrets, whose events are still to be covered
        self.has_any = False
        self._contexts = contexts
        self._events: list[tuple[int, bytes]] = []  # each with its offset in the body
        self._conversations: list[tuple[int, bytes]] = []  # the same, of those that spell the whole conversation
        self._unfinished = bytearray()  # the lines of an event that has not ended
        self._taken = 0

    @property
    def settled(self) -> int:
        """The offset up to which events are whole."""
        return self._taken - len(self._unfinished)

    @property
    def spell_the_conversation(self) -> bool:
        return bool(self._conversations)

    def add_lines(self, lines: bytes, offset: int, event_end: re.Pattern[bytes], *, is_last: bool) -> None:
        self.has_any = True
        data, offset, start = self._unfinished, offset - len(self._unfinished), 0
        searched = max(len(data) - 2, 0)
        data += lines
        ends = [end.end() for end in event_end.finditer(data, searched)]
        for end in [*ends, len(data)] if is_last or len(data) > MAX_EVENT_BYTES else ends:
            self.add(bytes(data[start:end]), offset + start)
            start = end
        self._taken = offset + len(data)
        del data[:start]

    def add(self, event: bytes, offset: int) -> None:
        self._taken = offset + len(event)
        if has_tokens(event):
            self._events.append((offset, event))
            del self._events[: max(bisect_right(self._events, offset - _MOST_KEPT, key=itemgetter(0)) - 1, 0)]
            if _CONVERSATION_TOKENS.search(event):
                self._conversations.append((offset, event))

    def covers(self, *, of_the_conversation: bool) -> list[Patch]:
        """The patches for the secrets so far, but for one whose event is not whole yet."""
        patches: list[Patch] = []
        for secret in (offset for offset in self.secrets if offset < self.settled):
            index = bisect_right(self._events, secret, key=itemgetter(0)) - 1
            if index >= 0 and secret < self._events[index][0] + len(self._events[index][1]):
                patches += _patches(*self._events.pop(index), _ANY_TOKENS)
        self.secrets = [offset for offset in self.secrets if offset >= self.settled]
        while of_the_conversation and self._conversations:
            offset, event = self._conversations.pop()
            patches += _patches(offset, event, _CONVERSATION_TOKENS)
            for context in _CONTEXT.findall(event):
                self._contexts.add(context)
        return patches


def _patches(offset: int, event: bytes, fields: re.Pattern[bytes]) -> Iterator[Patch]:
    at = 0
    while field := fields.search(event, at):
        covered = _covered_value(event, field.end())
        yield offset + field.end(), covered
        at = field.end() + len(covered)


def _covered_value(event: bytes, start: int) -> bytes:
    """The list or object at `start`, with stars for its tokens and ones for their numbers. Probabilities stay."""
    covered, depth, key = bytearray(event[start:]), 0, b""
    for piece in _PIECE.finditer(event[start:]):
        if piece["text"] is not None:
            key = piece["text"] if piece["colon"] else key
            # In some APIs a token, or its id, is the key of its probability.
            leads_a_number = covered[piece.end() : piece.end() + 1] in b"-0123456789"
            if not piece["colon"] or key.isdigit() or (leads_a_number and not _FIELD_OF_A_NUMBER.fullmatch(key)):
                covered[piece.start("text") : piece.end("text")] = b"*" * len(piece["text"])
        elif piece["number"]:
            if piece["number"].isdigit() and (key in (b"", b"bytes") or key.lower().endswith((b"id", b"ids"))):
                covered[piece.start() : piece.end()] = piece["number"].translate(_AS_ONES)
        else:
            depth += 1 if piece["opening"] else -1
            if depth == 0:
                return bytes(covered[: piece.end()])
    return bytes(covered)
