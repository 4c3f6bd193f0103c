// The conversation as it stood at the cursor.
for (const turn of turns) {
  const heading = make("h2", "", `Turn ${turn.number}`, make("span", "", turn.title));
  turn.node = make("article", "", heading, button("request", () => showEntry(turn.at), turn.request));
  for (const block of turn.blocks) turn.node.append(buildBlock(block));
  turn.foot = make("div", "summary");
  turn.flags = make("div", "flags", ...turn.findings.map(flag));
  turn.node.append(turn.foot, turn.flags);
  $("transcript").append(turn.node);
}

const programNode = make("aside", "", make("h2", "", "The program"), ...program.map(buildBlock));
$("transcript").append(programNode);

function buildBlock(block) {
  for (const [at, text] of block.deltas) entries[at].said = (entries[at].said ?? "") + text;
  block.body = make("p", "");
  block.node = make("div", `block ${block.kind}`, make("h3", "", block.kind, make("span", "", block.name)), block.body);
  return block.node;
}

function flag(finding) {
  return button(finding.severity, () => showFinding(finding), make("b", "", finding.code), finding.title);
}

// Returns the node of what the cursor's entry added, if it added to this block.
function drawBlock(block) {
  block.node.hidden = block.at > cursor;
  const count = block.deltas.findLastIndex(([at]) => at <= cursor) + 1;
  const older = block.deltas.findLastIndex(([at]) => at < cursor) + 1;
  const joined = (from, to) => block.deltas.slice(from, to).map(([, text]) => text).join("");
  if (block.drawn !== `${older} ${count} ${query}`) {
    block.drawn = `${older} ${count} ${query}`;
    if (query) block.body.replaceChildren(withHits(joined(0, count))); // a match may span deltas
    else block.body.replaceChildren(joined(0, older), older < count ? make("mark", "", joined(older, count)) : "");
  }
  if (older === count) return null;
  return [...block.body.querySelectorAll("mark")].at(-1) ?? block.body;
}

function drawTranscript() {
  let newest = null;
  for (const turn of turns) {
    turn.node.hidden = turn.at > cursor || (onlyThread !== null && turn.thread !== onlyThread);
    const isOver = cursor > turn.end;
    if (turn.node.hidden || (isOver && turn.settled === `${query}`)) continue;
    turn.settled = isOver && `${query}`;
    for (const block of turn.blocks) newest = drawBlock(block) ?? newest;
    const status = statusAt(turn, cursor);
    const detail = cursor >= turn.end ? turn.summary : turn.phases.findLast(([at]) => at <= cursor)?.[1] ?? "";
    turn.foot.replaceChildren(make("b", status.hue, status.words), detail);
    turn.findings.forEach((finding, index) => (turn.flags.children[index].hidden = finding.at > cursor));
  }
  for (const block of program) newest = drawBlock(block) ?? newest;
  programNode.hidden = program.every((block) => block.node.hidden);
  const shown = turns.filter((turn) => !turn.node.hidden);
  const current = shown.findLast((turn) => turn.end === cursor) ?? shown.at(-1);
  (newest ?? current?.flags)?.scrollIntoView({ block: "nearest" });
}
