"""Infer a profile's routes from what later requests echo of earlier replies."""

import re
from collections.abc import Callable, Iterator
from functools import cache

from ratatoskr.analysis.inference.evidence import Guess, SeenEvent, grouped, spots_in
from ratatoskr.analysis.inference.history import history_rules
from ratatoskr.analysis.inference.likeness import field_meaning, is_made_up, is_prose, last_key, means
from ratatoskr.analysis.inference.templating import mask_in, route_of, values_sent
from ratatoskr.analysis.inference.traffic import SeenExchange
from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.jsontext import JsonObject, as_list, as_object
from ratatoskr.core.pointer import leaves, lookup, put
from ratatoskr.dialects.profiles.schema import FIXED_ROLES, HEADER_PREFIX
from ratatoskr.dialects.profiles.templates import names_in

_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_PANES = ("admin", "affect", "bifrost", "tools", "persona")
_MOST_CHANNELS = 8


def turns_in(exchanges: list[SeenExchange]) -> list[SeenExchange]:
    """The exchanges at the route that most looks like a chat's: one that is sent prose and streams."""
    replied = [one for one in exchanges if (one.events or one.document) and not one.is_resume]

    def likeness(same: list[SeenExchange]) -> tuple[bool, ...] | tuple[bool, bool, int]:
        is_asked = any(one.method != "GET" or prompt_in(one) for one in same)
        return is_asked and any(one.events for one in same), any(map(prompt_in, same)), sum(len(o.events) for o in same)

    return max(grouped(replied or exchanges, _shape), key=likeness, default=[])


def prompt_in(turn: SeenExchange) -> tuple[str, str] | None:
    """The pointer and text of what the user typed: the last string that is both prose and named so, or else either."""
    found = [
        (
            is_prose(text) + 1.5 * means(last_key(pointer), "prompt") - 2 * means(pointer, "system instruction tool"),
            n,
            pointer,
            text,
        )
        for n, (pointer, text) in enumerate(leaves(turn.query if turn.body is None else turn.body))
        if text and isinstance(text, str) and not MASK.search(text) and not means(last_key(pointer), "tag")
    ]
    best = max(found, default=None)
    return (best[2], best[3]) if best and (best[0] > 0 or turn.body is not None) else None


def _ids_in_reply(exchange: SeenExchange) -> dict[str, str]:
    """Where each value that may be an id first stands."""
    bodies = [exchange.document, *(data for _, data in exchange.events)]
    found = [(at, str(leaf)) for body in bodies for at, leaf in leaves(body) if type(leaf) in (str, int)]
    found += [
        (HEADER_PREFIX + name, text)
        for name, text in (exchange.stream.response.headers if exchange.stream.response else [])
    ]
    return {value: at for at, value in reversed(found) if is_made_up(value) or means(at, "id") or means(at, "session")}


def _shape(exchange: SeenExchange) -> tuple[str, ...]:
    steps = exchange.path.split("/")
    return exchange.method, exchange.host, *("*" if re.search(r"\d", step) else step for step in steps)


