"""Other legal ways to send the same replies, each as `--fault` specs. A correct client reads them all alike."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import TypeAlias

from msgspec import Struct

from ratatoskr.core.wire.beats import Write
from ratatoskr.core.wire.faults import Injector, parse_faults

Split: TypeAlias = tuple[int, int]  # a request's number, and how many bytes of its reply come before the split

_MOST_SPLITS = 24  # each one makes the server pause
_MOST_SINGLE_BYTES = 200_000
_CONTINUATION_BYTE = re.compile(rb"[\x80-\xbf]")
_INSIDE_CRLF = re.compile(rb"(?<=\r)\n")
_LINE = re.compile(rb"([^\r\n]{2,})(?:\r\n|\r|\n)?")
_REFRAMINGS = {
    "crlf": "CRLF line ends",
    "comments": "keep-alive comments",
    "multiline": "data on two lines",
    "nospace": "no space after the colon",
}


class FramedBody(Struct):
    content_type: str
    writes: list[bytes]

    def under(self, specs: Sequence[str]) -> bytes:
        injector = Injector(parse_faults(specs), self.content_type)
        steps = injector.feed(b"".join(self.writes)) + injector.close()
        return b"".join(step.data for step in steps if isinstance(step, Write))


class Framing(Struct):
    name: str
    base: list[str] = []  # the faults that are not splits
    splits: Sequence[Split] = ()
    idle: str = ""  # why it would change nothing here


def framings(bodies: Mapping[int, FramedBody]) -> Iterator[Framing]:
    """Every framing to try. `bodies` are the plain replies, by request number."""
    plain = {number: body.under([]) for number, body in bodies.items()}
    yield _splitting("a split inside an event", [], _in_lines(plain), "there are no lines")
    yield _splitting("a split inside a UTF-8 character", [], _at(_CONTINUATION_BYTE, plain), "every byte is ASCII")
    every_byte = [(number, at) for number, body in plain.items() for at in range(1, len(body))[:_MOST_SINGLE_BYTES]]
    yield Framing("one byte a write", [], every_byte, "" if every_byte else "there is no body")
    several = any(len(body.writes) > 1 for body in bodies.values())
    yield Framing("events merged into one write", ["merge"], idle="" if several else "there is only one write")
    for spec, name in _REFRAMINGS.items():
        changed = {number: body.under([spec]) for number, body in bodies.items()}
        yield Framing(name, [spec], idle="it changes no byte" if changed == plain else "")
        if spec == "crlf":
            base = [] if changed == plain else [spec]
            yield _splitting("a split inside a CRLF", base, _at(_INSIDE_CRLF, changed), "there are no line ends")


def split_specs(splits: Sequence[Split], *, name_requests: bool) -> list[str]:
    specs = []
    for (number, _), members in groupby(enumerate(splits), lambda pair: (pair[1][0], pair[1][1] - pair[0])):
        run = [at for _, (_, at) in members]
        # A few are spelled one by one, because only then does the server pause at each.
        places = [f"{run[0]}-{run[-1]}"] if len(run) > 4 else map(str, run)
        specs += [f"split@byte:{place}{f',request={number}' if name_requests else ''}" for place in places]
    return specs


def _splitting(name: str, base: list[str], splits: list[Split], if_none: str) -> Framing:
    if len(splits) > _MOST_SPLITS:  # the first few, and a spread of the rest
        half = _MOST_SPLITS // 2
        rest = splits[half:]
        splits = splits[:half] + [rest[index * (len(rest) - 1) // (half - 1)] for index in range(half)]
    return Framing(name, base, splits, "" if splits else if_none)


def _at(pattern: re.Pattern[bytes], bodies: Mapping[int, bytes]) -> list[Split]:
    return [(number, match.start()) for number, body in bodies.items() for match in pattern.finditer(body)]


def _in_lines(bodies: Mapping[int, bytes]) -> list[Split]:
    """A split in the middle of each line, and one after it. In SSE that is just before an event's blank line."""
    splits = []
    for number, body in bodies.items():
        for line in _LINE.finditer(body):
            middle = (line.start() + line.end(1)) // 2
            while body[middle] & 0xC0 == 0x80 and middle > line.start():  # that is another framing's job
                middle -= 1
            splits += [(number, at) for at in (middle, line.end()) if 0 < at < len(body)]
    return list(dict.fromkeys(splits))
