import json
import os
import sys
import time
import uuid
from datetime import UTC, datetime

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

import ratatoskr.share.export
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.server.stub.script import parse_script
from ratatoskr.server.stub.server import StubServer
from ratatoskr.share.export import genai
from tests.agents import Agent, delegating, one_by_one
from tests.share.export.support import asking, command, tool_conversation, user
from tests.support import chat, chat_reply, exchange, saved, sse, timeline_of

STARTED, START = "2026-01-02T03:04:05+00:00", 1767323045 * 10**9


@pytest.fixture
def source(tmp_path):
    return saved(tmp_path / "in.sse.zst", tool_conversation(), started=STARTED)


def spans_of(source, *arguments):
    (line,) = command("export", source, "--format", "otlp", *arguments).stdout.splitlines()
    spans = json.loads(line)["resourceSpans"][0]["scopeSpans"][0]["spans"]
    for span in spans:
        span["attributes"] = {pair["key"]: next(iter(pair["value"].values())) for pair in span.get("attributes", [])}
        span["ms"] = [(int(span[f"{edge}TimeUnixNano"]) - START) / 10**6 for edge in ("start", "end")]
    return spans


def requests_of(source, *arguments):
    return [span for span in spans_of(source, *arguments) if span["kind"] == 3]


def test_sub_agents_hang_under_the_tool_that_started_them(tmp_path):
    spans = spans_of(saved(tmp_path / "in.sse.zst", one_by_one(*delegating()), started=STARTED))
    names = {span["spanId"]: span["name"] for span in spans}
    assert [(span["name"], names.get(span.get("parentSpanId"))) for span in spans] == [
        ("invoke_agent", None),
        ("chat elm", "invoke_agent"),
        ("execute_tool ask", "chat elm"),
        ("invoke_agent ask", "execute_tool ask"),
        ("chat elm", "invoke_agent ask"),
        ("chat elm", "invoke_agent"),
    ]
    assert len({span["traceId"] for span in spans}) == 1


def test_the_provider_is_the_host_s_and_cache_and_reasoning_are_counted(tmp_path):
    usage = {"prompt_tokens": 50, "completion_tokens": 20, "cached_tokens": 40, "reasoning_tokens": 18}
    chunks = [*chat_reply("a")[:-1], sse({"choices": [], "usage": usage}), sse("[DONE]")]
    records = exchange(chunks, url="https://api.groq.com/openai/v1/chat/completions")
    (span,) = spans_of(saved(tmp_path / "in.sse.zst", records, started=STARTED))
    keys = ("provider.name", "usage.cache_read.input_tokens", "usage.reasoning.output_tokens")
    assert [span["attributes"][f"gen_ai.{key}"] for key in keys] == ["groq", "40", "18"]


def test_a_call_to_an_mcp_server_follows_mcp_s_conventions(tmp_path):
    call = {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": "tide"}}
    answer = sse({"jsonrpc": "2.0", "id": 7, "result": {"content": [], "isError": True}})
    records = exchange([answer], url="http://127.0.0.1/mcp", body=call, headers=[("mcp-session-id", "s")])
    (span,) = spans_of(saved(tmp_path / "in.sse.zst", records, started=STARTED))
    assert span["name"] == "tools/call tide"
    expected = {"mcp.method.name": "tools/call", "mcp.session.id": "s", "jsonrpc.request.id": "7"}
    assert span["attributes"].items() >= (expected | {"error.type": "tool_error", "gen_ai.tool.name": "tide"}).items()
    assert "gen_ai.provider.name" not in span["attributes"]


def test_a_429_is_retried_and_rejected_spans_are_reported(source, tmp_path):
    answer = ExportTraceServiceResponse(partial_success={"rejected_spans": 3, "error_message": "too old"})
    url = "http://127.0.0.1/v1/traces"
    busy, taken = exchange([b""], url=url, status=429), exchange([answer.SerializeToString()], url=url, stream=1)
    busy[1].headers.append(("retry-after", "0"))
    with StubServer([saved(tmp_path / "receiver.sse.zst", [*busy, *taken])]) as stub:
        said = command("export", source, "--endpoint", stub.url).stderr
    assert ("rejected 3 spans: too old" in said, "sent 1 span" in said, len(stub.requests)) == (True, True, 2)


def test_a_turn_and_its_tool_follow_the_conventions(source):
    agent, first, tool, second = spans_of(source)
    assert [(span["name"], span["kind"], span["ms"]) for span in (first, tool, second)] == [
        ("chat elm", 3, [0, 70]),
        ("execute_tool weather", 1, [30, 1000]),
        ("chat elm", 3, [1000, 1070]),
    ]
    assert (tool["traceId"], tool["parentSpanId"]) == (first["traceId"], first["spanId"])
    assert len(bytes.fromhex(first["traceId"])) == 16
    assert (agent["name"], agent["ms"], "parentSpanId" in agent) == ("invoke_agent", [0, 1070], False)
    assert (second["traceId"], second["parentSpanId"]) == (first["traceId"], agent["spanId"])
    assert {key: value for key, value in first["attributes"].items() if not key.startswith("ratatoskr.")} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "elm",
        "gen_ai.request.stream": True,
        "gen_ai.request.max_tokens": "50",
        "gen_ai.request.temperature": 0.0,
        "gen_ai.response.model": "elm",
        "gen_ai.response.finish_reasons": {"values": [{"stringValue": "tool_calls"}]},
        "gen_ai.response.time_to_first_chunk": 0.02,
        "gen_ai.usage.input_tokens": "9",
        "gen_ai.usage.output_tokens": "4",
        "server.address": "127.0.0.1",
        "server.port": "8000",
    }
    assert spans_of(source) == [agent, first, tool, second]


