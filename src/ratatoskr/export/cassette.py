"""A vcrpy cassette."""

from collections.abc import Iterator

import yaml

from ratatoskr.credentials.detector import MASK
from ratatoskr.export.exchanges import readable, request_of, response_of
from ratatoskr.export.selection import Warn, chosen_streams
from ratatoskr.recording.records import Headers
from ratatoskr.timeline.describe import describe_close
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # A block keeps a stream readable. YAML would turn the rarer line breaks in one into plain newlines.
        is_plain = text.replace("\n", "").isprintable()
        style = '"' if not is_plain else "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def cassette(timeline: Timeline, turns: list[Turn], warn: Warn) -> Iterator[str]:
    interactions = []
    for stream in chosen_streams(timeline, turns):
        if (response := response_of(stream)) is None:
            warn(f"stream {stream.number} got no response, which a cassette cannot hold, so it is left out")
            continue
        request, body = request_of(stream, warn), stream.body()
        if stream.close and stream.close.is_broken:
            warn(f"stream {stream.number} {describe_close(stream.close)}; vcrpy will end it cleanly instead")
        if MASK.search(request.url):
            warn(f"the URL of stream {stream.number} has a masked key; give vcrpy filter_query_parameters for it")
        # The body is stored de-chunked and decoded, and a client would try to undo both again.
        stale = {"transfer-encoding", "content-length"} | (set() if stream.undecoded else {"content-encoding"})
        interactions.append(
            {
                "request": {
                    "method": request.method,
                    "uri": request.url,
                    "headers": _grouped(request.headers),
                    "body": readable(request.body) or None,
                },
                "response": {
                    "status": {"code": response.status, "message": response.reason.encode("ascii", "replace").decode()},
                    "headers": _grouped([pair for pair in response.headers if pair[0].lower() not in stale]),
                    "body": {"string": readable(body)},
                },
            }
        )
    document = {"interactions": interactions, "version": 1}
    yield yaml.dump(document, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=120)


def _grouped(headers: Headers) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name, value in headers:
        grouped.setdefault(name, []).append(value)
    return grouped
