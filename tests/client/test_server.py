import pytest

from ratatoskr.client.backend import Backend, parse_url
from ratatoskr.client.guessing import find_server, guess_profile
from ratatoskr.client.transport import proxy_for
from ratatoskr.core.errors import RatatoskrError
from tests.client.peer import Peer, closed_port, document, profile_from


def turn_request(url, profile, values=(), **options):
    server = Backend(url, profile_from(profile), **options)
    values = {"choice": "m", "session": "s", "prompt": "p", "messages": [], **server.values_in_url, **dict(values)}
    return server.request(server.client(None), server.turn, values)


@pytest.mark.parametrize(
    ("url", "profile", "expected"),
    [
        ("http://h.test", "openai-chat", "/v1/chat/completions"),
        ("http://h.test/v1", "openai-chat", "/v1/chat/completions"),
        ("http://h.test/v1/", "anthropic", "/v1/messages"),
        ("http://h.test/v1/chat/completions", "openai-chat", "/v1/chat/completions"),
        ("http://h.test/chat/completions", "openai-chat", "/chat/completions"),
        ("http://h.test/api", "openai-chat", "/api/v1/chat/completions"),
        ("http://h.test/api/v4", "openai-chat", "/api/v4/chat/completions"),
        ("http://h.test/v1beta/openai/", "openai-chat", "/v1beta/openai/chat/completions"),
        ("http://h.test/a%2Fb/chat/completions?api-version=1", "openai-chat", "/a%2Fb/chat/completions?api-version=1"),
        ("http://h.test/v1", "ollama", "/api/chat"),
        ("http://h.test/api", "ollama", "/api/chat"),
        ("http://h.test/llm/api/chat", "ollama", "/llm/api/chat"),
        ("http://h.test/v1", "gemini", "/v1/models/m:streamGenerateContent?alt=sse"),
        (
            "http://h.test/v1beta/models/pro:streamGenerateContent?alt=sse",
            "gemini",
            "/v1beta/models/pro:streamGenerateContent?alt=sse",
        ),
    ],
)
def test_the_url_may_be_the_root_the_version_or_the_endpoint(url, profile, expected):
    assert str(turn_request(url, profile).url) == f"http://h.test{expected}"


@pytest.mark.parametrize(("session", "spelled"), [("..", "%2E%2E"), ("//x@y?z#", "%2F%2Fx%40y%3Fz%23"), (12, "12")])
def test_a_value_from_the_server_stays_one_segment(session, spelled):
    request = turn_request("http://h.test", "worldtree", {"session": session})
    assert str(request.url) == f"http://h.test/v1/sessions/{spelled}/turns"


def test_a_header_flag_replaces_or_removes_the_profiles(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "from-env")
    request = turn_request("http://h.test", "anthropic", headers=[("X-API-Key", "mine"), ("anthropic-version", "")])
    assert request.headers.get_list("x-api-key") == ["mine"]
    assert "anthropic-version" not in request.headers


@pytest.mark.parametrize(
    ("text", "expected"),
    [("localhost:80/x", "http://localhost/x"), ("h.test:8000", "http://h.test:8000"), ("h.test", "https://h.test")],
)
def test_the_scheme_may_be_left_out(text, expected):
    assert str(parse_url(text)) == expected


@pytest.mark.parametrize(
    "text", ["", "ws://h.test", "http://", "http://h.test:x", "http://h.test:99999", "http://a..b"]
)
def test_a_bad_url_is_refused(text):
    with pytest.raises(RatatoskrError, match="URL"):
        parse_url(text)


def test_proxy_variables_apply_except_to_loopback(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", "inside.test")
    found = [proxy_for(parse_url(f"http://{host}")) for host in ("far.test", "inside.test", "127.0.0.1", "localhost")]
    assert [proxy and str(proxy.address) for proxy in found] == ["proxy.test:3128", None, None, None]


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ({"/v1/personas": [document(["odin"])], "/v1/models": [document({"data": [{"id": "m"}]})]}, "worldtree"),
        ({"/v1/models": [document({"data": [{"id": "m"}]})]}, "openai-chat"),
        ({"/v1/models": [document({}, 401)]}, "openai-chat"),
        ({"/api/tags": [document({"models": [{"name": "m"}]})]}, "ollama"),
        ({}, "worldtree"),
    ],
)
def test_the_profile_is_found_by_asking_with_no_key(monkeypatch, replies, expected):
    monkeypatch.setenv("OPENAI_API_KEY", "private")
    with Peer(replies) as peer:
        assert guess_profile(peer.url)[0].name == expected
    assert peer.requests and not any("authorization" in request.headers for request in peer.requests)


def test_a_guess_needs_an_answer():
    with closed_port() as url, pytest.raises(RatatoskrError, match="cannot connect"):
        guess_profile(url)
    locked = {path: [document({}, 401)] for path in ("/v1/personas", "/v1/models")}
    with Peer(locked) as peer, pytest.raises(RatatoskrError, match="pass --profile"):
        guess_profile(peer.url)


@pytest.mark.parametrize(
    ("url", "profile", "key"),
    [
        ("https://api.anthropic.com/v1/messages", None, "private"),
        ("http://127.0.0.1:9/v1/messages", None, ""),
        ("http://api.anthropic.com/v1/messages", None, ""),
        ("https://gateway.test/mine/v1/messages", None, "private"),
        ("https://elsewhere.test/v1/messages", None, ""),
        ("https://elsewhere.test/v1/messages", "anthropic", "private"),
    ],
)
def test_a_guessed_profile_keeps_its_key_from_strangers(monkeypatch, url, profile, key):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "private")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://gateway.test/mine")
    server = find_server(url, profile, print)  # the URL decides, so nothing is sent
    assert (server.profile.name, server.key_for(server.turn) or "") == ("anthropic", key)


@pytest.mark.parametrize(("host", "key"), [("api.groq.com/openai", "groq"), ("127.0.0.1:9", "any")])
def test_a_guessed_profile_sends_the_key_that_belongs_to_the_server(monkeypatch, host, key):
    for name, value in {"OPENAI_API_KEY": "openai", "GROQ_API_KEY": "groq", "API_KEY": "any"}.items():
        monkeypatch.setenv(name, value)
    server = find_server(f"https://{host}/v1/chat/completions", None, print)
    assert (server.key_for(server.turn), server.secrets) == (key, [key])
