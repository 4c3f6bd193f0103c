"""The exact bytes in a recording, for `cat`."""

from collections.abc import Callable, Iterator

from ratatoskr.core import units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import TURN, Chunk, Gap, Note, Record, Request, RequestChunk, Sent
from ratatoskr.recording.exchanges import Exchange, ExchangeIndex
from ratatoskr.recording.packing import DIED
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.describe import describe_gap


def bodies_in(reader: RecordingReader, wanted: int | None, request: bool, losses: list[str]) -> Iterator[bytes]:
    """The response bodies, or `request` bodies, of stream `wanted` or else of every turn.

    Whatever they lack is added to `losses`, as it is found.
    """
    index = ExchangeIndex(reader, Exchange)

    def is_wanted(stream: int) -> bool:
        if wanted is not None:
            return stream == wanted
        exchange = index.by_stream.get(stream)
        return exchange is None or exchange.recorded_role == TURN

    for record in index.read():
        if request:
            if isinstance(record, Request | RequestChunk | Sent) and is_wanted(record.stream):
                yield record.body if isinstance(record, Request) else record.data
        elif isinstance(record, Chunk):
            if is_wanted(record.stream) and (wanted is not None or not record.side):
                yield record.data
            continue
        if loss := _loss_in(record, is_wanted, of_requests=request):
            losses.append(loss)
    if wanted is not None:
        _check_stream_exists(index, wanted)
    if reader.state != "closed":
        losses.append(DIED if reader.state == "died" else "it is still being recorded, so more may follow")


def _loss_in(record: Record, is_wanted: Callable[[int], bool], *, of_requests: bool) -> str | None:
    """What this record says is missing from the bodies that are being printed."""
    match record:
        case Request(method="") if of_requests and is_wanted(record.stream):
            return "the request was not recorded"
        case Gap() if record.stream is None or (is_wanted(record.stream) and not of_requests):
            return describe_gap(record)
        case Note(kind="import") if record.level != "info" and (record.stream is None or is_wanted(record.stream)):
            return record.text
    return None


def _check_stream_exists(index: ExchangeIndex[Exchange], wanted: int) -> None:
    """A stream of which damage left neither the request nor any of a body does not count."""
    numbers = [
        exchange.number
        for exchange in index.by_stream.values()
        if not exchange.is_request_lost or exchange.size or exchange.request_size
    ]
    if wanted in numbers:
        return
    held = (
        f"its streams are 0 to {max(numbers)}" if numbers[1:] else f"it holds {units.counted(len(numbers), 'stream')}"
    )
    damage = ", and is damaged" if index.reader.damaged else ""
    raise RatatoskrError(f"{index.reader.name} has no stream {wanted}: {held}{damage}")
