import json
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from genai_prices import Usage, calc_price
from genai_prices.data import providers

from ratatoskr import RatatoskrError
from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.analysis.timing.overview import figures
from ratatoskr.analysis.timing.prices import NoPrice, Prices
from ratatoskr.dialects.tokens import Charge, Tokens
from ratatoskr.recording.store import config_file
from ratatoskr.timeline.describe import turn_summary
from tests.agents import Agent, one_by_one
from tests.support import timeline_of

DAY = datetime(2026, 12, 1, tzinfo=UTC)
ASKED = [{"role": "user", "content": "A tree?"}]
COUNTS = {"input_tokens": 1000, "output_tokens": 100}
CHAT_COUNTS = {"prompt_tokens": 1000, "completion_tokens": 100}


@pytest.fixture(autouse=True)
def on_one_day(monkeypatch):
    monkeypatch.setattr("ratatoskr.analysis.timing.ledger._day_of", lambda timeline: DAY)


def answered(url, body, reply, **options):
    return {
        "url": url,
        "body": body,
        "chunks": [json.dumps(reply).encode()],
        "content_type": "application/json",
        **options,
    }


def chat(model="gpt-4o", usage=CHAT_COUNTS, host="https://api.openai.com", **more):
    choice = {"index": 0, "message": {"role": "assistant", "content": "Oak."}, "finish_reason": "stop"}
    reply = {"object": "chat.completion", "model": model, "choices": [choice], "usage": usage, **more}
    return answered(f"{host}/v1/chat/completions", {"model": model, "messages": ASKED}, reply)


def message(model="claude-sonnet-4-5", **usage):
    reply = {"type": "message", "model": model, "content": [], "stop_reason": "end_turn", "usage": COUNTS | usage}
    return answered("https://api.anthropic.com/v1/messages", {"model": model, "messages": ASKED}, reply)


def response(*output, **more):
    reply = {"object": "response", "status": "completed", "output": output, "usage": COUNTS, **more}
    return answered("https://api.openai.com/v1/responses", {"model": "gpt-4.1", "input": ASKED}, reply)


def gemini(model, **usage):
    candidate = {"content": {"parts": [{"text": "Oak."}]}, "finishReason": "STOP"}
    reply = {
        "candidates": [candidate],
        "usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 100, **usage},
    }
    url = f"https://generativelanguage.googleapis.com/v1beta/models/{model}:generateContent"
    return answered(url, {"contents": [{"parts": [{"text": "A tree?"}]}]}, reply)


def searched(action):
    return {"type": "web_search_call", "id": f"ws_{action}", "status": "completed", "action": {"type": action}}


def listed(model, context=None, **counts):
    usage = Usage(**COUNTS | counts)
    return float(calc_price(usage, model, genai_request_timestamp=DAY, price_context=context).total_price)


def spend_of(*turns):
    with timeline_of(one_by_one(*turns)) as timeline:
        return Ledger(timeline).of_run(timeline.last)


def step(kind, input_tokens, **more):
    return {"type": kind, "input_tokens": input_tokens, "output_tokens": 100, **more}


