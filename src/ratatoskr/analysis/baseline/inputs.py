"""Find the first change in what the application gave its model, against runs that worked.

Theory of operation

Two runs of a model never say the same words, so their histories cannot be compared. What the application itself puts
in can be: the route, the model and its parameters, the tools, the instructions, the question, and its tools' results.

Each agent of the run is paired with the most similar agent of each good run. Their turns are walked side by side for as
long as their models call the same tools, and `_inputs_of` lists what each request was given. Tools' results are paired
by the call, wherever it came, until the run first changes something.

An input has changed only if no good run has it so. If the good runs all differ from each other there, it is noise.
Another value in a result is usual between healthy runs, and so is another question, unless the very same command asked
it. Those changes are marked as not sure.
"""

import json
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import chain, islice
from typing import TypeAlias

from msgspec import Struct

from ratatoskr.analysis.baseline.departure import Departure, model_turns, tool_calls
from ratatoskr.analysis.baseline.effects import Effects
from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.jsondiff import around_difference
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import leaves
from ratatoskr.dialects.hosts import host_of
from ratatoskr.dialects.normalise import path_without_ids, plain_number, without_generated_ids, without_volatile_text
from ratatoskr.dialects.vendors import LABELLING_FIELDS, vendor_at
from ratatoskr.recording.store import program_in
from ratatoskr.timeline.chooser import url_path
from ratatoskr.timeline.comparison.comparer import Comparer, Rules
from ratatoskr.timeline.comparison.runs import recorded_run
from ratatoskr.timeline.digests import hash_of
from ratatoskr.timeline.request import TurnRequest
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import ToolCall, ToolCallView, Turn, has_failed

_Conversation: TypeAlias = list[Turn]

_MOST_AGENTS = 32
_MOST_REQUESTS_READ = 16  # of one conversation
_LEAST_LIKENESS = 0.3
_SHOWN = 90
_MOST_LINES = 20


class _Input(Struct, frozen=True):
    """One thing that a request was given. Its key among a request's inputs is what a reader calls it."""

    case: str
    text: str
    pointer: str
    plain: str  # the text without what differs from run to run


def first_change(
    run: Timeline, good: Sequence[Timeline], effects: Effects, called: str, ignore: Sequence[str]
) -> Departure | None:
    """Return the first change that is sure to matter, or else the first of the others."""
    found = [*_RequestComparison(run, good, called, ignore).changes(), *_changed_results(run, good, effects, called)]
    return min(found, key=lambda change: (not change.is_sure, change.position), default=None)


# Requests.


class _RequestComparison:
    def __init__(self, run: Timeline, good: Sequence[Timeline], called: str, ignore: Sequence[str]) -> None:
        self._run, self._good, self._called = run, good, called
        self._is_same_command = all(_is_of_the_same_command(run, timeline) for timeline in good)
        ours = recorded_run(run.exchanges)
        self._comparers = [Comparer(recorded_run(other.exchanges), ours, Rules(ignore=ignore)) for other in good]

    def changes(self) -> Iterator[Departure]:
        theirs = [_agents_of(timeline) for timeline in self._good]
        for number, conversation in enumerate(_agents_of(self._run)):
            partners = [_partner_of(conversation, agents, is_first=number == 0) for agents in theirs]
            if all(partners):
                for turn, others in islice(_side_by_side(conversation, partners), _MOST_REQUESTS_READ):
                    yield from self._changes_in(turn, others, is_first_agent=number == 0)

    def _changes_in(self, turn: Turn, others: list[Turn], *, is_first_agent: bool) -> Iterator[Departure]:
        is_logged = any(one.request.dialect.is_log for one in (turn, *others))
        ours, *theirs = (_inputs_of(one, is_logged=is_logged) for one in (turn, *others))
        is_own_question = self._is_same_command and is_first_agent  # a later one may quote what a model wrote
        for name, known in (theirs[0] | ours).items():
            now, before = ours.get(name), [inputs.get(name) for inputs in theirs]
            if is_logged and None in (now, before[0]):
                continue
            if _has_changed(now, before) and not self._is_allowed(known.pointer, now, before):
                old = list(filter(None, before))
                yield Departure(
                    kind="input",
                    case=known.case,
                    evidence=_describe(name, now, old, self._called),
                    turn=turn,
                    position=turn.position,
                    is_sure=known.case != "question" or is_own_question,
                    pointer=known.pointer,
                    before=old[0].text if old else None,
                    after=now.text if now else None,
                )

    def _is_allowed(self, pointer: str, now: _Input | None, before: list[_Input | None]) -> bool:
        """Whether the user ignores it, or it differs from a good run only as a rerun may, such as by the folder."""
        if pointer and self._comparers[0].ignores(pointer):
            return True
        pairs = zip(self._comparers, before, strict=True)
        return any(comparer.compare(old.text, now.text).is_same for comparer, old in pairs if old and now)


