// Every way to move the cursor: steps, play, go-to and search.
const LONGEST_PAUSE = 3, UNTIMED_STEP = 0.05, SPEEDS = [0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 64];
let timer = null, matches = [], match = -1, shownFinding = -1;

function go(at) {
  cursor = Math.max(0, Math.min(at, last));
  $("scrubber").value = cursor;
  $("place").textContent = [`${cursor + 1} / ${last + 1}`, seconds(entries[cursor].t)].filter(Boolean).join(" · ");
  if (pane === "wire") drawWire();
  if (pane === "run") drawRun();
  drawTranscript();
}

function step(at) {
  pause();
  go(at);
}

function pause() {
  cancelAnimationFrame(timer);
  timer = null;
  $("play").textContent = "Play";
}

function play() {
  if (cursor === last) go(0);
  $("play").textContent = "Pause";
  const wait = (at) => (timed ? Math.min(entries[at + 1].clock - entries[at].clock, LONGEST_PAUSE) : UNTIMED_STEP);
  let before = performance.now(), owed = 0;
  timer = requestAnimationFrame(function frame(now) {
    owed += ((now - before) / 1000) * $("speed").value;
    before = now;
    let at = cursor;
    for (; at < last && owed >= wait(at); at++) owed -= wait(at);
    if (at !== cursor) go(at);
    if (at === last) pause();
    else timer = requestAnimationFrame(frame);
  });
}

function changeSpeed(direction) {
  $("speed").selectedIndex = Math.max(0, Math.min($("speed").selectedIndex + direction, SPEEDS.length - 1));
}

const rowAtTime = (t) => entries.findLastIndex((entry) => entry.clock <= t);

function turnAtCursor() {
  const begun = turns.filter((turn) => turn.at <= cursor);
  return begun.findLast((turn) => entries[turn.at].stream === entries[cursor].stream) ?? begun.at(-1);
}

// A quiet second holds no entry, and must still be crossed.
function stepSeconds(direction) {
  const row = timed ? rowAtTime(entries[cursor].clock + direction) : cursor + direction / UNTIMED_STEP;
  step(row === cursor ? cursor + direction : row);
}

function stepText(direction) {
  let at = cursor + direction;
  while (entries[at] && !(entries[at].said && entries[at].n !== null)) at += direction;
  if (entries[at]) step(at);
}

function stepTurn(direction) {
  const turn = turnAtCursor(), isUnfinished = direction > 0 && turn && cursor < turn.end;
  step(turns[turns.indexOf(turn) + (isUnfinished ? 0 : direction)]?.end ?? (direction > 0 ? last : 0));
}

function nextFinding() {
  if (!findings.length) return say("There are no findings");
  const isOnOne = findings[shownFinding]?.at === cursor;
  shownFinding = isOnOne ? (shownFinding + 1) % findings.length : Math.max(findings.findIndex(({ at }) => at > cursor), 0);
  step(findings[shownFinding].at);
  showFinding(findings[shownFinding]);
}

function goTo(typed) {
  const place = typed.trim().toLowerCase();
  const [, event, time, unit, turn] = /^(?:(\d+)|(\d+\.?\d*|\.\d+)\s*(s|ms)|turn\s*:?\s*(\d+))$/.exec(place) ?? [];
  const at = event && entries.findIndex((entry) => entry.n === Number(event));
  say("");
  if (place === "start" || place === "end") step(place === "end" ? last : 0);
  else if (event) at < 0 ? say(`There is no event ${event} on this page`) : showEntry(at);
  else if (time) timed ? step(rowAtTime(time / (unit === "s" ? 1 : 1000))) : say("Times were not recorded");
  else if (turnsByNumber.has(Number(turn))) showTurn(turnsByNumber.get(Number(turn)));
  else say(turn ? `There is no turn ${turn} on this page` : "Give an event (120), a time (3.5s) or a turn (turn:2)");
}

// The transcript's matches, each at the row that completed it; then the other entries that hold the text.
function search(text) {
  query = text ? new RegExp(text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu") : null;
  const found = new Map();
  for (const block of query ? turns.flatMap((turn) => turn.blocks) : []) {
    let delta = 0, length = 0;
    for (const { 0: hit, index } of block.deltas.map(([, each]) => each).join("").matchAll(query)) {
      while (length < index + hit.length) length += block.deltas[delta++][1].length;
      found.set(block.deltas[delta - 1][0], "transcript");
    }
  }
  const inWire = (entry) => [entry.label, entry.text, entry.body ?? "", ...(entry.changes ?? []).flat()];
  const raw = query ? [...entries.keys()].filter((at) => !found.has(at) && inWire(entries[at]).some((part) => part.match(query))) : [];
  matches = [...[...found].sort(([a], [b]) => a - b), ...raw.map((at) => [at, "wire"])];
  match = -1;
  onlyThread = null;
  query ? nextMatch(1) : (say(""), go(cursor));
}

function nextMatch(direction) {
  if (!query) return $("search").focus();
  if (!matches.length) return say("No match"), go(cursor);
  match = (match + direction + matches.length) % matches.length;
  const [at, where] = matches[match];
  say(`${match + 1} of ${counted(matches.length, "match", "matches")}, ${where === "wire" ? "on the wire" : "in the transcript"}`);
  step(at);
  showPane(where);
}

$("speed").append(...SPEEDS.map((speed) => new Option(`${speed}×`, speed, false, speed === 1)));
$("scrubber").max = last;
$("scrubber").oninput = (event) => step(Number(event.target.value));
