"""Find the earlier turn that a request repeats or continues.

Theory of operation

A request that names its parent, by a reply's id or a session, needs only a look-up. Most requests name nothing: they
send the history again, and the client may have trimmed, edited or damaged it. That is the very bug that the user is
looking for, so the parent must be found all the same.

Every turn is filed under keys that a request which continues it would probably hold:

    ("history", previous id, sum)   the sum of the hashes of the history that it sent
    ("last", hash)                  the last element that it sent
    ("said", hash)                  each element of its reply
    ("reply" | "item" | "session", id)
    ("agent", hash)                 its tools and instructions, if its answer could be a summary

The search first looks up the longest prefix of the new history that some turn sent whole, which settles the usual
case. If that leaves doubt, it goes back through the replies in the history and looks each one up. Only a few turns are
tried for a key, so a search does not grow with the run.

Each turn found is measured (`_match`), and passed over unless it shares more with the request than two unrelated
conversations might (`_is_convincing`). Of the rest, the one that explains most of the request wins (`_score`).

Many users may ask the same question and get the same answer. So a turn is also filed under each key together with its
owner, which is its user and test or else whatever is known of its sender, and a request tries its owner's turns first.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter, eq

from msgspec import Struct
from msgspec.structs import astuple

from ratatoskr.core.jsondiff import common_prefix_length
from ratatoskr.timeline.digests import DISTINCTIVE, Digest, DigestedRequest, digest_of
from ratatoskr.timeline.sent_back import reply_elements
from ratatoskr.timeline.turn import Identity, Turn

_CANDIDATES_FOR_A_KEY = 16  # the latest turns that are tried, of those with one element or id in common
_CANDIDATES_FOR_A_REQUEST = 64
_SHORTEST_SUMMARY = 60
_SHORTEST_RARE_ID = 12  # a shorter id may be a counter, which other conversations have too
# What each likeness adds to a score, in which one shared element counts as 1.
_SAME_AGENT, _SAME_ENDPOINT, _SAME_SENDER, _SAME_ID = 1.5, 1.0, 0.25, 0.5
_SAME_DETAIL = 0.05  # for each field of `Identity` that is equal
_UNKNOWN = Identity()
_meaning = attrgetter("meaning")


class Sender(Struct, frozen=True):
    """What tells two conversations apart, beside their messages."""

    agent: int  # a hash of its tools' names and its system text, without any clock in that
    endpoint: str
    model: str
    session: str
    identity: Identity = _UNKNOWN
    gateway: str = ""  # the host and port of the gateway that sent it on, whose two sides never share a thread

    @property
    def owner(self) -> Hashable:
        """None if nothing is known."""
        identity = self.identity
        if identity.test or identity.user:
            return identity.test, identity.user
        return None if identity == _UNKNOWN else identity


class _Candidate(Struct, eq=False):
    """An earlier turn, which a request may continue."""

    turn: Turn
    sender: Sender
    history_length: int = 0
    history_sum: int = 0  # of the meanings of the history that it sent
    reply: list[Digest] = []
    quote: str = ""  # a piece of its answer, by which a summary is recognised
    is_repeated: bool = False


class _Match(Struct):
    """How much of a candidate a request holds."""

    candidate: _Candidate
    history: list[Digest]  # the request's
    shared_history: int  # how many elements of its history
    shared_reply: list[Digest]  # which elements of its reply, beyond those
    has_whole_history: bool
    answers_a_call: bool  # the request holds a result for one of its calls
    unexplained: int  # how many of the model's elements in the request are not in that turn

    # These two walk the whole history, and most matches are settled without them.

    def has_last_element(self) -> bool:
        """Whether the request holds the last element of that turn's history."""
        earlier = self.candidate.turn.request.history
        return bool(earlier) and earlier.digest(len(earlier) - 1).meaning in map(_meaning, self.history)

    def explains_most_replies(self) -> bool:
        """Whether most of the model's elements in the request are in that turn."""
        return not self.unexplained or 2 * self.unexplained < sum(digest.role == "assistant" for digest in self.history)


