"""Write a profile from a recording, for `profile new`. Its comments say what was seen and what is unsure.

The work has three steps. `traffic.py` reads each exchange as plain JSON. `events.py`, with `texts.py` and `calls.py`,
then guesses which fields of the replies hold text, calls and endings. Last, `routes.py` guesses the routes, by
looking for values that one reply gave and a later request sent back. Each guess becomes one table of the profile.
"""

import re
from collections import Counter
from collections.abc import Iterator

import msgspec
import tomlkit

from ratatoskr.analysis.inference.events import infer_events, name_of, unseen_endings
from ratatoskr.analysis.inference.evidence import Guess, SentEvents, grouped
from ratatoskr.analysis.inference.routes import RouteFinder, is_cancel, prompt_in, turns_in
from ratatoskr.analysis.inference.traffic import SeenExchange, exchanges_in
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.core.pointer import leaves
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects import facts
from ratatoskr.dialects.profiles.table_reader import RuleIndex, TableReader
from ratatoskr.dialects.profiles.table_rules import Table
from ratatoskr.timeline.timeline import Timeline

UNSURE = "# unsure: "
_NOT_SEEN = {
    "events.text": 'no text was found. Under [events], add one like text = { event = "token", text = "/content" }',
    "events.done": "no event ends a reply, so a clean close does",
    "turn": "no request with a prompt was recorded, so this profile only reads. To talk, record with `ratatoskr proxy`",
}
_LONGEST_PROMPT = 200


def draft_profile(timeline: Timeline, name: str) -> str:
    """Write a profile from a recording. `name` goes into the names of the variables that hold its keys."""
    exchanges = exchanges_in(timeline)
    turns = turns_in(exchanges)
    replies = [_reply_of(turn, exchanges) for turn in turns]
    if not any(replies):
        raise RatatoskrError(
            f"{timeline.reader.name} has no successful reply with events or JSON to learn from; "
            "record a turn that works, with `ratatoskr proxy URL`"
        )
    guesses = _event_guesses(exchanges, turns, replies)
    top: JsonObject = {"version": 1}
    if turns[0].method and prompt_in(turns[-1]):
        read = [_facts_in(reply, guesses) for reply in replies]
        answers = ["".join(fact.text for fact in found if isinstance(fact, facts.Text)) for found in read]
        routes = RouteFinder(exchanges, turns, answers).guesses()
        variable_prefix = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII).upper()
        guesses = [*_with_shared_settings(routes, top, variable_prefix), *guesses]
        if prompt := _prompt_that_calls_a_tool(turns, read):
            top["conform_prompt"] = prompt
    known = {turn.dialect_name(timeline.last) for turn in timeline.turns} - {""}
    lines = _lines(safe_line(timeline.reader.name, 60), top, guesses, known)
    return "".join(f"{''.join(map(_escaped, line))}\n" for line in lines)


def _event_guesses(exchanges: list[SeenExchange], turns: list[SeenExchange], replies: list[SentEvents]) -> list[Guess]:
    endings = [number for number, turn in enumerate(turns) if _streams_of(turn, exchanges)[-1].has_ended]
    stops = [exchange.stream.position for exchange in exchanges if is_cancel(exchange)]
    cancels = [number for number, turn in enumerate(turns) if any(map(turn.was_open_at, stops))]
    bodies = [[exchange.body, exchange.document] for exchange in exchanges]
    echoes = {leaf for body in bodies for _, leaf in leaves(body) if isinstance(leaf, str)}
    guesses = infer_events(replies, endings, cancels, echoes)
    return [*guesses, *unseen_endings(guesses)]


def _prompt_that_calls_a_tool(turns: list[SeenExchange], read: list[list[facts.Fact]]) -> str | None:
    """Return the prompt of the first turn that called a tool, if it is short. It lets `conform` prove more."""
    for turn, found in zip(turns, read, strict=True):
        if facts.ToolStart in map(type, found):
            _, prompt = prompt_in(turn) or ("", "")
            return prompt if len(prompt) <= _LONGEST_PROMPT else None
    return None


