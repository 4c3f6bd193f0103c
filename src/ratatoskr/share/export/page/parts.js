"use strict";
// The data, the page's state, and what every pane is built with. Recorded text reaches the page only as text nodes.
// html.py joins the scripts into one, so each may call any other's functions.
const $ = (id) => document.getElementById(id);
const { about, glance, unchecked, story, timed, entries, turns, findings, run, program } = JSON.parse($("data").textContent);
const last = entries.length - 1;
const turnsByNumber = new Map(turns.map((turn) => [turn.number, turn]));
const narrow = matchMedia("(max-width: 900px)");
const phone = matchMedia("(max-width: 600px)");
const NEAR = 16; // turns or rows that may fill half a screen
const SEVERITIES = ["error", "warning", "note"];

// Where the reader is. The browser's history keeps a copy for each jump, and `draw` makes the page agree with it.
const view = {
  pane: "run",
  cursor: last, // a row of `entries`
  isReplaying: false, // only then is all that follows the cursor hidden
  onlyThread: null,
  finding: null, // the index of the finding that was used last
  jumpsFromFinding: null, // how far back in the history that finding is
};
let query = null; // a RegExp

function make(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

// Like `make`, for a list that may be too long to pass as arguments.
function makeList(tag, className, children) {
  const node = make(tag, className);
  for (const child of children) node.append(child);
  return node;
}

function button(className, action, ...children) {
  return Object.assign(make("button", className, ...children), { type: "button", onclick: action });
}

const link = (words, action) => button("link", action, words);

// Draws the stretches of two versions. A string is in both, a pair is a change, and an object is a cut.
// `side` is "before", "after", or "both" for a word diff. The style sheet draws a cut's label and an empty change.
function drawStretches(stretches, side) {
  return makeList("pre", "stretches", stretches.flatMap((stretch) => {
    if (typeof stretch === "string") return stretch;
    if (stretch.cut) {
      const cut = make("span", "left-out");
      cut.dataset.label = stretch.cut;
      return cut;
    }
    const [before, after] = stretch;
    if (side === "before") return make("del", "", before);
    if (side === "after") return make("ins", "", after);
    return [before && make("del", "", before), after && make("ins", "", after)].filter(Boolean);
  }));
}

const textOfStretches = (stretches) => stretches.flat().filter((part) => typeof part === "string").join("");

function searched(node) {
  node.classList.add("searched");
  return node;
}

// Opens whatever hides a node, and scrolls to it.
function reveal(node, block = "center") {
  for (let fold = node.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  if (node.closest(".thinking")) document.body.classList.remove("folded");
  scrollToNode(node, block);
}

// In a long run, a turn or a row has a guessed height until it has been on screen. So those that will share the screen
// with the node are laid out first, or they would push it away.
function scrollToNode(node, block) {
  if (!node) return;
  const holder = node.closest(".long :is(article, aside, .branch)");
  for (const side of ["previousElementSibling", "nextElementSibling"]) {
    for (let near = holder, count = 0; near && count < NEAR; near = near[side], count++) near.classList.add("laid-out");
  }
  node.scrollIntoView({ block, inline: "nearest" });
}

const seconds = (t) => (t === null ? "" : `${t.toFixed(3)} s`);
const counted = (count, noun, plural = `${noun}s`) => `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;
const worst = (some) => SEVERITIES.find((severity) => some.some((finding) => finding.severity === severity));

// A turn's status at a row. A turn that ended as "done" says so too if something was found in it.
function statusAt(turn, at) {
  const status = turn.statuses.findLast(([from]) => from <= at)?.[1] ?? "streaming";
  const severity = worst(turn.findings);
  if (status !== "done" || !severity || severity === "note") return { words: status, hue: status };
  const count = turn.findings.filter((finding) => finding.severity === severity).length;
  return { words: `done, with ${counted(count, severity)}`, hue: severity };
}

for (const turn of turns) {
  turn.findings = [];
  Object.assign(entries[turn.at], turn.sent);
}
findings.forEach((finding, index) => {
  finding.index = index;
  for (const number of finding.turns) turnsByNumber.get(number)?.findings.push(finding);
  if (finding.at !== null) entries[finding.at].severity = worst([finding, entries[finding.at]]);
});
