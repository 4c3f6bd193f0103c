"""The command line. Each module holds thin commands, and is imported only when one of them is wanted."""

import atexit
import gc
import os
import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ratatoskr.cli.file_arguments import FileCommand
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.version import __version__

# Each job's commands, and each command's module, which has a function or a Typer group called NAME_command.
JOBS = {
    "Start here": {
        "demo": "dashboard", "run": "proxy", "check": "analysis", "replay": "dashboard", "make-test": "rerun",
    },
    "Look closer at a run": {
        "show": "show", "context": "show", "diff": "analysis", "resend": "sending", "shrink": "sending",
        "bisect": "rerun", "stats": "analysis", "web": "dashboard",
    },
    "Test without a model": {"rerun": "rerun", "serve": "serve", "shake": "serve"},
    "Build a backend": {
        "live": "dashboard", "record": "sending", "proxy": "proxy", "profile": "backend", "conform": "backend",
        "eval": "backend",
    },
    "Find and share recordings": {
        "ls": "files", "find": "files", "mcp": "files", "redact": "redact", "export": "export", "events": "show",
        "cat": "files", "pack": "files",
    },
}  # fmt: skip
COMMANDS = {name: module for commands in JOBS.values() for name, module in commands.items()}
_BROKEN_PIPE, _INTERRUPTED = 141, 130


class _ByJob(TyperGroup):
    """Lists the commands in `--help` under the headings of `JOBS`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        column = max(map(len, COMMANDS))
        for job, names in JOBS.items():
            helps = (self.commands[name].get_short_help_str(formatter.width - column - 5) for name in names)
            with formatter.section(job):
                formatter.write_dl([(name.ljust(column), words) for name, words in zip(names, helps, strict=True)])


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ratatoskr {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Record an agent or a streaming LLM API, find out what went wrong, and keep the fixed run as a test.

    \b
    ratatoskr demo --agent              # see it work, with no key
    ratatoskr run -- python agent.py    # record your own agent
    ratatoskr check last                # find the cause in your newest recording

    `ratatoskr COMMAND --help` explains a command. A turn is one request with its reply, and a thread is one
    conversation. In place of a recording, you can give an agent's log, a HAR, a cassette or a body saved by curl.
    """


def build_app(only: str | None = None) -> typer.Typer:
    """Build the app with every command, or with just the one that is about to run."""
    app = typer.Typer(
        cls=None if only in COMMANDS else _ByJob,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_options)
    names = [only] if only and only in COMMANDS else list(COMMANDS)
    for name in names:
        module = import_module(f"ratatoskr.cli.{COMMANDS[name]}")
        command = getattr(module, f"{name.replace('-', '_')}_command")
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            # `web` passes the options that it does not know on to the command that it serves.
            # After `run`, the flags that follow the first word of a command are that command's.
            settings = {"ignore_unknown_options": name == "web", "allow_interspersed_args": name != "run"}
            app.command(name, cls=FileCommand, context_settings=settings)(command)
    return app


def main() -> None:
    gc.set_threshold(20_000, 100)  # a timeline only grows, so frequent searches for garbage find none
    atexit.register(gc.freeze)  # or Python takes the timeline apart, object by object, before it exits
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):  # JSON, CSV and profiles are UTF-8, whatever the locale
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        try:
            build_app(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="ratatoskr")
        except SystemExit as ended:
            if isinstance(ended.__context__, BrokenPipeError):  # typer exits 1, which here means a bad stream
                sys.exit(_BROKEN_PIPE)
            raise
        finally:
            sys.stdout.flush()
    except RatatoskrError as error:
        print(f"ratatoskr: {safe_line(str(error))}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        sys.exit(_BROKEN_PIPE)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(f"ratatoskr: {safe_line(f'{where}{error.strerror or error}')}", file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        from ratatoskr.core.errors import CRASHED, crash_report

        print(crash_report(error), file=sys.stderr)
        sys.exit(CRASHED)
