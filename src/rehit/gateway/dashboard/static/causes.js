import { action, loading, toast } from "./actions.js";
import { get } from "./api.js";
import { byId, code, dim, element } from "./dom.js";
import { compact, counted, money, percent } from "./format.js";

let allFixes = "";

export async function loadCauses() {
  byId("causes-summary").textContent = "Looking for the causes of misses…";
  const report = await get("causes");
  allFixes = report.fixes;
  byId("causes-summary").textContent = summary(report);
  byId("copy-fixes").hidden = !allFixes.trim();
  byId("cause-cards").replaceChildren(...report.causes.map(card), ...report.notes.map((note) => dim(note)));
}

function summary({ requests, causes, hit_rate: now, hit_rate_if_fixed: fixed }) {
  if (!requests) return "There are no requests yet. Point a client at this gateway.";
  const rate = `The hit rate is ${percent(now)} of ${counted(requests, "request")}.`;
  if (!causes.length) return `${rate} No cause of avoidable misses was found.`;
  return `${rate}${fixed > now ? ` With every fix it would be about ${percent(fixed)}.` : ""} The costliest cause comes first.`;
}

function card(cause, at) {
  const costs = [
    cause.money != null && money(cause.money),
    cause.misses && counted(cause.misses, "miss", "misses"),
    cause.tokens && `${compact(cause.tokens)} tokens`,
  ];
  const after = cause.fix && cause.misses && cause.hit_rate_after != null;
  const fix = code(cause.fix.trimEnd());
  const copier = element("button", { onclick: action(() => copy(cause.fix)) }, "Copy");
  return element(
    "article",
    { className: "card cause" },
    element(
      "div",
      {},
      element("h2", {}, `${at + 1}. ${cause.title}`),
      element("p", {}, costs.filter(Boolean).join(" · "), after && ` · hit rate ${percent(cause.hit_rate_after)} with the fixes so far`),
      dim(cause.detail),
    ),
    cause.fix && element("div", {}, element("h3", {}, "For rehit.toml"), element("div", { className: "toolbar" }, fix, copier)),
  );
}

async function copy(text) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // Only pages on HTTPS or localhost have that API.
    const field = document.body.appendChild(element("textarea", { value: text }));
    field.select();
    document.execCommand("copy");
    field.remove();
  }
  toast("Copied. Add it to rehit.toml, and restart the gateway.");
}

byId("copy-fixes").onclick = action(() => copy(allFixes));
byId("reload-causes").onclick = loading(loadCauses);