def test_content_goes_only_on_request(source):
    assert "Oslo" not in json.dumps(spans_of(source))
    _, first, tool, second = (span["attributes"] for span in spans_of(source, "--content"))
    assert (tool["gen_ai.tool.call.arguments"], tool["gen_ai.tool.call.result"]) == ('{"city":"Oslo"}', "4 C")
    assert json.loads(second["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [{"type": "text", "content": "It is 4 degrees."}]}
    ]
    official = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI")}
    assert {key for key in first | tool | second if key.startswith("gen_ai.")} <= official


def test_phases_last_until_the_next_one(tmp_path):
    phases = [sse({"phase": name}, "worker_phase") for name in ("BuildingPrompt", "Streaming")]
    records = exchange([*phases, sse({"content": "Hi"}, "text"), sse({}, "done")])
    spans = spans_of(saved(tmp_path / "in.sse.zst", records, started=STARTED))
    assert [(span["name"], span["ms"]) for span in spans] == [
        ("invoke_agent", [0, 60]),
        ("phase BuildingPrompt", [20, 30]),
        ("phase Streaming", [30, 60]),
    ]


def test_failures_are_errors_whose_words_count_as_content(tmp_path):
    records = [
        *exchange([b'{"error": "Oslo? \\ud800"}'], status=429, body=asking(user("?"), seed=10**30)),
        *exchange([chat(role="assistant")], stream=1, how="cut"),
    ]
    source = saved(tmp_path / "in.sse.zst", records, started=STARTED)
    assert [(span["status"], span["attributes"]["error.type"]) for span in requests_of(source)] == [
        ({"code": 2}, "429"),
        ({"code": 2}, "cut"),
    ]
    assert "Oslo" in requests_of(source, "--content")[0]["status"]["message"]


def test_no_time_is_invented(tmp_path):
    (tmp_path / "body").write_bytes(b"".join(chat_reply("a")))
    for source in (tmp_path / "body", saved(tmp_path / "undated.sse.zst", tool_conversation())):
        with pytest.raises(RatatoskrError, match="a span needs both"):
            spans_of(source)


def test_an_endpoint_gets_protobuf_and_its_refusal_is_reported(source):
    reply = '[[reply]]\nroute = "POST /v1/traces"\nbody = ""\nstatus = {}\n'
    with StubServer([parse_script('dialect = "openai-chat"\n' + reply.format(200) + reply.format(401))]) as stub:
        assert "sent 4 spans" in command("export", source, "--endpoint", stub.url).stderr
        with pytest.raises(RatatoskrError, match=r"took 0 spans.*401"):
            command("export", source, "--endpoint", stub.url)
    received = ExportTraceServiceRequest.FromString(stub.requests[0].body).resource_spans[0].scope_spans[0].spans
    assert [span.span_id.hex() for span in received] == [span["spanId"] for span in spans_of(source)]


def test_a_missing_extra_is_named(source, monkeypatch):
    monkeypatch.delitem(sys.modules, "ratatoskr.share.export.otlp", raising=False)
    monkeypatch.delattr(ratatoskr.share.export, "otlp", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    with pytest.raises(RatatoskrError, match="needs the otlp extra"):
        spans_of(source)


@pytest.mark.real
def test_phoenix_takes_the_spans_and_understands_them(tmp_path, monkeypatch):
    url = os.environ.get("RATATOSKR_PHOENIX") or pytest.skip("RATATOSKR_PHOENIX is not set")
    project = uuid.uuid4().hex
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", f"openinference.project.name={project}")
    source = saved(tmp_path / "in.sse.zst", tool_conversation(), started=datetime.now(UTC).isoformat())
    command("export", source, "--endpoint", url, "--content")
    for _ in range(100):
        response = httpx.get(f"{url}/v1/projects/{project}/spans")
        if len(spans := response.json()["data"] if response.is_success else []) == 4:
            break
        time.sleep(0.2)
    kinds = sorted((span["name"], span["span_kind"]) for span in spans)
    assert kinds == [
        ("chat elm", "LLM"),
        ("chat elm", "LLM"),
        ("execute_tool weather", "TOOL"),
        ("invoke_agent", "AGENT"),
    ]


def test_input_messages_keep_their_calls_and_a_secure_socket_has_its_port():
    agent = Agent("anthropic").say("Look.").reply(calls=[("look", "north")]).reply("An oak.")
    with timeline_of(one_by_one(agent.turns[1] | {"url": "wss://api.test/v1/messages"})) as timeline:
        attributes = next(genai.spans_of(timeline, timeline.turns, content=True)).attributes
    call = {"type": "tool_call", "id": "call_1", "name": "look", "arguments": {"input": "north"}}
    assert json.loads(attributes["gen_ai.input.messages"])[1] == {"role": "assistant", "parts": [call]}
    assert attributes["server.port"] == 443
    assert "gen_ai.usage.cache_write.input_tokens" in attributes
