"""Undo a body's `Content-Encoding` as it arrives. Whatever cannot be undone is kept as it came."""

import zlib
from collections.abc import Callable, Iterator
from typing import Protocol

import brotli
import zstandard
from msgspec.structs import replace

from ratatoskr.limits import MAX_EVENT_BYTES, MIB
from ratatoskr.recording.frames import join_pieces
from ratatoskr.recording.records import Chunk, Headers, Note, Piece

_STEP = MIB
_ZSTD_SLICE = 128  # the library has no cap on output, and 4 bytes can stand for 128 KiB
_MAX_RATIO = 200  # once past the size of the largest event
_MAX_LAYERS = 4
_MAX_HELD = 16 * MIB


class _Undecodable(Exception):
    pass


class _Layer(Protocol):
    @property
    def finished(self) -> bool:
        """Whether the data may end here."""

    def feed(self, data: bytes) -> Iterator[bytes]: ...


class _Gzip:
    def __init__(self, window_bits: int = zlib.MAX_WBITS | 16) -> None:
        self._window_bits = window_bits
        self._member = zlib.decompressobj(window_bits)

    @property
    def finished(self) -> bool:
        return self._member.eof

    def feed(self, data: bytes) -> Iterator[bytes]:
        is_full = False
        while data or (is_full and not self._member.eof):
            if self._member.eof:
                self._member = zlib.decompressobj(self._window_bits)
            yield (output := self._member.decompress(data, _STEP))
            is_full = len(output) == _STEP
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail


class _Deflate:
    """The standard asks for a zlib wrapper, and some servers leave it off."""

    def __init__(self) -> None:
        self._inner: _Gzip | None = None

    @property
    def finished(self) -> bool:
        return self._inner is not None and self._inner.finished

    def feed(self, data: bytes) -> Iterator[bytes]:
        if self._inner is None:
            is_wrapped = data[0] & 0x0F == zlib.DEFLATED
            self._inner = _Gzip(zlib.MAX_WBITS if is_wrapped else -zlib.MAX_WBITS)
        return self._inner.feed(data)


class _Brotli:
    def __init__(self) -> None:
        self._decompressor = brotli.Decompressor()

    @property
    def finished(self) -> bool:
        return bool(self._decompressor.is_finished())

    def feed(self, data: bytes) -> Iterator[bytes]:
        while (output := self._decompressor.process(data, output_buffer_limit=_STEP)) or not self._wants_input():
            yield output
            data = b""

    def _wants_input(self) -> bool:
        return self.finished or bool(self._decompressor.can_accept_more_data())


class _Zstd:
    def __init__(self) -> None:
        self._new_frame = zstandard.ZstdDecompressor().decompressobj
        self._frame = self._new_frame()

    @property
    def finished(self) -> bool:
        return self._frame.eof

    def feed(self, data: bytes) -> Iterator[bytes]:
        for at in range(0, len(data), _ZSTD_SLICE):
            rest = data[at : at + _ZSTD_SLICE]
            while rest:
                if self._frame.eof:
                    self._frame = self._new_frame()
                yield self._frame.decompress(rest)
                rest = self._frame.unused_data if self._frame.eof else b""


_LAYERS: dict[str, Callable[[], _Layer]] = {
    "gzip": _Gzip,
    "x-gzip": _Gzip,
    "deflate": _Deflate,
    "br": _Brotli,
    "zstd": _Zstd,
}


class BodyDecoder:
    """Turns the chunks of one body, as they came, into the records to store. It never raises."""

    def __init__(self, headers: Headers) -> None:
        listed = ",".join(value for name, value in headers if name.lower() == "content-encoding")
        self._codings = [name for name in map(str.strip, listed.lower().split(",")) if name not in ("", "identity")]
        is_known = len(self._codings) <= _MAX_LAYERS and all(name in _LAYERS for name in self._codings)
        self._layers = [_LAYERS[name]() for name in reversed(self._codings)] if is_known else []
        self._allowance = MAX_EVENT_BYTES
        self._held: list[Piece] = []  # what has come since the last output
        self._held_size = 0
        self._latest: Chunk | None = None
        self._gave_up = False

    @property
    def is_encoded(self) -> bool:
        return bool(self._codings)

    def decode(self, chunk: Chunk) -> Iterator[Chunk | Note]:
        """Each chunk that comes out holds a few MiB at most. Store one before taking the next."""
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
                    if run and size + len(decoded.data) > _STEP:
                        yield join_pieces(chunk, 0, run)
                        run, size = [], 0
                    run.append(decoded)
                    size += len(decoded.data)
        except (_Undecodable, zlib.error, brotli.error, zstandard.ZstdError) as error:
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
            raise _Undecodable("unknown encoding")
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
            raise _Undecodable("it gives no output")

    def _through(self, layers: list[_Layer], data: bytes) -> Iterator[bytes]:
        for output in filter(None, layers[0].feed(data) if data else ()):
            self._allowance -= len(output)
            if self._allowance < 0:
                raise _Undecodable(f"it grows more than {_MAX_RATIO}-fold")
            yield from self._through(layers[1:], output) if layers[1:] else [output]

    def _give_up(self, like: Chunk, problem: str) -> list[Chunk | Note]:
        self._gave_up = True
        held, self._held = self._held, []
        text = f"the {', '.join(self._codings)} body {problem}{'; the rest is stored as it came' if held else ''}"
        note = Note(like.t, "undecoded", text, "warning", like.stream)
        return [note, replace(join_pieces(like, 0, held), undecoded=True)] if held else [note]
