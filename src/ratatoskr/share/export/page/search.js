// Search. It counts every match, first in the transcript, then in the findings and then on the wire.
// A place holds one or more matches. It is a node of the transcript or of a finding, or a row of the wire.
const AREAS = { transcript: "in the transcript", findings: "in the findings", wire: "on the wire" };
const MOST_MARKED_AT_ONCE = 2000; // past this, only the place of the current match is marked
let areas = [], area = 0, match = 0; // the areas that have a match, and the current one

function countMatches(text) {
  let count = 0;
  for (query.lastIndex = 0; query.test(text); ) count++;
  return count;
}

function search(text) {
  query = text ? new RegExp(text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu") : null;
  clearHits(document);
  $("found").hidden = !query;
  if (!query) return;
  jump({ onlyThread: null }, () => {
    areas = Object.keys(AREAS).map(searchArea).filter(({ count }) => count);
    for (const { name, count, places } of areas) {
      if (name !== "wire" && count <= MOST_MARKED_AT_ONCE) for (const { node } of places) markHits(node);
    }
    showMatch(0, 0);
  });
}

function searchArea(name) {
  const candidates = name === "wire"
    ? entries.map((entry, at) => ({ at, count: textsOf(entry).reduce((sum, text) => sum + countMatches(text), 0) }))
    : [...$(name).querySelectorAll(".searched")].map((node) => ({ node, count: countMatches(node.textContent) }));
  const places = candidates.filter(({ count }) => count);
  return { name, places, count: places.reduce((sum, { count }) => sum + count, 0) };
}

function nextMatch(direction) {
  if (view.pane === "versions") return nextDifference(direction);
  if (!query) return $("search").focus();
  if (!areas.length) return;
  const next = match + direction, neighbour = (area + direction + areas.length) % areas.length;
  if (next >= 0 && next < areas[area].count) showMatch(area, next);
  else showMatch(neighbour, direction > 0 ? 0 : areas[neighbour].count - 1);
}

function showMatch(areaIndex, matchIndex) {
  [area, match] = [areaIndex, matchIndex];
  $("previous-match").hidden = $("next-match").hidden = !areas.length;
  if (!areas.length) return $("found").firstElementChild.replaceChildren("No match");
  const { name, places, count } = areas[area];
  const others = areas.flatMap((other, index) =>
    index === area ? [] : [" ", link(`${other.count.toLocaleString("en")} ${AREAS[other.name]}`, () => showMatch(index, 0))]);
  const words = `${(match + 1).toLocaleString("en")} of ${count.toLocaleString("en")} ${AREAS[name]}`;
  $("found").firstElementChild.replaceChildren(make("b", "", words), ...others);
  const [place, inPlace] = holderOf(match, places);
  pause();
  show({ pane: name, isReplaying: false, onlyThread: null, cursor: place.at ?? view.cursor });
  const nodes = place.node ? [place.node] : [...$("detail").querySelectorAll(".searched")];
  const [{ node }, inNode] = holderOf(inPlace, nodes.map((candidate) => ({ node: candidate, count: markHits(candidate) })));
  for (const mark of document.querySelectorAll(".hit.current")) mark.classList.remove("current");
  const marks = node.querySelectorAll(`.hit[data-match="${inNode}"]`);
  for (const mark of marks) mark.classList.add("current");
  reveal(marks[0]);
}

// Returns the holder of the match with this index, and the index of the match within it.
function holderOf(index, holders) {
  for (const holder of holders) {
    if (index < holder.count) return [holder, index];
    index -= holder.count;
  }
}

function clearHits(root) {
  for (const mark of root.querySelectorAll(".hit")) mark.replaceWith(mark.textContent);
}

// Marks each match in a node, and returns their count. A match that spans several text nodes gets a mark in each.
function markHits(node) {
  clearHits(node);
  node.normalize();
  const hits = [...node.textContent.matchAll(query)].map((hit) => [hit.index, hit.index + hit[0].length]);
  const walker = document.createTreeWalker(node, NodeFilter.SHOW_TEXT), texts = [];
  while (walker.nextNode()) texts.push(walker.currentNode);
  let start = 0, first = 0;
  for (const text of texts) {
    const end = start + text.length, pieces = new DocumentFragment();
    const slice = (from, to) => text.data.slice(from - start, to - start);
    let done = start;
    while (first < hits.length && hits[first][1] <= start) first++;
    for (let index = first; index < hits.length && hits[index][0] < end; index++) {
      const from = Math.max(hits[index][0], start), to = Math.min(hits[index][1], end);
      const mark = make("mark", "hit", slice(from, to));
      mark.dataset.match = index;
      pieces.append(slice(done, from), mark);
      done = to;
    }
    if (done > start) text.replaceWith(pieces, slice(done, end));
    start = end;
  }
  return hits.length;
}
