"""One page that loads nothing: the transcript, the run, the findings and every entry, with a scrubber."""

import hashlib
from base64 import b64encode
from collections.abc import Iterator
from html import escape
from importlib.resources import files
from string import Template

from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.safetext import safe_line
from ratatoskr.share.export.outline import name_of
from ratatoskr.share.export.page_data import PageData
from ratatoskr.share.export.selection import ExportJob, Warn, is_whole
from ratatoskr.timeline.entries import Kind
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_SCRIPTS = ("parts.js", "transcript.js", "panes.js", "cursor.js", "keys.js")


def export(job: ExportJob) -> None:
    with job.opened() as (timeline, turns):
        job.write(html(timeline, turns, job.warn))


def html(timeline: Timeline, turns: list[Turn], warn: Warn) -> Iterator[str]:
    data = PageData(timeline, turns)
    if not data.positions:
        raise RatatoskrError(f"{timeline.reader.name} holds nothing to show")
    panes = {stream.request.role for stream in timeline.streams.values()} & {"persona", "affect"}
    if is_whole(timeline, turns) and (personal := sorted(panes | ({"log"} if Kind.LOG in timeline.kinds else set()))):
        warn(f"the page also holds {', '.join(personal)}, which `redact --drop` can leave out")
    style, script = _read("page.css"), "\n".join(map(_read, _SCRIPTS))
    sources = f"style-src {_hash(style)}; script-src {_hash(script)}"
    policy, title = f"default-src 'none'; {sources}; base-uri 'none'; form-action 'none'", safe_line(name_of(timeline))
    above, below = _read("page.html").split("$data")
    yield Template(above).substitute(policy=policy, title=escape(title), style=style)
    yield _json(data.heading()).removesuffix("}")
    for name, items in data.lists().items():
        yield f',"{name}":['
        for index, item in enumerate(items):
            yield f",{_json(item)}" if index else _json(item)
        yield "]"
    yield "}" + Template(below).substitute(script=script)


def _read(name: str) -> str:
    return files(__package__).joinpath("page", name).read_text("utf-8")


def _json(value: JsonObject) -> str:
    return jsontext.dumps(value, compact=True).replace("<", "\\u003c")


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
