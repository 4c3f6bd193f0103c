import pytest

from tests.ui.web.browser import CHROMIUM, chromium


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs chromium")
    with chromium(tmp_path_factory.mktemp("chromium")) as started:
        yield started
