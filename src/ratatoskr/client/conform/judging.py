"""Turn a trial's recording into one row for each thing that the profile claims."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.diff.shape import shape_differences
from ratatoskr.analysis.diff.turns import ComparedTurn
from ratatoskr.analysis.inference.evidence import SentEvents, field_meaning, means, nodes, words
from ratatoskr.analysis.inference.routes import history_rules
from ratatoskr.client.backend import Backend
from ratatoskr.client.capture import Capture
from ratatoskr.client.conform.events import event_rows, quote
from ratatoskr.client.conform.results import Judgement
from ratatoskr.client.conform.routes import RouteJudge, reply_of
from ratatoskr.client.conform.trial import Trial
from ratatoskr.client.requester import choices_in
from ratatoskr.core import jsontext, units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.pointer import candidates_in, leaves, pick, pick_text
from ratatoskr.core.records import Note
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire.body import SSE_TYPE, media_type
from ratatoskr.dialects.profiles.schema import HEADER_PREFIX, Channel, Choices, HistoryRoute, Route, messages_in
from ratatoskr.timeline.chooser import DialectChooser
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_RESUME_FAULTS = ("repeated-event", "id-gap", "resume-misplaced")
_MOST_DIFFERENCES = 20


def conform(
    capture: Capture,
    server: Backend,
    choice: str | None,
    prompt: str | None,
    seconds: float,
    against: Timeline | None = None,
) -> list[Judgement]:
    """Try the server, and judge each claim of its profile. Returns no rows if a signal stopped the trial."""
    baseline = None if against is None else _baseline_in(against, prompt)
    prompt = prompt or (baseline and _prompt_of(baseline)) or server.profile.conform_prompt
    mask = capture.open_for(server).masker.text  # a refusal may quote the key
    trial = Trial(capture, server, prompt, seconds)
    capture.run(trial.run(choice), lambda: capture.feedback.update(f"trying {trial.step}…"))
    rows = [] if capture.signals else list(_TrialJudge(trial).rows())
    if rows and baseline:
        turn = trial.turn_of(trial.plain)
        rows.append(_shape_row(baseline, ComparedTurn(capture.indexer.timeline, turn) if turn else None))
    return [replace(row, seen=mask(row.seen), details=[*map(mask, row.details)]) for row in rows]


class _TrialJudge:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._profile = trial.server.profile
        self._timeline = trial.capture.indexer.timeline
        self._routes = RouteJudge(trial)

    def rows(self) -> Iterator[Judgement]:
        profile = self._profile
        if profile.choices:
            yield self._choices(profile.choices)
        if profile.session:
            yield self._session(profile.session)
        yield self._turn()
        yield from self._events()
        yield self._cancel()
        if profile.resume:
            yield self._resume(profile.resume)
        if profile.history:
            yield self._history(profile.history)
        for role, route in profile.channels.items():
            yield self._channel(role, route)

    def _choices(self, route: Choices) -> Judgement:
        if (stream := self._last("choices")) is None:
            return self._routes.untried("choices", _needs(route))
        if failure := self._routes.failure("choices", stream):
            return failure
        reply = reply_of(stream)
        if choices := choices_in(route, [reply]):
            return Judgement("choices", "ok", f"{route.route}: {quote(', '.join(choice['id'] for choice in choices))}")
        row = Judgement("choices", "mismatch", f"{route.route} lists nothing that the profile finds: {quote(reply)}")
        for pointer, items in nodes(reply):
            if isinstance(items, list) and items:
                row.changes = {} if pick(reply, route.items, list) else {"choices.items": pointer}
                label = field_meaning("label", items[:1], str)
                for field, found in (("id", field_meaning("id", items[:1], (str, int)) or label), ("label", label)):
                    if found and not pick_text(items[0], getattr(route, field)):
                        row.changes[f"choices.{field}"] = found
                break
        return row

    def _session(self, route: Route) -> Judgement:
        if (stream := self._last("session")) is None:
            return self._routes.untried("session", self._trial.plain.problem)
        if failure := self._routes.failure("session", stream):
            return self._with_choice_hint(route, failure)
        if sessions := [note.text for note in self._notes("session")]:
            return Judgement("session", "ok", f"{route.route}: session {quote(sessions[0])}")
        reply = reply_of(stream)
        ids = [p for p, node in nodes(reply) if isinstance(node, str | int) and (means(p, "id") or means(p, "session"))]
        row = Judgement("session", "mismatch", f"{route.route} gives no id that the profile finds: {quote(reply)}")
        if best := max(ids, key=lambda p: (means(p, "session") + means(p, "id"), -len(p)), default=None):
            row.changes = {"session.keep": route.keep | {"session": best}}
        return row

    def _with_choice_hint(self, route: Route, failure: Judgement) -> Judgement:
        if "choice" in route.placeholders and not self._notes("choice") and not failure.changes:
            failure.details.append("it was sent with no {choice}, since none was listed or given with --model")
        return failure

    def _turn(self) -> Judgement:
        attempt, route = self._trial.plain, self._profile.turn
        assert route is not None
        turn = self._trial.turn_of(attempt)
        if turn is None:
            lacks_session = self._profile.session and not self._notes("session")
            return self._routes.untried("turn", "it needs a session" if lacks_session else attempt.problem)
        if failure := self._routes.failure("turn", turn.first_stream):
            return self._with_choice_hint(route, failure)
        return self._reply(route, turn)

    def _reply(self, route: Route, turn: Turn) -> Judgement:
        """Judge the reply to a turn that the server accepted."""
        last = self._timeline.last
        view = turn.view(last)
        seen = f"{route.route}: {units.counted(view.events, 'event')}"
        if not view.events:
            stream = turn.first_stream
            content_type = stream.content_type or "no content type"
            return Judgement(
                "turn", "mismatch", f"{route.route} did not stream: {content_type}, {quote(reply_of(stream))}"
            )
        if view.error:
            return Judgement("turn", "mismatch", f"{seen}, then an error: {view.error.message}")
        if self._trial.plain.timed_out:
            return Judgement("turn", "mismatch", f"{seen}, and no end in {self._trial.seconds:g} s (see --timeout)")
        lacks = []
        if not (view.text or view.thinking or view.tool_calls):
            lacks.append("no text")
        if view.status != "done":
            lacks.append("no terminal event")
        if lacks:
            return Judgement("turn", "mismatch", f"{seen}, in which the profile finds {' and '.join(lacks)}")
        errors = self._errors_in(turn)
        excerpt = jsontext.dumps(safe_line(view.text or view.thinking, 40))
        return Judgement("turn", "mismatch" if errors else "ok", f"{seen}, {excerpt}", errors)

    def _errors_in(self, turn: Turn) -> list[str]:
        findings = Checker(self._timeline).reports(self._timeline.last)
        errors = [finding for finding in findings if finding.turn == turn.number and finding.severity == "error"]
        return [f"{error.code}: {error.message}" for error in errors]

    def _events(self) -> Iterator[Judgement]:
        trial, table = self._trial, self._profile.events
        turns = [trial.turn_of(trial.plain), trial.turn_of(trial.cancelled)]
        replies = [self._events_of(turn) for turn in turns]
        if not (plain := replies[0]):
            return
        yield from self._kept(plain)
        if table:
            # Where we hung up, the last event is only the last that we read.
            ended = [number for number, turn in enumerate(turns) if turn and _closed_cleanly(turn.first_stream)]
            yield from event_rows(table, replies, ended, cancels=[1])
            return
        chooser = DialectChooser()
        found = next(filter(None, (chooser.detect(name, value) for name, value in plain)), None)
        if found and found.name != self._profile.dialect:
            seen = f"the events are {found.name}'s: {quote(plain[0][1])}"
            yield Judgement("dialect", "mismatch", seen, changes={"dialect": found.name})

    def _kept(self, events: SentEvents) -> Iterator[Judgement]:
        """Yield a mismatch for each value in `turn.keep` that no event holds."""
        keep = self._profile.turn.keep if self._profile.turn else {}
        for name, sources in keep.items():
            pointers = [source for source in candidates_in(sources) if not source.startswith(HEADER_PREFIX)]
            if pointers == candidates_in(sources) and all(pick(value, pointers) is None for _, value in events):
                row = Judgement(
                    f"keep {name}", "mismatch", f"no event has {', '.join(pointers)}: {quote(events[0][1])}"
                )
                found = [p for p, node in nodes(events[0][1]) if isinstance(node, str | int) and words(p) & words(name)]
                if best := max(found, key=lambda pointer: len(words(pointer) & words(name)), default=None):
                    row.changes = {"turn.keep": keep | {name: best}}
                yield row

    def _cancel(self) -> Judgement:
        attempt, route = self._trial.cancelled, self._profile.cancel
        turn = self._trial.turn_of(attempt)
        status = turn and turn.status_at(self._timeline.last)
        too_quick = Judgement("cancel", "unproved", "the turn ended by itself first; --say something that takes longer")
        if route is None:
            if turn is None:
                return Judgement("cancel", "unproved", f"not tried: {attempt.problem}")
            return Judgement("cancel", "ok", "by closing the stream") if status == "cancelled" else too_quick
        if turn is None or (stream := self._last("cancel")) is None:
            return self._routes.untried(
                "cancel", attempt.problem or (too_quick.seen if status == "done" else _needs(route))
            )
        failure = self._routes.failure("cancel", stream)
        refusal = stream.response.status if stream.response else None
        is_over = refusal == 409 or (refusal == 404 and self._routes.is_listed("cancel"))
        if status == "done" and (failure is None or is_over):
            return too_quick
        return failure or self._accepted_cancel(route, turn)

    def _accepted_cancel(self, route: Route, turn: Turn) -> Judgement:
        if turn.status_at(self._timeline.last) == "cancelled" and turn.terminal is not None:
            reason = turn.finish.at(self._timeline.last)
            return Judgement("cancel", "ok", f"{route.route}: confirmed{f', {reason}' if reason else ''}")
        name, value = [("", ""), *self._events_of(turn)][-1]
        seen = f"{route.route} was accepted, but no event that the profile knows confirms it"
        return Judgement("cancel", "mismatch", seen, [f"the last was {name or 'message'}: {quote(value)}"])

    def _resume(self, route: Route) -> Judgement:
        attempt = self._trial.resumed
        turn = self._trial.turn_of(attempt)
        stream = turn.streams[-1] if turn and len(turn.streams) > 1 else None
        notes = [note.text for note in self._notes("reconnect")]
        if turn and stream is None and notes:
            return Judgement("resume", "mismatch", notes[-1])
        if turn is None or stream is None:
            return self._routes.untried("resume", attempt.problem or "the turn ended before it could be cut")
        if failure := self._routes.failure("resume", stream):
            return failure
        observed = [seen.finding for seen in self._timeline.observed if seen.turn == turn.number]
        faults = [f"{finding.code}: {finding.evidence}" for finding in observed if finding.code in _RESUME_FAULTS]
        if faults:
            return Judgement("resume", "mismatch", f"{route.route} does not go on from Last-Event-ID", faults)
        if turn.terminal is None:
            return Judgement("resume", "mismatch", f"{route.route} never brought the end of the turn", notes[-1:])
        return Judgement("resume", "ok", f"{route.route}: went on after a cut to the end of the turn")

    def _history(self, route: HistoryRoute) -> Judgement:
        if (stream := self._last("history")) is None:
            return replace(self._routes.untried("history", "it needs a session with a turn in it"), verdict="unproved")
        if failure := self._routes.failure("history", stream):
            has_none = stream.response and stream.response.status in (404, 405)  # a chat works without one
            return replace(failure, verdict="unproved") if has_none else failure
        reply = reply_of(stream)
        roles = Counter(message["role"] for message in messages_in(route, reply))
        if roles["user"] and roles["assistant"]:
            return Judgement("history", "ok", f"{route.route}: {units.counted(roles.total(), 'message')}")
        if not any(leaf == self._trial.prompt for _, leaf in leaves(reply)):
            return Judgement("history", "unproved", f"{route.route} does not hold the prompt yet: {quote(reply)}")
        turn = self._trial.turn_of(self._trial.plain)
        rules = history_rules(reply, [self._trial.prompt], [turn.view(self._timeline.last).text] if turn else [])
        seen = f"{route.route} has messages that the profile misses: {quote(reply)}"
        return Judgement("history", "mismatch", seen, changes={f"history.{role}": rule for role, rule in rules.items()})

    def _channel(self, role: str, route: Channel) -> Judgement:
        if (stream := self._last(role)) is None:
            return self._routes.untried(role, _needs(route))
        if failure := self._routes.failure(role, stream):
            return failure
        streams = media_type(stream.content_type) == SSE_TYPE
        if streams != (route.refresh == "stream") and (not streams or not _closed_cleanly(stream)):
            changes = {f"channels.{role}.refresh": "stream" if streams else "turn"}
            return Judgement(role, "mismatch", f"{route.route} answers with {stream.content_type}", changes=changes)
        # Its content is not printed: a persona's may be personal.
        return Judgement(role, "ok", f"{route.route}: {'a stream' if streams else units.size(stream.size)}")

    def _last(self, role: str) -> Stream | None:
        """Find the latest request in this role. One that the trial dropped unanswered is passed over."""
        streams = [stream for stream in self._timeline.streams.values() if stream.request.role == role]
        return next((stream for stream in reversed(streams) if stream.response), streams[-1] if streams else None)

    def _notes(self, kind: str) -> list[Note]:
        return [note for _, note in self._timeline.notes if isinstance(note, Note) and note.kind == kind]

    def _events_of(self, turn: Turn | None) -> SentEvents:
        items = [self._timeline.entry(position).item for position in (turn.events if turn else ())]
        return [(item.name, jsontext.loads_or(item.data, item.text)) for item in items if item and item.data]


def _needs(route: Route) -> str:
    return "it needs " + " and ".join(f"a {name}" for name in sorted(route.placeholders))


def _closed_cleanly(stream: Stream) -> bool:
    return bool(stream.close and stream.close.how == "complete")


def _baseline_in(timeline: Timeline, prompt: str | None) -> ComparedTurn:
    """Pick a turn that ended well. One with this prompt is best, and then one that called a tool."""
    whole = [view for view in timeline.view() if view.status == "done" and view.events and len(view.streams) == 1]
    if not whole:
        raise RatatoskrError(
            f"--against: {timeline.reader.name} has no streamed turn that ended well; "
            "give a recording of a turn that worked"
        )
    best = max(whole, key=lambda view: (prompt is not None and view.prompt == prompt, bool(view.tool_calls)))
    return ComparedTurn(timeline, timeline.turns[best.turn])


def _prompt_of(baseline: ComparedTurn) -> str | None:
    return baseline.turn.view(baseline.timeline.last).prompt


def _shape_row(baseline: ComparedTurn, now: ComparedTurn | None) -> Judgement:
    name = f"turn {baseline.turn.number} of {baseline.timeline.reader.name}"
    if now is None or not now.turn.events:
        return Judgement("shape", "unproved", f"no turn streamed, so none was compared with {name}")
    # A model may think and call tools in any order, so only the events and their fields count.
    found = [change for change in shape_differences(baseline, now) if change.kind != "order"]
    if not found:
        return Judgement("shape", "ok", f"the same events and fields as {name}")
    details = [
        f"{change.kind} {change.where}: was {change.a or 'absent'}, is {change.b or 'absent'}" for change in found
    ]
    seen = f"{units.counted(len(found), 'difference')} from {name}"
    return Judgement("shape", "mismatch", seen, details[:_MOST_DIFFERENCES])
