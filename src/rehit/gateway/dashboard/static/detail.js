import { action, mayErase, toast } from "./actions.js";
import { get, post } from "./api.js";
import { byId, code, dim, element, facts, isolated, keptBadge, paragraph } from "./dom.js";
import { counted, duration, money, size } from "./format.js";

const LABELS = { call: "Calls", result: "Result", attachment: "Attached" };

/** Sends `pinned` and `erased`, each with an entry's key, so that every view of the entry follows. */
export const changes = new EventTarget();
export const announce = (type, detail) => changes.dispatchEvent(new CustomEvent(type, { detail }));

/** A 404 means that the entry has gone since it was listed. */
export async function readEntry(key) {
  try {
    return await get("entry", { key });
  } catch (error) {
    if (error.status === 404) announce("erased", { key });
    throw error;
  }
}

export async function purge(filter) {
  const report = await post("purge", filter);
  const spared = report.pinned_spared ? ` Spared ${counted(report.pinned_spared, "pinned entry", "pinned entries")}.` : "";
  toast(`Purged ${counted(report.purged, "entry", "entries")}.${spared}`);
  return report;
}

export async function openEntry(key) {
  const entry = await readEntry(key);
  const { prompt, answer } = entry.conversation;
  const dialog = byId("detail");
  const moment = (time) => time && new Date(time).toLocaleString();
  const pin = action(async () => {
    await post("pin", { key, pinned: !entry.pinned });
    dialog.close();
    announce("pinned", { key, pinned: !entry.pinned });
    toast(entry.pinned ? "Unpinned." : "Pinned: it will neither expire nor be evicted.");
  });
  const erase = action(async () => {
    if (!(await mayErase(entry))) return;
    const { layers } = await purge({ key });
    dialog.close();
    announce("erased", { key, count: Object.values(layers).reduce((sum, count) => sum + count, 0) });
  });
  const content = element(
    "div",
    {},
    element("h2", {}, "Entry", keptBadge(entry)),
    facts([
      ["Key", entry.key],
      ["Layer", entry.layer],
      ["Model", entry.model && isolated(entry.model)],
      ["Tenant", entry.tenant && isolated(entry.tenant)],
      ["Namespace", entry.namespace && isolated(entry.namespace)],
      ["Tags", entry.tags.length && entry.tags.flatMap((tag) => [", ", isolated(tag)]).slice(1)],
      ["Stored", moment(entry.created_at)],
      ["Fresh until", entry.pinned ? "pinned" : moment(entry.fresh_until)],
      ["Size", size(entry.bytes)],
      ["Took", entry.seconds && duration(entry.seconds)],
      ["Cost", entry.cost && money(entry.cost)],
    ]),
    prompt.length ? prompt.map((turn) => message(turn)) : dim("The request is not stored."),
    answer.parts.length && message(answer, "answer"),
    entry.request && folded("Stored request", code(entry.request)),
    entry.value && folded("Stored reply", code(entry.value)),
    element(
      "div",
      { className: "actions" },
      element("button", { className: "danger", onclick: erase }, "Purge this entry"),
      element("button", { onclick: pin }, entry.pinned ? "Unpin" : "Pin"),
      element("button", { className: "primary", autofocus: true, onclick: () => dialog.close() }, "Close"),
    ),
  );
  dialog.replaceChildren(content);
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}

const folded = (title, content) => element("details", {}, element("summary", { className: "dim" }, title), content);

function message({ role, parts }, stored = "") {
  if (role === "tools") return folded("Tools offered", parts.map(part));
  const side = ["user", "assistant", "tool"].includes(role) ? role : "";
  const title = element("h3", {}, stored ? "stored answer" : isolated(role));
  return element("div", { className: `message ${side} ${stored}` }, title, parts.map(part));
}

function part({ kind, text, name, image }) {
  if (kind === "text") return paragraph(text);
  if (kind === "thought") return folded("Reasoning", paragraph(text));
  const label = (...more) => element("div", { className: "label" }, LABELS[kind], " ", name && isolated(name), ...more);
  if (kind !== "attachment") return element("div", { className: kind }, (name || LABELS[kind]) && label(), code(text));
  // A browser finds a bitmap's real format by itself, and this type keeps SVG out. No URL is ever fetched.
  const src = `data:image/png;base64,${image.replaceAll("-", "+").replaceAll("_", "/")}`;
  const picture = image && element("img", { src, alt: "An attached image", onerror: (event) => event.target.remove() });
  return element("div", { className: kind }, picture, label(name ? ` (${text})` : text));
}
