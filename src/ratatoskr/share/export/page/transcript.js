// The conversation, and then what the program printed and raised. A replay shows them as they stood at the cursor.
const LONG_FROM_TURNS = 100; // the browser then lays out only the turns that are on screen
const flags = [];
let landedOn = null;

function buildTurn(turn) {
  const heading = make("h2", "", `Turn ${turn.number}`, make("span", "", turn.title));
  const request = searched(button("request", () => showEntry(turn.at), turn.request));
  const site = turn.site && searched(make("code", "site", turn.site));
  turn.foot = make("div", "summary");
  turn.node = makeList("article", turn.isTraffic ? "traffic" : "", [
    heading, make("div", "", request, site), ...turn.blocks.map(buildBlock), turn.foot,
    makeList("div", "flags", turn.findings.map(buildFlag)),
  ]);
  return turn.node;
}

function buildBlock(block) {
  for (const [at, text] of block.deltas) entries[at].said = (entries[at].said ?? "") + text;
  const title = make("h3", "", block.kind, searched(make("span", "", block.name)));
  const links = (block.links ?? []).filter(([number]) => turnsByNumber.has(number));
  block.body = searched(make("p", ""));
  block.node = block.folded
    ? make("details", `block ${block.kind}`, make("summary", "", title, make("span", "", block.folded)), block.body)
    : make("div", `block ${block.kind}`, title, block.body);
  const leads = links.map(([number, words]) => link(words, () => showTurn(turnsByNumber.get(number))));
  if (leads.length) block.node.append(makeList("div", "leads", leads));
  return block.node;
}

function buildFlag(finding) {
  const node = button(finding.severity, () => showFinding(finding), make("b", "", finding.code), finding.title);
  flags.push({ node, at: finding.at ?? last });
  return node;
}

// Draws a block's text up to the row `horizon`. It marks what the row `marked` added, and then returns that mark.
function drawBlock(block, horizon, marked) {
  const countUpTo = (row) => block.deltas.findLastIndex(([at]) => at <= row) + 1;
  const joined = (from, to) => block.deltas.slice(from, to).map(([, text]) => text).join("");
  const count = countUpTo(horizon), [from, to] = marked === null ? [0, 0] : [countUpTo(marked - 1), countUpTo(marked)];
  const key = from < to ? `${from} ${to} ${count}` : `${count}`;
  block.node.hidden = block.at > horizon;
  if (block.drawn !== key) {
    block.drawn = key;
    block.mark = from < to ? make("mark", "", joined(from, to)) : null;
    block.body.replaceChildren(...(block.mark ? [joined(0, from), block.mark, joined(to, count)] : [joined(0, count)]));
  }
  return block.mark;
}

// Returns the node that shows what happened at the cursor.
function drawTranscript() {
  const { cursor, isReplaying, onlyThread } = view;
  const horizon = isReplaying ? cursor : last;
  const marked = isReplaying || entries[cursor].n !== null ? cursor : null;
  let newest = null;
  for (const turn of turns) {
    turn.node.hidden = turn.at > horizon || (onlyThread !== null && turn.thread !== onlyThread);
    const isPlain = horizon >= turn.end && (marked === null || marked < turn.at || marked > turn.end);
    if (turn.node.hidden || (isPlain && turn.isDrawnPlain)) continue;
    turn.isDrawnPlain = isPlain;
    for (const block of turn.blocks) newest = drawBlock(block, horizon, marked) ?? newest;
    const status = statusAt(turn, horizon);
    const detail = horizon >= turn.end ? turn.summary : turn.phases.findLast(([at]) => at <= horizon)?.[1] ?? "";
    turn.foot.replaceChildren(make("b", status.hue, status.words), detail);
  }
  for (const flag of flags) flag.node.hidden = flag.at > horizon;
  for (const block of program) newest = drawBlock(block, horizon, marked) ?? newest;
  programNode.hidden = program.every((block) => block.node.hidden);
  $("transcript").classList.toggle("replaying", isReplaying);
  if (newest?.closest("details:not([open])")) return newest.closest("details");
  const turn = turnAtCursor();
  return newest ?? (cursor === turn?.at ? turn.node.firstChild : turn?.foot);
}

// It lands on what the row `cursor` added to the node, or else on the top of the node.
function showInTranscript(node, thread, cursor) {
  const onlyThread = view.onlyThread === thread ? thread : null;
  jump({ pane: "transcript", onlyThread, cursor }, () => {
    landedOn?.classList.remove("landed");
    landedOn = node;
    node.classList.add("landed");
    reveal(node, "start");
    node.querySelector("mark:not(.hit)")?.scrollIntoView({ block: "nearest" });
  });
}

function showTurn(turn) {
  showInTranscript(turn.node, turn.thread, turn.at);
}

// Leads to the whole passage or call that a row added to. What a request first held is shown by its turn.
function showOrigin({ turn: number, at }) {
  const turn = turnsByNumber.get(number);
  const begun = turn.blocks.filter((block) => block.at > turn.at && block.at <= at);
  const block = begun.find(({ deltas }) => deltas.some(([row]) => row === at)) ?? begun.at(-1);
  showInTranscript(block?.node ?? turn.node, turn.thread, at);
}

function showThread(thread) {
  jump({ pane: "transcript", onlyThread: thread }, () => ($("transcript").scrollTop = 0));
}

document.body.classList.toggle("long", turns.length >= LONG_FROM_TURNS);
const programNode = makeList("aside", "", [make("h2", "", "The program"), ...program.map(buildBlock)]);
for (const turn of turns) $("transcript").append(buildTurn(turn));
$("transcript").append(programNode);
