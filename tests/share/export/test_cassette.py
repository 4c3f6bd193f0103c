import httpx
import pytest
import vcr
from msgspec.structs import replace

from ratatoskr.recording.importers.sources import open_source
from ratatoskr.timeline.indexer import index
from tests.share.export.support import HOSTILE, command, tool_conversation, user
from tests.support import exchange, saved, sse, timeline_of

URL = "http://127.0.0.1:8000/v1/chat/completions"


def exported(tmp_path, records):
    result = command("export", saved(tmp_path / "in.sse.zst", records), "-o", tmp_path / "out.yaml")
    return str(tmp_path / "out.yaml"), result.stderr


@pytest.mark.parametrize(
    "body",
    [sse("a") + sse(" b "), sse(HOSTILE), b"data: a\r\n\r\n", b"\xef\xbb\xbfdata: a\n", b"\xff\x00", b"", b"\n\n"],
)
def test_vcrpy_replays_the_exact_bytes(tmp_path, body):
    records = exchange([body[:3], body[3:]], body={"a": HOSTILE})
    records[1].headers += [("Content-Encoding", "gzip"), ("Content-Length", "3"), ("x-a", "1"), ("x-a", "2")]
    cassette, _ = exported(tmp_path, records)
    with vcr.use_cassette(cassette, record_mode="none", match_on=["method", "uri", "raw_body"]):
        response = httpx.post(URL, content=records[0].body)
    assert (response.status_code, response.content) == (200, body)
    assert response.headers.get_list("x-a") == ["1", "2"]


def test_it_reopens_as_the_same_conversation(tmp_path):
    records = tool_conversation(HOSTILE)
    with open_source(exported(tmp_path, records)[0]) as reader, timeline_of(records) as original:
        assert index(reader).view() == [replace(turn, started=None, duration=None) for turn in original.view()]


def test_a_key_in_the_url_needs_the_filter_that_the_warning_names(tmp_path):
    cassette, warnings = exported(tmp_path, exchange([sse("a")], url=f"{URL}?key=[masked-1]", how="cut"))
    assert "filter_query_parameters" in warnings
    assert "end it cleanly" in warnings
    with vcr.use_cassette(cassette, record_mode="none", filter_query_parameters=["key"]):
        assert httpx.post(f"{URL}?key=mine").content == sse("a")


def test_the_openai_client_streams_from_it(tmp_path):
    import openai

    cassette, _ = exported(tmp_path, tool_conversation())
    with (
        vcr.use_cassette(cassette, record_mode="none"),
        openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none", max_retries=0) as client,
    ):
        turns = [list(client.chat.completions.create(model="elm", messages=[user("?")], stream=True)) for _ in "01"]
    assert turns[0][0].choices[0].delta.tool_calls[0].function.name == "weather"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in turns[1]) == "It is 4 degrees."