class ParentIndex:
    def __init__(self) -> None:
        self._candidates: dict[int, _Candidate] = {}  # by turn number
        self._index: dict[Hashable, list[_Candidate]] = defaultdict(list)
        self._owners: set[Hashable] = set()
        self._unfiled_replies: dict[Turn, int] = {}  # with the position at which each ended

    def add(self, turn: Turn, sender: Sender, request: DigestedRequest | None) -> None:
        candidate = self._candidates[turn.number] = _Candidate(turn, sender)
        self._owners.add(sender.owner)
        if turn.repeats and (repeated := self._candidates.get(turn.repeats.number)):
            repeated.is_repeated = True
        if sender.session:
            self._file(("session", sender.session), candidate)
        if request and request.history:
            candidate.history_length, candidate.history_sum = len(request.history), request.sums[-1]
            self._file(("history", request.parsed.previous, candidate.history_sum), candidate)
            self._file(("last", request.history[-1].meaning), candidate)

    def add_id(self, turn: Turn, kind: str, name: str) -> None:
        """The server gave an id to this turn's `reply`, to its `session`, or to an `item` of its reply."""
        if candidate := self._candidates.get(turn.number):
            self._file((kind, name), candidate)

    def add_reply(self, turn: Turn, position: int) -> None:
        """The reply may be complete. It is digested only if another request follows."""
        self._unfiled_replies[turn] = position

    def latest_in(self, session: str) -> Turn | None:
        return next((candidate.turn for candidate in self._latest(("session", session))), None)

    def repeated(self, request: DigestedRequest, sender: Sender, position: int) -> Turn | None:
        """Return the turn that sent the same conversation. After a failure it may go to another model or server."""
        if not request.history:
            return None
        parsed = request.parsed
        is_unsure = sender.identity.is_unsure  # so the same request may well be another user's
        for candidate in self._latest(("history", parsed.previous, request.sums[-1]), sender):
            earlier, turn = candidate.sender, candidate.turn
            if (earlier.agent, earlier.session, earlier.gateway) != (sender.agent, sender.session, sender.gateway):
                continue
            if earlier.identity.contradicts(sender.identity) or (is_unsure and candidate.is_repeated):
                continue
            has_failed = turn.has_failed(position)
            if parsed.history != "resent" and not parsed.previous:  # a person may say the same again
                return turn if has_failed and turn is self.latest_in(sender.session) else None
            if has_failed or (earlier == sender and not is_unsure):
                return turn
        return None

    def continued(self, request: DigestedRequest, sender: Sender) -> Turn | None:
        """Return the turn that the request names, or else the one that it best extends."""
        self._file_replies()
        if previous := request.parsed.previous:
            return self._best_named(previous, request, sender)
        latest = self.latest_in(sender.session)
        if request.parsed.history != "resent":
            return latest
        return self._best_extended(request, sender, is_in_session=latest is not None) or latest

    def summarised(self, request: DigestedRequest, sender: Sender) -> Turn | None:
        """Return the turn whose answer a request quotes in place of the history, as an agent does after compaction."""
        summaries = [
            found
            for found in self._latest(("agent", sender.agent), sender)
            if (found.sender.session, found.sender.gateway) == (sender.session, sender.gateway)
            and not found.sender.identity.is_stranger_to(sender.identity)
        ]
        if not summaries:
            return None
        for index, digest in enumerate(request.history, request.preamble_length):
            if digest.kind == "text" and digest.size >= _SHORTEST_SUMMARY:
                text = request.element(index).value
                for candidate in summaries:
                    if candidate.quote in text:
                        return candidate.turn
        return None

    def _file(self, key: Hashable, candidate: _Candidate) -> None:
        owner = candidate.sender.owner
        for filed in [self._index[key]] if owner is None else [self._index[key], self._index[owner, key]]:
            if not filed or filed[-1] is not candidate:
                filed.append(candidate)

    def _latest(self, key: Hashable, sender: Sender | None = None) -> Iterator[_Candidate]:
        """Yield the latest turns under a key, starting with those that have the same owner as `sender`."""
        keys = [key] if sender is None or sender.owner is None else [(sender.owner, key), key]
        return chain.from_iterable(islice(reversed(self._index.get(one, ())), _CANDIDATES_FOR_A_KEY) for one in keys)

    def _file_replies(self) -> None:
        for turn, position in self._unfiled_replies.items():
            if candidate := self._candidates.get(turn.number):
                elements = [element for _, element in reply_elements(turn, position)]
                candidate.reply = list(map(digest_of, elements))
                for digest in candidate.reply:
                    self._file(("said", digest.meaning), candidate)
                    if digest.id:
                        self._file(("item", digest.id), candidate)
                answer = "".join(element.value for element in elements if element.kind == "text")
                self._file_as_summary(candidate, answer)
        self._unfiled_replies.clear()

    def _file_as_summary(self, candidate: _Candidate, answer: str) -> None:
        line = max(answer.splitlines() or [""], key=len).strip()
        if len(line) < _SHORTEST_SUMMARY or candidate.turn.calls():
            return
        start = (len(line) - _SHORTEST_SUMMARY) // 2
        candidate.quote = line[start : start + _SHORTEST_SUMMARY]
        self._file(("agent", candidate.sender.agent), candidate)
        if parent := candidate.turn.continues:  # the turn that writes a summary may have instructions of its own
            self._file(("agent", self._candidates[parent.number].sender.agent), candidate)

    def _best_named(self, name: str, request: DigestedRequest, sender: Sender) -> Turn | None:
        """Choose among the replies with this id. Servers that count their ids from 1 give the same one to several."""
        ids = {digest.id for digest in request.history if digest.id}

        def rank(candidate: _Candidate) -> tuple[float, bool]:
            score = _likeness(candidate.sender, sender)
            if any(digest.id in ids for digest in candidate.reply):
                score += 1
            return score, not candidate.turn.is_continued

        # A gateway may pass the id on as it is.
        same_side = (one for one in self._latest(("reply", name), sender) if one.sender.gateway == sender.gateway)
        best = max(same_side, key=rank, default=None)
        return best.turn if best else None

    def _best_extended(self, request: DigestedRequest, sender: Sender, *, is_in_session: bool) -> Turn | None:
        tried: set[_Candidate] = set()

        is_new_owner = sender.owner not in self._owners

        def convincing_under(keys: Iterable[Hashable]) -> Iterator[_Match]:
            for key in keys:
                for candidate in self._latest(key, sender):
                    earlier = candidate.sender
                    is_of_another_session = is_in_session and earlier.session not in (sender.session, "")
                    if candidate in tried or is_of_another_session or earlier.gateway != sender.gateway:
                        continue
                    tried.add(candidate)
                    if _is_convincing(match := _match(candidate, request), sender, is_new_owner=is_new_owner):
                        yield match

        prefixes = (("history", "", total) for total in islice(reversed(request.sums), 1, None))
        longest_prefix = islice(filter(self._index.__contains__, prefixes), 1)
        matches = list(convincing_under(longest_prefix))
        if not any(_is_beyond_doubt(match, sender) for match in matches):
            for keys in _keys_by_reply(request.history):
                found = list(convincing_under(keys))
                matches += found
                if found or len(tried) >= _CANDIDATES_FOR_A_REQUEST:
                    break
        return _best(matches, request, sender)


