import pytest

from tests.server.rerun.rig import model_server


@pytest.fixture
def model(monkeypatch):
    with model_server() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        yield server
