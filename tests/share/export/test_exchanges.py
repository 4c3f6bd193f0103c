import gzip
import json
import tracemalloc

import httpx
import pytest
import vcr
import yaml

from ratatoskr.core.records import Note
from ratatoskr.recording import packing, reader
from ratatoskr.share.export import otlp
from tests.share.export.support import asking, command, user
from tests.support import chat_reply, exchange, saved, sse

BODY = b'{"model": "elm"}'
ENCODED = [("Content-Encoding", "gzip"), ("Content-Length", "3")]


def exported_headers(tmp_path, records, form, side):
    text = command("export", saved(tmp_path / "in.sse.zst", records), "--format", form).stdout
    if form == "har":
        return {pair["name"]: pair["value"] for pair in json.loads(text)["log"]["entries"][0][side]["headers"]}
    return {name: values[0] for name, values in yaml.safe_load(text)["interactions"][0][side]["headers"].items()}


@pytest.mark.parametrize("form", ["har", "vcr"])
@pytest.mark.parametrize(
    ("body", "coding", "failed", "is_kept"),
    [
        (BODY, "gzip", False, False),
        (BODY, "GZIP, br", False, False),
        (b"\xff\x00 binary", "zstd", False, False),
        (gzip.compress(BODY, mtime=0), "gzip", False, True),
        (BODY, "gzip", True, True),
        (b"\xff\x00", "snappy", False, True),
    ],
)
def test_a_request_says_that_it_is_encoded_only_if_it_still_is(tmp_path, form, body, coding, failed, is_kept):
    request, *rest = exchange([sse("a")])
    request.body, request.headers = body, [("Content-Encoding", coding), ("Content-Length", "3")]
    notes = [Note(0, "undecoded", "it cannot be decoded", "warning", 0)] * failed
    headers = exported_headers(tmp_path, [request, *notes, *rest], form, "request")
    assert headers == {"Content-Length": str(len(body))} | ({"Content-Encoding": coding} if is_kept else {})


@pytest.mark.parametrize(
    ("how", "undecoded", "expected"),
    [("complete", False, {"Content-Length": "9"}), ("cut", False, {}), ("complete", True, dict(ENCODED))],
)
def test_a_response_in_a_har_has_headers_that_fit_its_body(tmp_path, how, undecoded, expected):
    records = exchange([b"data: a\n\n"], how=how)
    records[1].headers, records[2].undecoded = ENCODED, undecoded
    assert exported_headers(tmp_path, records, "har", "response") == expected


def test_curl_does_not_call_a_decoded_body_encoded(tmp_path):
    records = exchange([sse("a")], body={"model": "elm"}, headers=ENCODED)
    script = command("export", saved(tmp_path / "in.sse.zst", records), "--format", "curl").stdout
    assert ("elm" in script, "gzip" in script) == (True, False)


def test_vcrpy_replays_each_of_several_bodies_that_end_in_blank_lines(tmp_path):
    bodies = [sse("a"), b"wait\n...\n", b"and...", sse("b")]
    records = [record for n, body in enumerate(bodies) for record in exchange([body], stream=n)]
    command("export", saved(tmp_path / "in.sse.zst", records), "-o", tmp_path / "out.yaml")
    with vcr.use_cassette(str(tmp_path / "out.yaml"), record_mode="none"):
        assert [httpx.post(records[0].url).content for _ in bodies] == bodies


def test_an_empty_recording_is_an_empty_har_or_cassette(tmp_path):
    source = saved(tmp_path / "in.sse.zst", [])
    assert json.loads(command("export", source, "--format", "har").stdout)["log"]["entries"] == []
    assert yaml.safe_load(command("export", source, "--format", "vcr").stdout) == {"interactions": [], "version": 1}


@pytest.mark.parametrize("flags", ["har", "vcr", "curl", "markdown", "html", "otlp --content", "recording --turn 1"])
def test_memory_does_not_grow_with_a_history_that_is_resent(tmp_path, monkeypatch, flags):
    monkeypatch.setattr(reader, "_CACHE_BYTES", 0)
    monkeypatch.setattr(packing, "_RECORDS_PER_BLOCK", 8)
    monkeypatch.setattr(otlp, "_BATCH_CHARACTERS", 1000)
    history = asking(user("Tell me about the tree. " * 2000), {"role": "assistant", "content": "No."}, user("Do."))

    def peak(turns):
        records = [record for n in range(turns) for record in exchange(chat_reply("a"), stream=n, body=history)]
        source = saved(tmp_path / f"{turns}.sse.zst", records, started="2026-01-02T03:04:05+00:00")
        tracemalloc.start()
        try:
            command("export", source, "--format", *flags.split(), "--force", "-o", tmp_path / "out")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)  # which imports the format
    assert peak(24) - peak(4) < 20 * len(json.dumps(history)) / 3
