"""A dialect that is taught by a profile's table instead of by code."""

from functools import partial
from typing import Any
from urllib.parse import parse_qsl, unquote

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.core.pointer import candidates_in, leaves, lookup, pick
from ratatoskr.dialects.base import Dialect, History
from ratatoskr.dialects.elements import Element, ParsedRequest, section
from ratatoskr.dialects.profiles.schema import TurnRoute
from ratatoskr.dialects.profiles.selecting import Selection
from ratatoskr.dialects.profiles.table_reader import Rulebook, TableReader, event_name, is_among
from ratatoskr.dialects.profiles.table_rules import Table
from ratatoskr.dialects.profiles.table_speaker import TableSpeaker
from ratatoskr.dialects.replies import user_message
from ratatoskr.dialects.requests import role_of, stream_flag, text_element, user_text
from ratatoskr.dialects.tokens import tokens_beside_cache, tokens_in


def table_dialect(name: str, table: Table, turn: TurnRoute | None) -> Dialect:
    marks = [Selection("detect", rule) for rule in table.of("detect")]
    return Dialect(
        name,
        partial(_is_marked, table, marks) if marks else partial(_looks_like, table),
        partial(TableReader, Rulebook(table)),
        _RequestReader(turn) if turn else lambda path, body: None,
        (lambda request: TableSpeaker(table)) if turn else None,
        History(user_message),
        has_json_arguments=False,
        takes_forms=bool(turn and turn.form),
        tokens=tokens_beside_cache if table.input_excludes_cache else tokens_in,
    )


def _is_marked(table: Table, marks: list[Selection[Any]], name: str, value: JsonObject) -> bool:
    name = event_name(table, name, value)
    return any(is_among(name, mark.rule.event) and mark(value) for mark in marks)


def _looks_like(table: Table, name: str, value: JsonObject) -> bool:
    """Whether an event is a known phase, or has a rule's name and main field. Errors and ends prove nothing."""
    if not name and (events := pick(value, table.folded_at, list)):
        return any(_looks_like(table, "", as_object(event)) for event in events[:8])
    for phase in table.of("phase"):
        if event_name(table, name, value) in candidates_in(phase.event):
            return any(pick(value, phase.name, str) in candidates_in(group) for group in phase.order)
    return any(
        name in candidates_in(rule.event) and pick(value, getattr(rule, rule.needs), str) is not None
        for key in ("thinking", "text", "tool_start", "tool_arguments")
        for rule in table.of(key)
    )


class _RequestReader:
    """Finds the prompt and the session in a request, where the profile's own turn would put them."""

    def __init__(self, turn: TurnRoute) -> None:
        self._turn = turn
        self._template = turn.form or turn.body or dict(parse_qsl(turn.target.partition("?")[2]))

    def __call__(self, path: str, body: JsonObject) -> ParsedRequest | None:
        if not (matched := self._turn.serves(path)):
            return None
        for pointer, text in leaves(self._template):
            found, rest = lookup(body, pointer), _without(body, pointer)
            if text == "{messages}" and isinstance(found, list):
                return ParsedRequest([section(pointer, found, _message)], rest, stream_flag(body))
            if "{prompt}" in as_text(text) and isinstance(found, str | list):
                before, _, after = text.partition("{prompt}")
                prompt = found.removeprefix(before).removesuffix(after) if isinstance(found, str) else found
                session = self._session(path, matched.groupdict(), body)
                return ParsedRequest(
                    [section(pointer, prompt, user_text)], rest, stream_flag(body), "kept", session=session
                )
        return None

    def _session(self, path: str, in_path: dict[str, str], body: JsonObject) -> str:
        """The session's id or, where the profile has no {session}, all else that it fills in."""
        texts = {at: text for at, text in leaves(self._template) if "{" in as_text(text) and "{prompt}" not in text}
        ids = [lookup(body, at) for at, text in texts.items() if text == "{session}"]
        if ids or "{session}" in self._turn.path:
            return unquote(in_path.get("session", "")) or next((jsontext.display(one) for one in ids if one), "")
        return " ".join([path, *(jsontext.display(lookup(body, at)) for at in texts)])


def _without(body: JsonObject, pointer: str) -> JsonObject:
    """The parameters: all but the field that holds the prompt."""
    return {key: value for key, value in body.items() if not f"{pointer}/".startswith(f"/{key}/")}


def _message(value: Json) -> list[Element]:
    message = as_object(value)
    return [text_element("/content", role_of(message.get("role")), jsontext.display(message.get("content", "")))]
