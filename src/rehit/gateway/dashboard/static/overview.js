import { trafficChart } from "./chart.js";
import { byId, dim, element, facts, table } from "./dom.js";
import { compact, counted, duration, milliseconds, money, percent, size, whole } from "./format.js";

const latency = (outcome, quantile) => (layer) => milliseconds(layer.latency_ms[outcome]?.[quantile]);

const COLUMNS = {
  "Hit rate": (layer) => percent(layer.hit_rate),
  Hits: (layer) => compact(layer.hits),
  Misses: (layer) => compact(layer.misses),
  "Tokens saved": (layer) => compact(layer.tokens_saved),
  "Money saved": (layer) => money(layer.money_saved),
  "Time saved": (layer) => duration(layer.seconds_saved),
  "Hit p50": latency("hit", "p50"),
  "Hit p95": latency("hit", "p95"),
  "Miss p50": latency("miss", "p50"),
  "Miss p95": latency("miss", "p95"),
  "Miss penalty": (layer) => milliseconds(layer.miss_penalty_ms),
  Entries: (layer) => compact(layer.entries),
  Memory: (layer) => size(layer.bytes),
};

export function showStats(stats, features) {
  const show = (id, content) => byId(id).replaceChildren(...[content].flat());
  show("tiles", tiles(stats));
  show("chart", trafficChart(stats));
  show("layers", layerTable(Object.entries(stats.layers)));
  show("reasons", missReasons(Object.entries(stats.layers)));
  show("error", semanticError(stats.semantic, stats.hits_by_match.semantic ?? 0, features.semantic));
  byId("replicas-card").hidden = !stats.replicas?.length;
  show("replicas", replicaLoad(stats.replicas ?? []));
  showCounts("routes", stats.bypassed_by_route, "bypass");
  showCounts("failures", stats.upstream_failures, "miss");
  byId("shadow-card").hidden = !stats.shadow;
  if (stats.shadow) show("shadow", shadow(stats.shadow));
}

function showCounts(id, counts, className) {
  const rows = Object.entries(counts).map(([label, value]) => ({ label, value, className }));
  byId(`${id}-card`).hidden = !rows.length;
  byId(id).replaceChildren(bars(rows.sort((one, other) => other.value - one.value)));
}

function tiles(stats) {
  const matches = Object.entries(stats.hits_by_match).map(([match, count]) => `${compact(count)} ${match}`);
  const unpriced = stats.unpriced_tokens_saved ? `; ${compact(stats.unpriced_tokens_saved)} tokens unpriced` : "";
  const spent =
    stats.money_spent == null ? `${counted(stats.unpriced_calls, "call")} of unknown cost` : `${money(stats.money_spent)} spent${unpriced}`;
  const bypassed = stats.bypassed ? `, ${compact(stats.bypassed)} bypassed` : "";
  return [
    ["Hit rate", percent(stats.hit_rate), `of ${counted(stats.requests, "request")}${bypassed}`],
    ["Hits", compact(stats.hits), matches.join(", ") || "none yet"],
    ["Tokens saved", compact(stats.tokens_saved), `${compact(stats.tokens_spent)} spent`],
    ["Money saved", money(stats.money_saved), spent],
    ["Time saved", duration(stats.seconds_saved), `miss penalty ${milliseconds(stats.miss_penalty_ms)}`],
    ["Memory", size(stats.bytes), counted(stats.entries, "entry", "entries")],
  ].map(([name, value, note]) =>
    element(
      "div",
      { className: "card" },
      element("h3", {}, name),
      element("div", { className: "figure" }, value),
      element("div", { className: "dim" }, note),
    ),
  );
}

function layerTable(layers) {
  if (!layers.length) return dim("No requests yet. Point a client at this gateway.");
  // A layer that only describes other entries takes memory, and is never asked.
  const cells = (layer) =>
    Object.entries(COLUMNS).map(([name, write]) => (layer.requests || ["Entries", "Memory"].includes(name) ? write(layer) : "–"));
  return table(["Layer", ...Object.keys(COLUMNS)], layers.map(([name, layer]) => [name, ...cells(layer)]));
}

