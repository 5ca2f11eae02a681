import { action, loading, mayErase, toast } from "./actions.js";
import { get, post } from "./api.js";
import { announce, changes, openEntry, readEntry } from "./detail.js";
import { byId, dim, element, isolated, keptBadge, paragraph } from "./dom.js";
import { age } from "./format.js";

const WORD = /([\p{L}\p{M}\p{N}]+)/u;

let hits = [];

export async function loadHits() {
  ({ hits } = await get("semantic-hits"));
  const none = element("div", { className: "card" }, dim("There are no recent semantic hits."));
  byId("hits").replaceChildren(...(hits.length ? hits.map(card) : [none]));
}

function card(hit) {
  const markWrong = action(async () => {
    // The entry is read again, since it may have been pinned after this list was loaded.
    if (!(await mayErase(await readEntry(hit.key)))) return;
    await post("feedback", { key: hit.key, correct: false });
    hit.isWrong = true;
    announce("erased", { key: hit.key });
    toast("Marked wrong. That answer is erased.");
  });
  const disabled = Boolean(hit.isErased);
  const label = hit.isWrong ? "Marked wrong" : disabled ? "Answer erased" : "Mark wrong";
  const similarity = hit.similarity != null && `similarity ${hit.similarity.toFixed(3)}`;
  const about = [similarity, hit.model, hit.namespace, `${age(Date.now() / 1000 - hit.time)} ago`].filter(Boolean);
  return element(
    "article",
    { className: "card" },
    element("div", { className: "pair" }, side("Asked", hit.question, hit.matched), side("Answered as", hit.matched, hit.question)),
    element(
      "div",
      { className: "toolbar" },
      dim(!disabled && keptBadge(hit), about.flatMap((text) => [" · ", isolated(text)]).slice(1)),
      element("button", { disabled, onclick: action(() => openEntry(hit.key)) }, "Show answer"),
      element("button", { disabled, className: "danger", onclick: markWrong }, label),
    ),
  );
}

/** A question, with the words that the other lacks marked. */
function side(title, text, other) {
  const others = new Set((other ?? "").toLowerCase().split(WORD));
  const mark = (line) =>
    line.split(WORD).map((piece, at) => (at % 2 && text && other && !others.has(piece.toLowerCase()) ? element("mark", {}, piece) : piece));
  return element("div", {}, element("h3", {}, title), paragraph(text || "(not stored)", mark));
}

/** Redraws every card that shows one answer. */
function update(key, change) {
  hits.forEach((hit, at) => hit.key === key && byId("hits").children[at].replaceWith(card(Object.assign(hit, change))));
}

changes.addEventListener("pinned", ({ detail: { key, pinned } }) => update(key, { pinned }));
changes.addEventListener("erased", ({ detail: { key } }) => update(key, { isErased: true }));
byId("reload-hits").onclick = loading(loadHits);
