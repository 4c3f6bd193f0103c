import pytest

from ratatoskr.dialects.hosts import may_redirect, missing_key_variables
from ratatoskr.dialects.keys import key_variables_for
from ratatoskr.dialects.vendors import vendor_at


@pytest.mark.parametrize(
    ("url", "variables"),
    [
        ("https://api.openai.com/v1/responses", "OPENAI_API_KEY"),
        ("http://api.openai.com/v1/responses", "API_KEY"),
        ("https://api.openai.com:8443/v1/responses", "API_KEY"),
        ("https://api.openai.com@far.test/v1/responses", "API_KEY"),
        ("http://127.0.0.1:8080/v1/responses", "API_KEY"),
        ("https://gateway.test:443/mine/v1/responses", "OPENAI_API_KEY API_KEY"),
        ("https://gateway.test/mine/v10/responses", "API_KEY"),
        ("https://gateway.test/mine/v1/%2e%2e/%2e%2e/theirs", "API_KEY"),
        ("http://gateway.test/mine/v1/responses", "API_KEY"),
        ("https://mine.openai.azure.com/openai/responses", "AZURE_OPENAI_API_KEY API_KEY"),
        ("https://theirs.openai.azure.com/openai/responses", "API_KEY"),
        ("https://bedrock-runtime.eu-west-1.amazonaws.com/model/m/converse", "AWS_BEARER_TOKEN_BEDROCK"),
        ("https://bedrock-runtime.s3.amazonaws.com/model/m/converse", "API_KEY"),
        ("https://aws-external-anthropic.us-east-1.api.aws/v1/messages", "ANTHROPIC_AWS_API_KEY"),
        ("https://claude.googleapis.com/v1/messages", "API_KEY"),
        ("http://gpu.test:11434/api/chat", "OLLAMA_API_KEY API_KEY"),
        ("http://[", "API_KEY"),
    ],
)
def test_which_keys_may_go_to_a_url(monkeypatch, url, variables):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.test/mine/v1/")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://mine.openai.azure.com")
    monkeypatch.setenv("OLLAMA_HOST", "gpu.test:11434")
    assert key_variables_for(url) == variables.split()


def test_a_gateway_for_two_vendors_gets_the_key_that_fits_the_request(monkeypatch):
    for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"):
        monkeypatch.setenv(name, "http://gateway.test")
    url = "http://gateway.test/v1/any"
    assert key_variables_for(url, "openai", "Authorization")[0] == "OPENAI_API_KEY"
    assert key_variables_for(url, "anthropic", "x-api-key")[0] == "ANTHROPIC_API_KEY"
    assert key_variables_for(url, "anthropic", "Authorization")[0] == "ANTHROPIC_AUTH_TOKEN"


def test_claude_is_known_on_other_clouds():
    hosts = ["claude.googleapis.com", "aws-external-anthropic.us-east-1.api.aws", "aiplatform.eu.rep.googleapis.com"]
    assert [vendor_at(host).name for host in hosts] == ["anthropic", "anthropic", "gcp.vertex_ai"]
    assert not may_redirect("ANTHROPIC_AWS_BASE_URL")
    assert missing_key_variables([], ["anthropic"], set()) == ["ANTHROPIC_API_KEY"]
