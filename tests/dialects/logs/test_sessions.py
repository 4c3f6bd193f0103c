"""Errors, aborts, compaction, branches and sub-agents in agents' sessions."""

import json

from tests.dialects.logs.samples import (
    ANSWER,
    ASK,
    ATIF_STEPS,
    CHAT,
    GEMINI,
    ITEMS,
    LOGS,
    RESULT,
    claude,
    codex,
    codex_count,
    pi,
    result,
    text,
    use,
)
from tests.dialects.logs.support import Opened, at, lines

QUESTION = claude(0, "user", text(ASK))


def system(second, subtype, **more):
    return {"type": "system", "subtype": subtype, "sessionId": "s", "timestamp": at(second), **more}


def test_a_turn_lasts_from_what_it_was_given_to_its_last_line():
    log = Opened(LOGS["claude code"])
    assert (log.column("started"), log.column("duration")) == ([0, 3], [2, 4])


def test_a_reply_whose_lines_have_results_between_them_is_one_turn():
    first = [claude(1, "assistant", use("a"), reply="m"), claude(2, "user", result("a"))]
    second = [claude(3, "assistant", use("b", "moon"), reply="m"), claude(4, "user", result("b", is_error=True))]
    log = Opened([QUESTION, *first, *second])
    (turn,) = log.turns
    assert ([call.failed for call in turn.tool_calls], turn.tokens.output, turn.duration) == ([False, True], 5, 3)


def test_a_prompt_that_got_no_reply_is_kept():
    assert Opened([[*CHAT, {"role": "user", "content": "Hello?"}]]).asides == ["Hello?"]


def test_a_call_that_never_got_its_result_is_found():
    log = Opened([[*CHAT[:2], {"role": "user", "content": "Well?"}, CHAT[3]]])
    assert (log.serious, "resend" in log.findings[0].advice) == (["tool-without-result"], False)


def test_tools_that_are_listed_once_hold_for_every_turn():
    tool = {"name": "tide", "parameters": {"type": "object", "required": ["day"]}}
    log = Opened([{"tools": [tool], "messages": [CHAT[0], CHAT[3], *CHAT]}])
    assert [(finding.code, finding.turn) for finding in log.findings] == [("schema-mismatch", 1)]


def test_searches_that_find_nothing_are_no_loop_unless_they_are_the_same():
    def findings(commands):
        rounds = [
            (
                claude(2 * n + 1, "assistant", use(f"k{n}", "bash", {"command": command})),
                claude(2 * n + 2, "user", result(f"k{n}", "Command exited with code 1", is_error=True)),
            )
            for n, command in enumerate(commands)
        ]
        return Opened([QUESTION, *sum(rounds, ()), claude(20, "assistant", text("No."))]).serious

    assert (findings(["grep a", "grep b", "grep c"]), findings(["grep a"] * 3)) == ([], ["call-loop"])


def test_the_calls_of_a_failed_reply_are_owed_no_result():
    header, question, *rest = LOGS["pi"]
    failed = pi(1, "assistant", {"type": "toolCall", "id": "x", "name": "tide", "arguments": {}}, stopReason="error")
    assert Opened([header, question, failed, *rest]).serious == ["logged-error"]


def test_claude_codes_retries_errors_and_interruptions():
    log = Opened(
        [
            QUESTION,
            system(1, "api_error", error={"message": "Overloaded"}),
            claude(2, "assistant", text("High ti")),
            claude(3, "user", text("[Request interrupted by user]")),
            claude(4, "assistant", text("API Error: 400 too long"), isApiErrorMessage=True),
        ]
    )
    assert log.column("status") == ["cancelled", "error"]
    assert [(finding.code, finding.severity, finding.evidence) for finding in log.findings] == [
        ("logged-error", "note", "Overloaded (it was tried again)"),
        ("logged-error", "error", "API Error: 400 too long"),
    ]


def test_a_log_that_ends_during_a_retry_has_failed():
    assert Opened([QUESTION, system(1, "api_error", error={"message": "Overloaded"})]).serious == ["logged-error"]


def test_a_log_that_ends_after_the_thinking_is_cut_and_blames_nobody():
    log = Opened([QUESTION, claude(1, "assistant", {"type": "thinking", "thinking": "Hm."})])
    assert (log.column("status"), log.serious) == (["cut"], [])


