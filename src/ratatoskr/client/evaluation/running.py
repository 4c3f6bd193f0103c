"""Send a set of prompts to a server, each in a conversation of its own, into one recording."""

import asyncio
from pathlib import Path

from ratatoskr.analysis.timing.stats import TimedTurn
from ratatoskr.client.backend import Backend
from ratatoskr.client.capture import Capture
from ratatoskr.client.conversation import Conversation, ConversationSettings
from ratatoskr.client.evaluation.prompts import load_prompts
from ratatoskr.client.evaluation.report import (
    EvalReport,
    EvalSettings,
    PromptAttempt,
    build_report,
    load_baseline,
    report_json,
)
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.recording import store
from ratatoskr.recording.packing import write_all

_SECONDS_TO_STOP = 5.0  # for a cancel to be confirmed, before the stream is closed


class Evaluation:
    """One run of `eval`. Its files are checked before anything is sent, since the run may be long and cost money."""

    def __init__(self, capture: Capture, prompt_set: str, baseline: Path | None, report_path: Path | None) -> None:
        self._capture = capture
        self._name, self._set = prompt_set, load_prompts(prompt_set)
        self.baseline = load_baseline(baseline) if baseline else None
        self.report_path = report_path or (capture.path and _beside(capture.path))
        if path := self.report_path:
            store.check_free(path, force=capture.force)
            if not path.parent.is_dir():
                raise RatatoskrError(f"cannot write {path}: there is no folder {path.parent}; create it first")
            if capture.path and path.resolve() == capture.path.resolve():
                raise RatatoskrError("--report and -o name the same file; give the report another name")

    def run(
        self, server: Backend, model: str | None, repeat: int, concurrency: int, seconds: float
    ) -> tuple[EvalReport, list[TimedTurn]]:
        """Send every prompt `repeat` times, allowing each `seconds`, and write the report to `report_path`."""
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
        settings = EvalSettings(
            set=self._name,
            digest=self._set.digest,
            url=url,
            profile=server.profile.name,
            repeat=repeat,
            concurrency=concurrency,
        )
        report, samples = build_report(timeline, attempts, settings, planned=planned, mask=writer.masker.text)
        self.report_path = self.report_path or _beside(writer.path)
        with store.create(self.report_path, force=capture.force) as file:
            write_all(file, f"{report_json(report, self.baseline)}\n".encode())
        return report, samples


def _beside(recording: Path) -> Path:
    return recording.parent / f"{recording.name.removesuffix(store.SUFFIX)}.report.json"
