"""What is particular to each API."""

import pytest

from tests.dialects.samples import (
    DONE,
    OSLO,
    STREAMS,
    artifact,
    block,
    calls_of,
    candidate,
    chunk,
    event,
    fragment,
    message,
    output,
    read,
    read_document,
    response,
    rpc,
    status,
    task,
)
from tests.support import exchange, sse, timeline_of


def chat(*events, finish="stop", **options):
    return read("openai-chat", [chunk(role="assistant"), *events, chunk(finish), DONE], **options)


def sources(view):
    return [(citation.url, citation.title) for citation in view.citations]


def vendor_calls(view):
    return [(call.name, call.arguments, call.result, call.failed) for call in view.vendor_tool_calls]


class TestChat:
    @pytest.mark.parametrize(
        "delta",
        [
            {"reasoning": "Hm"},
            {"reasoning_content": "Hm", "reasoning": "Hm"},
            {"reasoning": "Hm", "reasoning_details": [event("reasoning.text", text="Hm")]},
            {"reasoning_details": [event("reasoning.summary", summary="Hm"), event("reasoning.encrypted", data="x")]},
            {"content": [event("thinking", thinking=[event("text", text="Hm")])]},
            {"content": [event("reasoning", summary=[event("summary_text", text="Hm")])]},
        ],
    )
    def test_thinking_under_any_name_is_read_once(self, delta):
        view, findings = chat(chunk(**delta), chunk(content=[event("text", text="Yes")]))
        assert (view.thinking, view.text, findings) == ("Hm", "Yes", [])

    @pytest.mark.parametrize(
        "fragments",
        [
            [(1, "a", "one", '{"n":'), (1, None, None, "1}"), (2, "b", "two", None)],
            [(None, "a", "one", '{"n":'), (None, None, None, "1}"), (None, "b", "two", "{}")],
            [(None, "", "one", '{"n":1}'), (None, "", "two", "{}")],
            [(0, "a", "one", '{"n":1}'), (0, "b", "two", "{}")],
            [(0, "a", "one", '{"n":'), (0, "b", "two", "{}"), (0, "a", None, "1}")],
            [(0, "a", "one", '{"n":'), (0, "a", "one", "1}"), (1, "b", "two", "")],
            [(0, "a", "one", '{"n":'), (1, "b", "two", "{"), (0, "", "", "1}"), (1, "", "", "}")],
            [(0, "a", "o", ""), (0, None, "ne", '{"n":1}'), (1, "b", "two", {})],
            [(0, "a", "one", '{"n":'), (1, "a", None, "1}"), (2, "b", "two", "")],
        ],
    )
    def test_calls_are_told_apart_however_they_are_numbered(self, fragments):
        view, _ = chat(*(fragment(*each) for each in fragments), finish="tool_calls")
        assert calls_of(view.tool_calls) == [("one", {"n": 1}), ("two", {})]

    def test_one_tool_called_twice_with_no_index_or_id_is_two_calls(self):
        view, _ = chat(fragment(name="add", arguments='{"n":1}'), fragment(name="add", arguments='{"n":2}'))
        assert calls_of(view.tool_calls) == [("add", {"n": 1}), ("add", {"n": 2})]

    def test_a_legacy_function_call(self):
        calls = [chunk(function_call={"name": "add", "arguments": "{"}), chunk(function_call={"arguments": "}"})]
        view, findings = chat(*calls, finish="function_call")
        assert (calls_of(view.tool_calls), findings) == ([("add", {})], [])

    def test_a_forced_call_may_finish_as_stop(self):
        body = {"messages": [{"role": "user"}], "tool_choice": {"type": "function", "function": {"name": "add"}}}
        assert chat(fragment(0, "a", "add", "{}"), body=body)[1] == ["note:tool-finishes-as-stop"]

    @pytest.mark.parametrize(
        "fields",
        [
            {"x_groq": {"usage": {"prompt_tokens": 7, "completion_tokens": 5}}},
            {"choices": [{"index": 0, "delta": {}, "usage": {"prompt_tokens": 7, "completion_tokens": 5}}]},
            {"choices": None, "usage": {"input_tokens": 7, "output_tokens": 5}},
            {"timings": {"cache_n": 4, "prompt_n": 3, "predicted_n": 5}},
        ],
    )
    def test_usage_in_odd_places(self, fields):
        view, findings = chat(chunk(content="a"), chunk(content="b") | fields)
        assert (view.usage.input_tokens, view.usage.output_tokens, findings) == (
            7,
            5,
            ["missing-field"] * (fields.get("choices", 0) is None),
        )

    def test_further_choices_and_refusals_are_kept_apart(self):
        view, findings = chat(chunk(refusal="No"), chunk(index=1, content="Yes"), chunk("length", index=1))
        assert (view.text, view.refusal, view.other_choices, view.finish_reason) == ("", "No", ["Yes"], "stop")
        assert findings == []

    def test_legacy_completions(self):
        pieces = [("Once", None), (" upon", None), ("", "length")]
        events = [{"object": "text_completion", "choices": [{"text": t, "finish_reason": r}]} for t, r in pieces]
        view, findings = read("openai-chat", [*events, DONE])
        assert (view.text, view.finish_reason, findings) == ("Once upon", "length", [])

    def test_sources_that_every_chunk_repeats_are_listed_once(self):
        listed = {"citations": ["u1", "u2"], "search_results": [{"url": "u1", "title": "One"}]}
        annotation = event("url_citation", url_citation={"url": "u3", "title": "Three"})
        view, _ = chat(chunk(content="a") | listed, chunk(content="b") | listed, chunk(annotations=[annotation]))
        assert sources(view) == [("u1", "One"), ("u2", ""), ("u3", "Three")]

    def test_a_tool_that_the_server_ran(self):
        tool = {"index": 0, "type": "search", "arguments": "{}"}
        view, _ = chat(chunk(executed_tools=[tool]), chunk(executed_tools=[tool | {"output": "Found"}]))
        assert (view.tool_calls, vendor_calls(view)) == ([], [("search", {}, "Found", False)])

    @pytest.mark.parametrize(("how", "status"), [("complete", "done"), ("cut", "cut")])
    def test_without_the_done_marker_only_a_clean_close_ends_it(self, how, status):
        assert read("openai-chat", STREAMS["openai-chat"][:-1], how=how)[0].status == status