class RouteFinder:
    """`answers` are the texts of the turns' replies."""

    def __init__(self, exchanges: list[SeenExchange], turns: list[SeenExchange], answers: list[str]) -> None:
        self._turns, self._answers = turns, answers
        self._others = [one for one in exchanges if one not in turns and one.host == turns[0].host]
        self._prompts = [found[1] for found in map(prompt_in, turns) if found]
        self._names: dict[str, str] = {}  # the placeholder for each value
        self._kept: JsonObject = {}  # from a turn's reply
        self._found: list[tuple[Guess, SeenExchange]] = []
        self._turn_extras: JsonObject = {}
        self._session_doubt = ""
        self._sent = cache(lambda exchange: {value for _, value in values_sent(exchange)})
        self._ids_given = cache(_ids_in_reply)

    def guesses(self) -> list[tuple[Guess, str | None]]:
        """Each route, with the mask of the credential that it was sent with."""
        opening = self._find_session()
        self._find_choices([one for one in (opening and opening[0], self._turns[0]) if one])
        if opening:
            self._add(
                "session", opening[0], {"keep": {"session": opening[1]}}, "a turn sends back the id that it gives"
            )
        self._add_turn()
        self._add_follow_ups()
        self._add_readers()
        next(guess for guess, _ in self._found if guess.key == "turn").fields |= (
            {"keep": self._kept} if self._kept else {}
        )
        return [(guess, mask_in(exchange)) for guess, exchange in self._found]

    def _add(self, key: str, exchange: SeenExchange, more: JsonObject, seen: str = "", doubt: str = "") -> Guess:
        guess = Guess(key, route_of(exchange, self._names) | more, seen, doubt)
        self._found.append((guess, exchange))
        self._others = [one for one in self._others if _shape(one) != _shape(exchange)]
        return guess

    def _given(self, value: str, givers: list[SeenExchange], before: SeenExchange) -> tuple[SeenExchange, str] | None:
        """The first earlier reply that made `value` up, and where it holds it."""
        for giver in (one for one in givers if one.stream.position < before.stream.position):
            if value in self._sent(giver):
                return None
            if place := self._ids_given(giver).get(value):
                return giver, place
        return None

    def _find_session(self) -> tuple[SeenExchange, str] | None:
        """Names the session's id. Returns the request that opened it and where its reply has the id, if one did."""
        givers = sorted(
            [*(one for one in self._others if one.method == "POST"), *self._turns], key=lambda one: one.stream.position
        )
        givers = [one for one in givers if not isinstance(one.document, list)]
        for turn in self._turns:
            for name, value in sorted(values_sent(turn), key=lambda pair: not means(pair[0], "session")):
                is_id = (is_made_up(value) or means(name, "id") or name[:1] != "/") and value not in self._answers
                if is_id and (given := self._given(value, givers, turn)):
                    self._name_all(name, "session")
                    if given[0] not in self._turns:
                        return given
                    self._kept["session"] = given[1]
                    return None
        for name, value in values_sent(self._turns[0]):
            if (
                means(last_key(name) or name, "session")
                and re.search(r"\d", value)
                and not re.fullmatch(r"v\d+", value)
            ):
                self._name_all(name, "session")
                self._turn_extras = {"makes_session": True}
                self._session_doubt = (
                    "no reply gave the session's id, so it is made up; if the server must, add [session]"
                )
                break
        return None

    def _name_all(self, name: str, placeholder: str) -> None:
        self._names |= {value: placeholder for one in self._turns for at, value in values_sent(one) if at == name}

    def _find_choices(self, users: list[SeenExchange]) -> None:
        sent = {value for one in users for _, value in values_sent(one)} - self._names.keys() - {*self._prompts}
        for listing in (one for one in self._others if one.stream.position < users[-1].stream.position):
            for spot in spots_in(SeenEvent(0, 0, "", listing.document)):
                items, star, inner = spot.pointer.partition("/*")
                is_id = not inner or means(inner, "id") or means(inner, "label")
                if star and is_id and inner.count("/") < 2 and isinstance(spot.value, str) and spot.value in sent:
                    label = field_meaning("label", as_list(lookup(listing.document, items))[:1], str)
                    fields = {"items": items, "id": inner} | ({"label": label} if label else {})
                    self._add("choices", listing, fields, "a later request sends back one of its items")
                    self._names[spot.value] = "choice"
                    return

    def _add_turn(self) -> None:
        turn = next(
            (
                one
                for one in reversed(self._turns)
                if "session" in map(self._names.get, dict(values_sent(one)).values())
            ),
            self._turns[-1],
        )
        pointer, prompt = prompt_in(turn) or ("", "")
        fresh = {value: "uuid" for _, value in values_sent(turn) if _UUID.fullmatch(value) and self._is_fresh(value)}
        self._names = fresh | self._names
        self._names[prompt] = "prompt"
        guess = self._add("turn", turn, self._turn_extras, doubt=self._session_doubt)
        del self._names[prompt]
        self._names = {value: name for value, name in self._names.items() if name != "uuid"}
        if in_list := re.fullmatch(r"(.*?)/\d+(/.*)?", pointer):
            self._fit_history(guess, in_list[1])
        if len(set(self._prompts)) < 2 and not means(last_key(pointer), "prompt"):
            guess.doubt = guess.doubt or f"{pointer} is taken for the prompt"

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
                guess.doubt = "the recorded system message is not sent"
        elif len(messages) > 1:
            put(holder, f"/body{pointer}", [one for one in messages if "prompt" in names_in(one)][-1:])
            guess.doubt = "the client resent earlier messages, which this profile does not"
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
            if value not in self._names and (given := self._given(value, self._turns, exchange)):
                self._names[value], self._kept["run"] = "run", given[1]

    def _first(self, test: Callable[[SeenExchange], object]) -> SeenExchange | None:
        return next(filter(test, self._others), None)

    def _add_readers(self) -> None:
        """The history and the side channels. Only a GET is safe to repeat."""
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
    yield from [name] if name not in (*FIXED_ROLES, "log") else []
    yield from (f"{name}{number}" for number in range(2, _MOST_CHANNELS + 2))
