"""Find the earlier turn that a request repeats or continues."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from operator import attrgetter

from msgspec import Struct

from ratatoskr.timeline.digests import DISTINCTIVE, Digest, DigestedRequest, digest_of
from ratatoskr.timeline.sent_back import reply_elements
from ratatoskr.timeline.turn import Turn

_CANDIDATES_FOR_A_KEY = 16  # the latest turns that are tried, of those with one element or id in common
_CANDIDATES_FOR_A_REQUEST = 64
_SHORTEST_SUMMARY = 60
_meaning = attrgetter("meaning")


class Sender(Struct, frozen=True):
    """What tells two conversations apart, beside their messages."""

    agent: int  # a hash of its tools' names and its system text, without any clock in that
    endpoint: str
    model: str
    session: str


class _Known(Struct, eq=False):
    turn: Turn
    sender: Sender
    length: int = 0  # of the history that it sent,
    total: int = 0  # and the sum of its meanings
    reply: list[Digest] = []
    quote: str = ""  # a piece of its answer, by which a summary is recognised


class _Fit(Struct):
    """How much of an earlier turn a request holds."""

    known: _Known
    history: int  # how many elements of its history
    reply: list[Digest]  # which of its reply's, beyond those
    is_whole: bool  # all of its history
    has_last: bool  # the last element of its history
    unexplained: int  # how many of the model's elements in the request are not in that turn
    answers: bool  # it holds a result for one of that turn's calls
    explains_replies: bool  # most of what the request says that the model said is in that turn


class Parents:
    """Turns are indexed by what a request that continues them would hold, so a search does not grow with the run."""

    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}
        self._index: dict[Hashable, list[_Known]] = defaultdict(list)
        self._ended: list[tuple[Turn, int]] = []

    def add(self, turn: Turn, sender: Sender, request: DigestedRequest | None) -> None:
        known = self._known[turn.number] = _Known(turn, sender)
        if sender.session:
            self._file(("session", sender.session), known)
        if request and request.history:
            known.length, known.total = len(request.history), request.sums[-1]
            self._file(("history", request.parsed.previous, known.total), known)
            self._file(("last", request.history[-1].meaning), known)

    def name(self, turn: Turn, kind: str, name: str) -> None:
        """The server gave an id to this turn's `reply`, to its `session`, or to an `item` of its reply."""
        if known := self._known.get(turn.number):
            self._file((kind, name), known)

    def replied(self, turn: Turn, position: int) -> None:
        """The reply may be complete. It is digested only if another request follows."""
        self._ended.append((turn, position))

    def repeated(self, request: DigestedRequest, sender: Sender, position: int) -> Turn | None:
        """The turn that sent the same conversation. After a failure it may go to another model or server."""
        key = ("history", request.parsed.previous, request.sums[-1])
        for known in self._latest(key) if request.history else ():
            earlier, has_failed = known.sender, known.turn.status_at(position) in ("error", "cut", "cancelled")
            if (earlier.agent, earlier.session) != (sender.agent, sender.session):
                continue
            if request.parsed.history != "resent" and not request.parsed.previous:  # a person may say the same again
                return known.turn if has_failed and known.turn is self.latest_in(sender.session) else None
            if has_failed or earlier == sender:
                return known.turn
        return None

    def latest_in(self, session: str) -> Turn | None:
        return next((known.turn for known in self._latest(("session", session))), None)

    def continued(self, request: DigestedRequest, sender: Sender) -> Turn | None:
        """The turn that the request names, or else the one that it best extends."""
        self._digest_replies()
        if previous := request.parsed.previous:
            return self._best_named(previous, request, sender)
        latest = self.latest_in(sender.session)
        if request.parsed.history != "resent":
            return latest
        return self._best_extended(request, sender, is_in_session=latest is not None) or latest

    def summarised(self, request: DigestedRequest, sender: Sender) -> Turn | None:
        """The turn whose answer a request quotes in place of the history, as the same agent does after compaction."""
        tips = [known for known in self._latest(("agent", sender.agent)) if known.sender.session == sender.session]
        for index, each in enumerate(request.history if tips else (), request.preamble_length):
            if each.kind == "text" and each.size >= _SHORTEST_SUMMARY:
                text = request.element(index).value
                if found := next((known.turn for known in tips if known.quote in text), None):
                    return found
        return None

    def _file(self, key: Hashable, known: _Known) -> None:
        filed = self._index[key]
        if not filed or filed[-1] is not known:
            filed.append(known)

    def _latest(self, key: Hashable) -> Iterator[_Known]:
        return islice(reversed(self._index.get(key, ())), _CANDIDATES_FOR_A_KEY)

    def _digest_replies(self) -> None:
        for turn, position in dict(self._ended).items():
            if known := self._known.get(turn.number):
                elements = [element for _, element in reply_elements(turn, position)]
                known.reply = list(map(digest_of, elements))
                for each in known.reply:
                    self._file(("said", each.meaning), known)
                    if each.id:
                        self._file(("item", each.id), known)
                self._file_as_summary(known, "".join(each.value for each in elements if each.kind == "text"))
        self._ended.clear()

    def _file_as_summary(self, known: _Known, answer: str) -> None:
        """The turn that writes a summary may have instructions of its own, so its parent's count too."""
        line = max(answer.splitlines() or [""], key=len).strip()
        if len(line) >= _SHORTEST_SUMMARY and not known.turn.calls():
            known.quote = line[(len(line) - _SHORTEST_SUMMARY) // 2 :][:_SHORTEST_SUMMARY]
            parent = known.turn.continues
            for each in (known, *([self._known[parent.number]] if parent else [])):
                self._file(("agent", each.sender.agent), known)

    def _best_named(self, name: str, request: DigestedRequest, sender: Sender) -> Turn | None:
        """Servers that count their ids from 1 give the same one to several replies."""
        answered = {each.id for each in request.history if each.id}

        def likeness(known: _Known) -> tuple[float, bool]:
            has_ids = any(each.id in answered for each in known.reply)
            return _likeness(known.sender, sender) + has_ids, not known.turn.is_continued

        return next((known.turn for known in sorted(self._latest(("reply", name)), key=likeness, reverse=True)), None)

    def _best_extended(self, request: DigestedRequest, sender: Sender, is_in_session: bool) -> Turn | None:
        history, sums = request.history, request.sums
        fits: list[_Fit] = []
        tried: set[_Known] = set()

        def consider(keys: Iterable[Hashable]) -> None:
            for known in (known for key in keys for known in self._latest(key) if known not in tried):
                if not is_in_session or known.sender.session in (sender.session, ""):
                    tried.add(known)
                    fit = _fit(known, history, sums)
                    fits.extend([fit] if _is_convincing(fit, sender) else [])

        prefixes = (("history", "", total) for total in islice(reversed(sums), 1, None))
        consider(islice(filter(self._index.__contains__, prefixes), 1))
        if not any(fit.reply and not fit.unexplained and fit.known.sender == sender for fit in fits):
            for keys in _keys_by_reply(history):
                count = len(fits)
                consider(keys)
                if len(fits) > count or len(tried) >= _CANDIDATES_FOR_A_REQUEST:
                    break
        ids = {each.id for each in history if each.id} if len(fits) > 1 else set()
        return max(fits, key=lambda fit: _score(fit, sender, ids)).known.turn if fits else None


def _keys_by_reply(history: list[Digest]) -> Iterator[list[Hashable]]:
    """For each reply in a history, from the last, the keys under which the turn that gave it may be filed."""
    keys: list[Hashable] = []
    for each in reversed(history):
        if each.role == "assistant":
            keys += [("said", each.meaning), ("item", each.id)]
        elif keys:
            yield [*keys, ("last", each.meaning)]
            keys = []
    yield keys


def _fit(known: _Known, history: list[Digest], sums: list[int]) -> _Fit:
    is_prefix = 0 < known.length < len(sums) and sums[known.length] == known.total
    if is_prefix:
        rest, has_last = history[known.length :], True
    else:
        earlier = known.turn.request.history.digests()
        rest = _without(history, earlier)
        has_last = bool(earlier) and earlier[-1].meaning in map(_meaning, history)
    shared = len(history) - len(rest)
    said = [each for each in rest if each.role == "assistant"]
    meanings, ids = {each.meaning for each in said}, {each.id for each in said if each.id}
    reply = [each for each in known.reply if each.meaning in meanings or (each.id in ids and _is_rare(each.id))]
    reply += [each for each in said if each.kind == "reference" and each.id in known.turn.item_ids]
    unexplained = len(said) - len(reply)
    explains = unexplained <= 0 or 2 * unexplained < sum(each.role == "assistant" for each in history)
    results = {each.id for each in rest if each.kind == "result" and each.id}
    answers = any(each.id in results for each in known.reply)
    return _Fit(known, shared, reply, 0 < known.length <= shared, has_last, max(unexplained, 0), answers, explains)


def _without(history: list[Digest], earlier: Iterable[Digest]) -> list[Digest]:
    left, rest = Counter(map(_meaning, earlier)), []
    for each in history:
        left[each.meaning] -= 1
        if left[each.meaning] < 0:
            rest.append(each)
    return rest


def _is_rare(given: str) -> bool:
    return len(given) >= 12


def _is_convincing(fit: _Fit, sender: Sender) -> bool:
    """Conversations that only look alike share a system prompt, examples, a first question or a short answer."""
    is_same_agent = fit.known.sender.agent == sender.agent
    if fit.is_whole:
        return bool(fit.reply) or fit.answers or is_same_agent or fit.history > 2
    if any(each.size >= DISTINCTIVE or _is_rare(each.id) for each in fit.reply):
        return True
    if fit.reply:
        return fit.explains_replies and (is_same_agent or fit.history > 0)
    # Its request is there but for an edit, and the reply that follows is altered too.
    return is_same_agent and fit.has_last and fit.explains_replies and fit.history > 2


def _likeness(earlier: Sender, sender: Sender) -> float:
    return 1.5 * (earlier.agent == sender.agent) + (earlier.endpoint == sender.endpoint) + (earlier == sender) / 4


def _score(fit: _Fit, sender: Sender, ids: set[str]) -> tuple[float, bool, bool, int]:
    known = fit.known
    same_ids = sum(each.id in ids for each in known.reply) / 2
    held = fit.history + len(fit.reply) + same_ids + _likeness(known.sender, sender)
    return held, fit.is_whole, not known.turn.is_continued, known.turn.number
