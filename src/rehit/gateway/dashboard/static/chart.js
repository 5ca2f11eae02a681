import { element } from "./dom.js";

const NUM_COLUMNS = 60;
const GAP_SECONDS = 20;
const SERIES = { hit: "hits", miss: "misses", bypass: "bypassed" };

const columns = [];
let last;

/** The gateway keeps only totals, so rates are the differences between polls since the page was opened. */
export function trafficChart(stats) {
  const now = performance.now() / 1000;
  if (!last || now - last.time >= 1) {
    if (last && now - last.time > GAP_SECONDS) {
      columns.length = 0; // the page was hidden, and one column would stand for all that time
    } else if (last) {
      const rate = (name) => Math.max(stats[name] - last.stats[name], 0) / (now - last.time);
      columns.push(Object.values(SERIES).map(rate));
      columns.splice(0, columns.length - NUM_COLUMNS);
    }
    last = { time: now, stats };
  }
  const peak = Math.max(1, ...columns.map((rates) => rates[0] + rates[1] + rates[2]));
  const unit = 10 ** Math.floor(Math.log10(peak)) / 2;
  const top = Math.ceil(peak / unit) * unit;
  const blanks = Array.from({ length: NUM_COLUMNS - columns.length }, () => element("div"));
  const drawn = columns.map((rates) =>
    element(
      "div",
      { title: Object.values(SERIES).map((name, at) => `${rates[at].toFixed(1)} ${name}`).join(", ") },
      Object.keys(SERIES).map((className, at) => element("div", { className, style: { height: `${(100 * rates[at]) / top}%` } })),
    ),
  );
  const axis = (...labels) => element("div", { className: "axis" }, labels.map((text) => element("span", {}, text)));
  return [
    axis(top.toLocaleString("en")),
    element("div", { className: "columns", role: "img", ariaLabel: "Hits and misses a second" }, blanks, drawn),
    axis("2 min ago", "now"),
  ];
}
