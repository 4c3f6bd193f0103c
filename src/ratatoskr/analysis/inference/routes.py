"""Infer a profile's routes from what later requests echo of earlier replies."""

import re
from collections.abc import Callable, Collection, Iterator
from functools import cache

from ratatoskr.analysis.inference.evidence import (
    Guess,
    Occurrence,
    SeenEvent,
    conditions_to_tell_apart,
    field_meaning,
    grouped,
    is_prose,
    last_key,
    looks_generated,
    means,
    occurrences_in,
)
from ratatoskr.analysis.inference.traffic import SeenExchange, mask_in, route_of, values_sent
from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object
from ratatoskr.core.pointer import leaves, lookup, put
from ratatoskr.dialects.channels import (
    CHANNEL_WORDS,
)
from ratatoskr.dialects.profiles.schema import FIXED_ROLES, HEADER_PREFIX
from ratatoskr.dialects.profiles.templates import names_in

_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_PANES = tuple(CHANNEL_WORDS)
_MOST_CHANNELS = 8


def turns_in(exchanges: list[SeenExchange]) -> list[SeenExchange]:
    """Pick the exchanges at the route that most looks like a chat's: one that is sent prose and streams."""
    replied = [one for one in exchanges if (one.events or one.document) and not one.is_resume]

    def rank(same: list[SeenExchange]) -> tuple[bool, ...] | tuple[bool, bool, int]:
        is_asked = any(one.method != "GET" or prompt_in(one) for one in same)
        return is_asked and any(one.events for one in same), any(map(prompt_in, same)), sum(len(o.events) for o in same)

    return max(grouped(replied or exchanges, _route_pattern), key=rank, default=[])


def prompt_in(turn: SeenExchange) -> tuple[str, str] | None:
    """Find the pointer and text of what the user typed. Of the strings that score best, the last is taken."""
    found = [
        (_prompt_score(pointer, text), order, pointer, text)
        for order, (pointer, text) in enumerate(leaves(turn.query if turn.body is None else turn.body))
        if text and isinstance(text, str) and not MASK.search(text) and not means(last_key(pointer), "tag")
    ]
    if not found:
        return None
    score, _, pointer, text = max(found)
    return (pointer, text) if score > 0 or turn.body is not None else None


def _prompt_score(pointer: str, text: str) -> float:
    signs = [
        (1, is_prose(text)),
        (1.5, means(last_key(pointer), "prompt")),
        (-2, means(pointer, "system instruction tool")),
    ]
    return sum(weight for weight, holds in signs if holds)


def _ids_in_reply(exchange: SeenExchange) -> dict[str, str]:
    """Map each value in a reply that may be an id to the place where it first stands."""
    bodies = [exchange.document, *(data for _, data in exchange.events)]
    found = [(at, str(leaf)) for body in bodies for at, leaf in leaves(body) if type(leaf) in (str, int)]
    found += [
        (HEADER_PREFIX + name, text)
        for name, text in (exchange.stream.response.headers if exchange.stream.response else [])
    ]
    return {
        value: at for at, value in reversed(found) if looks_generated(value) or means(at, "id") or means(at, "session")
    }


def _route_pattern(exchange: SeenExchange) -> tuple[str, ...]:
    steps = exchange.path.split("/")
    return exchange.method, exchange.host, *("*" if re.search(r"\d", step) else step for step in steps)


