"""List what a run changed, and find where that departs from what good runs changed.

Theory of operation

An *action* is a tool call that changes something and did not fail, or such an HTTP request outside any call. Reading is
left out altogether, and the order of actions does not count.

Two actions are the same if they have the same tool and the same *details*. The details are the values in the
arguments, without what two good runs would not share either: prose, the day's own timestamp, an id that the run itself
made, and any argument in which the good runs all differ from each other.

    good:  refund(order="A-1", amount=20, reason="It came late.")
    run:   refund(order="A-1", amount=20.0, reason="Late delivery")      the same action
    run:   refund(order="A-1", amount=200, reason="It came late.")       another action, in `amount`

The first action that no good run took is reported, and so is the first that all of them took and this run did not. If
those two use the same tool they are one departure: the right tool with the wrong details.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.analysis.baseline.departure import Departure, model_turns, tool_calls
from ratatoskr.analysis.baseline.effects import Effect, Effects, request_changes_something
from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.jsontext import Json
from ratatoskr.core.names import words_of
from ratatoskr.core.pointer import leaves
from ratatoskr.dialects.normalise import without_generated_ids, without_volatile_text
from ratatoskr.dialects.vendors import is_telemetry
from ratatoskr.timeline.chooser import url_path
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import ToolCall, ToolCallView, Turn, has_failed

_PROSE_KEYS = frozenset(
    (
        *("reason", "summary", "description", "message", "note", "notes", "comment", "title", "subject", "body"),
        *("text", "content", "explanation", "justification", "thought", "memo"),
    )
)
_FILE_KEYS = ("path", "file_path", "filePath", "filename", "file")
_EDITS = frozenset(("write", "edit", "editor", "patch", "replace", "create", "save", "append", "insert", "update"))
_TOKEN = re.compile(r"[\w-]{4,}")
_INDEX = re.compile(r"/\d+(?=/|$)")
_STEP_WITH_AN_ID = re.compile(r"/(?!v\d+/)[^/\d]*\d[^/]*")
_NUMBER = re.compile(r"-?[1-9]\d{0,11}(?:\.\d{1,6})?|-?0\.\d{1,6}")
_MOST_WORDS = 6  # of a value that is not prose
_SHOWN = 160  # characters of arguments
_MOST_COMPARED = 500  # actions of one tool
_FRESH = "(made in this run)"


class Action(Struct, frozen=True, kw_only=True):
    tool: str
    job: str  # what it does, which is the tool's name unless several tools do the same
    details: dict[str, tuple[str, ...]]  # the sorted values at each pointer, with `*` for an index
    arguments: Json
    why: str
    turn: Turn
    position: int
    failure: str | None = None  # its result, if it failed and so changed nothing

    def shown(self) -> str:
        return f"{self.tool} with {_shown(self.arguments)}" if self.arguments else self.tool


def actions_of(timeline: Timeline, effects: Effects) -> list[Action]:
    """Return a run's actions in order, with those that failed."""
    reader = _DetailReader(timeline)
    actions: list[Action] = []
    for call in tool_calls(timeline):
        view = call.view(timeline.last)
        effect = effects.of_call(view.name, view.arguments)
        if effect:
            actions += reader.actions_in(call, view, effect)
        reader.remember(view, has_made_ids=effect is not None)
    actions += _requests_outside_calls(timeline)
    return sorted(actions, key=lambda action: action.position)