SONNET = "claude-sonnet-4-5"
PRICED = {
    "stated": (chat(usage=CHAT_COUNTS | {"cost": 0.5}), 0.5),
    "stated as free": (chat(usage=CHAT_COUNTS | {"cost": 0}), 0),
    "stated in ticks": (chat(usage=CHAT_COUNTS | {"cost_in_usd_ticks": 2 * 10**9}), 0.2),
    "stated in parts": (chat(usage=CHAT_COUNTS | {"cost": {"total_cost": 0.3}}), 0.3),
    "stated beside the vendor's bill": (
        chat(usage=CHAT_COUNTS | {"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}),
        2.1,
    ),
    "counts as a float and a string": (chat(usage={"prompt_tokens": 1000.0, "completion_tokens": "100"}), 0.0035),
    "thinking that only the total counts": (chat(usage=CHAT_COUNTS | {"total_tokens": 1600}), 0.0085),
    "a total that adds the cache": (
        message(cache_read_input_tokens=1000, total_tokens=2100),
        listed(SONNET, input_tokens=2000, cache_read_tokens=1000),
    ),
    "a gateway on loopback": (chat(host="http://127.0.0.1:4000"), 0.0035),
    "the default tier": (chat(service_tier="default"), 0.0035),
    "priority": (chat(service_tier="priority"), listed("gpt-4o", {"service_tier": "priority"})),
    "a tier in Responses": (response(service_tier="priority"), listed("gpt-4.1", {"service_tier": "priority"})),
    "fast": (message("claude-opus-5", speed="fast"), listed("claude-opus-5", {"speed": "fast"})),
    "one-hour cache writes": (
        message(cache_creation_input_tokens=3000, cache_creation={"ephemeral_1h_input_tokens": 2000}),
        0.0045 + 1000 * 3.75e-6 + 2000 * 6e-6,
    ),
    "audio": (
        chat("gpt-audio", CHAT_COUNTS | {"prompt_tokens_details": {"audio_tokens": 900}}),
        listed("gpt-audio", input_audio_tokens=900),
    ),
    "an image": (
        gemini("gemini-3-pro-image", candidatesTokensDetails=[{"modality": "IMAGE", "tokenCount": 90}]),
        listed("gemini-3-pro-image", output_image_tokens=90),
    ),
    "Anthropic's searches": (message(server_tool_use={"web_search_requests": 2}), 0.0245),
    "OpenAI's searches": (response(searched("search"), searched("open_page")), 0.0128),
    "an advisor": (
        message(iterations=[step("message", 1000), step("advisor_message", 500, model="claude-opus-4-5")]),
        0.0045 + listed("claude-opus-4-5", input_tokens=500),
    ),
    "a fallback": (
        message(iterations=[step("message", 1000, model="claude-opus-4-5"), step("fallback_message", 1000)]),
        0.0045 + listed("claude-opus-4-5"),
    ),
    "two requests that are each under a tier": (
        message(input_tokens=300_000, output_tokens=200, iterations=[step("message", 150_000)] * 2),
        2 * listed(SONNET, input_tokens=150_000),
    ),
}


@pytest.mark.parametrize("name", PRICED)
def test_a_turn_is_priced_as_it_is_billed(name):
    turn, cost = PRICED[name]
    spend = spend_of(turn)
    assert (spend.cost, spend.unpriced) == (pytest.approx(cost), 0)


def cut():
    turn = Agent("anthropic").say("A tree?").reply("An oak.").turns[0]
    return turn | {"chunks": turn["chunks"][:3]}


@pytest.mark.parametrize(
    ("turn", "why"),
    [
        (chat(usage=None), "the reply has no token counts"),
        (chat(usage={"prompt_tokens": 5}), "the reply has only some of its token counts"),
        (chat(usage={"prompt_tokens": 0, "completion_tokens": 0}), "the reply has no token counts"),
        (chat("claude-3-opus-qwen-7b", host="http://gpu"), "claude-3-opus-qwen-7b has no listed price at gpu"),
        (
            chat("gpt-4o-audio-preview", CHAT_COUNTS | {"prompt_tokens_details": {"audio_tokens": 900}}),
            "gpt-4o-audio-preview has no listed price for input audio tokens",
        ),
        (cut(), "the reply broke off before its final token counts"),
        (chat("gpt-4o", host="http://localhost:11434"), "gpt-4o is a local model"),
        (chat("deepseek-r1", host="http://gpu:8000"), "deepseek-r1 has no listed price at gpu:8000"),
        (chat("gpt-oss-20b", host="http://[::1]:8080"), "gpt-oss-20b has no listed price at [::1]:8080"),
        (chat(service_tier="scale"), "gpt-4o has no listed price with service_tier scale"),
        (response({"type": "image_generation_call", "id": "i"}), "gpt-4.1 has no listed price for image generation"),
        (
            answered("https://api.openai.com/v1/embeddings", {"input": "oak"}, {"data": []}),
            "the reply has no token counts",
        ),
    ],
)
def test_a_total_says_which_costs_it_lacks_and_why(turn, why):
    spend = spend_of(chat(), turn)
    assert (spend.cost, spend.unpriced, spend.why_unpriced) == (0.0035, 1, (why,))
    assert figures(spend)[-1] == "$0.0035+"


def test_a_later_count_of_zero_does_not_undo_the_first():
    events = [
        {"type": "message_start", "message": {"role": "assistant", "content": [], "usage": COUNTS}},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"input_tokens": 0, "output_tokens": 300},
        },
        {"type": "message_stop"},
    ]
    chunks = [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events]
    tokens = spend_of(message() | {"chunks": chunks, "content_type": "text/event-stream"}).tokens
    assert (tokens.input, tokens.output) == (1000, 300)


def test_a_total_of_tokens_says_that_it_lacks_a_turn():
    assert figures(spend_of(chat(), chat(usage=None)))[1:4] == ["1,000+", "", "100+"]


def test_a_refusal_and_a_call_to_a_tool_s_server_cost_nothing():
    ping = {"jsonrpc": "2.0", "id": 1}
    to_a_tool = answered("http://127.0.0.1/mcp", ping | {"method": "ping"}, ping | {"result": {}})
    spend = spend_of(chat(), Agent().say("A tree?").refuse(429), to_a_tool)
    assert (spend.cost, spend.unpriced, spend.uncounted) == (0.0035, 0, 0)


def test_the_transcript_and_the_run_show_the_same_input():
    with timeline_of(one_by_one(message(input_tokens=12, cache_read_input_tokens=1450))) as timeline:
        assert "1,462 in, 100 out" in turn_summary(timeline, timeline.turns[0], timeline.last)
        assert figures(Ledger(timeline).of_run(timeline.last))[1] == "1,462"


@pytest.mark.parametrize("size", [1000, 900_000])
def test_costs_agree_with_the_library_in_every_tier(size):
    prices, charge, compared = Prices(DAY), Charge(Tokens(size, 300, 200, 100)), 0
    makers = [provider for provider in providers if provider.id in ("openai", "anthropic", "google")]
    for model in (model.id for provider in makers for model in provider.models):
        with suppress(NoPrice):
            cost = prices.cost(model, "", charge)
            assert cost == pytest.approx(
                listed(model, input_tokens=size, cache_read_tokens=300, cache_write_tokens=200)
            )
            compared += 1
    assert compared > 50


def test_a_price_is_the_user_s_own_or_else_unknown():
    charge = Charge(Tokens(2_000_000, 1_000_000, None, 1_000_000))
    with pytest.raises(NoPrice, match="has no listed price"):
        Prices(DAY).cost("elm-2.5", "", charge)
    (path := config_file("prices.toml")).parent.mkdir(parents=True)
    path.write_text('["elm-*"]\ninput = 2\noutput = 10\ncached = 0.5\n')
    assert Prices(DAY).cost("elm-2.5", "http://localhost:11434/api/chat", charge) == 12.5
    with pytest.raises(NoPrice, match="cannot be true"):
        Prices(DAY).cost("elm-2.5", "", Charge(Tokens(10**400)))
    path.write_text("[elm]\ninput = 2\nouput = 1\n")
    with pytest.raises(RatatoskrError, match="did you mean output"):
        Prices(DAY).cost("elm", "", charge)
