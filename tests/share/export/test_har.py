import json

from ratatoskr.recording.importers.sources import open_source
from ratatoskr.timeline.indexer import index
from tests.share.export.support import HOSTILE, command, tool_conversation
from tests.support import exchange, saved, sse, timeline_of

# The fields that HAR 1.2 requires, and those that it also allows.
FIELDS = {
    "entry": ("startedDateTime time request response cache timings", "comment"),
    "request": ("method url httpVersion cookies headers queryString headersSize bodySize", "postData"),
    "response": ("status statusText httpVersion cookies headers content redirectURL headersSize bodySize", "comment"),
    "content": ("size mimeType", "text encoding"),
    "timings": ("send wait receive", ""),
}


def exported(tmp_path, records, **header):
    command("export", saved(tmp_path / "in.sse.zst", records, **header), "-o", tmp_path / "out.har")
    entries = json.loads((tmp_path / "out.har").read_bytes())["log"]["entries"]
    for entry in entries:
        for name, part in {**entry, "entry": entry, "content": entry["response"]["content"]}.items():
            if name in FIELDS:
                required, allowed = (set(names.split()) for names in FIELDS[name])
                assert required <= {key for key in part if not key.startswith("_")} <= required | allowed
        assert min(entry["timings"].values()) >= 0
        assert entry["time"] == sum(entry["timings"].values())
    return entries


def test_it_reopens_as_the_same_conversation(tmp_path):
    records = tool_conversation(HOSTILE)
    entries = exported(tmp_path, records, started="2026-01-02T03:04:05+01:00")
    assert entries[1]["startedDateTime"] == "2026-01-02T02:04:06.000+00:00"
    assert entries[0]["timings"] == {"send": 0, "wait": 10, "receive": 60}
    with open_source(tmp_path / "out.har") as reader, timeline_of(records) as original:
        assert index(reader).view() == original.view()


def test_bytes_that_are_not_text_survive(tmp_path):
    body = b"data: \xff\xfe\n\n"
    (entry,) = exported(tmp_path, exchange([body], url="http://127.0.0.1/s?a=1&b=#x"))
    assert entry["request"]["queryString"] == [{"name": "a", "value": "1"}, {"name": "b", "value": ""}]
    with open_source(tmp_path / "out.har") as reader:
        assert index(reader).streams[0].body() == body


def test_a_cut_and_a_missing_response_are_marked(tmp_path):
    request, *_, close = exchange([], stream=1, how="error")
    cut, unanswered = exported(tmp_path, [*exchange([sse("a")], how="cut"), request, close])
    assert (cut["_close"], cut["response"]["comment"]) == ("cut", "cut off")
    assert (unanswered["response"]["status"], unanswered["_close"]) == (0, "error")


def test_a_saved_body_says_that_it_has_no_request_or_times(tmp_path):
    (tmp_path / "body").write_bytes(sse("a"))
    result = command("export", tmp_path / "body", "--format", "har")
    (entry,) = json.loads(result.stdout)["log"]["entries"]
    assert entry["_untimed"]
    assert entry["response"]["content"]["mimeType"] == "text/event-stream"
    assert "no recorded request" in result.stderr