def _keys_by_reply(history: list[Digest]) -> Iterator[list[Hashable]]:
    """For each reply in a history, from the last, yield the keys under which the turn that gave it may be filed."""
    keys: list[Hashable] = []
    for digest in reversed(history):
        if digest.role == "assistant":
            keys += [("said", digest.meaning), ("item", digest.id)]
        elif keys:
            yield [*keys, ("last", digest.meaning)]
            keys = []
    yield keys


def _match(candidate: _Candidate, request: DigestedRequest) -> _Match:
    history, length = request.history, candidate.history_length
    if 0 < length <= len(history) and request.sums[length] == candidate.history_sum:
        rest = history[length:]
    else:
        earlier = candidate.turn.request.history.digests()
        same = common_prefix_length(earlier, history)
        rest = _without(history[same:], earlier[same:])
    shared = len(history) - len(rest)
    said = [digest for digest in rest if digest.role == "assistant"]
    reply = _shared_reply(candidate, said)
    unexplained = max(len(said) - len(reply), 0)
    answered = {digest.id for digest in rest if digest.kind == "result" and digest.id}
    return _Match(
        candidate,
        history=history,
        shared_history=shared,
        shared_reply=reply,
        has_whole_history=0 < length <= shared,
        answers_a_call=any(digest.id in answered for digest in candidate.reply),
        unexplained=unexplained,
    )


