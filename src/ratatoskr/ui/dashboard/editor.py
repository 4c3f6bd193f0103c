"""Open a line of the project in the user's editor.

The file's name comes from a recording, which a stranger may have made. So it must name an ordinary file under the
current folder, and it reaches the editor as one absolute path, which no shell reads and no editor takes for an option.
"""

import subprocess
from pathlib import Path

from ratatoskr.analysis.sources.project import project_file, read_source
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Frame
from ratatoskr.core.textfile import editor_command

# The arguments that take each editor to a line. Vi, Emacs, nano and most others take the usual ones.
_USUAL = ("+{line}", "{file}")
_ARGUMENTS = {
    **dict.fromkeys(("code", "code-insiders", "codium", "cursor", "windsurf"), ("--goto", "{file}:{line}")),
    **dict.fromkeys(("subl", "zed", "hx"), ("{file}:{line}",)),
    **dict.fromkeys(("idea", "pycharm", "webstorm", "goland", "kate", "mate"), ("--line", "{line}", "{file}")),
    "notepad": ("{file}",),
}


def command_to_open(source: Frame) -> list[str]:
    path = project_file(Path.cwd(), source.file)
    lines = read_source(path).split("\n") if path else []
    if not any(lines):
        raise RatatoskrError(
            f"{source.file} is not a source file under this folder; start `replay` in the folder where the run started"
        )
    editor, line = editor_command(), _line_now(source, lines)
    arguments = _ARGUMENTS.get(Path(editor[0]).stem.lower(), _USUAL)
    return [*editor, *(argument.format(file=path, line=line) for argument in arguments)]


def _line_now(source: Frame, lines: list[str]) -> int:
    """The file may have been edited since the run, so take the nearest line that has the recorded text."""
    text = source.text.strip()
    same = [number for number, line in enumerate(lines, 1) if text and line.strip() == text]
    return min(same, key=lambda number: abs(number - source.line), default=min(max(source.line, 1), len(lines)))


def run_editor(command: list[str]) -> str:
    """Return what went wrong, if anything. After an exception, Textual would not take the terminal back."""
    try:
        subprocess.run(command)
    except OSError as error:
        return f"cannot run the editor {command[0]}: {error.strerror}; set $EDITOR"
    except KeyboardInterrupt:
        pass
    return ""
