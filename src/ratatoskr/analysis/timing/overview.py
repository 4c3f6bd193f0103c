"""The run at a glance, a line for each thread and turn: the same words on screen, in print and on a page."""

from collections.abc import Iterable, Iterator

from ratatoskr.analysis.timing.ledger import Ledger, Spend
from ratatoskr.core import units
from ratatoskr.core.printing import Terminal
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.hosts import authority_of
from ratatoskr.timeline.chooser import url_path
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.tree import Branch, branches
from ratatoskr.timeline.turn import Thread, Turn

FIGURES = ("time", "in", "cached", "out", "cost")
DEEPEST_INDENT = 12
_GIST = 200
_LONGEST_URL = 60


def figures(spend: Spend) -> list[str]:
    """Return a cell for each of `FIGURES`. A `+` marks a sum that leaves out turns with no counts or no price."""
    share, tokens = spend.tokens.cache_share, spend.tokens
    more_tokens, more_cost = "+" if spend.uncounted else "", "+" if spend.unpriced else ""
    return [
        "" if spend.duration is None else units.duration(spend.duration * 1e6),
        "" if tokens.input is None else units.amount(tokens.input) + more_tokens,
        "" if share is None else f"{share:.0%}",
        "" if tokens.output is None else units.amount(tokens.output) + more_tokens,
        "" if spend.cost is None else units.dollars(spend.cost) + more_cost,
    ]


def spend_in_words(spend: Spend) -> list[str]:
    time, read, share, written, cost = figures(spend)
    phrases = [units.counted(spend.turns, "turn")]
    if spend.failed:
        phrases.append(f"{spend.failed:,} failed")
    if spend.other_requests:
        phrases.append(units.counted(spend.other_requests, "other request"))
    if time:
        phrases.append(time)
    if read:
        phrases.append(f"{read} in ({share} cached)" if share else f"{read} in")
    if written:
        phrases.append(f"{written} out")
    if cost:
        phrases.append(f"an estimated {cost}")
    return phrases


def name_of(node: Thread | Turn) -> str:
    return f"{'thread' if isinstance(node, Thread) else 'turn'} {node.number}"


def gist(node: Thread | Turn, position: int) -> str:
    """Say what a thread was asked, or what a turn came to, in a few words that are safe to print."""
    words = _thread_gist(node, position) if isinstance(node, Thread) else _turn_gist(node, position)
    return safe_line(" ".join(words[:_GIST].split()))


def _thread_gist(thread: Thread, position: int) -> str:
    if not thread.is_conversation:
        return "requests outside any tool call"
    first = thread.turns[0][1]
    asked, tool = first.request_at(position), thread.caller.name.at(position) if thread.caller else None
    return ": ".join(filter(None, [tool, asked.prompt if asked else None])) or first.request.url


def _turn_gist(turn: Turn, position: int) -> str:
    if turn.is_plain_http(position):
        return _plain_http_gist(turn, position)
    if error := turn.error.at(position):
        return error.message
    if turn.forwards:
        return f"forwarded to {turn.model_at(position) or authority_of(turn.request.url)}"
    if calls := [call.name.at(position) or "tool" for call in turn.calls() if call.position <= position]:
        return f"calls {', '.join(calls)}"
    texts = (part.text.slice(0, min(part.text.length_at(position), _GIST)) for part in turn.passages("text", position))
    return next(filter(None, texts), "") or _request_line(turn, position)


def _plain_http_gist(turn: Turn, position: int) -> str:
    """For example, `check_stock: GET shop.example/stock?sku=A-1 → 200`."""
    lineage, record, response = turn.lineage.at(position), turn.request.record, turn.first_stream.response_at(position)
    words = f"{record.method} {safe_line(record.url.partition('://')[2], _LONGEST_URL)}"
    if response:
        words += f" → {response.status}"
    elif error := turn.error.at(position):
        words += f" → {error.message}"
    return f"{lineage.caller.name.at(position)}: {words}" if lineage and lineage.caller else words


def rows_of(timeline: Timeline, position: int, thread: Thread | None = None) -> Iterator[Branch]:
    """Walk the whole tree of threads and turns, or the part under `thread`."""
    roots = [thread] if thread else [root for root in timeline.threads_at(position) if root.above is None]
    return (branch for root in roots for branch in branches(root, position))


def spend_of(ledger: Ledger, node: Thread | Turn, position: int) -> Spend:
    return ledger.of_thread(node, position) if isinstance(node, Thread) else ledger.of_turn(node, position)


def overview(ledger: Ledger, rows: Iterable[Branch], position: int, out: Terminal) -> Iterator[str]:
    """Yield the lines of `show --overview`."""
    table, gists = [["", "status", *FIGURES]], [""]
    for row in rows:
        node, indent = row.node, "  " * min(row.depth, DEEPEST_INDENT)
        status = node.status_at(position) if isinstance(node, Turn) else ""
        name = out.paint(name_of(node), bold=isinstance(node, Thread))
        painted = out.paint(status, "red") if status in ("error", "cut") else status
        table.append([indent + name, painted, *figures(spend_of(ledger, node, position))])
        gists.append(gist(node, position))
    lines = out.table([[*cells, "|"] for cells in table], "<<>>>>><")
    room = max(out.width - sum(max(out.length(row[at]) for row in table) + 2 for at in range(len(table[0]))), 12)
    for line, words in zip(lines, gists, strict=True):
        yield line.replace("|", safe_line(words, room)).rstrip()


def _request_line(turn: Turn, position: int) -> str:
    request, asked = turn.request.record, turn.request_at(position)
    return (asked and asked.rpc_method) or f"{request.method} {url_path(request.url)}"
