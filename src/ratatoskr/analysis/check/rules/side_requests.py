"""Follow the requests that an application makes beside those to its model: its searches, and its actions."""

import re
from collections import deque
from urllib.parse import unquote

from msgspec import Struct

from ratatoskr.analysis.baseline.effects import request_changes_something
from ratatoskr.analysis.check.findings import Findings
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.parcels import Parcel, Piece
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.analysis.check.rules.hand_overs import HandOver, report
from ratatoskr.analysis.check.rules.prompts import PASTED_VALUE
from ratatoskr.core import jsontext
from ratatoskr.core.pointer import leaves
from ratatoskr.timeline.chooser import url_path
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import Turn
from ratatoskr.timeline.values import MOST_BYTES

DONE_TWICE = FindingKind(
    code="done-twice",
    group="outcome",
    severity="warning",
    title="a tool's action may have been carried out twice",
    explanation="""
        A tool sent the same POST twice with no idempotency key, either after a timeout or for a single call. The
        server may have acted on both, so a customer could get two orders, two emails or two charges.
    """,
    example="""
        request
          tools: book_berth
          user: Book berth 7.
        reply
          call c1: book_berth {"berth": 7}
        request POST /bookings {"berth": 7}
        (it goes to the tool's server)
        reply 504    <-- the berth may be booked anyway
        request POST /bookings {"berth": 7}
        (it goes to the tool's server)
        reply 200 {"id": 2}
    """,
    cause=(
        "The first attempt got no answer, so the tool treated it as a failure. "
        "The server may have carried it out anyway."
    ),
    advice="Send an idempotency key, or check whether the first attempt took effect before you retry.",
    when={
        "one call": (
            "The application ran one tool call twice, perhaps because two handlers saw it or a step was restarted.",
            "Remember the ids of the calls that have run, and run each only once.",
        ),
    },
    persists=True,
)

_SEARCH = re.compile(r"(?i)search|query|retriev|rerank")
_FEWEST_WORDS = 10  # of a passage, as opposed to a title or an id
_PROBE = 60  # characters from the start of a passage, since a prompt may hold only that
_MOST_PASSAGES = 50
_MOST_SEARCHES = 16  # that are followed at one time
_MOST_REQUESTS = 8  # to a model, in which one search's passages are looked for
_SLIP_IN_A_URL = re.compile(
    r"(?i:%0[ad9])|%20(?=[&/?]|\Z)|(?<=[/=])(?:undefined|None|null|NaN)(?=[&/?]|\Z)|%7B\w+%7D|\{\w+\}|%22(?=[&/?]|\Z)"
)


class _Search(Struct):
    turn: Turn
    passages: list[str]
    asked: list[Turn] = []  # the later requests to a model, none of which held a passage


class Retrievals(RunRule):
    """Follows what a search outside any tool call found into the next prompts. One passage is enough."""

    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._unused: deque[_Search] = deque(maxlen=_MOST_SEARCHES)

    def plain_http_closed(self, turn: Turn, position: int) -> None:
        lineage, stream = turn.lineage.at(position), turn.first_stream
        if lineage is None or lineage.above is not lineage.inbound or turn.outbound.count_at(position):
            return
        if stream.size > MOST_BYTES or stream.failed or not _SEARCH.search(url_path(turn.request.url)):
            return
        found = (value for _, value in leaves(jsontext.loads_or(stream.body(0, stream.size))) if isinstance(value, str))
        passages = [text for text in found if len(text.split()) >= _FEWEST_WORDS and text not in turn.request.excerpt]
        if passages:
            self._unused.append(_Search(turn, passages[:_MOST_PASSAGES]))

    def request(self, turn: Turn, position: int) -> None:
        waiting = [search for search in self._unused if len(search.asked) < _MOST_REQUESTS]
        if not waiting or not turn.request.dialect.provider:
            return
        prompt = Parcel([Piece("", element.kind, element.value) for element in turn.request.elements])
        for search in waiting:
            if any(prompt.holds(passage[:_PROBE]) for passage in search.passages):
                self._unused.remove(search)
            elif turn.inbound is search.turn.inbound:
                search.asked.append(turn)

    def end(self) -> None:
        for search in self._unused:
            if search.asked:
                request = search.turn.request
                hand_over = HandOver(
                    case="retrieval",
                    source=f"the reply to {request.method} {request.url.partition('?')[0]} (turn {request.turn})",
                    carrier="the code that builds the prompt",
                    given=Parcel([Piece("the passage", "result", search.passages[0])]),
                    received=Parcel([]),
                    pointer="",
                )
                report(self.findings, hand_over, search.asked[0].position, known=self.timeline.last)


class RepeatedActions(RunRule):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._latest: dict[tuple[str, int], Turn] = {}  # by URL and a hash of the body

    def plain_http_closed(self, turn: Turn, position: int) -> None:
        request, lineage = turn.request, turn.lineage.at(position)
        if lineage is None or lineage.caller is None or request.method != "POST" or not 0 < request.size <= MOST_BYTES:
            return
        if not request_changes_something(turn) or any("idempoten" in name.lower() for name, _ in request.headers):
            return
        key = request.url, hash(request.body())
        earlier, self._latest[key] = self._latest.get(key), turn
        if earlier is None or turn.has_failed(position):
            return
        tool = lineage.caller.name.at(position) or ""
        action, response = f"{tool} sent POST {request.url.partition('?')[0]}", earlier.first_stream.response
        if response is None or response.status == 504:
            evidence, case = f"{action} again, after the same request in turn {earlier.number} got no answer", ""
        elif lineage.caller is earlier.caller and not earlier.has_failed(position) and _was_created(earlier, turn):
            evidence, case = f"{action} twice for one call, in turns {earlier.number} and {turn.number}", "one call"
        else:
            return
        self.findings.add(DONE_TWICE, evidence, turn.position, known=position, case=case, tool=tool)


def _was_created(first: Turn, second: Turn) -> bool:
    """A tool may poll with POST, so both replies must say that something was made: by a 201, or by two new ids."""
    streams = first.first_stream, second.first_stream
    if all(stream.response and stream.response.status == 201 for stream in streams):
        return True
    replies = (jsontext.loads_or(stream.body(0, min(stream.size, MOST_BYTES))) for stream in streams)
    ids = {jsontext.display(jsontext.as_object(reply).get("id", "")) for reply in replies}
    return len(ids - {""}) == len(streams)


class SlipsInUrls(RunRule):
    """Looks at the URL of a request that was refused, whoever it was for."""

    def close(self, stream: Stream, position: int) -> None:
        if stream.turn is None or stream.response is None or not 400 <= stream.response.status < 500:
            return
        if slip := _SLIP_IN_A_URL.search(stream.request.url):
            before = stream.request.url[: slip.start()].rpartition("/")[2] or "/"
            evidence = f"the URL of a refused request has {jsontext.dumps(unquote(slip[0]))} after {before}"
            self.findings.add(PASTED_VALUE, evidence, stream.position, known=position, case="url")

    def plain_http_closed(self, turn: Turn, position: int) -> None:
        self.close(turn.first_stream, position)
