// The Findings pane, with each cause above its consequences, and the pane that shows a finding's text whole.
const MOST_TURNS_LINKED = 12;
let prefersWordDiff = null; // until the reader chooses, the width of the screen does
let drawnVersions = null, differences = [], difference = -1;

function showFinding(finding) {
  jump({ pane: "findings", finding: finding.index, jumpsFromFinding: null, cursor: finding.at ?? last }, () => {
    reveal(finding.node, "start");
  });
}

function nextFinding() {
  if (!findings.length) return say("There are no findings");
  showFinding(findings[((view.finding ?? -1) + 1) % findings.length]);
}

// A link that leaves a finding. Back then returns to that finding.
function linkFrom(finding, words, action) {
  return link(words, () => {
    show({ finding: finding.index, jumpsFromFinding: 0 });
    action();
  });
}

// Findings that a reader would take for the same are folded beneath the first of them.
function buildFindings(siblings) {
  return [...Map.groupBy(siblings, (finding) => finding.like).values()].flatMap(([first, ...others]) => {
    if (!others.length) return buildFinding(first);
    const summary = make("summary", "", `${others.length.toLocaleString("en")} more like this`);
    return [buildFinding(first), makeList("details", "alike", [summary, ...others.map(buildFinding)])];
  });
}

function buildFinding(finding) {
  const title = searched(make("h2", "", make("b", "", `${finding.severity}[${finding.code}]`), " ", finding.title));
  const evidence = searched(make("p", "", finding.evidence));
  const details = [
    finding.source && buildSource(finding.source),
    finding.text ? buildText(finding) : finding.excerpt.length > 0 && buildExcerpt(finding.excerpt),
    buildFacts(finding),
    finding.proof && finding.proof.command !== findings[finding.causedBy]?.proof?.command && buildProof(finding.proof),
  ];
  const className = `finding ${finding.severity}`;
  finding.node = finding.causedBy === null
    ? make("div", className, title, evidence, ...details)
    : make("details", className, make("summary", "", title, evidence), ...details);
  const consequences = findingsByCause.get(finding.index);
  if (!consequences) return make("div", "chain", finding.node);
  const beneath = makeList("div", "consequences", [make("h3", "", "This led to"), ...buildFindings(consequences)]);
  return make("div", "chain", finding.node, beneath);
}

function buildExcerpt(lines) {
  const drawn = lines.map(([before, marked, after]) => make("div", "", before, marked && make("mark", "", marked), after));
  return make("figure", "", searched(make("pre", "", ...drawn)));
}

function buildSource({ place, line }) {
  const figure = buildExcerpt(line);
  figure.className = "source";
  figure.prepend(searched(make("figcaption", "", make("code", "", place))));
  return figure;
}

function buildCaption(text) {
  if (!text.before) return make("figcaption", "", text.after);
  return make("figcaption", "", make("del", "", text.before), make("ins", "", text.after), text.summary);
}

function buildText(finding) {
  const { text } = finding, open = () => jump({ pane: "versions" }, () => nextDifference(0));
  const whole = (text.before || text.short.some((stretch) => stretch.cut))
    ? linkFrom(finding, text.before ? "Open both versions whole" : "Open the whole text", open)
    : null;
  return make("figure", text.before ? "" : "one-version", buildCaption(text), searched(drawStretches(text.short, "both")), whole);
}

function buildFacts(finding) {
  const { origin } = finding, turn = turnsByNumber.get(finding.turn);
  const toTurn = (target) => linkFrom(finding, `turn ${target.number}`, () => showTurn(target));
  const toEntry = (words, at) => linkFrom(finding, words, () => showEntry(at));
  // The block of an exception that the program survived is named after the line that raised it.
  const raised = program.find((block) => block.at === finding.at || block.name === finding.source?.place);
  const others = finding.covers.map((number) => turnsByNumber.get(number)).filter(Boolean);
  const unlinked = others.length - MOST_TURNS_LINKED;
  const facts = {
    Where: [
      turn && toTurn(turn),
      finding.request !== null && toEntry(`request ${finding.pointer}`.trim(), finding.request),
      ...finding.rows.map(([words, at]) => toEntry(words, at)),
      raised && linkFrom(finding, "the program", () => showInTranscript(raised.node, null, raised.at)),
    ],
    From: [origin && (turnsByNumber.has(origin.turn) ? linkFrom(finding, origin.words, () => showOrigin(origin)) : origin.words)],
    Also: [...others.slice(0, MOST_TURNS_LINKED).map(toTurn), unlinked > 0 && `and ${counted(unlinked, "more turn")}`],
    Count: [finding.count > 1 && `${counted(finding.count, "time")}; this is the first`],
    Cause: [finding.causedBy === null ? finding.cause : `It follows from ${findings[finding.causedBy].code}, above.`],
    Try: [finding.advice],
  };
  const list = make("dl", "");
  for (const [label, parts] of Object.entries(facts)) {
    const given = parts.filter(Boolean).flatMap((part) => [part, " "]);
    if (given.length) list.append(make("dt", "", label), searched(make("dd", "", ...given.slice(0, -1))));
  }
  return list;
}