class RouteFinder:
    """Gives each recorded request a role, such as turn or cancel. `answers` are the texts of the turns' replies."""

    def __init__(self, exchanges: list[SeenExchange], turns: list[SeenExchange], answers: list[str]) -> None:
        self._turns, self._answers = turns, answers
        self._others = [one for one in exchanges if one not in turns and one.host == turns[0].host]
        self._prompts = [found[1] for found in map(prompt_in, turns) if found]
        self._names: dict[str, str] = {}  # the placeholder for each value
        self._kept: JsonObject = {}  # from a turn's reply
        self._found: list[tuple[Guess, SeenExchange]] = []
        self._turn_extras: JsonObject = {}
        self._session_caveat = ""
        self._sent = cache(lambda exchange: {value for _, value in values_sent(exchange)})
        self._ids_in_reply = cache(_ids_in_reply)

    def guesses(self) -> list[tuple[Guess, str | None]]:
        """Return each route, with the mask of the credential that it was sent with."""
        opening = self._find_session()
        if opening:
            opener, place = opening
            self._find_choices([opener, self._turns[0]])
            self._add("session", opener, {"keep": {"session": place}}, "a turn sends back the id that it gives")
        else:
            self._find_choices([self._turns[0]])
        turn = self._add_turn()
        self._add_follow_ups()
        self._add_readers()
        if self._kept:
            turn.fields["keep"] = self._kept
        return [(guess, mask_in(exchange)) for guess, exchange in self._found]

    def _add(self, key: str, exchange: SeenExchange, more: JsonObject, seen: str = "", caveat: str = "") -> Guess:
        guess = Guess(key, route_of(exchange, self._names) | more, seen, caveat)
        self._found.append((guess, exchange))
        self._others = [one for one in self._others if _route_pattern(one) != _route_pattern(exchange)]
        return guess

    def _source_of(
        self, value: str, sources: list[SeenExchange], before: SeenExchange
    ) -> tuple[SeenExchange, str] | None:
        """Find the earlier reply that first gave `value`, and its place there. A value that was sent first has none."""
        for source in (one for one in sources if one.stream.position < before.stream.position):
            if value in self._sent(source):
                return None
            if place := self._ids_in_reply(source).get(value):
                return source, place
        return None

    def _find_session(self) -> tuple[SeenExchange, str] | None:
        """Find the session's id. If a request opened the session, return it and where its reply has the id."""
        sources = sorted(
            [*(one for one in self._others if one.method == "POST"), *self._turns], key=lambda one: one.stream.position
        )
        sources = [one for one in sources if not isinstance(one.document, list)]
        for turn in self._turns:
            for name, value in sorted(values_sent(turn), key=lambda pair: not means(pair[0], "session")):
                is_id = (looks_generated(value) or means(name, "id") or name[:1] != "/") and value not in self._answers
                if is_id and (given := self._source_of(value, sources, turn)):
                    self._name_all(name, "session")
                    if given[0] not in self._turns:
                        return given
                    self._kept["session"] = given[1]
                    return None
        self._find_client_made_session()
        return None

    def _find_client_made_session(self) -> None:
        for name, value in values_sent(self._turns[0]):
            is_id = re.search(r"\d", value) and not re.fullmatch(r"v\d+", value)
            if is_id and means(last_key(name) or name, "session"):
                self._name_all(name, "session")
                self._turn_extras = {"makes_session": True}
                self._session_caveat = (
                    "no reply gave the session's id, so it is made up; if the server must, add [session]"
                )
                return

    def _name_all(self, name: str, placeholder: str) -> None:
        self._names |= {value: placeholder for one in self._turns for at, value in values_sent(one) if at == name}

    def _find_choices(self, users: list[SeenExchange]) -> None:
        sent = {value for one in users for _, value in values_sent(one)} - self._names.keys() - {*self._prompts}
        for listing in (one for one in self._others if one.stream.position < users[-1].stream.position):
            for occurrence in occurrences_in(SeenEvent(0, 0, "", listing.document)):
                items, star, inner = occurrence.pointer.partition("/*")
                is_id = not inner or means(inner, "id") or means(inner, "label")
                if (
                    star
                    and is_id
                    and inner.count("/") < 2
                    and isinstance(occurrence.value, str)
                    and occurrence.value in sent
                ):
                    label = field_meaning("label", as_list(lookup(listing.document, items))[:1], str)
                    fields = {"items": items, "id": inner} | ({"label": label} if label else {})
                    self._add("choices", listing, fields, "a later request sends back one of its items")
                    self._names[occurrence.value] = "choice"
                    return

    def _sends_session(self, turn: SeenExchange) -> bool:
        return any(self._names.get(value) == "session" for value in dict(values_sent(turn)).values())

    def _add_turn(self) -> Guess:
        turn = next(filter(self._sends_session, reversed(self._turns)), self._turns[-1])
        pointer, prompt = prompt_in(turn) or ("", "")
        fresh = {value: "uuid" for _, value in values_sent(turn) if _UUID.fullmatch(value) and self._is_fresh(value)}
        self._names = fresh | self._names
        self._names[prompt] = "prompt"
        guess = self._add("turn", turn, self._turn_extras, caveat=self._session_caveat)
        del self._names[prompt]
        self._names = {value: name for value, name in self._names.items() if name != "uuid"}
        if in_list := re.fullmatch(r"(.*?)/\d+(/.*)?", pointer):
            self._fit_history(guess, in_list[1])
        if len(set(self._prompts)) < 2 and not means(last_key(pointer), "prompt"):
            guess.caveat = guess.caveat or f"{pointer} is taken for the prompt"
        return guess

    def _is_fresh(self, value: str) -> bool:
        """Whether an id was made for one request alone."""
        users = [one for one in self._turns if value in self._sent(one)]
        return len(users) == 1 and not any(means(at, "choice") for at, sent in values_sent(users[0]) if sent == value)

    def _fit_history(self, guess: Guess, pointer: str) -> None:
        """The prompt is in a list, which may hold the conversation so far."""
        holder = {"body": guess.fields.get("body")}
        messages = as_list(lookup(holder, f"/body{pointer}"))
        is_plain = all(
            as_object(one).keys() >= {"role"} and isinstance(one.get("content", ""), str) for one in messages
        )
        is_plain = is_plain and any("content" in one for one in messages)
        if is_plain and (len(messages) > 1 or "session" not in self._names.values()):
            put(holder, f"/body{pointer}", "{messages}")
            if any(one["role"] == "system" for one in messages):
                guess.caveat = "the recorded system message is not sent"
        elif len(messages) > 1:
            put(holder, f"/body{pointer}", [one for one in messages if "prompt" in names_in(one)][-1:])
            guess.caveat = "the client resent earlier messages, which this profile does not"
        guess.fields["body"] = holder["body"]

    def _add_follow_ups(self) -> None:
        names = {name for turn in self._turns for name, _ in turn.events}
        if cancel := self._first(is_cancel):
            self._keep_from_turn(cancel)
            self._add("cancel", cancel, {})
        resumes = (one for one in self._others if one.is_resume and names.issuperset(n for n, _ in one.events[:1]))
        if resume := next(resumes, None):
            self._keep_from_turn(resume)
            self._add("resume", resume, {})

    def _keep_from_turn(self, exchange: SeenExchange) -> None:
        for _, value in values_sent(exchange):
            if value not in self._names and (given := self._source_of(value, self._turns, exchange)):
                self._names[value], self._kept["run"] = "run", given[1]

    def _first(self, test: Callable[[SeenExchange], object]) -> SeenExchange | None:
        return next(filter(test, self._others), None)

    def _add_readers(self) -> None:
        """Add the history and the side channels. Only a GET is safe to repeat."""
        self._others = [one for one in self._others if one.method == "GET" and (one.events or one.document is not None)]
        for stored in reversed(self._others):
            if rules := history_rules(stored.document, self._prompts, self._answers):
                self._add("history", stored, rules, "it holds a prompt and its answer")
                break
        for _ in range(_MOST_CHANNELS):
            if not (one := self._first(lambda one: not one.path.endswith("openapi.json"))):
                return
            role = next(
                name for name in _channel_names(one) if all(f"channels.{name}" != g.key for g, _ in self._found)
            )
            self._add(f"channels.{role}", one, {"refresh": "stream" if one.events else "turn"})


