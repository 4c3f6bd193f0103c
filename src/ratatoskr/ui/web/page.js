"use strict";
// textual-serve's script draws the terminal. This one starts it, and writes whatever goes wrong into the page as text.
const notice = document.getElementById("notice");

function end(title, words) {
  if (notice.classList.contains("ended")) return; // the first cause is the one that matters
  notice.classList.add("ended");
  notice.querySelector("h1").textContent = title;
  const text = notice.querySelector("pre");
  text.textContent = words;
  text.scrollTop = text.scrollHeight; // the last words say what to do next
  notice.querySelector("a:not([hidden])").focus();
}

const fail = (error) => end("The page failed", String(error));
addEventListener("error", (event) => document.body.classList.contains("-first-byte") || fail(event.message));
addEventListener("unhandledrejection", (event) => document.body.classList.contains("-first-byte") || fail(event.reason));

// The chat runs on in the server, so a lost connection needs only a new page, once the server answers.
async function comeBack() {
  if (notice.classList.contains("ended")) return;
  end("The connection was lost", "Trying again. The chat goes on for as long as `ratatoskr web` runs.");
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, 500));
    const response = await fetch("./", { signal: AbortSignal.timeout(5000) }).catch(() => null);
    if (response?.ok) return location.reload();
    if (response?.status === 403) return (notice.querySelector("pre").textContent = await response.text());
  }
}

// The terminal takes over a copy event only if some of its text is selected.
const hasSelection = (terminal) => !terminal.dispatchEvent(new ClipboardEvent("copy", { bubbles: true, cancelable: true }));

// The terminal would send Shift+Enter as Enter, and keep for itself the keys that copy, paste and reload.
let socket;
addEventListener("keydown", (event) => {
  if (event.isComposing || !event.target.closest("#terminal")) return;
  const isCtrl = (letter) => event.ctrlKey && !event.altKey && event.keyCode === letter.charCodeAt(0);
  const take = () => {
    event.preventDefault();
    event.stopPropagation();
  };
  if (event.key === "Enter" && event.shiftKey) {
    take();
    socket?.send(JSON.stringify(["stdin", "\n"]));
  } else if (event.key === "F5" || isCtrl("R")) {
    take();
    location.reload();
  } else if (isCtrl("C") && hasSelection(event.target)) {
    take();
    document.execCommand("copy"); // unlike navigator.clipboard, it works on plain HTTP from another machine too
  } else if (isCtrl("V")) {
    event.stopPropagation(); // the browser pastes, and the terminal takes it from there
  }
}, true);

// That script keeps its socket to itself.
window.WebSocket = class extends WebSocket {
  constructor(url) {
    super(location.search === "?continue" ? `${url}&continue` : url);
    socket = this;
    let opened = false;
    this.addEventListener("open", () => {
      opened = true;
      document.querySelector("#terminal textarea").focus();
    });
    this.addEventListener("message", ({ data }) => {
      const [kind, ending] = typeof data === "string" ? JSON.parse(data) : [];
      if (kind !== "ended") return;
      document.getElementById("continue").hidden = !ending.canContinue;
      const exit = ending.code > 0 ? ` (exit ${ending.code})` : ending.code < 0 ? ` (signal ${-ending.code})` : "";
      end(ending.code === 0 ? "The session has ended" : `Ratatoskr stopped${exit}`, ending.words);
    });
    this.addEventListener("close", () => {
      if (opened) comeBack();
      else end("Cannot connect", "The WebSocket was refused. Behind a proxy, let it upgrade and pass --allow-host.");
    });
  }

  send(data) {
    if (this.readyState === this.OPEN) super.send(data); // it reports focus and size whenever they change
  }
};

const start = window.onload;
window.onload = async () => {
  if (!start) return fail("textual-serve's script did not load.");
  document.getElementById("terminal").dataset.sessionWebsocketUrl = new URL("socket", location).href.replace("http", "ws");
  // The terminal measures its cells once, so the font must be there first.
  await document.fonts.load('14px "Roboto Mono"').catch(() => {});
  start();
};