// A line breaks only between words. If the browser offers no clipboard, the command is left selected.
function buildProof({ purpose, command }) {
  const code = searched(make("pre", "", ...command.split(/( +)/).map((word) => (word.trim() ? make("span", "", word) : word))));
  const copy = button("copy", async () => {
    try {
      await navigator.clipboard.writeText(command);
      copy.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code);
      copy.textContent = "Selected";
    }
    setTimeout(() => (copy.textContent = "Copy"), 2000);
  }, "Copy");
  return make("figure", "command", make("figcaption", "", make("span", "", purpose), copy), code);
}

function drawFindings() {
  for (const finding of findings) finding.node.classList.toggle("now", finding.index === view.finding);
}

function drawVersions() {
  const finding = findings[view.finding], { text } = finding;
  const isSideBySide = Boolean(text.before) && !(prefersWordDiff ?? phone.matches);
  if (drawnVersions === `${finding.index} ${isSideBySide}`) return;
  drawnVersions = `${finding.index} ${isSideBySide}`;
  const sides = isSideBySide ? ["before", "after"] : ["both"];
  const lines = text.lines.map((line) => make("div", "", ...sides.map((side) => drawStretches(line, side))));
  $("versions").className = `pane ${isSideBySide ? "side-by-side" : ""} ${text.before ? "" : "one-version"}`;
  $("version-titles").replaceChildren(...(text.before ? [make("del", "", text.before), make("ins", "", text.after)] : [text.after]));
  $("version-lines").replaceChildren(makeList("div", "", lines));
  $("layout").textContent = isSideBySide ? "Word diff" : "Side by side";
  $("layout").hidden = !text.before;
  differences = lines.flatMap((line) => differencesIn(line, isSideBySide));
  difference = -1;
  $("difference").textContent = text.summary;
  $("previous-difference").hidden = $("next-difference").hidden = differences.length < 2;
}

// Each difference is a list of its marks.
function differencesIn(line, isSideBySide) {
  const removed = [...line.querySelectorAll("del")], added = [...line.querySelectorAll("ins")];
  if (isSideBySide) return removed.map((mark, index) => [mark, added[index]]);
  const follows = (mark) => mark.previousSibling?.tagName === "DEL";
  const marks = [...line.querySelectorAll("del, ins")].filter((mark) => mark.tagName === "DEL" || !follows(mark));
  return marks.map((mark) => (mark.nextSibling?.tagName === "INS" ? [mark, mark.nextSibling] : [mark]));
}

// A direction of 0 goes to the first difference.
function nextDifference(direction) {
  if (!differences.length) return ($("version-lines").scrollTop = 0);
  for (const mark of differences[difference] ?? []) mark.classList.remove("current");
  difference = direction ? (difference + direction + differences.length) % differences.length : 0;
  for (const mark of differences[difference]) mark.classList.add("current");
  if (differences.length > 1) $("difference").textContent = `${difference + 1} of ${counted(differences.length, "difference")}`;
  reveal(differences[difference][0]);
}

$("previous-difference").onclick = () => nextDifference(-1);
$("next-difference").onclick = () => nextDifference(1);
$("layout").onclick = () => {
  prefersWordDiff = $("versions").classList.contains("side-by-side");
  drawVersions();
  nextDifference(0);
};

const findingsByCause = Map.groupBy(findings, (finding) => finding.causedBy);
const remarks = [
  unchecked > 0 && `The reply was not understood in ${counted(unchecked, "turn")}, so little was checked there.`,
  !unchecked && !findings.length && "No findings.",
  ...story,
];
for (const remark of remarks.filter(Boolean)) $("findings").append(make("p", "", remark));
for (const node of buildFindings(findingsByCause.get(null) ?? [])) $("findings").append(node);