class TestAnthropic:
    def test_server_tools_and_citations(self):
        failure = event("web_search_tool_result_error", error_code="unavailable")
        cited = event("citations_delta", citation={"url": "u1", "title": "One"})
        events = message(
            block(0, event("server_tool_use", id="s1", name="web_search", input=OSLO)),
            block(1, event("web_search_tool_result", tool_use_id="s1", content=failure)),
            block(2, event("text", text=""), cited),
        )
        view, findings = read("anthropic", events)
        assert (vendor_calls(view), view.tool_calls) == ([("web_search", OSLO, failure, True)], [])
        assert (sources(view), findings) == ([("u1", "One")], [])

    def test_a_refusal(self):
        events = message(reason="refusal")
        events[1]["delta"]["stop_details"] = event("refusal", explanation="Not this.")
        view, _ = read("anthropic", events)
        assert (view.text, view.refusal, view.finish_reason) == ("", "Not this.", "refusal")

    def test_a_fallback_model_takes_over_a_withdrawn_block(self):
        withdrawn = block(0, event("tool_use", id="k1", name="weather"))
        withdrawn[-1]["incomplete"] = True
        fallback = block(0, event("fallback", to={"model": "ash"}))
        view, findings = read("anthropic", message(withdrawn, fallback, block(1, event("text", text="Yes"))))
        assert (view.model, view.text, findings) == ("ash", "Yes", [])

    def test_a_compaction_is_not_the_answer(self):
        view, _ = read("anthropic", message(block(0, event("compaction"), event("compaction_delta", content="So far"))))
        assert (view.text, calls_of(view.vendor_tool_calls)) == ("", [("compaction", "So far")])