def is_cancel(exchange: SeenExchange) -> bool:
    return exchange.method in ("POST", "DELETE") and means(exchange.path.rpartition("/")[2], "cancel")


def _channel_names(exchange: SeenExchange) -> Iterator[str]:
    yield from (pane for pane in _PANES if means(exchange.path, pane))
    steps = re.findall(r"[A-Za-z]+", re.sub(r"[^/]*\d[^/]*", "", exchange.path)) or ["channel"]
    name = steps[-1].lower()
    if name not in (*FIXED_ROLES, "log"):
        yield name
    yield from (f"{name}{number}" for number in range(2, _MOST_CHANNELS + 2))


def history_rules(reply: Json, prompts: Collection[str], answers: Collection[str]) -> JsonObject:
    """Infer the rules of `[history]` from a reply with a known conversation. A list in it must hold both sides."""
    occurrences = [occurrence for occurrence in occurrences_in(SeenEvent(0, 0, "", reply)) if "*" in occurrence.pointer]
    strings = [occurrence for occurrence in occurrences if occurrence.value and isinstance(occurrence.value, str)]
    user, assistant = (
        _shallowest([occurrence for occurrence in strings if occurrence.value in said]) for said in (prompts, answers)
    )
    if not user or not assistant:
        return {}
    rules = {}
    for role, ours, theirs in (("user", user, assistant), ("assistant", assistant, user)):
        others = theirs if theirs[0].pointer == ours[0].pointer else []
        rules[role] = {"text": ours[0].pointer} | conditions_to_tell_apart(ours, others)
    return rules


def _shallowest(occurrences: list[Occurrence]) -> list[Occurrence]:
    pointer = min(
        (occurrence.pointer for occurrence in occurrences), key=lambda pointer: pointer.count("/"), default=""
    )
    return [occurrence for occurrence in occurrences if occurrence.pointer == pointer]
