// The replay: steps, play and the scrubber. These alone hide what follows the cursor, and a notice then says so.
const LONGEST_PAUSE = 3, UNTIMED_STEP = 0.05, SPEEDS = [0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 64];
let timer = null;

function go(at) {
  scrollToNode(show({ cursor: at, isReplaying: true }), "nearest");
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
  if (view.cursor === last) go(0);
  $("play").textContent = "Pause";
  const wait = (at) => (timed ? Math.min(entries[at + 1].clock - entries[at].clock, LONGEST_PAUSE) : UNTIMED_STEP);
  let before = performance.now(), owed = 0;
  timer = requestAnimationFrame(function frame(now) {
    owed += ((now - before) / 1000) * $("speed").value;
    before = now;
    let at = view.cursor;
    for (; at < last && owed >= wait(at); at++) owed -= wait(at);
    if (at !== view.cursor) go(at);
    if (at === last) pause();
    else timer = requestAnimationFrame(frame);
  });
}

function changeSpeed(direction) {
  $("speed").selectedIndex = Math.max(0, Math.min($("speed").selectedIndex + direction, SPEEDS.length - 1));
}

const rowAtTime = (t) => Math.max(entries.findLastIndex((entry) => entry.clock <= t), 0);

function turnAtCursor() {
  const begun = turns.filter((turn) => turn.at <= view.cursor);
  return begun.findLast((turn) => entries[turn.at].stream === entries[view.cursor].stream) ?? begun.at(-1);
}

// A quiet second holds no entry, and must still be crossed.
function stepSeconds(direction) {
  const row = timed ? rowAtTime(entries[view.cursor].clock + direction) : view.cursor + direction / UNTIMED_STEP;
  step(row === view.cursor ? view.cursor + direction : row);
}

function stepText(direction) {
  let at = view.cursor + direction;
  while (entries[at] && !(entries[at].said && entries[at].n !== null)) at += direction;
  if (entries[at]) step(at);
}

function stepTurn(direction) {
  const turn = turnAtCursor(), isUnfinished = direction > 0 && turn && view.cursor < turn.end;
  step(turns[turns.indexOf(turn) + (isUnfinished ? 0 : direction)]?.end ?? (direction > 0 ? last : 0));
}

function tick(at, className) {
  const node = make("i", className);
  node.style.left = `${(100 * at) / Math.max(last, 1)}%`;
  $("marks").append(node);
}

for (const turn of turns) tick(turn.at, "");
for (const finding of findings) tick(finding.at ?? last, finding.severity);
$("speed").append(...SPEEDS.map((speed) => new Option(`${speed}×`, speed, false, speed === 1)));
$("scrubber").max = last;
$("scrubber").oninput = (event) => step(Number(event.target.value));