class TestResponses:
    def test_what_had_no_deltas_is_taken_from_the_first_snapshot(self):
        events = [each for each in STREAMS["openai-responses"] if not each["type"].endswith(".delta")]
        view, findings = read("openai-responses", events)
        assert (view.thinking, view.text, calls_of(view.tool_calls)) == (
            "Check it.",
            "It is cold.",
            [("weather", OSLO)],
        )
        assert findings == ["note:id-gap"]

    def test_items_are_followed_by_id_where_there_is_no_output_index(self):
        events = [{k: v for k, v in each.items() if not k.endswith("_index")} for each in STREAMS["openai-responses"]]
        view, findings = read("openai-responses", events)
        assert (view.text, calls_of(view.tool_calls), findings) == (
            "It is cold.",
            [("weather", OSLO)],
            ["missing-field"],
        )

    def test_a_resumed_stream_holds_only_what_followed(self):
        view, findings = read("openai-responses", STREAMS["openai-responses"][7:])
        assert (view.status, view.thinking, view.text) == ("done", "", " cold.")
        assert findings == ["note:delta-before-start"]

    def test_each_summary_part_is_compared_with_its_own_snapshot(self):
        stream = "response.reasoning_summary_text"
        inner = [
            event(f"{stream}.{stage}", summary_index=index, **{key: text})
            for index, text in enumerate(["One", "Two"])
            for stage, key in (("delta", "delta"), ("done", "text"))
        ]
        item = event("reasoning", id="rs1", summary=[{"text": "One"}, {"text": "Two"}])
        view, findings = read("openai-responses", response(output(0, item, *inner)))
        assert (view.thinking, findings) == ("OneTwo", [])

    def test_the_vendors_tools_are_kept_apart_from_the_callers(self):
        items = [
            event("web_search_call", id="1", status="completed", action={"query": "ice"}),
            event("mcp_call", id="2", name="ask", arguments="{}", error="Down"),
            event("shell_call", id="3", call_id="c3", action={}, environment=event("container_reference")),
            event("shell_call_output", id="4", call_id="c3", output=["ok"]),
            event("shell_call", id="5", call_id="c5", action={"commands": ["ls"]}),
            event("custom_tool_call", id="6", call_id="c6", name="patch", input="*** Begin"),
        ]
        view, findings = read("openai-responses", response(*(output(*each) for each in enumerate(items))))
        assert vendor_calls(view) == [
            ("web_search", {"query": "ice"}, "completed", False),
            ("ask", {}, "Down", True),
            ("shell", {}, ["ok"], False),
        ]
        assert (calls_of(view.tool_calls), findings) == ([("shell", {"commands": ["ls"]}), ("patch", "*** Begin")], [])

    def test_a_citation_is_listed_once(self):
        cited = event("url_citation", url="u1", title="One")
        item = event("message", id="m", role="assistant", content=[event("output_text", text="a", annotations=[cited])])
        events = response(output(0, item, event("response.output_text.annotation.added", annotation=cited)))
        assert sources(read("openai-responses", events)[0]) == [("u1", "One")]

    @pytest.mark.parametrize(
        ("final", "ending"),
        [
            ({"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, ("done", "content_filter")),
            ({"status": "failed", "error": {"message": "Boom"}}, ("error", "failed")),
            ({"status": "cancelled"}, ("cancelled", "cancelled")),
        ],
    )
    def test_endings(self, final, ending):
        events = response(**final)
        for view, findings in (read("openai-responses", events), read_document(events[-1]["response"])):
            assert ((view.status, view.finish_reason), findings) == (ending, [])


class TestGemini:
    def test_code_execution_and_grounding(self):
        grounding = {"groundingChunks": [{"web": {"uri": "u1", "title": "One"}}]}
        events = [
            candidate({"executableCode": {"code": "print(1)"}}, groundingMetadata=grounding),
            candidate({"codeExecutionResult": {"outcome": "OUTCOME_FAILED", "output": "No"}}),
            candidate(finishReason=1, groundingMetadata=grounding),
        ]
        view, _ = read("gemini", events)
        assert vendor_calls(view) == [("code_execution", "print(1)", "No", True)]
        assert (sources(view), view.finish_reason) == ([("u1", "One")], "STOP")

    def test_arguments_streamed_by_path(self):
        partials = [
            {"jsonPath": "$.stops[0].city", "stringValue": "Os", "willContinue": True},
            {"jsonPath": "$.stops[0].city", "stringValue": "lo"},
            {"jsonPath": "$['by sea']", "boolValue": False},
            {"jsonPath": "$.stops[9]", "numberValue": 1},
        ]
        calls = [{"name": "plan"}, *({"partialArgs": [each]} for each in partials)]
        events = [candidate({"functionCall": call | {"willContinue": True}}) for call in calls]
        view, findings = read("gemini", [*events, candidate({"functionCall": {}}, finishReason="STOP")])
        assert (calls_of(view.tool_calls), findings) == ([("plan", {"stops": [OSLO], "by sea": False})], [])

    def test_a_blocked_prompt_is_a_refusal(self):
        view, _ = read("gemini", [{"promptFeedback": {"blockReason": "SAFETY"}}])
        assert (view.status, view.finish_reason, view.refusal) == ("done", "SAFETY", "The prompt was blocked: SAFETY")

    def test_a_malformed_call_is_an_error(self):
        view, _ = read("gemini", [candidate(finishReason="MALFORMED_FUNCTION_CALL", finishMessage="Bad call")])
        assert view.error.message == "Bad call"

    def test_the_code_assist_envelope(self):
        assert read("gemini", [{"response": each} for each in STREAMS["gemini"]])[0].text == "It is cold."


def test_ollama_generate():
    events = [{"model": "elm", **each} for each in ({"response": "", "thinking": "Hm"}, {"response": "Yes"})]
    view, _ = read("ollama", [*(each | {"done": False} for each in events), {"response": "", "done": True}])
    assert (view.status, view.thinking, view.text) == ("done", "Hm", "Yes")


class TestAgUi:
    def run(self, *events, **finish):
        ends = {"threadId": "t", "runId": "r"}
        return read("ag-ui", [event("RUN_STARTED", **ends), *events, event("RUN_FINISHED", **ends, **finish)])

    def test_chunks_start_and_end_their_own_parts(self):
        view, findings = self.run(
            event("TEXT_MESSAGE_CHUNK", messageId="m", delta="Yes"),
            event("TOOL_CALL_CHUNK", toolCallId="a", toolCallName="one", delta='{"n":'),
            event("TOOL_CALL_CHUNK", delta="1}"),
            event("TOOL_CALL_CHUNK", toolCallId="b", toolCallName="two"),
            outcome=event("success", pendingToolCallIds=["a", "b"]),
        )
        assert (view.text, calls_of(view.tool_calls), findings) == ("Yes", [("one", {"n": 1}), ("two", {})], [])

    def test_steps_are_phases_and_a_run_can_be_cancelled(self):
        steps = [event(kind, stepName="plan") for kind in ("STEP_STARTED", "STEP_FINISHED")]
        view, findings = self.run(*steps, outcome=event("cancelled"))
        assert (view.phases, view.status, findings) == (["plan"], "cancelled", [])

    @pytest.mark.parametrize(("tools", "findings"), [([{"name": "weather"}], []), ([], ["tool-without-result"])])
    def test_only_the_clients_own_tools_go_without_a_result(self, tools, findings):
        body = {"threadId": "t", "runId": "r", "messages": [], "tools": tools}
        assert read("ag-ui", [*STREAMS["ag-ui"][:7], STREAMS["ag-ui"][-1]], body=body)[1] == findings


def test_vercel_provider_tools_sources_and_abort():
    events = [
        event("tool-input-available", toolCallId="s", toolName="search", input=OSLO, providerExecuted=True),
        event("tool-output-error", toolCallId="s", errorText="Down"),
        event("source-url", sourceId="1", url="u1", title="One"),
        event("abort"),
        DONE,
    ]
    view, findings = read("vercel-ai", events)
    assert (vendor_calls(view), sources(view)) == ([("search", OSLO, "Down", True)], [("u1", "One")])
    assert (view.status, findings) == ("cancelled", [])


class TestMcp:
    CALL = rpc(method="tools/call", params={"name": "weather", "arguments": OSLO})

    def test_the_requests_call_is_the_turns(self):
        view, findings = read("mcp", STREAMS["mcp"], body=self.CALL)
        (call,) = view.tool_calls
        assert (call.name, call.arguments, call.result, call.failed) == ("weather", OSLO, "It is\n cold.", False)
        assert (view.phases, findings) == (["progress 1 of 2"], [])

    def test_a_tools_own_failure_fails_the_call_and_not_the_turn(self):
        view, _ = read("mcp", [rpc({"content": [event("text", text="No")], "isError": True})], body=self.CALL)
        assert (view.status, view.finish_reason, view.tool_calls[0].failed) == ("done", "isError", True)

    def test_a_response_under_another_id(self):
        assert read("mcp", [rpc({"content": []}, id="1")], body=self.CALL)[1] == ["id-changed"]

    def test_the_tool_list_is_the_inventory(self):
        listed = rpc({"tools": [{"name": "weather", "description": "Says", "inputSchema": {"type": "object"}}]})
        with timeline_of(exchange([sse(listed)])) as timeline:
            ((_, (tool,)),) = timeline.inventory
        assert (tool.name, tool.description, tool.schema) == ("weather", "Says", {"type": "object"})


class TestA2a:
    def test_version_0_3(self):
        said = {"kind": "message", "messageId": "m", "role": "agent", "parts": [{"kind": "text", "text": "Which?"}]}
        update = {
            "kind": "status-update",
            "taskId": "t",
            "contextId": "c",
            "status": {"state": "input-required", "message": said},
        }
        view, findings = read("a2a", [rpc(update | {"final": True})])
        assert (view.status, view.text, view.finish_reason, findings) == ("done", "Which?", "input-required", [])

    @pytest.mark.parametrize("kind", ["artifact-update", "message", "status-update", "task"])
    def test_a_status_is_read_whatever_kind_it_claims(self, kind):
        view, _ = read("a2a", [rpc({"kind": kind, "taskId": "t", "status": {"state": "working"}})])
        assert view.phases == ["working"]

    def test_plain_http_has_no_envelope(self):
        view, findings = read("a2a", [each["result"] for each in STREAMS["a2a"]])
        assert (view.status, view.text, view.phases, findings) == ("done", "It is cold.", ["submitted", "working"], [])

    def test_a_message_with_no_task_is_the_whole_reply(self):
        view, _ = read("a2a", [rpc({"message": {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": "Hi"}]}})])
        assert (view.status, view.text) == ("done", "Hi")

    def test_a_snapshot_adds_only_what_was_missed(self):
        view, findings = read("a2a", [artifact("It"), task("WORKING", "It is"), artifact(" cold.", append=True)])
        assert (view.text, findings) == ("It is cold.", [])

    @pytest.mark.parametrize(
        ("state", "ending"), [("FAILED", "error"), ("CANCELED", "cancelled"), ("AUTH_REQUIRED", "done")]
    )
    def test_endings(self, state, ending):
        assert read("a2a", [status(state)])[0].status == ending