def test_a_compaction_drops_the_history_and_keeps_the_thread():
    after = [system(8, "compact_boundary"), claude(9, "user", text("Summary.")), claude(10, "assistant", text("OK."))]
    log = Opened(
        [*LOGS["claude code"], *after, claude(11, "user", text("More.")), claude(12, "assistant", text("No."))]
    )
    assert (log.given(3), log.contexts[2].dropped[-1].preview) == (["Summary.", "OK.", "More."], ANSWER)
    assert (log.column("thread"), log.serious) == ([0] * 4, [])


def test_a_total_that_lacks_a_compaction_says_so():
    whole, compacted = Opened(LOGS["claude code"]), Opened([*LOGS["claude code"], system(8, "compact_boundary")])
    assert (whole.spend.uncounted, compacted.spend.uncounted) == (0, 1)
    assert (compacted.spend.tokens, compacted.spend.cost) == (whole.spend.tokens, whole.spend.cost)


def test_a_reply_that_was_cut_short_is_not_blamed_on_a_limit_that_the_log_lacks():
    cut = claude(1, "assistant", text("High tide is"))
    cut["message"]["stop_reason"] = "max_tokens"
    (finding,) = Opened([QUESTION, cut]).findings
    assert (finding.code, "sets no limit" in finding.evidence) == ("cut-by-limit", False)


def test_a_trajectory_that_crashed_before_any_reply_shows_why():
    crash = {"role": "exit", "content": "Invalid API key", "extra": {"traceback": "Traceback ..."}}
    log = Opened([{"messages": [CHAT[0], crash]}])
    assert (log.turns[0].error.message, log.serious) == ("Invalid API key", ["logged-error"])


def test_an_edited_prompt_continues_the_earlier_turn():
    def exchange(second, words):
        return [claude(second, "user", text(words), parentUuid="u7"), claude(second + 1, "assistant", text("OK."))]

    log = Opened([*LOGS["claude code"], *exchange(10, "Low tdie?"), *exchange(20, "Low tide?")])
    assert (log.column("parent"), log.given(3)[-2:]) == ([None, 0, 1, 1], [ANSWER, "Low tide?"])


def test_claude_codes_sub_agents_in_files_beside_the_session(tmp_path):
    def agent(name, second, session="s"):
        details = {"isSidechain": True, "agentId": name, "sessionId": session}
        return lines(
            [claude(second, "user", text("Look."), **details), claude(second + 1, "assistant", text(name), **details)]
        )

    calls = [claude(1, "assistant", use("a", "Task"), reply="m"), claude(3, "assistant", use("b", "Agent"), reply="m")]
    results = [claude(20, "user", result("a"), toolUseResult={"agentId": "oak"}), claude(21, "user", result("b"))]
    (tmp_path / "s.jsonl").write_text(lines([QUESTION, *calls, *results]))
    (tmp_path / "agent-oak.jsonl").write_text(agent("oak", 2).replace('"u3"', '"v3"'))
    (tmp_path / "agent-ash.jsonl").write_text(agent("ash", 6, session="another's"))
    (folder := tmp_path / "s" / "subagents").mkdir(parents=True)
    (folder / "agent-elm.jsonl").write_text(agent("elm", 8))
    (folder / "agent-elm.meta.json").write_text('{"toolUseId": "b"}')
    log = Opened(tmp_path / "s.jsonl")
    assert [(turn.text, turn.thread, turn.caller.id) for turn in log.turns[1:]] == [("oak", 1, "a"), ("elm", 2, "b")]
    assert Opened(tmp_path / "agent-oak.jsonl").column("text") == ["oak"]


def test_a_session_can_name_no_file_outside_its_folder(tmp_path):
    side = [claude(30, "assistant", text("private"), isSidechain=True, agentId="a", sessionId="..")]
    (tmp_path / "subagents").mkdir()
    (tmp_path / "subagents" / "agent-a.jsonl").write_text(lines(side))
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "agent-b.jsonl").symlink_to(tmp_path / "subagents" / "agent-a.jsonl")
    (tmp_path / "in" / "s.jsonl").write_text(lines([claude(1, "assistant", text("Hi."), sessionId="..")]))
    assert Opened(tmp_path / "in" / "s.jsonl").column("text") == ["Hi."]


def test_stream_json_has_sub_agents_and_a_total():
    def streamed(line, parent=None):
        return {"type": line["type"], "message": line["message"], "session_id": "s", "parent_tool_use_id": parent}

    _, _, call, answered, answer = LOGS["claude code"]
    inner = streamed(claude(4, "assistant", text("Inner.")), "k")
    total = {"type": "result", "session_id": "s", "usage": {"input_tokens": 140, "output_tokens": 90}}
    log = Opened([streamed(call), inner, streamed(answered), streamed(answer), total])
    assert (log.column("thread"), log.turns[1].caller.id) == ([0, 1, 0], "k")
    assert [turn.tokens.output for turn in log.turns] == [5, 5, 85]


