"""Undo a body's `Content-Encoding` as it arrives. Whatever cannot be undone is kept as it came."""

from collections.abc import Iterator

from msgspec.structs import replace

from ratatoskr.core.limits import MAX_EVENT_BYTES, MIB
from ratatoskr.core.records import Chunk, Headers, Note, Piece
from ratatoskr.core.wire.codings import CODINGS, DECODING_ERRORS, ContentCoding
from ratatoskr.core.wire.headers import header_list
from ratatoskr.recording.frames import join_pieces

_MAX_RATIO = 200  # once past the size of the largest event
_MAX_LAYERS = 4
_MAX_HELD = 16 * MIB


class BodyDecoder:
    """Turns the chunks of one body, as they came, into the records to store. It never raises."""

    def __init__(self, headers: Headers) -> None:
        self._codings = [name for name in header_list(headers, "content-encoding") if name != "identity"]
        is_known = len(self._codings) <= _MAX_LAYERS and all(name in CODINGS for name in self._codings)
        self._layers = [ContentCoding(name) for name in reversed(self._codings)] if is_known else []
        self._allowance = MAX_EVENT_BYTES
        self._held: list[Piece] = []  # what has come since the last output
        self._held_size = 0
        self._latest: Chunk | None = None
        self._gave_up = False

    @property
    def is_encoded(self) -> bool:
        return bool(self._codings)

    def decode(self, chunk: Chunk) -> Iterator[Chunk | Note]:
        """The decoded chunks, a few MiB each at most, and a note if decoding fails. Store each as it comes."""
        if not self._codings or self._gave_up:
            yield replace(chunk, undecoded=True) if self._gave_up else chunk
            return
        if not chunk.data:
            return
        self._latest = chunk
        run: list[Piece] = []
        pieces, size = chunk.pieces(), 0
        try:
            for piece in pieces:
                for decoded in self._decode_piece(piece):
                    if run and size + len(decoded.data) > MIB:
                        yield join_pieces(chunk, 0, run)
                        run, size = [], 0
                    run.append(decoded)
                    size += len(decoded.data)
        except (ValueError, *DECODING_ERRORS) as error:
            self._held += pieces
            rest = self._give_up(chunk, f"cannot be decoded ({error})")
        else:
            rest = []
        if run:
            yield join_pieces(chunk, 0, run)
        yield from rest

    def finish(self, t: int | None, *, complete: bool) -> list[Chunk | Note]:
        """What to store before the close. `complete` says that HTTP ended the body cleanly."""
        if self._latest is None or self._gave_up or all(layer.finished for layer in self._layers):
            return []
        if not complete and not self._held:  # the close says it all
            return []
        return self._give_up(replace(self._latest, t=t), "ends before its encoding does")

    def _decode_piece(self, piece: Piece) -> Iterator[Piece]:
        self._held.append(piece)
        self._held_size += len(piece.data)
        self._allowance += _MAX_RATIO * len(piece.data)
        if not self._layers:
            raise ValueError("unknown encoding")
        last = b""
        for output in self._through(self._layers, piece.data):
            if last:
                yield Piece(piece.t, last, ends_http_chunk=False)
            last = output
        if last:
            yield Piece(piece.t, last, piece.ends_http_chunk)
        if last or all(layer.finished for layer in self._layers):
            self._held, self._held_size = [], 0
        elif self._held_size > _MAX_HELD:
            raise ValueError("it gives no output")

    def _through(self, layers: list[ContentCoding], data: bytes) -> Iterator[bytes]:
        for output in layers[0].feed(data):
            self._allowance -= len(output)
            if self._allowance < 0:
                raise ValueError(f"it grows more than {_MAX_RATIO}-fold")
            yield from self._through(layers[1:], output) if layers[1:] else [output]

    def _give_up(self, like: Chunk, problem: str) -> list[Chunk | Note]:
        self._gave_up = True
        held, self._held = self._held, []
        text = f"the {', '.join(self._codings)} body {problem}{'; the rest is stored as it came' if held else ''}"
        note = Note(like.t, "undecoded", text, "warning", like.stream)
        return [note, replace(join_pieces(like, 0, held), undecoded=True)] if held else [note]
