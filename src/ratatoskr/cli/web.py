"""`web`: the dashboard in a browser."""

from pathlib import Path
from typing import Annotated

import typer

from ratatoskr.cli.console import say, warn
from ratatoskr.cli.options import AllowHost, Bind, Port
from ratatoskr.core.errors import RatatoskrError, missing_extra
from ratatoskr.server.net import loopback

_DASHBOARDS = ("replay", "demo", "live")


def web_command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="COMMAND", help="`demo` (the default), `replay FILE` or `live URL`."),
    ] = None,
    port: Port = 0,
    bind: Bind = loopback.HOST,
    allow_host: AllowHost = None,
) -> None:
    """Serve the dashboard to a browser. Open the URL that it prints, which holds a token.

    A chat goes on when its page is closed or reloaded. Any option that is not listed here goes to the command.

    \b
    Examples:
      ratatoskr web
      ratatoskr web replay last
      ratatoskr web --port 8900 live http://127.0.0.1:8000 --profile worldtree
    """
    arguments = arguments or ["demo"]
    output = _check(arguments)
    try:
        from ratatoskr.ui.web.server import Dashboards, serve
    except ModuleNotFoundError as error:
        raise missing_extra("`web`", "web", error) from None

    def announce(url: str) -> None:
        print(url, flush=True)
        say(f"serving `{arguments[0]}` there, to anyone who has that URL; Ctrl-C stops")

    if not loopback.is_loopback(bind):
        warn("the token and all on the screen travel unencrypted, and other machines need --allow-host NAME")
    serve(Dashboards(arguments, [bind, *(allow_host or [])], say, output), bind, port, announce)


def _check(arguments: list[str]) -> Path | None:
    """Refuse now what would otherwise fail in every tab. Returns the command's `-o`."""
    from ratatoskr.cli import build_app
    from ratatoskr.cli.loading import open_reader
    from ratatoskr.client.backend import parse_url
    from ratatoskr.dialects.profiles.loading import load_profile
    from ratatoskr.recording import store

    name, *rest = arguments
    if name not in _DASHBOARDS:
        raise RatatoskrError(f"`web` serves `demo`, `replay FILE` or `live URL`, not {name}")
    command = typer.main.get_group(build_app(name)).commands[name]
    given = command.make_context(f"ratatoskr {name}", rest).params
    if url := given.get("url"):
        parse_url(url)
    if profile := given.get("profile"):
        load_profile(profile)
    file = given.get("file")
    if file == "-":
        raise RatatoskrError("`web` cannot replay stdin; save it first with `ratatoskr export - -o FILE.sse.zst`")
    if file:
        open_reader(file).close()
    if not given.get("output"):
        return None
    store.check_free(output := Path(given["output"]), force=given["force"])
    return output
