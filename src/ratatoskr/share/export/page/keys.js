// The dashboard's keys, under the dashboard's names. A button whose id is such a name does the same.
const SCROLL_STEP = 48;
const KEYS = {
  play: [["space"], "Play or pause", () => (timer === null ? play() : pause())],
  faster: [["+", "="], "Play faster", () => changeSpeed(1)],
  slower: [["-"], "Play slower", () => changeSpeed(-1)],
  "step-back": [["left"], "One step back", () => step(view.cursor - 1)],
  step: [["right"], "One step on", () => step(view.cursor + 1)],
  "second-back": [["shift+left"], "One second back", () => stepSeconds(-1)],
  second: [["shift+right"], "One second on", () => stepSeconds(1)],
  "word-back": [["b"], "Back to an event with text", () => stepText(-1)],
  word: [["w"], "On to an event with text", () => stepText(1)],
  "turn-back": [["["], "Previous turn", () => stepTurn(-1)],
  turn: [["]"], "Next turn", () => stepTurn(1)],
  start: [["home"], "Go to the start", () => step(0)],
  end: [["end"], "Go to the end", () => step(last)],
  "go-to": [["g"], "Go to an event (120), a time (3.5s) or a turn (turn:2)", () => $("go-to").select()],
  search: [["/"], "Search", () => $("search").select()],
  "next-match": [["n"], "Next match, or next difference", () => nextMatch(1)],
  "previous-match": [["N"], "Previous match, or previous difference", () => nextMatch(-1)],
  finding: [["!"], "Next finding", nextFinding],
  pane: [Object.keys(PANES), "Transcript, Run, Wire, Findings", (key) => show({ pane: PANES[key] })],
  up: [["up", "k"], "Scroll up; in Wire, the row above", () => move(-1)],
  down: [["down", "j"], "Scroll down; in Wire, the row below", () => move(1)],
  zoom: [["z"], "Fill the screen with the side pane", () => (document.body.classList.toggle("zoomed"), draw())],
  thinking: [["t"], "Fold or unfold thinking", () => document.body.classList.toggle("folded")],
  theme: [["d"], "Dark or light", toggleTheme],
  leave: [["escape"], "Leave the box, search, zoom or versions", leave],
  help: [["?"], "Help", () => $("keys").showModal()],
};

function move(direction) {
  const focused = document.activeElement.closest("#transcript, #detail");
  if (view.pane === "wire" && !focused) selectEntry(view.cursor + direction);
  else (focused ?? $(view.pane === "versions" ? "version-lines" : view.pane)).scrollBy(0, direction * SCROLL_STEP);
}

function toggleTheme() {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
}

function leave() {
  document.body.classList.remove("zoomed");
  say("");
  search(($("search").value = ""));
  if (view.pane === "versions") backToFinding();
}

function nameOf(event) {
  if (event.key.length === 1) return event.key === " " ? "space" : event.key;
  return (event.shiftKey ? "shift+" : "") + event.key.replace("Arrow", "").toLowerCase();
}

document.onkeydown = (event) => {
  const key = nameOf(event), { target } = event, answer = { search, "go-to": goTo }[target.id];
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || $("keys").open) return;
  if (answer) {
    if (key === "enter" || key === "escape") target.blur();
    if (key === "enter") answer(target.value);
    return;
  }
  // A button that was reached with the keyboard keeps its space.
  if (target.tagName === "SELECT" || (key === "space" && target.matches("button, summary"))) return;
  const [, , action] = Object.values(KEYS).find(([keys]) => keys.includes(key)) ?? [];
  if (action) event.preventDefault(), action(key);
};
document.onclick = (event) => event.detail && event.target.closest("button, summary")?.blur();
$("speed").onchange = (event) => event.target.blur();

for (const [name, [keys, help, action]] of Object.entries(KEYS)) {
  if ($(name)?.tagName === "BUTTON") $(name).onclick = action;
  $("keys").lastChild.append(make("dt", "", ...keys.map((key) => make("kbd", "", key))), make("dd", "", help));
}
$("about").textContent = about;
narrow.onchange = phone.onchange = () => show({});
window.onresize = drawRows;
const hasTrouble = ["error", "warning"].includes(worst(findings));
const overview = turns.length > 1 ? "run" : "wire";
show({ pane: hasTrouble ? "findings" : narrow.matches ? "transcript" : overview });
// Beside the first finding, the transcript shows the turn that has it.
if (hasTrouble) scrollToNode(turnsByNumber.get(findings[0].turn)?.node, "start");