def _escaped(character: str) -> str:
    """TOML allows more in a string than a terminal should be sent, though not half of a surrogate pair."""
    if character.isprintable():
        return character
    if "\ud800" <= character <= "\udfff":
        return "\ufffd"
    return f"\\U{ord(character):08X}"


def _streams_of(turn: SeenExchange, exchanges: list[SeenExchange]) -> list[SeenExchange]:
    return [one for one in exchanges if one is turn or (one.stream.turn == turn.stream.turn is not None)]


def _reply_of(turn: SeenExchange, exchanges: list[SeenExchange]) -> SentEvents:
    events = [event for one in _streams_of(turn, exchanges) for event in one.events]
    return events or ([("", turn.document)] if isinstance(turn.document, dict) else [])


def _facts_in(reply: SentEvents, guesses: list[Guess]) -> list[facts.Fact]:
    rules = {same[0].key.removeprefix("events."): [one.fields for one in same] for same in grouped(guesses[1:], _key)}
    reader, name_at = TableReader(RuleIndex(msgspec.convert(rules, Table)), None), guesses[0].fields.get("name_at")
    return [fact for line, value in reply for fact in reader.named_event(name_of(line, value, name_at), value)]


def _with_shared_settings(routes: list[tuple[Guess, str | None]], top: JsonObject, prefix: str) -> list[Guess]:
    """Move the turn's key into `top`, and the headers that every route sends into a table of their own."""
    turn, turn_mask = next(pair for pair in routes if pair[0].key == "turn")
    common = {
        name: value
        for name, value in turn.fields["headers"].items()
        if all(guess.fields["headers"].get(name) == value for guess, _ in routes)
    }
    variables = {turn_mask: f"{prefix}_API_KEY"}
    if turn_mask:
        top["key_env"] = variables[turn_mask]
    for guess, mask in routes:
        if headers := {name: value for name, value in guess.fields.pop("headers").items() if name not in common}:
            guess.fields["headers"] = headers
        if mask and mask != turn_mask:
            guess.fields["key_env"] = variables.setdefault(mask, f"{prefix}_{guess.key.rpartition('.')[2].upper()}_KEY")
    return [*([Guess("headers", common)] if common else []), *(guess for guess, _ in routes)]


def _key(guess: Guess) -> str:
    return guess.key


def _lines(source: str, top: JsonObject, guesses: list[Guess], known: set[str]) -> Iterator[str]:
    yield f"# Inferred from {source}. It knows only what happened there; `ratatoskr conform` tries it."
    if known:
        yield f"# Ratatoskr already reads these replies as {', '.join(sorted(known))}, which may find more."
    counts = Counter(map(_key, guesses))
    yield from (UNSURE + caveat for key, caveat in _NOT_SEEN.items() if key not in counts)
    yield from (f"{key} = {as_toml(value)}" for key, value in top.items())
    for guess in guesses:
        yield ""
        if guess.seen:
            yield f"# seen: {safe_line(guess.seen, 110)}"
        if guess.caveat:
            yield UNSURE + safe_line(guess.caveat, 110)
        yield from (f"#   {safe_line(line, 116)}" for line in guess.advice)
        yield f"[[{guess.key}]]" if counts[guess.key] > 1 else f"[{guess.key}]"
        yield from (f"{tomlkit.key(key).as_string()} = {as_toml(value)}" for key, value in guess.fields.items())


def as_toml(value: Json) -> str:
    """Write `value` as TOML on one line, spaced like the built-in profiles."""
    if isinstance(value, dict):
        pairs = ", ".join(f"{tomlkit.key(key).as_string()} = {as_toml(inner)}" for key, inner in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    return f"[{', '.join(map(as_toml, value))}]" if isinstance(value, list) else tomlkit.item(value).as_string()
