"""Writes a vcrpy cassette."""

from collections.abc import Iterator
from typing import Any

import yaml

from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.records import Headers, Request, Response
from ratatoskr.core.wire.headers import BODY_FRAMING
from ratatoskr.share.export.exchanges import readable, request_of, response_of
from ratatoskr.share.export.selection import ExportJob, Warn, chosen_streams
from ratatoskr.timeline.describe import describe_close
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_END_OF_DOCUMENT = "\n...\n"


def _represent_text(dumper: Any, text: str) -> Any:
    # A block keeps a stream readable. YAML would turn the rarer line breaks in one into plain newlines.
    is_plain = text.replace("\n", "").isprintable()
    return dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, '"' if not is_plain else "|" if "\n" in text else None
    )


# libyaml, where PyYAML has it, is many times faster.
_Dumper: Any = type("Dumper", (getattr(yaml, "CSafeDumper", yaml.SafeDumper),), {})
_Dumper.add_representer(str, _represent_text)


def export(job: ExportJob) -> None:
    with job.opened() as (timeline, turns):
        job.write(cassette(timeline, turns, job.warn))


def cassette(timeline: Timeline, turns: list[Turn], warn: Warn) -> Iterator[str]:
    yield "interactions:"
    is_empty = True
    for stream in chosen_streams(timeline, turns):
        if stream.socket is not None:
            if stream.socket == stream.number or len(turns) == 1:
                warn(f"stream {stream.socket} is a socket, which a cassette cannot hold, so it is left out")
            continue
        if (response := response_of(stream)) is None:
            warn(f"stream {stream.number} got no response, which a cassette cannot hold, so it is left out")
            continue
        interaction = _interaction(stream, request_of(timeline, stream, warn), response, warn)
        text = yaml.dump([interaction], Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=120)
        # After a block that ends in blank lines the dumper closes the document, but ours goes on.
        if text.endswith(_END_OF_DOCUMENT):
            text = text.removesuffix("...\n")
        yield f"\n{text}" if is_empty else text
        is_empty = False
    if is_empty:
        yield " []\n"
    yield "version: 1\n"


def _interaction(stream: Stream, request: Request, response: Response, warn: Warn) -> dict[str, object]:
    if stream.close and stream.close.is_broken:
        warn(f"stream {stream.number} {describe_close(stream.close)}; vcrpy will end it cleanly instead")
    if MASK.search(request.url):
        warn(f"the URL of stream {stream.number} has a masked key; give vcrpy filter_query_parameters for it")
    return {
        "request": {
            "method": request.method,
            "uri": request.url,
            "headers": _grouped(request.headers),
            "body": readable(request.body) or None,
        },
        "response": {
            "status": {"code": response.status, "message": response.reason.encode("ascii", "replace").decode()},
            "headers": _grouped([pair for pair in response.headers if pair[0] not in BODY_FRAMING]),
            "body": {"string": readable(stream.body())},
        },
    }


def _grouped(headers: Headers) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name, value in headers:
        grouped.setdefault(name, []).append(value)
    return grouped
