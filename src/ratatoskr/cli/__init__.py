"""The command line. Each module holds thin commands, and is imported only when one of them is wanted."""

import os
import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated

import typer

from ratatoskr.errors import RatatoskrError
from ratatoskr.safetext import safe_line
from ratatoskr.version import __version__

# Each command's module, which has a function or a Typer group called NAME_command.
COMMANDS = {
    "demo": "live",
    "live": "live",
    "record": "record",
    "run": "run",
    "proxy": "proxy",
    "replay": "replay",
    "web": "web",
    "show": "show",
    "context": "show",
    "events": "show",
    "cat": "files",
    "ls": "files",
    "find": "find",
    "mcp": "find",
    "pack": "files",
    "check": "check",
    "stats": "stats",
    "resend": "resend",
    "shrink": "resend",
    "diff": "diff",
    "eval": "evaluate",
    "conform": "conform",
    "serve": "serve",
    "rerun": "rerun",
    "bisect": "rerun",
    "make-test": "rerun",
    "shake": "shake",
    "export": "export",
    "redact": "redact",
    "profile": "profile",
}
_BROKEN_PIPE, _INTERRUPTED = 141, 130


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ratatoskr {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Record streaming LLM and agent APIs byte for byte, then watch, scrub, check and replay them.

    Start with `ratatoskr demo`. FILE is a recording, `last`, `-`, a body saved by curl, a HAR or a VCR cassette.
    """


def build_app(only: str | None = None) -> typer.Typer:
    """The app with every command, or with just the one that is about to run."""
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_options)
    for name in [only] if only and only in COMMANDS else COMMANDS:
        module = import_module(f"ratatoskr.cli.{COMMANDS[name]}")
        command = getattr(module, f"{name.replace('-', '_')}_command")
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            # `web` passes the options that it does not know on to the command that it serves.
            # After `run`, the flags that follow the first word of a command are that command's.
            settings = {"ignore_unknown_options": name == "web", "allow_interspersed_args": name != "run"}
            app.command(name, context_settings=settings)(command)
    return app


def main() -> None:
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
        from ratatoskr.crash import CRASHED, crash_report

        print(crash_report(error), file=sys.stderr)
        sys.exit(CRASHED)
