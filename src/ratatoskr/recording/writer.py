"""Append to a live recording. A failing disk is reported, and never raised into the stream."""

import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from io import FileIO
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from ratatoskr.core.credentials.detector import keys_in_environment
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Chunk, Close, Gap, Header, Record, Request, RequestChunk, Sent, Trailer
from ratatoskr.core.units import counted
from ratatoskr.core.version import __version__
from ratatoskr.recording import frames, store
from ratatoskr.recording.differences import DifferenceWriter
from ratatoskr.recording.hindsight import Hindsight
from ratatoskr.recording.masking import Masker
from ratatoskr.recording.packing import mark_as_having_differences, pack, write_all

_SYNC_SECONDS = 1.0
_RESERVE_BYTES = 64 * 1024
_MAX_UNWRITTEN = 1000
_LEVEL = 1
_LONGEST_CHAIN = 64  # shorter than in a packed file, because here each request is in a block of its own


class Writer(AbstractContextManager["Writer"]):
    """Masks records and appends them, from any thread. It sets `offset` on the chunks that it is given.

    `trouble` says why the disk is failing, and `lost_bytes` counts what that has cost.
    """

    def __init__(
        self,
        path: Path | None,
        header: Header,
        *,
        force: bool = False,
        label: str = "",
        secrets: Iterable[str] = (),
        on_trouble: Callable[[str], None] | None = None,
    ) -> None:
        """Without `path`, the file goes to the recordings directory and is named after `label`."""
        self.masker = Masker(keys_in_environment())
        for secret in secrets:
            self.masker.learn(secret)
        self.hindsight = Hindsight(self.masker)
        self._write_error: str | None = None  # cleared when a write succeeds
        self._sync_error: str | None = None  # never cleared
        self._new_troubles: set[str] = set()
        self.lost_bytes = 0
        self._on_trouble = on_trouble
        self._lock = threading.Lock()
        self._streams = count()
        self._sizes: dict[int, int] = {}  # of the open streams' response bodies
        self._unwritten: list[Record] = []
        self._sequence = 0
        self._closed = threading.Event()
        file_id = os.urandom(8)
        self._encoder = frames.BlockEncoder(file_id, _LEVEL)
        self._start = time.monotonic_ns()
        header = replace(
            self.masker.header(header),
            started=datetime.now().astimezone().isoformat(timespec="milliseconds"),
            tool=__version__,
            secrets_noted=True,
        )
        first = frames.encode_header(header, file_id)
        self._differences = DifferenceWriter(_LONGEST_CHAIN)
        self._unmarked: tuple[Header, bytes] | None = (header, file_id)
        self.path, self._file = (path, store.create(path, force=force)) if path else store.create_named(label)
        try:
            write_all(self._file, first)
        except OSError as error:
            self._file.close()
            self.path.unlink(missing_ok=True)
            raise RatatoskrError(f"cannot write {self.path}: {error.strerror or error}") from None
        self._size = len(first)
        self._reserve = _reserve_space(self.path.parent)
        self._syncer = threading.Thread(target=self._sync_until_closed, name="ratatoskr-sync", daemon=True)
        self._syncer.start()

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def trouble(self) -> str | None:
        return (
            f"{self._write_error}. The stream goes on, but is not being recorded"
            if self._write_error
            else self._sync_error
        )

    @property
    def loss(self) -> str | None:
        """Why the recording is not whole, even if the trouble has passed."""
        if not self.lost_bytes:
            return self.trouble
        why = self._write_error or self._sync_error or "the disk failed for a while"
        return f"{self.path} lacks {counted(self.lost_bytes, 'byte')} that came: {why}"

    def take_troubles(self) -> list[str]:
        """Return each trouble since the last call, even one that has passed."""
        with self._lock:
            taken, self._new_troubles = self._new_troubles, set()
        return sorted(taken)

    def expect(self, keys: Iterable[str]) -> None:
        """Mask these from now on, wherever they turn up."""
        with self._lock:
            self.masker.expect(keys)

    def now(self) -> int:
        return (time.monotonic_ns() - self._start) // 1000

    def next_stream(self) -> int:
        return next(self._streams)

    def append(self, *records: Record) -> None:
        """Store `records` with one write. Call it before their bytes are shown or relayed.

        A reply that is no model's stream is stored later, when enough of it has come to be masked.
        """
        with self._lock:
            if self._closed.is_set():
                return
            was_failing = self._write_error
            self._store(self._prepare(records))
            trouble = self.trouble if self._write_error and not was_failing else None
        self._report(trouble)

    def close(
        self, reason: str = "", *, repack: bool = True, progress: Callable[[float], None] = lambda fraction: None
    ) -> None:
        """Close the streams still open as `client-closed`, end the file and pack it."""
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            if self._reserve:
                self._reserve.close()
            now = self.now()
            closes = [Close(now, stream, "client-closed", reason or "the recording ended") for stream in self._sizes]
            was_failing = self._write_error
            *closing, end = self._prepare([*closes, Trailer(now, reason)])
            self._store([*closing, end])
            if self._write_error:  # what was kept back does not fit, but the account of it may
                gaps = [record for record in self._unwritten if isinstance(record, Gap)]
                self._unwritten = []
                self._store([*gaps, Gap(now, reason="there was no room for the last requests, heads and notes"), end])
        self._report(self.trouble if self._write_error and not was_failing else None)
        self._syncer.join()
        self._sync()
        written = os.fstat(self._file.fileno())
        self._file.close()
        self._differences = DifferenceWriter()  # packing needs the room that the last bodies take
        if repack:
            with suppress(RatatoskrError, OSError):  # the file is whole as it is, and `pack` can try again
                if os.path.samestat(written, self.path.stat()):
                    pack(self.path, progress, self.hindsight)

    def _prepare(self, records: Iterable[Record]) -> list[Record]:
        prepared: list[Record] = []
        for given in records:
            for record in self.masker.records(given):
                if isinstance(record, Chunk):
                    prepared += self._place(record)
                    continue
                if isinstance(record, Request):
                    self._sizes[record.stream] = 0
                elif isinstance(record, Gap) and record.stream in self._sizes:
                    self._sizes[record.stream] += record.size
                elif isinstance(record, Close):
                    self._sizes.pop(record.stream, None)
                prepared += frames.split_large(record)
        return prepared

    def _place(self, chunk: Chunk) -> list[Record]:
        if not chunk.data:
            return []
        chunk.offset = self._sizes.get(chunk.stream, 0)
        self._sizes[chunk.stream] = chunk.offset + len(chunk.data)
        return [chunk] if len(chunk.data) <= MIB else list(frames.split_large(chunk))

    def _store(self, records: list[Record]) -> None:
        """Write the records as one block. If they cannot be encoded, halve them until the one at fault is alone."""
        records, self._unwritten = self._unwritten + records, []
        groups = [records] if records else []
        while groups:
            group = groups.pop(0)
            try:
                self._write(group)
            except (OverflowError, UnicodeError, TypeError):  # one record is too large, or is not plain data
                half, kind = len(group) // 2, type(group[0]).__name__.lower()
                gap = Gap(group[0].t, reason=f"a {kind} record could not be stored")
                groups[:0] = [group[:half], group[half:]] if half else [[gap]]
            except OSError as error:
                self._fail(error, [record for rest in (group, *groups) for record in rest])
                return

    def _write(self, records: list[Record]) -> None:
        try:
            block = self._encoder.encode(self._sequence, self._differences.stored(records))
            if self._unmarked and self._differences.has_made_any:
                mark_as_having_differences(self._file, *self._unmarked)
                self._unmarked = None
            write_all(self._file, block)
        except BaseException:  # Ctrl-C too: the next block must not follow a partial one
            self._differences.start_afresh()
            with suppress(OSError):
                self._file.seek(self._size)
                self._file.truncate()
            raise
        self._size, self._sequence, self._write_error = self._size + len(block), self._sequence + 1, None

    def _fail(self, error: OSError, records: Sequence[Record]) -> None:
        """Keep the small records for the next try. Bodies are given up, and one gap for each stream counts them."""
        reason = error.strerror or str(error)
        self._write_error = f"cannot write {self.path}: {reason}"
        gaps: dict[int | None, Gap] = {}
        for record in records:
            if isinstance(record, Chunk):
                self.lost_bytes += len(record.data)
                record = Gap(record.t, record.stream, len(record.data), reason)
            elif isinstance(record, RequestChunk | Sent) or len(self._unwritten) >= _MAX_UNWRITTEN:
                record = record if isinstance(record, Gap) else Gap(record.t, reason=reason)
            elif isinstance(record, Request) and len(record.body) > _RESERVE_BYTES // 8:
                self._unwritten.append(replace(record, body=b"", more=False))
                record = Gap(record.t, reason=reason)
            if isinstance(record, Gap) and (earlier := gaps.get(record.stream)):
                earlier.size += record.size
                continue
            if isinstance(record, Gap):
                gaps[record.stream] = record
            self._unwritten.append(record)

    def _sync_until_closed(self) -> None:
        synced = 0
        while not self._closed.wait(_SYNC_SECONDS):
            self._note_stalls()
            if synced != self._size:
                synced = self._size
                self._sync()

    def _note_stalls(self) -> None:
        with self._lock:
            notes = self.masker.stalled(self.now())
        if notes:
            self.append(*notes)

    def _sync(self) -> None:
        trouble = None
        try:
            os.fsync(self._file.fileno())
            if os.fstat(self._file.fileno()).st_nlink == 0:
                trouble = f"{self.path} was deleted or replaced, so this recording will not be kept"
        except OSError as error:
            trouble = f"cannot sync {self.path}: {error.strerror or error}"
        if trouble and not self._sync_error:
            self._sync_error = trouble
            self._report(trouble)

    def _report(self, trouble: str | None) -> None:
        if not trouble:
            return
        with self._lock:
            self._new_troubles.add(trouble)
        if self._on_trouble:
            with suppress(OSError):  # stderr may be on the same full disk
                self._on_trouble(trouble)


def _reserve_space(folder: Path) -> FileIO | None:
    """Hold some disk space in a nameless file. Freed at close, it lets a full disk take the gap and end records."""
    with suppress(OSError), tempfile.TemporaryFile(buffering=0, dir=folder) as file:
        file.write(os.urandom(_RESERVE_BYTES))
        return FileIO(os.dup(file.fileno()), "w")
    return None