def _is_of_the_same_command(run: Timeline, other: Timeline) -> bool:
    program = program_in(run.reader.header)
    return bool(program) and program == program_in(other.reader.header)


def _agents_of(timeline: Timeline) -> list[_Conversation]:
    """Return the first conversation of each agent, which is known by its tools and instructions."""
    threads: dict[int, _Conversation] = {}
    for turn in model_turns(timeline):
        if turn.request.is_parsed and not turn.repeats:
            threads.setdefault(turn.thread.number, []).append(turn)
    agents: dict[tuple[int, ...], _Conversation] = {}
    for turns in threads.values():
        agents.setdefault(tuple(digest.meaning for digest in turns[0].request.preamble.digests()), turns)
    return list(agents.values())[:_MOST_AGENTS]


def _partner_of(conversation: _Conversation, agents: list[_Conversation], *, is_first: bool) -> _Conversation:
    """The first agents of two runs are partners however much they differ, unless another fits."""
    ours = _marks_of(conversation[0])

    def likeness(other: _Conversation) -> float:
        theirs = _marks_of(other[0])
        return len(ours & theirs) / len(ours | theirs) if ours or theirs else 1

    best = max(agents, key=likeness, default=[])
    if best and likeness(best) >= _LEAST_LIKENESS:
        return best
    return agents[0] if agents and is_first else []


def _marks_of(turn: Turn) -> set[str]:
    """What an agent is known by. An edit to a text seldom touches both of its ends."""
    digests = turn.request.preamble.digests()
    ends = ([part.name] if part.kind == "tool" else [part.start[:24], part.end[-24:]] for part in digests)
    return set(chain.from_iterable(ends))


def _side_by_side(conversation: _Conversation, partners: list[_Conversation]) -> Iterator[tuple[Turn, list[Turn]]]:
    """Yield the first turns, and later ones in which a setting or the preamble changes, until the models part."""
    for step, (turn, *others) in enumerate(zip(conversation, *partners, strict=False)):
        if step == 0 or any(map(_has_new_inputs, (turn, *others))):
            yield turn, others
        if any(_tools_called(other) != _tools_called(turn) for other in others):
            return


def _has_new_inputs(turn: Turn) -> bool:
    request = turn.request
    if request.dialect.is_log:  # it lists them only once
        return False
    is_in_the_preamble = request.diverges_at is not None and request.diverges_at <= len(request.preamble)
    return is_in_the_preamble or bool(request.changed_parameters)


def _tools_called(turn: Turn) -> set[str]:
    return {name for call in turn.calls() for _, name in call.name[-1:]}


def _inputs_of(turn: Turn, *, is_logged: bool) -> dict[str, _Input]:
    """A log lacks the route and the parameters, and often more, so only what it has can be compared with it."""
    request = turn.request
    inputs = {"the model": _setting(request.model, "/model")} if request.model else {}
    if not is_logged:
        inputs |= _settings_of(request)
    preamble = [request.element(index) for index in range(len(request.preamble))]
    for tool in (element for element in preamble if element.kind == "tool"):
        definition = json.dumps(tool.value, sort_keys=True, ensure_ascii=False)
        inputs[f"the tool {tool.name}"] = _prose("tool", definition, tool.pointer)
    if texts := [element for element in preamble if element.kind == "system"]:
        system = "\n".join(jsontext.as_text(element.value) for element in texts)
        inputs["the system text"] = _prose("prompt", system, texts[0].pointer)
    if request.prompt and not turn.continues:
        inputs["the question"] = _prose("question", request.prompt, request.pointer_at(request.element_count - 1))
    return inputs


def _settings_of(request: TurnRequest) -> dict[str, _Input]:
    host = host_of(request.url)
    route = (host if vendor_at(host) else "") + path_without_ids(url_path(request.url))
    settings = {"the route": _setting(route, "")}
    parameters = {key: value for key, value in request.parsed.parameters.items() if key not in LABELLING_FIELDS}
    for pointer, value in leaves(parameters):
        if pointer != "/model" and value not in (None, request.parsed.previous, request.parsed.session):
            settings[pointer] = _setting(jsontext.display(plain_number(value)), pointer)
    return settings


def _setting(text: str, pointer: str) -> _Input:
    return _Input("setting", text, pointer, without_generated_ids(text))


def _prose(case: str, text: str, pointer: str) -> _Input:
    lines = (" ".join(line.split()) for line in text.splitlines() if line.strip())
    return _Input(case, text, pointer, without_volatile_text("\n".join(lines)))


