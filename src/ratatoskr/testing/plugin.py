"""What pytest loads at every start, so it imports the rest of Ratatoskr only for a test that uses the fixture."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any
from warnings import WarningMessage

import pytest

if TYPE_CHECKING:
    from ratatoskr.testing.fixture import FixtureSession, Server

_SESSION: "pytest.StashKey[FixtureSession]" = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ratatoskr").addoption(
        "--record-snapshots",
        action="store_true",
        help="Record tests that name an upstream from that server, and update those that make-test wrote.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ratatoskr(*files, upstream=None, cacert=None, script=None, speed=0, faults=(), match='path', loop=False, "
        "ignore=(), strict=False): "
        "what the ratatoskr_server fixture plays or records",
    )


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    """Show what each update changed. pytest would keep that to itself, because the test has passed."""
    if config.getoption("--record-snapshots"):
        for report in terminalreporter.getreports("passed"):
            if "ratatoskr: updated " in report.capstdout:
                terminalreporter.section(report.nodeid)
                terminalreporter.write_line(report.capstdout.strip())


@pytest.fixture
def ratatoskr_server(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator["Server"]:
    """A server for the code under test. It plays what the `ratatoskr` marker names, or records it."""
    from ratatoskr.core.errors import RatatoskrError
    from ratatoskr.testing.fixture import FixtureSession

    folder = tmp_path_factory.mktemp("ratatoskr")
    try:
        session = request.node.stash[_SESSION] = FixtureSession(request.node, folder)
    except RatatoskrError as error:
        raise pytest.fail.Exception(f"ratatoskr: {error}", pytrace=False) from None
    try:
        yield session.server
    finally:
        session.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    """Here a request with no reply fails the test itself; in the fixture it would be an error in teardown."""
    __tracebackhide__ = True
    try:
        result = yield
    except BaseException:
        if session := item.stash.get(_SESSION, None):
            item.add_report_section("call", "ratatoskr", session.explanation())
        raise
    if session := item.stash.get(_SESSION, None):
        if session.problems or session.unused:
            pytest.fail("\n".join([*session.unused, session.explanation()]), pytrace=False)
        for text in session.warnings:  # not through `warnings`, where a filter could fail a test that used to pass
            warning = WarningMessage(
                UserWarning(f"ratatoskr: {text}"), UserWarning, str(item.path), (item.location[1] or 0) + 1
            )
            arguments = {"warning_message": warning, "when": "runtest", "nodeid": item.nodeid, "location": None}
            item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)
        session.passed = True
    return result
