"""Writes a Parquet file with a row for severity turn of one recording or many."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from io import BytesIO
from itertools import accumulate
from typing import Any

from msgspec.structs import asdict

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.findings import Finding
from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.analysis.timing.markers import markers
from ratatoskr.core import jsontext
from ratatoskr.core.errors import missing_extra
from ratatoskr.dialects.facts import SEVERITIES
from ratatoskr.dialects.hosts import host_of
from ratatoskr.dialects.tokens import Tokens
from ratatoskr.share.export.selection import ExportJob, wall_clock
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

try:
    from arro3.core import Array, DataType, Field, Table, list_array
    from arro3.io import write_parquet
except ModuleNotFoundError as error:
    raise missing_extra("`--format parquet`", "parquet", error) from None

_TEXT, _COUNT, _NUMBER = DataType.string(), DataType.int64(), DataType.float64()
_TEXTS = DataType.list(Field("item", _TEXT))
_MARKERS = ("first_byte", "first_token", "longest_gap")
_COLUMNS = {
    "recording": _TEXT,
    **dict.fromkeys(["turn", "thread", "parent"], _COUNT),
    **dict.fromkeys(["dialect", "model", "host", "status", "finish_reason"], _TEXT),
    **dict.fromkeys(["http_status", "events"], _COUNT),
    "started": DataType.timestamp("us", tz="UTC"),
    **dict.fromkeys(["duration", *_MARKERS], _NUMBER),
    **{f"{name}_tokens": _COUNT for name in Tokens.__struct_fields__},
    "cost": _NUMBER,
    "tools": _TEXTS,
    "findings": _TEXTS,
    "severity": _TEXT,
}
_CONTENT = dict.fromkeys(["prompt", "text", "thinking", "tool_calls", "error"], DataType.large_string())
_EPOCH = datetime.fromtimestamp(0, UTC)


def export(job: ExportJob) -> None:
    table = TurnTable(content=job.content)
    job.for_each_file(table.add)
    job.write([table.as_parquet()])


class TurnTable:
    def __init__(self, *, content: bool) -> None:
        self._columns = _COLUMNS | (_CONTENT if content else {})
        self._values: dict[str, list[Any]] = {name: [] for name in self._columns}

    def add(self, timeline: Timeline, turns: list[Turn]) -> None:
        for row in list(_rows(timeline, turns)):  # all of a recording or none
            for name, values in self._values.items():
                values.append(_storable(row[name]))

    def as_parquet(self) -> bytes:
        arrays = {name: _array(self._values[name], kind) for name, kind in self._columns.items()}
        write_parquet(Table.from_pydict(dict(arrays)), file := BytesIO(), compression="zstd(3)")
        return file.getvalue()


def _rows(timeline: Timeline, turns: list[Turn]) -> Iterator[dict[str, Any]]:
    last, ledger = timeline.last, Ledger(timeline)
    found: dict[int | None, list[Finding]] = {}
    for report in Checker(timeline).reports(last):
        found.setdefault(report.turn, []).append(report)
    for turn in turns:
        view, marks, reports = ledger.turn_view(turn, last), markers(timeline, turn, last), found.get(turn.number, [])
        first, severities = turn.first_stream, {report.severity for report in reports}
        began = wall_clock(timeline.reader.header, first.request.t)
        yield {
            **asdict(view),
            **{f"{name}_tokens": count for name, count in asdict(view.tokens).items()},
            **{name: None if (t := getattr(marks, name)) is None else t / 1e6 for name in _MARKERS},
            "recording": timeline.reader.name,
            "model": turn.model_at(last),
            "host": host_of(first.request.url) or None,
            "http_status": first.response.status if first.response else None,
            "started": began and (began - _EPOCH) // timedelta(microseconds=1),
            "tools": [call.name for call in (*view.tool_calls, *view.vendor_tool_calls)],
            "findings": list(dict.fromkeys(report.code for report in reports)),
            "severity": next((severity for severity in SEVERITIES if severity in severities), None),
            "tool_calls": jsontext.dumps([*view.tool_calls, *view.vendor_tool_calls]),
            "error": view.error and view.error.message,
        }


def _storable(value: Any) -> Any:
    """A server can send half a surrogate pair, or a count that no column holds."""
    if isinstance(value, list):
        return list(map(_storable, value))
    if isinstance(value, str):
        return value.encode("utf-8", "replace").decode()
    return None if isinstance(value, int) and abs(value) >= 2**63 else value


def _array(values: list[Any], kind: DataType) -> Array:
    if DataType.is_timestamp(kind):
        return Array(values, _COUNT).cast(kind)
    if not DataType.is_list(kind):
        return Array(values, kind)
    offsets = Array([0, *accumulate(map(len, values))], DataType.int32())
    return list_array(offsets, Array([item for items in values for item in items], _TEXT), type=kind)
