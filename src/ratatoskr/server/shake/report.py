"""What `shake` found, in lines for a person."""

import shlex
from collections.abc import Iterator

from ratatoskr.core.units import counted
from ratatoskr.server.shake.shaking import Shaker, Verdict

_BYTES_AROUND = 24


def report(shaker: Shaker, verdicts: list[Verdict]) -> Iterator[str]:
    """Each distinct failure, with the `serve` line that shows it, and then a count."""
    reported = []
    for verdict in verdicts:
        if verdict.failure is None or verdict.faults in reported:
            continue
        reported.append(verdict.faults)
        yield from ("", f"With {verdict.framing.name}:")
        for number, at in verdict.splits[:1]:
            body = shaker.bodies[number].under(verdict.framing.base)
            before, after = _escaped(body[:at][-_BYTES_AROUND:]), _escaped(body[at : at + _BYTES_AROUND])
            more = f" (the first of {len(verdict.splits):,})" if len(verdict.splits) > 1 else ""
            yield f"  split   {before} ┃ {after}{more}"
        plain, shaken = shaker.plain.contrasted(verdict.failure)
        yield from (f"  plain   {plain}", f"  shaken  {shaken}")
        if verdict.failure.complaint not in ("", shaker.plain.complaint):
            yield f"  stderr  {verdict.failure.complaint}"
        faults = [word for fault in verdict.faults for word in ("--fault", fault)]
        yield f"  {shlex.join(['ratatoskr', 'serve', shaker.file, '--speed', '0', *faults])}"
    tried = counted(sum(not verdict.skipped for verdict in verdicts), "framing")
    failed = sum(verdict.failure is not None for verdict in verdicts)
    yield from ("", f"{failed} of {tried} changed the result." if failed else f"The same result under {tried}.")


def _escaped(data: bytes) -> str:
    return data.decode("latin-1").encode("unicode_escape").decode()
