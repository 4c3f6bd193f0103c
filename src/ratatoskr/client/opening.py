"""What comes before a turn: the list of models or personas, a session, and a reopened session's history."""

import uuid

from ratatoskr.client.requester import CallFailed, Requester
from ratatoskr.core import jsontext, units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import candidates_in, pick, pick_text
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.profiles.schema import Choices, Profile, messages_in
from ratatoskr.dialects.profiles.templates import Unfilled

_CHOICES_SECONDS = 10.0


def session_has_choice(profile: Profile) -> bool:
    """Whether a session is tied to one model or persona. If it is, another choice needs another session."""
    return bool(profile.session and "choice" in profile.session.placeholders)


async def list_choices(requester: Requester) -> None:
    """Record the list, and take its first if a choice is needed."""
    server, values = requester.server, requester.values
    if (route := server.profile.choices) is None:
        return
    try:
        replies = await requester.call("choices", route, _CHOICES_SECONDS)
    except (CallFailed, Unfilled) as error:
        requester.note("channel", str(error), "info" if "choice" in values else "warning", channel="choices")
        return
    choices, values = choices_in(route, replies), requester.values
    requester.note("choices", "", data=choices)
    would_misname = "session" in values and session_has_choice(server.profile)
    if not choices:
        requester.note("channel", f"{route.route} lists nothing to choose from", "warning", channel="choices")
    elif "choice" not in values and (not would_misname or "choice" in server.turn.placeholders):
        values["choice"] = choices[0]["id"]
        requester.note("choice", choices[0]["id"])


def choices_in(route: Choices, replies: list[Json]) -> list[dict[str, str]]:
    listed: list[Json] = next((found for reply in replies if (found := pick(reply, route.items, list))), [])
    choices = []
    for entry in listed:
        name = entry if isinstance(entry, str) else pick_text(entry, route.id)
        if name := name.removeprefix(route.strip_prefix):
            choices.append({"id": name, "label": pick_text(entry, route.label) or name})
    return choices


async def open_session(requester: Requester) -> None:
    if requester.server.turn.makes_session:
        requester.values["session"] = str(uuid.uuid4())
        requester.note("session", requester.values["session"])
    elif route := requester.server.profile.session:
        replies = await requester.call("session", route)
        if "session" not in requester.values:
            where, seen = (
                ", ".join(candidates_in(route.keep["session"])),
                jsontext.display(replies[-1] if replies else ""),
            )
            raise RatatoskrError(f"session.keep.session ({where}) finds no id in the reply {safe_line(seen, 120)}")


async def load_history(requester: Requester) -> None:
    if (route := requester.server.profile.history) is None:
        requester.note("history", "the profile has no [history] route, so the session's earlier turns are not shown")
        return
    try:
        replies = await requester.call("history", route)
    except (CallFailed, Unfilled) as error:
        requester.note("history", f"the session's earlier turns could not be loaded: {error}", "warning")
        return
    messages = [message for reply in replies for message in messages_in(route, reply)]
    count = units.counted(len(messages), "earlier message")
    requester.note("earlier", f"{count} in this session", data=messages, channel="history")
