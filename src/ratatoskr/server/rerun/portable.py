"""Leave the author's machine out of a recording that goes into a repository."""

import json
import os
from collections.abc import Iterator, Sequence
from itertools import count
from urllib.parse import quote, quote_plus

from msgspec.structs import replace

from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.credentials.stand_ins import with_dotenv
from ratatoskr.core.records import Frame, Headers, Output, Raised, Record, Request, Response, Start, Trailer
from ratatoskr.core.wire.headers import HeaderSet
from ratatoskr.dialects.hosts import authority_of, is_base_url_variable
from ratatoskr.dialects.vendors import ACCOUNT_HEADERS, SDK_HEADERS
from ratatoskr.server.rerun.policy import RecordedTraffic
from ratatoskr.server.rerun.printed import is_in_replies, with_folders_replaced, without_library_folders
from ratatoskr.timeline.timeline import Timeline

_OF_THE_AUTHOR = HeaderSet("user-agent", *SDK_HEADERS, *ACCOUNT_HEADERS)


def used_base_urls(run: Timeline) -> dict[str, str]:
    """Return the base-URL variables that led to a recorded server. One that held a credential is left out."""
    servers = {authority_of(stream.request.url) for stream in run.streams.values()}
    variables = run.program.start.variables if run.program.start else {}
    return {
        name: url
        for name, url in variables.items()
        if authority_of(url if "://" in url else f"http://{url}") in servers and not MASK.search(url)
    }


def tool_urls(run: Timeline) -> dict[str, str]:
    """Return the program's own variables that led to a replayed server, such as `SHOP_URL`. CI will not have them.

    A value counts only if a recorded URL starts with it. Those are masked, so it tells no more than the recording does.
    """
    urls = {stream.request.url for stream in run.streams.values() if stream.was_replayed}
    return {
        name: value
        for name, value in sorted(with_dotenv(os.environ).items())
        if not is_base_url_variable(name) and _leads_to_one_of(value, urls)
    }


def _leads_to_one_of(value: str, urls: set[str]) -> bool:
    server = authority_of(value)
    return bool(server) and any(url.startswith(value.rstrip("/")) and authority_of(url) == server for url in urls)


def portable_records(run: Timeline, base_urls: dict[str, str], earlier: Sequence[Timeline]) -> Iterator[Record]:
    """A folder's name stays only if a request or a reply holds it, because a rerun must then know it for a place."""
    start = run.program.start or Start(None)
    neutral = {start.temporary_folder: "/tmp", start.home: "/home/user", start.folder: "/project"}
    folders = {real: name for real, name in neutral.items() if real and not _is_in_traffic(run, real)}
    for record in _with_earlier_logins(run, earlier):
        match record:
            case Start():
                yield replace(
                    record,
                    folder=folders.get(record.folder, record.folder),
                    home=folders.get(record.home, record.home),
                    temporary_folder=folders.get(record.temporary_folder, record.temporary_folder),
                    variables=base_urls,
                )
            case Output():
                yield replace(record, text=with_folders_replaced(without_library_folders(record.text), folders))
            case Request():
                yield replace(record, headers=_impersonal(record.headers), frames=_in_the_project(record.frames))
            case Response():
                yield replace(record, headers=_impersonal(record.headers))
            case Raised():  # its traceback names files, and a test does not compare it
                pass
            case _:
                yield record


def _is_in_traffic(run: Timeline, folder: str) -> bool:
    spellings = {folder, json.dumps(folder)[1:-1], folder.replace("/", r"\/"), quote(folder), quote_plus(folder)}
    for stream in run.streams.values():
        request = stream.request.url + stream.request_body().decode("utf-8", "replace")
        if any(spelling in request for spelling in spellings):
            return True
    return is_in_replies(run, folder)


def _with_earlier_logins(run: Timeline, earlier: Sequence[Timeline]) -> Iterator[Record]:
    """A program that kept its token here did not log in again, but it will on another machine."""
    end = 0
    for record in run.reader.records_again():
        if not isinstance(record, Trailer):
            end = max(end, record.t or 0)
            yield record
    held, numbers = [RecordedTraffic(run)], count(max(run.streams, default=0) + 1)
    for recording in earlier:
        traffic = RecordedTraffic(recording)
        logins = [stream for stream in traffic.answered.values() if traffic.is_login(stream.request)]
        moved = {
            login.number: next(numbers) for login in logins if not any(known.is_login(login.request) for known in held)
        }
        held.append(traffic)
        for record in recording.reader.records_again() if moved else ():
            if (stream := getattr(record, "stream", None)) in moved:
                yield replace(record, t=end, stream=moved[stream])


def _impersonal(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if name not in _OF_THE_AUTHOR]


def _in_the_project(frames: list[Frame]) -> list[Frame]:
    return [frame for frame in frames if not frame.library and not os.path.isabs(frame.file)]
