"""What a script's TOML may hold. A mistake in one is reported with its file, key and reason."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.settings import Mistake, hint, parse_toml, typed
from ratatoskr.core.textfile import read_text
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Fact
from ratatoskr.dialects.profiles.loading import load_profile
from ratatoskr.dialects.profiles.registry import dialect_named, dialect_of, dialects, profile_names
from ratatoskr.dialects.profiles.schema import Profile

Seconds = Annotated[float, Meta(ge=0)]


class ScriptedUsage(Struct, forbid_unknown_fields=True):
    input: int | None = None
    output: int | None = None


class Step(Struct, kw_only=True, forbid_unknown_fields=True):
    text: str | list[str] | None = None
    thinking: str | list[str] | None = None
    phase: str | None = None
    tool: str | None = None
    arguments: Any = None
    result: Any = None
    failed: bool | None = None
    usage: ScriptedUsage | None = None
    finish: str | None = None
    error: str | None = None
    cancelled: Literal[True] | None = None
    data: Any = None
    event: str | None = None
    id: str | None = None
    raw: str | None = None
    wait: Seconds | None = None
    hold: Literal[True] | None = None
    cut: Literal[True] | None = None
    close: Literal[True] | None = None

    @property
    def keys(self) -> list[str]:
        return [key for key in self.__struct_fields__ if getattr(self, key) is not None]

    @property
    def is_spoken(self) -> bool:
        """Whether it needs a dialect to put it into events."""
        return any(key in _SPOKEN for key in self.keys)


_SPOKEN = ("text", "thinking", "phase", "tool", "result", "usage", "finish", "error", "cancelled")
_ACTIONS = (*_SPOKEN, "data", "raw", "wait", "hold", "cut", "close")
_COMPANIONS = {"tool": ("arguments", "id", "result", "failed"), "result": ("id", "failed"), "data": ("event", "id")}
_ROUTE = re.compile(r"[A-Z]+ +/[^\s#]*")


class Answer(Struct, kw_only=True, forbid_unknown_fields=True):
    """A [[turn]] or a [[reply]]."""

    channel: str = ""
    route: str = ""
    when: str = ""
    repeat: bool = False
    status: Annotated[int, Meta(ge=200, le=599)] = 200
    headers: dict[str, str] = {}
    pace: Seconds | None = None
    json: Any = None
    body: str | None = None
    steps: list[Step] | None = None


class _Document(Struct, kw_only=True, forbid_unknown_fields=True):
    version: Literal[1] = 1
    profile: str = ""
    dialect: str = ""
    pace: Seconds = 0
    turn: list[Any] = []
    reply: list[Any] = []


class Script(Struct, frozen=True):
    name: str
    profile: Profile | None
    dialect: Dialect | None
    answers: dict[str, Answer]  # by key, as in turn[0]
    watch: Callable[[ParsedRequest | Fact], None] = lambda said: None  # told of each turn's request, then of its facts


def load_script(path: Path) -> Script:
    return parse_script(read_text(path), str(path), path.parent)


def parse_script(source: str, name: str = "script", folder: Path = Path()) -> Script:
    """A profile's path is taken from `folder`."""
    try:
        document = typed(parse_toml(source, name), _Document)
        profile = _profile(document, folder)
        script = Script(name, profile, dialect_of(profile) if profile else None, {})
        for table, values in (("turn", document.turn), ("reply", document.reply)):
            for index, value in enumerate(values):
                answer = _answer(value, f"{table}[{index}]", script)
                script.answers[f"{table}[{index}]"] = replace(
                    answer, pace=document.pace if answer.pace is None else answer.pace
                )
    except Mistake as mistake:
        raise RatatoskrError(f"{name}: {mistake}") from None
    return script


def _profile(document: _Document, folder: Path) -> Profile | None:
    if document.profile and document.dialect:
        raise Mistake("dialect", "give a dialect or a profile, not both")
    if document.dialect and not ((dialect := dialect_named(document.dialect)) and dialect.speaker):
        spoken = [dialect.name for dialect in dialects() if dialect.speaker]
        raise Mistake("dialect", f"a script cannot speak {document.dialect}{hint(document.dialect, spoken)}")
    if not (name := document.profile or document.dialect):
        return None
    try:
        return load_profile(name if name in profile_names() else str(folder / Path(name).expanduser()))
    except RatatoskrError as error:
        raise Mistake("profile", str(error)) from None


def _answer(value: Any, key: str, script: Script) -> Answer:
    for index, step in enumerate(jsontext.as_list(jsontext.as_object(value).get("steps"))):
        _check_step(typed(step, Step, f"{key}.steps[{index}]"), f"{key}.steps[{index}]", script)
    answer = typed(value, Answer, key)
    if key.startswith("turn"):
        if answer.channel:
            raise Mistake(f"{key}.channel", "belongs in a [[reply]]")
        answer.channel = "turn"
    _check_route(answer, key, script.profile)
    if sum(body is not None for body in (answer.json, answer.body, answer.steps)) > 1:
        raise Mistake(key, "give only one of json, body and steps")
    _check_json(answer.json, f"{key}.json")
    try:
        re.compile(answer.when)
    except re.error as error:
        raise Mistake(f"{key}.when", f"not a regular expression: {error}") from None
    called = False
    for index, step in enumerate(answer.steps or ()):
        called |= step.tool is not None
        if step.result is not None and not called and not step.id:
            raise Mistake(f"{key}.steps[{index}].result", "needs an id, or a tool step before it")
    return answer


def _check_route(answer: Answer, key: str, profile: Profile | None) -> None:
    if answer.route:
        if not _ROUTE.fullmatch(answer.route):
            raise Mistake(f"{key}.route", f'expected a method and a path, as in "GET /health"; found "{answer.route}"')
    elif not answer.channel:
        raise Mistake(key, "needs a route, or a channel of the profile")
    elif profile is None:
        raise Mistake(key, 'needs a route, or at the top of the script a line such as dialect = "openai-chat"')
    elif answer.channel not in (roles := profile.routes()):
        raise Mistake(f"{key}.channel", f"the profile has no route for {answer.channel}{hint(answer.channel, roles)}")


def _check_step(step: Step, key: str, script: Script) -> None:
    action = next((action for action in _ACTIONS if action in step.keys), None)
    if action is None:
        raise Mistake(key, f"a step needs one of {', '.join(_ACTIONS)}")
    for other in step.keys:
        if other not in (action, *_COMPANIONS.get(action, ())):
            raise Mistake(f"{key}.{other}", f"does not go with {action}; give each a step of its own")
        if other in ("arguments", "result", "data"):
            _check_json(getattr(step, other), f"{key}.{other}")
        if other in ("event", "id") and re.search("[\r\n]", getattr(step, other)):
            raise Mistake(f"{key}.{other}", "must be one line; a raw step sends anything")
    if step.is_spoken and not (script.dialect and script.dialect.speaker):
        raise Mistake(f"{key}.{action}", 'needs a dialect that scripts can speak, such as dialect = "openai-chat"')


def _check_json(value: Any, key: str) -> None:
    try:
        jsontext.dumps(value)
    except (TypeError, ValueError):
        raise Mistake(key, "JSON cannot hold a date, a time, inf or nan; put it in quotes") from None
