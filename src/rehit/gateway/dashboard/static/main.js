import { action, loading, retryLoading } from "./actions.js";
import { get, session } from "./api.js";
import { loadCauses } from "./causes.js";
import { byId } from "./dom.js";
import { loadEntries, offerLayers } from "./entries.js";
import { currency } from "./format.js";
import { loadHistory, refreshHistory } from "./history.js";
import { showStats } from "./overview.js";
import { loadHits } from "./semantic.js";

const POLL_MS = 2000;
const HEALTH_MS = 5000;
const STATS_MS = 20_000;
const LOADERS = { overview: loadHistory, causes: loadCauses, entries: loadEntries, semantic: loadHits };

let timer, features;

/** The gateway's settings, which hints and amounts of money depend on. They are read again after an outage. */
async function readFeatures(limit) {
  features ??= await get("features", null, limit);
  currency.sign = features.prices ? "" : "$";
  return features;
}

function showView() {
  const asked = location.hash.slice(1);
  if (asked.startsWith("token=")) {
    // A fragment never reaches a server or its logs. Take it out of the address all the same.
    session.token = new URLSearchParams(asked.replaceAll("+", "%2B")).get("token");
    history.replaceState(null, "", "#overview");
    poll();
  }
  const view = !session.token ? null : Object.hasOwn(LOADERS, asked) ? asked : "overview";
  for (const name of Object.keys(LOADERS)) byId(name).hidden = name !== view;
  for (const link of byId("tabs").children) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  byId("tabs").hidden = byId("sign-out").hidden = !view;
  byId("sign-in").hidden = Boolean(view);
  if (view) loading(() => readFeatures().then(() => LOADERS[view]()))();
  else byId("token").focus();
}

function showHealth(status, problem) {
  Object.assign(byId("status"), { textContent: status, className: problem ? "bad" : "" });
  Object.assign(byId("problem"), { textContent: problem ?? "", hidden: !problem });
}

function problemIn(stats, health) {
  if (stats.store_problem) return `The store is failing, so requests go upstream: ${stats.store_problem}`;
  return health.failing.length ? `Failing: ${health.failing.join(", ")}. The gateway's log says why.` : null;
}

async function poll() {
  if (session.token && !document.hidden) {
    try {
      const [stats, health, enabled] = await Promise.all([
        get("stats", null, STATS_MS),
        get("../health", null, HEALTH_MS),
        readFeatures(STATS_MS),
      ]);
      showStats(stats, enabled);
      retryLoading();
      if (!byId("overview").hidden) refreshHistory(stats);
      offerLayers(Object.keys(stats.layers));
      const problem = problemIn(stats, health);
      showHealth(problem ? "Degraded" : "Live", problem);
    } catch (error) {
      features = null;
      if (error.status !== 401) showHealth("Offline", `${error.message} The figures are the last ones seen.`);
    }
  }
  clearTimeout(timer);
  timer = setTimeout(poll, POLL_MS);
}

session.onRefused = () => {
  session.token = null;
  byId("refused").hidden = false;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  showHealth("", null);
  showView();
};

byId("sign-in").onsubmit = action(async () => {
  session.token = byId("token").value.trim();
  byId("token").value = "";
  byId("refused").hidden = true;
  await poll();
  showView();
});

byId("sign-out").onclick = () => {
  session.token = null;
  location.reload();
};

addEventListener("hashchange", showView);
document.addEventListener("visibilitychange", poll);
showView();
poll();
