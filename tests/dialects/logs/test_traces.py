from tests.dialects.logs.samples import (
    ANSWER,
    MODEL_CALL,
    PARTS,
    PORT,
    RESULT,
    adk,
    conventions,
    openinference,
    openllmetry,
    otlp,
    span,
)
from tests.dialects.logs.support import Opened

TOOL = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "tide", "gen_ai.tool.call.id": "k"}
FAILED = {"code": "STATUS_CODE_ERROR", "message": "Boom"}


def test_a_call_that_two_libraries_traced_is_one_turn():
    nested = otlp(span("outer", 0, 3, adk(1)), span("http", 0, 2, {}, "outer"), span("inner", 0, 2, MODEL_CALL, "http"))
    beside = [otlp(span("a", 4, 7, conventions(3))), otlp(span("b", 5, 7, openllmetry(3)), library="two")]
    log = Opened([nested, *beside])
    assert (log.column("text"), log.calls, log.column("duration")) == (["", ANSWER], [("tide", PORT, RESULT)], [2, 3])


def test_equal_calls_that_one_library_traced_at_once_are_two_turns():
    assert len(Opened([otlp(span("a", 0, 3, conventions(3)), span("b", 1, 3, conventions(3)))]).turns) == 2


def test_two_libraries_may_trace_one_call_in_two_traces():
    framework = otlp(span("a", 0, 3, conventions(3)), span("b", 0, 3, conventions(3)))
    sdk = [span(name, 1, 3, openllmetry(3), traceId=name) for name in "cd"]
    assert len(Opened([framework, otlp(*sdk, library="two")]).turns) == 2


def test_two_libraries_may_count_one_reply_differently():
    def traced(name, start, output):
        more = {"gen_ai.response.id": "reply-1", "gen_ai.usage.output_tokens": output}
        return otlp(span(name, start, 3, conventions(3) | more, traceId=name), library=name)

    (turn,) = Opened([traced("wrapper", 0, 6), traced("sdk", 1, 5)]).turns
    assert turn.tokens.output == 5


def test_a_call_that_is_listed_among_the_parts_too_is_one_call():
    part = "llm.output_messages.0.message.contents.0"
    again = {f"{part}.message_content.type": "tool_use", f"{part}.tool_call.function.name": "tide"}
    (turn,) = Opened([otlp(span("a", 0, 1, openinference(1) | again))]).turns
    assert [call.name for call in turn.tool_calls] == ["tide"]


def test_the_tries_inside_one_span_are_turns():
    tries = span("a", 0, 1, conventions(1), "outer", status=FAILED), span("b", 2, 3, conventions(1), "outer")
    log = Opened([otlp(span("outer", 0, 3, MODEL_CALL), *tries)])
    assert (log.column("status"), log.serious) == (["error", "done"], ["logged-error"])


def test_a_model_call_under_a_tool_is_a_sub_agents():
    asked = {"gen_ai.input.messages": [{"role": "user", "content": "Look."}], "gen_ai.output.messages": PARTS[3:]}
    spans = span("a", 0, 1, conventions(1)), span("tool", 2, 5, TOOL), span("sub", 3, 4, MODEL_CALL | asked, "tool")
    log = Opened([otlp(*spans, span("b", 6, 7, conventions(3)))])
    assert (log.column("thread"), log.turns[1].caller.id) == ([0, 1, 0], "k")


def test_a_tools_span_gives_the_last_result_and_its_failure():
    (turn,) = Opened([otlp(span("a", 0, 1, conventions(1)), span("tool", 2, 5, TOOL, status=FAILED))]).turns
    assert (turn.tool_calls[0].result, turn.tool_calls[0].failed) == ("Boom", True)


def test_spans_without_content_are_one_thread_with_no_false_finding():
    models = [
        span(f"m{n}", 2 * n, 2 * n + 1, MODEL_CALL | {"gen_ai.response.finish_reasons": ["stop"]}) for n in range(6)
    ]
    tools = [span(f"t{n}", 2 * n + 1, 2 * n + 2, TOOL | {"gen_ai.tool.call.id": f"k{n}"}) for n in range(5)]
    log = Opened([otlp(*models, *tools)])
    assert (log.column("thread"), len(log.calls), log.serious) == ([0] * 6, 5, [])
    assert "capture of content" in log.warnings[0]


def test_a_tracer_that_leaves_calls_out_of_the_history_causes_no_finding():
    lossy = {key: value for key, value in openllmetry(3).items() if "tool_calls" not in key}
    log = Opened([otlp(span("a", 0, 1, openllmetry(1)), span("b", 2, 3, lossy))])
    assert (log.calls, log.serious) == ([("tide", PORT, RESULT)], [])


def test_a_reply_may_be_traced_as_several_messages():
    more = {"llm.output_messages.1.message.role": "assistant", "llm.output_messages.1.message.content": "Looking."}
    (turn,) = Opened([otlp(span("a", 0, 1, openinference(1) | more))]).turns
    assert (turn.text, len(turn.tool_calls)) == ("Looking.", 1)
