// The run at a glance: a row for each thread and turn, with its figures, its marks and its part of the waterfall.
const ORDERS = { start: "In order", cost: "By cost", time: "By time" };
let order = "start";

function buildRunHeading() {
  const outstanding = glance.outstanding.map(([words, number]) => link(words, () => showTurnInRun(number)));
  const split = glance.split.map(([activity, words]) => make("span", "key", make("i", activity), words));
  const choices = Object.entries(ORDERS).map(([name, words]) => {
    const choice = button("", () => ((order = name), listRun()), words);
    choice.value = name;
    return choice;
  });
  const threads = run.filter((row) => "thread" in row);
  const foldAll = button("", () => {
    const isFolded = !threads.every((row) => row.isFolded);
    for (const row of threads) row.isFolded = isFolded;
    listRun();
  });
  foldAll.id = "fold-all";
  foldAll.hidden = threads.length < 2;
  $("totals").textContent = glance.totals;
  $("totals").after(
    make("p", "why-no-cost", glance.whyNoCost),
    make("p", "", ...outstanding),
    make("p", "", ...split),
    Object.assign(make("p", "choices", ...choices, foldAll), { hidden: turns.length < 2 }),
    make("div", "branch heading", make("span", "name"), ...glance.figures.map((name) => make("span", "figure", name))),
  );
}

function buildRow(row) {
  const turn = turnsByNumber.get(row.turn), status = turn && statusAt(turn, last);
  const hasFailed = turn && !status.words.startsWith("done");
  const name = button("name", null, row.name, hasFailed && make("b", status.hue, status.words));
  const marks = [
    ...row.marks.map((mark) => make("em", "", mark)),
    ...row.codes.map(([code, severity]) => make("b", severity, code)),
    ...(turn ? [] : [link("Read only this thread", (event) => (event.stopPropagation(), showThread(row.thread)))]),
  ];
  const bars = row.spans.map(([activity, start, length]) => {
    const bar = make("i", activity);
    bar.style.left = `${start}%`;
    bar.style.width = `${length}%`;
    return bar;
  });
  const node = make("div", `branch ${turn ? "" : "thread"} ${row.severity ? `covered ${row.severity}` : ""}`,
    name, ...row.cells.map((text) => make("span", "figure", text)), make("span", "gist", row.gist),
    timed && makeList("span", "bar", bars), marks.length > 0 && make("span", "marks", ...marks));
  node.onclick = turn ? () => showTurn(turn) : () => ((row.isFolded = !row.isFolded), listRun(), name.focus());
  return node;
}

// Rows are built when they are first shown, which keeps a long run quick to open.
function listRun() {
  const nodes = [];
  let hiddenBelow = null;
  for (const [index, depth] of glance.orders[order]) {
    if (hiddenBelow !== null && depth > hiddenBelow) continue;
    const row = run[index];
    hiddenBelow = row.isFolded ? depth : null;
    row.node ??= buildRow(row);
    row.node.style.setProperty("--depth", Math.min(depth, glance.deepestIndent));
    row.node.classList.toggle("open", "thread" in row && !row.isFolded);
    if ("thread" in row) row.node.firstChild.ariaExpanded = !row.isFolded;
    nodes.push(row.node);
  }
  $("branches").replaceChildren(makeList("div", "", nodes));
  for (const choice of $("run").querySelectorAll(".choices [value]")) choice.ariaPressed = choice.value === order;
  $("fold-all").textContent = run.every((row) => row.isFolded ?? true) ? "Unfold all" : "Fold all";
}

function showTurnInRun(number) {
  const row = run.find((candidate) => candidate.turn === number);
  for (const thread of run) if (row.above.includes(thread.thread)) thread.isFolded = false;
  listRun();
  jump({ cursor: turnsByNumber.get(number).at }, () => reveal(row.node));
}

function drawRun() {
  if (!$("branches").firstChild) listRun();
  const current = view.cursor < last ? turnAtCursor() : null;
  for (const row of run) {
    row.node?.classList.toggle("now", "thread" in row ? row.thread === view.onlyThread : row.turn === current?.number);
  }
}

buildRunHeading();
