"""Draws the title above the panes, and the playback controls and key hints below them."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from pathlib import PurePath

from ratatoskr.analysis.check.findings import Finding
from ratatoskr.core import jsontext, units
from ratatoskr.core.records import Note
from ratatoskr.dialects.facts import SEVERITIES
from ratatoskr.timeline.outcome import status_of
from ratatoskr.ui.dashboard import keys
from ratatoskr.ui.dashboard.layout.lines import Fragment, label, width_of
from ratatoskr.ui.dashboard.painting import Buttons, Canvas, ScreenRow
from ratatoskr.ui.dashboard.palette import SEVERITY_SIGNS

# These are numbers of columns.
_ROOMY = 110
_SHORTEST_NAME = 10
_LONGEST_CHOICE = 30


class Bar(Canvas):
    """A strip across the screen. Its last row holds buttons, each of which presses a key."""

    row = Buttons()  # each `draw` makes a new one

    def button(self, name: str, *fragments: Fragment) -> None:
        self.row.add(*fragments, action=partial(self.state.press, name))

    def clicked(self, x: int, y: int) -> None:
        self.row.click(x)


class TitleBar(Bar):
    def draw(self, width: int, height: int) -> list[ScreenRow]:
        state, self.row = self.state, Buttons()
        if trouble := state.controls and state.controls.trouble:
            return [ScreenRow([label(f" NOT RECORDING: {trouble}")], "alarm")]
        badges = self._badges()
        end = width - width_of(badges)
        self.row.add(Fragment(" Ratatoskr ", "heading"))
        address, session = self._address(), state.note("session", state.position)
        if address:
            self.row.add(label(f" {address.text} ", "name", max(width // 3, 26)))
        if choice := state.note("choice", state.position):
            is_roomy = width >= _ROOMY or not (address or session)
            name = label(f"{self._name_of(choice.text)} ", "bold", _LONGEST_CHOICE)
            self.button("choose", Fragment(" talking to " if is_roomy else " ", "muted"), name)
        if session and session.text:
            self.row.add(Fragment(" session ", "muted"))
            self.row.add(label(session.text, "", max(end - self.row.width - 1, 1)), Fragment(" "))
        if (room := end - self.row.width - 1) >= _SHORTEST_NAME:
            self.row.add(label(f" {PurePath(self.timeline.reader.name).name}", "muted", room))
        self.row.pad_to(end)
        return [ScreenRow([*self.row.fragments, *badges], "bar")]

    def _badges(self) -> list[Fragment]:
        reader, program = self.timeline.reader, status_of(self.timeline.program, self.timeline.last)
        badges = (
            (f"program {program}", "error", program in ("crashed", "failed")),
            ("program stopped", "warning", program == "stopped"),
            ("scripted", "name", reader.header.origin == "synthetic"),
            ("not exact", "warning", not reader.header.exact),
            ("damaged", "error", reader.damaged),
            ("recorder died", "error", reader.state == "died"),
        )
        return [Fragment(f" {text} ", f"badge {role}") for text, role, applies in badges if applies]

    def _address(self) -> Note | None:
        """Find the note that names the server or, while a proxy is running, the address that it listens on."""
        server = self.state.note("server", self.timeline.last)
        if server is None and self.state.controls:
            return self.state.note("listening", self.timeline.last)
        return server

    def _name_of(self, choice: str) -> str:
        """A long id says little, so a persona or model that has one is shown by its label."""
        offered = self.state.note("choices", self.state.position)
        if offered and len(choice) > _LONGEST_CHOICE:
            for listed in map(jsontext.as_object, jsontext.as_list(offered.data)):
                if listed.get("id") == choice:
                    return jsontext.as_text(listed.get("label"))
        return choice


class PlaybackBar(Bar):
    """A strip of the whole recording, by position, above the play controls."""

    _marked: tuple[list[Finding], int, dict[int, Finding]] = ([], 0, {})

    def draw(self, width: int, height: int) -> list[ScreenRow]:
        strip = [Fragment(" "), *self._strip(max(width - 2, 1))]
        return [ScreenRow(strip), ScreenRow(self._controls(width), "bar")]

    def clicked(self, x: int, y: int) -> None:
        if y:
            super().clicked(x, y)
        else:
            self.start_drag(self._seek_to, x, y)

    def _seek_to(self, x: int, y: int) -> None:
        cells = max(self.size.width - 2, 2)
        mark = self._marks(cells).get(x - 1)
        self.player.seek(mark.position if mark else round((x - 1) / (cells - 1) * self.timeline.last))

    def _marks(self, cells: int) -> dict[int, Finding]:
        """Find the worst finding in each cell of the strip."""
        reports = self.player.reports(self.timeline.last)
        if self._marked[0] is not reports or self._marked[1] != cells:
            shown = [report for report in reversed(reports) if report.severity != "note" or report.code == "stall"]
            shown.sort(key=lambda report: -SEVERITIES.index(report.severity))
            self._marked = reports, cells, {self._cell(report.position, cells): report for report in shown}
        return self._marked[2]

    def _cell(self, position: int, cells: int) -> int:
        return round(max(position, 0) / max(self.timeline.last, 1) * (cells - 1))

    def _strip(self, cells: int) -> list[Fragment]:
        timeline, cursor = self.timeline, self._cell(self.player.position, cells)
        fragments = [Fragment("━", "accent")] * cursor + [Fragment("─", "faint")] * (cells - cursor)
        if len(timeline.turns) <= cells // 2:  # more would be a solid bar
            for turn in timeline.turns[1:]:
                cell = self._cell(turn.position, cells)
                fragments[cell] = Fragment("┿", "accent") if cell < cursor else Fragment("┼", "muted")
        for cell, report in self._marks(cells).items():
            sign = "‖" if report.code == "stall" else SEVERITY_SIGNS[report.severity]
            fragments[cell] = Fragment(sign, f"bold {report.severity}")
        fragments[cursor] = Fragment("●", "bold")
        return fragments

    def _controls(self, width: int) -> list[Fragment]:
        player, timeline, self.row = self.player, self.timeline, Buttons()
        for name, sign in (("start", " |◂ "), ("step-back", "◂ ")):
            self.button(name, Fragment(sign, "muted"))
        self.button("play", Fragment(" pause " if player.moving else " play  ", "bold accent"))
        for name, sign in (("step", " ▸"), ("end", " ▸| ")):
            self.button(name, Fragment(sign, "muted"))
        self.button("slower", Fragment(" −", "muted"))
        self.row.add(Fragment(f"{player.speed:g}×"))
        self.button("faster", Fragment("+  ", "muted"))
        mode = self._mode()
        places = []
        if timeline.events:
            n = bisect_right(timeline.events, player.position) - 1
            places.append(("event ", f"{n}" if n >= 0 else "–", f"/{len(timeline.events) - 1}"))
        if timeline.has_times:
            now, end = (t / 1e6 for t in (timeline.clock_at(player.position), timeline.clock_at(timeline.last)))
            now = min(player.now / 1e6, end) if player.mode != "following" else now
            places.append(("", f"{now:.2f}", f"/{end:.2f} s"))
        if (turn := player.turn) and len(timeline.turns) > 1:
            places.append(("turn ", str(turn.number), f"/{len(timeline.turns) - 1}"))
        for before, here, after in places:
            fragments = [Fragment(before, "muted"), Fragment(here, "bold"), Fragment(f"{after}  ", "muted")]
            if self.row.width + width_of([*fragments, *mode]) - 1 <= width:
                self.button("go-to", *fragments)
        self.row.pad_to(width - width_of(mode))
        self.button("end", *mode)
        return self.row.fragments

    def _mode(self) -> list[Fragment]:
        player = self.player
        if player.loading:
            return [Fragment(f" indexing {self.timeline.reader.progress:.0%} ", "badge name")]
        if not player.live:
            return [Fragment("playing " if player.mode == "playing" else "paused ", "muted")]
        if player.mode == "following":
            return [Fragment(" ● LIVE ", "badge good")]
        return [Fragment(f" {player.arrived:,} new ▸| " if player.arrived else " live ▸| ", "badge warning")]


class Hints(Bar):
    """Shows the keys that are worth knowing just now, or what the last key did."""

    def draw(self, width: int, height: int) -> list[ScreenRow]:
        player, controls, self.row = self.player, self.state.controls, Buttons()
        if player.search and player.search.running:
            self.row.add(label(f" searching for {player.search.query}: {player.search.progress:.0%}", "accent"))
            hints = [("leave", "stop")]
        elif message := player.message or self.state.pending:
            return [ScreenRow([label(f" {message}", "warning")])]
        elif self.state.typing:
            interrupt = "cancel" if controls and controls.busy else "quit"
            for key, words in (("enter", "send"), ("^j", "new line"), ("^c", interrupt)):
                self.row.add(*_hint(key, words))
            hints = [("leave", "scrub and look around")]
        else:
            hints = [("help", "help"), ("quit", "quit"), *self._for_the_moment(), *self._general()]
        for name in dict(hints):  # where a key has two hints, the first holds
            words = next(words for other, words in hints if other == name)
            fragments = _hint(keys.shown(self.state.keymap[name]), words)
            if self.row.width + width_of(fragments) <= width:
                self.button(name, *fragments)
        return [ScreenRow(self.row.fragments)]

    def _for_the_moment(self) -> Iterator[tuple[str, str]]:
        """Yield each key's name and hint. The most useful come first, as a narrow screen drops the rest."""
        player, controls = self.player, self.state.controls
        chat = controls if controls and controls.can_send else None
        if self.state.query:
            yield from [("next-match", "next"), ("previous-match", "previous"), ("leave", "end search")]
        yield from self.state.pane_hints()
        if self.state.zoomed:
            yield "leave", "all panes"
        if chat:
            yield from [("prompt", "type"), ("choose", "pick")]
        if count := sum(report.severity != "note" for report in player.answer()):
            yield "finding", units.counted(count, "finding")
        if chat:
            yield ("drop", "drop") if chat.busy else ("new-session", "new session")
        if any(map(self.state.source_of, player.reports_about(player.position))):
            yield "edit", "edit"
        if any(report.blame for report in player.reports_about(player.position)):
            yield from [("other-end", "origin"), ("resend", "resend")]

    def _general(self) -> Iterator[tuple[str, str]]:
        yield "next-pane", "pane"
        yield "play", "pause" if self.player.moving else "play"
        yield from [("search", "search"), ("filter", "filter")]
        if self.timeline.channels:
            yield "turns-only", "side channels"
        yield from [("zoom", "zoom"), ("go-to", "go to")]
        yield "markdown", "raw" if self.state.markdown else "Markdown"
        yield from [("thinking", "thinking"), ("copy", "copy")]


def _hint(key: str, words: str) -> list[Fragment]:
    return [label(f" {key}", "bold accent"), Fragment(f" {words} ", "muted")]
