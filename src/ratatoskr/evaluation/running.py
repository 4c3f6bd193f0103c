"""Send a set of prompts to a server, each in a conversation of its own, into one recording."""

import asyncio
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict

from ratatoskr import jsontext
from ratatoskr.client.backend import Backend
from ratatoskr.client.capture import Capture
from ratatoskr.client.conversation import Conversation, ConversationSettings
from ratatoskr.errors import RatatoskrError
from ratatoskr.evaluation.printed import against
from ratatoskr.evaluation.prompts import load_prompts
from ratatoskr.evaluation.report import EvalReport, EvalSettings, PromptAttempt, build_report, load_baseline
from ratatoskr.recording import store
from ratatoskr.recording.packing import write_all
from ratatoskr.timing.stats import TimedTurn

_SECONDS_TO_STOP = 5.0  # for a cancel to be confirmed, before the stream is closed


class WrittenReport(Struct):
    report: EvalReport
    samples: list[TimedTurn]
    document: str  # the JSON that is in the file
    path: Path


class Evaluation:
    """Its files are read and checked at once, since the run may be long and cost money."""

    def __init__(self, capture: Capture, prompt_set: str, baseline: Path | None, report_path: Path | None) -> None:
        self._capture = capture
        self._name, self._set = prompt_set, load_prompts(prompt_set)
        self.baseline = load_baseline(baseline) if baseline else None
        self._report_path = report_path or (capture.path and _beside(capture.path))
        _check_report_path(self._report_path, capture.path, capture.force)

    def run(self, server: Backend, model: str | None, repeat: int, concurrency: int, seconds: float) -> WrittenReport:
        """Send every prompt `repeat` times, allowing each `seconds`, and write the report."""
        capture, writer = self._capture, self._capture.open_for(server)
        # The whole set is run before any of it is repeated, so that a repeat is not just a cache hit.
        waiting = ((prompt, count) for count in range(repeat) for prompt in self._set.prompts)
        planned = repeat * len(self._set.prompts)
        attempts: list[PromptAttempt] = []

        async def work() -> None:
            for prompt, count in waiting:
                async with Conversation(writer, server, ConversationSettings(model, channels=False)) as conversation:
                    await conversation.listed()  # or that request would share the server with the one being timed
                    outcome = await conversation.say_within(prompt.text, seconds, min(seconds, _SECONDS_TO_STOP))
                    problem = f"not finished after {seconds:g} s" if outcome.timed_out else outcome.problem
                    attempts.append(PromptAttempt(prompt, count, outcome, problem))

        async def all_work() -> None:
            await asyncio.gather(*(work() for _ in range(min(concurrency, planned))))

        def show() -> None:
            done = len(attempts)
            capture.feedback.bar(f"{done:,} of {planned:,} samples · {writer.now() / 1e6:.0f} s", done / planned)

        timeline = capture.run(all_work(), show)
        url = writer.masker.url(str(server.url))
        settings = EvalSettings(self._name, self._set.digest, url, server.profile.name, repeat, concurrency)
        return self._write(*build_report(timeline, attempts, settings, planned, writer.masker.text))

    def _write(self, report: EvalReport, samples: list[TimedTurn]) -> WrittenReport:
        comparison = self.baseline and against(report, self.baseline)
        document = jsontext.dumps(asdict(report) | {"baseline": comparison}, indent=2)
        path = self._report_path or _beside(self._capture.writer.path)
        with store.create(path, force=self._capture.force) as file:
            write_all(file, f"{document}\n".encode())
        return WrittenReport(report, samples, document, path)


def _beside(recording: Path) -> Path:
    return recording.parent / f"{recording.name.removesuffix(store.SUFFIX)}.report.json"


def _check_report_path(path: Path | None, recording: Path | None, force: bool) -> None:
    if path is None:
        return
    store.check_free(path, force=force)
    if not path.parent.is_dir():
        raise RatatoskrError(f"cannot write {path}: there is no folder {path.parent}")
    if recording and path.resolve() == recording.resolve():
        raise RatatoskrError("--report and -o name the same file")
