"use strict";
// Recorded text reaches the page only as text nodes.
const $ = (id) => document.getElementById(id);
const { about, entries, turns, findings, timed } = JSON.parse($("data").textContent);
const ROW = 22, LONGEST_PAUSE = 3, UNTIMED_STEP = 0.05;
const last = entries.length - 1;
let cursor = last, timer = null;

function make(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

const seconds = (t) => (t === null ? "" : `${t.toFixed(3)} s`);
const latest = (stamped) => stamped.findLast(([at]) => at <= cursor)?.[1];

for (const turn of turns) {
  for (const block of turn.blocks) {
    for (const [at, text] of block.deltas) entries[at].said = (entries[at].said ?? "") + text;
    block.body = make("p", "");
    block.node = make("div", `block ${block.kind}`, make("h3", "", block.kind, make("span", "", block.name)), block.body);
  }
  turn.foot = make("div", "summary");
  turn.node = make(
    "article", "",
    make("h2", "", `Turn ${turn.number}`, make("span", "", turn.title)),
    make("div", "request", turn.request), ...turn.blocks.map((block) => block.node), turn.foot,
  );
  $("transcript").append(turn.node);
  mark(turn.at, "");
}
const rank = (finding) => ["error", "warning", "note"].indexOf(finding.severity);
for (const finding of findings.toSorted((a, b) => rank(a) - rank(b))) {
  const button = make("button", finding.severity, make("b", "", finding.code), finding.message);
  button.onclick = () => step(finding.at);
  $("findings").append(button);
  entries[finding.at].severity ??= finding.severity;
  mark(finding.at, finding.severity);
}

function mark(at, className) {
  const tick = make("i", className);
  tick.style.left = `${(100 * at) / Math.max(last, 1)}%`;
  $("marks").append(tick);
}

function drawTranscript() {
  let newest = null;
  for (const turn of turns) {
    turn.node.hidden = turn.at > cursor;
    if (turn.node.hidden) continue;
    for (const block of turn.blocks) {
      block.node.hidden = block.at > cursor;
      const count = block.deltas.findLastIndex(([at]) => at <= cursor) + 1;
      const older = block.deltas.findLastIndex(([at]) => at < cursor) + 1;
      const joined = (from, to) => block.deltas.slice(from, to).map(([, text]) => text).join("");
      if (block.drawn !== `${older} ${count}`) {
        block.drawn = `${older} ${count}`;
        block.body.replaceChildren(joined(0, older), older < count ? make("mark", "", joined(older, count)) : "");
      }
      if (older < count) newest = block.body.lastChild;
    }
    const status = latest(turn.statuses);
    const detail = cursor >= turn.end ? turn.summary : latest(turn.phases) ?? "";
    turn.foot.replaceChildren(make("b", status, status), detail);
  }
  (newest ?? turns.findLast((turn) => turn.at <= cursor)?.foot)?.scrollIntoView({ block: "nearest" });
}

function drawRows() {
  const pane = $("entries"), first = Math.floor(pane.scrollTop / ROW);
  const rows = entries.slice(first, first + Math.ceil(pane.clientHeight / ROW) + 1).map((entry, index) => {
    const at = first + index, when = at > cursor ? "later" : at === cursor ? "now" : "";
    const cells = [entry.n ?? "", seconds(entry.t), entry.label, entry.text.slice(0, 200)];
    const row = make("div", `row ${when} ${entry.severity ?? ""}`, ...cells.map((cell) => make("span", "", cell)));
    // A vendor's events all start alike, so what this one added goes first.
    if (entry.n !== null && entry.said) row.lastChild.prepend(make("b", "", JSON.stringify(entry.said.slice(0, 60))), " ");
    row.style.top = `${at * ROW}px`;
    row.onclick = () => step(at);
    return row;
  });
  $("rows").replaceChildren(...rows);
}

// Indents JSON without parsing it into values, which would round large numbers and drop repeated keys.
function indented(text) {
  try { JSON.parse(text); } catch { return text; }
  let depth = 0;
  const line = () => "\n" + "  ".repeat(Math.min(depth, 40));
  return text.replace(/"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") return depth++, token + line();
    if (token === "}" || token === "]") return depth--, line() + token;
    return token === "," ? "," + line() : token === ":" ? ": " : token.trim();
  });
}

function go(at) {
  cursor = Math.max(0, Math.min(at, last));
  const entry = entries[cursor], pane = $("entries");
  pane.scrollTop = Math.min(Math.max(pane.scrollTop, (cursor + 1) * ROW - pane.clientHeight), cursor * ROW);
  $("scrubber").value = cursor;
  $("place").textContent = [`${cursor + 1} / ${last + 1}`, seconds(entry.t)].filter(Boolean).join(" · ");
  const where = [entry.label, entry.n !== null && `event ${entry.n}`, entry.stream !== null && `stream ${entry.stream}`];
  $("detail").firstChild.textContent = [...where, entry.id && `id ${entry.id}`].filter(Boolean).join(" · ");
  $("detail").lastChild.textContent = indented(entry.text);
  drawRows();
  drawTranscript();
}

function pause() {
  cancelAnimationFrame(timer);
  timer = null;
  $("play").textContent = "Play";
}

function step(at) {
  pause();
  go(at);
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

const toggle = () => (timer === null ? play() : pause());
const keys = {
  " ": toggle,
  ArrowLeft: () => step(cursor - 1),
  ArrowRight: () => step(cursor + 1),
  Home: () => step(0),
  End: () => step(last),
  "[": () => step(turns.findLast((turn) => turn.at < cursor)?.at ?? 0),
  "]": () => step(turns.find((turn) => turn.at > cursor)?.at ?? last),
  "!": () => findings.length && step((findings.find((finding) => finding.at > cursor) ?? findings[0]).at),
};
document.onkeydown = (event) => {
  const taken = event.target.tagName === "SELECT" || (event.key === " " && event.target.tagName === "BUTTON");
  if (taken || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(keys, event.key)) return;
  event.preventDefault();
  keys[event.key]();
};
$("theme").onclick = () => {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
};
$("play").onclick = toggle;
$("back").onclick = keys.ArrowLeft;
$("forward").onclick = keys.ArrowRight;
$("scrubber").oninput = (event) => step(Number(event.target.value));
$("entries").onscroll = window.onresize = drawRows;
$("about").textContent = about;
$("findings").hidden = !findings.length;
$("rows").style.height = `${entries.length * ROW}px`;
$("scrubber").max = last;
go(last);