def _shared_reply(candidate: _Candidate, said: list[Digest]) -> list[Digest]:
    """Return the elements of a candidate's reply that are among `said`: by content, by a rare id, or by reference."""
    meanings = {digest.meaning for digest in said}
    ids = {digest.id for digest in said if _is_rare(digest.id)}
    sent_back = [digest for digest in candidate.reply if digest.meaning in meanings or digest.id in ids]
    referred_to = [digest for digest in said if digest.kind == "reference" and digest.id in candidate.turn.item_ids]
    return sent_back + referred_to


def _without(history: list[Digest], earlier: Iterable[Digest]) -> list[Digest]:
    """Return the history with one element taken out for each that `earlier` has too."""
    left, rest = Counter(map(_meaning, earlier)), []
    for digest in history:
        left[digest.meaning] -= 1
        if left[digest.meaning] < 0:
            rest.append(digest)
    return rest


def _is_rare(element_id: str) -> bool:
    return len(element_id) >= _SHORTEST_RARE_ID


def _is_convincing(match: _Match, sender: Sender, *, is_new_owner: bool) -> bool:
    """Unrelated conversations may share a system prompt, examples, a first question or a short answer, but no more."""
    is_same_agent = match.candidate.sender.agent == sender.agent
    shares_much = match.shared_history > 2
    if any(digest.size >= DISTINCTIVE or _is_rare(digest.id) for digest in match.shared_reply):
        return True
    if (earlier := match.candidate.sender.identity).is_stranger_to(sender.identity):
        # Some applications make up a new user for every request.
        may_be_renamed = is_new_owner and not earlier.is_of_another_test_than(sender.identity)
        return may_be_renamed and match.has_whole_history and bool(match.shared_reply)
    if match.has_whole_history:
        return any((match.shared_reply, match.answers_a_call, is_same_agent, shares_much))
    if not match.explains_most_replies():
        return False
    if match.shared_reply:
        return is_same_agent or match.shared_history > 0
    # Its request is there but for an edit, and the reply that follows is altered too.
    return is_same_agent and shares_much and match.has_last_element()


def _is_beyond_doubt(match: _Match, sender: Sender) -> bool:
    return bool(match.shared_reply) and not match.unexplained and match.candidate.sender == sender


def _best(matches: list[_Match], request: DigestedRequest, sender: Sender) -> Turn | None:
    if not matches:
        return None
    if len(matches) == 1:
        return matches[0].candidate.turn
    ids = {digest.id for digest in request.history if digest.id}
    return max(matches, key=lambda match: _score(match, sender, ids)).candidate.turn


def _score(match: _Match, sender: Sender, ids: set[str]) -> tuple[float, bool, bool, int]:
    """A tie goes to a turn whose history is there whole, then to one not yet continued, and then to the latest."""
    candidate = match.candidate
    same_ids = sum(digest.id in ids for digest in candidate.reply)
    points = match.shared_history + len(match.shared_reply) + _SAME_ID * same_ids + _likeness(candidate.sender, sender)
    return points, match.has_whole_history, not candidate.turn.is_continued, candidate.turn.number


def _likeness(earlier: Sender, sender: Sender) -> float:
    points = _SAME_DETAIL * sum(map(eq, astuple(earlier.identity), astuple(sender.identity)))
    if earlier.agent == sender.agent:
        points += _SAME_AGENT
    if earlier.endpoint == sender.endpoint:
        points += _SAME_ENDPOINT
    if earlier == sender:
        points += _SAME_SENDER
    return points
