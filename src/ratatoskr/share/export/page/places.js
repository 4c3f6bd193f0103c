// Going from place to place. A jump hides nothing, and adds a step to the browser's history, so that Back undoes it.
const PANES = { 1: "transcript", 2: "run", 3: "wire", 9: "findings" }; // numbered as in the dashboard
const SCROLLED = ["transcript", "run", "findings", "version-lines", "entries", "detail"];
const tabs = new Map();
let sidePane = "run"; // on a wide screen the transcript is always there, and this pane is beside it

function show(changes) {
  Object.assign(view, changes);
  view.cursor = Math.max(0, Math.min(view.cursor, last));
  if (view.pane === "transcript") document.body.classList.remove("zoomed");
  else if (view.pane !== "versions") sidePane = view.pane;
  if (view.pane === "transcript" && !narrow.matches) view.pane = sidePane;
  return draw();
}

// Returns the node of the transcript that shows what happened at the cursor.
function draw() {
  const { pane, cursor } = view;
  document.body.dataset.pane = pane;
  for (const [name, tab] of tabs) tab.ariaPressed = name === (pane === "versions" ? "findings" : pane);
  $("scrubber").value = cursor;
  $("place").textContent = [`${cursor + 1} / ${last + 1}`, seconds(entries[cursor].t)].filter(Boolean).join(" · ");
  drawNotices();
  ({ wire: drawWire, run: drawRun, findings: drawFindings, versions: drawVersions })[pane]?.();
  return drawTranscript();
}

// Notices are drawn from the view, so none can outlast what it says.
function drawNotices() {
  $("back").hidden = !view.jumpsFromFinding || view.pane === "findings";
  $("replaying").hidden = !view.isReplaying || view.cursor === last;
  $("one-thread").hidden = view.onlyThread === null;
  $("one-thread").firstElementChild.textContent = `Only thread ${view.onlyThread} is in the transcript`;
}

// A message stays until it is closed, or until the next jump.
function say(words) {
  $("message").hidden = !words;
  $("message").firstElementChild.textContent = words;
}

// `land` scrolls to the target, once the page has been drawn.
function jump(changes, land) {
  pause();
  say("");
  history.replaceState(snapshot(), "");
  const jumpsFromFinding = view.jumpsFromFinding === null ? null : view.jumpsFromFinding + 1;
  show({ isReplaying: false, jumpsFromFinding, ...changes });
  land();
  history.pushState(snapshot(), "");
}

const snapshot = () => ({ view, scrolls: SCROLLED.map((id) => $(id).scrollTop) });

window.onpopstate = ({ state }) => {
  // After a reload the history may describe an earlier export to the same file.
  if (!state || (state.view.pane === "versions" && !findings[state.view.finding]?.text)) return;
  pause();
  show(state.view);
  SCROLLED.forEach((id, index) => ($(id).scrollTop = state.scrolls[index]));
};

function goTo(typed) {
  const place = typed.trim().toLowerCase();
  const [, event, time, unit, turn] = /^(?:(\d+)|(\d+\.?\d*|\.\d+)\s*(s|ms)|turn\s*:?\s*(\d+))$/.exec(place) ?? [];
  const at = event && entries.findIndex((entry) => entry.n === Number(event));
  if (place === "start" || place === "end") showEntry(place === "end" ? last : 0);
  else if (event) at < 0 ? say(`There is no event ${event} on this page`) : showEntry(at);
  else if (time) timed ? showEntry(rowAtTime(time / (unit === "s" ? 1 : 1000))) : say("Times were not recorded");
  else if (turnsByNumber.has(Number(turn))) showTurn(turnsByNumber.get(Number(turn)));
  else say(turn ? `There is no turn ${turn} on this page` : "Give an event (120), a time (3.5s) or a turn (turn:2)");
}

const backToFinding = () => history.go(-view.jumpsFromFinding);

for (const name of Object.values(PANES)) {
  const count = name === "findings" && findings.length > 0 && make("b", worst(findings), findings.length);
  tabs.set(name, button(`tab-${name}`, () => show({ pane: name }), $(name).ariaLabel, count));
}
document.querySelector("nav").append(...tabs.values());
$("back").lastElementChild.onclick = backToFinding;
$("replaying").lastElementChild.onclick = () => (pause(), show({ isReplaying: false }));
$("one-thread").lastElementChild.onclick = () => show({ onlyThread: null });
$("message").lastElementChild.onclick = () => say("");
