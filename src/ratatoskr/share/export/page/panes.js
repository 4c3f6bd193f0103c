// The panes beside the transcript: Run, Findings and Wire. On a narrow screen the transcript is one of them.
const ROW = 24;
const PANES = { 1: "transcript", 2: "run", 3: "wire", 9: "findings" }; // numbered as in the dashboard
const tabs = new Map();
let pane;

for (const name of Object.values(PANES)) {
  const count = name === "findings" && findings.length ? make("b", worst(findings), findings.length) : "";
  tabs.set(name, button(`tab-${name}`, () => showPane(name), $(name).ariaLabel, count));
}
document.querySelector("nav").append(...tabs.values());

function showPane(name) {
  if (name !== "transcript" || narrow.matches) pane = name;
  else if (pane === "transcript") pane = "run";
  document.body.dataset.pane = pane;
  for (const [each, tab] of tabs) tab.ariaPressed = each === pane;
  go(cursor);
}

function showEntry(at) {
  step(at);
  showPane("wire");
}

function showTurn(turn) {
  if (onlyThread !== turn.thread) onlyThread = null;
  step(turn.end);
  showPane("transcript");
  turn.node.scrollIntoView({ block: "start" });
}

function showThread(thread) {
  onlyThread = onlyThread === thread ? null : thread;
  step(last);
  showPane("transcript");
  say(onlyThread === null ? "" : `Only thread ${thread} is in the transcript`);
}

function showFinding(finding) {
  showPane("findings");
  for (const each of findings) each.node.classList.toggle("now", each === finding);
  finding.node.scrollIntoView({ block: "nearest" });
}

function buildRun() {
  const known = run.filter((row) => row.duration !== null);
  const start = known.reduce((least, row) => Math.min(least, row.started), Infinity);
  const span = known.reduce((most, row) => Math.max(most, row.started + row.duration - start), 1e-6);
  const cells = (texts) => texts.map((text) => make("span", "figure", text));
  $("totals").textContent = totals;
  $("run").append(make("div", "branch heading", make("span", "name"), ...cells(figures)));
  for (const row of run) {
    const turn = turnsByNumber.get(row.turn), status = turn && statusAt(turn, last);
    const name = make("span", "name", row.name, turn && status.hue !== "done" ? make("b", "", status.words) : "");
    const gist = make("span", "gist", row.gist), bar = make("i", "");
    name.style.paddingLeft = gist.style.paddingLeft = `${row.depth * 10}px`;
    bar.hidden = row.duration === null;
    bar.style.marginLeft = `${(100 * (row.started - start)) / span}%`;
    bar.style.width = `${(100 * row.duration) / span}%`;
    const action = () => (turn ? showTurn(turn) : showThread(row.thread));
    const className = `branch ${status?.hue ?? "thread"}`;
    row.node = button(className, action, name, ...cells(row.cells), gist, make("span", "bar", bar));
    $("run").append(row.node);
  }
}

function drawRun() {
  const current = turnAtCursor();
  for (const row of run) row.node.classList.toggle("now", row.thread === onlyThread || row.turn === (current?.number ?? -1));
}

function buildFinding(finding) {
  const { origin } = finding, turn = turnsByNumber.get(finding.turn);
  const link = (words, action) => button("link", action, words);
  const entry = finding.event === null ? entries[finding.at].label : `event ${finding.event}`;
  const facts = {
    Where: [turn && link(`turn ${turn.number}`, () => showTurn(turn)), link(entry, () => showEntry(finding.at))],
    Source: [finding.source && make("code", "", finding.source)],
    At: [finding.pointer && make("code", "", finding.pointer)],
    From: [origin && (origin.at === null ? origin.words : link(origin.words, () => showEntry(origin.at)))],
    Seen: [finding.evidence],
    Count: [finding.count > 1 && `${counted(finding.count, "time")}; this is the first`],
    Cause: [finding.cause],
    Try: [finding.advice],
  };
  const list = make("dl", "");
  for (const [label, parts] of Object.entries(facts)) {
    if (parts.some(Boolean)) list.append(make("dt", "", label), make("dd", "", ...parts.filter(Boolean)));
  }
  const lines = finding.excerpt.map(([before, marked, after]) =>
    make("div", "", before, marked ? make("mark", "", marked) : "", after ?? ""));
  const title = make("h2", "", make("b", "", `${finding.severity}[${finding.code}]`), finding.title);
  finding.node = make("div", `finding ${finding.severity}`, title, lines.length ? make("pre", "", ...lines) : "", list);
  $("findings").append(finding.node);
}

function drawRows() {
  const list = $("entries"), first = Math.floor(list.scrollTop / ROW);
  const rows = entries.slice(first, first + Math.ceil(list.clientHeight / ROW) + 1).map((entry, index) => {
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

function drawWire() {
  const entry = entries[cursor], list = $("entries");
  list.scrollTop = Math.min(Math.max(list.scrollTop, (cursor + 1) * ROW - list.clientHeight), cursor * ROW);
  drawRows();
  const where = [entry.n !== null && `event ${entry.n}`, entry.stream !== null && `stream ${entry.stream}`];
  const title = [entry.label, ...where, entry.id && `id ${entry.id}`].filter(Boolean).join(" · ");
  const parts = [[title, entry.text], ...(entry.changes ?? []), ...(entry.body ? [["body", entry.body]] : [])];
  $("detail").replaceChildren(...parts.flatMap(([name, text]) =>
    [make("h2", "", name), make("pre", "", withHits(query && !indented(text).match(query) ? text : indented(text)))]));
  $("detail").scrollTop = 0;
  $("detail").querySelector(".hit")?.scrollIntoView({ block: "nearest" });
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

function tick(at, className) {
  const node = make("i", className);
  node.style.left = `${(100 * at) / Math.max(last, 1)}%`;
  $("marks").append(node);
}

buildRun();
findings.toSorted(bySeverity).forEach(buildFinding);
if (unchecked) $("findings").append(make("p", "", `The reply was not understood in ${counted(unchecked, "turn")}, so little was checked there.`));
else if (!findings.length) $("findings").append(make("p", "", "No findings."));
for (const turn of turns) tick(turn.at, "");
for (const finding of findings) tick(finding.at, finding.severity);
$("rows").style.height = `${entries.length * ROW}px`;
$("entries").onscroll = drawRows;
