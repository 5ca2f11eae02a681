import { get, post } from "./api.js";
import { action, byId, dim, element, toast } from "./dom.js";
import { openEntry } from "./entries.js";
import { age } from "./format.js";

const WORD = /([\p{L}\p{N}]+)/u;

export async function loadHits() {
  const { hits } = await get("semantic-hits");
  const none = element("div", { className: "card" }, dim("There are no recent semantic hits."));
  byId("hits").replaceChildren(...(hits.length ? hits.map(card) : [none]));
}

function card(hit) {
  const markWrong = action(async () => {
    await post("feedback", { key: hit.key, correct: false });
    Object.assign(wrong, { disabled: true, textContent: "Marked wrong" });
    answer.disabled = true;
    toast("Marked wrong. That answer is erased.");
  });
  const answer = element("button", { onclick: action(() => openEntry(hit.key)) }, "Show answer");
  const wrong = element("button", { className: "danger", onclick: markWrong }, "Mark wrong");
  const similarity = hit.similarity != null && `similarity ${hit.similarity.toFixed(3)}`;
  const about = [similarity, hit.model, hit.namespace, `${age(Date.now() / 1000 - hit.time)} ago`];
  return element(
    "article",
    { className: "card" },
    element("div", { className: "pair" }, side("Asked", hit.question, hit.matched), side("Answered as", hit.matched, hit.question)),
    element("div", { className: "toolbar" }, dim(about.filter(Boolean).join(" · ")), answer, wrong),
  );
}

/** A question, with the words that the other lacks marked. */
function side(title, text, other) {
  const others = new Set((other ?? "").toLowerCase().split(WORD));
  const pieces = (text || "(not stored)")
    .split(WORD)
    .map((piece, at) => (at % 2 && text && other && !others.has(piece.toLowerCase()) ? element("mark", {}, piece) : piece));
  return element("div", {}, element("h3", {}, title), element("p", { className: "text", dir: "auto" }, pieces));
}

byId("reload-hits").onclick = action(loadHits);
