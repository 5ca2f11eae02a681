import { action, loading } from "./actions.js";
import { get } from "./api.js";
import { changes, openEntry, purge } from "./detail.js";
import { badge, byId, direction, element, isolated, keptBadge } from "./dom.js";
import { age, counted, size, whole } from "./format.js";

const PAGE_SIZE = 50;
const EVERYTHING = "everything";

const shown = new Map(); // by key, an entry and its row
let query, next, isReading;

export function offerLayers(names) {
  const select = byId("layer");
  const offered = new Set([...select.options].map((option) => option.value));
  select.append(...names.filter((name) => !offered.has(name)).map((name) => new Option(name)));
}

export async function loadEntries() {
  query = { q: byId("words").value, layer: byId("layer").value, pinned: byId("only-pinned").checked };
  next = 0;
  shown.clear();
  byId("entry-rows").replaceChildren();
  await loadMore();
}

/** The gateway searches for a second at a time, so this asks until a page is full or the store has ended. */
async function loadMore() {
  const asked = (query = { ...query });
  const wanted = shown.size + PAGE_SIZE;
  isReading = true;
  while (next !== null && shown.size < wanted && !byId("entries").hidden) {
    showCount();
    const page = await get("entries", { ...asked, limit: wanted - shown.size, offset: next });
    if (asked !== query) return; // a later search has taken over
    // New entries push older ones on to the next page, which then repeats some.
    for (const entry of page.entries.filter(({ key }) => !shown.has(key))) {
      shown.set(entry.key, { entry, row: byId("entry-rows").appendChild(row(entry)) });
    }
    next = page.next;
  }
  isReading = false;
  showCount();
}

function showCount() {
  const progress = next ? ` ${whole(shown.size)} found in the first ${whole(next)}.` : "";
  const total = `${counted(shown.size, "entry", "entries")}${next === null ? "" : " so far"}.`;
  byId("entry-count").textContent = isReading ? `Searching…${progress}` : total;
  byId("more").hidden = isReading || next === null;
}

function row(entry) {
  const open = action(() => openEntry(entry.key));
  const onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    open();
  };
  return element("tr", { tabIndex: 0, onclick: open, onkeydown }, cells(entry));
}

function cells(entry) {
  const preview = (text) => element("div", { className: "preview", dir: direction(text) }, text);
  return [
    element("td", {}, keptBadge(entry), !entry.fresh && !entry.pinned && badge("stale"), preview(entry.question || entry.key)),
    element("td", { className: "dim" }, preview(entry.answer)),
    element("td", {}, isolated(entry.model)),
    element("td", {}, entry.layer),
    element("td", { className: "number" }, size(entry.bytes)),
    element("td", { className: "number" }, age(entry.age)),
  ];
}

// Rows change in place, so that the list keeps its length, its scroll position and the focus.
changes.addEventListener("pinned", ({ detail: { key, pinned } }) => {
  const { entry, row } = shown.get(key) ?? {};
  row?.replaceChildren(...cells(Object.assign(entry, { pinned })));
});

changes.addEventListener("erased", ({ detail: { key, count = 1 } }) => {
  const { row } = shown.get(key) ?? {};
  if (!row) return;
  (row.nextElementSibling ?? row.previousElementSibling)?.focus();
  row.remove();
  shown.delete(key);
  next &&= Math.max(next - count, 0);
  showCount();
});

function checkPurge() {
  const isAll = byId("purge-by").value === "all";
  const value = byId("purge-value").value.trim();
  byId("purge-warning").hidden = !isAll;
  byId("submit-purge").disabled = isAll ? value.toLowerCase() !== EVERYTHING : !value;
}

byId("search").onsubmit = byId("layer").onchange = byId("only-pinned").onchange = loading(loadEntries);
byId("more").onclick = loading(loadMore);
byId("open-purge").onclick = () => {
  byId("purge-form").reset();
  checkPurge();
  byId("purge").showModal();
};
byId("cancel-purge").onclick = () => byId("purge").close();
byId("purge-value").oninput = checkPurge;
byId("purge-by").onchange = () => {
  byId("purge-value").value = ""; // what was typed for one kind of purge must not confirm another
  checkPurge();
};
byId("purge-form").onsubmit = action(async () => {
  const by = byId("purge-by").value;
  await purge({ [by]: by === "all" || byId("purge-value").value.trim() });
  byId("purge").close();
  loading(loadEntries)();
});
