import io
import sys
import threading

from ratatoskr.cli import console
from ratatoskr.core.records import Header
from ratatoskr.recording.packing import save
from ratatoskr.share.library.search import Filters, find
from ratatoskr.timeline import opening
from tests.agents import Agent, one_by_one


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_text = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        self.has_text.set()
        return super().write(text)


def test_long_work_counts_its_seconds_and_then_erases_the_line(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with console.working("checking"):
        assert terminal.has_text.wait(10)
    assert terminal.getvalue().startswith("\r\x1b[Kchecking (")
    assert terminal.getvalue().endswith(" s)\r\x1b[K")


def test_short_work_shows_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with console.working("checking"):
        pass
    assert terminal.getvalue() == ""


def test_find_shows_how_far_it_is_inside_one_recording(tmp_path, monkeypatch):
    monkeypatch.setenv("RATATOSKR_DIR", str(tmp_path))
    monkeypatch.setattr(opening, "_PROGRESS_SECONDS", 1e-9)
    save(path := tmp_path / "a.sse.zst", Header(origin="synthetic"), one_by_one(Agent().say("Hi.").reply("Hello.")))
    shown = []
    find([(path, path.stat())], Filters("hello"), None, lambda name, fraction: shown.append((name, fraction)))
    assert (shown[0], shown[-1]) == (("a.sse.zst", 0), ("a.sse.zst", 1))
