"""Read from a chat's recording what a new chat needs in order to go on where that one ended.

A recording may be a stranger's. So only the conversation is taken from it, and never the server or the profile.
"""

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.core.records import Headers, Note
from ratatoskr.dialects.profiles.registry import dialect_of
from ratatoskr.dialects.profiles.schema import Profile
from ratatoskr.timeline.sent_back import reply_messages
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn


class EarlierChat(Struct, frozen=True, kw_only=True):
    choice: str | None  # the persona or model
    session: str | None
    messages: list[Json]  # in the API's own shapes, if it is sent the history with each turn
    shown: list[JsonObject]  # the `role` and `text` of each message, for the transcript
    # A profile may keep a value from each reply for the next request, such as a thread's id.
    last_headers: Headers
    last_reply: list[Json]


def earlier_chat(timeline: Timeline, profile: Profile) -> EarlierChat:
    """Take the recording's last session, since a new session forgets the ones before it."""
    name, last = timeline.reader.name, timeline.last
    notes = [(position, note) for position, note in timeline.notes if isinstance(note, Note)]
    if timeline.reader.header.origin in ("proxy", "import") or not timeline.reader.header.profile:
        raise RatatoskrError(f"{name} is not a chat; --continue takes a recording made by `live` or `record --say`")
    start = max((position for position, note in notes if (note.kind, note.text) == ("session", "")), default=0)
    turns = [turn for turn in timeline.turns if turn.position >= start]
    answered = [turn for turn in turns if turn.standing()]
    if not answered:
        raise RatatoskrError(
            f"{name} has no answered turn in its last session, so there is nothing to continue; "
            "leave out --continue to start a new chat"
        )
    latest = answered[-1]
    if latest.dialect_at(last).name != dialect_of(profile).name:
        recorded = latest.dialect_at(last).name
        raise RatatoskrError(
            f"the chat in {name} speaks {recorded}, but the profile {profile.name} does not; "
            "pass the --profile that the chat was made with"
        )

    def noted(kind: str) -> str | None:
        return next((note.text for _, note in reversed(notes) if note.kind == kind), None) or None

    shown_before = [note.data for position, note in notes if note.kind == "earlier" and position >= start]
    shown = [jsontext.as_object(message) for messages in shown_before for message in jsontext.as_list(messages)]
    for view in (turn.view(last) for turn in answered):
        shown += [{"role": "user", "text": view.prompt or ""}, {"role": "assistant", "text": view.text}]
    response = latest.first_stream.response
    return EarlierChat(
        choice=noted("choice"),
        session=noted("session"),
        messages=_history_after(timeline, latest) if profile.turn and "messages" in profile.turn.placeholders else [],
        shown=shown,
        last_headers=response.headers if response else [],
        last_reply=_reply_of(timeline, latest),
    )


def _history_after(timeline: Timeline, turn: Turn) -> list[Json]:
    sent = turn.request.parsed.history_section
    if sent is None:
        raise RatatoskrError(
            f"the request of turn {turn.number} cannot be read, so the chat's history is unknown; "
            "leave out --continue to start a new chat"
        )
    return [*sent.values, *reply_messages(timeline, turn, timeline.last)]


def _reply_of(timeline: Timeline, turn: Turn) -> list[Json]:
    items = (timeline.entry(position).item for position in turn.events or filter(None, [turn.document]))
    return [jsontext.loads_or(item.data) for item in items if item]
