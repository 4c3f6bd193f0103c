import gc
import os

import pytest
from hypothesis import HealthCheck, settings

# How slow a test is depends on the machine. The fixture below is set up once for all of a test's examples, on purpose.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")
gc.set_threshold(20_000, 100)  # as the command does


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """`run` and `redact` collect garbage, which takes half a second if it must look at all that pytest holds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def private_environment(tmp_path, monkeypatch):
    """No test reads the developer's recordings, settings, keys or proxies."""
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "api_key", "_base_url")) or name in (
            "NO_COLOR",
            "FORCE_COLOR",
            "TEXTUAL_THEME",
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("RATATOSKR_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture(autouse=True)
def no_worker_process(monkeypatch):
    """`run` and `rerun` fork a worker. If a test calls them in its own process, that would start a second pytest."""
    monkeypatch.setattr("ratatoskr.server.proxy.worker.continue_in_worker", lambda: None)
