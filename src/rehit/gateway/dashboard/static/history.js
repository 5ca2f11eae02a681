import { loading } from "./actions.js";
import { get } from "./api.js";
import { columnChart } from "./chart.js";
import { byId, dim, element, isolated, table } from "./dom.js";
import { compact, money, percent } from "./format.js";

const CHOICE = "rehit-history";
const DAY_MS = 86_400_000;
const REUSE = 40; // a reading stands for this many times as long as it took, to spare the gateway
const MAX_REUSE_MS = 10_000;

// For each measure, how it is written, and each series' colour, field and name.
const MEASURES = {
  requests: [compact, [["hit", "hits", "hits"], ["miss", "misses", "misses"], ["bypass", "bypassed", "bypassed"]]],
  tokens: [compact, [["hit", "tokens_saved", "saved"], ["miss", "tokens_spent", "spent"]]],
  money: [money, [["hit", "money_saved", "saved"], ["miss", "money_spent", "spent"]]],
};
const priced = (amount) => (amount == null ? element("span", { className: "dim" }, "unknown") : money(amount));
const COLUMNS = {
  Requests: (row) => compact(row.requests),
  "Hit rate": (row) => percent(row.hit_rate),
  "Tokens saved": (row) => compact(row.tokens_saved),
  "Money saved": (row) => priced(row.money_saved),
  Spent: (row) => priced(row.money_spent),
};

const form = byId("history-choice");
let latest, shownTotals, refreshAt;

export async function loadHistory() {
  const choice = (latest = Object.fromEntries(new FormData(form)));
  const began = performance.now();
  const read = (by) => get("history", { since: `${choice.days}d`, by });
  refreshAt = Infinity;
  const [daily, grouped] = await Promise.all([read("day"), read(choice.by)]);
  if (choice !== latest) return;
  refreshAt = began + Math.min(REUSE * (performance.now() - began), MAX_REUSE_MS);
  byId("history-chart").replaceChildren(...chart(daily, Number(choice.days), choice.measure));
  byId("history-table").replaceChildren(groups(grouped.rows, choice.by));
}

export function refreshHistory(stats) {
  const totals = `${stats.requests} ${stats.tokens_spent} ${stats.entries}`;
  if (totals === shownTotals || !(performance.now() >= refreshAt)) return;
  shownTotals = totals;
  loading(loadHistory)();
}

function chart({ since, rows }, numDays, measure) {
  const [write, series] = MEASURES[measure];
  const byDay = new Map(rows.map((row) => [row.day, row]));
  const days = Array.from({ length: numDays }, (_, at) => new Date(Date.parse(since) + at * DAY_MS).toISOString().slice(0, 10));
  const columns = days.map((day) => {
    const amount = (field) => (byDay.has(day) ? byDay.get(day)[field] : 0);
    return {
      title: `${day}: ${series.map(([, field, name]) => `${write(amount(field))} ${name}`).join(", ")}`,
      values: Object.fromEntries(series.map(([className, field]) => [className, amount(field)])),
    };
  });
  const legend = element("span", { className: "legend" }, series.flatMap(([className, , name]) => [element("i", { className }), name]));
  const labels = [numDays > 1 ? days[0] : "", `${days.at(-1)} (UTC)`];
  return [...columnChart(columns, `Daily ${measure}`, write, labels), legend];
}

function groups(rows, by) {
  if (!rows.length) return dim("There were no requests in this period.");
  const label = (row) => element("span", { title: row[by] }, isolated(row.name || row[by] || "(none)"));
  const cells = (row) => [label(row), ...Object.values(COLUMNS).map((write) => write(row))];
  return table([by[0].toUpperCase() + by.slice(1), ...Object.keys(COLUMNS)], (by === "day" ? rows.toReversed() : rows).map(cells));
}

for (const [name, value] of new URLSearchParams(sessionStorage.getItem(CHOICE) ?? "")) form.elements[name].value = value;
form.onchange = () => {
  sessionStorage.setItem(CHOICE, new URLSearchParams(new FormData(form)));
  loading(loadHistory)();
};
