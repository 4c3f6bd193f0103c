"""The exact bytes in a recording, for `cat`."""

from collections.abc import Iterator

from ratatoskr.core import units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import TURN, Chunk, Gap, Note, Request, RequestChunk, Sent
from ratatoskr.recording.packing import DIED
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.describe import describe_gap


def bodies_in(reader: RecordingReader, wanted: int | None, request: bool, losses: list[str]) -> Iterator[bytes]:
    """The response bodies, or `request` bodies, of stream `wanted` or else of every turn.

    Whatever they lack is added to `losses`, as it is found.
    """
    roles: dict[int, str] = {}

    def is_wanted(stream: int) -> bool:
        role = roles.setdefault(stream, TURN)
        return role == TURN if wanted is None else stream == wanted

    for record in reader.records():
        match record:
            case Chunk() if is_wanted(record.stream) and not request and (wanted is not None or not record.side):
                yield record.data
            case Request():
                roles[record.stream] = record.role
                if request and is_wanted(record.stream):
                    yield record.body
                    losses += [] if record.method else ["the request was not recorded"]
            case RequestChunk() | Sent() if request and is_wanted(record.stream):
                yield record.data
            case Gap() if record.stream is None or (is_wanted(record.stream) and not request):
                losses.append(describe_gap(record))
            case Note(kind="import") if record.level != "info" and (record.stream is None or is_wanted(record.stream)):
                losses.append(record.text)
    if wanted is not None and wanted not in roles:
        held = (
            f"its streams are 0 to {max(roles)}"
            if len(roles) > 1
            else f"it holds {units.counted(len(roles), 'stream')}"
        )
        raise RatatoskrError(f"{reader.name} has no stream {wanted}: {held}{', and is damaged' * reader.damaged}")
    if reader.state != "closed":
        losses.append(DIED if reader.state == "died" else "it is still being recorded, so more may follow")