def _has_changed(now: _Input | None, before: list[_Input | None]) -> bool:
    """Texts are compared by line, so that one line of noise does not hide an edit to another."""
    if now is None or None in before:
        return all((old is None) != (now is None) for old in before)
    if any(old and old.plain == now.plain for old in before):
        return False
    ours, theirs = set(now.plain.splitlines()), [set(old.plain.splitlines()) for old in before if old]
    steady = set.intersection(*theirs)
    most_varying = max(len(lines - steady) for lines in theirs)
    if not most_varying:
        return True
    return not steady <= ours or len(ours - set.union(*theirs)) > most_varying


def _describe(name: str, now: _Input | None, before: list[_Input], called: str) -> str:
    """`before` is empty if the good runs did not send it."""
    if now and before:
        after, earlier = _at_the_difference(now.text, [old.text for old in before])
        return f"{name} {'is' if now.case == 'setting' else 'has'} {after}, where {called} had {earlier}"
    present = now or before[0]
    value = f" ({without_keys(present.text)[:_SHOWN]})" if present.case == "setting" else ""
    if now:
        return f"{name} is sent{value}, and {called} did not send it"
    return f"{name} is not sent, and {called} sent it{value}"


def _at_the_difference(now: str, before: list[str]) -> tuple[str, str]:
    """Quote the lines that are new and those that are gone, from the place where they differ."""
    ours, *theirs = (_lines_of(text) for text in (now, *before))
    steady = [line for line in theirs[0] if all(line in lines for lines in theirs)]
    gone = [theirs[0][line] for line in steady if line not in ours]
    added = [ours[line] for line in ours if not any(line in lines for lines in theirs)]
    if gone and len(steady) < len(theirs[0]):  # some of the added lines are noise
        added = get_close_matches(gone[0], added[:_MOST_LINES], 1, cutoff=0)
    if not (gone or added):  # the lines are only in another order
        gone, added = [without_keys(before[0])], [without_keys(now)]
    earlier, after = around_difference("\n".join(gone), "\n".join(added), _SHOWN)
    return jsontext.dumps(after) if after else "nothing there", jsontext.dumps(earlier) if earlier else "nothing there"


def _lines_of(text: str) -> dict[str, str]:
    """Return each line, under its spelling without any clock."""
    return {without_volatile_text(line.strip()): line.strip() for line in without_keys(text).splitlines()}


# Results.


def _changed_results(run: Timeline, good: Sequence[Timeline], effects: Effects, called: str) -> Iterator[Departure]:
    theirs = [_first_results(timeline, effects) for timeline in good]
    for key, (call, view) in _first_results(run, effects).items():
        before = [results[key][1] for results in theirs if key in results]
        if not before or any(_plain_result(old) == _plain_result(view) for old in before):
            continue
        has_new_form = all(_form_of(old) != _form_of(view) for old in before)
        if has_new_form or len({_plain_result(old) for old in before}) == 1:
            now, old = jsontext.display(view.result), jsontext.display(before[0].result)
            after, earlier = _at_the_difference(now, [old])
            turn = run.turns[call.turn if call.answered_in is None else call.answered_in]
            yield Departure(
                kind="input",
                case="result",
                evidence=f"the same call to {view.name} gives {after}, where {called} got {earlier}",
                turn=turn,
                position=call.position if call.answered_in is None else turn.position,
                is_sure=has_new_form,
                tool=view.name,
            )


def _first_results(timeline: Timeline, effects: Effects) -> dict[int, tuple[ToolCall, ToolCallView]]:
    """Return the answered calls by their name and arguments. After an action, the same call may rightly give more."""
    results: dict[int, tuple[ToolCall, ToolCallView]] = {}
    for call in tool_calls(timeline):
        view = call.view(timeline.last)
        if call.result and not call.vendor:
            results.setdefault(hash_of([view.name, view.arguments]), (call, view))
        if effects.of_call(view.name, view.arguments):
            break
    return results


def _plain_result(call: ToolCallView) -> str:
    return without_volatile_text(without_generated_ids(jsontext.display(call.result)))


def _form_of(call: ToolCallView) -> tuple[str, ...]:
    """Whether a result is an error, empty, text, a list or an object, and which fields an object has."""
    value: Json = jsontext.loads_or(call.result, call.result) if isinstance(call.result, str) else call.result
    if has_failed(call):
        return ("an error",)
    if value in (None, "", [], {}):
        return ("empty",)
    first = value[0] if isinstance(value, list) else value
    return ("a list" if isinstance(value, list) else "one value", *sorted(jsontext.as_object(first)))
