import { get, post } from "./api.js";
import { action, byId, element, facts, toast } from "./dom.js";
import { age, counted, duration, money, size, whole } from "./format.js";

const shown = new Set();
let query, next;

export function offerLayers(names) {
  const select = byId("layer");
  const offered = new Set([...select.options].map((option) => option.value));
  select.append(...names.filter((name) => !offered.has(name)).map((name) => new Option(name)));
}

export async function loadEntries() {
  query = { q: byId("words").value, layer: byId("layer").value, pinned: byId("only-pinned").checked };
  await loadPage(0);
}

async function loadPage(offset) {
  const asked = query;
  const page = await get("entries", { ...asked, offset });
  if (asked !== query) return; // a later search has taken over
  if (!offset) {
    shown.clear();
    byId("entry-rows").replaceChildren();
  }
  // New entries push older ones on to the next page, which then repeats some.
  for (const entry of page.entries.filter(({ key }) => !shown.has(key))) {
    shown.add(entry.key);
    byId("entry-rows").append(row(entry));
  }
  next = page.next;
  byId("more").hidden = next === null;
  const searched = next !== null && next > shown.size ? ` in the first ${whole(next)}` : "";
  byId("entry-count").textContent = `${counted(shown.size, "entry", "entries")}${searched}.`;
}

function row(entry) {
  const badge = (text) => element("span", { className: "badge" }, text);
  const open = action(() => openEntry(entry.key));
  return element(
    "tr",
    { tabIndex: 0, onclick: open, onkeydown: (event) => event.key === "Enter" && open() },
    element("td", {}, entry.pinned && badge("pinned"), !entry.fresh && badge("stale"), entry.question || entry.key),
    element("td", { className: "dim" }, entry.answer),
    element("td", {}, entry.model),
    element("td", {}, entry.layer),
    element("td", { className: "number" }, size(entry.bytes)),
    element("td", { className: "number" }, age(entry.age)),
  );
}

export async function openEntry(key) {
  const entry = await get("entry", { key });
  const dialog = byId("detail");
  const block = (text) => element("p", { className: "text", dir: "auto" }, text);
  const titled = (title, text) => (text ? [element("h3", {}, title), block(text)] : []);
  const folded = (title, text) => text && element("details", {}, element("summary", { className: "dim" }, title), block(text));
  const moment = (time) => time && new Date(time).toLocaleString();
  const change = (work) =>
    action(async () => {
      await work();
      dialog.close();
      await loadEntries();
    });
  const pin = change(async () => {
    await post("pin", { key, pinned: !entry.pinned });
    toast(entry.pinned ? "Unpinned." : "Pinned: it will neither expire nor be evicted.");
  });
  const content = element(
    "div",
    {},
    facts([
      ["Key", entry.key],
      ["Layer", entry.layer],
      ["Model", entry.model],
      ["Tenant", entry.tenant],
      ["Namespace", entry.namespace],
      ["Tags", entry.tags.join(", ")],
      ["Stored", moment(entry.created_at)],
      ["Fresh until", entry.pinned ? "pinned" : moment(entry.fresh_until)],
      ["Size", size(entry.bytes)],
      ["Took", entry.seconds && duration(entry.seconds)],
      ["Cost", entry.cost && money(entry.cost)],
    ]),
    entry.prompt.flatMap(({ role, text }) => titled(role, text)),
    titled("answer", entry.answer),
    folded("Stored request", entry.request),
    folded("Stored reply", entry.value),
    element(
      "div",
      { className: "actions" },
      element("button", { className: "danger", onclick: change(() => purge({ key })) }, "Purge this entry"),
      element("button", { onclick: pin }, entry.pinned ? "Unpin" : "Pin"),
      element("button", { className: "primary", autofocus: true, onclick: () => dialog.close() }, "Close"),
    ),
  );
  dialog.replaceChildren(content);
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}

async function purge(filter) {
  const { purged } = await post("purge", filter);
  toast(`Purged ${counted(purged, "entry", "entries")}.`);
}

byId("search").onsubmit = byId("layer").onchange = byId("only-pinned").onchange = action(loadEntries);
byId("more").onclick = action(() => loadPage(next));
byId("open-purge").onclick = () => byId("purge").showModal();
byId("cancel-purge").onclick = () => byId("purge").close();
byId("purge-by").onchange = () => (byId("purge-value").disabled = byId("purge-by").value === "all");
byId("purge-form").onsubmit = action(async () => {
  const by = byId("purge-by").value;
  await purge({ [by]: by === "all" || byId("purge-value").value.trim() });
  byId("purge").close();
  byId("purge-form").reset();
  byId("purge-value").disabled = false;
  await loadEntries();
});