function bars(rows) {
  const most = Math.max(1, ...rows.map((row) => row.value));
  const cells = rows.flatMap(({ label, value, className, note }) => [
    element("span", {}, label),
    element("div", { className: "track" }, element("div", { className, style: { width: `${(100 * value) / most}%` } })),
    element("span", {}, note ?? compact(value)),
  ]);
  return element("div", { className: "bars" }, cells);
}

function missReasons(layers) {
  const rows = layers.flatMap(([name, layer]) =>
    [["miss", layer.misses_by_reason], ["bypass", layer.bypassed_by_reason]].flatMap(([className, reasons]) =>
      Object.entries(reasons).map(([reason, value]) => ({ label: `${name}: ${reason}`, value, className })),
    ),
  );
  return rows.length ? bars(rows.sort((one, other) => other.value - one.value)) : dim("Nothing has missed.");
}

function semanticError(semantic, numHits, isEnabled) {
  if (!semantic?.audits) {
    if (semantic?.advice) return dim(semantic.advice);
    if (semantic?.learning && !numHits) return dim("The matcher is learning from misses, and serves nothing yet.");
    if (numHits) return dim("No semantic hit has been audited yet.");
    return dim(isEnabled ? "Semantic matching is on, and has had no hit yet." : "There are no semantic hits. They need --semantic.");
  }
  const [low, high] = semantic.audited_error_interval;
  const budget = Math.max(0, ...Object.values(semantic.tenants).map((tenant) => tenant.max_error ?? 0));
  const top = Math.min(Math.ceil(Math.max(high, budget, 0.01) * 1.1 * 20) / 20, 1);
  const at = (share) => `${(100 * share) / top}%`;
  return [
    element("div", { className: "figure" }, percent(semantic.audited_error)),
    dim(`${percent(low)} to ${percent(high)}, at 95% confidence`),
    element(
      "div",
      { className: "track interval" },
      element("div", { className: "load", style: { left: at(low), width: at(high - low) } }),
      element("div", { className: "point", style: { left: at(semantic.audited_error) } }),
      budget && element("div", { className: "budget", style: { left: at(budget) } }),
    ),
    element("div", { className: "axis" }, element("span", {}, "0%"), element("span", {}, `${whole(top * 100)}%`)),
    facts([
      ["Budget", budget && element("span", { className: "bad" }, percent(budget))],
      ["Semantic hits", whole(numHits)],
      ["Audits", `${whole(semantic.audits_wrong)} wrong of ${whole(semantic.audits)}`],
      ["Cost of checks", `${compact(semantic.audit_tokens + semantic.helper_tokens)} tokens`],
      ["Waited for the judge", percent(semantic.waited_share ?? 0)],
      ["Marked wrong", whole(semantic.feedback_wrong)],
    ]),
    ...(semantic.advice ? [dim(semantic.advice)] : []),
  ];
}

function replicaLoad(replicas) {
  return bars(
    replicas.map((replica) => ({
      label: replica.url.replace(/^https?:\/\//, ""),
      value: replica.requests,
      className: replica.healthy ? "load" : "bypass",
      note: `${compact(replica.requests)} sent, ${replica.healthy ? `${replica.in_flight} in flight` : "down"}`,
    })),
  );
}

function shadow(counts) {
  const verdicts = Object.entries(counts.answers).map(([match, byVerdict]) => [
    `${match} answers`,
    Object.entries(byVerdict).map(([verdict, count]) => `${compact(count)} ${verdict}`).join(", "),
  ]);
  return [
    element("div", { className: "figure" }, percent(counts.would_hit / (counts.would_hit + counts.would_miss))),
    dim(`${counted(counts.would_hit, "request")} would have hit.`),
    facts([
      ["tokens it would save", compact(counts.tokens_would_save)],
      ["money it would save", money(counts.money_would_save)],
      ...verdicts,
    ]),
  ];
}