def test_codexs_compaction_abort_and_error():
    log = Opened(
        [
            *LOGS["codex"],
            codex(5, "compacted", {"message": "", "replacement_history": [ITEMS[0]]}),
            codex(6, "response_item", ITEMS[3]),
            codex(7, "event_msg", {"type": "turn_aborted"}),
            codex(8, "event_msg", {"type": "user_message", "message": "Again."}),
            codex(9, "event_msg", {"type": "error", "message": "quota"}),
        ]
    )
    assert (log.column("status")[2:], log.given(3)) == (["cancelled", "error"], [ASK, ANSWER, "Again."])


def test_early_codex_ran_a_tool_before_it_wrote_the_reply():
    output = ITEMS[2] | {"output": json.dumps({"output": RESULT, "metadata": {"duration_seconds": 6}})}
    items = [codex(9, "response_item", item) for item in (ITEMS[1], output)]
    assert Opened([codex(0, "response_item", ITEMS[0]), codex_count(9, 70), *items]).column("duration") == [3]


def test_codexs_forked_sub_agent_does_not_repeat_its_parents_turns(tmp_path):
    parent = [*LOGS["codex"][:3], codex(2, "response_item", ITEMS[2] | {"output": '{"agent_id": "child"}'})]
    meta = {"id": "child", "source": {"subagent": {"thread_spawn": {"parent_thread_id": "s"}}}}
    child = [codex(3, "session_meta", meta), *parent[:3], codex(5, "response_item", ITEMS[3])]
    (tmp_path / "rollout-1.jsonl").write_text(lines(parent))
    (tmp_path / "rollout-2.jsonl").write_text(lines(child))
    log = Opened(tmp_path / "rollout-1.jsonl")
    assert (log.column("text"), log.column("thread"), log.turns[1].caller.id) == (["", ANSWER], [0, 1], "k")


def test_gemini_clis_rewind():
    again = [{"id": "d", "type": "user", "content": "Low tide?"}, GEMINI[2] | {"id": "e"}]
    log = Opened([{"sessionId": "s", "projectHash": "p"}, *GEMINI, {"$rewindTo": "a"}, *again])
    assert (len(log.turns), log.given(2)) == (3, ["Low tide?"])


def test_pis_branches_compaction_and_failures():
    def entry(name, parent, line):
        return line | {"id": name, "parentId": parent}

    log = Opened(
        [
            LOGS["pi"][0],
            entry("a", None, pi(1, "user", text("One."))),
            entry("b", "a", pi(2, "assistant", text("1"))),
            entry("c", "b", pi(3, "user", text("Two."))),
            entry("d", "c", pi(4, "assistant", text("2"), stopReason="aborted")),
            entry("e", "b", pi(5, "user", text("Three."))),
            entry("f", "e", pi(6, "assistant", text("3"))),
            entry("g", "f", {"type": "compaction", "summary": "Counting.", "firstKeptEntryId": "e"}),
            entry("h", "g", pi(8, "assistant", stopReason="error", errorMessage="terminated")),
        ]
    )
    assert (log.column("status"), log.column("parent")) == (["done", "cancelled", "done", "error"], [None, 0, 0, 2])
    assert (log.given(3), log.serious) == (["Counting.", "Three.", "3"], ["logged-error"])


def test_atifs_sub_agents_are_inside_it_or_beside_it(tmp_path):
    def trajectory(*steps, **more):
        return {"schema_version": "ATIF-v1.7", "steps": list(steps), **more}

    references = [{"trajectory_id": "inner"}, {"trajectory_path": "/logs/b.json"}, {"trajectory_path": "gone.json"}]
    call = ATIF_STEPS[1] | {
        "observation": {"results": [{"source_call_id": "k", "subagent_trajectory_ref": references}]}
    }
    inner = trajectory({"source": "agent", "message": "Inner."}, trajectory_id="inner")
    (tmp_path / "a.json").write_text(json.dumps(trajectory(call, ATIF_STEPS[2], subagent_trajectories=[inner])))
    (tmp_path / "b.json").write_text(json.dumps(trajectory({"source": "agent", "message": "Beside."})))
    log = Opened(tmp_path / "a.json")
    assert [(turn.text, turn.caller.id) for turn in log.turns if turn.caller] == [("Inner.", "k"), ("Beside.", "k")]
    assert "gone.json" in log.warnings[0]


def test_a_log_may_start_with_a_reply():
    assert Opened(LOGS["claude code"][2:]).serious == []
