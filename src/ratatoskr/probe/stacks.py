"""Find the frames of the program's own code that led to the present moment.

A framework often sends a request from a task or a thread of its own, whose stack holds none of the program's code. So
whenever a task, a thread or a thread pool's job is made, the program's frames at that moment are kept as its origin.
"""

from __future__ import annotations

import os
import sys
from _thread import _local
from contextvars import ContextVar
from functools import lru_cache

from .patching import never_fails, replacing, when_imported, when_loop_is_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Place = tuple[str, int, str]  # a file, a line and a function

_MOST_FRAMES = 16
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_LIBRARY_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in (
        os.path.dirname(os.__file__),
        os.path.dirname(__file__),
        os.path.join(sys.prefix, "Scripts" if os.name == "nt" else "bin"),  # commands such as pytest and uvicorn
    )
)

_task_origin: ContextVar[tuple[Place, ...]] = ContextVar("ratatoskr_origin", default=())
_job = _local()


@lru_cache(maxsize=4096)
def is_own(file: str) -> bool:
    """Whether a file is the program's own, and not part of Python or of an installed package."""
    if file.startswith(("<", *_LIBRARY_FOLDERS)):
        return False
    return _PACKAGE_FOLDERS.isdisjoint(file.split(os.sep))


@never_fails
def own_frames() -> tuple[Place, ...]:
    """The program's frames, innermost first."""
    task = _running_task()
    found: list[Place] = []
    # Beyond a task's first frame lies whatever started the event loop, which is not what started the task.
    first = task and getattr(task.get_coro(), "cr_frame", None)
    frame: Any = sys._getframe(1)
    while frame is not None and len(found) < _MOST_FRAMES:
        code = frame.f_code
        if is_own(code.co_filename):
            found.append((code.co_filename, frame.f_lineno or 0, code.co_name))
        frame = None if frame is first else frame.f_back
    origin = _task_origin.get() if task else _thread_origin()
    return (*found, *origin)[:_MOST_FRAMES]


def as_reported(places: Any) -> list[dict[str, Any]]:
    return [
        {"file": file, "line": line, "function": function, "library": not is_own(file)}
        for file, line, function in places or ()
    ]


def follow_tasks_and_threads() -> None:
    when_loop_is_imported(_follow_tasks)
    when_imported("threading", lambda threading: _follow_threads(threading.Thread))
    when_imported("concurrent.futures.thread", lambda module: _follow_jobs(module.ThreadPoolExecutor))


def _running_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    if asyncio and hasattr(asyncio, "current_task") and asyncio._get_running_loop():
        return asyncio.current_task()
    return None


def _thread_origin() -> tuple[Place, ...]:
    """A pool's thread outlives the code that started it, so its present job and a task's context count for more."""
    origin = getattr(_job, "origin", ()) or _task_origin.get()
    if not origin and "threading" in sys.modules:
        return getattr(sys.modules["threading"].current_thread(), "_ratatoskr_origin", ())
    return origin


def _follow_tasks(loop_class: Any) -> None:
    original = loop_class.create_task

    @replacing(loop_class, "create_task")
    def create_task(*args: Any, **options: Any) -> Any:
        origin = own_frames() or ()
        if options.get("context") is not None:
            never_fails(options["context"].run)(_task_origin.set, origin)  # it fails for a context that is in use
        token = _task_origin.set(origin)
        try:
            return original(*args, **options)
        finally:
            _task_origin.reset(token)


def _follow_threads(thread_class: Any) -> None:
    original = thread_class.start

    @replacing(thread_class, "start")
    def start(thread: Any) -> Any:
        vars(thread)["_ratatoskr_origin"] = own_frames() or ()
        return original(thread)


def _follow_jobs(pool_class: Any) -> None:
    original = pool_class.submit

    @replacing(pool_class, "submit")
    def submit(pool: Any, function: Any, /, *args: Any, **options: Any) -> Any:
        return original(pool, _run_job, own_frames() or (), function, *args, **options)


def _run_job(origin: tuple[Place, ...], function: Any, /, *args: Any, **options: Any) -> Any:
    _job.origin = origin
    return function(*args, **options)
