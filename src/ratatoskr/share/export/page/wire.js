// The Wire pane: a row for every entry, and the entry at the cursor in full. Only the rows on screen are built.
const rowHeight = () => (phone.matches ? 40 : 24);
let drawnDetail = null;

function showEntry(at) {
  jump({ pane: "wire", cursor: at }, () => {
    drawDetail();
    if (!narrow.matches) scrollToNode(drawTranscript(), "center");
  });
}

function selectEntry(at) {
  pause();
  show({ cursor: at });
  if (!narrow.matches) scrollToNode(drawTranscript(), "nearest");
}

function drawRows() {
  const list = $("entries"), height = rowHeight(), first = Math.floor(list.scrollTop / height);
  const rows = entries.slice(first, first + Math.ceil(list.clientHeight / height) + 1).map((entry, index) => {
    const at = first + index, isLater = view.isReplaying && at > view.cursor;
    const cells = [entry.n ?? "", seconds(entry.t), entry.label, entry.text.slice(0, 200)];
    const className = `row ${at === view.cursor ? "now" : ""} ${isLater ? "later" : ""} ${entry.severity ?? ""}`;
    const row = make("div", className, ...cells.map((cell) => make("span", "", cell)));
    // A vendor's events all start alike, so what this one added goes first.
    if (entry.n !== null && entry.said) row.lastChild.prepend(make("b", "", JSON.stringify(entry.said.slice(0, 60))), " ");
    row.style.top = `${at * height}px`;
    row.onclick = () => selectEntry(at);
    return row;
  });
  $("rows").replaceChildren(...rows);
}

function drawWire() {
  const list = $("entries"), height = rowHeight(), { cursor } = view;
  $("rows").style.height = `${entries.length * height}px`;
  $("rows").style.setProperty("--row", `${height}px`);
  list.scrollTop = Math.min(Math.max(list.scrollTop, (cursor + 1) * height - list.clientHeight), cursor * height);
  drawRows();
  if (drawnDetail !== `${cursor} ${query}`) drawDetail();
}

// The texts of an entry that a search reads, in the order in which `drawDetail` draws them.
function textsOf(entry) {
  const changes = (entry.changes ?? []).map(([, stretches]) => textOfStretches(stretches));
  return [entry.label, entry.text, ...changes, entry.body ?? "", entry.headers ?? ""];
}

// A request starts with the parts that findings blame. Then come its changes, its body and, last, its headers.
function drawDetail() {
  const entry = entries[view.cursor];
  drawnDetail = `${view.cursor} ${query}`;
  const where = [entry.n !== null && `event ${entry.n}`, entry.stream !== null && `stream ${entry.stream}`, entry.id && `id ${entry.id}`];
  const title = make("h2", "", searched(make("span", "", entry.label)), ...where.filter(Boolean).map((words) => ` · ${words}`));
  const part = (name, text) => (text ? [make("h2", "", name), drawData(text)] : []);
  const faults = findings.filter((finding) => finding.request === view.cursor);
  faults.sort((a, b) => (b.index === view.finding) - (a.index === view.finding));
  $("detail").replaceChildren(
    title, drawData(entry.text),
    ...faults.map(drawFault),
    ...(entry.changes ?? []).flatMap(([name, stretches]) => [make("h2", "", name), searched(drawStretches(stretches, "both"))]),
    ...part("body", entry.body), ...part("headers", entry.headers),
  );
  $("detail").scrollTop = 0;
  $("detail").querySelector(".fault :is(del, ins)")?.scrollIntoView({ block: "nearest" });
}

function drawFault(finding) {
  const { text, neighbours: [before, after] = [[], []] } = finding;
  const neighbour = (words) => make("div", "neighbour", words);
  const title = make("h2", "", make("b", "", finding.code), ` at ${finding.pointer || "the request"}`);
  const fault = make("figure", text?.before ? "" : "one-version",
    ...(text ? [buildCaption(text), drawStretches(text.short, "both")] : [finding.evidence]));
  return make("div", `fault ${finding.severity}`, title, ...before.map(neighbour), fault, ...after.map(neighbour));
}

// JSON is indented, unless that would add or lose a match of the search.
function drawData(text) {
  const neat = indented(text);
  return searched(make("pre", "", query && countMatches(neat) !== countMatches(text) ? text : neat));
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

// Each column is as wide as its longest text, so no number or name is cut.
const widest = (textOf) => entries.reduce((most, entry) => Math.max(most, textOf(entry).length), 0);
$("rows").style.setProperty("--number", `${widest((entry) => `${entry.n ?? ""}`)}ch`);
$("rows").style.setProperty("--time", `${seconds(timed ? entries[last].clock : null).length}ch`);
$("rows").style.setProperty("--label", `${Math.min(widest((entry) => entry.label), 48) + 1}ch`);
$("entries").onscroll = drawRows;
