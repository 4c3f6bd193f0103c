"use strict";
// The data, the page's state, and what every pane is built with. Recorded text reaches the page only as text nodes.
const $ = (id) => document.getElementById(id);
const { about, totals, figures, unchecked, timed, entries, turns, findings, run, program } = JSON.parse($("data").textContent);
const last = entries.length - 1;
const turnsByNumber = new Map(turns.map((turn) => [turn.number, turn]));
const narrow = matchMedia("(max-width: 900px)");
const SEVERITIES = ["error", "warning", "note"];

let cursor = last;
let query = null; // a RegExp
let onlyThread = null;

function make(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function button(className, action, ...children) {
  return Object.assign(make("button", className, ...children), { type: "button", onclick: action });
}

// One node that holds the text, with what is searched for marked in it.
function withHits(text) {
  const node = make("span", "");
  let done = 0;
  for (const { 0: hit, index } of query ? text.matchAll(query) : []) {
    node.append(text.slice(done, index), make("mark", "hit", hit));
    done = index + hit.length;
  }
  node.append(text.slice(done));
  return node;
}

function say(words) {
  $("message").hidden = !words;
  $("message").firstElementChild.textContent = words;
  $("previous-match").hidden = $("next-match").hidden = !query;
}

const seconds = (t) => (t === null ? "" : `${t.toFixed(3)} s`);
const counted = (count, noun, plural = `${noun}s`) => `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;
const worst = (some) => SEVERITIES.find((severity) => some.some((finding) => finding.severity === severity));
const bySeverity = (a, b) => SEVERITIES.indexOf(a.severity) - SEVERITIES.indexOf(b.severity);

// A turn's status at a row. A turn that ended as "done" says so too if something was found in it.
function statusAt(turn, at) {
  const status = turn.statuses.findLast(([from]) => from <= at)?.[1] ?? "streaming";
  const severity = worst(turn.findings);
  if (status !== "done" || !severity || severity === "note") return { words: status, hue: status };
  const count = turn.findings.filter((finding) => finding.severity === severity).length;
  return { words: `done, with ${counted(count, severity)}`, hue: severity };
}

for (const turn of turns) turn.findings = [];
for (const finding of findings.toSorted(bySeverity)) {
  turnsByNumber.get(finding.turn)?.findings.push(finding);
  entries[finding.at].severity ??= finding.severity;
}
