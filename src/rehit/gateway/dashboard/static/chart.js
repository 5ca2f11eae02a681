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
  const blanks = Array.from({ length: NUM_COLUMNS - columns.length }, () => ({ title: "", values: {} }));
  const drawn = columns.map((rates) => ({
    title: Object.values(SERIES).map((name, at) => `${rates[at].toFixed(1)} ${name}`).join(", "),
    values: Object.fromEntries(Object.keys(SERIES).map((className, at) => [className, rates[at]])),
  }));
  return columnChart([...blanks, ...drawn], "Hits and misses a second", (top) => top.toLocaleString("en"), ["2 min ago", "now"]);
}

/** Stacked columns. Each has a `title`, and `values` by the class that colours them. */
export function columnChart(columns, ariaLabel, writeTop, labels) {
  const height = (value) => Math.max(value ?? 0, 0);
  const peak = Math.max(...columns.map(({ values }) => Object.values(values).reduce((sum, value) => sum + height(value), 0))) || 1;
  const unit = 10 ** Math.floor(Math.log10(peak)) / (peak >= 1 && peak < 10 ? 1 : 2);
  const top = Math.ceil(peak / unit) * unit;
  const bar = ([className, value]) => element("div", { className, style: { height: `${(100 * height(value)) / top}%` } });
  const drawn = columns.map(({ title, values }) => element("div", { title }, Object.entries(values).map(bar)));
  const axis = (texts) => element("div", { className: "axis" }, texts.map((text) => element("span", {}, text)));
  return [axis([writeTop(top)]), element("div", { className: "columns", role: "img", ariaLabel }, drawn), axis(labels)];
}