class _DetailReader:
    """Reads one run's calls in order, and so knows where each id first came from."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._today = (timeline.reader.header.started or "")[:10]
        self._folder = timeline.program.start.folder if timeline.program.start else ""
        said = (
            message.text
            for turn in model_turns(timeline)
            for message in turn.request.new_messages
            if message.role == "user"
        )
        self._given = {token for text in said for token in _TOKEN.findall(text)}  # by a person or by reading
        self._made: set[str] = set()  # by the run's own actions

    def remember(self, call: ToolCallView, *, has_made_ids: bool) -> None:
        tokens = set(_TOKEN.findall(jsontext.display(call.result)))
        if has_made_ids:
            self._made |= tokens - self._given - set(_TOKEN.findall(call.arguments_raw))
        else:
            self._given |= tokens - self._made

    def actions_in(self, call: ToolCall, view: ToolCallView, effect: Effect) -> list[Action]:
        action = Action(
            tool=view.name,
            job=view.name,
            details={},
            arguments=view.arguments,
            why=effect.why,
            turn=self._timeline.turns[call.turn],
            position=call.position,
            failure=jsontext.display(view.result) if has_failed(view) else None,
        )
        if effect.commands:
            return [replace(action, job=command) for command in effect.commands]
        if path := _edited_file(view):
            place = without_volatile_text(path.removeprefix(f"{self._folder}/") if self._folder else path)
            return [replace(action, job="edit a file", details={"/path": (place.removeprefix("./"),)})]
        return [replace(action, details=self._details(view.arguments))]

    def _details(self, arguments: Json) -> dict[str, tuple[str, ...]]:
        values = defaultdict(list)
        for pointer, value in leaves(arguments):
            is_unset = value is None or value is False or value == ""
            if not (is_unset or _is_prose(pointer, value)):
                values[_INDEX.sub("/*", pointer)].append(self._plain(value))
        return {pointer: tuple(sorted(found)) for pointer, found in values.items()}

    def _plain(self, value: Json) -> str:
        """Give one spelling to values that mean the same."""
        text = jsontext.display(value).strip()
        if text in self._made and not text.isalpha():
            return _FRESH
        if self._today and text.startswith(f"{self._today}T") and text[17:19] not in ("", "00"):
            return _FRESH  # a time to the second is the present, and not an appointment
        if _TOKEN.fullmatch(text) and text not in self._given and without_generated_ids(text) != text:
            return _FRESH
        return f"{float(text):.15g}" if _NUMBER.fullmatch(text) else " ".join(text.casefold().split())


def _is_prose(pointer: str, value: Json) -> bool:
    if not isinstance(value, str):
        return False
    last_word = words_of(pointer)[-1:]
    return len(value.split()) > _MOST_WORDS or not _PROSE_KEYS.isdisjoint(last_word) or not pointer


def _edited_file(call: ToolCallView) -> str:
    """One run writes a file whole and another edits it in three steps. What counts is which file was changed."""
    arguments = jsontext.as_object(call.arguments)
    paths = (jsontext.as_text(arguments.get(key)) for key in _FILE_KEYS)
    return "" if _EDITS.isdisjoint(words_of(call.name)) else next(filter(None, paths), "")


def _requests_outside_calls(timeline: Timeline) -> Iterator[Action]:
    for turn in timeline.turns:
        lineage, request = turn.lineage.at(timeline.last), turn.request
        is_own = request.record.tool and lineage is not None and lineage.above is lineage.inbound
        path = url_path(request.url)
        if is_own and turn.is_plain_http(timeline.last) and request_changes_something(turn) and not is_telemetry(path):
            error = turn.error.at(timeline.last)
            yield Action(
                tool=f"{request.method} {path}",
                job=f"{request.method} {_STEP_WITH_AN_ID.sub('/*', path)}",
                details={},
                arguments=None,
                why="the program sent it outside any tool call",
                turn=turn,
                position=turn.position,
                failure=error.message if error else None,
            )


class _GoodRuns:
    """The actions that the good runs took, by job."""

    def __init__(self, runs: Sequence[list[Action]]) -> None:
        self.runs = [_by_job(actions) for actions in runs]
        jobs = {job for run in self.runs for job in run}
        self._noise = {job: _varying_details([run[job] for run in self.runs if job in run]) for job in jobs}

    def differences(self, good: Action, action: Action) -> list[str]:
        """Return the pointers at which two actions of one job differ."""
        noise = self._noise.get(good.job, set())
        differing = (at for at in good.details | action.details if good.details.get(at) != action.details.get(at))
        return [at for at in differing if at not in noise and not _is_padding(at, good, action)]

    def count(self, action: Action, run: dict[str, list[Action]]) -> int:
        """Count the times that a run took this action."""
        return sum(not self.differences(other, action) for other in run.get(action.job, ()))

    def missing_from(self, run: dict[str, list[Action]]) -> list[Action]:
        """Return the actions that every good run took, and this one did not."""
        shared = (action for action in _in_order(self.runs[0]) if all(self.count(action, other) for other in self.runs))
        return [action for action in shared if not self.count(action, run)]

    def nearest(self, action: Action, among: list[Action]) -> Action | None:
        alike = (other for other in among if other.job == action.job)
        return min(alike, key=lambda other: len(self.differences(other, action)), default=None)


def _is_padding(pointer: str, one: Action, other: Action) -> bool:
    """Models often fill out an object that both calls have with a field that the tool does not read."""
    holder = pointer.rpartition("/")[0]
    if not holder or (pointer in one.details and pointer in other.details):
        return False
    return any(shared.startswith(f"{holder}/") for shared in one.details.keys() & other.details.keys())


def _by_job(actions: list[Action]) -> dict[str, list[Action]]:
    jobs: dict[str, list[Action]] = {}
    for action in actions:
        if action.failure is None and len(taken := jobs.setdefault(action.job, [])) < _MOST_COMPARED:
            taken.append(action)
    return jobs


def _in_order(run: dict[str, list[Action]]) -> list[Action]:
    return sorted((action for actions in run.values() for action in actions), key=lambda action: action.position)


def _varying_details(runs: list[list[Action]]) -> set[str]:
    """Return the pointers at which no two good runs have a value in common."""
    varying = set()
    for pointer in {pointer for actions in runs for action in actions for pointer in action.details}:
        values = [{action.details.get(pointer) for action in actions} for actions in runs]
        if len(runs) > 1 and all(one.isdisjoint(other) for one, other in combinations(values, 2)):
            varying.add(pointer)
    return varying


def departures_in_actions(
    timeline: Timeline, actions: list[Action], good_actions: Sequence[list[Action]], called: str
) -> Iterator[Departure]:
    good, own = _GoodRuns(good_actions), _by_job(actions)
    taken, missing = _in_order(own), good.missing_from(own)
    if extra := next((action for action in taken if not any(good.count(action, run) for run in good.runs)), None):
        meant = good.nearest(extra, missing)
        yield _with_other_details(extra, meant, good, called) if meant else _never_taken(extra, called)
        missing = [action for action in missing if action is not meant]
    elif repeat := _first_repeat(taken, good, called):
        yield repeat
    if missing and (turns := model_turns(timeline) or timeline.turns):
        yield _omission(missing[0], actions, turns[-1], called)


def _departure(action: Action, case: str, evidence: str) -> Departure:
    return Departure(
        kind="action", case=case, evidence=evidence, turn=action.turn, position=action.position, tool=action.tool
    )


def _never_taken(action: Action, called: str) -> Departure:
    return _departure(action, "", f"it calls {action.shown()}, which {called} did not; {action.why}")


def _with_other_details(action: Action, meant: Action, good: _GoodRuns, called: str) -> Departure:
    differing = good.differences(meant, action)
    ours, theirs = (_values_at(one.arguments, differing) for one in (action, meant))
    ours, theirs = _not_in(ours, theirs), _not_in(theirs, ours)
    shown, earlier = _shown(ours or action.arguments), _shown(theirs or meant.arguments)
    return _departure(action, "arguments", f"it calls {action.tool} with {shown}, where {called} had {earlier}")


def _values_at(arguments: Json, pointers: list[str]) -> dict[str, Json]:
    """Return the values that `pointers` with `*` lead to, each under a path such as `items/1/size`."""
    return {at[1:]: value for at, value in leaves(arguments) if _INDEX.sub("/*", at) in pointers}


def _not_in(values: dict[str, Json], others: dict[str, Json]) -> dict[str, Json]:
    return {path: value for path, value in values.items() if others.get(path) != value}


def _first_repeat(taken: list[Action], good: _GoodRuns, called: str) -> Departure | None:
    """Find the very same call once more than in any good run, such as an order that was placed twice."""
    counts = Counter[str]()
    for action in taken:
        if action.job == action.tool and action.arguments is not None:  # commands and edits are repeated as a rule
            counts[key := jsontext.dumps([action.tool, action.arguments])] += 1
            if counts[key] > 1 and counts[key] > max(good.count(action, run) for run in good.runs):
                evidence = f"it calls {action.shown()} {counts[key]} times, which is more than {called} did"
                return _departure(action, "repeated", evidence)
    return None


def _omission(meant: Action, actions: list[Action], last: Turn, called: str) -> Departure:
    evidence = f"{called} called {meant.shown()}, and this run does not"
    tries = [action for action in actions if action.job == meant.job and action.failure is not None]
    if not tries:
        end = last.position if last.terminal is None else last.terminal
        return Departure(kind="omission", evidence=evidence, turn=last, position=end, tool=meant.tool)
    tried = tries[-1]
    evidence = f"{called} called {meant.shown()}; here {tried.shown()} fails with {_shown(tried.failure)}"
    return replace(_departure(tried, "failed", evidence), kind="omission")


def _shown(value: Json) -> str:
    text = without_keys(jsontext.dumps(value)[: 20 * _SHOWN])
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}…"
